"""This module cuts a source into slabs, which are the units that one rank reads for all.

A slab is a run of whole rows, and so one range of the file for each of its stored tensors. Only a
row that is itself too long for the budget is cut. Slabs come from halving, so their edges are those
of the usual row shards, whose owners can then read them.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dcp_hf.pieces import Box
from dcp_hf.sharing.needs import Form

# A slab is not cut below this size just to follow the shards, since reads would get too short.
_MIN_SLAB_BYTES = 1 << 20
# It is cut all the same if it has more parts than this, since NCCL keeps buffers for each peer.
_MAX_PARTS = 32


class Part(NamedTuple):
    """A `Part` is a box of a source that some ranks need, and the number of that set of ranks."""

    need: Box
    replicas: int


class Slab(NamedTuple):
    """A `Slab` is a box of a source, with the parts that overlap it."""

    box: Box
    parts: tuple[Part, ...]


def clipped(need: Box, box: Box) -> Box:
    """Returns the intersection of two boxes that overlap."""
    spans = zip(need, box, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in spans)


def cut_slabs(form: Form, parts: Sequence[Part], limit: int) -> Iterator[Slab]:
    """Yields, in the file's order, slabs that do not overlap and that cover all of the parts.

    A slab takes at most `limit` bytes, and so do its parts together, unless it cannot be cut.
    """
    dims = form.grids[0].in_file_order(tuple(range(len(form.shape))))
    pending = [Slab(tuple(map(range, form.shape)), tuple(parts))]
    while pending:
        slab = pending.pop()
        dim = next((d for d in dims if len(slab.box[d]) > max(1, form.grids[0].spans[d])), None)
        if dim is None:
            yield slab
        elif halves := _halves(form, slab, dim, limit):
            pending += (half for half in reversed(halves) if half.parts)
        else:
            yield _trimmed(slab, dim)


def _halves(form: Form, slab: Slab, dim: int, limit: int) -> list[Slab]:
    """Returns the two halves of a slab along `dim`, or nothing if it is better left whole."""
    box, parts = slab
    placement = form.placement(box)
    # Cutting is of no use once scales that both halves would need take most of the bytes.
    if 2 * placement.stored[0] <= placement.size:
        return []
    too_large = placement.size > limit or (
        len(parts) > 1 and sum(form.placement(clipped(p.need, box)).size for p in parts) > limit
    )
    if not too_large and placement.size < 2 * _MIN_SLAB_BYTES and len(parts) <= _MAX_PARTS:
        return []
    start, stop = box[dim].start, box[dim].stop
    spans = [grid.spans[dim] or 1 for grid in form.grids]
    # If it can, the cut falls between two blocks of scales. It never falls in a stored element.
    steps = (math.lcm(*(s for s in spans if s < form.shape[dim])), spans[0])
    cuts = (-(-(start + stop) // (2 * step)) * step for step in steps)
    middle = next((cut for cut in cuts if cut < stop), start + spans[0])
    first = tuple(part for part in parts if part.need[dim].start < middle)
    second = tuple(part for part in parts if part.need[dim].stop > middle)
    if not too_large and len(first) == len(second) == len(parts):
        return []
    return [
        Slab(_along(box, dim, start, middle), first),
        Slab(_along(box, dim, middle, stop), second),
    ]


def _trimmed(slab: Slab, dim: int) -> Slab:
    """Returns the slab without the rows at its ends that no rank needs."""
    span, needed = slab.box[dim], [part.need[dim] for part in slab.parts]
    start = max(span.start, min(each.start for each in needed))
    stop = min(span.stop, max(each.stop for each in needed))
    return slab._replace(box=_along(slab.box, dim, start, stop))


def _along(box: Box, dim: int, start: int, stop: int) -> Box:
    return (*box[:dim], range(start, stop), *box[dim + 1 :])
