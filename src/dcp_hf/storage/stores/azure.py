"""This module has the Azure store, in which ranks stage a blob's blocks and one request commits."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from typing import Any
from uuid import uuid4

from dcp_hf.errors import Error
from dcp_hf.storage.files import changed
from dcp_hf.storage.stores.azure_container import Blob, Container, ContainerNotFound, if_version
from dcp_hf.storage.stores.connection import Connection
from dcp_hf.storage.stores.objects import ObjectStore, deadline, regrouped
from dcp_hf.storage.stores.store import (
    Blocks,
    Entry,
    FileVersion,
    Needs,
    RangeResponse,
)

# Azure turns a backslash into a slash, drops a dot that ends a name, and refuses C1 controls.
_ALTERED = re.compile(r"[\\\x7f-\x9f]|\.(?:/|$)")


class AzureStore(ObjectStore):
    """An `AzureStore` is a folder in a container.

    Uncommitted blocks belong to a blob's name, and not to an upload.

    They go when that name is written or deleted, so removing a dead save's files also removes its
    blocks. Each upload has block ids of its own, so no blob is made of the blocks of two writers.
    """

    def __init__(self, connection: Connection, budget: int | None = None) -> None:
        super().__init__(connection, budget)
        if not self._is_read_only and _ALTERED.search(connection.root):
            raise Error(
                f"{self.label} has a name that ends in a dot or holds a control character, which "
                "Azure does not keep: name another folder."
            )
        self._container = Container(connection)

    def list(self, folder: str = "") -> dict[str, Entry]:
        def attempt() -> dict[str, Blob | None]:
            with self._naming_absent_container():
                return self._container.list(folder)

        blobs = self.retrying(attempt)
        return {name: Entry(*blob) if blob else Entry(None) for name, blob in blobs.items()}

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        if start and end == start:
            return b""
        return self.retrying(partial(self._container.read, name, start, end))[1]

    @contextmanager
    def request_range(
        self, name: str, start: int, end: int, pinned: FileVersion | None
    ) -> Iterator[RangeResponse]:
        try:
            with self._naming_absent_container():
                blob, body = self._container.read(name, start, end)
        except FileExistsError:
            # The SDK splits a long range, and asks for the rest of the version that it began with.
            raise changed(self.url(name)) from None
        yield RangeResponse(FileVersion(*blob), iter([body]))

    @contextmanager
    def _naming_absent_container(self) -> Iterator[None]:
        """Keeps a load from reporting an absent container as an absent file."""
        try:
            yield
        except ContainerNotFound as cause:
            if not self._is_read_only:
                raise
            raise Error(
                f"{self.label} does not exist ({self._connection.scrub(str(cause.strerror))}): "
                "check the container's name, and the account."
            ) from None

    def stream(self, name: str, size: int, blocks: Blocks) -> None:
        self._write(name, size, blocks, {})

    def create(self, name: str, size: int, blocks: Blocks) -> None:
        if size > self.part_sizes.best:
            self._write(name, size, blocks, if_version(None))
        else:
            super().create(name, size, blocks)

    def copy(self, name: str, new: str, size: int) -> None:
        """Copies through this process, since Azure's own copy voids `new` while it is pending.

        A later save may remove the source and write `new` meanwhile. The write is conditional so
        that it cannot undo that, and the next attempt then finds the source gone.
        """

        def content() -> Iterable[bytes]:
            return self.blocks(name, size) if size else [self.read(name)]

        while True:
            version = self.retrying(partial(self._container.etag, new))
            try:
                return self._write(new, size, content, if_version(version))
            except FileExistsError:
                if self.retrying(partial(self._container.etag, new)) == version:
                    raise

    def accepts(self, name: str) -> bool:
        return super().accepts(name) and not _ALTERED.search(name)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.retrying(partial(self._container.delete, name))

    def remove_folder(self, name: str) -> None:
        paths = self.retrying(partial(self._container.find, name))
        self.each(self.remove, (path for path, directory in paths.items() if not directory))
        self._remove_directories(path for path, directory in paths.items() if directory)

    def prune(self, names: Iterable[str]) -> None:
        parents = {name[: slash.start()] for name in names for slash in re.finditer("/", name)}
        for top in (parent for parent in parents if "/" not in parent):
            paths = self.retrying(partial(self._container.find, top))
            files = [path for path, directory in paths.items() if not directory]
            self._remove_directories(
                parent
                for parent in parents
                if paths.get(parent) and not any(file.startswith(f"{parent}/") for file in files)
            )

    def _preflight_tests(self, scratch: str, needs: Needs) -> Sequence[Callable[[], None]]:
        read = "the permission to read (r)" if needs.reads else None
        delete = "the permission to delete (d)" if needs.removes else None
        return self._permission_tests(scratch, read=read, delete=delete)

    def begin_upload(self, name: str, scratch: str) -> str:
        return uuid4().hex

    def put_part(self, name: str, upload: str, number: int, data: BytesIO) -> str:
        # The ids of a blob's blocks must all have one length.
        block = f"{upload}{number:05}"
        body = data.getvalue()
        self._sending(partial(self._container.stage, name, block, body, deadline(len(body))))
        return block

    def complete(self, name: str, upload: str, receipts: Sequence[str]) -> None:
        self._commit(name, receipts, {})

    def abort(self, name: str, upload: str) -> None:
        """Deletes the blob only if it consists of nothing but this upload's uncommitted blocks."""
        container = self._container

        def attempt() -> None:
            staged = container.blocks(name, committed=False)
            ours = staged and all(block.startswith(upload) for block in staged)
            if ours and container.etag(name) is None:
                container.delete(name)

        with suppress(FileNotFoundError):
            self.retrying(attempt)

    def _swap(self, name: str, content: bytes, version: str | None) -> str:
        return self._put(name, content, if_version(version))

    def _put(self, name: str, content: bytes, condition: Mapping[str, Any]) -> str:
        put = partial(self._container.put, name, content, deadline(len(content)), **condition)
        return self._sending(put)

    def _write(self, name: str, size: int, blocks: Blocks, condition: Mapping[str, Any]) -> None:
        """Writes a blob under a condition, in one request if it is small and else in blocks."""
        part = self.part_sizes.for_file(size).best
        if size <= part:
            self._put(name, b"".join(regrouped(blocks(), part)), condition)
            return
        try:
            self._upload_in_parts(
                name, regrouped(blocks(), part), lambda _, ids: self._commit(name, ids, condition)
            )
        except OSError as cause:
            # Blocks cannot replace a file that Data Lake's API has made. Only a whole blob can.
            if "BlobOperationNotSupported" not in str(cause):
                raise
            self._put(name, b"".join(regrouped(blocks(), part)), condition)

    def _commit(self, name: str, blocks: Sequence[str], condition: Mapping[str, Any]) -> None:
        """Makes the blocks the blob. It is safe to retry, since they are then the blob's own."""
        try:
            self._sending(partial(self._container.commit, name, blocks, **condition))
        except FileExistsError:
            # If only the response was lost, the retry has failed against the first try's commit.
            committed = partial(self._container.blocks, name, committed=True)
            if [*self.retrying(committed)] != [*blocks]:
                raise

    def _remove_directories(self, names: Iterable[str]) -> None:
        """Removes directories, innermost first. Azure keeps one that has been written to since."""
        for name in sorted(names, reverse=True):
            with suppress(OSError):
                self.remove(name)
