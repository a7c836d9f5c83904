"""What ranks must agree on in a save or a sync, and what is no weight at all."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import dcp_hf
from dcp_hf import HFSavePlanner
from harness import worlds
from tests.support.loading import load, rewrite, stored
from tests.support.megatron_models import build
from tests.support.models import blank
from tests.support.saving import assert_stores, files_of, message_of, read_json, refused, save
from tests.support.syncing import EMBEDDING, HEAD, TIED, TWO, error_of

NORM = "model.layers.1.input_layernorm.weight"


def refusals(state, source, folder, engine=None):
    """Of every way out of a model."""
    found = [refused(state, folder, planner, source=source) for planner in (None, HFSavePlanner())]
    with pytest.raises(dcp.CheckpointException) as caught:
        dcp.async_save(state, storage_writer=dcp_hf.HFWriter(folder, source=source)).result()
    found += [message_of(caught.value), error_of(dcp_hf.export_weights, state, source=source)]
    if engine:
        sides = {"send": state, "receive": engine.state_dict()}
        found.append(error_of(dcp_hf.Resharder(**sides, source=source).sync, **sides))
        assert all(tensor.isnan().all() for tensor in sides["receive"].values())
    return found


def save_unequal_replicas(checkpoint, folder):
    state = {name: tensor.clone() for name, tensor in checkpoint.state.items()}
    # The plan that this leaves must not vouch for the next save's values.
    save(state, folder / "equal", HFSavePlanner(), source=checkpoint.path)
    state[NORM][7] += dist.get_rank() == 2
    found = refusals(state, checkpoint.path, folder / "unequal", blank(checkpoint.config))
    dist.broadcast(state[NORM], 0)
    save(state, folder / "remedied", source=checkpoint.path)
    return found


def test_replicas_that_differ_are_refused(saved, tmp_path):
    checkpoint = saved("llama", **TWO)
    for message in worlds.run(3, save_unequal_replicas, checkpoint, tmp_path)[1]:
        assert "Ranks hold different values" in message
        assert message.endswith(f":\n  {NORM} on ranks 0 and 2")
    assert not files_of(tmp_path / "unequal")
    assert_stores(tmp_path / "remedied", stored(checkpoint.path))


def save_unequal_megatron(checkpoint, parallel, module, folder):
    (model,) = build(checkpoint, parallel)
    load(state := dcp_hf.megatron.state_dict(model), checkpoint.path)
    if dist.get_rank() == 1:
        model.get_submodule(module).weight.data[3] *= 2
    return refusals(state, checkpoint.path, folder)


@pytest.mark.parametrize(
    ("parallel", "module", "name"),
    [
        ({"pp": 2}, "output_layer", "model.embed_tokens.weight"),
        ({"tp": 2}, "decoder.final_layernorm", "model.norm.weight"),
    ],
    ids=["tied copies on two stages", "a norm on two TP ranks"],
)
def test_copies_on_ranks_with_other_shards_are_compared(parallel, module, name, saved, tmp_path):
    arguments = saved("llama", **TIED), parallel, module, tmp_path / "out"
    for message in worlds.run(2, save_unequal_megatron, *arguments)[0]:
        assert f"{name} on ranks 0 and 1" in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("key", ["final_layernorm.weight", "linear_proj.weight"])
def test_a_conversion_compares_the_replicas_in_a_trainers_files(key, saved, tmp_path):
    source, run = saved("qwen3_moe", **TWO, hidden_size=96).path, tmp_path / "run"
    dcp_hf.convert(source, run, to="mindspeed", ep=2)
    (run / "dcp_hf_layout.json").unlink()
    options = {"layout": "mindspeed", "source": source, "ep": 2}
    dcp_hf.convert(run, tmp_path / "equal", **options)
    assert_stores(tmp_path / "equal", stored(source))

    state = torch.load(file := max(run.glob("release/*/*.pt")))
    next(each for name, each in state["model"].items() if name.endswith(key)).view(-1)[-1] += 1
    torch.save(state, file)
    message = error_of(dcp_hf.convert, run, tmp_path / "unequal", **options)
    assert "different values" in message and message.endswith(file.parent.name)
    assert not (tmp_path / "unequal").exists()


def save_large_replicas(folder):
    """Rank 1 has the same values in another memory order, and then a last row of its own."""
    weight = torch.randn(700, 300, generator=torch.Generator().manual_seed(0))
    state = {"a.weight": weight.T.contiguous().T if dist.get_rank() else weight.clone()}
    save(state, folder / "equal", HFSavePlanner())
    state["a.weight"][-1] += dist.get_rank()
    return weight, refused(state, folder / "unequal", HFSavePlanner())


def test_a_sample_reaches_the_last_row_in_any_memory_order(tmp_path):
    weight, message = worlds.run(2, save_large_replicas, tmp_path)[0]
    assert_stores(tmp_path / "equal", {"a.weight": weight})
    assert "a.weight on ranks 0 and 1" in message


def save_running_statistics(folder):
    model = torch.nn.Sequential(*(torch.nn.BatchNorm1d(4) for _ in range(3)))
    for step in range(1 + dist.get_rank()):
        model(torch.randn(8, 4, generator=torch.Generator().manual_seed(step)))
    save(model.state_dict(), folder)
    return model.state_dict()


def test_running_statistics_come_from_the_first_rank(tmp_path):
    first, second = worlds.run(2, save_running_statistics, tmp_path)
    assert not torch.equal(first["0.running_mean"], second["0.running_mean"])
    assert_stores(tmp_path, first)


STATE = {
    "step": torch.tensor(5),
    "global_step": torch.tensor([5.0]),
    "rng": torch.get_rng_state(),
    "cuda_rng_state": torch.get_rng_state(),
    "rng_states": {"cpu": torch.get_rng_state()},
    "lr_scheduler": {"last_lr": torch.rand(2)},
    "scaler.scale": torch.ones(1),
    "optimizer.master.0.weight": torch.ones(2),
    "tokens_seen": torch.tensor(9),
    "trainer.global_step": torch.tensor(5),
    "sampler.rng_state": torch.get_rng_state(),
}


@pytest.mark.parametrize("name", STATE)
@pytest.mark.parametrize("nested", [False, True])
def test_training_state_is_not_saved_as_a_weight(name, nested, saved, tmp_path):
    checkpoint = saved("llama", **TWO)
    state = ({"model": checkpoint.state} if nested else checkpoint.state) | {name: STATE[name]}
    # Without a source, nothing shows that these are not buffers of the model.
    unclear = name.startswith(("trainer.", "sampler.")) or (name == "tokens_seen" and not nested)
    for source in [checkpoint.path] + [None] * (not unclear):
        message = refused(state, tmp_path / "out", source=source)
        assert "weights and nothing else" in message
        assert f"\n  {name}" in message
    assert not (tmp_path / "out").exists()


def test_added_parameters_are_weights_and_so_is_whatever_a_plain_layout_holds(saved, tmp_path):
    checkpoint = saved("llama", **TWO)
    added = {"logit_scale": torch.rand(()), "step_embedding.weight": torch.rand(2, 2)}
    added |= {name: torch.rand(2) for name in ("seed_proj.weight", "loss.bias", "quantizer.step")}
    save(checkpoint.state | added, tmp_path / "added", source=checkpoint.path)
    assert_stores(tmp_path / "added", checkpoint.state | added)
    save({"step": STATE["step"]}, tmp_path / "plain", HFSavePlanner(layout="plain"))
    assert_stores(tmp_path / "plain", {"step": STATE["step"]})


def load_and_save_without_mtp(source, folder):
    from harness import cpu_megatron

    config = read_json(source / "config.json") | {"num_nextn_predict_layers": 0}
    (model,) = cpu_megatron.build(config, cpu_megatron.Parallel())
    load(state := dcp_hf.megatron.state_dict(model), source)
    model.embedding.word_embeddings.weight.data.add_(1)
    model.output_layer.weight.data.add_(1)
    save(state, folder, source=source)


def test_a_carried_mtp_layer_keeps_a_head_of_its_own_and_updates_a_duplicate(saved, tmp_path):
    layer, random = "model.layers.2.", torch.Generator().manual_seed(0)
    shapes = {"eh_proj": (32, 64), "enorm": (32,), "hnorm": (32,), "shared_head.norm": (32,)}

    def add_mtp(tensors):
        for name, shape in (shapes | {"shared_head.head": tensors[HEAD].shape}).items():
            tensors[f"{layer}{name}.weight"] = torch.randn(shape, generator=random)
        tensors[layer + "embed_tokens.weight"] = tensors[EMBEDDING].clone()

    sizes = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    longer = saved("deepseek_v3", num_hidden_layers=3).path
    source = rewrite(longer, tmp_path / "source", add_mtp, **sizes)
    worlds.run(1, load_and_save_without_mtp, source, tmp_path / "saved")
    before, moved = stored(source), (EMBEDDING, HEAD, layer + "embed_tokens.weight")
    assert_stores(tmp_path / "saved", before | {name: before[name] + 1 for name in moved})

    main = {name: tensor for name, tensor in before.items() if not name.startswith(layer)}
    bare = rewrite(
        source, tmp_path / "bare", lambda tensors: tensors.clear() or tensors.update(main)
    )
    dcp_hf.convert(bare, tmp_path / "ranks", to="vllm")
    dcp_hf.convert(tmp_path / "ranks", tmp_path / "back", source=source)
    assert_stores(tmp_path / "back", before)
