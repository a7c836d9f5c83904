"""A source's stacks of experts are stored one by one in compressed-tensors' formats."""

import copy
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import dcp_hf
from harness import worlds
from tests.support.every_type import small_model
from tests.support.loading import rewrite, stored
from tests.support.models import TOKENS
from tests.support.quantized import quantized
from tests.support.saving import save

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")


def stacked(folder, model_type="qwen3_moe"):
    model = small_model(model_type)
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
