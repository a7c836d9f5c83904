"""A later save reuses the plans of an earlier one, and only while they still hold."""

import gc
import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from torch.multiprocessing.reductions import StorageWeakRef

import dcp_hf
from dcp_hf import HFSavePlanner, extend
from dcp_hf.families import registry
from dcp_hf.layouts import custom
from dcp_hf.saving import coordinator, planning
from harness import worlds
from tests.support.loading import load, rewrite, stored
from tests.support.megatron_models import build
from tests.support.saving import assert_stores, read_json, refused, save
from tests.support.syncing import EMBEDDING, HEAD, TWO, step, stepped

unplanned = mock.patch.object(
    planning, "plan_local_save", side_effect=AssertionError("planned again")
)
not_laid_out = mock.patch.object(
    coordinator, "plan_writes", side_effect=AssertionError("laid out again")
)


@pytest.mark.parametrize("planner", [lambda: None, HFSavePlanner])
@pytest.mark.parametrize("place", ["moto"], indirect=True)
def test_other_memory_is_saved_by_the_same_plan_under_new_names(saved, planner, place, tmp_path):
    checkpoint = saved("qwen3_moe", **TWO)
    for name in ("config.json", *(file.name for file in checkpoint.path.glob("model*"))):
        (place / "in").put(name, (checkpoint.path / name).read_bytes())
    remote = dcp_hf.HFReader((place / "in").url, storage_options=place.options)
    for source, out in ((checkpoint.path, tmp_path / "a"), (remote, tmp_path / "b")):
        options = {"source": source, "max_shard_size": "20KB", "overwrite": True}
        save(stepped(checkpoint.state), out, planner(), **options)
        with unplanned, not_laid_out:
            save(stepped(checkpoint.state, 2), out, planner(), **options)
        assert_stores(out, stepped(stored(checkpoint.path), 2))


def twice(checkpoint, out):
    (model,) = build(checkpoint, {"tp": 2})
    load(state := dcp_hf.megatron.state_dict(model), checkpoint.path)
    raw, planner = model.sharded_state_dict(), HFSavePlanner(model=model)
    save(state, out / "first", source=checkpoint.path)
    save(raw, out / "raw", planner, source=checkpoint.path)
    model.to_empty(device="cpu")
    model.output_layer.weight = torch.nn.Parameter(model.output_layer.weight.clone())
    load(state, checkpoint.path)
    step(model.parameters())
    with unplanned, not_laid_out:
        save(state, out / "second", source=checkpoint.path)
    return refused(raw, out / "stale", planner, source=checkpoint.path)


def test_megatron_saves_its_present_weights_and_a_stale_dict_is_still_refused(saved, tmp_path):
    checkpoint = saved("qwen3_moe", **TWO)
    assert all("stale" in error for error in worlds.run(2, twice, checkpoint, tmp_path))
    assert_stores(tmp_path / "second", stepped(stored(checkpoint.path)))


def test_any_change_is_planned_for(saved, tmp_path):
    checkpoint = saved("llama", **TWO)
    source, state, folders = (
        rewrite(checkpoint.path, tmp_path / "in"),
        checkpoint.state,
        iter(range(99)),
    )

    def again(state, planner=None, **options):
        """Straight after a save without the change."""
        save(checkpoint.state, tmp_path / "base", HFSavePlanner(), source=source, overwrite=True)
        out = tmp_path / str(next(folders))
        save(state, out, planner or HFSavePlanner(), **{"source": source} | options)
        return out

    narrow = {name: tensor.bfloat16() for name, tensor in state.items()}
    assert_stores(again(narrow), narrow)
    assert_stores(again(state, dtype="bfloat16"), narrow)
    turned = {name: t.mT.contiguous().mT if t.dim() == 2 else t for name, t in state.items()}
    assert_stores(again(turned), state)
    assert_stores(again(dict(reversed(state.items()))), state)
    assert HEAD not in stored(again(state, HFSavePlanner(drop=HEAD)))
    assert len(list(again(state, max_shard_size="20KB").glob("*.safetensors"))) > 1
    assert read_json(again(state, config={"note": 1}) / "config.json")["note"] == 1
    assert_stores(again(tied := state | {HEAD: state[EMBEDDING]}), tied)
    assert_stores(again(state), state)

    # The source's config, and then a shape in its file, changed in place.
    (source / "config.json").write_text(json.dumps(read_json(source / "config.json") | {"note": 2}))
    save(state, tmp_path / "noted", HFSavePlanner(), source=source)
    assert read_json(tmp_path / "noted" / "config.json")["note"] == 2
    save_file(state | {HEAD: state[HEAD].T.contiguous()}, source / "model.safetensors")
    assert HEAD in refused(state, tmp_path / "out", HFSavePlanner(), source=source)


def test_a_source_with_shards_in_a_subfolder_is_read_again(tmp_path):
    (tmp_path / "in" / "shards").mkdir(parents=True)
    index = {"weight_map": {"a": "shards/a.safetensors"}}
    (tmp_path / "in" / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file(state := {"a": torch.ones(2, 3)}, tmp_path / "in" / "shards" / "a.safetensors")
    save(state, tmp_path / "out", source=tmp_path / "in")
    shutil.rmtree(tmp_path / "out")
    save_file({"a": torch.ones(3, 2)}, tmp_path / "in" / "shards" / "a.safetensors")
    assert "Sizes differ" in refused(state, tmp_path / "out", source=tmp_path / "in")


def test_a_function_is_asked_again(tmp_path):
    names, state = {"a": "b"}, {"a": torch.ones(2)}
    planner = HFSavePlanner(rename=names.get)
    for name in "bc":
        names["a"] = name
        save(state, tmp_path / name, planner)
        assert_stores(tmp_path / name, {name: state["a"]})


def test_a_family_or_layout_that_is_registered_anew_is_followed(tmp_path, monkeypatch):
    for name in ("FAMILIES", "REGISTRATIONS"):
        monkeypatch.setattr(registry, name, getattr(registry, name).copy())
    monkeypatch.setattr(custom, "_REGISTERED", {})
    (tmp_path / "in").mkdir()
    both = {"a": torch.zeros(2), "b": torch.zeros(2)}
    save_file(both, tmp_path / "in" / "model.safetensors")
    for name in both:
        extend.register_layout("own", lambda _, checkpoint, name=name: checkpoint.stored(name))
        planner = HFSavePlanner(layout="own", carry="*")
        save({"w": torch.ones(2)}, tmp_path / name, planner, source=tmp_path / "in")
        assert_stores(tmp_path / name, both | {name: torch.ones(2)})

    with mock.patch.object(planning, "plan_local_save", wraps=planning.plan_local_save) as plan:
        for turn in range(2):
            extend.register_family(extend.family("llama").derive("own", "Own"))
            save(both, tmp_path / str(turn), HFSavePlanner())
    assert plan.call_count == 2


def test_kept_plans_hold_no_tensor_and_close_frees_them(tmp_path):
    state = {"kept": torch.ones(7)}
    save(state, tmp_path / "a")
    memory = StorageWeakRef(state.pop("kept").untyped_storage())
    gc.collect()
    assert memory.expired()
    dcp_hf.HFWriter(tmp_path).close()
    with unplanned, pytest.raises(BaseException, match="planned again"):
        save({"kept": torch.ones(7)}, tmp_path / "b")
