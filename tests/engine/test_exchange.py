"""Both transports deliver the same boxes, and a store is asked no more often than it must be."""

import pytest
import torch

from dcp_hf.engine.exchange import (
    ExchangePlan,
    GroupExchange,
    SharedBox,
    StoreExchange,
    add_receivers,
)
from dcp_hf.storage.commit.marks import Roster, bits_of
from dcp_hf.storage.commit.workspace import Workspace
from dcp_hf.storage.stores.posix import PosixStore
from dcp_hf.storage.stores.store import Abilities

WHOLE = {name: torch.arange(24.0).view(4, 6) + 32 * at for at, name in enumerate("abc")}
TOP, BOTTOM = (range(2), range(1, 4)), (range(2, 4), range(1, 4))
# Rank 0 shares three boxes of 24 bytes, and rank 1 shares one.
A, B, C = (SharedBox(name, TOP, 0, 24 * at) for at, name in enumerate("abc"))
A_BELOW = SharedBox("a", BOTTOM, 1, 0)


@pytest.fixture
def plans():
    return [
        ExchangePlan(sent=[A, B, C]),
        ExchangePlan(sent=[A_BELOW], received={"a": [A], "b": [B]}),
        ExchangePlan(received={"a": [A, A_BELOW], "c": [C]}),
    ]


def expected(key, box):
    return WHOLE[key][tuple(slice(span.start, span.stop) for span in box)]


def row_by_row(shared):
    return expected(shared.key, shared.box).bfloat16().unbind()


def assert_received(exchange, plan):
    for key in WHOLE:
        received = exchange.read(key)
        assert [box for box, _ in received] == [each.box for each in plan.received.get(key, [])]
        for box, values in received:
            torch.testing.assert_close(values, expected(key, box), rtol=0, atol=0)


class CountingStore(PosixStore):
    def __init__(self, root):
        super().__init__(root)
        self.ranges = []

    def read(self, name, start=0, end=None):
        self.ranges.append((name.rpartition("/")[2], start, end))
        return super().read(name, start, end)


def test_a_store_is_read_box_by_box_on_demand_or_once_for_each_sender(plans, tmp_path):
    store = CountingStore(tmp_path)
    workspace = Workspace("work", Abilities(), Roster(3, {"factors": bits_of([0, 1])}))
    workspace.start(store)
    exchanges = [
        StoreExchange(p, store, workspace, workspace.factors_file, "factors") for p in plans
    ]
    assert [each.run(rank, row_by_row) for rank, each in enumerate(exchanges)] == [72, 24, 0]
    assert store.ranges == []

    assert_received(exchanges[2], plans[2])
    assert sorted(store.ranges) == [
        ("0.factors", 0, 24),
        ("0.factors", 48, 72),
        ("1.factors", 0, 24),
    ]

    store.ranges, received = [], {}
    exchanges[2].read_all(received.__setitem__)
    assert sorted(store.ranges) == [("0.factors", 0, 72), ("1.factors", 0, 24)]
    assert received.keys() == {A, A_BELOW, C}
    assert all(torch.equal(values, expected(s.key, s.box)) for s, values in received.items())


def test_a_group_passes_one_message_for_each_pair_of_ranks(plans):
    add_receivers(plans)
    cpu = torch.device("cpu")
    exchanges = [GroupExchange(plan, rank, cpu, row_by_row) for rank, plan in enumerate(plans)]
    messages = [{(s, r): data for s, r, data in each.messages} for each in exchanges]
    assert list(map(list, messages)) == [[(0, 1), (0, 2)], [(0, 1), (1, 2)], [(0, 2), (1, 2)]]
    for sender, receiver in [(0, 1), (0, 2), (1, 2)]:
        messages[receiver][sender, receiver].copy_(messages[sender][sender, receiver])
    for exchange, plan in zip(exchanges, plans, strict=True):
        assert_received(exchange, plan)
