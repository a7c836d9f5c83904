"""This module makes each rank's `WritePlan`, which tells it what to write and where.

In a file that is written in place, the few pages that several hosts share are *contested*. Any
other file consists of *parts*, each of which one rank assembles: the whole file, or in an object
store the parts of an upload. The other ranks *stage* their chunks of a part in the store, from
where the assembling rank reads them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, pairwise
from typing import NamedTuple

from dcp_hf.planners.quantized.encode_plan import Encoding
from dcp_hf.planners.save.files import ShardFile, WriteChunk, sweep
from dcp_hf.planners.save.global_plan import GlobalSavePlan
from dcp_hf.storage.stores.store import PartSizes
from dcp_hf.storage.wire import Table

# A rank that holds more than this share of a part assembles it, which saves the most staging.
_MAJORITY = 0.6


class InPlaceWrite(NamedTuple):
    """An `InPlaceWrite` lists the chunks that one rank writes straight into one file."""

    file: int
    chunks: list[WriteChunk]
    # The numbers of the pages that another host writes too.
    contested: frozenset[int]


class Part(NamedTuple):
    """A `Part` is a range of a file that one rank assembles and writes."""

    file: int
    # Parts are numbered from 1. The number is 0 if the file has no other part.
    number: int
    span: range
    # As much of the file's header as lies in the span.
    header: bytes
    # The value is None for the assembling rank's own chunks. For another rank's, it is the offset
    # at which the chunk's first element would lie among that rank's `StagedChunks`.
    chunks: dict[WriteChunk, int | None]

    @property
    def suppliers(self) -> set[int]:
        """The other ranks, whose staged chunks the part needs."""
        return {chunk.rank for chunk, offset in self.chunks.items() if offset is not None}


@dataclass
class StagedChunks:
    """`StagedChunks` lists what one rank stages of one file, back to back and without gaps."""

    size: int = 0
    # Each chunk comes with the range of the file for which it is staged.
    chunks: list[tuple[WriteChunk, range]] = field(default_factory=list)


@dataclass
class WritePlan:
    """A `WritePlan` is everything that one rank writes in a save. Files go by their numbers."""

    # The largest page size among the ranks, by which contested pages are numbered.
    page_size: int
    # Whether each rank must sync what it writes in place. On a single host the coordinator syncs
    # the files instead, once no rank is writing to their pages.
    several_hosts: bool
    part_sizes: PartSizes | None
    # The rank's share in each weight that is quantized as it is saved.
    encodings: list[Encoding]

    in_place: list[InPlaceWrite] = field(default_factory=list)
    # What it stages for other ranks, by file.
    staged: dict[int, StagedChunks] = field(default_factory=dict)
    # The parts that it assembles of files to which several ranks contribute.
    parts: list[Part] = field(default_factory=list)
    # The files that it assembles from its own chunks alone. To spare the coordinator, the rank
    # itself cuts these into parts.
    whole_files: dict[int, ShardFile] = field(default_factory=dict)
    # The chunks that it only checksums, for tied-weight checks.
    tied_checks: list[WriteChunk] = field(default_factory=list)
    # The number of bytes that it supplies.
    size: int = 0

    @property
    def files(self) -> set[int]:
        """The files to which the rank contributes in any way."""
        return {
            *self.staged,
            *self.whole_files,
            *(write.file for write in self.in_place),
            *(part.file for part in self.parts),
        }

    @property
    def uploads(self) -> set[int]:
        """The files of which the rank sends one of several parts."""
        whole = self.whole_files.items()
        own = (n for n, file in whole if next(_part_spans(file, self.part_sizes)).stop < file.size)
        return {*own, *(part.file for part in self.parts if part.number)}

    def all_parts(self) -> list[Part]:
        """Returns every part that the rank assembles, including those of its whole files."""
        parts = list(self.parts)
        for index, file in self.whole_files.items():
            spans = list(_part_spans(file, self.part_sizes))
            for number, (span, chunks) in enumerate(sweep(file.chunks, spans), len(spans) > 1):
                header = file.header[span.start : span.stop]
                parts.append(Part(index, int(number), span, header, dict.fromkeys(chunks)))
        return parts


def plan_writes(
    plan: GlobalSavePlan,
    files: Sequence[ShardFile],
    hosts: Sequence[str],
    page_size: int,
    part_sizes: PartSizes | None,
) -> list[WritePlan]:
    """Returns the `WritePlan` of each rank."""
    several_hosts = len(set(hosts)) > 1
    writes = [
        WritePlan(page_size, several_hosts, part_sizes, plan.encodings.get(rank, []))
        for rank in range(len(hosts))
    ]
    load = [0] * len(hosts)
    # A rank must write the files that are all its own anyway. The others then level the load.
    shared = [len({chunk.rank for chunk in file.chunks}) > 1 for file in files]
    for index in sorted(range(len(files)), key=lambda n: (shared[n], -files[n].size)):
        file = files[index]
        if shared[index]:
            for chunk in file.chunks:
                writes[chunk.rank].size += chunk.size
        elif file.chunks:
            writes[file.chunks[0].rank].size += file.size - len(file.header)
        if file.in_place:
            _add_in_place(writes, index, file, hosts, page_size)
        elif file.chunks and not shared[index]:
            writes[file.chunks[0].rank].whole_files[index] = file
            load[file.chunks[0].rank] += file.size
        else:
            spans = list(_part_spans(file, part_sizes, at_rank_edges=True))
            _add_parts(writes, load, index, file, spans)
    for name, chunks in plan.chunks.items():
        for origin, tied in chunks.tied.items():
            shape, dtype = plan.tensors[name]
            for held in tied:
                check = WriteChunk(name, dtype, shape, 0, *held, origin)
                writes[held.rank].tied_checks.append(check)
    return writes


def _add_in_place(
    writes: list[WritePlan], index: int, file: ShardFile, hosts: Sequence[str], page_size: int
) -> None:
    """Gives each rank its chunks of a file that is written in place, and its contested pages."""
    by_rank: defaultdict[int, list[WriteChunk]] = defaultdict(Table)
    for chunk in file.chunks:
        by_rank[chunk.rank].append(chunk)
    # Chunks of different hosts do not interleave, so hosts meet only at the ends of chunks.
    end_pages: defaultdict[int, set[int]] = defaultdict(set)
    first_host, contested = dict[int, str](), set[int]()
    for chunk in file.chunks if len({hosts[rank] for rank in by_rank}) > 1 else ():
        reach, host = chunk.reach, hosts[chunk.rank]
        for page in (reach.start // page_size, (reach.stop - 1) // page_size):
            end_pages[chunk.rank].add(page)
            if first_host.setdefault(page, host) != host:
                contested.add(page)
    for rank, chunks in by_rank.items():
        pages = frozenset(end_pages[rank] & contested)
        writes[rank].in_place.append(InPlaceWrite(index, chunks, pages))


def _add_parts(
    writes: list[WritePlan], load: list[int], index: int, file: ShardFile, spans: list[range]
) -> None:
    """Picks the rank that assembles each span of a file, and has the others stage their chunks."""
    for number, (span, chunks) in enumerate(sweep(file.chunks, spans), len(spans) > 1):
        overlaps = [(chunk, within) for chunk in chunks if (within := chunk.staged(span))]
        held: Counter[int] = Counter()
        for chunk, within in overlaps:
            held[chunk.rank] += len(within)
        majority = [rank for rank, size in held.most_common(1) if size > _MAJORITY * held.total()]
        others = held if len(spans) > 1 and held else range(len(writes))
        rank = min(majority or others, key=lambda r: (load[r], -held[r]))
        load[rank] += len(span)

        offsets: dict[WriteChunk, int | None] = {}
        for chunk, within in overlaps:
            if chunk.rank == rank:
                offsets[chunk] = None
                continue
            if (staged := writes[chunk.rank].staged.get(index)) is None:
                staged = writes[chunk.rank].staged[index] = StagedChunks()
            offsets[chunk] = staged.size - within.start
            staged.chunks.append((chunk, span))
            staged.size += len(within)
        header = file.header[span.start : span.stop]
        writes[rank].parts.append(Part(index, int(number), span, header, offsets))


def _part_spans(
    file: ShardFile, sizes: PartSizes | None, *, at_rank_edges: bool = False
) -> Iterator[range]:
    """Cuts a file into parts of the sizes that the store takes.

    With `at_rank_edges`, parts end where one rank's bytes do, so that only fragments are staged.
    """
    if sizes is None:
        yield range(file.size)
        return
    edges, sizes = [0], sizes.for_file(file.size)
    if at_rank_edges and not sizes.uniform:
        for edge in _rank_edges(file, sizes.least):
            if min(edge - edges[-1], file.size - edge) >= sizes.least:
                edges.append(edge)
    for start, stop in pairwise([*edges, file.size]):
        if sizes.uniform:
            cuts: Iterable[int] = range(start, stop, sizes.best)
        else:
            # Cuts are rounded down to a multiple of 8, which takes up to 7 bytes from a part.
            size = stop - start
            count = max(1, min(-(-size // sizes.best), size // (sizes.least + 8)))
            later = range(start * count + size, stop * count, size)
            cuts = chain([start], (at // count // 8 * 8 for at in later))
        yield from (range(*pair) for pair in pairwise(chain(cuts, [stop])))


def _rank_edges(file: ShardFile, min_size: int) -> Iterator[int]:
    """Yields the start and the end of each run of at least `min_size` bytes from a single rank."""
    runs: list[tuple[int | None, range]] = []
    for _, group in groupby(file.chunks, lambda chunk: chunk.name):
        chunks = list(group)
        if any(chunk.strided for chunk in chunks):
            ranks, (first, *_) = {chunk.rank for chunk in chunks}, chunks
            whole = range(first.position, first.position + first.numel * first.dtype.itemsize)
            runs.append((first.rank if len(ranks) == 1 else None, whole))
        else:
            runs += ((chunk.rank, chunk.reach) for chunk in chunks)
    for rank, neighbors in groupby(runs, lambda run: run[0]):
        spans = [span for _, span in neighbors]
        if rank is not None and spans[-1].stop - spans[0].start >= min_size:
            yield from (spans[0].start, spans[-1].stop)
