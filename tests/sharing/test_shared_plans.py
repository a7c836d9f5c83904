"""The plan of a shared load, for more ranks than can be started. One process plays them all."""

import math
from collections import Counter, defaultdict, deque
from itertools import groupby

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dcp_hf
from dcp_hf.pieces import Stored, Window, contiguous_strides
from dcp_hf.sharing.global_plan import plan_share
from dcp_hf.sharing.needs import find_needs
from dcp_hf.sharing.rounds import plan_rounds
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.tensors.copy import Copy
from tests.support.fp8 import write

SHAPES = {"scalar": (), "vector": (300,), "tall": (256, 24), "wide": (3, 700), "stack": (5, 20, 16)}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    tensors = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
    return Checkpoint(write(tmp_path_factory.mktemp("shared"), tensors))


def needs_of(checkpoint, boxes, staged=()):
    """Returns the needs and sources of a rank whose one tensor takes these named boxes."""
    copies = []
    for name, box in boxes:
        shape = tuple(map(len, box))
        (window,) = Window.box([span.start for span in box], shape, contiguous_strides(shape))
        copies.append(Copy(Stored(name, SHAPES[name]), window))
    return find_needs(checkpoint, copies, staged)


def part(tensor, box):
    return tensor[tuple(slice(span.start, span.stop) for span in box)]


def play(rounds):
    """Runs all ranks' rounds on numbers that stand for the elements, and returns what they get.

    It also returns how often each element was read.
    """
    first = dict(zip(SHAPES, range(0, 10**6, 10**5), strict=False))
    whole = {n: torch.arange(math.prod(s)).view(s) + first[n] for n, s in SHAPES.items()}
    read, got = Counter(), [set() for _ in rounds]
    for number in sorted({each.number for own in rounds for each in own}):
        active = {r: each for r, own in enumerate(rounds) for each in own if each.number == number}
        buffers = {rank: torch.full([each.size // 4], -1) for rank, each in active.items()}
        for rank, current in active.items():
            for slab in current.slabs:
                read.update(part(whole[slab.source.stored[0]], slab.box).flatten().tolist())
            for _, (source, box, _, offset) in current.packed:
                values = part(whole[source.stored[0]], box).flatten()
                buffers[rank][offset // 4 :][: len(values)] = values
        for step in range(max(len(each.steps) for each in active.values())):
            flying = defaultdict(deque)
            for sending in (True, False):
                for rank, current in active.items():
                    for sender, receiver, span in (current.steps[step:] or [[]])[0]:
                        data = buffers[rank][span.start // 4 : span.stop // 4]
                        if sending and sender == rank:
                            flying[sender, receiver].append(data.clone())
                        elif not sending and receiver == rank:
                            assert len(flying[sender, receiver][0]) == len(data)
                            data.copy_(flying[sender, receiver].popleft())
            assert not any(flying.values())
        for rank, current in active.items():
            for _, (source, box, _, offset) in current.arrived:
                values = part(whole[source.stored[0]], box).flatten()
                assert torch.equal(buffers[rank][offset // 4 :][: len(values)], values)
            for _, (source, box, _, _) in (*current.arrived, *current.kept):
                got[rank].update(part(whole[source.stored[0]], box).flatten().tolist())
    return whole, read, got


@st.composite
def named_boxes(draw):
    name = draw(st.sampled_from(list(SHAPES)))
    ends = (sorted(draw(st.sets(st.integers(0, n), min_size=2, max_size=2))) for n in SHAPES[name])
    return name, tuple(range(*each) for each in ends)


@settings(max_examples=40)
@given(
    cohorts=st.lists(st.lists(named_boxes(), max_size=5), min_size=1, max_size=4),
    budget=st.sampled_from([8 << 10, 64 << 10, 1 << 30]),
    data=st.data(),
)
def test_each_rank_gets_its_elements_and_none_is_read_twice(checkpoint, cohorts, budget, data):
    found = [
        needs_of(checkpoint, boxes, data.draw(st.sampled_from([(), {0}]))) for boxes in cohorts
    ]
    ranks = data.draw(st.lists(st.integers(0, len(cohorts) - 1), min_size=2, max_size=21))
    plans = plan_share([found[each][0] for each in ranks], budget)
    rounds = [plan_rounds(plans[rank], found[each][1], rank) for rank, each in enumerate(ranks)]

    whole, read, got = play(rounds)

    assert set(read.values()) <= {1}
    for each, elements in zip(ranks, got, strict=True):
        for name, box in cohorts[each]:
            assert elements.issuperset(part(whole[name], box).flatten().tolist())
    for current in (each for own in rounds for each in own):
        assert current.read_size <= budget // 8 and current.size <= budget // 4


def test_128_replicas_are_planned_once_and_no_rank_sends_to_many(checkpoint):
    shards = [[("tall", (range(256), range(at, at + 3)))] for at in range(0, 24, 3)]
    found = [needs_of(checkpoint, boxes) for boxes in shards]

    plans = plan_share([found[rank % 8][0] for rank in range(1024)], 64 << 10)

    assert len({id(plan) for plan in plans}) == 8
    for rank in (0, 1, 7, 8, 500, 1023):
        for current in plan_rounds(plans[rank], found[rank % 8][1], rank):
            sent = [each for step in current.steps for each in step if each.sender == rank]
            # These are the 7 other shards, and a replica in each step of the all-gather.
            assert len({each.receiver for each in sent}) <= 7 + 7


def test_a_small_tensor_in_many_row_shards_is_not_sent_by_one_rank(checkpoint):
    found = [needs_of(checkpoint, [("vector", (range(at, at + 1),))]) for at in range(300)]
    plans = plan_share([needs for needs, _ in found], 1 << 30)
    for rank, (_, sources) in enumerate(found):
        (current,) = plan_rounds(plans[rank], sources, rank)
        assert sum(map(len, current.steps)) < 32


def test_stages_that_need_different_tensors_run_side_by_side(checkpoint):
    first, second = ([(n, tuple(map(range, SHAPES[n])))] for n in ("tall", "wide"))
    needs = [needs_of(checkpoint, boxes)[0] for boxes in (first, second)]
    assert plan_share(needs, 8 << 10)[0].rounds == plan_share(needs[:1], 8 << 10)[0].rounds > 10


def test_the_sources_of_a_staged_tensor_come_together_and_at_one_pace(checkpoint):
    whole = {name: (name, tuple(map(range, shape))) for name, shape in SHAPES.items()}
    staged = needs_of(checkpoint, [whole["stack"], whole["wide"]], {0})[0]
    plain = needs_of(checkpoint, [whole["stack"], whole["tall"], whole["wide"]])[0]

    def order(needs):
        rows = plan_share(needs, 8 << 10)[-1].schedule
        return "".join(name[0] for name, _ in groupby(plain.names[n][0] for n in rows[:, 1]))

    assert order([plain]) == "stw"
    assert order([staged, plain]).startswith("swswswsw") and order([staged, plain]).endswith("t")


def test_ranks_that_see_a_tensor_differently_are_refused(checkpoint, tmp_path):
    other = Checkpoint(write(tmp_path, {"vector": torch.zeros(300, dtype=torch.int32)}))
    needs = [needs_of(each, [("vector", (range(300),))])[0] for each in (checkpoint, other)]
    with pytest.raises(dcp_hf.Error, match="Ranks 0 and 1 of the group see vector in different"):
        plan_share(needs, 1 << 20)
