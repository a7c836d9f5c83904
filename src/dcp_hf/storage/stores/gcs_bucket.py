"""This module makes single requests to a GCS bucket's JSON API, for loads and saves alike.

gcsfs signs and sends them. Its own methods cannot have a compose delete its sources, and by default
they first ask for the bucket's kind over gRPC, which takes a round trip and another client.
"""

import errno
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from dcp_hf.storage import faults
from dcp_hf.storage.stores.connection import Connection

# Every object in a zonal bucket has this storage class.
RAPID = "RAPID"
_LISTED = "items(name,size,generation),prefixes,nextPageToken"
# GCS has no code for these refusals. It says that a bucket "requires appendable objects", or that
# "zonal" buckets or objects do not support the request.
_ZONAL = re.compile("(?i)appendable object|zonal (?:bucket|object)")


class GCSObject(NamedTuple):
    """A `GCSObject` is one generation of an object, as a listing gives it."""

    name: str
    size: int
    generation: str


class GCSBucket:
    """A `GCSBucket` reaches the objects under `bucket/prefix`. The caller does the retrying."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._name, _, prefix = connection.root.partition("/")
        self._prefix = f"{prefix}/" if prefix else ""

    def list(self, folder: str) -> dict[str, GCSObject | None]:
        """Returns what lies directly in the folder, with None for a subfolder that has objects."""
        start = f"{folder}/" if folder else ""
        objects, folders = self.search(start, delimiter="/")
        listing: dict[str, GCSObject | None] = {name[len(start) : -1]: None for name in folders}
        listing |= {item.name[len(start) :]: item for item in objects}
        # Consoles mark a folder with an object of its name.
        listing.pop("", None)
        return listing

    def search(self, start: str, **query: str) -> tuple[tuple[GCSObject, ...], tuple[str, ...]]:
        """Returns the objects and the folders whose names begin with `start`, from all pages."""
        objects, folders, skip = [], [], len(self._prefix)
        query |= {"prefix": self._prefix + start, "fields": _LISTED}
        while True:
            try:
                page = self._call("GET", "b/{}/o", json_out=True, **query)
            except FileNotFoundError:
                # gcsfs keeps nothing of a 404, which for a listing has only one cause.
                text = f"HTTP 404: the bucket {self._name} does not exist"
                raise FileNotFoundError(errno.ENOENT, text) from None
            for item in page.get("items", ()):
                objects.append(
                    GCSObject(item["name"][skip:], int(item["size"]), item["generation"])
                )
            folders += [name[skip:] for name in page.get("prefixes", ())]
            if not page.get("nextPageToken"):
                return tuple(objects), tuple(folders)
            query["pageToken"] = page["nextPageToken"]

    def describe(self, name: str) -> Any:
        """Returns the object's metadata."""
        return self._call("GET", "b/{}/o/{}", self._prefix + name, json_out=True)

    def is_rapid(self, name: str) -> bool:
        return bool(self.describe(name).get("storageClass") == RAPID)

    def read(self, name: str, start: int, end: int | None) -> bytes:
        # Without a range, an empty object can be read too.
        span = {"Range": f"bytes={start}-{end - 1 if end else ''}"} if start or end else None
        url = self._url("download") + "/{}"
        return bytes(self._call("GET", url, self._prefix + name, alt="media", headers=span)[1])

    def put(self, name: str, data: bytes | bytearray | memoryview, **query: str) -> Any:
        """Writes an object in one request without copying `data`, and returns its metadata."""
        kind, content = "media", "application/octet-stream"
        if not data:
            # Some emulators refuse a request without a body.
            parts = f"--_\nContent-Type: application/json\n\n{{}}\n--_\nContent-Type: {content}\n\n"
            data = f"{parts}\n--_--".replace("\n", "\r\n").encode()
            kind, content = "multipart", "multipart/related; boundary=_"
        query |= {"uploadType": kind, "name": self._prefix + name}
        headers = {"Content-Type": content}
        url = self._url("upload")
        return self._call("POST", url, data=data, headers=headers, json_out=True, **query)

    def open_session(self, name: str, metadata: Mapping[str, str]) -> str:
        """Begins a resumable upload, and returns its address. GCS bills none that is unfinished."""
        key, content = self._prefix + name, {"X-Upload-Content-Type": "application/octet-stream"}
        options = {"json": {"name": key, **metadata}, "headers": content}
        headers, _ = self._call("POST", self._url("upload"), uploadType="resumable", **options)
        return str(headers["Location"])

    def send(self, session: str, data: memoryview, start: int, size: int) -> int:
        """Sends bytes of a resumable upload from `start` on, and returns how many GCS has now."""
        span = {"Content-Range": f"bytes {start}-{start + len(data) - 1}/{size}"}
        headers, body = self._connection.filesystem.call("PUT", session, data=data, headers=span)
        if "Range" in headers:
            return int(headers["Range"].rpartition("-")[2]) + 1
        # The last response describes the object. One with neither says that nothing has been kept.
        return size if body and start + len(data) == size else 0

    def compose(
        self, name: str, sources: tuple[str, ...], *, consume: bool, mark: str, **query: str
    ) -> None:
        """Joins the sources, and with `consume` deletes them. `mark` goes into the metadata."""
        key = self._prefix + name
        request = {
            "sourceObjects": [{"name": self._prefix + source} for source in sources],
            "destination": {
                "contentType": "application/octet-stream",
                "metadata": {"dcp-hf-compose": mark},
            },
            "deleteSourceObjects": consume,
        }
        self._call("POST", "b/{}/o/{}/compose", key, json=request, **query)

    def mark(self, name: str) -> str | None:
        """Returns the mark of the compose that wrote the object, if one did."""
        return dict[str, str](self.describe(name).get("metadata") or {}).get("dcp-hf-compose")

    def delete(self, name: str, generation: str | None = None) -> None:
        """Deletes an object. Object Versioning keeps it unless its generation is given."""
        self._call("DELETE", "b/{}/o/{}", self._prefix + name, generation=generation)

    def delete_folder(self, name: str) -> None:
        """Deletes an empty folder in a bucket with a hierarchical namespace."""
        self._call("DELETE", "b/{}/folders/{}", self._prefix + name)

    def _url(self, service: str) -> str:
        base: str = self._connection.filesystem.base
        return base.replace("/storage/v1/", f"/{service}/storage/v1/") + "b/{}/o"

    def _call(self, method: str, url: str, *names: str, **options: Any) -> Any:
        return self._connection.filesystem.call(method, url, self._name, *names, **options)


def is_zonal_refusal(error: Exception) -> bool:
    """Tells whether GCS has refused a request because the bucket is zonal."""
    # gcsfs turns some responses of 400 into a `ValueError`, without their status.
    refused = faults.http_status(error) == 400 or isinstance(error, ValueError)
    return refused and _ZONAL.search(str(error)) is not None
