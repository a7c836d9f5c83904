"""Positioned reads that scatter a file's rows straight into memory.

One `preadv` serves hundreds of rows, with the short gaps between them read into a sink. It is
called through ctypes because `os.preadv` wants a Python object per row, and building those holds
the GIL for a good part of the time that a cached read takes.
"""

import ctypes
import errno
import mmap
import os
from array import array
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

# Up to here, reading through a gap costs no more than another request, from cache or from disk.
MAX_GAP = 128 * 1024
# IOV_MAX on Linux and macOS.
_MAX_BUFFERS = 1024

_preadv = ctypes.CDLL(None, use_errno=True).preadv
_preadv.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64)
_preadv.restype = ctypes.c_ssize_t


class Rows(NamedTuple):
    """`number` runs of `length` bytes, `step` apart in the file and `stride` apart in memory."""

    position: int
    address: int
    length: int
    number: int = 1
    step: int = 0
    stride: int = 0


class Scatter:
    """For one thread. The caller keeps the memory at each address alive."""

    def __init__(self) -> None:
        self.bytes_moved = self.requests = 0
        self._sink = np.empty(MAX_GAP + mmap.PAGESIZE, np.uint8)
        # The kernel's copy is fastest into aligned memory.
        self._sink_address = self._sink.ctypes.data + -self._sink.ctypes.data % mmap.PAGESIZE

    def read(self, descriptor: int, reads: Iterable[Rows]) -> None:
        """Reads that adjoin in the file share a request. Raises `EOFError` if the file ends."""
        # Pairs of address and length, as in struct iovec.
        table, start, end = array("Q"), 0, 0
        for position, address, length, number, step, stride in reads:
            gap = step - length
            together = _MAX_BUFFERS // 2 if 0 <= gap <= MAX_GAP else 1
            for first in range(0, number, together):
                rows, at = min(together, number - first), address + first * stride
                if rows == 1:
                    more = array("Q", (at, length))
                else:
                    more = array("Q", (0, length, self._sink_address, gap)) * rows
                    addresses = np.arange(at, at + rows * stride, stride, dtype=np.int64)
                    more[::4] = array("Q", addresses.tobytes())
                    del more[-2:]
                if position + first * step != end or len(table) + len(more) > 2 * _MAX_BUFFERS:
                    self._request(descriptor, table, start, end)
                    table, start = array("Q"), position + first * step
                table += more
                end = position + (first + rows - 1) * step + length
        self._request(descriptor, table, start, end)

    def _request(self, descriptor: int, table: "array[int]", start: int, end: int) -> None:
        while start < end:
            done = _preadv(descriptor, table.buffer_info()[0], len(table) // 2, start)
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
                _advance(table, done)


def _advance(table: "array[int]", done: int) -> None:
    """Drops the bytes that a short read has filled."""
    at = 0
    while done >= table[at + 1]:
        done -= table[at + 1]
        at += 2
    del table[:at]
    table[0] += done
    table[1] -= done
