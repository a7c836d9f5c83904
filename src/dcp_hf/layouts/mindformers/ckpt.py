"""This module declares MindSpore's `.ckpt` format.

A file is a sequence of protobuf records, each of which ends in a tensor's bytes. A tensor that is
too large for one record takes several in a row, all with its name and its whole shape.
`storage/mindspore.py` reads the format.
"""

import math
from collections.abc import Callable, Iterator, Mapping

from dcp_hf.catalog import TensorInfo, dtype_name
from dcp_hf.errors import Error
from dcp_hf.layouts.framework import CopiedEntry, FrameworkFile, size_of
from dcp_hf.storage.mindspore import TYPES

# This is MindSpore's own limit. A protobuf field must be under 2 GiB.
RECORD_BYTES = 512 << 20
# The name of a record's entry has this between the tensor's name and the record's first row.
_FROM_ROW = " from row "


def ckpt_file(name: str, whole: Callable[[], Mapping[str, CopiedEntry]]) -> FrameworkFile:
    """Returns the `.ckpt` file of the tensors that `whole` gives, with an entry for each record."""
    return FrameworkFile(name, lambda: dict(_records(whole())), _file_format)


def _records(tensors: Mapping[str, CopiedEntry]) -> Iterator[tuple[str, CopiedEntry]]:
    """Splits each tensor by rows into entries that fit into a record."""
    for name, entry in tensors.items():
        if entry.dtype not in TYPES:
            raise Error(f"{name} would be {dtype_name(entry.dtype)}: convert with a dtype.")
        rows = entry.shape[0]
        step = max(1, RECORD_BYTES * rows // size_of(entry))
        for first in range(0, rows, step):
            part = entry.expr.narrow(0, first, min(step, rows - first))
            yield f"{name}{_FROM_ROW}{first}", entry._replace(expr=part)


def _file_format(records: Mapping[str, TensorInfo]) -> Iterator[bytes | str]:
    """Yields the protobuf bytes that precede each record's data, and then the record's name."""
    rows: dict[str, int] = {}
    for record, (shape, _) in records.items():
        name = record.partition(_FROM_ROW)[0]
        rows[name] = rows.get(name, 0) + shape[0]
    for record, (shape, dtype) in records.items():
        name, size = record.partition(_FROM_ROW)[0], math.prod(shape) * dtype.itemsize
        dims = b"".join(b"\x08" + _varint(n) for n in (rows[name], *shape[1:]))
        tensor = dims + _field(2, TYPES[dtype].encode()) + _field(3, b"", size)
        yield _field(1, _field(1, name.encode()) + _field(2, tensor, size), size)
        yield record


def _field(number: int, start: bytes, following: int = 0) -> bytes:
    """Returns the beginning of a length-delimited field that has `following` more bytes."""
    return bytes([number << 3 | 2]) + _varint(len(start) + following) + start


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
