"""Lays the tensors out in files, and tells each rank what to do. Pure: no I/O, no process group.

Where the store allows it, ranks write their strips *in place* into preallocated files. Otherwise
one rank *assembles* each file from start to end, and the others stage their strips for it. That is
also the way for a tensor whose rows are split between hosts, since on NFS two hosts must not write
one page unsynchronised. The few pages that hosts still share are *contested*, and written
synchronously.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from dcp_hf.pieces import View
from dcp_hf.planners.contents import Contents
from dcp_hf.storage.header import MAX_HEADER_BYTES, encode_header, header_bound, padded_size

# A rank gets files of its own if it has this much to put in them, or a quarter of an even share.
_OWN_BYTES = 64 << 20
# Files to assemble are made small enough to keep this many ranks busy.
_ASSEMBLERS = 64
_NUMBER = re.compile(r"([0-9]{1,18})")


class Strip(NamedTuple):
    """`view` of the tensor `name`, which has `numel` elements and starts at byte `position`."""

    name: str
    dtype: torch.dtype
    numel: int
    position: int
    rank: int
    # The number of the rank's offer; None for a tensor that is carried over from the source.
    offer: int | None
    view: View
    # Set if the strip is only summed: the model's tensor that it comes from.
    witness: str = ""

    @property
    def size(self) -> int:
        return self.view.numel * self.dtype.itemsize

    @property
    def reach(self) -> range:
        """From its first byte in the file to its last."""
        first, last = (
            self.position + n * self.dtype.itemsize for n in (self.view.offset, self.view.last)
        )
        return range(first, last + self.dtype.itemsize)

    @property
    def strided(self) -> bool:
        return len(self.reach) != self.size


@dataclass
class ShardFile:
    name: str
    header: bytes
    size: int
    tensors: list[str]
    # In the order of their first bytes, which is also their order in each rank's parcel.
    strips: list[Strip]
    # None for a file that is written in place.
    assembler: int | None = None


class Patch(NamedTuple):
    file: str
    strips: list[Strip]
    # The numbers of the pages that another host writes too.
    contested: frozenset[int]


@dataclass
class Duty:
    """One rank's part."""

    patches: list[Patch] = field(default_factory=list)
    # By file: the strips to stage for its assembler.
    parcels: dict[str, list[Strip]] = field(default_factory=dict)
    assemblies: list[ShardFile] = field(default_factory=list)
    witnessed: list[Strip] = field(default_factory=list)


def place(
    contents: Contents,
    hosts: Sequence[str],
    names: Callable[[int], list[str]],
    *,
    limit: int,
    seeks: bool,
) -> list[ShardFile]:
    """`names` gives the names of so many files. `limit` counts the header too."""
    sizes = {n: math.prod(shape) * dtype.itemsize for n, (shape, dtype) in contents.tensors.items()}
    writers = {
        name: {share.rank for share in each.written} for name, each in contents.shares.items()
    }
    own: Counter[int] = Counter()
    for name, ranks in writers.items():
        if len(ranks) == 1:
            own[min(ranks)] += sizes[name]
    enough = min(_OWN_BYTES, sum(sizes.values()) // (4 * len(hosts)))

    # By the rank that has them whole, if one has, and by whether they must be assembled.
    groups: defaultdict[tuple[int, bool], list[str]] = defaultdict(list)
    for name in sorted(sizes, key=_natural):
        # An empty tensor has no writer, and should not take a file to itself.
        ranks = writers[name] or {max(own, key=own.__getitem__, default=0)}
        owner = min(ranks) if len(ranks) == 1 and own[min(ranks)] >= enough else -1
        interleaved = len({hosts[rank] for rank in ranks}) > 1 and any(
            share.view.last - share.view.offset >= share.view.numel
            for share in contents.shares[name].written
        )
        groups[owner, interleaved or not seeks].append(name)

    packed: list[tuple[list[str], bool]] = []
    for (owner, assembled), members in sorted(groups.items()):
        share = sum(sizes[name] for name in members) // min(len(hosts), _ASSEMBLERS)
        enough = share if assembled and owner < 0 else limit
        packed += ((each, assembled) for each in _pack(contents, members, sizes, limit, enough))
    files = [
        _lay_out(contents, name, members, sizes)
        for name, (members, _) in zip(names(len(packed)), packed, strict=True)
    ]
    _deal(
        [file for file, (_, assembled) in zip(files, packed, strict=True) if assembled], len(hosts)
    )
    return files


def duties(
    contents: Contents, files: Iterable[ShardFile], hosts: Sequence[str], page: int
) -> list[Duty]:
    found = [Duty() for _ in hosts]
    for file in files:
        by_rank: defaultdict[int, list[Strip]] = defaultdict(list)
        for strip in file.strips:
            by_rank[strip.rank].append(strip)
        if file.assembler is None:
            contested = _contested(file.strips, hosts, page)
            for rank, strips in by_rank.items():
                ends = {number for strip in strips for number in _end_pages(strip, page)}
                found[rank].patches.append(Patch(file.name, strips, frozenset(ends & contested)))
        else:
            found[file.assembler].assemblies.append(file)
            for rank in by_rank.keys() - {file.assembler}:
                found[rank].parcels[file.name] = by_rank[rank]
    for name, shares in contents.shares.items():
        shape, dtype = contents.tensors[name]
        for origin, witnesses in shares.witnesses.items():
            for share in witnesses:
                strip = Strip(name, dtype, math.prod(shape), 0, *share, origin)
                found[share.rank].witnessed.append(strip)
    return found


def _pack(
    contents: Contents, names: list[str], sizes: dict[str, int], limit: int, enough: int
) -> list[list[str]]:
    """Files that stay within `limit`, unless a single tensor does not, and end at `enough`."""
    files: list[list[str]] = []
    data = header = 0
    for name in names:
        entry = header_bound(name, contents.tensors[name].shape)
        if (
            not files
            or (data >= enough and sizes[name])
            or padded_size(header + entry, data + sizes[name]) > limit
            or header + entry > MAX_HEADER_BYTES // 2
        ):
            files.append([])
            data = header = 0
        files[-1].append(name)
        data, header = data + sizes[name], header + entry
    return files


def _lay_out(contents: Contents, file: str, names: list[str], sizes: dict[str, int]) -> ShardFile:
    # The widest first, so that every tensor is aligned to its element.
    names = sorted(names, key=lambda name: -contents.tensors[name].dtype.itemsize)
    header = encode_header({name: contents.tensors[name] for name in names})
    position, strips = len(header), list[Strip]()
    for name in names:
        shape, dtype = contents.tensors[name]
        shares = sorted(contents.shares[name].written, key=lambda share: share.view.offset)
        strips += (Strip(name, dtype, math.prod(shape), position, *share) for share in shares)
        position += sizes[name]
    return ShardFile(file, header, position, names, strips)


def _deal(files: list[ShardFile], world: int) -> None:
    """A file that one rank holds whole is that rank's. The others go to the least busy."""
    held = {file.name: Counter[int]() for file in files}
    for file in files:
        for strip in file.strips:
            held[file.name][strip.rank] += strip.size
    load = [0] * world
    for file in sorted(files, key=lambda file: (len(held[file.name]) > 1, -file.size)):
        holders = held[file.name]
        ranks = holders if len(holders) == 1 else range(world)
        file.assembler = min(ranks, key=lambda rank: (load[rank], -holders[rank]))
        load[file.assembler] += file.size


def _contested(strips: Sequence[Strip], hosts: Sequence[str], page: int) -> set[int]:
    """Strips of different hosts do not interleave, so hosts meet only at the ends of strips."""
    writers: defaultdict[int, set[str]] = defaultdict(set)
    for strip in strips if len(set(hosts)) > 1 else ():
        for number in _end_pages(strip, page):
            writers[number].add(hosts[strip.rank])
    return {number for number, met in writers.items() if len(met) > 1}


def _end_pages(strip: Strip, page: int) -> tuple[int, int]:
    return strip.reach[0] // page, strip.reach[-1] // page


def _natural(name: str) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(_NUMBER.split(name))]
