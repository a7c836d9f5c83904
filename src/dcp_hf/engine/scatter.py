"""This module reads rows of a file straight into memory, from a disk or from a remote store.

On a disk, one `preadv` serves hundreds of rows, and reads the short gaps between them into a
throwaway buffer. It is called through ctypes because `os.preadv` needs a Python object for each
row, and building those holds the GIL for much of the time that a cached read takes. Long
runs of a cold file may instead be left to `direct_io.py`.

From a remote store, the rows are copied out of one range as it arrives.
"""

import ctypes
import errno
import mmap
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dcp_hf.engine.direct_io import MIN_RUN, DirectIO, DirectReader
from dcp_hf.engine.requests import Range
from dcp_hf.engine.responses import Responses
from dcp_hf.storage.files import File, reopened

# Reading through a gap up to this long costs no more than another call, from cache or from disk.
MAX_GAP = 128 * 1024
# This is IOV_MAX on Linux and macOS.
_MAX_BUFFERS = 1024

_preadv = ctypes.CDLL(None, use_errno=True).preadv
_preadv.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64)
_preadv.restype = ctypes.c_ssize_t

# One array type serves for memory of any length, since ctypes would make a class for each length.
_Memory = ctypes.c_char * (1 << 46)


class Rows(NamedTuple):
    """`Rows` describes `number` runs of `length` bytes that go from a file into memory.

    The first goes from byte `position` of the file to `address`. They are `step` bytes apart in
    the file and `stride` bytes apart in memory.
    """

    position: int
    address: int
    length: int
    number: int = 1
    step: int = 0
    stride: int = 0

    def memory(self) -> NDArray[np.uint8]:
        """Returns the memory that the rows are read into, as a matrix of bytes."""
        buffer = memoryview(_Memory.from_address(self.address))
        strides = (self.stride if self.number > 1 else self.length, 1)
        return np.ndarray((self.number, self.length), np.uint8, buffer, 0, strides)


class ScatterReader:
    """A `ScatterReader` makes one thread's reads, and counts them.

    It is a context manager that keeps the last local file open. Closing a file raises if the file
    has changed or was cut short. The caller keeps the memory at each address alive.

    Args:
        direct_io: If given, it says which files to read without the page cache.
        responses: If given, remote reads are served from its requests where they can be.
    """

    def __init__(
        self, direct_io: DirectIO | None = None, responses: Responses | None = None
    ) -> None:
        self.bytes_moved = self.requests = 0
        self._direct_io, self._responses = direct_io, responses or Responses()
        self._direct_reader: DirectReader | None = None
        self._file: File | None = None
        self._descriptor = -1
        self._open_file = ExitStack()
        self._gaps = np.empty(MAX_GAP + mmap.PAGESIZE, np.uint8)
        # The kernel's copy is fastest into memory that is aligned to a page.
        self._gaps_address = self._gaps.ctypes.data + -self._gaps.ctypes.data % mmap.PAGESIZE

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        # The open file turns an OSError or an EOFError into an error that names it.
        self._open_file.__exit__(*failure)  # type: ignore[arg-type]

    def read(self, file: File, reads: Sequence[Rows]) -> None:
        """Reads the rows of `file` into memory."""
        if file.path.is_remote:
            self._fetch(file, reads)
            return
        if file is not self._file:
            self._open_file.close()
            self._file, self._descriptor = file, self._open_file.enter_context(reopened(file))
        if self._direct_io:
            reads = [rows for rows in reads if not self._read_directly(self._direct_io, file, rows)]
        for iovecs, start, end in preadv_calls(reads, self._gaps_address):
            self._read_fully(iovecs, start, end)

    def _read_directly(self, direct_io: DirectIO, file: File, rows: Rows) -> bool:
        """Reads the rows with direct I/O, or returns False to leave them to the page cache."""
        position, address, length, number, step, stride = rows
        if length < MIN_RUN or not direct_io.serves(file):
            return False
        reader = self._direct_reader = self._direct_reader or DirectReader(direct_io)
        try:
            for row in range(number):
                self.requests += reader.read(
                    self._descriptor, position + row * step, address + row * stride, length
                )
        except OSError as cause:
            # This is how a file system or a disk refuses direct I/O.
            if cause.errno != errno.EINVAL:
                raise
            direct_io.stop()
            return False
        self.bytes_moved += number * length
        return True

    def _read_fully(self, iovecs: "array[int]", start: int, end: int) -> None:
        """Calls `preadv` until it has read all. Raises `EOFError` if the file ends before that."""
        while start < end:
            done = _preadv(self._descriptor, iovecs.buffer_info()[0], len(iovecs) // 2, start)
            self.requests += 1
            if done < 0:
                if (code := ctypes.get_errno()) == errno.EINTR:
                    continue
                raise OSError(code, os.strerror(code))
            if done == 0:
                raise EOFError
            self.bytes_moved += done
            start += done
            if start < end:
                _skip_filled(iovecs, done)

    def _fetch(self, file: File, reads: Sequence[Rows]) -> None:
        """Fetches one range that spans all the rows."""
        spans = [(r.position, r.position + (r.number - 1) * r.step + r.length, r) for r in reads]
        start, end = min(span[0] for span in spans), max(span[1] for span in spans)

        def receive(position: int, piece: memoryview) -> None:
            data, piece_end = np.frombuffer(piece, np.uint8), position + len(piece)
            for low, high, rows in spans:
                if low < piece_end and high > position:
                    _copy_rows(data, low - position, rows)

        made = self._responses.read(Range(file, start, end), receive)
        self.bytes_moved += sum(request.size for request in made)
        self.requests += len(made)


def preadv_calls(
    reads: Iterable[Rows], gaps_address: int
) -> Iterator[tuple["array[int]", int, int]]:
    """Yields the calls that read these rows. Rows that adjoin in the file share a call.

    A call is its table of addresses and lengths, as in `struct iovec`, and the start and the end
    of what it reads in the file. The gaps that it reads through all go to `gaps_address`.
    """
    iovecs, start, end = array("Q"), 0, 0
    for position, address, length, number, step, stride in reads:
        # Whole tensors that are neighbors in the file come by the thousand.
        if number == 1 and position == end > start and len(iovecs) < 2 * _MAX_BUFFERS:
            iovecs.append(address)
            iovecs.append(length)
            end += length
            continue
        gap = step - length
        together = _MAX_BUFFERS // 2 if 0 <= gap <= MAX_GAP else 1
        for first in range(0, number, together):
            rows, at = min(together, number - first), address + first * stride
            if rows == 1:
                more = array("Q", (at, length))
            else:
                more = array("Q", (0, length, gaps_address, gap)) * rows
                addresses = np.arange(at, at + rows * stride, stride, dtype=np.int64)
                more[::4] = array("Q", addresses.tobytes())
                del more[-2:]
            if position + first * step != end or len(iovecs) + len(more) > 2 * _MAX_BUFFERS:
                if start < end:
                    yield iovecs, start, end
                iovecs, start = array("Q"), position + first * step
            iovecs += more
            end = position + (first + rows - 1) * step + length
    if start < end:
        yield iovecs, start, end


def _skip_filled(iovecs: "array[int]", done: int) -> None:
    """Removes from the table the `done` bytes that a short read has filled."""
    at = 0
    while done >= iovecs[at + 1]:
        done -= iovecs[at + 1]
        at += 2
    del iovecs[:at]
    iovecs[0] += done
    iovecs[1] -= done


def _copy_rows(data: NDArray[np.uint8], offset: int, rows: Rows) -> None:
    """Copies whatever `data` holds of `rows`, the first of which starts at `offset` in it."""
    _, address, length, number, step, stride = rows
    # The rows that lie wholly in the data are copied in one call, and those at its ends one by one.
    touched, whole = range(number), range(0)
    if number > 1 and step > 0:
        first, last = (-offset - length) // step + 1, (len(data) - offset - 1) // step
        touched = range(max(0, first), min(number, last + 1))
        first, last = -(offset // step), (len(data) - offset - length) // step
        whole = range(max(0, first), min(number, last + 1))
    if whole:
        shape = (len(whole), length)
        memory = _Memory.from_address(address + whole.start * stride)
        stored = np.ndarray(shape, np.uint8, data, offset + whole.start * step, (step, 1))
        np.ndarray(shape, np.uint8, memoryview(memory), 0, (stride, 1))[:] = stored
        ends = [*range(touched.start, whole.start), *range(whole.stop, touched.stop)]
    for row in ends if whole else touched:
        begin = offset + row * step
        low, high = max(0, begin), min(len(data), begin + length)
        if low < high:
            ctypes.memmove(address + row * stride + low - begin, data.ctypes.data + low, high - low)
