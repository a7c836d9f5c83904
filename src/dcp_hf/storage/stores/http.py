"""This module makes a store of a web server, and handles HTTP ranges for other stores too."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote

from fsspec.asyn import sync

from dcp_hf.errors import Error
from dcp_hf.storage.stores.generic import FsspecStore
from dcp_hf.storage.stores.store import PIECE_BYTES, FileVersion, RangeResponse, Store


class NoRanges(Error):
    """`NoRanges` means that the server sends whole files only."""


class HTTPStore(FsspecStore):
    """An `HTTPStore` is a folder on a web server.

    It cannot be listed, so a load asks for files by name.
    """

    can_list = False
    streams = True

    def split_file(self, suffixes: tuple[str, ...]) -> tuple[Store, str]:
        parent, name = super().split_file(suffixes)
        return parent, unquote(name)

    @contextmanager
    def request_range(
        self, name: str, start: int, end: int, pinned: FileVersion | None
    ) -> Iterator[RangeResponse]:
        loop = self._filesystem.loop
        response = sync(loop, self._get, name, range_headers(start, end))
        try:
            headers, pieces = response.headers, read_pieces(loop, response.content.read)
            tag = headers.get("etag") or headers.get("last-modified", "")
            yield range_response(self.url(name), range(start, end), headers, tag, pieces)
        finally:
            loop.call_soon_threadsafe(response.release)

    async def _get(self, name: str, headers: dict[str, str]) -> Any:
        """Sends a GET. `cat_file` would hide the ETag, log the URL and miss an ignored range."""
        filesystem = self._filesystem
        url = filesystem.encode_url(self._connection.path(quote(name)))
        if query := self._connection.query:
            # A signature may cover the query's exact spelling.
            url = type(url)(f"{url}?{query}", encoded=True)
        options = filesystem.kwargs | {"headers": filesystem.kwargs.get("headers", {}) | headers}
        session = await filesystem.set_session()
        return await session.get(url, **options | {"raise_for_status": True})


def range_headers(start: int, end: int) -> dict[str, str]:
    """Returns the headers that request the bytes from `start` up to `end`."""
    # The ranges of a compressed body would be those of the compressed bytes.
    return {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}


def range_response(
    url: str, requested: range, headers: Mapping[str, str], tag: str, pieces: Iterator[Any]
) -> RangeResponse:
    """Checks that an HTTP response holds the requested range, whichever client received it.

    Args:
        url: The file's name in messages.
        headers: The response's headers, which can be looked up in lower case.

    Raises:
        NoRanges: If the server has ignored the range.
    """
    served, _, size = headers.get("content-range", "").removeprefix("bytes ").partition("/")
    if size.isdigit() and served.startswith(f"{requested.start}-"):
        return RangeResponse(FileVersion(int(size), tag), pieces)
    if not served and not requested.start:
        # The whole file has come instead, which will do if it is no more than was requested.
        whole = bytearray()
        for piece in pieces:
            whole += piece
            if len(whole) > max(requested.stop, PIECE_BYTES):
                break
        else:
            return RangeResponse(FileVersion(len(whole), tag), iter([whole]))
    raise NoRanges(
        f"{url} is not served by range: download the checkpoint, or use a server that honors the "
        "Range header."
    )


def read_pieces(
    loop: asyncio.AbstractEventLoop, read: Callable[[int], Awaitable[bytes]]
) -> Iterator[bytes]:
    """Yields an asynchronous body to a thread.

    Each handover from the event loop costs as much as copying 200 kB, so it carries many pieces.
    """

    async def gather() -> list[bytes]:
        pieces, size = [], 0
        while size < PIECE_BYTES and (piece := await read(PIECE_BYTES)):
            pieces.append(piece)
            size += len(piece)
        return pieces

    while pieces := sync(loop, gather):
        yield from pieces
