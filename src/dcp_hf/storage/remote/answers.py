"""Makes an `Answer` of an HTTP response, whichever client received it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from fsspec.asyn import sync

from dcp_hf.errors import Error
from dcp_hf.storage.remote.origin import PIECE_BYTES, Answer, Version


class NoRanges(Error):
    """The server sends whole files only."""


def range_headers(start: int, end: int) -> dict[str, str]:
    # The ranges of a compressed body would be those of the compressed bytes.
    return {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}


def answer_of(
    url: str, asked: range, headers: Mapping[str, str], tag: str, pieces: Iterator[Any]
) -> Answer:
    """`headers` can be looked up in lower case, and `url` is for messages."""
    served, _, size = headers.get("content-range", "").removeprefix("bytes ").partition("/")
    if size.isdigit() and served.startswith(f"{asked.start}-"):
        return Answer(Version(int(size), tag), pieces)
    if not served and not asked.start:
        # The whole file has come instead, which will do if it is no more than was asked for.
        whole = bytearray()
        for piece in pieces:
            whole += piece
            if len(whole) > max(asked.stop, PIECE_BYTES):
                break
        else:
            return Answer(Version(len(whole), tag), iter([whole]))
    raise NoRanges(
        f"{url} is not served by range: download the checkpoint, or use a server that honors the "
        "Range header."
    )


def pieces_of(
    loop: asyncio.AbstractEventLoop, read: Callable[[int], Awaitable[bytes]]
) -> Iterator[bytes]:
    """An asynchronous body, for a thread. Each handover costs as much as copying 200 kB."""

    async def gather() -> list[bytes]:
        found, size = [], 0
        while size < PIECE_BYTES and (piece := await read(PIECE_BYTES)):
            found.append(piece)
            size += len(piece)
        return found

    while found := sync(loop, gather):
        yield from found
