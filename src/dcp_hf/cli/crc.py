"""The CRC-32 of consecutive spans of a file, from several threads with one small buffer each."""

from collections.abc import Iterator, Sequence
from functools import partial
from io import BufferedReader, FileIO
from typing import NamedTuple

from zlib_ng import zlib_ng

from dcp_hf.storage.files import File, StorePath, reopened
from dcp_hf.storage.threads import thread_pool

# A disk wants several requests in flight, however few the cores.
_THREADS = 8
# One thread's turn: enough to pay for opening the file, and a large tensor is still shared out.
_TURN_BYTES = 16 << 20
# What has been read should still be in the CPU's cache when it is summed.
_BUFFER_BYTES = 1 << 20
# Small tensors share a request of this size, since the kernel is told not to read ahead.
_LEAST_REQUEST = 128 << 10


class _Part(NamedTuple):
    span: int
    position: int
    size: int


def crc32_of_spans(file: File, sizes: Sequence[int]) -> list[int]:
    """The spans follow one another from the file's first byte."""
    sums = [0] * len(sizes)
    with thread_pool(_THREADS) as pool:
        for summed in pool.map(partial(_sum, file), _turns(sizes)):
            for part, crc in summed:
                sums[part.span] = zlib_ng.crc32_combine(sums[part.span], crc, part.size)
    return sums


def _turns(sizes: Sequence[int]) -> Iterator[list[_Part]]:
    turn, position = [], 0
    for span, size in enumerate(sizes):
        end = position + size
        while position < end:
            taken = min(end - position, _TURN_BYTES - position % _TURN_BYTES)
            turn.append(_Part(span, position, taken))
            position += taken
            if position % _TURN_BYTES == 0:
                yield turn
                turn = []
    if turn:
        yield turn


def _sum(file: File, turn: list[_Part]) -> list[tuple[_Part, int]]:
    if file.path.is_remote:
        return _sum_remote(file.path, turn)
    buffer, summed = memoryview(bytearray(_BUFFER_BYTES)), []
    with reopened(file) as descriptor:
        stream = BufferedReader(FileIO(descriptor, closefd=False), _LEAST_REQUEST)
        stream.seek(turn[0].position)
        for part in turn:
            crc = 0
            for done in range(0, part.size, _BUFFER_BYTES):
                view = buffer[: part.size - done]
                if stream.readinto(view) != len(view):
                    raise EOFError
                crc = zlib_ng.crc32(view, crc)
            summed.append((part, crc))
    return summed


def _sum_remote(path: StorePath, turn: list[_Part]) -> list[tuple[_Part, int]]:
    """One request, summed as it arrives."""
    sums, current = [0] * len(turn), 0

    def add(position: int, piece: memoryview) -> None:
        nonlocal current
        while piece:
            left = turn[current].position + turn[current].size - position
            taken, piece = piece[:left], piece[left:]
            sums[current] = zlib_ng.crc32(taken, sums[current])
            position += len(taken)
            current += len(taken) == left

    path.fetch(turn[0].position, turn[-1].position + turn[-1].size, add)
    return list(zip(turn, sums, strict=True))
