"""DoRA, judged by PEFT's logits and its own merge, and by Megatron-Bridge's forward pass."""

import random

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import dcp_hf
from dcp_hf import HFLoadPlanner, HFSavePlanner
from harness import worlds
from tests.support import adapters, megatron_lora, models, training
from tests.support.adapters import ATTENTION, MLP, WEIGHTS, assert_close, assert_far, logits_of
from tests.support.dtensors import shard_model
from tests.support.loading import assert_same, load, refusal
from tests.support.megatron_lora import Case
from tests.support.saving import pretrained, refused, save
from tests.support.transformers_models import emptied, on_meta

pytestmark = pytest.mark.filterwarnings("ignore:.*save_embedding_layers")

DORA = {"r": 4, "lora_alpha": 6, "use_dora": True}
ALL = DORA | {"target_modules": [*ATTENTION, *MLP, "embed_tokens", "lm_head"]}


@pytest.fixture
def qwen2(saved):
    return saved("qwen2", num_hidden_layers=2)


def tuned(checkpoint, **settings):
    return adapters.randomize(adapters.wrap(pretrained(checkpoint.path), default=ALL | settings))


def saving(model=None, **options):
    return HFSavePlanner(model=model, adapter="default", **options)


def loading(model=None):
    return HFLoadPlanner(model=model, adapter="default")


def under_fsdp(checkpoint, folder):
    model = adapters.wrap(models.blank(checkpoint.config), default=ALL)
    shard_model(model.base_model.model, {"fsdp": 3})
    state = model.state_dict()
    load(state, checkpoint.path, HFLoadPlanner(model=model))
    load(state, folder / "peft", loading(model))
    load(state, checkpoint.path)
    save(state, folder / "adapter", saving(model))
    save(state, folder / "merged", saving(model, merge_adapter=True), source=checkpoint.path)
    return logits_of(model)


@pytest.mark.representative
def test_fsdp2_loads_saves_and_merges_as_peft_does(qwen2, tmp_path):
    model = tuned(qwen2)
    model.save_pretrained(tmp_path / "peft")
    assert_far(expected := logits_of(model), qwen2.logits)

    assert_close(worlds.run(3, under_fsdp, qwen2, tmp_path)[0], expected)

    assert_same(*(load_file(tmp_path / way / WEIGHTS) for way in ("adapter", "peft")))
    assert_close(adapters.peft_logits(qwen2, tmp_path / "adapter"), expected)
    merged = model.merge_and_unload().state_dict()
    torch.testing.assert_close(pretrained(tmp_path / "merged").state_dict(), merged)


def with_any_placements(checkpoint, folder, seed):
    model, chance = tuned(checkpoint), random.Random(seed)
    mesh = init_device_mesh("cpu", (2, 2))
    state = {
        name: distribute_tensor(
            t, mesh, chance.choices([Replicate(), *map(Shard, range(t.dim()))], k=2)
        )
        for name, t in model.state_dict().items()
    }
    merging, source = saving(model, merge_adapter=True), checkpoint.path
    save(state, folder, merging, source=source)
    buckets = dcp_hf.export_weights(state, source=source, planner=merging)
    exported = dict(pair for bucket in buckets for pair in bucket)
    received = models.blank(checkpoint.config).state_dict()
    sides = {"send": state, "receive": received}
    dcp_hf.Resharder(**sides, source=source, save_planner=merging).sync(**sides)
    return exported, received


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in (1, 2, 3))])
def test_a_rows_norm_spans_the_ranks_in_saves_exports_and_syncs(qwen2, tmp_path, seed):
    results = worlds.run(4, with_any_placements, qwen2, tmp_path, seed)
    expected = tuned(qwen2).merge_and_unload().state_dict()
    for found in (pretrained(tmp_path).state_dict(), *results[0], *results[3]):
        torch.testing.assert_close(dict(found), expected)


def test_a_weight_that_is_held_transposed_is_scaled_by_its_columns(tmp_path):
    config = transformers.GPT2Config(vocab_size=models.VOCAB, n_embd=16, n_layer=1, n_head=2)
    base = models.randomize(transformers.GPT2LMHeadModel(config))
    base.save_pretrained(tmp_path / "base")
    settings = DORA | {"target_modules": ["c_proj"], "fan_in_fan_out": True}
    model = adapters.wrap(transformers.GPT2LMHeadModel(config), default=settings)
    load(model.state_dict(), tmp_path / "base", HFLoadPlanner(model=model))
    assert_close(logits_of(model), logits_of(base))

    state, merging = adapters.randomize(model).state_dict(), saving(model, merge_adapter=True)
    save(state, tmp_path / "merged", merging, source=tmp_path / "base")
    assert_close(logits_of(pretrained(tmp_path / "merged")), logits_of(model))


def started(checkpoint, ranks):
    model = adapters.wrap(on_meta(checkpoint.config), default=ALL)
    if ranks > 1:
        shard_model(model.base_model.model, {"fsdp": ranks})
    load(emptied(model).state_dict(), checkpoint.path, HFLoadPlanner(model=model))
    return logits_of(model)


def test_a_new_adapter_changes_nothing_if_the_base_weights_come_after_it(qwen2):
    assert_close(started(qwen2, 1), qwen2.logits)
    # Here the embedding's norms run over rows that different ranks hold.
    assert_close(worlds.run(2, started, qwen2, 2)[1], qwen2.logits)


def test_trained_magnitudes_outlast_a_load_of_the_base_weights(qwen2):
    model = tuned(qwen2)
    expected, state = logits_of(model), model.state_dict()
    assert "model=model" in refusal(state, qwen2.path)
    load(state, qwen2.path, HFLoadPlanner(model=model))
    assert torch.equal(logits_of(model), expected)


def test_a_dict_without_its_model_or_its_magnitudes(qwen2, tmp_path):
    model = tuned(qwen2, target_modules=ATTENTION)
    own, config = peft.get_peft_model_state_dict(model), {"lora_alpha": 6}
    save(own, tmp_path / "own", saving(), config=config, source=qwen2.path)
    assert_close(adapters.peft_logits(qwen2, tmp_path / "own"), logits_of(model))

    factors = {name: t for name, t in model.state_dict().items() if "magnitude" not in name}
    for planner in (saving(model), saving(model, merge_adapter=True)):
        assert "lack their magnitudes" in refused(factors, tmp_path / "out", planner)
    assert "no magnitude" in refused(
        factors, tmp_path / "out", saving(), config=config | {"use_dora": True}
    )


def run(folder, source, parallel, stop, saves=()):
    torch.manual_seed(0)
    settings = DORA | {"target_modules": [*ATTENTION, *MLP]}
    model = training.shard(adapters.wrap(training.build(source), default=settings), parallel)
    return training.run(folder, source, training.state_for(model), stop, saves)[0]


def test_a_run_resumes_at_another_layout_and_its_steps_open_in_peft(qwen2, tmp_path):
    expected = worlds.run(2, run, tmp_path, qwen2.path, "fsdp", 4, [2])[0]

    tokens = training.batch(1)
    assert expected[0] == pytest.approx(pretrained(qwen2.path)(tokens, labels=tokens).loss.item())
    assert run(tmp_path, qwen2.path, "", 4) == pytest.approx(expected[2:], abs=2e-5)
    opened, tokens = adapters.opened(pretrained(qwen2.path), tmp_path / "step-2"), training.batch(3)
    assert opened(tokens, labels=tokens).loss.item() == pytest.approx(expected[2], abs=2e-5)


@pytest.mark.parametrize("has_source", [False, True])
def test_another_kind_of_adapter_is_called_unsupported(qwen2, tmp_path, has_source):
    model = peft.get_peft_model(pretrained(qwen2.path), peft.IA3Config())
    state, source = model.state_dict(), qwen2.path if has_source else None
    with dcp_hf.Checkpointer(tmp_path, source=source) as checkpoints:
        for call in (checkpoints.load, lambda run: checkpoints.save(1, run)):
            with pytest.raises(dcp_hf.Error, match="IA3 adapter 'default' is not supported"):
                call({"model": model})
    assert "not supported" in refusal(state, qwen2.path, HFLoadPlanner(model=model))
    assert "(IA3)" in refused(state, tmp_path / "out", saving(), source=source)


def bridged(case, checkpoint):
    from harness import cpu_lora, cpu_megatron

    parallel = cpu_megatron.Parallel(**case.parallel)
    chunks = cpu_megatron.build(checkpoint.config, parallel, vocab=128)
    cpu_lora.wrap_with_bridge(chunks, **DORA | case.lora)
    for (_, name), weight in cpu_lora.adapter_weights(chunks).items():
        weight.detach().fill_(0.0 if "linear_out" in name else 0.5)
    load(dcp_hf.megatron.state_dict(chunks), checkpoint.path)
    return chunks


def through_megatron(case, checkpoint, folder, cause):
    from harness import cpu_lora

    chunks, source = bridged(case, checkpoint), checkpoint.path
    state, new = dcp_hf.megatron.state_dict(chunks), megatron_lora.logits_of(chunks)
    cpu_lora.randomize(chunks)
    logits = megatron_lora.logits_of(chunks)
    save(state, folder / "merged", saving(merge_adapter=True), source=source)
    if cause:
        assert cause in refused(state, folder / "adapter", saving(), source=source)
        return new, logits
    save(state, folder / "adapter", saving(), source=source)
    for weight in cpu_lora.adapter_weights(chunks).values():
        weight.detach().fill_(torch.nan)
    load(state, folder / "adapter", loading())
    assert_same({"": megatron_lora.logits_of(chunks)}, {"": logits})
    return new, logits


COLUMNS = {"target_modules": ["linear_qkv", "linear_fc1"]}
BRIDGED = {
    "TP": (Case("qwen3", "bridge", {"tp": 2}, COLUMNS), None),
    "PP": (Case("llama", "bridge", {"pp": 2}, {"target_modules": megatron_lora.LINEAR}), None),
    "a bias": (Case("qwen2", "bridge", {"tp": 2}, COLUMNS), "biases too"),
    "stacks": (Case("deepseek_v3", "bridge", {}, COLUMNS, {"stacked": True}), "no DoRA for"),
}


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        pytest.param(*each, id=name, marks=pytest.mark.long if name in ("PP", "stacks") else ())
        for name, each in BRIDGED.items()
    ],
)
def test_megatron_bridges_dora_gives_the_same_logits_in_peft_and_merged(
    saved, tmp_path, case, cause
):
    checkpoint = case.checkpoint(saved)
    new, logits = worlds.run(case.world, through_megatron, case, checkpoint, tmp_path, cause)[-1]

    assert_close(new, checkpoint.logits)
    assert_far(logits, checkpoint.logits)
    assert_close(logits_of(pretrained(tmp_path / "merged")), logits)
    if not cause:
        assert_close(adapters.peft_logits(checkpoint, tmp_path / "adapter"), logits)


def into_megatron(case, checkpoint, folder):
    chunks = bridged(case, checkpoint)
    load(dcp_hf.megatron.state_dict(chunks), folder, loading())
    rows = bridged(Case("", "", case.parallel, {"target_modules": ["linear_fc2"]}), checkpoint)
    state, merging = dcp_hf.megatron.state_dict(rows), saving(merge_adapter=True)
    assert "own columns" in refused(state, folder / "out", merging, source=checkpoint.path)
    return megatron_lora.logits_of(chunks)


def test_pefts_dora_gives_its_logits_in_megatron_unless_ranks_would_differ(saved, tmp_path):
    case, _ = BRIDGED["TP"]
    checkpoint, targets = case.checkpoint(saved), [*ATTENTION[:3], *MLP[:2]]
    expected = adapters.trained(checkpoint, tmp_path, fusable=True, target_modules=targets, **DORA)
    assert_close(worlds.run(2, into_megatron, case, checkpoint, tmp_path)[0], expected)
