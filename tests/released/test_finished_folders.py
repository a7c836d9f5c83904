"""Today's code opens every folder that a release finished."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import dcp_hf
from tests.released import cases
from tests.released.cases import INPUTS, assert_same, files_in, load, pretrained, stored
from tests.released.names import command

LAYOUTS = [case for case, (_, options) in cases.CONVERSIONS.items() if "to" in options]
CHECKSUMMED = [case for case in cases.CASES if case not in (*LAYOUTS, "adapter")]
# The magnitudes of E2M1, from the OCP Microscaling specification. The fourth bit is the sign.
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def blank_model(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for tensor in model.state_dict().values():
        tensor.fill_(torch.nan)
    return model


def dequantized(folder):
    """Decodes FP8 by block or channel, and MXFP4, in plain torch."""

    def fp4(packed, exponents):
        codes = torch.stack([packed & 15, packed >> 4], -1).long().reshape(*exponents.shape, 32)
        values = FP4[codes & 7] * (1 - 2 * (codes >> 3))
        return (values * 2.0 ** (exponents.float() - 127).unsqueeze(-1)).flatten(-2)

    tensors, weights = stored(folder), {}
    for name, tensor in tensors.items():
        if name.endswith("_packed"):
            weight = name.removesuffix("_packed")
            weights[weight] = fp4(tensor, tensors[f"{weight}_scale"])
        elif name.endswith("_blocks"):
            weight = name.removesuffix("_blocks")
            weights[weight] = fp4(tensor, tensors[f"{weight}_scales"]).mT
        elif (grid := tensors.get(f"{name}_scale_inv")) is not None:
            scales = grid.repeat_interleave(128, 0).repeat_interleave(128, 1)
            weights[name] = tensor.float() * scales[: tensor.shape[0], : tensor.shape[1]]
        elif f"{name}_scale" in tensors:
            weights[name] = tensor.float() * tensors[f"{name}_scale"]
        elif "_scale" not in name:
            weights[name] = tensor.float()
    return weights


@pytest.mark.parametrize("case", ["plain", "tied", "experts", "cast"])
def test_a_save_loads_into_the_model_that_it_was_made_from(release, case):
    source, options = cases.SAVES[case]
    model = blank_model(release / case)
    dcp.load(model.state_dict(), storage_reader=dcp_hf.HFReader(release / case))
    expected = pretrained(INPUTS / source).to(options.get("dtype", torch.bfloat16))
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    "case", ["fp8", "fp8-aligned", "fp8-channel", "mxfp4", "mxfp4-experts", "hf-fp8"]
)
def test_a_quantized_save_is_dequantized_to_what_its_format_defines(release, case, tmp_path):
    dcp_hf.convert(release / case, tmp_path, dtype="float32")
    assert_same(stored(tmp_path), dequantized(release / case))

    # FP8 keeps three bits of a value, and MXFP4 one.
    source = stored(INPUTS / (cases.SAVES | cases.CONVERSIONS)[case][0])
    error = 1 / 4 if "mxfp4" in case else 1 / 16
    for name, weight in stored(tmp_path).items():
        assert (weight - source.pop(name)).abs().max() <= error * weight.abs().max(), name
    assert not source


def test_an_adapter_loads_into_a_peft_model(release):
    model = cases.adapted("tuned_lora")
    planner = dcp_hf.HFLoadPlanner(model=model, adapter="default")
    reader = dcp_hf.HFReader(release / "adapter")
    dcp.load(model.state_dict(), storage_reader=reader, planner=planner)
    assert_same(model.state_dict(), cases.adapted("lora").state_dict())


def test_a_merged_adapter_loads_as_peft_merges_it(release):
    expected = cases.adapted("lora").float().merge_and_unload().bfloat16().state_dict()
    assert_same(load(release / "merged", expected), expected)


@pytest.mark.parametrize("case", CHECKSUMMED)
def test_verify_checks_every_tensor_and_finds_a_flipped_bit(release, case, tmp_path):
    status, output = command("verify", release / case, "--json")
    assert (status, json.loads(output)["intact"]) == (0, len(stored(release / case)))

    shutil.copytree(release / case, tmp_path, dirs_exist_ok=True)
    shard = min(tmp_path.glob("*.safetensors"))
    content = shard.read_bytes()
    shard.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    del header["__metadata__"]
    last = max(header, key=lambda name: header[name]["data_offsets"])
    status, output = command("verify", tmp_path, "--json")
    assert (status, json.loads(output)["damaged"]) == (1, [last])


@pytest.mark.parametrize("case", LAYOUTS)
def test_a_conversion_converts_back_to_its_source(release, case, tmp_path):
    name = cases.CONVERSIONS[case][0]
    source = (release if name in cases.CASES else INPUTS) / name
    dcp_hf.convert(release / case, tmp_path)
    found, expected = (
        {n: t.view(torch.uint8) for n, t in stored(f).items()} for f in (tmp_path, source)
    )
    assert_same(found, expected)
    for side_file in ("config.json", "generation_config.json", "tokenizer_config.json"):
        assert json.loads((tmp_path / side_file).read_text()) == json.loads(
            (source / side_file).read_text()
        )


def test_an_overwrite_replaces_the_side_files_that_the_release_copied_and_keeps_edits(
    release, tmp_path
):
    folder, source = tmp_path / "folder", tmp_path / "source"
    shutil.copytree(release / "plain", folder)
    (folder / "generation_config.json").write_text('{"temperature": 0.5}')
    shutil.copytree(INPUTS / "tuned_llama", source)
    (source / "tokenizer_config.json").write_text('{"model_max_length": 16}')

    dcp_hf.convert(source, folder, overwrite=True)
    assert_same(stored(folder), stored(source))
    assert files_in(folder)["tokenizer_config.json"] == b'{"model_max_length": 16}'
    assert files_in(folder)["generation_config.json"] == b'{"temperature": 0.5}'


@pytest.mark.parametrize("case", LAYOUTS)
def test_an_overwrite_removes_all_weights_of_a_conversion(release, case, tmp_path):
    folder, fresh = tmp_path / "folder", tmp_path / "fresh"
    shutil.copytree(release / case, folder)
    for each in (folder, fresh):
        dcp_hf.convert(INPUTS / "tuned_llama", each, to="mindspeed", overwrite=True)
    assert files_in(folder).keys() == files_in(fresh).keys()
