"""S3 and its likes, through s3fs's `call_s3`, which applies the caller's `s3_additional_kwargs`."""

import base64
import errno
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

from fsspec.config import conf
from zlib_ng.zlib_ng import crc32

from dcp_hf.storage.stores.objects import ObjectStore, deadline, regrouped
from dcp_hf.storage.stores.store import Blocks, Entry
from dcp_hf.storage.threads import share_out
from dcp_hf.storage.urls import connect

# The most keys that one request deletes or lists.
_PAGE = 1000
# The largest object that one request copies.
_MAX_COPY = 5 << 30


class S3Store(ObjectStore):
    """botocore would hash every body twice, all in one thread. A CRC-32 of ours does instead."""

    def __init__(self, url: str, options: Mapping[str, Any], budget: int) -> None:
        config = dict(options.get("config_kwargs") or conf.get("s3", {}).get("config_kwargs") or {})
        config["s3"] = {"payload_signing_enabled": False} | (config.get("s3") or {})
        super().__init__(remote := connect(url, {**options, "config_kwargs": config}), budget)
        self._bucket, prefix, _ = self._filesystem.split_path(remote.root)
        self._prefix = f"{prefix}/" if prefix else ""

    def list(self, folder: str = "") -> dict[str, Entry]:
        """s3fs's `ls` lists the parent too when a folder is empty, and hides an absent bucket."""
        start, found = self._prefix + (f"{folder}/" if folder else ""), {}
        for page in self._pages(start, Delimiter="/"):
            for each in page.get("CommonPrefixes", ()):
                found[each["Prefix"][len(start) : -1]] = Entry(None)
            for each in page.get("Contents", ()):
                found[each["Key"][len(start) :]] = Entry(each["Size"], each["ETag"])
        found.pop("", None)
        return found

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        """With any other concurrency, s3fs asks for the size first."""
        span = {"start": start, "end": end} if start or end else {"max_concurrency": 1}
        path = self._path(name)
        return bytes(self._remote.retrying(lambda: self._filesystem.cat_file(path, **span)))

    def stream(self, name: str, size: int, blocks: Blocks) -> None:
        part = self.part_sizes.for_file(size).best
        if size <= part:
            self._call("put_object", name, Body=next(regrouped(blocks(), part), b""))
            return
        upload, receipts = self.begin_upload(name, ""), {}

        def send(parts: Iterator[tuple[int, bytearray]]) -> None:
            for number, data in parts:
                receipts[number] = self.put_part(name, upload, number, data)

        try:
            share_out(enumerate(regrouped(blocks(), part), 1), send, self.in_flight)
            self.complete(name, upload, [receipts[number] for number in sorted(receipts)])
        except BaseException:
            with suppress(OSError):
                self.abort(name, upload)
            raise

    def copy(self, name: str, new: str, size: int) -> None:
        # A store may refuse to copy, as it does with a customer's own encryption key.
        with suppress(OSError):
            if size <= _MAX_COPY:
                source = {"Bucket": self._bucket, "Key": self._prefix + name}
                self._call("copy_object", new, CopySource=source)
                return
        super().copy(name, new, size)

    def remove_folder(self, name: str) -> None:
        for page in self._pages(f"{self._prefix}{name}/"):
            if keys := [{"Key": each["Key"]} for each in page.get("Contents", ())]:
                answer = self._call("delete_objects", Delete={"Objects": keys, "Quiet": True})
                for refusal in answer.get("Errors", ()):
                    raise OSError(errno.EIO, self._remote.scrub(str(refusal.get("Message"))))

    def begin_upload(self, name: str, scratch: str) -> str:
        return str(self._call("create_multipart_upload", name)["UploadId"])

    def put_part(self, name: str, upload: str, number: int, data: bytearray | memoryview) -> str:
        # botocore sends bytes in small pieces. Anything else passes whole through asyncio's buffer.
        body = bytes(data)
        answer = self._call("upload_part", name, UploadId=upload, PartNumber=number, Body=body)
        return str(answer["ETag"])

    def complete(self, name: str, upload: str, receipts: Sequence[str]) -> None:
        parts = [{"PartNumber": at, "ETag": tag} for at, tag in enumerate(receipts, 1)]
        try:
            self._call(
                "complete_multipart_upload", name, UploadId=upload, MultipartUpload={"Parts": parts}
            )
        except FileNotFoundError:
            # If only the answer was lost, the upload is gone because the object is there. No other
            # save has its name.
            self._call("head_object", name)

    def abort(self, name: str, upload: str) -> None:
        with suppress(FileNotFoundError):
            self._call("abort_multipart_upload", name, UploadId=upload)

    def abort_uploads(self, ours: Callable[[str], bool]) -> None:
        # MinIO takes a prefix for a whole key, so the start of the bucket's list is searched too.
        listings = (self._uploads(self._prefix), islice(self._uploads(""), _PAGE))
        # The right to list uploads is one that many roles lack.
        with suppress(PermissionError):
            found = {
                (key.removeprefix(self._prefix), upload)
                for listing in self.each(tuple, listings)
                for key, upload in listing
                if key.startswith(self._prefix)
            }
            self.each(lambda each: self.abort(*each), (each for each in found if ours(each[0])))

    def _swap(self, name: str, content: bytes, version: str | None) -> str:
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        try:
            return str(self._call("put_object", name, Body=content, **condition)["ETag"])
        except OSError as cause:
            if cause.errno != errno.ENOSYS:
                raise
        return str(self._call("put_object", name, Body=content)["ETag"])

    @cached_property
    def _summed(self) -> bool:
        """Unless botocore has been told that the store takes no checksums."""
        client = self._remote.retrying(lambda: self._filesystem.s3)
        return bool(client.meta.config.request_checksum_calculation != "when_required")

    def _call(self, method: str, name: str | None = None, **arguments: Any) -> Any:
        arguments |= {"Bucket": self._bucket} | ({"Key": self._prefix + name} if name else {})
        if "Body" in arguments and self._summed:
            arguments["ChecksumCRC32"] = base64.b64encode(
                crc32(arguments["Body"]).to_bytes(4)
            ).decode()
        if "Body" in arguments:
            arguments["timeout"] = deadline(len(arguments["Body"]))
        return self._sending(lambda: self._filesystem.call_s3(method, **arguments))

    def _pages(self, prefix: str, **arguments: Any) -> Iterator[Any]:
        while True:
            page = self._call("list_objects_v2", Prefix=prefix, **arguments)
            yield page
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def _uploads(self, prefix: str) -> Iterator[tuple[str, str]]:
        after: dict[str, Any] = {}
        while True:
            page = self._call("list_multipart_uploads", Prefix=prefix, **after)
            yield from ((each["Key"], each["UploadId"]) for each in page.get("Uploads", ()))
            if not page.get("IsTruncated"):
                return
            after = {key: page.get(f"Next{key}", "") for key in ("KeyMarker", "UploadIdMarker")}
