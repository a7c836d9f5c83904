"""A source's stacks of experts are stored one by one where loaders need that."""

import copy
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import dcp_hf
from harness import worlds
from tests.support import fp8, zoo
from tests.support.every_type import small_model
from tests.support.loading import load, rewrite, stored
from tests.support.models import TOKENS
from tests.support.quantized import quantized
from tests.support.saving import pretrained, read_json, refused, save

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")


def stacked(folder, model_type="qwen3_moe", **changes):
    model = small_model(model_type, **changes)
    model.save_pretrained(folder, save_original_format=False)
    return model


def experts_of(model):
    matrices = {}
    for name, stack in model.state_dict().items():
        module, _, projections = name.rpartition(".")
        for number, matrix in enumerate(stack if module.endswith(".experts") else ()):
            kinds = projections.split("_")[:-1]
            for kind, part in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                matrices[f"{module}.{number}.{kind}_proj.weight"] = part
    return matrices


def assert_has_experts(tensors, model):
    expected = quantized(experts_of(model), "int4")
    assert any(name.endswith("3.up_proj.weight_packed") for name in expected)
    found = {name: tensor for name, tensor in tensors.items() if ".experts." in name}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "model_type",
    [
        "qwen3_5_moe",
        *(pytest.param(t, marks=pytest.mark.long) for t in ("qwen3_5_moe_text", "qwen4_exp")),
    ],
)
def test_transformers_stacks_the_converted_experts_again(model_type, tmp_path):
    model = stacked(tmp_path / "in", model_type)

    dcp_hf.convert(tmp_path / "in", tmp_path / "out", quantize="int4")

    assert_has_experts(stored(tmp_path / "out"), model)
    config = transformers.CompressedTensorsConfig(dequantize=True)
    theirs, info = type(model).from_pretrained(
        tmp_path / "out", quantization_config=config, output_loading_info=True
    )
    assert not any(info.values())
    # The weights are within 0.15, so half a step is 0.01.
    torch.testing.assert_close(theirs.state_dict(), model.state_dict(), rtol=0, atol=0.0101)
    packed = type(model).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(packed(TOKENS).logits, theirs(TOKENS).logits, rtol=0, atol=1e-3)


def assert_loads_as_fp8(folder, model):
    assert stored(folder)["model.layers.1.mlp.experts.3.up_proj.weight"].dtype == fp8.E4M3
    found = pretrained(folder, dtype=torch.float32).state_dict()
    torch.testing.assert_close(found, model.state_dict(), rtol=2**-4 * 1.001, atol=1e-5)


def exported(state, **options):
    return {name: t for bucket in dcp_hf.export_weights(state, **options) for name, t in bucket}


def test_an_fp8_save_unstacks_for_transformers_and_an_export_does_not(tmp_path):
    model = stacked(tmp_path / "in")
    state, options = model.state_dict(), {"source": tmp_path / "in", "quantize": "fp8"}
    sent = exported(state, **options)
    assert sent["model.layers.1.mlp.experts.gate_up_proj"].dtype == fp8.E4M3

    save(state, tmp_path / "floats", **options)
    save(sent, tmp_path / "pairs", **options)

    assert_loads_as_fp8(tmp_path / "floats", model)
    assert_loads_as_fp8(tmp_path / "pairs", model)
    floats, pairs = stored(tmp_path / "floats"), stored(tmp_path / "pairs")
    assert all(fp8.same_bits(tensor, pairs[name]) for name, tensor in floats.items())


def test_fp8_stacks_whose_blocks_straddle_gate_and_up_get_smaller_ones(tmp_path):
    model = stacked(tmp_path / "in", moe_intermediate_size=192)
    options = {"source": tmp_path / "in", "quantize": "fp8"}

    save(exported(model.state_dict(), **options), tmp_path / "out", **options)

    found = pretrained(tmp_path / "out", dtype=torch.float32).state_dict()
    # The values have been rounded twice.
    torch.testing.assert_close(found, model.state_dict(), rtol=0.13, atol=1e-4)


def test_carry_and_drop_take_the_names_of_the_sources_stacks(tmp_path):
    model, stacks = stacked(tmp_path / "in"), ["*.experts.gate_up_proj", "*.experts.down_proj"]
    state, options = model.state_dict(), {"source": tmp_path / "in", "quantize": "fp8"}
    rest = {name: tensor for name, tensor in state.items() if ".experts." not in name}

    message = refused(state, tmp_path / "dropped", dcp_hf.HFSavePlanner(drop=stacks), **options)
    for _ in range(2):
        planner = dcp_hf.HFSavePlanner(carry=stacks)
        save(rest, tmp_path / "carried", planner, overwrite=True, **options)
        assert_loads_as_fp8(tmp_path / "carried", model)

    assert "describes tensors that would not be saved" in message


def from_megatron_without_a_source(source, out):
    from harness import cpu_megatron

    chunks = cpu_megatron.build(source, cpu_megatron.Parallel(), vocab=256)
    load(state := dcp_hf.megatron.state_dict(chunks), source)
    save(state, out, config=read_json(source / "config.json"), quantize="fp8")
    return cpu_megatron.logits(chunks, TOKENS)


def test_a_model_without_a_source_gets_experts_apart(tmp_path):
    model = stacked(tmp_path / "in", "qwen3_5_moe_text")
    (logits,) = worlds.run(1, from_megatron_without_a_source, tmp_path / "in", tmp_path / "out")
    torch.testing.assert_close(logits, model(TOKENS).logits, rtol=0, atol=1e-4)
    assert_loads_as_fp8(tmp_path / "out", model)


def test_stacks_that_transformers_would_misread_stay_unquantized(specimen, tmp_path):
    checkpoint = specimen("gemma4")
    with pytest.warns(UserWarning, match="stay unquantized"):
        dcp_hf.convert(checkpoint.path, tmp_path, quantize="fp8")
    found = pretrained(tmp_path, zoo.model_class("gemma4"), dtype=torch.float32).state_dict()
    torch.testing.assert_close(found, checkpoint.state, rtol=2**-4 * 1.001, atol=1e-5)
    with pytest.warns(UserWarning, match="stay unquantized"):
        sent = exported(checkpoint.state, source=tmp_path, quantize="fp8")
    assert sent["model.language_model.layers.1.experts.down_proj"].dtype == torch.float32


def test_a_save_and_an_export_unstack_also_once_the_source_is_gone(tmp_path):
    model = stacked(tmp_path / "in")
    dcp.load(model.state_dict(), storage_reader=(source := dcp_hf.HFReader(tmp_path / "in")))

    for out in (tmp_path / "first", tmp_path / "second"):
        save(model.state_dict(), out, source=source, quantize="int4")
        buckets = dcp_hf.export_weights(model.state_dict(), source=source, quantize="int4")
        assert_has_experts(stored(out), model)
        assert_has_experts({name: t for bucket in buckets for name, t in bucket}, model)
        shutil.rmtree(tmp_path / "in", ignore_errors=True)


def test_a_run_resumes_exactly_from_a_step_with_unstacked_experts(tmp_path):
    def state_of(model):
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    model = stacked(tmp_path / "in")
    state, resumed = state_of(model), state_of(copy.deepcopy(model))
    model(TOKENS, labels=TOKENS).loss.backward()
    state["optimizer"].step()

    with dcp_hf.Checkpointer(tmp_path / "run", source=tmp_path / "in", quantize="int4") as run:
        run.save(1, state)
        run.wait()
        run.load(resumed)

    assert_has_experts(stored(tmp_path / "run" / "step-1"), model)
    found, expected = (
        [each["model"].state_dict(), each["optimizer"].state_dict()["state"]]
        for each in (resumed, state)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def from_megatron(config, source, out):
    from harness import cpu_megatron

    chunks = cpu_megatron.build(config, cpu_megatron.Parallel(tp=2, dp=2, ep=2, etp=2), vocab=256)
    dcp.load(state := dcp_hf.megatron.state_dict(chunks), storage_reader=dcp_hf.HFReader(source))
    save(state, out, source=source, quantize="int4")


@pytest.mark.long
def test_megatrons_ranks_store_their_own_experts(tmp_path):
    model = stacked(tmp_path / "in")
    worlds.run(4, from_megatron, model.config, tmp_path / "in", tmp_path / "out")
    assert_has_experts(stored(tmp_path / "out"), model)


def test_a_stack_that_contradicts_the_config_is_named(tmp_path):
    stacked(tmp_path / "in")
    rewrite(tmp_path / "in", tmp_path / "wrong", dict, moe_intermediate_size=128)
    with pytest.raises(dcp_hf.Error, match=r"experts\.\w+_proj is .* implies .* \(from \w+=\d"):
        dcp_hf.convert(tmp_path / "wrong", tmp_path / "out", quantize="int4")


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "mixtral"])
def test_stacks_that_loaders_would_not_find_apart_are_refused(model_type, tmp_path):
    stacked(tmp_path / "in", model_type)
    with pytest.raises(dcp_hf.Error, match="cannot be stored one by one"):
        dcp_hf.convert(tmp_path / "in", tmp_path / "out", quantize="int4")
