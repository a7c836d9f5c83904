"""The zip archive in which `torch.save` wraps a value, made without the tensor's bytes."""

import io
import math
import pickle
import struct
import zlib
from collections import OrderedDict
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from dcp_hf.pieces import Shape, contiguous_strides

STORAGES = {
    torch.float16: "HalfStorage",
    torch.bfloat16: "BFloat16Storage",
    torch.float32: "FloatStorage",
    torch.float64: "DoubleStorage",
}
# What torch's restricted loader understands.
_PROTOCOL = 2
_ALIGNMENT = 64
# The first day that a zip file can record.
_DATE = 0x21


class Wrapping(NamedTuple):
    """What goes before and after a tensor's bytes."""

    head: bytes
    tail: bytes


def archive_of(value: object) -> bytes:
    """For plain data."""
    return b"".join(_wrapping(pickle.dumps(value, _PROTOCOL), None))


@lru_cache(maxsize=1024)
def wrapping_of(shape: Shape, dtype: torch.dtype) -> Wrapping:
    """For a tensor of less than 4 GiB."""
    storage, stream = object(), io.BytesIO()
    identity = ("storage", getattr(torch, STORAGES[dtype]), "0", "cpu", math.prod(shape))

    class Described:
        def __reduce__(self) -> tuple[Any, ...]:
            arguments: Any = (storage, 0, shape, contiguous_strides(shape), False, OrderedDict())
            return torch._utils._rebuild_tensor_v2, arguments

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> object:
            return identity if value is storage else None

    Pickler(stream, _PROTOCOL).dump(Described())
    return _wrapping(stream.getvalue(), math.prod(shape) * dtype.itemsize)


def _wrapping(pickled: bytes, size: int | None) -> Wrapping:
    """The tensor's record comes last, and has no checksum. torch checks none, and can omit them."""
    small = {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}
    records = [(name, content, len(content)) for name, content in small.items()]
    records += [] if size is None else [("data/0", b"", size)]
    head = directory = b""
    for name, content, length in records:
        path = f"archive/{name}".encode()
        fields = struct.pack("<5H3IH", 20, 0, 0, 0, _DATE, zlib.crc32(content), length, length, len(path))
        directory += b"PK\1\2\x14\0" + fields + struct.pack("<4H2I", 0, 0, 0, 0, 0, len(head)) + path
        gap = -(len(head) + 34 + len(path)) % _ALIGNMENT
        padding = b"FB" + struct.pack("<H", gap) + bytes(gap)
        head += b"PK\3\4" + fields + struct.pack("<H", len(padding)) + path + padding + content
    count, end = len(records), len(head) + (size or 0)
    last = b"PK\5\6" + struct.pack("<4H2IH", 0, 0, count, count, len(directory), end, 0)
    return Wrapping(head, directory + last)
