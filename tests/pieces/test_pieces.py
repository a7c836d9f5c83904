"""These tests compare the pieces of expressions with plain torch indexing."""

import doctest
from collections import Counter
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dcp_hf.pieces
from dcp_hf.pieces import Stored, Template, View, Window, concat, covers_once, stack
from tests.support.algebra import shards


def walk(window):
    """Yields each element's index in the tensor and address in the buffer, by the definition."""
    for positions in product(*(range(axis.size) for axis in window.axes)):
        index, address = list(window.start), window.offset
        for position, axis in zip(positions, window.axes, strict=True):
            index[axis.dim] += position * axis.step
            address += position * axis.stride
        yield tuple(index), address


def addresses(view):
    ranges = [[i * stride for i in range(count)] for count, stride in view.axes]
    return [view.offset + sum(steps) for steps in product(*ranges)]


@settings(max_examples=600)
@given(shards())
def test_pieces_put_each_element_where_torch_does_exactly_once(shard):
    sources, expr, window, local, expected = shard
    memory = local.as_strided([local.numel()], [1])
    pieces = list(expr.pieces(window))

    for source, part in pieces:
        for index, address in walk(part):
            assert memory[address] == -1
            assert min(index, default=0) >= 0
            memory[address] = sources[source.name][index] if source else 0

    assert torch.equal(local, expected)
    assert covers_once(
        (piece.window.local for piece in pieces), View.of(local.shape, local.stride())
    )


@given(shards())
def test_a_template_puts_other_tensors_where_torch_puts_the_first(shard):
    sources, expr, window, local, expected = shard
    template, memory = Template(expr, list(sources)), local.as_strided([local.numel()], [1])
    for factor in (2, 3):
        others = {f"{factor} {name}": factor * tensor for name, tensor in sources.items()}
        instance = template.on(list(others))
        for source, part in instance.pieces(window):
            for index, address in walk(part):
                memory[address] = others[source.name][index] if source else 0

        assert torch.equal(local, factor * expected)
        assert instance.names() == [f"{factor} {name}" for name in expr.names()]
        assert all(source.shape == others[source.name].shape for source in instance.sources())


@given(shards(), st.data())
def test_a_clip_keeps_exactly_the_elements_in_range(shard, data):
    _, expr, window, _, _ = shard
    part = data.draw(st.sampled_from([piece.window for piece in expr.pieces(window)]))
    dim = data.draw(st.integers(0, len(part.start) - 1))
    low, high = (data.draw(st.integers(0, part.last(dim) + 1)) for _ in range(2))

    kept = [element for clipped in part.clip(dim, low, high) for element in walk(clipped)]

    assert sorted(kept) == sorted(e for e in walk(part) if low <= e[0][dim] < high)


views = st.builds(
    View,
    st.integers(0, 6),
    st.lists(st.tuples(st.integers(0, 4), st.integers(1, 6)), max_size=3).map(tuple),
)


@given(shards(), st.lists(views, max_size=2), st.data())
def test_coverage_agrees_with_counting_when_pieces_are_lost_moved_or_added(shard, extra, data):
    _, expr, window, local, _ = shard
    whole = View.of(local.shape, local.stride())
    parts = [piece.window.local for piece in expr.pieces(window)]
    victim = parts.pop(data.draw(st.integers(0, len(parts) - 1)))
    moved = victim._replace(offset=victim.offset + data.draw(st.integers(0, 2)))
    parts += [moved] * data.draw(st.integers(0, 2)) + extra

    counted = Counter(address for part in parts for address in addresses(part))

    assert covers_once(parts, whole) == (counted == Counter(range(local.numel())))


def test_a_hole_and_an_overlap_of_equal_size_do_not_cancel():
    whole = View.of((4, 4), (4, 1))
    left = View.of((4, 2), (4, 1))
    assert covers_once([left, left._replace(offset=2)], whole)
    assert not covers_once([left, left._replace(offset=1)], whole)


def test_the_example_in_the_docstring_prints_what_it_shows():
    failed, attempted = doctest.testmod(dcp_hf.pieces)
    assert attempted and not failed


def test_an_expanded_view_is_not_covered():
    expanded = View.of((3, 4), (0, 1))
    assert not covers_once([expanded], expanded)


def test_the_number_of_pieces_does_not_grow_with_the_tensor():
    groups, rows, hidden = 10**6, 128, 10**6
    q, k, v = (
        Stored(n, (groups * rows * m, hidden)) for n, m in zip("qkv", (4, 1, 1), strict=True)
    )
    qkv = concat([part.unflatten(0, (groups, -1)) for part in (q, k, v)], 1).flatten(0, 1)
    (window,) = Window.box((77, 0), (qkv.shape[0] // 2, hidden), (hidden, 1))

    pieces = list(qkv.pieces(window))

    assert len(pieces) <= 9
    assert sum(piece.window.numel for piece in pieces) == window.numel


@pytest.mark.parametrize(
    "misfit",
    [
        lambda t: t.narrow(0, 3, 2),
        lambda t: t.select(1, 6),
        lambda t: t.unflatten(1, (4, -1)),
        lambda t: t.reshape((5, 5)),
        lambda t: t.permute((0, 0)),
        lambda t: t.padded(3),
        lambda t: concat([t, t.transpose(0, 1)], 0),
        lambda t: stack([t, t.narrow(0, 0, 1)], 0),
    ],
)
def test_shapes_that_do_not_fit_are_refused(misfit):
    with pytest.raises(ValueError, match=r"\(4, 6\)|\(24,\)"):
        misfit(Stored("t", (4, 6)))
