"""State dicts that hold quantized data and scales, which are copied or else quantized again."""

import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import dcp_hf
from harness import worlds
from tests.support import fp8, models
from tests.support.fp8 import same_bits, write
from tests.support.loading import blanks, load, refusal, stored
from tests.support.saving import assert_stores, read_json, refused, save

QDATA, SCALES = fp8.quantize(fp8.uneven(300, 200))
PAIR = {"a.weight": QDATA, "a.weight_scale_inv": SCALES}
VALUES = fp8.dequantize(QDATA, SCALES)


def junk(tensors):
    return {name: torch.ones(t.shape).to(t.dtype) for name, t in tensors.items()}


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "in", PAIR, fp8.settings())


@pytest.mark.parametrize(
    "case",
    [
        *("fp8-block", "fp8-ue8m0", "fp8-tensor-static", "ct-fp8-channel", "ct-mixed", "mxfp4"),
        *("awq", "gptq-desc-act", "modelopt-nvfp4", "modelopt-fp8-block", "modelopt-fp8-side-file"),
    ],
)
def test_a_checkpoints_own_tensors_are_loaded_and_saved_bit_for_bit(case, reference, tmp_path):
    source, _ = reference(case)
    state = junk(expected := stored(source))

    loaded = load(state, source)
    saved = save(state, tmp_path, source=source)

    assert (loaded.inexact, loaded.unused, saved.inexact, saved.carried) == ([], [], [], [])
    assert_stores(tmp_path, expected)
    for file in source.glob("*config.json"):
        assert read_json(tmp_path / file.name) == read_json(file)


def test_nothing_is_scaled_twice_or_not_at_all(folder):
    assert "scaled twice" in refusal(blanks(PAIR | {"a.weight": VALUES}), folder)
    assert "put the scales beside them" in refusal(junk({"a.weight": QDATA}), folder)
    state = junk({"a.weight": QDATA})
    load(state, folder, dcp_hf.HFLoadPlanner(layout="plain"))
    assert same_bits(state["a.weight"], QDATA)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu, torch.uint8])
def test_scales_may_have_another_name_and_any_dtype_that_holds_them(tmp_path, dtype):
    qdata, scales = fp8.quantize(VALUES, exponents=True)
    tensors = {"a.weight": qdata, "a.weight_scale_inv": scales}
    state = junk({"a.weight": qdata, "a.weight_scale": scales.to(dtype)})

    report = load(state, write(tmp_path, tensors, fp8.settings(scale_fmt="ue8m0")))

    assert report.inexact == []
    assert same_bits(state["a.weight"], qdata)
    found = state["a.weight_scale"]
    assert torch.equal(
        found if dtype == torch.float32 else 2.0 ** (found.view(torch.uint8) - 127.0), scales
    )


def test_one_scale_for_a_tensor_is_every_blocks_scale(tmp_path):
    tensors = {"a.weight": QDATA, "a.weight_scale_inv": torch.tensor(0.25)}
    state = junk(PAIR)

    report = load(state, write(tmp_path, tensors))

    assert report.inexact == []
    assert same_bits(state["a.weight"], QDATA)
    assert torch.equal(state["a.weight_scale_inv"], torch.full((3, 2), 0.25))


@pytest.mark.parametrize("block", [(16, 16), (1, 200), (300, 200), (1, 128)])
@pytest.mark.parametrize("quantized", [True, False])
def test_other_blocks_are_quantized_anew_and_reported(tmp_path, block, quantized):
    source = write(tmp_path, PAIR if quantized else {"a.weight": VALUES})
    qdata, scales = fp8.quantize(VALUES, block)
    state = junk({"a.weight": qdata, "a.weight_scale_inv": scales})

    report = load(state, source)

    assert report.inexact == ["a.weight"]
    assert same_bits(state["a.weight"], qdata)
    assert torch.equal(state["a.weight_scale_inv"], scales)


def test_scales_that_are_no_grid_over_the_weight_are_refused(folder):
    # 200 columns in 4 blocks could be of 50 or of 64.
    for grid in ((7, 3), (300, 4)):
        assert "must be a grid" in refusal(
            junk(PAIR | {"a.weight_scale_inv": torch.ones(grid)}), folder
        )


def sharded(source, plain, out):
    mesh, results = init_device_mesh("cpu", (4,)), []
    for number, (qdata, scales) in enumerate([(0, 0), (1, None), (0, 1)]):
        placements = [[Replicate() if dim is None else Shard(dim)] for dim in (qdata, scales)]
        for place, folder in enumerate((source, plain)):
            state = {
                name: distribute_tensor(tensor, mesh, each, src_data_rank=None)
                for (name, tensor), each in zip(junk(PAIR).items(), placements, strict=True)
            }
            inexact = load(state, folder).inexact
            save(state, out / f"{number}-{place}", source=source)
            results.append(inexact)
        if scales is None:
            save(state, out / "values", source=source, dtype=torch.float32)
        else:
            assert "lacks the scales" in refused(
                state, out / "none", source=source, dtype="float32"
            )
    return results


@pytest.mark.representative
def test_dtensors_whose_shards_cut_blocks(folder, tmp_path):
    """A block's data and scale are on different ranks, which must agree without talking."""
    values = fp8.uneven(300, 200)
    plain = write(tmp_path / "plain", {"a.weight": values})

    results = worlds.run(4, sharded, folder, plain, tmp_path)

    assert results == [[[], ["a.weight"]] * 3] * 4
    for number in range(3):
        assert_stores(tmp_path / f"{number}-0", PAIR)
        assert_stores(tmp_path / f"{number}-1", PAIR)
    assert_stores(tmp_path / "values", {"a.weight": VALUES})


def fp8_model(config, block):
    """As transformers holds it on a GPU: with fused experts, and a scale beside each weight."""
    model, scheme = models.blank(config), transformers.FineGrainedFP8Config(weight_block_size=block)
    replace_with_fp8_linear(model, ["lm_head"], scheme, pre_quantized=True)
    return model.to_empty(device="cpu")


@pytest.mark.parametrize(("width", "lines_up"), [(32, True), (24, False)])
def test_transformers_fused_experts_keep_each_parts_scales(saved, tmp_path, width, lines_up):
    checkpoint, block = saved("qwen3_moe", moe_intermediate_size=width), (16, 16)
    source, plain = fp8.quantized_and_plain(checkpoint.path, tmp_path, block)
    state, files, values = (
        fp8_model(checkpoint.config, block).state_dict(),
        stored(source),
        stored(plain),
    )

    loaded = load(state, source)
    written = save(state, tmp_path / "out", source=source)

    fused = [name for name in values if name.endswith(("gate_proj.weight", "up_proj.weight"))]
    assert loaded.inexact == written.inexact == ([] if lines_up else sorted(fused))
    parts = [f"model.layers.2.mlp.experts.3.{part}_proj.weight" for part in ("gate", "up")]
    if lines_up:
        expected = [torch.cat([files[name + end] for name in parts]) for end in ("", "_scale_inv")]
        assert_stores(tmp_path / "out", files)
    else:
        expected = fp8.quantize(torch.cat([values[name] for name in parts]), block)
        up = fp8.quantize(fp8.dequantize(*expected, block)[width:], block)
        assert same_bits(stored(tmp_path / "out")[parts[1]], up[0])
    for end, tensor in zip(("", "_scale_inv"), expected, strict=True):
        assert same_bits(state[f"model.layers.2.mlp.experts.gate_up_proj{end}"][3], tensor)


def test_pairs_with_no_source_get_a_config_that_describes_them(saved, tmp_path):
    checkpoint, block = saved("qwen3_moe", moe_intermediate_size=32), (16, 16)
    source, _ = fp8.quantized_and_plain(checkpoint.path, tmp_path, block)
    state = fp8_model(checkpoint.config, block).state_dict()
    load(state, source)

    save(state, tmp_path / "out", config=checkpoint.config)

    assert_stores(tmp_path / "out", stored(source))
    scheme = read_json(tmp_path / "out" / "config.json")["quantization_config"]
    assert (scheme["quant_method"], scheme["weight_block_size"]) == ("fp8", [16, 16])
    assert {"lm_head", "model.layers.0.mlp.gate"} < set(scheme["modules_to_not_convert"])


def test_pairs_are_dequantized_for_a_dtype_and_requantized_for_another_scheme(folder, tmp_path):
    save(PAIR, tmp_path / "values", source=folder, dtype=torch.bfloat16)
    report = save(PAIR, tmp_path / "channels", source=folder, quantize="fp8-channel")

    assert_stores(tmp_path / "values", {"a.weight": VALUES.bfloat16()})
    assert not (tmp_path / "values" / "config.json").exists()
    qdata, scales = fp8.quantize(VALUES, (1, 200))
    assert_stores(tmp_path / "channels", {"a.weight": qdata, "a.weight_scale": scales})
    assert report.inexact == ["a.weight"]


def test_packed_data_is_saved_only_as_it_is(reference, tmp_path):
    source, _ = reference("awq")
    assert "dcp-hf convert" in refused(stored(source), tmp_path, source=source, dtype="bfloat16")
    state = {
        name: t for name, t in stored(source).items() if not name.endswith("0.mlp.up_proj.qzeros")
    }
    assert "only some of the data" in refused(state, tmp_path, source=source)


def test_fp8_data_is_not_saved_without_its_scales(folder, tmp_path):
    assert "only some of the data" in refused({"a.weight": QDATA}, tmp_path / "out", source=folder)
    for options in (
        {"source": write(tmp_path / "bf16", {"a.weight": VALUES})},
        {"dtype": "float32"},
    ):
        assert "only some of the data" in refused({"a.weight": QDATA}, tmp_path / "out", **options)
    assert "scaled twice" in refused(PAIR | {"a.weight": VALUES}, tmp_path / "out", source=folder)


def test_scales_that_contradict_the_sources_ue8m0_are_refused(tmp_path):
    source = write(tmp_path / "in", PAIR, fp8.settings(scale_fmt="ue8m0"))
    assert "powers of two" in refused(PAIR, tmp_path / "out", source=source)
    assert "powers of two" in refusal(
        junk(PAIR | {"a.weight_scale_inv": SCALES.bfloat16()}), source
    )


@pytest.mark.parametrize("block", [(1, 128), (100, 100), (96, 50)])
def test_the_block_size_that_the_config_states_is_believed(tmp_path, block):
    qdata, scales = fp8.quantize(VALUES, block)
    config = {"quantization_config": fp8.settings(block)}

    save(
        {"a.weight": qdata, "a.weight_scale_inv": scales}, tmp_path, config=config, dtype="float32"
    )

    assert_stores(tmp_path, {"a.weight": fp8.dequantize(qdata, scales, block)})


def test_tied_pairs_must_be_equal_in_the_checkpoint(tmp_path):
    other = {"b.weight": QDATA.clone(), "b.weight_scale_inv": 2 * SCALES}
    state = junk(PAIR)
    state |= {"b" + name[1:]: tensor for name, tensor in state.items()}
    assert "ties weights that differ" in refusal(state, write(tmp_path, PAIR | other))


def test_scales_of_activations_are_renamed_with_their_weights(reference):
    source, _ = reference("fp8-tensor-static")
    expected = {n.removeprefix("model."): t for n, t in stored(source).items() if "model." in n}
    state = junk(expected)

    load(state, source, dcp_hf.HFLoadPlanner(allow_unused="lm_head.*"))

    assert "layers.0.mlp.up_proj.activation_scale" in state
    assert all(same_bits(state[name], tensor) for name, tensor in expected.items())
