"""A piece of a range of a parameter holds the elements that index arithmetic says."""

import math
from itertools import pairwise

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dcp_hf.pieces import Window
from dcp_hf.training.coordinates import Piece


@st.composite
def pieces(draw):
    """Draws a piece, the size of its parameter, and each address with its index in the tensor.

    The piece is a box of the tensor seen in another shape, as a head's rows are. In the parameter,
    it is a box of a larger tensor whose dimensions are in any order.
    """
    seen = draw(st.lists(st.integers(1, 5), max_size=4))
    cuts = sorted(draw(st.sets(st.integers(0, len(seen)))) | {0, len(seen)})
    shape = tuple(math.prod(seen[low:high]) for low, high in pairwise(cuts))
    sizes = [draw(st.integers(1, size)) for size in seen]
    starts = [draw(st.integers(0, whole - size)) for whole, size in zip(seen, sizes, strict=True)]
    indices = torch.arange(math.prod(seen)).view(seen)
    indices = indices[tuple(slice(at, at + size) for at, size in zip(starts, sizes, strict=True))]

    margins = [draw(st.integers(0, 2)) for _ in seen]
    held = [size + margin for size, margin in zip(sizes, margins, strict=True)]
    order = draw(st.permutations(range(len(seen))))
    memory = torch.empty_permuted(held, order, dtype=torch.long)
    memory.as_strided([memory.numel()], [1]).copy_(torch.arange(memory.numel()))
    firsts = [draw(st.integers(0, margin)) for margin in margins]
    addresses = memory[tuple(slice(at, at + n) for at, n in zip(firsts, sizes, strict=True))]

    (window,) = Window.box(starts, sizes, addresses.stride(), addresses.storage_offset())
    pairs = zip(addresses.flatten().tolist(), indices.flatten().tolist(), strict=True)
    return Piece("weight", shape, window.flat(seen)), memory.numel(), sorted(pairs)


def elements_of(local):
    """Yields each value of a local tensor, with its index in the flattened stored tensor."""
    (shard,) = local.shards
    numbered = torch.arange(math.prod(shard.shape)).view(shard.shape)
    for start, axes, offset in shard.windows:
        sizes = [axis.size for axis in axes]
        steps = [axis.step * numbered.stride(axis.dim) for axis in axes]
        indices = numbered.as_strided(sizes, steps, int(numbered[start]))
        values = local.tensor.as_strided(
            sizes, [axis.stride for axis in axes], local.tensor.storage_offset() + offset
        )
        yield from zip(values.flatten().tolist(), indices.flatten().tolist(), strict=True)


@settings(max_examples=300)
@given(pieces(), st.data())
def test_a_range_of_a_parameter_has_each_of_its_elements_once_at_its_index(drawn, data):
    piece, numel, pairs = drawn
    start = data.draw(st.integers(0, numel))
    elements = range(start, data.draw(st.integers(start, numel)))
    # Each value is its address in the parameter. Like a shard, the range is a view of a buffer.
    memory = torch.arange(-3, numel)[3 + start : 3 + elements.stop]

    parts = list(piece.of_elements(elements))

    found = [pair for part in parts for pair in elements_of(part.local(memory))]
    assert sorted(found) == [pair for pair in pairs if pair[0] in elements]
    assert all(part.local(memory).shards[0].shape == piece.shape for part in parts)
