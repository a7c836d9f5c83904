"""Transformer Engine's FP8 parameters, in its own tensor classes.

Without CUDA its compiled extension is replaced (see `harness.cpu_engine`). With it, the tests of
single tensors run against the real library.
"""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_hf
from harness import cpu_engine, worlds
from tests.support import fp8, models
from tests.support.devices import cuda
from tests.support.fp8 import same_bits, write
from tests.support.loading import load, stored
from tests.support.saving import assert_stores, pretrained, read_json, refused, save

DEVICES = [
    pytest.param(
        "cpu", marks=pytest.mark.skipif(cpu_engine.REAL, reason="the real library is here")
    ),
    pytest.param(
        "cuda",
        marks=[cuda, pytest.mark.skipif(not cpu_engine.REAL, reason="no Transformer Engine")],
    ),
]
# Five blocks by three, so that both grids of scales are padded.
QDATA, SCALES = fp8.quantize(0.002 * fp8.uneven(576, 320))
PAIR = {"a.weight": QDATA, "a.weight_scale_inv": SCALES}
VALUES = fp8.dequantize(QDATA, SCALES)


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "in", PAIR, fp8.settings())


def parameter(recipe, device, **options):
    return cpu_engine.quantized(torch.ones(576, 320, device=device).bfloat16(), recipe, **options)


def columnwise(tensor):
    """What the backward pass multiplies by."""
    alias = tensor.detach()
    if hasattr(alias, "_transpose"):
        return alias._transpose.view(fp8.E4M3).float().T * alias._scale_inv
    alias.update_usage(rowwise_usage=False, columnwise_usage=True)
    return alias.dequantize(dtype=torch.float32)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", ["blockwise", "blockwise-fp32"])
def test_blocks_are_loaded_and_saved_bit_for_bit(recipe, device, folder, tmp_path):
    weight = parameter(recipe, device, init_val=True)
    if device == "cuda" and torch.cuda.get_device_capability() >= (10, 0):
        pytest.skip("this GPU needs scales that are powers of two")
    memory = weight._rowwise_data.data_ptr()

    loaded = load({"a.weight": weight}, folder)
    written = save({"a.weight": weight}, tmp_path / "out", dcp_hf.HFSavePlanner(), source=folder)

    assert (loaded.inexact, written.inexact, loaded.bytes_needed) == ([], [], QDATA.numel() + 60)
    assert same_bits(weight._rowwise_data.cpu(), QDATA.view(torch.uint8))
    assert weight._rowwise_data.data_ptr() == memory
    assert torch.equal(weight.dequantize(dtype=torch.float32).cpu(), VALUES)
    assert torch.equal(columnwise(weight).cpu(), VALUES)
    assert torch.equal(weight.get_high_precision_init_val(), VALUES.bfloat16())
    assert_stores(tmp_path / "out", PAIR)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", cpu_engine.RECIPES)
def test_other_recipes_and_sources_are_quantized_by_the_parameters_own(recipe, device, tmp_path):
    qdata, scales = fp8.quantize(VALUES, (64, 64))
    tensors, values = (
        {"a.weight": qdata, "a.weight_scale_inv": scales},
        fp8.dequantize(qdata, scales, (64, 64)),
    )
    weight = parameter(recipe, device, init_val=True)

    report = load({"a.weight": weight}, write(tmp_path, tensors, fp8.settings((64, 64))))

    assert report.inexact == ["a.weight"]
    assert torch.equal(weight.get_high_precision_init_val(), values.bfloat16())
    # Half a step of e4m3, and of its subnormal numbers under the largest scale.
    close = {"rtol": 2**-4, "atol": float(values.abs().max()) / 224 * 2**-10}
    torch.testing.assert_close(weight.dequantize(dtype=torch.float32).cpu(), values, **close)
    torch.testing.assert_close(columnwise(weight).cpu(), values, **close)


@pytest.mark.parametrize("device", DEVICES)
def test_a_save_keeps_the_fp8_data_unless_it_is_asked_for_something_else(device, tmp_path):
    planner = dcp_hf.HFSavePlanner
    single, micro = (cpu_engine.quantized(VALUES.to(device), r) for r in ("current", "mxfp8"))
    blocks = cpu_engine.quantized(VALUES.to(device), "blockwise-fp32")
    values = blocks.dequantize(dtype=torch.float32).cpu()

    assert save({"a.weight": single}, tmp_path / "single", planner()).inexact == []
    assert save({"a.weight": micro}, tmp_path / "micro").inexact == ["a.weight"]
    assert save({"a.weight": blocks}, tmp_path / "values", dtype="float32").inexact == ["a.weight"]
    save({"a.weight": blocks}, tmp_path / "channels", planner(), quantize="fp8-channel")

    qdata, scale = single._data.view(fp8.E4M3).cpu(), single._scale_inv.cpu().expand(5, 3)
    assert_stores(tmp_path / "single", {"a.weight": qdata, "a.weight_scale_inv": scale})
    assert (
        read_json(tmp_path / "single" / "config.json")["quantization_config"]["quant_method"]
        == "fp8"
    )
    assert_stores(tmp_path / "micro", {"a.weight": micro.dequantize().detach().cpu()})
    assert_stores(tmp_path / "values", {"a.weight": values})
    qdata, scales = fp8.quantize(values.detach(), (1, 320))
    assert_stores(tmp_path / "channels", {"a.weight": qdata, "a.weight_scale": scales})
    assert "HFSavePlanner" in refused({"a.weight": blocks}, tmp_path / "none")


@pytest.mark.parametrize("device", DEVICES)
def test_an_async_save_copies_the_fp8_data_and_the_scales(device, folder, tmp_path):
    weight = parameter("blockwise-fp32", device)
    load({"a.weight": weight}, folder)
    writer = dcp_hf.HFWriter(tmp_path / "out", source=folder)

    staged = writer.stage({"a.weight": weight})
    weight.quantize_(torch.zeros(576, 320, device=device))
    dcp.save(staged, storage_writer=writer)

    assert_stores(tmp_path / "out", PAIR)


@pytest.mark.parametrize("device", DEVICES)
def test_a_detached_tensor_is_filled_and_so_is_its_parameters_initial_value(device, folder):
    weight = parameter("blockwise-fp32", device, init_val=True)

    load({"a.weight": weight.detach()}, folder)

    assert torch.equal(weight.get_high_precision_init_val(), VALUES.bfloat16())
    torch.testing.assert_close(columnwise(weight).cpu(), VALUES, rtol=0, atol=0)


def through_megatron(config, source, out, parallel, recipe, grouped):
    from harness import cpu_megatron

    chunks = cpu_megatron.build(config, cpu_megatron.Parallel(**parallel), vocab=128)
    if grouped:
        cpu_engine.grouped_experts(chunks)
    state = dcp_hf.megatron.state_dict(cpu_engine.convert(chunks, recipe, init_val=True))
    loaded = load(state, source)
    for weight in (p for p in chunks[0].parameters() if hasattr(p, "_rowwise_data")):
        values = weight.dequantize(dtype=torch.float32)
        assert torch.equal(columnwise(weight), values)
        torch.testing.assert_close(
            weight.get_high_precision_init_val(), values, rtol=0.07, atol=1e-5
        )
    written = save(state, out, source=source)
    logits = cpu_megatron.logits(chunks, models.TOKENS)[..., : models.VOCAB]
    return loaded.inexact, written.inexact, logits


BLOCKS = {"hidden_size": 256, "num_hidden_layers": 2, "moe_intermediate_size": 256}
QWEN = BLOCKS | {"head_dim": 128, "num_attention_heads": 4}
DEEPSEEK = BLOCKS | {
    "intermediate_size": 256,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "q_lora_rank": 256,
    "kv_lora_rank": 192,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
SPLIT = {"tp": 2, "dp": 2, "ep": 2, "etp": 2}


@pytest.mark.skipif(cpu_engine.REAL, reason="Megatron runs on CPU ranks here")
@pytest.mark.parametrize(
    ("family", "sizes", "grouped", "exponents"),
    [("qwen3_moe", QWEN, True, True), ("deepseek_v3", DEEPSEEK, False, False)],
)
def test_fused_and_grouped_parameters_keep_every_bit(
    saved, tmp_path, family, sizes, grouped, exponents
):
    checkpoint, out = saved(family, **sizes), tmp_path / "out"
    source, plain = fp8.quantized_and_plain(checkpoint.path, tmp_path, exponents=exponents)
    with torch.no_grad():
        expected = pretrained(plain)(models.TOKENS).logits

    results = worlds.run(
        4, through_megatron, checkpoint.config, source, out, SPLIT, "blockwise", grouped
    )

    for loaded, written, logits in results:
        assert (loaded, written) == ([], [])
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4 * expected.abs().max())
    assert_stores(out, stored(source))
    assert read_json(out / "config.json") == read_json(source / "config.json")


@pytest.mark.representative
@pytest.mark.skipif(cpu_engine.REAL, reason="Megatron runs on CPU ranks here")
def test_what_does_not_line_up_is_requantized_and_reported(saved, tmp_path):
    """A head is half a block, and so is a rank's share of the gate."""
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "head_dim": 64}
    checkpoint, out = saved("qwen3", **sizes), tmp_path / "out"
    source, plain = fp8.quantized_and_plain(checkpoint.path, tmp_path)

    results = worlds.run(
        2, through_megatron, checkpoint.config, source, out, {"tp": 2}, "blockwise-fp32", False
    )

    def modules(names):
        return {name.split(".")[-2].removesuffix("_proj") for name in names}

    assert modules(results[1][0]) == modules(results[1][1]) == {"q", "k", "v", "gate", "up", "down"}
    before, after = stored(source), stored(out)
    assert before.keys() == after.keys()
    assert all(same_bits(before[name], after[name]) for name in before if "o_proj" in name)
    for name, values in stored(plain).items():
        if name.endswith(fp8.LINEAR):
            found = fp8.dequantize(after[name], after[f"{name}_scale_inv"])
            torch.testing.assert_close(found, values, rtol=0.13, atol=1e-5)
