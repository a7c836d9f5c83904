"""This module sends requests to an S3 bucket through s3fs, for loads and saves alike.

Only s3fs's `call_s3` is used. It applies the caller's `s3_additional_kwargs`, such as an encryption
key, to each request that takes them, and it behaves alike in all supported versions.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dcp_hf.storage import faults
from dcp_hf.storage.stores.connection import Connection

# S3 may send an error as the body of a 200, which botocore reports as a 500 whatever its code.
# These codes do not pass with time, and get their own status back.
_STATUS_OF_CODE = {
    "AccessDenied": 403,
    "EntityTooLarge": 400,
    "EntityTooSmall": 400,
    "InvalidArgument": 400,
    "InvalidPart": 400,
    "InvalidPartOrder": 400,
    "InvalidRequest": 400,
    "MalformedXML": 400,
    "NoSuchBucket": 404,
    "NoSuchKey": 404,
    "NoSuchUpload": 404,
    "NotImplemented": 501,
    "PreconditionFailed": 412,
}
# S3 sends these with a status of 400, though they concern credentials or keys, not the request.
_OF_CREDENTIALS = ("Authorization", "ExpiredToken", "InvalidToken", "KMS.", "TokenRefreshRequired")


class S3Error(Exception):
    """An `S3Error` is an error response.

    Its text includes the error code, since Ceph sends no message.

    Attributes:
        response: The response in botocore's form, in which `faults` reads it.
    """

    def __init__(self, response: Mapping[str, Any]) -> None:
        error, metadata = response.get("Error", {}), response.get("ResponseMetadata", {})
        self.code, self.status = str(error.get("Code") or ""), metadata.get("HTTPStatusCode", 500)
        if self.status == 500:
            self.status = _STATUS_OF_CODE.get(self.code, 500)
        self.response = {**response, "ResponseMetadata": metadata | {"HTTPStatusCode": self.status}}
        # botocore gives an answer without a body its status for a code.
        code = f" {self.code}" if self.code and not self.code.isdigit() else ""
        message = f": {error['Message']}" if error.get("Message") else ""
        super().__init__(f"HTTP {self.status}{code}{message}")

    @property
    def is_refusal(self) -> bool:
        """Whether the store does not take such a request, whoever sends it and whenever."""
        passes = faults.is_transient(self) or self.code.startswith(_OF_CREDENTIALS)
        return self.status in (400, 405, 501) and not passes


class S3Bucket:
    """An `S3Bucket` reaches the keys under one prefix of a bucket.

    Names are relative to the prefix.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.name, prefix, _ = connection.filesystem.split_path(connection.root)
        self.prefix = f"{prefix}/" if prefix else ""

    def send(self, method: str, name: str | None = None, **arguments: Any) -> Any:
        """Makes one attempt at botocore's `method`. Raises `S3Error` if the store answers with one.

        Call it within `Connection.retrying`, which also keeps credentials out of what is raised.
        """
        filesystem = self.connection.filesystem
        target = {"Bucket": self.name} | ({"Key": self.prefix + name} if name else {})
        try:
            # Before 2026.9, s3fs leaves `requester_pays` to the caller.
            response = filesystem.call_s3(method, **(filesystem.req_kw | target | arguments))
        except OSError as cause:
            if isinstance(response := getattr(cause.__cause__, "response", None), dict):
                raise S3Error(response) from None
            raise
        # botocore takes a 200 without a body for the listing of an empty folder.
        if method == "list_objects_v2" and response.keys() <= {"ResponseMetadata"}:
            raise faults.Interrupted("HTTP 200 with no listing")
        return response

    def key_of(self, folder: str) -> str:
        """Returns what the keys in a folder start with."""
        return self.prefix + (f"{folder}/" if folder else "")

    def pages(self, folder: str, send: Callable[..., Any], **arguments: Any) -> Iterator[Any]:
        """Yields the pages that list a folder's keys. `send` is `self.send`, or repeats it."""
        while True:
            page = send("list_objects_v2", Prefix=self.key_of(folder), **arguments)
            yield page
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def entries(self, folder: str, send: Callable[..., Any]) -> dict[str, tuple[int | None, str]]:
        """Returns the size and the ETag of each name in a folder. A subfolder has no size.

        s3fs's `ls` lists the parent too when a folder is empty, and hides an absent bucket.
        """
        start, listing = len(self.key_of(folder)), dict[str, tuple[int | None, str]]()
        for page in self.pages(folder, send, Delimiter="/"):
            for item in page.get("CommonPrefixes", ()):
                listing[item["Prefix"][start:-1]] = None, ""
            for item in page.get("Contents", ()):
                listing[item["Key"][start:]] = item["Size"], bare_etag(item.get("ETag"))
        # Consoles mark a folder with an empty object of its name.
        listing.pop("", None)
        return listing


def bare_etag(etag: str | None) -> str:
    """Strips the quotes, which some stores put in one kind of response and not in another."""
    return (etag or "").removeprefix("W/").strip('"')
