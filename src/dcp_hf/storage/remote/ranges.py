"""Decides which ranges to ask a store for: each batch of blocks is one request.

A request has a single range, so the gaps in a batch are fetched and discarded. Those inside a
block, as between the rows of a column shard, are unavoidable. Those between blocks are bridged,
shortest first, only as far as a small allowance goes.
"""

from collections.abc import Iterable, Iterator, Sequence

from dcp_hf.engine.buffers import aligned
from dcp_hf.storage.blocks import Block

# About what a connection carries while another request would wait for its first byte.
_MAX_GAP = 1 << 20
# A run this long is worth a request of its own, however short the gap after it.
_LONG_RUN = 256 << 10
# The share of the bytes that bridging may add.
_ALLOWANCE = 0.03
# Requests are made short enough to keep every thread busy, within these bounds.
_REQUEST_BYTES = (1 << 20, 16 << 20)
# This many staged blocks can interleave in the file and still share a request.
_INTERLEAVED = 4


def requests_for(
    blocks: Sequence[Block], wanted: int, most: int, scratch: int
) -> list[list[Block]]:
    """No request is longer than `most`, and none stages more than `scratch`.

    Within the usual bounds on their length, there are at least `wanted`.
    """
    shortest, longest = _REQUEST_BYTES
    even = sum(map(_span, blocks)) // wanted
    # Half, so that blocks which interleave can share a request that is a little longer.
    limit = min(most // 2, longest, max(shortest, even))
    staged_limit = min(limit, scratch // _INTERLEAVED)
    parts = sorted(
        (part for b in blocks for part in _cut(b, limit if b.direct else staged_limit)),
        key=lambda part: (str(part.chunk.file.path), part.position),
    )
    gaps = list(_gaps(parts))
    bridged = _bridged(gaps, _ALLOWANCE * sum(map(_span, parts)))

    batches: list[list[Block]] = []
    start = staged = 0
    for number, (part, gap) in enumerate(zip(parts, gaps, strict=True)):
        space = 0 if part.direct else aligned(part.work)
        if (
            gap is None
            or (gap > 0 and number not in bridged)
            or part.position + _span(part) - start > (2 * limit if gap < 0 else limit)
            or staged + space > scratch
        ):
            batches.append([])
            start, staged = part.position, 0
        batches[-1].append(part)
        staged += space
    return batches


def extent_of(batch: Sequence[Block]) -> int:
    """The bytes that its request fetches."""
    return max(b.position + _span(b) for b in batch) - min(block.position for block in batch)


def _span(block: Block) -> int:
    """From its first byte in the file to its last."""
    return (1 + sum((size - 1) * step for size, step, _ in block.dims)) * block.chunk.dtype.itemsize


def _cut(block: Block, limit: int) -> Iterator[Block]:
    """Into blocks of at most `limit` bytes, with no gap that is better skipped."""
    run, whole = block.chunk.dtype.itemsize, True
    for size, step, _ in reversed(block.dims):
        gap = step * block.chunk.dtype.itemsize - run
        whole &= gap <= (_MAX_GAP if run < _LONG_RUN else min(_MAX_GAP, _ALLOWANCE * run))
        run += (size - 1) * step * block.chunk.dtype.itemsize
    extent = max(run, block.work)
    if not block.dims or (whole and extent <= limit):
        yield block
        return
    for part in block.parts(max(1, block.dims[0].size * limit // extent) if whole else 1):
        yield from _cut(part, limit)


def _gaps(blocks: Iterable[Block]) -> Iterator[int | None]:
    """The bytes before each block that no earlier one spans; None for the first of a file."""
    file, end = None, 0
    for block in blocks:
        if block.chunk.file is file:
            yield block.position - end
        else:
            file, end = block.chunk.file, 0
            yield None
        end = max(end, block.position + _span(block))


def _bridged(gaps: Sequence[int | None], allowance: float) -> set[int]:
    chosen = set()
    for gap, number in sorted((g, n) for n, g in enumerate(gaps) if g and 0 < g <= _MAX_GAP):
        if (allowance := allowance - gap) < 0:
            break
        chosen.add(number)
    return chosen
