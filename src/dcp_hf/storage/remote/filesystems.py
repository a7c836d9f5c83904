"""Origins over fsspec: any file system, and GCS and Azure, whose answers name their version."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from dcp_hf.errors import Error
from dcp_hf.storage import faults
from dcp_hf.storage.azure_blobs import Container, ContainerNotFound
from dcp_hf.storage.gcs_objects import Bucket, is_zonal_refusal
from dcp_hf.storage.remote.answers import answer_of, range_headers
from dcp_hf.storage.remote.origin import Answer, Entry, Origin, Version
from dcp_hf.storage.urls import Remote

_Result = TypeVar("_Result")

# What file systems call a file's version, the most telling first.
_TAGS = ("generation", "ETag", "etag", "blob_id", "mtime", "last_modified", "modify", "created")


class FsspecOrigin(Origin):
    """Uses only calls that take a path literally: fsspec's others expand `[`, `*` and `?`."""

    streams = False

    def __init__(self, remote: Remote, root: str, label: str) -> None:
        super().__init__(label)
        self._remote, self._root = remote, root
        # A synchronous file system may have a single connection, as FTP's has.
        self._turn: AbstractContextManager[object] = (
            nullcontext() if remote.filesystem.async_impl else threading.Lock()
        )

    def _retrying(self, call: Callable[[], _Result]) -> _Result:
        return self._remote.retrying(call)

    def _path(self, name: str) -> str:
        return "/".join(filter(None, (self._root, name)))

    def _list(self, folder: str) -> Mapping[str, Entry] | None:
        filesystem, path = self._remote.filesystem, self._path(folder)
        with self._turn:
            filesystem.invalidate_cache(path)
            found = filesystem.ls(path, detail=True)
        return {
            info["name"].rstrip("/").rpartition("/")[2]: (
                Entry(True) if info["type"] == "directory" else Entry(False, self._listed(info))
            )
            for info in found
            # Consoles make an empty object to stand for a folder.
            if info["name"].strip("/") != path.strip("/")
        }

    def _listed(self, info: Mapping[str, Any]) -> Version | None:
        """None, since `ls` and `info` need not give a version in the same form."""
        return None

    @contextmanager
    def _get(self, name: str, start: int, end: int) -> Iterator[Answer]:
        """The version is asked for after the bytes, and before them too unless it is pinned."""
        filesystem, path = self._remote.filesystem, self._path(name)
        with self._turn:
            if name not in self._pins:
                self._pin(name, self._current(path))
            end = min(end, self._pins[name].size)
            body = filesystem.cat_file(path, start=start, end=end) if start < end else b""
            version = self._current(path)
        yield Answer(version, iter([body]))

    def _current(self, path: str) -> Version:
        self._remote.filesystem.invalidate_cache(path)
        info = self._remote.filesystem.info(path)
        return Version(info["size"], next((str(info[key]) for key in _TAGS if key in info), ""))

    def _comparable(self, version: Version | None) -> object:
        # Each process has a memory file system of its own, filled at its own time.
        return version.size if version and self._remote.protocol == "memory" else version


class GcsOrigin(FsspecOrigin):
    """Reads through the JSON API, or through gcsfs's gRPC client if a zonal bucket refuses that."""

    _zonal = False

    def _list(self, folder: str) -> Mapping[str, Entry]:
        return {
            name: Entry(False, Version(each.size, each.generation)) if each else Entry(True)
            for name, each in Bucket(self._remote, self._root).list(folder).items()
        }

    @contextmanager
    def _get(self, name: str, start: int, end: int) -> Iterator[Answer]:
        if not self._zonal and (answer := self._download(name, start, end)):
            yield answer
            return
        try:
            with super()._get(name, start, end) as answer:
                pass
        except Exception as cause:
            if faults.http_status(cause) != 400 and not is_zonal_refusal(cause):
                raise
            raise Error(
                f"{self.url(name)} is in a zonal (Rapid) bucket, which gcsfs reads only over gRPC "
                f"({self._remote.scrub(faults.describe(cause))}): set "
                "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT=true and allow storage.objects.list, or copy "
                "the folder to a regional bucket."
            ) from None
        yield answer

    def _download(self, name: str, start: int, end: int) -> Answer | None:
        """Returns None if the bucket has turned out to be zonal, and has refused."""
        filesystem, bucket = self._remote.filesystem, Bucket(self._remote, self._root)
        url = filesystem.url(self._path(name))
        try:
            # Unlike `cat_file`, this gives the answer's headers.
            headers, body = filesystem.call("GET", url, headers=range_headers(start, end))
        except Exception as cause:
            refused = faults.http_status(cause) == 400
            if not is_zonal_refusal(cause) and not (refused and bucket.is_rapid(name)):
                raise
            self._zonal = True
            return None
        # Emulators leave the header out.
        tag = headers.get("x-goog-generation") or bucket.describe(name)["generation"]
        return answer_of(self.url(name), range(start, end), headers, tag, iter([body]))


class AzureOrigin(FsspecOrigin):
    def _list(self, folder: str) -> Mapping[str, Entry]:
        with self._container() as container:
            found = container.list(folder)
        return {
            name: Entry(False, Version(*blob)) if blob else Entry(True)
            for name, blob in found.items()
        }

    @contextmanager
    def _get(self, name: str, start: int, end: int) -> Iterator[Answer]:
        try:
            with self._container() as container:
                blob, body = container.read(name, start, end)
        except FileExistsError:
            # The SDK splits a long range, and asks for the rest of the version that it began with.
            raise self._changed(name, "changed") from None
        yield Answer(Version(*blob), iter([body]))

    @contextmanager
    def _container(self) -> Iterator[Container]:
        try:
            yield Container(self._remote, self._root)
        except ContainerNotFound as cause:
            raise Error(
                f"{self.label} does not exist ({self._remote.scrub(str(cause.strerror))}): check "
                "the container's name, and the account."
            ) from None
