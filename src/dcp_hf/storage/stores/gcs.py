"""This module has the GCS store, in which a part is an object and a file is composed of parts.

A deleted object can still be billed: under soft delete, which buckets have by default, under Object
Versioning, and for the minimum duration of a cold storage class. None of these applies to a source
that a compose deletes, so parts are deleted that way. They have the bucket's default class, because
the composed file inherits theirs. Staged chunks are never composed, so they are given the Standard
class, which has no minimum duration, and are deleted by generation, which leaves no old version.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from typing import Any, TypeVar
from uuid import uuid4

from dcp_hf.errors import Error
from dcp_hf.storage import faults
from dcp_hf.storage.folder import WORKSPACE
from dcp_hf.storage.stores.connection import Connection
from dcp_hf.storage.stores.gcs_bucket import RAPID, GCSBucket, is_zonal_refusal
from dcp_hf.storage.stores.http import range_headers, range_response
from dcp_hf.storage.stores.objects import ObjectStore, deadline, regrouped
from dcp_hf.storage.stores.store import (
    Blocks,
    Entry,
    FileVersion,
    Needs,
    RangeResponse,
)

_Result = TypeVar("_Result")

# One compose request joins at most this many objects.
MAX_SOURCES = 32
# Every request of a resumable upload but the last carries a multiple of this many bytes.
_CHUNK_UNIT = 256 << 10
# A resumable upload is begun at most this often.
_SESSIONS = 8
_COLD_CLASSES = ("NEARLINE", "COLDLINE", "ARCHIVE")
_STAGED = re.compile(f"{re.escape(WORKSPACE)}[^/]*/staged/")


class _SessionLost(Error):
    """`_SessionLost` means that a resumable upload has expired, or lost step with the client."""


class GCSStore(ObjectStore):
    """A `GCSStore` is a folder in a GCS bucket.

    It needs no permission to read the bucket's metadata, since what matters shows in the first
    write. A load uses the JSON API, or gcsfs's gRPC client if a zonal bucket refuses that.
    """

    def __init__(self, connection: Connection, budget: int | None = None) -> None:
        # gcsfs takes a deadline only for all requests, and only in a type of its own client's.
        limits = connection.filesystem.requests_timeout
        if budget is not None and getattr(limits, "total", limits) is None and limits is not None:
            limits = type(limits)(
                deadline(), sock_read=limits.sock_read, sock_connect=limits.sock_connect
            )
            connection = connection.with_options(requests_timeout=limits)
        super().__init__(connection, budget)
        self._bucket = GCSBucket(connection)
        # The bucket's default class is taken for a cold one until a write has shown what it is.
        self._cold = True
        self._is_zonal = False

    def list(self, folder: str = "") -> dict[str, Entry]:
        objects = self.retrying(partial(self._bucket.list, folder))
        return {
            name: Entry(item.size, item.generation) if item else Entry(None)
            for name, item in objects.items()
        }

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        if start and end == start:
            return b""
        read = partial(self._bucket.read, name, start, end)
        return self.retrying(partial(self._unless_zonal, read))

    @contextmanager
    def request_range(
        self, name: str, start: int, end: int, pinned: FileVersion | None
    ) -> Iterator[RangeResponse]:
        if not self._is_zonal and (response := self._download(name, start, end)):
            yield response
            return
        try:
            with super().request_range(name, start, end, pinned) as response:
                pass
        except Exception as cause:
            if faults.http_status(cause) != 400 and not is_zonal_refusal(cause):
                raise
            raise Error(
                f"{self.url(name)} is in a zonal (Rapid) bucket, which gcsfs reads only over gRPC "
                f"({self._connection.scrub(faults.describe(cause))}): set "
                "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT=true and allow storage.objects.list, or copy "
                "the folder to a regional bucket."
            ) from None
        yield response

    def _download(self, name: str, start: int, end: int) -> RangeResponse | None:
        """Requests a range through the JSON API. Returns None if a zonal bucket refuses that."""
        url = self._filesystem.url(self._connection.path(name))
        try:
            # Unlike `cat_file`, this gives the response's headers.
            headers, body = self._filesystem.call("GET", url, headers=range_headers(start, end))
        except Exception as cause:
            refused = faults.http_status(cause) == 400
            if not is_zonal_refusal(cause) and not (refused and self._bucket.is_rapid(name)):
                raise
            self._is_zonal = True
            return None
        # Emulators leave the header out.
        tag = headers.get("x-goog-generation") or self._bucket.describe(name)["generation"]
        return range_response(self.url(name), range(start, end), headers, tag, iter([body]))

    def stream(self, name: str, size: int, blocks: Blocks) -> None:
        metadata = {"storageClass": "STANDARD"} if self._cold and _STAGED.match(name) else {}
        if size <= self.part_sizes.best and not (size and metadata):
            self._upload(name, next(regrouped(blocks(), self.part_sizes.best), b""))
            return
        for _ in range(_SESSIONS - 1):
            with suppress(_SessionLost):
                self._upload_resumably(name, size, blocks, metadata)
                return
        self._upload_resumably(name, size, blocks, metadata)

    def copy(self, name: str, new: str, size: int) -> None:
        self._compose(new, [name], consume=False)

    def move(self, name: str, new: str, size: int) -> None:
        self._compose(new, [name], consume=True)

    def accepts(self, name: str) -> bool:
        """Refuses `#` and `?` too, since gcsfs takes what follows them for a generation."""
        return super().accepts(name) and not {"#", "?"}.intersection(name)

    def remove(self, name: str) -> None:
        self._delete(name, None)

    def remove_folder(self, name: str) -> None:
        """Deletes every generation of the objects in a workspace, and then its folders."""
        search = partial(self._bucket.search, f"{name}/", versions="true")
        objects, _ = self.retrying(search)
        self.each(lambda item: self._delete(item.name, item.generation), objects)
        # Only a bucket with a hierarchical namespace has folders that outlast their objects.
        with suppress(OSError):
            if f"{name}/" in self._folders(name):
                self._remove_empty_folder(f"{name}/")

    def _preflight_tests(self, scratch: str, needs: Needs) -> Sequence[Callable[[], None]]:
        # A compose reads its sources, and replacing an object counts as deleting it.
        read = "storage.objects.get" if needs.reads or needs.multipart else None
        return self._permission_tests(scratch, read=read, delete="storage.objects.delete")

    def begin_upload(self, name: str, scratch: str) -> str:
        return f"{scratch}/{name}"

    def put_part(self, name: str, upload: str, number: int, data: BytesIO) -> str:
        # If only the response was lost, a retry must not replace the part, or both would be
        # billed.
        with suppress(FileExistsError):
            self._upload(f"{upload}.{number}", data.getvalue(), ifGenerationMatch="0")
        return f"{upload}.{number}"

    def complete(self, name: str, upload: str, receipts: Sequence[str]) -> None:
        compose, level = partial(self._compose, consume=True, ifGenerationMatch="0"), 0
        while len(receipts) > MAX_SOURCES:
            level += 1
            groups = {
                f"{upload}.{level}.{at}": receipts[at : at + MAX_SOURCES]
                for at in range(0, len(receipts), MAX_SOURCES)
            }
            self.each(lambda group: compose(*group), groups.items())
            receipts = [*groups]
        compose(name, receipts)

    def _compose(self, name: str, sources: Sequence[str], *, consume: bool, **query: str) -> None:
        """Joins objects into one, and with `consume` deletes them. It is safe to retry."""
        mark = uuid4().hex
        try:
            self._sending(
                lambda: self._bucket.compose(name, (*sources,), consume=consume, mark=mark, **query)
            )
        except (FileNotFoundError, FileExistsError):
            # If only the response was lost, the first try has consumed the sources.
            if self.retrying(partial(self._bucket.mark, name)) != mark:
                raise

    def _swap(self, name: str, content: bytes, version: str | None) -> str:
        return str(self._upload(name, content, ifGenerationMatch=version or "0")["generation"])

    def _upload(self, name: str, data: bytes | bytearray | memoryview, **query: str) -> Any:
        """Writes an object in one request. A save's first write is one of these, and is small."""
        put = partial(self._bucket.put, name, data, **query)
        written = self._sending(partial(self._unless_zonal, put))
        if written.get("storageClass") == RAPID:
            raise self._zonal(f"its objects have the storage class {RAPID}")
        if written.get("retentionExpirationTime") or written.get("eventBasedHold"):
            raise Error(
                f"{self.label} is in a bucket with a retention policy or a default hold, so a save "
                "could not delete its parts and provisional files: save to another bucket, and "
                "copy the folder."
            )
        self._cold = written.get("storageClass") in _COLD_CLASSES
        return written

    def _upload_resumably(
        self, name: str, size: int, blocks: Blocks, metadata: Mapping[str, str]
    ) -> None:
        """Uploads a file in one session. Raises `_SessionLost` if it has to start over."""
        session, kept = self._sending(partial(self._bucket.open_session, name, metadata)), 0

        def send(chunk: memoryview, start: int) -> None:
            nonlocal kept
            try:
                kept = self._bucket.send(session, chunk[kept - start :], kept, size)
            except Exception as cause:
                gone = isinstance(cause, FileNotFoundError | ValueError)
                if not gone and faults.http_status(cause) not in (400, 410):
                    raise
                raise self._session_lost(name, faults.describe(cause)) from None
            if kept < start:
                raise self._session_lost(name, "the upload has lost bytes that were sent")
            if kept < start + len(chunk):
                raise faults.Interrupted("only a part of the request was kept")

        unit = max(_CHUNK_UNIT, self.part_sizes.best // _CHUNK_UNIT * _CHUNK_UNIT)
        for number, chunk in enumerate(regrouped(blocks(), unit)):
            self._sending(partial(send, memoryview(chunk), number * unit))

    def _delete(self, name: str, generation: str | None) -> None:
        with suppress(FileNotFoundError):
            self.retrying(partial(self._bucket.delete, name, generation))

    def _folders(self, start: str) -> Sequence[str]:
        query = {"delimiter": "/", "includeFoldersAsPrefixes": "true"}
        return self.retrying(partial(self._bucket.search, start, **query))[1]

    def _remove_empty_folder(self, folder: str) -> None:
        self.each(self._remove_empty_folder, self._folders(folder))
        with suppress(FileNotFoundError):
            self.retrying(partial(self._bucket.delete_folder, folder))

    def _session_lost(self, name: str, response: str) -> Error:
        response = self._connection.scrub(response)
        return _SessionLost(f"{self.label}/{name} cannot be written ({response}): save again.")

    def _unless_zonal(self, request: Callable[[], _Result]) -> _Result:
        """Makes a request, and explains it if a zonal bucket refuses."""
        try:
            return request()
        except Exception as cause:
            if not is_zonal_refusal(cause):
                raise
            raise self._zonal(faults.describe(cause)) from None

    def _zonal(self, response: str) -> Error:
        return Error(
            f"{self.label} is in a zonal (Rapid) bucket, which cannot join the parts of a file "
            f"({self._connection.scrub(response)}): save to a regional bucket."
        )
