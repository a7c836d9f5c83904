"""Loading with dequantization. Expected values come from each format's own library."""

import gc
import json
import math
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dcp_hf
from dcp_hf.state_dict.values import Resolved
from dcp_hf.tensors.pytorch import from_box
from harness import worlds
from harness.references import CASES
from tests.support import fp8, models
from tests.support.devices import DEVICES
from tests.support.fp8 import E4M3, write
from tests.support.loading import assert_same, blanks, load, refusal, rewrite, stored
from tests.support.saving import pretrained

DOWN = "model.layers.0.mlp.down_proj"


def assert_decoded(case, actual, expected):
    """ModelOpt cannot unpack its INT4, so that case has the values from before the packing."""
    if case in ("modelopt-w4a16-awq", "modelopt-w4a8-awq"):
        tolerance = 2 * torch.finfo(actual.dtype).eps + 1e-6
        torch.testing.assert_close(actual.float(), expected, rtol=tolerance, atol=1e-7)
    else:
        assert torch.equal(actual, expected.to(actual.dtype))


def shard(name, local, shape, start):
    return {name: Resolved([from_box(name, local, tuple(shape), tuple(start))])}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_every_format_decodes_as_its_library_does(case, device, reference, recwarn):
    folder, expected = reference(case)
    state = {name: torch.full_like(t, torch.nan, device=device) for name, t in expected.items()}

    report = load(state, folder)

    for name, tensor in expected.items():
        assert_decoded(case, state[name].cpu(), tensor)
    assert (report.missing, report.unused) == ([], [])
    floats = {name for name, tensor in stored(folder).items() if tensor.element_size() > 1}
    assert report.inexact == sorted(expected.keys() - floats) != []
    assert not [each for each in recwarn if "checkpoint" in str(each.message)]


@pytest.mark.parametrize("device", DEVICES)
def test_no_buffer_of_a_load_waits_for_the_cycle_collector(device, reference):
    """The collector is paused while local files are read, so such a buffer would stay."""
    folder, expected = reference(next(iter(CASES)))
    state = {
        n: torch.empty_like(t, dtype=torch.float16, device=device) for n, t in expected.items()
    }
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        load(state, folder, dcp_hf.HFLoadPlanner(layout="plain"))
        assert gc.isenabled()
        gc.collect()
        left = [*gc.garbage, *gc.get_referents(*gc.garbage)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    own = set(map(id, state.values()))
    assert not [x for x in left if type(x) in (torch.Tensor, np.ndarray) and id(x) not in own]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
@settings(max_examples=12)
@given(data=st.data())
def test_a_shard_may_cut_blocks_groups_and_bytes_anywhere(case, device, reference, data):
    folder, expected = reference(case)
    name = data.draw(st.sampled_from([n for n in expected if n.endswith(("proj.weight", "proj"))]))
    whole, random = expected[name], data.draw(st.randoms(use_true_random=True))
    starts = [random.randrange(size) for size in whole.shape]
    box = tuple(
        slice(a, random.randint(a + 1, n)) for a, n in zip(starts, whole.shape, strict=True)
    )
    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
    local = torch.full_like(whole[box], torch.nan, dtype=dtype, device=device).contiguous()
    if data.draw(st.booleans()):
        local = local.mT.contiguous().mT
    budget = data.draw(st.sampled_from(["100KiB", "1MiB", "256MiB"]))

    planner = dcp_hf.HFLoadPlanner(layout="plain", allow_unused="*")
    load(shard(name, local, whole.shape, starts), folder, planner, memory_budget=budget)

    assert_decoded(case, local.cpu(), whole[box])


def fp8_value(byte, exponent_bits):
    """From the definitions of e4m3 and e5m2."""
    mantissa_bits, bias = 7 - exponent_bits, 2 ** (exponent_bits - 1) - 1
    exponent, mantissa = divmod(byte & 0x7F, 2**mantissa_bits)
    fraction = mantissa / 2**mantissa_bits
    size = (1 + fraction) * 2.0 ** (exponent - bias) if exponent else fraction * 2.0 ** (1 - bias)
    if exponent_bits == 4 and byte & 0x7F == 0x7F:
        size = math.nan
    elif exponent_bits == 5 and exponent == 31:
        size = math.nan if mantissa else math.inf
    return math.copysign(size, -1 if byte & 0x80 else 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scale", [0.3, 2.0**-140, 3e35, -1.5])
@pytest.mark.parametrize(("dtype", "bits"), [(E4M3, 4), (torch.float8_e5m2, 5)])
def test_all_256_bytes_decode_to_their_value(tmp_path, dtype, bits, scale, device):
    """A tile with no NaN is decoded another way, so each NaN also comes alone."""
    finite = [byte for byte in range(256) if byte & 0x7F != 0x7F]
    rows = {"all": range(256), "finite": finite, "a": [*finite, 0x7F], "b": [*finite, 0xFF]}
    tensors, expected, scale = {}, {}, torch.tensor(scale)
    for name, row in rows.items():
        tensors[f"{name}.weight"] = torch.tensor([list(row)], dtype=torch.uint8).view(dtype)
        tensors[f"{name}.weight_scale_inv"] = scale.clone()
        expected[f"{name}.weight"] = torch.tensor([[fp8_value(b, bits) for b in row]]) * scale
    state = {name: tensor.to(device) for name, tensor in blanks(expected).items()}

    load(state, write(tmp_path, tensors))

    for name, values in expected.items():
        torch.testing.assert_close(state[name].cpu(), values, rtol=0, atol=0, equal_nan=True)
        numbers = ~values.isnan()
        assert torch.equal(state[name].cpu()[numbers].signbit(), values[numbers].signbit())


def test_every_fp4_number_has_its_value_under_every_exponent(tmp_path):
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    table = torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.float64)
    octets = torch.tensor([low | (15 - low) << 4 for low in range(16)], dtype=torch.uint8)
    row = torch.stack([table, table.flip(0)], 1).flatten()
    scales = torch.tensor([*(2.0 ** (b - 127) for b in range(255)), math.nan], dtype=torch.float64)
    tensors = {
        "experts.down_proj_blocks": octets.repeat(1, 256, 1, 1),
        "experts.down_proj_scales": torch.arange(256, dtype=torch.uint8).view(1, 256, 1),
    }
    state = {"experts.down_proj": torch.empty(1, 32, 256)}

    load(state, write(tmp_path, tensors), memory_budget="16KiB")

    expected = (row[:, None] * scales).float()
    torch.testing.assert_close(
        state["experts.down_proj"][0], expected, rtol=0, atol=0, equal_nan=True
    )


@settings(max_examples=40)
@given(
    shape=st.sampled_from([(300, 200), (576, 130), (1, 1), (7, 129)]),
    block=st.sampled_from([(128, 128), (64, 64), (1, 32), (100, 7), (1000, 1000)]),
    ranks=st.tuples(st.integers(1, 5), st.integers(1, 3)),
)
def test_blocks_of_any_size_with_partial_ones_at_the_edges(tmp_path_factory, shape, block, ranks):
    qdata, scales = fp8.quantize(fp8.uneven(*shape), block)
    tensors = {"a.weight": qdata, "a.weight_scale_inv": scales}
    folder = write(tmp_path_factory.mktemp("blocks"), tensors, fp8.settings(block))
    whole, sizes = torch.empty(shape), [-(-a // b) for a, b in zip(shape, ranks, strict=True)]

    for _, part in fp8.blocks(shape, sizes):
        state = shard("a.weight", whole[part], shape, [each.start for each in part])
        load(state, folder, dcp_hf.HFLoadPlanner())

    assert torch.equal(whole, fp8.dequantize(qdata, scales, block))


def test_a_rank_reads_only_the_data_and_scales_under_its_shard(reference):
    folder, _ = reference("ct-int4-group-asymmetric")
    state = shard(f"{DOWN}.weight", torch.empty(64, 384), (256, 384), (128, 0))

    report = load(state, folder, dcp_hf.HFLoadPlanner(allow_unused="*"))

    assert report.bytes_moved == report.bytes_needed == 64 * (384 // 2 + 12 * 2 + 12 // 2)


def test_scales_in_another_file_and_on_a_remote_store(reference, place):
    folder, expected = reference("ct-mixed")
    tensors = stored(folder)
    files = {name: f"{int('scale' in name)}.safetensors" for name in tensors}
    for file in set(files.values()):
        place.put(file, save({name: tensors[name] for name in files if files[name] == file}))
    place.put("model.safetensors.index.json", json.dumps({"weight_map": files}).encode())
    place.put("config.json", (folder / "config.json").read_bytes())
    state = blanks(expected)

    load(state, place.url, storage_options=place.options, memory_budget="2MiB")

    assert_same(state, expected)


def test_formats_that_no_library_here_writes_are_read_as_their_relatives(reference, tmp_path):
    def check(case, edit=None, **changes):
        folder, expected = reference(case)
        scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
        scheme = changes if "quant_method" in changes else scheme | changes
        state = blanks(expected)
        load(state, rewrite(folder, tmp_path / case, edit, quantization_config=scheme))
        return state, expected

    def second_format(tensors):
        for name in (name for name in tensors if name.endswith("qzeros")):
            tensors[name] += 0x11111111

    def shuffled(tensors):
        tensors[f"{DOWN}.weight_g_idx"] = torch.arange(383, -1, -1, dtype=torch.int32) // 128
        tensors[f"{DOWN}.weight_scale"] = tensors[f"{DOWN}.weight_scale"].flip(1)

    assert_same(*check("ct-fp8-channel", quant_method="fbgemm_fp8", activation_scale_ub=1200.0))
    assert_same(*check("gptq-symmetric", second_format, checkpoint_format="gptq_v2"))
    assert_same(*check("ct-int4-group", shuffled))


@pytest.mark.parametrize("bits", [4, 8])
def test_packed_data_with_one_zero_point_that_is_not_packed(tmp_path, bits):
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationScheme

    weights = {"num_bits": bits, "type": "int", "strategy": "tensor", "symmetric": False}
    group = {"targets": ["Linear"], "weights": weights}
    given = {"weight": fp8.uneven(9, 16), "weight_scale": torch.tensor([0.7])}
    given["weight_zero_point"] = torch.tensor([-3], dtype=torch.int8)
    packed = Compressor.compress(given, QuantizationScheme(**group))
    scheme = {"quant_method": "compressed-tensors", "config_groups": {"0": group}}
    state = {"a.weight": torch.empty(9, 16)}

    load(state, write(tmp_path, {f"a.{name}": t for name, t in packed.items()}, scheme))

    expected = Compressor.decompress(packed, QuantizationScheme(**group))["weight"]
    assert torch.equal(state["a.weight"], expected)


def test_fp4_experts_of_the_fp8_method(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    generator = torch.Generator().manual_seed(0)
    qdata = torch.randint(-128, 128, (5, 48), dtype=torch.int8, generator=generator)
    scales = torch.randint(120, 130, (5, 3), dtype=torch.uint8, generator=generator)
    tensors, state = {"a.weight": qdata, "a.scale": scales}, {"a.weight": torch.empty(96, 5).T}

    load(state, write(tmp_path, tensors, fp8.settings(expert_dtype="fp4")))

    # Older releases take only scales that are floats already.
    expected = Fp8Dequantize(None)._dequantize_one(qdata, scales.view(torch.float8_e8m0fnu).float())
    assert torch.equal(state["a.weight"], expected)
    unexplained, copy = write(tmp_path, tensors, fp8.settings()), blanks(tensors)
    assert "cannot be int8" in refusal(state, unexplained)
    load(copy, unexplained, dcp_hf.HFLoadPlanner(layout="plain"))
    assert_same(copy, tensors)


def test_names_like_those_of_scales_mean_nothing_in_an_unquantized_checkpoint(tmp_path):
    names = ["a.weight", "a.scale", "a.weight_scale", "a.k_scale", "b.up_proj_blocks", "c.scales"]
    tensors = {name: fp8.uneven(2, 2, seed=seed) for seed, name in enumerate(names)}
    state = {f"_orig_mod.{name}": tensor for name, tensor in blanks(tensors).items()}

    report = load(state, write(tmp_path, tensors))

    assert (report.unused, report.inexact) == ([], [])
    assert_same(dict(zip(names, state.values(), strict=True)), tensors)


def test_settings_are_found_at_any_level_or_a_file_of_their_own(reference, tmp_path):
    folder, expected = reference("gptq-desc-act")
    scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
    level = {"quantization_config": scheme}
    nested = [{"text_config": level}, {"llm_config": level}]
    nested += [{"thinker_config": each} for each in (level, nested[0])]
    places = [
        rewrite(folder, tmp_path / str(number), quantization_config=None, model_type="x", **fields)
        for number, fields in enumerate([{}, *nested])
    ]
    shutil.copy(folder / "quantize_config.json", places[0])

    for place in places:
        state = blanks(expected)
        load(state, place, dcp_hf.HFLoadPlanner(layout="plain"))
        assert_same(state, expected)
        dcp_hf.convert(place, place / "plain", dtype="float32")
        assert "quant_method" not in (place / "plain" / "config.json").read_text()


def without(suffix):
    return lambda tensors: tensors.pop(DOWN + suffix)


def changed(suffix, change):
    return lambda tensors: tensors.update({DOWN + suffix: change(tensors[DOWN + suffix]).clone()})


def beside(suffix):
    return lambda tensors: tensors.update({DOWN + suffix: torch.ones(384)})


FAULTS = {
    "another format's factor": ("fp8-block", beside(".pre_quant_scale"), {}, "has no place"),
    "a scaled activation": ("awq", beside(".gelu.scales"), {}, "a scaled activation"),
    "no scale": ("fp8-block", without(".weight_scale_inv"), {}, "decoded only with its scales"),
    "a scale of the wrong shape": (
        "fp8-block",
        changed(".weight_scale_inv", lambda s: s[:1]),
        {},
        "should fit (2, 3)",
    ),
    "a transposed scale": (
        "ct-fp8-channel",
        changed(".weight_scale", lambda s: s.T.contiguous()),
        {},
        "should fit (256, 1)",
    ),
    "one scale for many blocks": (
        "fp8-block",
        changed(".weight_scale_inv", lambda s: s[0, 0]),
        {},
        "should fit (2, 3)",
    ),
    "another block size": ("fp8-block", None, {"weight_block_size": [64, 64]}, "should fit (4, 6)"),
    "no block size": (
        "fp8-block",
        None,
        {"weight_block_size": [128, 0]},
        "weight_block_size set to 0",
    ),
    "data that was cast": (
        "fp8-block",
        changed(".weight", lambda w: w.bfloat16()),
        {},
        "cannot be bfloat16",
    ),
    "an unknown method": ("fp8-block", None, {"quant_method": "hqq"}, "the method 'hqq'"),
    "no zero points": (
        "ct-int4-group-asymmetric",
        without(".weight_zero_point"),
        {},
        "no weight_zero_point",
    ),
    "no packed scale": ("ct-int4-group", without(".weight_scale"), {}, "no weight_scale"),
    "no global scale": ("ct-nvfp4", without(".weight_global_scale"), {}, "no weight_global_scale"),
    "no second scale": ("modelopt-nvfp4", without(".weight_scale_2"), {}, "no weight_scale_2"),
    "rotations": ("ct-int4-group", None, {"transform_config": {"config_groups": {}}}, "transforms"),
    "sparsity": (
        "ct-fp8-channel",
        None,
        {"sparsity_config": {"format": "sparse-24-bitmask"}},
        "sparse-24",
    ),
    "low-rank parts": ("modelopt-nvfp4", None, {"quant_algo": "NVFP4_SVD"}, "NVFP4_SVD"),
    "another AWQ": ("awq", None, {"version": "gemv"}, "gemv"),
    "a kernel's GPTQ": ("gptq-symmetric", None, {"checkpoint_format": "marlin"}, "marlin"),
    "three bits": ("gptq-symmetric", None, {"bits": 3}, "3 bits"),
    "other bits": ("gptq-symmetric", None, {"bits": 8}, "cannot be decoded"),
    "no order": ("gptq-desc-act", without(".g_idx"), {}, "no g_idx"),
    "groups that are not there": (
        "gptq-desc-act",
        changed(".g_idx", lambda g: g - 1),
        {},
        "names groups",
    ),
}


@pytest.mark.parametrize(("case", "edit", "changes", "cause"), FAULTS.values(), ids=FAULTS)
def test_what_cannot_be_decoded_is_an_error(reference, tmp_path, case, edit, changes, cause):
    folder, expected = reference(case)
    scheme = json.loads((folder / "config.json").read_text())["quantization_config"] | changes

    damaged = rewrite(folder, tmp_path, edit, quantization_config=scheme)

    assert cause in refusal(blanks(expected), damaged)


def test_an_unknown_format_can_still_be_read_as_it_is_stored(reference, tmp_path):
    folder = rewrite(reference("awq")[0], tmp_path, quantization_config={"quant_method": "new"})
    state = blanks(stored(folder))
    load(state, folder, dcp_hf.HFLoadPlanner(layout="plain"))
    assert_same(state, stored(folder))


def test_a_value_too_large_for_the_model_is_an_error(tmp_path):
    qdata, scales = fp8.quantize(torch.full((2, 2), 1e5))
    folder = write(tmp_path, {"a.weight": qdata, "a.weight_scale_inv": scales})
    assert "a.weight holds 100000" in refusal({"a.weight": torch.empty(2, 2).half()}, folder)


@pytest.mark.parametrize("case", ["fp8-block", "awq", "mxfp4"])
def test_another_planner_is_served_values_or_quantized_data(case, reference):
    class Planner(dcp.DefaultLoadPlanner):
        def commit_tensor(self, item, tensor):
            pass

    folder, expected = reference(case)
    values, qdata = blanks(expected), blanks(stored(folder))
    load(values, folder, Planner())
    load(qdata, folder, Planner())

    assert_same(values, expected)
    assert all(fp8.same_bits(qdata[name], tensor) for name, tensor in stored(folder).items())
    assert "scaled twice" in refusal(qdata | values, folder, Planner())


def test_gpt_oss_has_the_logits_that_transformers_gives_it(reference):
    folder, _ = reference("mxfp4")
    dequantizing = transformers.Mxfp4Config(dequantize=True)
    # Older releases leave the experts in bfloat16, which holds their values exactly.
    theirs = pretrained(folder, quantization_config=dequantizing, dtype=torch.float32).float()
    ours = models.blank(theirs.config)

    load(ours.state_dict(), folder)

    with torch.no_grad():
        assert torch.equal(ours(models.TOKENS).logits, theirs(models.TOKENS).logits)


def run_megatron(config, folder, parallel):
    from harness import cpu_megatron

    chunks = cpu_megatron.build(config, cpu_megatron.Parallel(**parallel), vocab=128)
    report = load(dcp_hf.megatron.state_dict(chunks), folder)
    assert (report.missing, report.unused) == ([], [])
    return cpu_megatron.logits(chunks, models.TOKENS)[..., : models.VOCAB]


def run_fsdp(config, folder, _):
    model = models.blank(config)
    fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    assert load(model.state_dict(), folder).unused == []
    with torch.no_grad():
        return model(models.TOKENS).logits


WIDE = {"hidden_size": 160, "intermediate_size": 300, "num_hidden_layers": 2}
WORLDS = {
    "DeepSeek-V3, TP=2 x EP=2": (
        "deepseek_v3",
        WIDE | {"moe_intermediate_size": 140},
        (128, 128),
        4,
        {"tp": 2, "dp": 2, "ep": 2, "etp": 2},
    ),
    "DeepSeek-V3, rotary halves": ("deepseek_v3", {"rope_interleave": False}, (8, 8), 2, {"tp": 2}),
    "Qwen3-MoE, a boundary inside a head": (
        "qwen3_moe",
        {},
        (16, 12),
        4,
        {"tp": 4, "ep": 2, "etp": 2},
    ),
    "DeepSeek-V3, FSDP2 over fused experts": ("deepseek_v3", {}, (16, 16), 3, None),
}


@pytest.mark.parametrize(
    ("family", "sizes", "block", "world", "parallel"), WORLDS.values(), ids=WORLDS
)
def test_an_fp8_model_has_the_logits_of_its_dequantized_copy(
    saved, tmp_path, record_property, family, sizes, block, world, parallel
):
    checkpoint = saved(family, **sizes)
    quantized, plain = fp8.quantized_and_plain(checkpoint.path, tmp_path, block)
    with torch.no_grad():
        expected = pretrained(plain)(models.TOKENS).logits

    run = run_megatron if parallel else run_fsdp
    results = worlds.run(world, run, checkpoint.config, quantized, parallel)

    worst = max(float((logits - expected).abs().max()) for logits in results)
    record_property("largest_difference", worst)
    assert worst < 1e-4 < 1e-2 < (expected - checkpoint.logits).abs().max()
