"""This module makes the zip archive that `torch.save` would write, without its tensors' bytes."""

import io
import math
import pickle
import struct
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dcp_hf.catalog import TensorInfo, dtype_name
from dcp_hf.errors import Error
from dcp_hf.pieces import contiguous_strides

STORAGES = {
    torch.float16: "HalfStorage",
    torch.bfloat16: "BFloat16Storage",
    torch.float32: "FloatStorage",
    torch.float64: "DoubleStorage",
}
# Of integers, only tables of indices are written.
_WRITTEN = STORAGES | {torch.int64: "LongStorage"}
# torch's restricted loader understands this protocol.
_PROTOCOL = 2
_ALIGNMENT = 64
# This is the first day that a zip file can record.
_DATE = 0x21
# A field with all bits set says that the number is in a zip64 record.
_MAX_16, _MAX_32 = 0xFFFF, 0xFFFFFFFF


@dataclass(frozen=True)
class TensorPlaceholder:
    """A `TensorPlaceholder` stands for a tensor. Its `label` takes the place of the bytes."""

    label: str
    info: TensorInfo

    def __reduce__(self) -> tuple[Any, ...]:
        shape = self.info.shape
        arguments: Any = (_Storage(self), 0, shape, contiguous_strides(shape), False, OrderedDict())
        return torch._utils._rebuild_tensor_v2, arguments


@dataclass(frozen=True)
class _Storage:
    tensor: TensorPlaceholder


def archive_of(value: object) -> bytes:
    """Returns the archive for a value that holds no tensors."""
    return b"".join(part for part in frame_of(value) if isinstance(part, bytes))


def frame_of(value: object) -> Iterator[bytes | str]:
    """Yields the bytes of a value's archive, and a label where each tensor's bytes belong.

    The tensors' records have no checksums. torch checks none, and can itself omit them.
    """
    stream, tensors = io.BytesIO(), list[TensorPlaceholder]()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> object:
            if not isinstance(value, _Storage):
                return None
            label, (shape, dtype) = value.tensor.label, value.tensor.info
            if dtype not in _WRITTEN:
                raise Error(f"{label} would be {dtype_name(dtype)}: convert with a dtype.")
            tensors.append(value.tensor)
            kind, record = getattr(torch, _WRITTEN[dtype]), str(len(tensors) - 1)
            return "storage", kind, record, "cpu", math.prod(shape)

    Pickler(stream, _PROTOCOL).dump(value)
    small = {"data.pkl": stream.getvalue(), "byteorder": b"little", "version": b"3\n"}
    return _zipped([*small.items(), *((f"data/{n}", tensor) for n, tensor in enumerate(tensors))])


def _zipped(records: Sequence[tuple[str, bytes | TensorPlaceholder]]) -> Iterator[bytes | str]:
    """Yields a zip archive whose records are uncompressed and aligned, as torch writes them."""
    directory, position = bytearray(), 0
    for name, content in records:
        path = f"archive/{name}".encode()
        if isinstance(content, bytes):
            size, checksum = len(content), zlib.crc32(content)
        else:
            size, checksum = math.prod(content.info.shape) * content.info.dtype.itemsize, 0
        short = min(size, _MAX_32)
        fields = struct.pack("<5H3IH", 45, 0, 0, 0, _DATE, checksum, short, short, len(path))
        wide = _wide(size, size, position)
        places = struct.pack("<4H2I", len(wide), 0, 0, 0, 0, min(position, _MAX_32))
        directory += b"PK\1\2\x2d\0" + fields + places + path + wide
        extra = _wide(size, size)
        gap = -(position + 34 + len(path) + len(extra)) % _ALIGNMENT
        extra += b"FB" + struct.pack("<H", gap) + bytes(gap)
        yield (head := b"PK\3\4" + fields + struct.pack("<H", len(extra)) + path + extra)
        yield content if isinstance(content, bytes) else content.label
        position += len(head) + size
    count, length = len(records), len(directory)
    if count >= _MAX_16 or position + length >= _MAX_32:
        sizes = struct.pack("<Q2H2I4Q", 44, 45, 45, 0, 0, count, count, length, position)
        directory += b"PK\6\6" + sizes + b"PK\6\7" + struct.pack("<IQI", 0, position + length, 1)
    count, position = min(count, _MAX_16), min(position, _MAX_32)
    yield (
        bytes(directory)
        + b"PK\5\6"
        + struct.pack("<4H2IH", 0, 0, count, count, length, position, 0)
    )


def _wide(*numbers: int) -> bytes:
    """Returns the zip64 field for those of the numbers that 32 bits cannot hold."""
    large = [number for number in numbers if number >= _MAX_32]
    return struct.pack(f"<2H{len(large)}Q", 1, 8 * len(large), *large) if large else b""
