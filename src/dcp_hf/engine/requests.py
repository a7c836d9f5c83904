"""This module decides which requests fetch a load's extents from a remote store. It sends none.

A request has a single range, so its gaps are fetched and discarded. The gaps inside an extent, as
between the rows of a column shard, are unavoidable. Those between extents are bridged, shortest
first, within a small allowance.

A *batch* is one range that fits in a thread's buffer. Where responses stream, a request can be much
longer than that. A thread then takes a *job*: several batches, which it reads one after another
from the same response. The scales of a job's quantized weights lie elsewhere in the file. They are
fetched together when the job begins, and are held until it ends.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from dcp_hf.engine.buffers import ReadLimits, aligned
from dcp_hf.storage.files import File
from dcp_hf.storage.stores.store import REQUESTS

if TYPE_CHECKING:
    from dcp_hf.engine.extents import Extent

_Batch = TypeVar("_Batch")

# S3 serves about 5,500 requests a second under a prefix, which this many in flight already exceed.
# The ranks of a large job therefore each keep fewer in flight, and make them longer.
_REQUESTS_OF_ALL_RANKS, _MIN_REQUESTS_PER_RANK = 2048, 8
# Requests are made short enough for each thread to have this many, within the bounds below.
_REQUESTS_PER_THREAD = 2
_MIN_REQUEST_BYTES, _MAX_REQUEST_BYTES = 1 << 20, 16 << 20
# Both bounds grow with the number of ranks, by up to this factor.
_MAX_GROWTH = 16
# A connection carries about this much while another request would wait for its first byte.
_MAX_GAP = 1 << 20
# A run this long is worth a request of its own, however short the gap after it.
_LONG_RUN = 256 << 10
# Bridging gaps may add this fraction to the bytes that are fetched.
_GAP_ALLOWANCE = 0.03
# This many extents that need scratch space can interleave in the file and still share a batch.
_MAX_INTERLEAVED = 4


class Range(NamedTuple):
    """A `Range` is the bytes of a file from `start` up to `end`."""

    file: File
    start: int
    end: int

    @classmethod
    def of(cls, batch: "Sequence[Extent]") -> "Range":
        """Returns the range that spans a batch, whose extents are in file order."""
        end = max(extent.position + extent.span for extent in batch)
        return cls(batch[0].chunk.file, batch[0].position, end)

    @property
    def size(self) -> int:
        return self.end - self.start


class Job(NamedTuple, Generic[_Batch]):
    """A `Job` is the batches that one thread reads in turn, with the requests that serve them.

    A read that none of these requests serves makes a request of its own.

    Attributes:
        streamed: The requests that serve consecutive reads as they arrive, in the order of those.
        held: The requests that are fetched whole before the first batch.
    """

    batches: Sequence[_Batch]
    streamed: Sequence[Range] = ()
    held: Sequence[Range] = ()


def requests_in_flight(ranks: int) -> int:
    """Returns the most requests that one of `ranks` ranks is to have in flight."""
    return max(_MIN_REQUESTS_PER_RANK, min(REQUESTS, _REQUESTS_OF_ALL_RANKS // ranks))


def request_length(total: int, threads: int, ranks: int) -> int:
    """Returns the length to aim for, if `threads` threads of each rank fetch `total` bytes."""
    growth = max(1, min(_MAX_GROWTH, ranks * REQUESTS // _REQUESTS_OF_ALL_RANKS))
    even_share = total // (_REQUESTS_PER_THREAD * threads)
    return min(growth * _MAX_REQUEST_BYTES, max(growth * _MIN_REQUEST_BYTES, even_share))


def remote_batches(
    extents: "Sequence[Extent]", length: int, limits: ReadLimits
) -> "list[list[Extent]]":
    """Groups extents into batches that span about `length` bytes at most, and keep to `limits`."""
    _, scratch_bytes, request_bytes = limits
    # The limit is half of what is allowed, so that interleaved extents can share a longer batch.
    limit = min(request_bytes // 2, _MAX_REQUEST_BYTES, length)
    indirect_limit = min(limit, scratch_bytes // _MAX_INTERLEAVED)
    parts = [
        part
        for extent in extents
        for part in _split(extent, limit if extent.direct else indirect_limit)
    ]
    ranges = [Range(part.chunk.file, part.position, part.position + part.span) for part in parts]
    order = _file_order(ranges)
    gaps = _gaps([ranges[n] for n in order], _GAP_ALLOWANCE * sum(each.size for each in ranges))

    batches: list[list[Extent]] = []
    start = in_scratch = 0
    for number, gap in zip(order, gaps, strict=True):
        part = parts[number]
        space = 0 if part.direct else aligned(part.read_size)
        if (
            gap is None
            or ranges[number].end - start > (2 * limit if gap < 0 else limit)
            or in_scratch + space > scratch_bytes
        ):
            batches.append([])
            start, in_scratch = part.position, 0
        batches[-1].append(part)
        in_scratch += space
    return batches


def streamed_jobs(batches: "Sequence[list[Extent]]", length: int) -> "list[Job[list[Extent]]]":
    """Joins neighbors among `remote_batches` into jobs of one request of about `length` bytes."""
    ranges = list(map(Range.of, batches))
    runs: list[list[int]] = []
    for number, gap in enumerate(_gaps(ranges, _allowance_left(batches, ranges))):
        if gap is None or gap < 0:
            runs.append([])
        runs[-1].append(number)
    return [
        Job([batches[n] for n in group], [_spanning([ranges[n] for n in group])])
        for run in runs
        for group in divide(run, [ranges[n].size for n in run], length)
    ]


def plan_job(reads: "Sequence[list[Extent]]", held_bytes: int) -> "Job[list[Extent]]":
    """Returns the job that makes these `reads`, in this order and anywhere in the files.

    Reads that are neighbors in a file share a request. The shortest such runs are held, as many as
    fit in `held_bytes`. In the others, a read shares the request of the read that went before it.
    """
    ranges = list(map(Range.of, reads))
    order = _file_order(ranges)
    gaps = _gaps([ranges[n] for n in order], _allowance_left(reads, ranges))
    runs: list[list[int]] = []
    # This has each read that may continue the request of another, with that other.
    continues: dict[int, int] = {}
    for number, gap in zip(order, gaps, strict=True):
        if gap is None:
            runs.append([])
        elif 0 <= gap == ranges[number].start - ranges[runs[-1][-1]].end:
            continues[number] = runs[-1][-1]
        runs[-1].append(number)

    held: list[Range] = []
    others: list[int] = []
    spans = [_spanning([ranges[n] for n in run]) for run in runs]
    for span, run in sorted(zip(spans, runs, strict=True), key=lambda pair: pair[0].size):
        if span.size <= held_bytes:
            held.append(span)
            held_bytes -= span.size
        else:
            others += run

    streamed: list[Range] = []
    for last, number in pairwise([-1, *sorted(others)]):
        follows = continues.get(number) == last
        streamed.append(_spanning([streamed.pop(), ranges[number]]) if follows else ranges[number])
    return Job(reads, streamed, held)


def divide(items: Sequence[_Batch], sizes: Sequence[int], length: int) -> Iterator[list[_Batch]]:
    """Divides consecutive items evenly into groups whose sizes add up to about `length`."""
    total, before, numbers = sum(sizes) or 1, 0, []
    count = max(1, round(total / length))
    for size in sizes:
        numbers.append((before + size // 2) * count // total)
        before += size
    for _, group in groupby(zip(numbers, items, strict=True), key=lambda pair: pair[0]):
        yield [item for _, item in group]


def _split(extent: "Extent", limit: int) -> "Iterator[Extent]":
    """Yields parts of at most `limit` bytes, none of which has a gap that is better skipped."""
    itemsize = extent.chunk.dtype.itemsize
    run, short_gaps = itemsize, True
    for size, step, _ in reversed(extent.dims):
        longest = _MAX_GAP if run < _LONG_RUN else min(_MAX_GAP, _GAP_ALLOWANCE * run)
        short_gaps &= step * itemsize - run <= longest
        run += (size - 1) * step * itemsize
    length = max(run, extent.read_size)
    if not extent.dims or (short_gaps and length <= limit):
        yield extent
        return
    for part in extent.slices(max(1, extent.dims[0].size * limit // length) if short_gaps else 1):
        yield from _split(part, limit)


def _spanning(ranges: Sequence[Range]) -> Range:
    return ranges[0]._replace(end=max(each.end for each in ranges))


def _file_order(ranges: Sequence[Range]) -> list[int]:
    """Returns the numbers of the ranges by file, in the order of their first use, and position."""
    # Files are told apart by identity, since they are slow to hash.
    by_file: defaultdict[int, list[int]] = defaultdict(list)
    for number, each in enumerate(ranges):
        by_file[id(each.file)].append(number)
    return [n for own in by_file.values() for n in sorted(own, key=lambda n: ranges[n].start)]


def _allowance_left(batches: "Iterable[list[Extent]]", ranges: Iterable[Range]) -> float:
    """Returns how many bytes may be bridged between batches, given those bridged within them."""
    spanned = sum(extent.span for batch in batches for extent in batch)
    fetched = sum(each.size for each in ranges)
    return (1 + _GAP_ALLOWANCE) * min(spanned, fetched) - fetched


def _gaps(ranges: Iterable[Range], allowance: float) -> list[int | None]:
    """Returns the gap before each of these ranges in file order, or None if it is not bridged.

    The shortest are bridged, as many as add up to `allowance` bytes. An overlap is a negative gap.
    """
    gaps: list[int | None] = []
    last, reached = None, 0
    for file, start, end in ranges:
        gaps.append(start - reached if file is last else None)
        reached, last = max(reached, end) if file is last else end, file
    for gap, number in sorted((gap, n) for n, gap in enumerate(gaps) if gap and gap > 0):
        if gap > _MAX_GAP or (allowance := allowance - gap) < 0:
            gaps[number] = None
    return gaps
