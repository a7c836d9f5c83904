"""Adapters on real megatron-core models in real gloo worlds must give PEFT's logits."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import dcp_hf
from dcp_hf import HFLoadPlanner, HFSavePlanner
from harness import worlds
from tests.support import adapters
from tests.support.adapters import ATTENTION, CONFIG, MLP, STACKS, WEIGHTS, assert_close, assert_far
from tests.support.loading import load, refusal
from tests.support.megatron_lora import LATENT, LINEAR, PLAIN, TWO, Case, logits_of, tuned, wrapped
from tests.support.models import TOKENS, VOCAB
from tests.support.saving import message_of, pretrained, refused, save

EP = {"tp": 2, "ep": 2, "etp": 1}


def raw(chunks):
    return {f"model{index}": chunk.sharded_state_dict() for index, chunk in enumerate(chunks)}


def planner(**options):
    return HFSavePlanner(adapter="tuned", **options)


def export_and_import(case, checkpoint, folder):
    from harness import cpu_lora

    chunks = tuned(case, checkpoint, other=PLAIN | {"r": 2})
    state, logits = dcp_hf.megatron.state_dict(chunks), logits_of(chunks)
    save(state, folder / "adapter", planner(), source=checkpoint.path)
    merging = planner(model=chunks, merge_adapter=True)
    report = save(raw(chunks), folder / "merged", merging, source=checkpoint.path)
    for (_, name), weight in cpu_lora.adapter_weights(chunks).items():
        weight.detach().mul_(1 if ".other." in name else torch.nan)
    load(raw(chunks), folder / "adapter", HFLoadPlanner(model=chunks, adapter="tuned"))
    return logits, logits_of(chunks), report


SAVED = {"modules_to_save": ["output_layer", "word_embeddings", "input_layernorm"]}
PATTERNS = {"rank_pattern": {"linear_fc1": 2}, "alpha_pattern": {r"1\.self_attention\..*": 9}}
ROUTED = {"target_modules": [*LINEAR, "router"]}
EXPORTS = {
    "TP above the KV heads, with copies": Case("qwen2", "peft", {"tp": 4}, SAVED),
    "patterns, and a whole MLP's copy": Case(
        "llama", "peft", {"tp": 2}, PATTERNS | {"modules_to_save": ["0.mlp"]}
    ),
    "Megatron-Bridge, TP, PP and the head": Case(
        "qwen3", "bridge", {"tp": 2, "pp": 2}, {"target_modules": [*LINEAR, "output_layer"]}
    ),
    "grouped experts, rsLoRA": Case(
        "qwen3_moe", "peft", EP, ROUTED | {"use_rslora": True}, grouped=True
    ),
    "stacked experts": Case("deepseek_v3", "peft", EP, settings={"stacked": True}),
    "experts of half the rank": Case(
        "qwen3_moe", "peft", lora={"rank_pattern": {r"0\.mlp.*_fc2": 1, "linear_fc1": 2}}
    ),
    "Megatron-Bridge, a shared adapter": Case("qwen3_moe", "bridge", EP, ROUTED, grouped=True),
    "latent attention, shared experts": Case(
        "deepseek_v3", "bridge", EP, {"target_modules": LINEAR + LATENT}, {"rope_interleave": False}
    ),
    "all but the routed experts": Case(
        "deepseek_v3",
        "peft",
        lora={"target_modules": ["mlp.linear_fc1", "shared_experts.linear_fc1", "linear_proj"]},
        settings={"stacked": True},
    ),
}


@pytest.mark.representative("experts of half the rank")
@pytest.mark.parametrize("case", EXPORTS.values(), ids=EXPORTS)
def test_an_exported_or_merged_adapter_gives_megatrons_logits(case, saved, tmp_path):
    checkpoint = case.checkpoint(saved)
    results = worlds.run(case.world, export_and_import, case, checkpoint, tmp_path)

    logits, reloaded, _ = results[-1]
    assert_far(logits, checkpoint.logits)
    assert_close(adapters.peft_logits(checkpoint, tmp_path / "adapter"), logits)
    assert_close(adapters.logits_of(pretrained(tmp_path / "merged")), logits)
    assert torch.equal(reloaded, logits)
    assert {file.name for file in (tmp_path / "adapter").iterdir()} == {WEIGHTS, CONFIG}
    inexact = {name for *_, report in results for name in report.inexact}
    assert "model.layers.1.self_attn.o_proj.weight" in inexact
    assert not [name for name in inexact if "norm" in name or "embed" in name]
    # mcore-bridge's ranks have all of the factors that their own shards need.
    assert any(report.bytes_staged for *_, report in results) == (case.library == "bridge")


def import_adapter(case, checkpoint, folder):
    chunks = wrapped(case, checkpoint)
    report = load(dcp_hf.megatron.state_dict(chunks), folder, HFLoadPlanner(adapter="tuned"))
    assert (report.missing, report.unused) == ([], [])
    return logits_of(chunks)


HEAD = {"modules_to_save": ["lm_head"]}
IMPORTS = {
    "virtual stages and a copy": (
        Case(
            "llama",
            "peft",
            {"tp": 2, "pp": 2, "vpp": 2},
            {"modules_to_save": ["output_layer"]},
            {"num_hidden_layers": 4},
        ),
        {"target_modules": ATTENTION + MLP} | HEAD,
    ),
    "Megatron-Bridge, q and v without k": (
        Case("qwen2", "bridge", {"tp": 2}, {"target_modules": ["linear_qkv"]}),
        {"target_modules": ["q_proj", "v_proj"]} | HEAD,
    ),
    "PEFT's stacks into separate experts": (
        Case("qwen3_moe", "peft", EP, grouped=True),
        {"target_modules": ATTENTION, "target_parameters": STACKS},
    ),
}


@pytest.mark.representative("Megatron-Bridge, q and v without k")
@pytest.mark.parametrize(("case", "settings"), IMPORTS.values(), ids=IMPORTS)
def test_pefts_own_adapter_gives_its_logits_in_megatron(case, settings, saved, tmp_path):
    checkpoint = case.checkpoint(saved)
    expected = adapters.trained(checkpoint, tmp_path, fusable=True, r=4, lora_alpha=6, **settings)
    assert_close(worlds.run(case.world, import_adapter, case, checkpoint, tmp_path)[-1], expected)


def export_separate_experts(case, checkpoint, stacked, folder):
    """Also reads that file into a model whose base checkpoint has its experts stacked."""
    chunks = tuned(case, checkpoint)
    save(dcp_hf.megatron.state_dict(chunks), folder, planner(), config=checkpoint.config)
    other = wrapped(case, stacked)
    state = dcp_hf.megatron.state_dict(other)
    assert "source=base" in refusal(state, folder, HFLoadPlanner(adapter="tuned"))
    load(state, folder, HFLoadPlanner(adapter="tuned"), source=stacked.path)
    return logits_of(chunks), logits_of(other)


def test_a_file_of_separate_experts_fills_stacks(saved, tmp_path):
    case = Case("qwen3_moe", "peft")
    checkpoint, stacked = case.checkpoint(saved), saved("qwen3_moe", stacked=True, **TWO)
    ((logits, other),) = worlds.run(1, export_separate_experts, case, checkpoint, stacked, tmp_path)
    assert torch.equal(other, logits)
    assert "base_model.model.model.layers.1.mlp.experts.3.up_proj.lora_B.weight" in load_file(
        tmp_path / WEIGHTS
    )
    assert_close(adapters.peft_logits(checkpoint, tmp_path), logits)

    # Gate and up as PEFT converts them, with the ranks added; and with their one A.
    for doubled in ({"gate_up_proj": 8}, {}):
        settings = {"r": 4, "lora_alpha": 6, "rank_pattern": doubled}
        settings |= {"alpha_pattern": dict.fromkeys(doubled, 12), "target_parameters": STACKS}
        model = adapters.wrap(
            pretrained(checkpoint.path), x=settings | {"target_modules": ATTENTION}
        )
        load(model.state_dict(), tmp_path, HFLoadPlanner(model=model, adapter="x"))
        assert_close(adapters.logits_of(model), logits)


def with_added_tokens(checkpoint, folder):
    from harness import cpu_megatron

    case = Case("llama", "bridge", lora={"target_modules": ["output_layer"]})
    config = {"peft_type": "LORA", "modules_to_save": ["embed_tokens"]}
    chunks = tuned(case, checkpoint)
    chunks[0].embedding.word_embeddings.weight.data[VOCAB : VOCAB + 2].normal_()
    state = dcp_hf.megatron.state_dict(chunks)
    said = refused(state, folder, planner(), source=checkpoint.path, config=config)
    assert f'HFReader(base, config={{"vocab_size": {VOCAB + 2}}})' in said
    resized = dcp_hf.HFReader(checkpoint.path, config={"vocab_size": VOCAB + 2})
    save(state, folder, planner(), source=resized, config=config)
    fresh = wrapped(case, checkpoint)
    load(dcp_hf.megatron.state_dict(fresh), folder, HFLoadPlanner(adapter="tuned"))
    return [cpu_megatron.logits(each, TOKENS + 2)[..., : VOCAB + 2] for each in (chunks, fresh)]


def test_an_adapter_with_added_tokens_is_saved_and_loaded_whole(saved, tmp_path):
    checkpoint = saved("llama", **TWO)
    ((logits, reloaded),) = worlds.run(1, with_added_tokens, checkpoint, tmp_path)
    assert torch.equal(reloaded, logits)
    base = pretrained(checkpoint.path)
    base.resize_token_embeddings(VOCAB + 2)
    base.lm_head.weight.data[VOCAB:] = 0
    assert_close(adapters.opened(base, tmp_path)(TOKENS + 2).logits, logits)


def refusals(checkpoint, tied, folder):
    from harness import cpu_lora

    said, source = {}, {"source": checkpoint.path}
    chunks = wrapped(Case("llama", "peft", {"tp": 2}), checkpoint)
    state, loading = dcp_hf.megatron.state_dict(chunks), HFLoadPlanner(adapter="tuned")
    said["unequal"] = refusal(state, folder / "unequal", loading)
    said["scaled"] = refusal(state, folder / "scaled", loading)
    assert all(weight.isnan().all() for weight in cpu_lora.adapter_weights(chunks).values())
    said["no option"] = refused(state, folder / "out", **source)
    said["raw"] = refused(raw(chunks), folder / "out", planner(), **source)
    said["local"] = refused(chunks[0].state_dict(), folder / "out", planner(), **source)
    first = {name: value for name, value in state.items() if ".layers.1." not in name}
    said["stage"] = refused(first, folder / "out", planner(), **source)

    chunks = wrapped(Case("llama", "bridge", {"tp": 2}), checkpoint)
    state, merging = dcp_hf.megatron.state_dict(chunks), HFSavePlanner(merge_adapter=True)
    said["alone"] = refused(state, folder / "out", merging, no_dist=True, **source)
    chunks[0].decoder.layers[0].mlp.linear_fc2.adapter.activation = torch.nn.SiLU()
    said["activation"] = refused(state, folder / "out", merging, **source)

    case = Case("llama", "peft", {"tp": 2}, {"modules_to_save": ["word_embeddings"]})
    state = dcp_hf.megatron.state_dict(wrapped(case, tied))
    said["tied"] = refused(state, folder / "out", planner(), source=tied.path)
    said["tied merge"] = refused(state, folder / "out", merging, source=tied.path)

    case.lora = {"target_modules": ["linear_proj"], "modules_to_save": ["linear_fc1"]}
    with pytest.raises(dcp.CheckpointException) as caught:
        wrapped(case, checkpoint)
    return said | {"unsplit": message_of(caught.value)}


def test_what_cannot_be_right_is_refused_on_every_rank(saved, tmp_path):
    checkpoint, tied = saved("llama", **TWO), saved("llama", tie_word_embeddings=True, **TWO)
    settings = {"target_modules": ATTENTION + MLP, "r": 4}
    adapters.trained(checkpoint, tmp_path / "unequal", lora_alpha=6, **settings)
    adapters.trained(checkpoint, tmp_path / "scaled", fusable=True, lora_alpha=4, **settings)
    attention = "base_model.model.model.layers.0.self_attn"
    expected = {
        "unequal": f"{attention}.q_proj.lora_A.weight and {attention}.k_proj.lora_A.weight",
        "scaled": "1.5 (alpha 6, rank 4) in the model, 1 (alpha 4, rank 4) in the adapter",
        "no option": "merge_adapter=True",
        "raw": "HFSavePlanner(model=model)",
        "local": "dcp_hf.megatron.state_dict",
        "stage": "No rank has:\n  layer 1",
        "alone": "do not make up these factors",
        "activation": "SiLU between the factors",
        "tied": "embedding.word_embeddings.weight",
        "tied merge": "one tensor as embedding and head",
        "unsplit": "Name the whole mlp",
    }
    for said in worlds.run(2, refusals, checkpoint, tied, tmp_path):
        assert {key: said[key] for key, part in expected.items() if part not in said[key]} == {}
        assert "a fused layer has a single A" in said["unequal"]
    assert not (tmp_path / "out").exists()


def save_async(case, checkpoint, folder):
    from harness import cpu_lora

    chunks = tuned(case, checkpoint)
    state, logits = dcp_hf.megatron.state_dict(chunks), logits_of(chunks)
    ways = {
        "adapter": (state, planner()),
        "merged": (
            raw(chunks),
            pickle.loads(pickle.dumps(planner(model=chunks, merge_adapter=True))),
        ),
    }
    for way, (each, chosen) in ways.items():
        writer = dcp_hf.HFWriter(folder / way, source=checkpoint.path)
        future = dcp.async_save(each, storage_writer=writer, planner=chosen)
        for weight in cpu_lora.adapter_weights(chunks).values():
            weight.detach().zero_()
        future.result()
        cpu_lora.randomize(chunks)
    return logits


def test_an_async_save_takes_the_scaling_along(saved, tmp_path):
    case = Case("llama", "bridge", {"tp": 2})
    checkpoint = case.checkpoint(saved)
    logits, _ = worlds.run(2, save_async, case, checkpoint, tmp_path)
    assert_close(adapters.peft_logits(checkpoint, tmp_path / "adapter"), logits)
    assert_close(adapters.logits_of(pretrained(tmp_path / "merged")), logits)
