"""A web server as an origin. It cannot be listed, so files are asked for by name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from fsspec.asyn import sync

from dcp_hf.storage.remote.answers import answer_of, pieces_of, range_headers
from dcp_hf.storage.remote.filesystems import FsspecOrigin
from dcp_hf.storage.remote.origin import Answer


class WebOrigin(FsspecOrigin):
    streams = True

    def listing(self, folder: str) -> None:
        return None

    @contextmanager
    def _get(self, name: str, start: int, end: int) -> Iterator[Answer]:
        loop = self._remote.filesystem.loop
        response = sync(loop, self._request, name, range_headers(start, end))
        try:
            headers, pieces = response.headers, pieces_of(loop, response.content.read)
            tag = headers.get("etag") or headers.get("last-modified", "")
            yield answer_of(self.url(name), range(start, end), headers, tag, pieces)
        finally:
            loop.call_soon_threadsafe(response.release)

    async def _request(self, name: str, headers: dict[str, str]) -> Any:
        """Not `cat_file`, which hides the ETag, logs the URL and overlooks an ignored range."""
        filesystem = self._remote.filesystem
        url = filesystem.encode_url(self._path(quote(name)))
        if query := self._remote.query:
            # A signature may cover the query's very spelling.
            url = type(url)(f"{url}?{query}", encoded=True)
        options = filesystem.kwargs | {"headers": filesystem.kwargs.get("headers", {}) | headers}
        session = await filesystem.set_session()
        return await session.get(url, **options | {"raise_for_status": True})
