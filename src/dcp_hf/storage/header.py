"""This module reads, checks and encodes the header of a safetensors file.

The file is 8 bytes that give the header's length, then the header's JSON, then the tensors' bytes.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from json.encoder import encode_basestring_ascii
from operator import itemgetter, mul, sub
from typing import Any, NamedTuple

import torch

from dcp_hf.catalog import TensorInfo, dtype_name
from dcp_hf.errors import Error, Problems, human_size
from dcp_hf.pieces import Shape
from dcp_hf.storage.files import File, StorePath, parse_object, refuse_lfs_pointer

# This is safetensors' own limit. 300,000 tensors in one file take about 40 MB.
MAX_HEADER_BYTES = 100_000_000
MAX_TENSORS = 1_000_000
# This is enough for some 500 tensors.
_USUAL_HEADER_BYTES = 64 << 10
# This bounds the work of proving coverage, which doubles with each dimension.
MAX_DIMS = 8

# Under this key, torch's HuggingFaceStorageWriter records a rank's offsets in the whole tensors.
_SHARDING = "DCP_SHARDING_INFO"
_METADATA = "__metadata__"

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_ITEMSIZES = {code: dtype.itemsize for code, dtype in DTYPES.items()}
_FIELDS = itemgetter("dtype", "shape", "data_offsets")


class Chunk(NamedTuple):
    """A `Chunk` is a tensor's bytes in a file.

    Attributes:
        start: Where the chunk lies in a larger tensor, if it is one rank's box of one.
    """

    file: File
    position: int
    shape: Shape
    dtype: torch.dtype
    start: Shape | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Chunks(Mapping[str, Chunk]):
    """`_Chunks` keeps a checked header in columns, and makes a `Chunk` when it is asked for one.

    A rank of a large job uses a few of the tensors in each file that it opens.
    """

    def __init__(
        self,
        file: File,
        data: int,
        names: Iterable[str],
        begins: Sequence[int],
        shapes: Sequence[Shape],
        dtypes: Sequence[torch.dtype],
    ) -> None:
        self._file, self._data = file, data
        self._numbers = dict(zip(names, range(len(begins)), strict=True))
        self._begins, self._shapes, self._dtypes = begins, shapes, dtypes

    def __getitem__(self, name: str) -> Chunk:
        at = self._numbers[name]
        return Chunk(self._file, self._data + self._begins[at], self._shapes[at], self._dtypes[at])

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)


def read_header(path: StorePath, expected: int = _USUAL_HEADER_BYTES) -> Mapping[str, Chunk]:
    """Returns a file's tensors. A remote header takes one request if `expected` bytes hold it."""
    return parse_header(*read_header_text(path, expected))


def read_header_text(path: StorePath, expected: int = _USUAL_HEADER_BYTES) -> tuple[File, bytes]:
    """Returns the version of the file, and the JSON of its header."""
    with path.open_ranges(expected) as (read, file):
        start = read(0, 32)
        refuse_lfs_pointer(path, start)
        length = int.from_bytes(start[:8], "little")
        if len(start) > 8 and start[8:].lstrip()[:1] not in (b"{", b""):
            raise Error(
                f"{path} is not a safetensors file. Nothing else is read, pickles least of all: "
                "fetch it again, or convert it with save_pretrained."
            )
        if length > MAX_HEADER_BYTES:
            raise Error(
                f"{path} claims a header of {human_size(length)}, over the limit of "
                f"{human_size(MAX_HEADER_BYTES)}: it is damaged; fetch it again."
            )
        _check_not_truncated(file, 8 + length)
        return file, read(8, 8 + length)


def parse_header(file: File, text: bytes) -> Mapping[str, Chunk]:
    """Returns the tensors that a header describes, and checks that they fill the file exactly."""
    path, length = file.path, len(text)
    entries = parse_object(text, f"The header of {path}")
    metadata = entries.pop(_METADATA, None)
    check_count(len(entries), path)
    if (chunks := _sound_chunks(file, 8 + length, entries)) is None:
        chunks = {name: _chunk(file, 8 + length, name, entry) for name, entry in entries.items()}
        _check_layout(file, 8 + length, chunks)
    if isinstance(metadata, dict) and isinstance(sharding := metadata.get(_SHARDING), str):
        starts = parse_object(sharding, f"{_SHARDING} in {path}")
        return {name: _placed(name, chunk, starts.get(name)) for name, chunk in chunks.items()}
    return chunks


def check_storable(tensors: Mapping[str, TensorInfo]) -> None:
    """Raises if safetensors cannot hold some of these tensors."""
    problems = Problems()
    sound = (
        _METADATA not in tensors
        and "".join(tensors).isprintable()
        and all(dtype in _CODES and len(shape) <= MAX_DIMS for shape, dtype in {*tensors.values()})
    )
    for name, (shape, dtype) in () if sound else tensors.items():
        if dtype not in _CODES:
            problems.add(
                "safetensors has no such dtype. Cast these:", f"{name} ({dtype_name(dtype)})"
            )
        if len(shape) > MAX_DIMS:
            problems.add(f"These have more than {MAX_DIMS} dimensions. Reshape them:", name)
        if name == _METADATA or not name.isprintable():
            problems.add("safetensors cannot hold these names. Choose others:", name)
    problems.raise_any()
    check_count(len(tensors), "The state dict")


def encode_header(tensors: Mapping[str, TensorInfo], metadata: Mapping[str, str] = {}) -> bytes:
    """Returns the header for these tensors in this order, with its length and its padding."""
    described = json.dumps({"format": "pt", **metadata}, separators=(",", ":"))
    entries, end = [f'"{_METADATA}":{described}'], 0
    for name, info in tensors.items():
        fields, size = _described(info)
        key, begin, end = encode_basestring_ascii(name), end, end + size
        entries.append(f'{key}:{{{fields},"data_offsets":[{begin},{end}]}}')
    text = f"{{{','.join(entries)}}}".encode()
    text += b" " * (-(8 + len(text)) % _alignment(end))
    return len(text).to_bytes(8, "little") + text


@lru_cache(maxsize=1024)
def _described(info: TensorInfo) -> tuple[str, int]:
    """Returns a tensor's dtype and shape as a header has them, and its number of bytes."""
    shape, dtype = info
    fields = f'"dtype":"{_CODES[dtype]}","shape":[{",".join(map(str, shape))}]'
    return fields, math.prod(shape) * dtype.itemsize


def header_bound(name: str, shape: Shape) -> int:
    """Returns the most bytes that a tensor adds to a header."""
    return len(encode_basestring_ascii(name)) + _digits(shape) + 80


@lru_cache(maxsize=1024)
def _digits(shape: Shape) -> int:
    return len(str(shape))


def expected_header(names: Iterable[str]) -> int:
    """Returns a little more than a header of these tensors usually takes, padding included."""
    return 4096 + sum(len(name) + 90 for name in names)


def padded_size(entries: int, data: int) -> int:
    """Returns the most that a file takes, given its entries' bounds and its tensors' bytes."""
    return 40 + entries + _alignment(data) + data


def _alignment(data: int) -> int:
    """Puts the first tensor on a page, so that most end on one, unless that bloats the file."""
    return 4096 if data >= 1 << 20 else 8


def check_count(tensors: int, path: StorePath | str) -> None:
    """Raises if a file or a state dict has more tensors than the limit."""
    if tensors > MAX_TENSORS:
        raise Error(
            f"{path} lists {tensors:,} tensors, over the limit of {MAX_TENSORS:,}: "
            "split the checkpoint."
        )


def _sound_chunks(file: File, data: int, entries: dict[str, Any]) -> Mapping[str, Chunk] | None:
    """Makes the checks of `_chunk` and `_check_layout` on all entries at once.

    It returns None if any fails, and leaves it to those two to say which entry is at fault.
    """
    try:
        codes, lists, offsets = zip(*map(_FIELDS, entries.values()), strict=True)
        begins, ends = zip(*offsets, strict=True)
        # Types come first, since 1.0 and true are equal to 1.
        if {*map(type, lists)} != {list} or {*map(type, chain(begins, ends, *lists))} != {int}:
            return None
        shapes = list(map(tuple, lists))
        dtypes = list(map(DTYPES.__getitem__, codes))
    except (TypeError, KeyError, ValueError):
        return None
    counts = dict.fromkeys(shapes, 0)
    for shape in counts:
        if len(shape) > MAX_DIMS or not _are_counts(list(shape)):
            return None
        counts[shape] = math.prod(shape)
    sizes = map(mul, map(counts.__getitem__, shapes), map(_ITEMSIZES.__getitem__, codes))
    if list(sizes) != list(map(sub, ends, begins)):
        return None
    firsts, lasts = zip(*sorted(offsets), strict=True)
    if (*firsts, file.size - data) != (0, *lasts):
        return None
    # Equal shapes become one object.
    distinct = {shape: shape for shape in counts}
    return _Chunks(file, data, entries, begins, list(map(distinct.__getitem__, shapes)), dtypes)


def _chunk(file: File, data: int, name: str, entry: Any) -> Chunk:
    """Checks one entry of a header, whose offsets count from the position `data`."""
    try:
        code, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        valid = type(code) is str and type(shape) is list and _are_counts([*shape, begin, end])
    except (TypeError, KeyError, ValueError):
        valid = False
    if not valid:
        raise _damaged(file, f"the entry for {name!r} is malformed")
    if code not in DTYPES:
        raise Error(f"{file.path}: {name!r} has the dtype {code!r}, which is not supported.")
    if len(shape) > MAX_DIMS:
        raise Error(f"{file.path}: {name!r} has more than the limit of {MAX_DIMS} dimensions.")
    chunk = Chunk(file, data + begin, tuple(shape), DTYPES[code])
    if (size := chunk.size) != end - begin:
        raise _damaged(file, f"{name!r} takes {size} bytes but is given {end - begin}")
    return chunk


def _check_layout(file: File, data: int, chunks: Mapping[str, Chunk]) -> None:
    """Checks that the tensors follow one another to the file's end, as safetensors demands."""
    end = data
    for position, size, name in sorted((c.position, c.size, n) for n, c in chunks.items()):
        if position < end:
            raise _damaged(file, f"the bytes of {name!r} overlap another tensor's")
        if position > end:
            raise _damaged(file, f"the offsets of {name!r} are out of range or leave a gap")
        end += size
    _check_not_truncated(file, end)
    if file.size > end:
        raise _damaged(file, f"{human_size(file.size - end)} follow its last tensor")


def _placed(name: str, chunk: Chunk, record: Any) -> Chunk:
    """Adds to a chunk the offsets in the whole tensor that torch's writer has recorded."""
    start = record.get("saved_offsets") if isinstance(record, dict) else None
    if not isinstance(start, list) or not _are_counts(start) or len(start) != len(chunk.shape):
        raise _damaged(chunk.file, f"{_SHARDING} does not place {name!r}")
    return chunk._replace(start=tuple(start))


def _are_counts(values: list[Any]) -> bool:
    return not values or (
        {*map(type, values)} == {int} and min(values) >= 0 and max(values) < 2**62
    )


def _check_not_truncated(file: File, size: int) -> None:
    if file.size < size:
        raise Error(
            f"{file.path} is {human_size(file.size)} but its header needs {human_size(size)} "
            f"({size - file.size:,} bytes more): the download was cut short; fetch it again."
        )


def _damaged(file: File, cause: str) -> Error:
    return Error(f"{file.path} is damaged: {cause}. Fetch it again.")
