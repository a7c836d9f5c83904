"""This module finds the tensors in one of MindSpore's `.ckpt` files, and checks the file's CRC.

The file is a sequence of protobuf records. Each has a tensor's name, whole shape and type, and ends
in some of its bytes. Only the start of each record is read, and nothing in it is imported or run.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from zlib_ng.zlib_ng import crc32

from dcp_hf.errors import Error
from dcp_hf.pieces import Shape
from dcp_hf.storage.files import ReadRange, StorePath
from dcp_hf.storage.header import MAX_DIMS, MAX_TENSORS, Chunk

TYPES = {
    torch.float16: "Float16",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float32",
    torch.float64: "Float64",
}
_DTYPES = {name: dtype for dtype, name in TYPES.items()}
# A record's name, shape and type must be within this many bytes of its start.
_START_BYTES = 4096
# With `crc_check=True`, this word and the CRC-32 of all the records follow them.
_TRAILER, _CRC_BYTES = b"crc_num", 10
_CRC_READ = 16 << 20
# These are the first bytes of protobuf's fields, which give their numbers and their encodings.
_RECORD, _NAME, _TENSOR, _MAP = 0x0A, 0x0A, 0x12, 0x1A
_DIM, _TYPE, _DATA = 0x08, 0x12, 0x1A


class CkptTensor(NamedTuple):
    """A `CkptTensor` is one tensor of a `.ckpt` file.

    `chunks` are the successive runs of its elements. Only a floating-point tensor has any.
    """

    shape: Shape
    chunks: list[Chunk]


class _Record(NamedTuple):
    """A `_Record` describes a tensor, and gives the range of the file with some of its bytes."""

    name: str
    shape: Shape
    type: str
    data: range


class _Fields:
    """`_Fields` reads protobuf fields from the start of a record, and raises `ValueError`."""

    def __init__(self, content: bytes, position: int) -> None:
        self._content, self._start, self.position = content, position, position

    def take(self, size: int) -> bytes:
        at, self.position = self.position - self._start, self.position + size
        if at + size > len(self._content):
            raise ValueError("a field is cut short or too long")
        return self._content[at : at + size]

    def number(self) -> int:
        value = 0
        for shift in range(0, 63, 7):
            (byte,) = self.take(1)
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise ValueError("a number is too large")

    def skip(self, key: int) -> bool:
        """Passes the key of the next field and returns True, if it is `key`."""
        found = self._content.startswith(bytes([key]), self.position - self._start)
        self.position += found
        return found

    def length(self, key: int) -> int:
        """Passes the key and the length of the next field, and returns the length."""
        if not self.skip(key):
            raise ValueError("a field is not the one that MindSpore writes there")
        return self.number()

    def end(self, key: int) -> int:
        """Enters the next field, and returns the position at which it ends."""
        return self.length(key) + self.position


def read_ckpt(path: StorePath, *, verify: bool) -> dict[str, CkptTensor]:
    """Returns a file's tensors. With `verify`, a file that has a CRC is read whole to check it."""
    tensors: dict[str, CkptTensor] = {}
    with path.open_ranges(_START_BYTES) as (read, file):
        previous = _Record("", (), "", range(0))
        try:
            for record in _records(read, file.size):
                if record.name in tensors and record[:3] != previous[:3]:
                    raise ValueError(f"it has two tensors named {record.name}")
                chunks = tensors.setdefault(record.name, CkptTensor(record.shape, [])).chunks
                if dtype := _DTYPES.get(record.type):
                    count, rest = divmod(len(record.data), dtype.itemsize)
                    if rest:
                        raise ValueError(f"a record of {record.name} ends within an element")
                    chunks.append(Chunk(file, record.data.start, (count,), dtype))
                previous = record
            for name, (shape, chunks) in tensors.items():
                if chunks and sum(chunk.shape[0] for chunk in chunks) != math.prod(shape):
                    raise ValueError(f"the records of {name} do not add up to the shape {shape}")
        except ValueError as cause:
            raise Error(
                f"{path} is damaged or encrypted, or is not one of MindSpore's: {cause}. Fetch it "
                "again, or have MindSpore save it without enc_key."
            ) from None
        if verify and previous.data.stop < file.size:
            _check_crc(path, read, previous.data.stop, file.size)
    return tensors


def _records(read: ReadRange, size: int) -> Iterator[_Record]:
    """Yields the records up to the end of the file, or up to its CRC."""
    position = 0
    for _ in range(MAX_TENSORS):
        start = read(position, min(size, position + _START_BYTES)) if position < size else b""
        if not start or (start[:-_CRC_BYTES] == _TRAILER and position + len(start) == size):
            return
        record = _parse(_Fields(start, position))
        if (position := record.data.stop) > size:
            raise ValueError(f"it ends within {record.name}")
        yield record
    raise ValueError(f"it has over {MAX_TENSORS:,} records")


def _parse(fields: _Fields) -> _Record:
    end = fields.end(_RECORD)
    name = fields.take(fields.length(_NAME)).decode()
    if fields.skip(_MAP):
        raise ValueError(f"{name} is a MapParameter")
    tensor_end, dims = fields.end(_TENSOR), list[int]()
    while len(dims) < MAX_DIMS and fields.skip(_DIM):
        dims.append(fields.number())
    type_name = fields.take(fields.length(_TYPE)).decode()
    if not fields.end(_DATA) == tensor_end == end:
        raise ValueError(f"the lengths in a record of {name} disagree")
    data = range(fields.position, end)
    # Older releases give a scalar the one dimension 0.
    return _Record(name, () if dims == [0] and data else tuple(dims), type_name, data)


def _check_crc(path: StorePath, read: ReadRange, end: int, size: int) -> None:
    """Raises unless the bytes before `end` have the CRC with which the file ends."""
    crc = 0
    for start in range(0, end, _CRC_READ):
        crc = crc32(read(start, min(end, start + _CRC_READ)), crc)
    if crc != int.from_bytes(read(size - _CRC_BYTES, size), "big"):
        raise Error(
            f"{path} does not have the CRC that MindSpore recorded in it, so it is damaged: fetch "
            "it again. To do without the check, use HFReader(path, verify=False)."
        )
