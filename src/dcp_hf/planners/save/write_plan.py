"""Tells each rank what to write. Pure: no I/O and no process group.

In a file that is written in place, the few pages that several hosts share are *contested*. Any
other file has *parts*, each of which one rank assembles: the whole file, or in an object store the
parts of an upload. What other ranks have of a part, they stage in their *parcel* for that file.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, pairwise
from typing import NamedTuple

from dcp_hf.planners.save.chunks import ShardFile, WriteChunk, sweep
from dcp_hf.planners.save.encodings import Encoding
from dcp_hf.planners.save.global_plan import GlobalSavePlan
from dcp_hf.storage.stores.store import PartSizes


class InPlaceWrite(NamedTuple):
    file: int
    chunks: list[WriteChunk]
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
    chunks: dict[WriteChunk, int | None]

    @property
    def suppliers(self) -> set[int]:
        return {strip.rank for strip, origin in self.chunks.items() if origin is not None}


@dataclass
class StagedChunks:
    size: int = 0
    # Each strip with the bytes of the file for which it is staged.
    chunks: list[tuple[WriteChunk, range]] = field(default_factory=list)


@dataclass
class WritePlan:
    """One rank's."""

    patches: list[InPlaceWrite] = field(default_factory=list)
    # By file.
    parcels: dict[int, StagedChunks] = field(default_factory=dict)
    parts: list[Part] = field(default_factory=list)
    witnessed: list[WriteChunk] = field(default_factory=list)
    encodings: list[Encoding] = field(default_factory=list)
    # The bytes that it supplies.
    size: int = 0

    # The files to assemble of which it has everything. Cutting those up is left to the rank.
    whole: dict[int, ShardFile] = field(default_factory=dict)
    sizes: PartSizes | None = None

    @property
    def files(self) -> set[int]:
        return {
            *self.parcels,
            *self.whole,
            *(p.file for p in self.patches),
            *(p.file for p in self.parts),
        }

    @property
    def uploads(self) -> set[int]:
        """The files of which it sends one of several parts."""
        own = (n for n, file in self.whole.items() if next(_cut(file, self.sizes)).stop < file.size)
        return {*own, *(part.file for part in self.parts if part.number)}

    def all_parts(self) -> list[Part]:
        parts = list(self.parts)
        for index, file in self.whole.items():
            spans = list(_cut(file, self.sizes))
            for number, (span, chunks) in enumerate(sweep(file.chunks, spans), len(spans) > 1):
                header = file.header[span.start : span.stop]
                parts.append(Part(index, int(number), span, header, dict.fromkeys(chunks)))
        return parts


def assign(
    contents: GlobalSavePlan,
    files: Sequence[ShardFile],
    hosts: Sequence[str],
    page: int,
    sizes: PartSizes | None,
) -> list[WritePlan]:
    """`sizes` is set for a store in which files have parts."""
    duties = [
        WritePlan(encodings=contents.encodings.get(rank, []), sizes=sizes)
        for rank in range(len(hosts))
    ]
    load = [0] * len(hosts)
    # What a rank holds whole it must write anyway. The other files then level the load.
    shared = [len({strip.rank for strip in file.chunks}) > 1 for file in files]
    for index, file in sorted(enumerate(files), key=lambda each: (shared[each[0]], -each[1].size)):
        for strip in file.chunks:
            duties[strip.rank].size += strip.size
        if file.in_place:
            _patch(duties, index, file, hosts, page)
        elif file.chunks and not shared[index]:
            duties[file.chunks[0].rank].whole[index] = file
            load[file.chunks[0].rank] += file.size
        else:
            _deal(duties, load, index, file, list(_cut(file, sizes, turns=True)))
    for name, shares in contents.shares.items():
        shape, dtype = contents.tensors[name]
        for origin, witnesses in shares.witnesses.items():
            for share in witnesses:
                strip = WriteChunk(name, dtype, math.prod(shape), 0, *share, origin)
                duties[share.rank].witnessed.append(strip)
    return duties


def _patch(
    duties: list[WritePlan], index: int, file: ShardFile, hosts: Sequence[str], page: int
) -> None:
    """Strips of different hosts do not interleave, so hosts meet only at the ends of strips."""
    by_rank: defaultdict[int, list[WriteChunk]] = defaultdict(list)
    for strip in file.chunks:
        by_rank[strip.rank].append(strip)
    ends, writers, contested = defaultdict[int, set[int]](set), dict[int, str](), set[int]()
    for strip in file.chunks if len({hosts[rank] for rank in by_rank}) > 1 else ():
        reach, host = strip.reach, hosts[strip.rank]
        for number in (reach.start // page, (reach.stop - 1) // page):
            ends[strip.rank].add(number)
            if writers.setdefault(number, host) != host:
                contested.add(number)
    for rank, chunks in by_rank.items():
        duties[rank].patches.append(InPlaceWrite(index, chunks, frozenset(ends[rank] & contested)))


def _deal(
    duties: list[WritePlan], load: list[int], index: int, file: ShardFile, spans: list[range]
) -> None:
    for number, (span, chunks) in enumerate(sweep(file.chunks, spans), len(spans) > 1):
        shares = [(strip, staged) for strip in chunks if (staged := strip.staged(span))]
        held: Counter[int] = Counter()
        for strip, staged in shares:
            held[strip.rank] += len(staged)
        # A rank that holds most of it saves the most staging. Otherwise the least busy will do.
        most = [rank for rank, size in held.most_common(1) if size > 0.6 * held.total()]
        others = held if len(spans) > 1 and held else range(len(duties))
        rank = min(most or others, key=lambda each: (load[each], -held[each]))
        load[rank] += len(span)

        origins: dict[WriteChunk, int | None] = {}
        for strip, staged in shares:
            if strip.rank == rank:
                origins[strip] = None
                continue
            if (parcel := duties[strip.rank].parcels.get(index)) is None:
                parcel = duties[strip.rank].parcels[index] = StagedChunks()
            origins[strip] = parcel.size - staged.start
            parcel.chunks.append((strip, span))
            parcel.size += len(staged)
        header = file.header[span.start : span.stop]
        duties[rank].parts.append(Part(index, int(number), span, header, origins))


def _cut(file: ShardFile, sizes: PartSizes | None, *, turns: bool = False) -> Iterator[range]:
    """With `turns`, parts end where a rank's bytes do, so that only fragments are staged."""
    if sizes is None:
        yield range(file.size)
        return
    edges, sizes = [0], sizes.for_file(file.size)
    if turns and not sizes.uniform:
        for edge in _turns(file, sizes.least):
            if min(edge - edges[-1], file.size - edge) >= sizes.least:
                edges.append(edge)
    for start, stop in pairwise([*edges, file.size]):
        if sizes.uniform:
            cuts: Iterable[int] = range(start, stop, sizes.best)
        else:
            # Rounding a cut takes up to 7 bytes from a part.
            size = stop - start
            count = max(1, min(-(-size // sizes.best), size // (sizes.least + 8)))
            later = range(start * count + size, stop * count, size)
            cuts = chain([start], (at // count // 8 * 8 for at in later))
        yield from (range(*pair) for pair in pairwise(chain(cuts, [stop])))


def _turns(file: ShardFile, least: int) -> Iterator[int]:
    """Where each run of at least `least` bytes of a single rank starts and stops."""
    runs: list[tuple[int | None, range]] = []
    for _, group in groupby(file.chunks, lambda strip: strip.name):
        chunks = list(group)
        if any(strip.strided for strip in chunks):
            ranks, (first, *_) = {strip.rank for strip in chunks}, chunks
            whole = range(first.position, first.position + first.numel * first.dtype.itemsize)
            runs.append((first.rank if len(ranks) == 1 else None, whole))
        else:
            runs += ((strip.rank, strip.reach) for strip in chunks)
    for rank, neighbors in groupby(runs, lambda run: run[0]):
        spans = [span for _, span in neighbors]
        if rank is not None and spans[-1].stop - spans[0].start >= least:
            yield from (spans[0].start, spans[-1].stop)
