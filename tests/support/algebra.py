"""This module draws random expressions, and has plain torch make a tensor by the same steps."""

import math

import torch
from hypothesis import strategies as st

from dcp_hf.engine.read import TensorReader
from dcp_hf.pieces import Stored, Window, Zeros, concat, stack
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors

shapes = st.lists(st.integers(1, 6), min_size=1, max_size=3).map(tuple)


def new_source(sources, shape):
    """Adds a source. Every element of every source is a different positive number."""
    first = 1 + sum(tensor.numel() for tensor in sources.values())
    name = f"t{len(sources)}"
    sources[name] = torch.arange(first, first + math.prod(shape)).view(shape)
    return Stored(name, tuple(shape)), sources[name]


def factors(draw, size):
    first = draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    return [first, size // first]


def step(draw, sources, expr, tensor):
    shape = tuple(tensor.shape)
    if not shape:
        return expr.unsqueeze(0), tensor.unsqueeze(0)
    dim = draw(st.integers(0, len(shape) - 1))
    index = draw(st.integers(0, shape[dim] - 1))
    shrinking = ["narrow", "select", "permute", "flatten", "reshape"]
    growing = ["unflatten", "concat", "stack", "pad", "interleave"]
    small = len(shape) < 5 and tensor.numel() < 1000
    match draw(st.sampled_from(shrinking + growing * small)):
        case "narrow":
            length = draw(st.integers(1, shape[dim] - index))
            return expr.narrow(dim, index, length), tensor.narrow(dim, index, length)
        case "select":
            return expr.select(dim, index), tensor.select(dim, index)
        case "permute":
            order = draw(st.permutations(range(len(shape))))
            return expr.permute(order), tensor.permute(order)
        case "flatten":
            last = draw(st.integers(dim, len(shape) - 1))
            return expr.flatten(dim, last), tensor.flatten(dim, last)
        case "reshape":
            sizes = factors(draw, tensor.numel())
            return expr.reshape(sizes), tensor.reshape(sizes)
        case "unflatten":
            sizes = factors(draw, shape[dim])
            return expr.unflatten(dim, sizes), tensor.unflatten(dim, sizes)
        case "concat":
            other = (*shape[:dim], draw(st.integers(1, 5)), *shape[dim + 1 :])
            new, values = new_source(sources, other)
            zeros = (*shape[:dim], draw(st.integers(0, 1)), *shape[dim + 1 :])
            return (
                concat([new, Zeros(zeros), expr], dim),
                torch.cat([values, tensor.new_zeros(zeros), tensor], dim),
            )
        case "stack":
            new, values = new_source(sources, shape)
            return stack([expr, new], dim), torch.stack([tensor, values], dim)
        case "interleave":
            new, values = new_source(sources, shape)
            return (
                stack([expr, new], dim + 1).flatten(dim, dim + 1),
                torch.stack([tensor, values], dim + 1).flatten(dim, dim + 1),
            )
        case "pad":
            return expr.padded(shape[0] + 2), torch.cat([tensor, tensor.new_zeros(2, *shape[1:])])


@st.composite
def shards(draw):
    """Draws sources, an expression, a window, a local buffer of -1, and the values it
    should get.
    """
    sources = {}
    expr, tensor = new_source(sources, draw(shapes))
    for _ in range(draw(st.integers(0, 6))):
        expr, tensor = step(draw, sources, expr, tensor)
    assert expr.shape == tensor.shape
    start = [draw(st.integers(0, size - 1)) for size in tensor.shape]
    stop = [
        size - draw(st.integers(0, size - 1 - at))
        for at, size in zip(start, tensor.shape, strict=True)
    ]
    expected = tensor[tuple(map(slice, start, stop))]
    order = draw(st.permutations(range(expected.dim())))
    local = torch.empty_permuted(expected.shape, order, dtype=torch.int64).fill_(-1)
    (window,) = Window.box(start, local.shape, local.stride())
    return sources, expr, window, local, expected


def read_box(checkpoint, start, local, budget=2**28):
    """Fills `local` from the box at `start` of the tensor "w"."""
    (window,) = Window.box(start, local.shape, local.stride())
    (piece,) = Stored("w", checkpoint.info("w").shape).pieces(window)
    transfer = TensorReader(checkpoint, budget)
    transfer.fill([Copy(*piece)], LocalTensors.wrapping(local))
    return transfer
