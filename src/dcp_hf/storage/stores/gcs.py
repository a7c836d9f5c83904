"""Google Cloud Storage, where a part is an object, and a file is composed of its parts."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from dcp_hf.storage import faults
from dcp_hf.storage.stores.objects import ObjectStore, deadline, regrouped
from dcp_hf.storage.stores.store import Blocks, Entry
from dcp_hf.storage.urls import connect

# The most objects that one compose request joins.
MAX_SOURCES = 32


class GCSStore(ObjectStore):
    def __init__(self, url: str, options: Mapping[str, Any], budget: int) -> None:
        remote = connect(url, options)
        # gcsfs takes a deadline only for all requests, and only in a type of its own client's.
        limits = remote.filesystem.requests_timeout
        if getattr(limits, "total", limits) is None and limits is not None:
            limits = type(limits)(
                deadline(), sock_read=limits.sock_read, sock_connect=limits.sock_connect
            )
            remote = connect(url, {**options, "requests_timeout": limits})
        super().__init__(remote, budget)

    def put(self, name: str, content: bytes) -> None:
        self._upload(name, content)

    def stream(self, name: str, size: int, blocks: Blocks) -> None:
        if size <= self.part_sizes.best:
            self._upload(name, next(regrouped(blocks(), size)))
            return

        def write() -> None:
            # Not after `makedirs`, which would create a mistyped bucket.
            file = self._filesystem.open(self._path(name), "wb", block_size=self.part_sizes.best)
            try:
                with file:
                    for block in blocks():
                        file.write(block)
            except Exception as cause:
                # The session has expired, or has lost step with the client.
                if isinstance(cause, FileNotFoundError) or faults.http_status(cause) == 400:
                    raise faults.Interrupted(faults.describe(cause)) from None
                raise

        self._sending(write)

    def copy(self, name: str, new: str, size: int) -> None:
        self._compose(new, [name])

    def accepts(self, name: str) -> bool:
        """gcsfs takes what follows `#` or `?` for a generation."""
        return super().accepts(name) and not {"#", "?"}.intersection(name)

    def remove_folder(self, name: str) -> None:
        find = partial(self._filesystem.find, self._path(name), withdirs=True, detail=True)
        found = self._remote.retrying(find)
        folders = {path for path, details in found.items() if details["type"] == "directory"}
        root = f"{self._remote.root}/"
        self.each(self.remove, (path.removeprefix(root) for path in found.keys() - folders))
        # Only a bucket with a hierarchical namespace has folders that outlast their objects.
        for folder in sorted((path for path in folders if path.startswith(root)), reverse=True):
            with suppress(OSError):
                self._remote.retrying(partial(self._filesystem.rmdir, folder))

    def begin_upload(self, name: str, scratch: str) -> str:
        return f"{scratch}/{name}"

    def put_part(self, name: str, upload: str, number: int, data: bytearray | memoryview) -> str:
        self._upload(part := f"{upload}.{number}", data)
        return part

    def complete(self, name: str, upload: str, receipts: Sequence[str]) -> None:
        level = 0
        while len(receipts) > MAX_SOURCES:
            level += 1
            groups = {
                f"{upload}.{level}.{at}": receipts[at : at + MAX_SOURCES]
                for at in range(0, len(receipts), MAX_SOURCES)
            }
            self.each(lambda group: self._compose(*group), groups.items())
            receipts = [*groups]
        self._compose(name, receipts)

    def _compose(self, name: str, sources: Sequence[str]) -> None:
        paths = [self._path(source) for source in sources]
        self._sending(lambda: self._filesystem.merge(self._path(name), paths))

    def _swap(self, name: str, content: bytes, version: str | None) -> str:
        return str(self._upload(name, content, ifGenerationMatch=version or "0")["generation"])

    def _upload(self, name: str, data: bytes | bytearray | memoryview, **query: str) -> Any:
        """One request, which can be repeated. gcsfs's `pipe_file` copies the data, or takes two."""
        if not data:
            empty = partial(self._filesystem.pipe_file, self._path(name), b"")
            return self._sending(partial(empty, if_generation_match=query.get("ifGenerationMatch")))
        bucket, key, _ = self._filesystem.split_path(self._path(name))
        root = self._filesystem.base.replace("/storage/v1/", "/upload/storage/v1/")
        return self._sending(
            lambda: self._filesystem.call(
                "POST",
                root + "b/{}/o",
                bucket,
                data=data,
                headers={"Content-Type": "application/octet-stream"},
                json_out=True,
                uploadType="media",
                name=key,
                **query,
            )
        )

    def _entry(self, details: dict[str, Any]) -> Entry:
        return super()._entry(details)._replace(version=details.get("generation"))
