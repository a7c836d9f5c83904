"""Loads and saves models under Megatron-FSDP, and under Megatron's wrapper of FSDP2."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import dcp_hf
from harness import worlds
from tests.support import megatron_fsdp, megatron_training, training
from tests.support.loading import load, refusal, rewrite, stored
from tests.support.megatron_fsdp import FSDP2, FULL, HYBRID, STRATEGIES, VERSION_2, with_newest
from tests.support.megatron_training import Job
from tests.support.models import TOKENS, has_grouped, pinned_megatron
from tests.support.saving import assert_stores, refused, save

# Two ranks divide this vocabulary, so that no padding takes part in the loss.
WIDTH = 102
SMALL = {"num_hidden_layers": 2, "vocab_size": WIDTH}
FROZEN = ("embedding", "linear_fc1")


def loss_of(folder, step):
    """Returns transformers' own loss on the tokens of one of `megatron_training`'s steps."""
    tokens = megatron_training.batch(step)
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).item()


def logits_of(model):
    with torch.no_grad():
        positions = torch.arange(TOKENS.shape[1]).expand_as(TOKENS)
        return model.eval()(TOKENS, positions, None, runtime_gather_output=True)


def load_train_save(checkpoint, job, strategies, folder):
    """Returns for each strategy the logits after a load, and after one that follows training."""
    results = {}
    for strategy in strategies:
        run = megatron_fsdp.build(checkpoint.config, job, strategy)
        (model,), out = run["model"], folder / strategy
        state = dcp_hf.megatron.state_dict(model)
        load(state, checkpoint.path)
        save(state, out / "loaded", source=checkpoint.path)
        logits = [logits_of(model)]
        # Experts under TP need sequence parallelism in training mode, and torch's norms lack it.
        model.train("etp" not in job.parallel)
        losses = megatron_training.train(run, 0, 1)
        save(state, out / "trained", source=checkpoint.path)
        losses += megatron_training.train(run, 1, 2)
        # The step has begun to gather its own weights, and this model has no wrapper to show that.
        load(dcp_hf.megatron.state_dict(model.module), checkpoint.path)
        results[strategy] = losses, [*logits, logits_of(model)]
    return results


CASES = {
    "DP": ("llama", {}, 2, {}, STRATEGIES),
    "TP and EP": ("qwen3_moe", {}, 4, {"tp": 2, "ep": 2, "etp": 1}, [FULL]),
    "tied": ("qwen2", {"tie_word_embeddings": True}, 4, {}, [FULL]),
    "TP": ("qwen3", {}, 4, {"tp": 2}, ["optim", FULL, FSDP2]),
    "hybrid": ("llama", {}, 4, {}, [HYBRID]),
    "version 2": ("qwen3_moe", {}, 4, {"ep": 2}, [VERSION_2]),
    "EP": ("deepseek_v3", {}, 4, {"ep": 2}, [FULL]),
}


@pytest.mark.parametrize("case", [*list(CASES)[:2], *map(with_newest, list(CASES)[2:])])
def test_loads_and_saves_agree_with_transformers(case, saved, tmp_path):
    family, settings, world, parallel, strategies = CASES[case]
    checkpoint = saved(family, **SMALL | settings)
    job = Job(parallel, vocab=WIDTH)
    results = worlds.run(world, load_train_save, checkpoint, job, strategies, tmp_path)
    for strategy, (losses, logits) in (item for rank in results for item in rank.items()):
        assert_stores(tmp_path / strategy / "loaded", stored(checkpoint.path))
        torch.testing.assert_close(logits, [checkpoint.logits] * 2, rtol=0, atol=1e-4)
        expected = [loss_of(checkpoint.path, 1), loss_of(tmp_path / strategy / "trained", 2)]
        assert losses == pytest.approx(expected, abs=1e-5), strategy
        assert abs(losses[1] - loss_of(checkpoint.path, 2)) > 1e-4


def reload_in_bf16(checkpoint, other, folder):
    """Trains from other weights first, so that both kinds of weights must change."""
    variants = {
        "synced": (FULL, {}, ()),
        # megatron-core 0.16 cannot wrap a frozen parameter.
        "gathered": ("optim", {"overlap_param_gather": False}, () if pinned_megatron() else FROZEN),
        "FSDP2": (FSDP2, {}, ()),
    }
    if pinned_megatron():
        variants["no main weights"] = ("optim_grads", {"preserve_fp32_weights": False}, ())
    for name, (strategy, ddp, frozen) in variants.items():
        job = Job(dtype=torch.bfloat16, vocab=WIDTH, ddp=ddp)
        run = megatron_fsdp.build(checkpoint.config, job, strategy, frozen)
        state = dcp_hf.megatron.state_dict(run["model"])
        load(state, other)
        megatron_training.train(run, 0, 1)
        if name == "synced":
            sides = {"send": checkpoint.state, "receive": state}
            dcp_hf.Resharder(**sides, source=checkpoint.path).sync(**sides)
        else:
            load(state, checkpoint.path)
        for group in run["optimizer"].param_groups:
            group["lr"] = 0.0
        losses = megatron_training.train(run, 1, 3)
        writer = dcp_hf.HFWriter(folder / name, source=checkpoint.path, dtype=torch.bfloat16)
        dcp.async_save(state, storage_writer=writer).result()
        assert losses == pytest.approx([loss_of(checkpoint.path, n) for n in (2, 3)], abs=0.02)
    return list(variants)


def test_steps_after_a_load_keep_the_loaded_weights(saved, tmp_path):
    checkpoint = saved("llama", **SMALL)
    other = rewrite(
        checkpoint.path, tmp_path / "other", lambda all: [t.mul_(2) for t in all.values()]
    )
    expected = {name: tensor.bfloat16() for name, tensor in stored(checkpoint.path).items()}
    for name in worlds.run(2, reload_in_bf16, checkpoint, other, tmp_path)[0]:
        assert_stores(tmp_path / name, expected)


def raw_refusals(checkpoint, folder):
    messages = []
    for strategy in (FULL, FSDP2):
        job = Job({"tp": 2}, vocab=WIDTH)
        (model,) = megatron_fsdp.build(checkpoint.config, job, strategy)["model"]
        chunk = model.module.module if strategy == FULL else model.module
        messages.append(refusal(model.state_dict(), checkpoint.path))
        planner = dcp_hf.HFSavePlanner()
        messages.append(refused(model.state_dict(), folder, planner, source=checkpoint.path))
        if strategy == FULL:
            planner = dcp_hf.HFLoadPlanner(layout="megatron", model=model)
            messages.append(refusal(chunk.state_dict(), checkpoint.path, planner))
        else:
            planner = dcp_hf.HFLoadPlanner(model=model)
            messages.append(refusal(chunk.sharded_state_dict(), checkpoint.path, planner))
    return messages


def refuse_unknown_places(dense, sparse, folder):
    detached = megatron_fsdp.around_transformers(dense.path)["model"].module.state_dict()
    assert "keep_vars=True" in refusal(detached, dense.path)
    assert "keep_vars=True" in refused(detached, folder, dcp_hf.HFSavePlanner(), source=dense.path)
    refused(detached, folder, source=dense.path)
    if has_grouped():
        job = Job(config={"moe_grouped_gemm": True, "moe_use_legacy_grouped_gemm": True})
        with pytest.raises(dcp_hf.Error, match="GroupedMLP"):
            dcp_hf.megatron.state_dict(megatron_fsdp.build(sparse.config, job)["model"])


def test_shards_whose_place_is_unknown_are_refused(saved, tmp_path):
    dense, sparse = saved("llama", **SMALL), saved("qwen3_moe", **SMALL)
    worlds.run(2, refuse_unknown_places, dense, sparse, tmp_path / "out")
    assert not (tmp_path / "out" / "config.json").exists()


def test_megatrons_own_state_dicts_are_refused_with_the_remedy(saved, tmp_path):
    for message in worlds.run(2, raw_refusals, saved("llama", **SMALL), tmp_path / "out")[0]:
        assert "dcp_hf.megatron.state_dict(model)" in message
    assert not (tmp_path / "out").exists()


def load_around_transformers(checkpoint, tp, folder):
    ways = {
        "default planners": (FULL, lambda model: model.state_dict(), False),
        "our planners": ("optim_grads", lambda model: model.state_dict(), True),
        "parameters": (FULL, lambda model: model.module.state_dict(keep_vars=True), True),
    }
    results = {}
    for name, (strategy, state_dict, planned) in ways.items():
        run = megatron_fsdp.around_transformers(checkpoint.path, strategy, tp)
        model = run["model"]
        load(
            state_dict(model),
            checkpoint.path,
            dcp_hf.HFLoadPlanner(model=model) if planned else None,
        )
        training.train(run, 0, 1)
        planner = dcp_hf.HFSavePlanner() if planned else None
        save(state_dict(model), folder / name, planner, source=checkpoint.path)
        with torch.no_grad():
            trained = model(TOKENS).logits
            load(state_dict(model), checkpoint.path)
            results[name] = trained, model(TOKENS).logits
    return results


@pytest.mark.parametrize(
    ("world", "tp", "tied"), [(2, 1, True), with_newest(3, 1, True), with_newest(4, 2, False)]
)
def test_a_transformers_model_loads_in_place_and_saves(world, tp, tied, saved, tmp_path):
    checkpoint = saved("qwen2", **SMALL, tie_word_embeddings=tied)
    reference = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.path)
    training.train(training.state_for(reference), 0, 1)
    results = worlds.run(world, load_around_transformers, checkpoint, tp, tmp_path)
    for name, (trained, loaded) in (item for rank in results for item in rank.items()):
        opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        expected = [reference(TOKENS).logits, opened(TOKENS).logits, checkpoint.logits]
        torch.testing.assert_close([trained, trained, loaded], expected, rtol=0, atol=1e-3)
