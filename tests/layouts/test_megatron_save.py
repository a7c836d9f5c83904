"""Real megatron-core models, in real gloo worlds, saved as Hugging Face folders."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.profiler import profile

import dcp_hf
from dcp_hf import HFLoadPlanner, HFSavePlanner
from harness import worlds
from tests.support.loading import load, rewrite, stored
from tests.support.megatron_cases import CASES, TIED
from tests.support.megatron_models import build, loaded, weights
from tests.support.models import SETTINGS, TOKENS, VOCAB, skip_without_grouped
from tests.support.mounts import sequential_only
from tests.support.saving import assert_stores, files_of, pretrained, read_json, refused, save

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def world_of(parallel):
    return torch.Size(parallel.get(kind, 1) for kind in ("tp", "pp", "cp", "dp")).numel()


def save_in_every_way(case, checkpoint, folder):
    chunks = loaded(checkpoint, case.parallel, key_map=case.keys)
    state, planner = dcp_hf.megatron.state_dict(chunks), None
    if case.metadata is not None:
        state = {
            f"model{index}": chunk.sharded_state_dict(metadata=dict(case.metadata))
            for index, chunk in enumerate(chunks)
        }
        planner = HFSavePlanner(model=chunks)
    report = save(state, folder / "in place", planner, source=checkpoint.path)
    with sequential_only():
        save(state, folder / "staged", planner, source=checkpoint.path, memory_budget="8KiB")
    writer = dcp_hf.HFWriter(folder / "async", config=checkpoint.config, max_shard_size="30KB")
    future = dcp.async_save(state, storage_writer=writer, planner=planner)
    for tensor in weights(chunks).values():
        tensor.fill_(torch.nan)
    future.result()
    return report


@pytest.mark.representative("llama, every bias", "deepseek_v3, TP, EP and ETP")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_load_then_save_gives_the_source_back(case, saved, tmp_path):
    skip_without_grouped(case.parallel)
    checkpoint = saved(case.family, **case.settings)
    reports = worlds.run(world_of(case.parallel), save_in_every_way, case, checkpoint, tmp_path)

    expected = stored(checkpoint.path)
    for way in ("in place", "staged"):
        assert_stores(tmp_path / way, expected)
        assert read_json(tmp_path / way / "config.json") == read_json(
            checkpoint.path / "config.json"
        )
    # With a config alone, experts get the published names.
    if "stacked" not in case.settings:
        assert_stores(tmp_path / "async", expected)
    assert torch.equal(pretrained(tmp_path / "async")(TOKENS).logits, checkpoint.logits)
    assert sum(r.bytes_moved for r in reports) == sum(t.nbytes for t in expected.values())


def train_and_save(checkpoint, parallel, folder):
    from harness import cpu_megatron

    (model,) = loaded(checkpoint, parallel)
    # Made before the step, it must save the weights after it.
    state = dcp_hf.megatron.state_dict(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    logits = model(TOKENS, torch.arange(TOKENS.shape[1]).expand_as(TOKENS), None)[..., :VOCAB]
    torch.nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1), TOKENS[:, 1:].flatten()
    ).backward()
    for name, parameter in model.named_parameters():
        # As a trainer does: a replica gets only its own heads' and experts' share of the gradient.
        if parameter.grad is not None and any(part in name for part in ("norm", "router")):
            dist.all_reduce(parameter.grad)
    optimizer.step()
    save(state, folder, source=checkpoint.path)
    return cpu_megatron.logits([model], TOKENS)[..., :VOCAB]


@pytest.mark.parametrize("family", SETTINGS)
def test_after_a_training_step_transformers_gives_megatrons_logits(saved, tmp_path, family):
    checkpoint = saved(family, **TIED if family == "qwen3" else {})
    logits, _ = worlds.run(2, train_and_save, checkpoint, {"tp": 2}, tmp_path)

    assert (logits - checkpoint.logits).abs().max() > 0.1
    assert (pretrained(tmp_path)(TOKENS).logits - logits).abs().max() < 1e-4


def save_published(path, folder):
    import transformers

    from harness import cpu_megatron

    config = transformers.AutoConfig.from_pretrained(path)
    parallel = cpu_megatron.Parallel(tp=3, config={"params_dtype": torch.bfloat16, "bf16": True})
    (model,) = cpu_megatron.build(config, parallel, vocab=config.vocab_size + 384)
    state = dcp_hf.megatron.state_dict(model.bfloat16())
    load(state, path)
    save(state, folder, source=path, max_shard_size="100MB")


def test_a_published_model_comes_back_bit_for_bit(published, tmp_path):
    path = tmp_path / published("HuggingFaceTB/SmolLM2-135M-Instruct")
    worlds.run(3, save_published, path, tmp_path)

    assert_stores(tmp_path, stored(path))
    assert read_json(tmp_path / "config.json") == read_json(path / "config.json")
    assert (tmp_path / "tokenizer.json").read_bytes() == (path / "tokenizer.json").read_bytes()


def save_after_changes(checkpoint, folder):
    (model,) = loaded(checkpoint)
    state, options = dcp_hf.megatron.state_dict(model), {"source": checkpoint.path}
    save(state, folder / "before", **options)
    for weight in model.parameters():
        weight.data = (2 * weight.data).t().contiguous().t()
    save(state, folder / "after", **options)
    norm = model.decoder.final_layernorm.weight
    norm.data = norm.data[1:]
    return refused(state, folder / "resized", **options)


def test_a_dict_that_is_kept_follows_its_parameters_to_other_strides(saved, tmp_path):
    checkpoint = saved("qwen3_moe")
    (message,) = worlds.run(1, save_after_changes, checkpoint, tmp_path)
    assert_stores(tmp_path / "after", {n: 2 * t for n, t in stored(checkpoint.path).items()})
    assert "has changed shape" in message


def save_mistakenly(checkpoint, folder):
    chunks = loaded(checkpoint, {"tp": 2, "pp": 2, "vpp": 2})
    state, options = dcp_hf.megatron.state_dict(chunks), {"source": checkpoint.path}
    partial = dcp_hf.megatron.state_dict(chunks[: 1 if dist.get_rank() < 2 else 2])
    one_short = dcp_hf.megatron.state_dict(chunks[: 1 if dist.get_rank() == 1 else 2])
    raw = {f"model{index}": chunk.sharded_state_dict() for index, chunk in enumerate(chunks)}
    with pytest.raises(dcp_hf.Error, match="use_collectives=False"):
        dcp.save(state, storage_writer=dcp_hf.HFWriter(folder, **options), use_collectives=False)
    with pytest.raises(dcp.CheckpointException, match=r"HFSavePlanner\(model=model\)"):
        dcp.async_save(raw, storage_writer=dcp_hf.HFWriter(folder, **options)).result()
    return {
        "model.layers.2.": refused(partial, folder, **options),
        "describes tensors that would not be saved": refused(
            partial, folder, config=checkpoint.config
        ),
        "exactly once": refused(one_short, folder, **options),
        "no_dist=True": refused(state, folder, no_dist=True, **options),
        "HFSavePlanner(model=model)": refused(raw, folder, **options),
        "dcp_hf.megatron.state_dict(model)": refused(chunks[0].state_dict(), folder, **options),
        "num_attention_heads": refused(state, folder, config={"num_attention_heads": 4}, **options),
        "rank 3": refused(
            state, folder, dtype="bfloat16" if dist.get_rank() == 3 else None, **options
        ),
    }


@pytest.mark.representative
def test_a_save_that_cannot_be_right_fails_on_every_rank_and_writes_nothing(saved, tmp_path):
    for messages in worlds.run(4, save_mistakenly, saved("llama"), tmp_path):
        for named, message in messages.items():
            assert named in message
    assert files_of(tmp_path) == {}


def save_changed_head(checkpoint, folder, tied):
    from harness import cpu_megatron

    chunks = build(checkpoint, {"pp": 2}, tied=tied)
    planner = HFLoadPlanner(allow_unused=[HEAD])
    load(dcp_hf.megatron.state_dict(chunks), checkpoint.path, planner)
    if not tied and chunks[0].post_process:
        chunks[0].output_layer.weight.data *= 2
    save(dcp_hf.megatron.state_dict(chunks), folder, source=checkpoint.path)
    return cpu_megatron.logits(chunks, TOKENS)


@pytest.mark.parametrize("tied", [False, True])
def test_the_config_follows_a_model_that_ties_otherwise_than_its_source(saved, tmp_path, tied):
    checkpoint = saved("llama", tie_word_embeddings=not tied)
    _, logits = worlds.run(2, save_changed_head, checkpoint, tmp_path, tied)

    assert read_json(tmp_path / "config.json")["tie_word_embeddings"] is tied
    assert (logits[..., :VOCAB] - checkpoint.logits).abs().max() > 0.1
    assert (pretrained(tmp_path)(TOKENS).logits - logits[..., :VOCAB]).abs().max() < 1e-4


def save_with_options(checkpoint, source, folder):
    (model,) = loaded(checkpoint, {"tp": 2})
    model.embedding.word_embeddings.weight.data[VOCAB - 64 :] += dist.get_rank()
    model.value_head, model.decoder.gate = torch.nn.Linear(32, 1), torch.nn.Linear(1, 1)
    model.value_head.weight.data.fill_(3)
    # As Transformer Engine's norms say that they compute with `1 + weight`.
    for module in model.modules():
        module.zero_centered_gamma = True
    state = dcp_hf.megatron.state_dict(model)
    state["decoder.gate.weight"] = state["value_head.bias"]
    del state["value_head.bias"]
    options = {"source": source, "config": {"vocab_size": VOCAB + 2}, "dtype": torch.bfloat16}
    assert "decoder.gate.weight" in refused(state, folder, **options)
    return save(state, folder, HFSavePlanner(drop="decoder.gate.*"), **options)


def test_new_tokens_a_new_head_centred_norms_a_cast_and_mtp_in_one_save(saved, tmp_path):
    checkpoint, mtp = saved("deepseek_v3"), "model.layers.4.eh_proj.weight"
    extra = {mtp: torch.randn(32, 64)}
    source = rewrite(
        checkpoint.path, tmp_path / "in", lambda t: t.update(extra), num_nextn_predict_layers=1
    )
    reports = worlds.run(2, save_with_options, checkpoint, source, tmp_path / "out")

    expected = {n: t + 1 if "norm" in n else t for n, t in stored(source).items()}
    expected[EMBEDDING] = torch.cat([expected[EMBEDDING], torch.ones(2, 32)])
    expected[HEAD] = torch.cat([expected[HEAD], torch.zeros(2, 32)])
    expected["value_head.weight"] = torch.full((1, 32), 3.0)
    assert_stores(
        tmp_path / "out", {n: t if "e_score" in n else t.bfloat16() for n, t in expected.items()}
    )
    assert [report.carried for report in reports] == [[mtp], [mtp]]


def count_traffic(checkpoint, folder, sequential):
    state = dcp_hf.megatron.state_dict(loaded(checkpoint, {"tp": 2}))
    with sequential_only() if sequential else nullcontext(), profile(record_shapes=True) as run:
        save(state, folder, source=checkpoint.path)
    calls = [event for event in run.events() if event.name.startswith("gloo:")]
    return [(call.name, torch.Size(shape).numel()) for call in calls for shape in call.input_shapes]


@pytest.mark.parametrize("sequential", [False, True])
def test_no_tensor_passes_through_the_process_group(saved, tmp_path, sequential):
    small, large = (
        worlds.run(
            2,
            count_traffic,
            saved("llama", hidden_size=hidden, intermediate_size=hidden),
            tmp_path / str(hidden),
            sequential,
        )
        for hidden in (32, 512)
    )
    size = sum(tensor.nbytes for tensor in stored(tmp_path / "512").values())
    for few, many in zip(small, large, strict=True):
        assert [name for name, _ in few] == [name for name, _ in many] != []
        sent, sent_for_few = (sum(numel for _, numel in calls) for calls in (many, few))
        assert 0 < sent < size / 500
        # Only the terms of the checksums grow with a tensor, by 8 bytes for each block.
        assert sent - sent_for_few < size / 4000
