"""This module encodes and parses version 2 of the checksum file, which has the sums of blocks.

    {"version":2,"files":[["<file>",<length>,<crc>],...],"files_crc32":<crc>,"sections":[...],...}

It is one JSON object, so that a save of any release finds its record of side files in it. But each
byte has a fixed place: the *front*, up to `"sections":[`, gives the length of each weight file's
section, and a load reads only the sections of the files that it needs. docs/storage.md has it all.
"""

import binascii
import json
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from dcp_hf.catalog import TensorInfo
from dcp_hf.storage.blocks import WORD, Grid, Sums
from dcp_hf.storage.header import DTYPES, MAX_DIMS

START, END_OF_FRONT = b'{"version":2,"files":', b',"sections":['
_FILES_CRC = b',"files_crc32":'
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_GRID_KEYS = Grid._fields[1:]
# These are in the order in which a save writes them.
_SECTION_KEYS = "header", "kinds", "names", "kind", "sums"
_KIND_KEYS = "dtype", "shape", *_GRID_KEYS
# What any of the parsers raises for text that is not what the format says.
MALFORMED = (ValueError, TypeError, KeyError, IndexError, RecursionError)


class Kind(NamedTuple):
    """A `Kind` is what tensors of one shape and dtype share."""

    info: TensorInfo
    grid: Grid


class BlockSums:
    """`BlockSums` has the sums of the blocks of some tensors. Without `values`, all are zero.

    Attributes:
        kind_numbers: For each of the `names`, its place in `kinds`.
        starts: Where each tensor's sums begin in `values`, and where the last one's end.
    """

    def __init__(
        self,
        names: list[str],
        kinds: list[Kind],
        kind_numbers: list[int],
        values: Sums | None = None,
    ) -> None:
        self.names, self.kinds, self.kind_numbers = names, kinds, kind_numbers
        blocks = [kind.grid.blocks for kind in kinds]
        self.starts = [0, *accumulate(map(blocks.__getitem__, kind_numbers))]
        self.values = np.zeros(self.starts[-1], WORD) if values is None else values

    @cached_property
    def numbers(self) -> dict[str, int]:
        """Each tensor's place in `names`."""
        return dict(zip(self.names, range(len(self.names)), strict=True))

    def kind(self, name: str) -> Kind:
        return self.kinds[self.kind_numbers[self.numbers[name]]]

    def of(self, name: str) -> Sums:
        """Returns the sums of one tensor."""
        number = self.numbers[name]
        return self.values[self.starts[number] : self.starts[number + 1]]

    def part(self, first: int, stop: int) -> "BlockSums":
        """Returns the sums of the tensors from one place in `names` up to another."""
        own: dict[int, int] = {}
        kind_numbers = [own.setdefault(kind, len(own)) for kind in self.kind_numbers[first:stop]]
        kinds = [self.kinds[kind] for kind in own]
        values = self.values[self.starts[first] : self.starts[stop]]
        return BlockSums(self.names[first:stop], kinds, kind_numbers, values)


class Section(NamedTuple):
    """A `Section` has the CRC-32 of a weight file's header, and the sums of its tensors."""

    header: int
    sums: BlockSums


class Place(NamedTuple):
    """A `Place` is where a section is in the checksum file, with the CRC-32 of those bytes."""

    start: int
    end: int
    crc: int


def encode(files: Mapping[str, Section], provenance: Mapping[str, object]) -> bytes:
    """Returns the content of the checksum file. `provenance` has further top-level keys."""
    sections = [_encode_section(*section) for section in files.values()]
    table = _json([[f, len(text), crc32(text)] for f, text in zip(files, sections, strict=True)])
    front = b"%b%b%b%d%b" % (START, table, _FILES_CRC, crc32(table), END_OF_FRONT)
    rest = b"," + _json(provenance)[1:] if provenance else b"}"
    return b"".join((front, b",".join(sections), b"]", rest))


def _encode_section(header: int, sums: BlockSums) -> bytes:
    kinds = [
        {"dtype": _CODES[dtype], "shape": shape, **dict(zip(_GRID_KEYS, grid[1:], strict=True))}
        for (shape, dtype), grid in sums.kinds
    ]
    fields = {"header": header, "kinds": kinds, "names": sums.names, "kind": sums.kind_numbers}
    values = binascii.b2a_base64(sums.values.tobytes(), newline=False)
    return b'%b,"sums":"%b"}' % (_json(fields)[:-1], values)


def unformatted(content: Any) -> bytes:
    """Returns a reformatted file's front and sections as a save wrote them. See `MALFORMED`.

    It computes no CRC anew, so the recorded ones still show whether a value has changed.
    """
    sections = []
    for fields in content["sections"]:
        kinds = [{key: kind[key] for key in _KIND_KEYS} for kind in fields["kinds"]]
        sections.append({key: fields[key] for key in _SECTION_KEYS} | {"kinds": kinds})
    front = {key: content[key] for key in ("version", "files", "files_crc32")}
    return _json(front | {"sections": sections})


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def parse_front(front: bytes) -> dict[str, Place]:
    """Returns the place of each file's section, from the bytes up to the first. See `MALFORMED`."""
    table, _, recorded = front[len(START) : -len(END_OF_FRONT)].rpartition(_FILES_CRC)
    _require(recorded == b"%d" % crc32(table))
    places, start = {}, len(front)
    for file, length, crc in json.loads(table):
        _require(_are_counts([length, crc]) and file not in places)
        places[file] = Place(start, start + length, crc)
        start += length + 1
    return places


def parse_section(text: bytes, place: Place) -> Section:
    """Returns what the bytes at a place hold. See `MALFORMED`."""
    _require(crc32(text) == place.crc)
    fields = json.loads(text)
    header, names, kind_numbers = fields["header"], fields["names"], fields["kind"]
    _require(type(names) is type(kind_numbers) is list and len(names) == len(kind_numbers))
    _require(_are_counts([header, *kind_numbers]) and {*map(type, names)} <= {str})
    values = np.frombuffer(binascii.a2b_base64(fields["sums"], strict_mode=True), WORD)
    sums = BlockSums(names, list(map(_parse_kind, fields["kinds"])), kind_numbers, values)
    _require(len(values) == sums.starts[-1] and len(sums.numbers) == len(names))
    return Section(header, sums)


def _parse_kind(fields: Any) -> Kind:
    shape, dtype = tuple(fields["shape"]), DTYPES[fields["dtype"]]
    counts = [fields[key] for key in _GRID_KEYS]
    _require(len(shape) <= MAX_DIMS and _are_counts([*shape, *counts]))
    grid = Grid(math.prod(shape) * dtype.itemsize, *counts)
    _require(grid.is_valid())
    return Kind(TensorInfo(shape, dtype), grid)


def _are_counts(values: Sequence[Any]) -> bool:
    return {*map(type, values)} == {int} and min(values) >= 0 and max(values) < 2**62


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError
