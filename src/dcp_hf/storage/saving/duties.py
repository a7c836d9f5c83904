"""Tells each rank what to write. Pure: no I/O and no process group.

In a file that is written in place, the few pages that several hosts share are *contested*. Any
other file has *parts*, each of which one rank assembles: the whole file, or in an object store the
parts of an upload. What other ranks have of a part, they stage in their *parcel* for that file.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple

from dcp_hf.planners.contents import Contents
from dcp_hf.planners.encodings import Encoding
from dcp_hf.storage.saving.strips import ShardFile, Strip, sweep
from dcp_hf.storage.stores.objects import PartSizes


class Patch(NamedTuple):
    file: int
    strips: list[Strip]
    # The numbers of the pages that another host writes too.
    contested: frozenset[int]


class Part(NamedTuple):
    file: int
    # From 1; or 0 for a file that has no other part.
    number: int
    span: range
    # As much of the header as lies in the span.
    header: bytes
    # For another rank's, where its first element would be in that rank's parcel.
    strips: dict[Strip, int | None]

    @property
    def suppliers(self) -> set[int]:
        return {strip.rank for strip, origin in self.strips.items() if origin is not None}


@dataclass
class Parcel:
    size: int = 0
    # Each strip with the bytes of the file for which it is staged.
    strips: list[tuple[Strip, range]] = field(default_factory=list)


@dataclass
class Duty:
    """One rank's."""

    patches: list[Patch] = field(default_factory=list)
    # By file.
    parcels: dict[int, Parcel] = field(default_factory=dict)
    parts: list[Part] = field(default_factory=list)
    witnessed: list[Strip] = field(default_factory=list)
    encodings: list[Encoding] = field(default_factory=list)
    # The bytes that it supplies.
    size: int = 0

    @property
    def files(self) -> set[int]:
        return {*self.parcels, *(each.file for each in self.patches), *(p.file for p in self.parts)}


def assign(
    contents: Contents,
    files: Sequence[ShardFile],
    hosts: Sequence[str],
    page: int,
    sizes: PartSizes | None,
) -> list[Duty]:
    """`sizes` is set for a store in which files have parts."""
    duties = [Duty(encodings=contents.encodings.get(rank, [])) for rank in range(len(hosts))]
    load = [0] * len(hosts)
    # What a rank holds whole it must write anyway. The other files then level the load.
    shared = [len({strip.rank for strip in file.strips}) > 1 for file in files]
    for index, file in sorted(enumerate(files), key=lambda each: (shared[each[0]], -each[1].size)):
        for strip in file.strips:
            duties[strip.rank].size += strip.size
        if file.in_place:
            _patch(duties, index, file, hosts, page)
        else:
            spans = list(_cut(file, sizes.for_file(file.size))) if sizes else [range(file.size)]
            _deal(duties, load, index, file, spans)
    for name, shares in contents.shares.items():
        shape, dtype = contents.tensors[name]
        for origin, witnesses in shares.witnesses.items():
            for share in witnesses:
                strip = Strip(name, dtype, math.prod(shape), 0, *share, origin)
                duties[share.rank].witnessed.append(strip)
    return duties


def _patch(
    duties: list[Duty], index: int, file: ShardFile, hosts: Sequence[str], page: int
) -> None:
    """Strips of different hosts do not interleave, so hosts meet only at the ends of strips."""
    by_rank: defaultdict[int, list[Strip]] = defaultdict(list)
    writers: defaultdict[int, set[str]] = defaultdict(set)
    for strip in file.strips:
        by_rank[strip.rank].append(strip)
        for number in _end_pages(strip, page):
            writers[number].add(hosts[strip.rank])
    for rank, strips in by_rank.items():
        ends = (number for strip in strips for number in _end_pages(strip, page))
        contested = frozenset(number for number in ends if len(writers[number]) > 1)
        duties[rank].patches.append(Patch(index, strips, contested))


def _end_pages(strip: Strip, page: int) -> tuple[int, int]:
    return strip.reach[0] // page, strip.reach[-1] // page


def _deal(
    duties: list[Duty], load: list[int], index: int, file: ShardFile, spans: list[range]
) -> None:
    for number, (span, strips) in enumerate(sweep(file.strips, spans), len(spans) > 1):
        windows = {strip: each for strip in strips if (each := strip.packed(span))}
        shares = {s: s.dtype.itemsize * sum(w.numel for w in each) for s, each in windows.items()}
        held: Counter[int] = Counter()
        for strip, size in shares.items():
            held[strip.rank] += size
        # A rank that holds most of it saves the most staging. Otherwise the least busy will do.
        most = [rank for rank, size in held.items() if size > 0.6 * held.total()]
        others = held if len(spans) > 1 and held else range(len(duties))
        rank = min(most or others, key=lambda each: (load[each], -held[each]))
        load[rank] += len(span)

        origins: dict[Strip, int | None] = dict.fromkeys(windows)
        for strip in (strip for strip in windows if strip.rank != rank):
            parcel = duties[strip.rank].parcels.setdefault(index, Parcel())
            first, last = windows[strip][0].offset, windows[strip][-1].local.last
            # Reshapes and permutations nest their axes, so a span is one range of what is staged.
            assert (last + 1 - first) * strip.dtype.itemsize == shares[strip]
            origins[strip] = parcel.size - first * strip.dtype.itemsize
            parcel.strips.append((strip, span))
            parcel.size += shares[strip]
        header = file.header[span.start : span.stop]
        duties[rank].parts.append(Part(index, int(number), span, header, origins))


def _cut(file: ShardFile, sizes: PartSizes) -> Iterator[range]:
    """Parts end where one rank's bytes do, so that only fragments too small for one are staged."""
    edges = [0]
    if not sizes.uniform:
        for edge in _turns(file, sizes.least):
            if min(edge - edges[-1], file.size - edge) >= sizes.least:
                edges.append(edge)
    for start, stop in pairwise([*edges, file.size]):
        if sizes.uniform:
            cuts = list(range(start, stop, sizes.best))
        else:
            # Rounding a cut takes up to 7 bytes from a part.
            size = stop - start
            count = max(1, min(-(-size // sizes.best), size // (sizes.least + 8)))
            cuts = [start, *((start + at * size // count) // 8 * 8 for at in range(1, count))]
        yield from (range(*pair) for pair in pairwise([*cuts, stop]))


def _turns(file: ShardFile, least: int) -> Iterator[int]:
    """Where each run of at least `least` bytes of a single rank starts and stops."""
    runs: list[tuple[int | None, range]] = []
    for _, group in groupby(file.strips, lambda strip: strip.name):
        strips = list(group)
        if any(strip.strided for strip in strips):
            ranks, (first, *_) = {strip.rank for strip in strips}, strips
            whole = range(first.position, first.position + first.numel * first.dtype.itemsize)
            runs.append((first.rank if len(ranks) == 1 else None, whole))
        else:
            runs += ((strip.rank, strip.reach) for strip in strips)
    for rank, neighbours in groupby(runs, lambda run: run[0]):
        spans = [span for _, span in neighbours]
        if rank is not None and spans[-1].stop - spans[0].start >= least:
            yield from (spans[0].start, spans[-1].stop)
