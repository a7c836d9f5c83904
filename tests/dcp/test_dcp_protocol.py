"""What the reader relies on in DCP, and the contract that it keeps with other planners."""

import pickle
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from dcp_hf import HFLoadPlanner, HFReader
from dcp_hf.catalog import TensorInfo
from dcp_hf.dcp.default_planner import compact_items, described
from harness import worlds
from tests.support.loading import assert_same, blanks, load, refusal

TENSORS = {"a": torch.arange(24.0).view(8, 3), "b": torch.arange(4.0)}


@pytest.fixture
def path(tmp_path):
    save_file(TENSORS, tmp_path / "model.safetensors")
    return tmp_path


def test_dcp_calls_the_hooks_in_the_order_that_the_reader_relies_on(path):
    calls = []

    def spy(target, *hooks):
        for hook in hooks:
            real = getattr(target, hook)
            setattr(target, hook, lambda *a, r=real, h=hook, **k: calls.append(h) or r(*a, **k))
        return target

    order = [
        "read_metadata",
        "set_up_planner",
        "set_up_storage_reader",
        "create_local_plan",
        "prepare_local_plan",
        "create_global_plan",
        "prepare_global_plan",
        "finish_plan",
        "read_data",
    ]
    reader, planner = HFReader(path), dcp.DefaultLoadPlanner()
    for target in (reader, planner):
        spy(target, *(hook for hook in order if hasattr(target, hook)))

    dcp.load(blanks(TENSORS), storage_reader=reader, planner=planner)

    assert calls == order


class Doubling(dcp.DefaultLoadPlanner):
    """Loads into temporaries, as the DCP documentation's example does."""

    def resolve_tensor(self, item):
        return torch.empty_like(super().resolve_tensor(item), dtype=torch.float64)

    def commit_tensor(self, item, tensor):
        super().resolve_tensor(item).copy_(2 * tensor)


class OnlyA(dcp.DefaultLoadPlanner):
    def create_global_plan(self, plans):
        kept = ([item for item in plan.items if item.dest_index.fqn == "a"] for plan in plans)
        return [replace(plan, items=items) for plan, items in zip(plans, kept, strict=True)]


def load_with_other_planners(path):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    shards = {name: tensor.chunk(2)[rank] for name, tensor in TENSORS.items()}
    results = []
    for planner in (Doubling(), OnlyA()):
        local = blanks(shards)
        load({k: DTensor.from_local(v, mesh, [Shard(0)]) for k, v in local.items()}, path, planner)
        results.append(local)
    assert_same(results[0], {name: 2 * shard for name, shard in shards.items()})
    assert_same(results[1], blanks(shards) | {"a": shards["a"]})

    strided = DTensor.from_local(torch.empty(4, 3), mesh, [_StridedShard(0, split_factor=2)])
    return refusal({"a": strided}, path, Doubling())


def test_another_planner_keeps_its_say_over_items_and_tensors(path):
    for message in worlds.run(2, load_with_other_planners, path):
        assert "assumes that a rank's shard is one contiguous block" in message


def test_another_planner_is_told_of_what_is_not_stored(path):
    state = blanks(TENSORS) | {"c": torch.zeros(1)}
    assert refusal(state, path, Doubling()).endswith("\n  c")
    assert_same(state, blanks(TENSORS) | {"c": torch.zeros(1)})

    report = load(state, path, Doubling(allow_partial_load=True))
    assert (report.missing, report.unused) == (["c"], None)
    assert torch.equal(state["a"], 2 * TENSORS["a"])


def test_a_planner_that_renames_during_set_up_is_honored(path):
    class Lowering(dcp.DefaultLoadPlanner):
        def set_up_planner(self, state, *arguments):
            super().set_up_planner(state, *arguments)
            self.state_dict = {name.lower(): value for name, value in self.state_dict.items()}

    state = blanks({"A": TENSORS["a"], "B": TENSORS["b"]})
    load(state, path, Lowering())
    assert_same(state, {"A": TENSORS["a"], "B": TENSORS["b"]})


def test_a_planner_can_build_the_state_dict_from_the_metadata(path):
    state = {}
    _load_state_dict(state, HFReader(path), planner=_EmptyStateDictLoadPlanner(), no_dist=True)
    assert_same(state, TENSORS)


@pytest.mark.parametrize("planner", [None, HFLoadPlanner()])
def test_the_plan_that_a_rank_sends_is_small(tmp_path, planner):
    name = "model.layers.{}.self_attn.proj_{}.weight".format
    tensors = {name(*divmod(i, 9)): torch.zeros(1 + i % 7, 3) for i in range(900)}
    save_file(tensors, tmp_path / "model.safetensors")
    sent = []

    class Measuring(HFReader):
        def prepare_global_plan(self, plans):
            sent.append(len(pickle.dumps(plans[0])))
            return super().prepare_global_plan(plans)

    dcp.load(blanks(tensors), storage_reader=Measuring(tmp_path), planner=planner)
    assert 0 < sent[0] < 32_000


def load_disagreeing(paths):
    return refusal({"a": torch.empty(8, 3)}, paths[dist.get_rank()])


def test_ranks_that_see_different_checkpoints_all_fail(path):
    save_file({"a": TENSORS["a"], "c": TENSORS["b"]}, path / "other.safetensors")
    for message in worlds.run(2, load_disagreeing, [path, path / "other.safetensors"]):
        assert "different checkpoint" in message


def load_one_name_each(path, capture):
    name = "ab"[dist.get_rank()]
    with capture.with_suffix(f".{name}").open("w") as screen, pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.stderr", screen)
        together = load({name: torch.empty_like(TENSORS[name])}, path, progress=True)
        alone = load({name: torch.empty_like(TENSORS[name])}, path, no_dist=True, progress=True)
    return together.unused, alone.unused


def test_unused_means_unused_by_every_rank_and_only_rank_0_draws_the_bar(path):
    assert worlds.run(2, load_one_name_each, path, path / "screen") == [([], None)] * 2
    assert "Loading" in (path / "screen.a").read_text()
    assert "Loading" not in (path / "screen.b").read_text()


def test_read_items_are_the_same_after_their_way_between_ranks():
    entries = {"a": dcp.BytesStorageMetadata(), "b": described(TensorInfo((2,), torch.float32))}
    planner = dcp.DefaultLoadPlanner()
    planner.set_up_planner({"a": torch.ones(2), "b": torch.ones(2)}, dcp.Metadata(entries))
    items = planner.create_local_plan().items
    changes = [{"lengths": torch.Size([3])}, {"storage_index": items[1].storage_index}]
    items += [replace(items[0], **change) for change in changes]

    once = pickle.loads(pickle.dumps(compact_items(items)))

    assert list(pickle.loads(pickle.dumps(once))) == list(once) == items
