"""S3 as an origin. s3fs lists it, finds the credentials and has the last word on any failure."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from dcp_hf.storage.remote.answers import answer_of, pieces_of, range_headers
from dcp_hf.storage.remote.filesystems import FsspecOrigin
from dcp_hf.storage.remote.native_s3 import native_store
from dcp_hf.storage.remote.origin import PIECE_BYTES, Answer, Entry, Version
from dcp_hf.storage.s3_bucket import Bucket, bare_etag

# After this many failures in a row, obstore is taken to lack something that s3fs has, such as the
# bucket's region or renewed credentials.
_PATIENCE = 4


class S3Origin(FsspecOrigin):
    streams = True
    _native_failures = 0

    def _list(self, folder: str) -> Mapping[str, Entry]:
        return {
            name: Entry(True) if size is None else Entry(False, Version(size, etag))
            for name, (size, etag) in self._bucket.entries(folder, self._bucket.send).items()
        }

    @contextmanager
    def _get(self, name: str, start: int, end: int) -> Iterator[Answer]:
        loop, key = self._remote.filesystem.loop, self._bucket.prefix + name
        # An unpinned file may well be absent, which would then take two requests to find out.
        native = name in self._pins and self._native_failures < _PATIENCE and self._native
        if native and (answer := self._get_natively(key, start, end)):
            yield answer
            return
        # Unlike `cat_file`, this gives the ETag, and the body as it arrives.
        asked = range_headers(start, end)["Range"]
        response = self._bucket.send("get_object", name, Range=asked)
        # A failure that both clients meet, as in an outage, says nothing about obstore.
        self._native_failures += bool(native)
        body, headers = response["Body"], response["ResponseMetadata"]["HTTPHeaders"]
        try:
            tag, pieces = bare_etag(response.get("ETag")), pieces_of(loop, body.read)
            yield answer_of(self.url(name), range(start, end), headers, tag, pieces)
        finally:
            loop.call_soon_threadsafe(body.close)

    def _get_natively(self, key: str, start: int, end: int) -> Answer | None:
        with suppress(Exception):
            result = self._native.get(key, options={"range": (start, end)})
            version = Version(result.meta["size"], bare_etag(result.meta["e_tag"]))
            self._native_failures = 0
            return Answer(version, iter(result.stream(PIECE_BYTES)))
        return None

    @cached_property
    def _bucket(self) -> Bucket:
        return Bucket(self._remote, self._root)

    @cached_property
    def _native(self) -> Any:
        return native_store(self._remote.filesystem, self._bucket.name)
