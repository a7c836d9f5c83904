"""quantize="source" writes a checkpoint's own format, and keeps the values that were loaded."""

import json
import random
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import dcp_hf
from dcp_hf.cli import main
from tests.support import fp8
from tests.support.hosts import save_as, states_of
from tests.support.loading import blanks, load, rewrite, stored
from tests.support.quantized import cut_at_random, encoded, mxfp4
from tests.support.saving import assert_stores, files_of, read_json, refused, save

# Their scales are not powers of two, so the source's bytes come back.
SCALED = ["ct-int4-group", "ct-nvfp4", "fp8-block", "modelopt-mixed"]
MORE_SCALED = [
    *("ct-int4-channel", "ct-int8-channel", "ct-int8-packed", "ct-fp8-tensor", "ct-fp8-channel"),
    *("ct-fp8-block-partial", "fp8-tensor-static", "modelopt-nvfp4", "modelopt-fp8-side-file"),
    "modelopt-int8",
]


def long(*values):
    return [pytest.param(each, marks=pytest.mark.long) for each in values]


def in_bf16(values):
    return {name: tensor.bfloat16() for name, tensor in values.items()}


def values_in(folder, like):
    load(found := {name: torch.empty(t.shape) for name, t in like.items()}, folder)
    return found


@pytest.mark.parametrize("case", [*SCALED, "ct-mxfp8", *long(*MORE_SCALED, "modelopt-mxfp8")])
def test_a_checkpoint_that_is_loaded_into_bf16_and_saved_keeps_its_values(
    case, reference, tmp_path
):
    source, values = reference(case)

    load(state := blanks(in_bf16(values)), source)
    save(state, tmp_path, source=source, quantize="source")

    if "mxfp8" not in case:
        assert_stores(tmp_path, stored(source))
    torch.testing.assert_close(values_in(tmp_path, values), values, rtol=0, atol=0)
    configs = [read_json(each / "config.json") for each in (source, tmp_path)]
    assert configs[0].get("quantization_config") == configs[1].get("quantization_config")


@pytest.mark.parametrize(
    "case", ["modelopt-nvfp4", *long("ct-int4-group", "modelopt-fp8-side-file")]
)
def test_a_trainers_bf16_files_are_converted_to_the_scheme_of_their_source(
    case, reference, tmp_path
):
    source, values = reference(case)
    load(state := blanks(in_bf16(values)), source)
    dcp.save({"model": state}, checkpoint_id=tmp_path / "step", no_dist=True)

    words = ["convert", tmp_path / "step", out := tmp_path / "out", "--source", source]
    assert not main([*map(str, words), "--quantize", "source"])

    assert_stores(out, stored(source))
    for file in source.glob("*quant_config.json"):
        assert read_json(out / file.name) == read_json(file)
    configs = [read_json(each / "config.json") for each in (source, out)]
    assert configs[0].get("quantization_config") == configs[1].get("quantization_config")


def test_megatrons_files_are_converted_back_to_int4(reference, tmp_path):
    source, _ = reference("ct-int4-group")
    dcp_hf.convert(source, tmp_path / "megatron", to="megatron", dtype="bfloat16")

    dcp_hf.convert(tmp_path / "megatron", tmp_path / "out", source=source, quantize="source")

    assert_stores(tmp_path / "out", stored(source))
    with pytest.raises(dcp_hf.Error, match="cut the result"):
        dcp_hf.convert(
            tmp_path / "megatron", tmp_path / "cut", source=source, quantize="source", layers=1
        )
    configs = [read_json(each / "config.json") for each in (source, tmp_path / "out")]
    assert configs[0]["quantization_config"] == configs[1]["quantization_config"]


def one_weight(folder, quantize, name="a.weight", shape=(6, 96), seed=0):
    """Writes a source whose data does not reach the top of its range, as GPTQ or QAT leave it."""
    weight = fp8.uneven(*shape, seed=seed).bfloat16()
    save({name: weight}, folder, quantize=quantize, config={"dtype": "bfloat16"})
    chance = torch.Generator().manual_seed(seed)

    def scramble(tensors):
        if quantize.startswith("fp8"):
            return
        packed = tensors[f"{name}_packed"].view(torch.uint8)
        packed.copy_(torch.randint(256, packed.shape, generator=chance))
        packed[::2] &= 0xBB if quantize == "nvfp4" else 0x99
        packed[::2] |= 0 if quantize == "nvfp4" else 0x88

    source = rewrite(folder, folder.with_name("source"), scramble)
    return source, in_bf16(values_in(source, {name: weight}))


def modelopt_int4(folder, seed):
    """Writes ModelOpt's INT4 without scales of inputs. A byte has elements of two rows."""
    chance = torch.Generator().manual_seed(seed)
    tensors = {
        "a.weight": torch.randint(256, (4, 96), generator=chance).to(torch.uint8),
        "a.weight_scale": torch.rand(8, 3, generator=chance) + 0.1,
    }
    scheme = {"quant_method": "modelopt", "quant_algo": "W4A16_AWQ", "group_size": 32}
    source = fp8.write(folder, tensors, scheme)
    return source, in_bf16(values_in(source, {"a.weight": torch.empty(8, 96)}))


@pytest.mark.parametrize("kind", ["int4-g32", "nvfp4", "fp8-channel", "modelopt"])
@pytest.mark.parametrize("seed", [0, *long(*range(1, 12))])
def test_ranks_that_cut_groups_agree_on_which_keep_their_scales(kind, seed, tmp_path):
    chance, folder = random.Random(seed), tmp_path / "in"
    source, state = (
        modelopt_int4(folder, seed) if kind == "modelopt" else one_weight(folder, kind, seed=seed)
    )
    trained = {"a.weight": state["a.weight"].clone()}
    trained["a.weight"][::2, chance.randrange(32) :: 37] *= -0.77
    boxes, options = cut_at_random(state, 3, chance), {"source": source, "quantize": "source"}

    save(trained, tmp_path / "alone", **options)
    options["memory_budget"] = chance.choice(["4KiB", "1GB"])
    save_as(states_of(state, boxes, 3), "aab", tmp_path / "untrained", **options)
    save_as(states_of(trained, boxes, 3), "aab", tmp_path / "trained", **options)

    assert_stores(tmp_path / "untrained", stored(source))
    assert_stores(tmp_path / "trained", stored(tmp_path / "alone"))
    before, after = (values_in(each, state)["a.weight"] for each in (source, tmp_path / "alone"))
    assert not torch.equal(before, after)
    assert torch.equal(before[1::2], after[1::2])


@pytest.mark.parametrize("quantize", ["int4-g32", "nvfp4", "fp8-channel"])
@pytest.mark.parametrize("size", [1e-4, 0.7, 3])
def test_other_values_are_rounded_as_well_as_without_the_sources_scales(quantize, size, tmp_path):
    source, _ = one_weight(tmp_path / "in", quantize, shape=(64, 512))
    state = {"a.weight": (size * fp8.uneven(64, 512, seed=5)).bfloat16()}

    save(state, tmp_path / "source's", source=source, quantize="source")
    save(state, tmp_path / "new", quantize=quantize)

    found = (values_in(tmp_path / each, state)["a.weight"] for each in ("source's", "new"))
    kept, new = ((each - state["a.weight"]).norm() for each in found)
    assert kept <= 1.01 * new


@pytest.mark.parametrize("kind", ["nvfp4", "fp8-channel", "fp8 by tensor"])
def test_a_source_that_uses_little_of_its_range_keeps_its_values(kind, tmp_path):
    """Some tools leave a scale at 1, so that most FP8 data or block scales are subnormal."""
    weight = 0.01 * fp8.uneven(6, 96).tanh()
    if kind == "nvfp4":
        save({"a.weight": weight}, tmp_path / "in", quantize=kind, config={"dtype": "bfloat16"})
        scales = (torch.arange(36).view(6, 6) % 5 + 1).to(torch.uint8).view(fp8.E4M3)
        unit = {"a.weight_scale": scales, "a.weight_global_scale": torch.ones(1)}
        source = rewrite(tmp_path / "in", tmp_path / "source", lambda each: each.update(unit))
    else:
        ones = torch.ones((6, 1) if kind == "fp8-channel" else ())
        tensors = {"a.weight": weight.to(fp8.E4M3), "a.weight_scale": ones}
        source = fp8.write(tmp_path / "source", tensors, {"quant_method": "fbgemm_fp8"})
    state = in_bf16(values_in(source, {"a.weight": weight}))
    states = states_of(state, cut_at_random(state, 3, random.Random(1)), 3)

    save_as(states, "aab", tmp_path / "out", source=source, quantize="source")

    assert_stores(tmp_path / "out", stored(source))


def test_a_tensor_scale_that_is_outgrown_is_halved_so_that_other_blocks_keep_their_values(tmp_path):
    names = [f"a.{each}_proj.weight" for each in "qko"]
    state = {name: fp8.uneven(4, 32, seed=n).bfloat16() for n, name in enumerate(names)}
    save(state, source := tmp_path / "in", quantize="nvfp4")
    load(state, source)
    state[names[1]][0, 0] = large = 1.5 * max(state[name].abs().max() for name in names[:2])

    save(state, tmp_path / "out", source=source, quantize="source")

    scales = [[stored(f)[f"{n}_global_scale"] for n in names] for f in (source, tmp_path / "out")]
    assert [(new / old).item() for old, new in zip(*scales, strict=True)] == [0.5, 0.5, 1]
    before, after = (values_in(each, state) for each in (source, tmp_path / "out"))
    assert after[names[1]][0, 0] == pytest.approx(large.item(), rel=0.07)
    after[names[1]][0, :16] = before[names[1]][0, :16]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def stack_of(kind, chance):
    """Returns three experts with tensor scales, and the settings of their checkpoint."""
    name = "mlp.experts.w2_weight"
    sizes = 100 ** torch.rand(3, generator=chance)
    if kind == "inkling":
        return None, {
            name: torch.randint(256, (3, 4, 24), generator=chance).to(torch.uint8),
            f"{name}_scale": (200 + 248 * torch.rand(3, 4, 3, generator=chance)).to(fp8.E4M3),
            f"{name}_amax": sizes,
            f"{name}_outer_scale_denominator": torch.tensor(2688.0),
        }
    return {"quant_method": "fp8", "weight_block_size": None}, {
        "mlp.experts.down_proj": (50 * torch.randn(3, 4, 48, generator=chance)).to(fp8.E4M3),
        "mlp.experts.down_proj_scale_inv": sizes.view(3, 1, 1)
        if kind == "fp8"
        else sizes[0].clone(),
    }


@pytest.mark.parametrize("kind", ["inkling", "fp8", "fp8 with one scale"])
@pytest.mark.parametrize("seed", [0, *long(*range(1, 6))])
def test_each_expert_of_a_stack_keeps_its_tensor_scale_until_it_outgrows_it(kind, seed, tmp_path):
    scheme, tensors = stack_of(kind, torch.Generator().manual_seed(seed))
    source, name = fp8.write(tmp_path / "in", tensors, scheme), next(iter(tensors))
    state = in_bf16(values_in(source, {name: torch.empty(3, 4, 48)}))
    trained = {name: state[name] * torch.tensor([1, 9, 1]).view(3, 1, 1)}
    boxes = cut_at_random(state, 3, random.Random(seed))

    for folder, values in {"untrained": state, "trained": trained}.items():
        states = states_of(values, boxes, 3)
        save_as(states, "aab", tmp_path / folder, source=source, quantize="source")

    assert_stores(tmp_path / "untrained", tensors)
    found, amax = stored(tmp_path / "trained"), trained[name][1].abs().max().float()
    if kind == "inkling":
        old = tensors[f"{name}_amax"]
        growth = [1, 2 ** (amax / old[1]).log2().ceil().item(), 1]
        assert (found[f"{name}_amax"] / old).tolist() == growth
    else:
        scales = found[f"{name}_scale_inv"].expand(3, 1, 1)
        assert scales[1] == amax / torch.tensor([448.0])
    after, before = (values_in(each, state)[name] for each in (tmp_path / "trained", source))
    assert (after - trained[name]).norm() < 0.12 * trained[name].norm()
    assert torch.equal(after[::2], before[::2]) == (kind != "fp8 with one scale")


def test_a_source_that_is_gone_gives_new_scales_and_a_warning(tmp_path):
    source, state = one_weight(tmp_path / "in", "nvfp4")
    reader = dcp_hf.HFReader(source)
    dcp.load(state, storage_reader=reader)
    save(state, tmp_path / "first", source=reader, quantize="source")
    shutil.rmtree(source)

    with pytest.warns(UserWarning, match="cannot keep its scales"):
        states = states_of(state, cut_at_random(state, 2, random.Random(0)), 2)
        save_as(states, "aa", tmp_path / "out", source=reader, quantize="source")

    assert_stores(tmp_path / "out", encoded("a.weight", state["a.weight"], "nvfp4"))


def test_deepseek_v4s_fp8_blocks_and_fp4_experts_load_and_come_back(tmp_path):
    dense, expert = "layers.0.attn.wq_a", "layers.0.ffn.experts.0.w1"
    exponents = torch.float8_e8m0fnu
    qdata, scales = fp8.quantize(fp8.uneven(256, 128), exponents=True)
    tensors = {f"{dense}.weight": qdata, f"{dense}.scale": scales.to(exponents)}
    qdata, scales = mxfp4(fp8.uneven(8, 64))
    tensors[f"{expert}.weight"] = qdata.flatten(1).view(torch.int8)
    tensors[f"{expert}.scale"] = scales.view(exponents)
    plain = {"layers.0.hc_attn_scale": torch.rand(3)}
    source = fp8.write(tmp_path / "in", tensors | plain)
    config = {
        "dtype": "bfloat16",
        "expert_dtype": "fp4",
        "quantization_config": fp8.settings(scale_fmt="ue8m0"),
    }
    (source / "config.json").write_text(json.dumps(config))
    decode = Fp8Dequantize(None)._dequantize_one
    expected = plain | {
        f"{name}.weight": decode(
            tensors[f"{name}.weight"], tensors[f"{name}.scale"].float()
        ).bfloat16()
        for name in (dense, expert)
    }

    load(state := blanks(expected), source)
    for quantize in ("source", "fp8", None):
        save(state, tmp_path / str(quantize), source=source, quantize=quantize)

    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    kinds = [
        {n: (t.dtype, t.shape) for n, t in stored(f).items()} for f in (source, tmp_path / "source")
    ]
    assert kinds[0] == kinds[1]
    load(again := blanks(expected), tmp_path / "source")
    torch.testing.assert_close(again, expected, rtol=0, atol=0)
    configs = [read_json(tmp_path / each / "config.json") for each in ("source", "fp8", "None")]
    assert [each.get("expert_dtype") for each in configs] == ["fp4", "fp8", None]
    assert configs[0]["quantization_config"] == config["quantization_config"]


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("gptq-symmetric", "GPTQ or AWQ, which need calibration data"),
        ("modelopt-w4a16-awq", "AWQ or SmoothQuant, which need calibration data"),
        ("ct-int4-group-asymmetric", "zero points"),
    ],
)
def test_a_source_that_cannot_be_reproduced_is_refused_by_name(case, cause, reference, tmp_path):
    source, values = reference(case)
    message = refused(values, tmp_path, source=source, quantize="source")
    assert cause in message and "model.layers.0." in message and not files_of(tmp_path)
