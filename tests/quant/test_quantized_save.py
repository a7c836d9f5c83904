"""Quantizing as a save writes. The output is read by transformers and compressed-tensors."""

import math
import tempfile
from contextlib import nullcontext
from itertools import pairwise, product
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import dcp_hf
from harness import worlds
from tests.support import fp8, models
from tests.support.devices import DEVICES
from tests.support.hosts import save_as, states_of
from tests.support.loading import blanks, load, rewrite, stored
from tests.support.mounts import sequential_only
from tests.support.quantized import SIZES, encoded, quantized
from tests.support.saving import assert_stores, files_of, pretrained, read_json, refused, save

STACK = "mlp.experts.down_proj"


@st.composite
def jobs(draw):
    random = draw(st.randoms(use_true_random=True))
    quantize, stack = random.choice(
        [("fp8", 0), ("fp8", 1), ("fp8-channel", 0), ("mxfp4", 0), ("mxfp4", 1)]
    )
    if quantize == "mxfp4":
        shape = [2, 96, random.randint(1, 9)] if stack else [random.randint(1, 9), 96]
    else:
        shape = [*[2] * stack, random.randint(1, 300), random.randint(1, 300)]
    values = fp8.uneven(*shape, seed=random.randrange(99)).bfloat16()
    values[..., : random.choice([0, 0, 130]), :] = 0
    name, world = STACK if stack else "a.weight", random.randint(2, 5)
    edges = [
        sorted({0, size, *random.choices(range(size), k=random.randint(0, 3))}) for size in shape
    ]
    boxes = [
        (
            name,
            tuple(slice(*span) for span in box),
            set(random.choices(range(world), k=random.randint(1, 2))),
        )
        for box in product(*map(pairwise, edges))
    ]
    # Two weights that are cut alike share their boundaries.
    tensors = {name: values, f"b.{name}": -values.flip(-1)}
    boxes += [(f"b.{name}", *rest) for _, *rest in boxes]
    for bias in [f"{each}_bias" for each in tensors if stack and quantize == "mxfp4"]:
        tensors[bias] = torch.ones(2, 3)
        boxes.append((bias, (slice(0, 2), slice(0, 3)), {0}))
    hosts = random.choices("ab", k=world)
    return quantize, tensors, boxes, hosts, random.choice(["disk", "sequential", "memory"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Where it has to dequantize")
@settings(max_examples=80)
@given(jobs(), st.sampled_from(["64KiB", "256MiB"]))
def test_the_bytes_do_not_depend_on_how_the_weight_is_cut(job, budget):
    quantize, tensors, boxes, hosts, kind = job
    states = states_of(tensors, boxes, len(hosts))

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "out")
        path = f"memory://{folder}" if kind == "memory" else folder
        with sequential_only() if kind == "sequential" else nullcontext():
            save_as(states, hosts, path, quantize=quantize, memory_budget=budget)
        if kind == "memory":
            fsspec.filesystem("memory").get(path, str(folder), recursive=True)
            fsspec.filesystem("memory").rm(path, recursive=True)

        parts = [{n: t} if "bias" in n else encoded(n, t, quantize) for n, t in tensors.items()]
        assert_stores(folder, {name: tensor for part in parts for name, tensor in part.items()})


def test_ranks_that_share_blocks_stage_only_their_amax(tmp_path):
    tensors = {"a.weight": fp8.uneven(64, 4096).bfloat16()}
    boxes = [("a.weight", (slice(0, 64), slice(r * 2048, (r + 1) * 2048)), {r}) for r in (0, 1)]

    reports = save_as(states_of(tensors, boxes, 2), "aa", tmp_path, quantize="fp8-channel")

    assert [report.bytes_staged for report in reports] == [64 * 4] * 2
    assert [report.inexact for report in reports] == [["a.weight"]] * 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("quantize", ["fp8", "fp8-channel", "mxfp8", "mxfp4", "nvfp4", "int4-g32"])
def test_ties_zeros_and_extremes(quantize, device, tmp_path):
    values = torch.zeros(4, 32)
    values[0, :16] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]).repeat(2)
    values[0, 8:16] *= -1
    values[1], values[2, 0] = 3e38 * torch.linspace(-1, 1, 32), -0.0
    values[3, :2] = torch.tensor([1e-30, 6.0001e-30])

    save({"a.weight": values.to(device)}, tmp_path, quantize=quantize)

    assert_stores(tmp_path, encoded("a.weight", values, quantize))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_is_refused_on_every_rank(tmp_path, value):
    tensors = {"a.weight": torch.ones(4, 4)}
    tensors["a.weight"][3, 3] = value
    boxes = [("a.weight", (slice(2 * r, 2 * r + 2), slice(0, 4)), {r}) for r in (0, 1)]

    with pytest.raises(dcp_hf.Error, match=r"a\.weight holds a NaN or an infinity"):
        save_as(states_of(tensors, boxes, 2), "aa", tmp_path, quantize="fp8")

    assert files_of(tmp_path) == {}


MOE = SIZES | {"moe_intermediate_size": 128}


@pytest.mark.parametrize(
    ("family", "sizes", "quantize"),
    [
        ("qwen3", SIZES | {"tie_word_embeddings": True}, "fp8"),
        ("qwen3_moe", MOE, "fp8"),
        ("qwen3", SIZES | {"tie_word_embeddings": True}, "fp8-channel"),
        ("qwen3", SIZES, "mxfp4"),
        ("qwen3", SIZES, "mxfp8"),
        ("qwen3", SIZES, "int4"),
        ("qwen3_moe", MOE, "int4-g32"),
    ],
)
@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_the_output_opens_in_transformers(saved, tmp_path, family, sizes, quantize):
    checkpoint = saved(family, **sizes)

    save(checkpoint.state, tmp_path, source=checkpoint.path, quantize=quantize)

    assert_stores(tmp_path, quantized(stored(checkpoint.path), quantize))
    options = {"quantization_config": transformers.CompressedTensorsConfig(run_compressed=False)}
    theirs = pretrained(tmp_path, dtype=torch.float32, **({} if quantize == "fp8" else options))
    ours = blanks(checkpoint.state)
    load(ours, tmp_path)
    for name, tensor in ours.items():
        assert torch.equal(theirs.state_dict()[name].float(), tensor), name
        assert (tensor - checkpoint.state[name]).norm() <= 0.15 * tensor.norm()


def test_gpt_oss_gets_its_own_format(reference, tmp_path):
    source, values = reference("mxfp4")
    plain = rewrite(
        source, tmp_path / "in", lambda t: (t.clear(), t.update(values)), quantization_config=None
    )

    save(values, tmp_path / "out", source=plain, quantize="mxfp4")

    found, name = stored(tmp_path / "out"), f"model.layers.0.{STACK}"
    assert found.keys() == stored(source).keys()
    unpacked = convert_moe_packed_tensors(found[f"{name}_blocks"], found[f"{name}_scales"])
    assert torch.equal(unpacked.float(), values[name])
    dequantizing = transformers.Mxfp4Config(dequantize=True)
    model = pretrained(tmp_path / "out", quantization_config=dequantizing, dtype=torch.float32)
    assert torch.equal(model.state_dict()[name].float(), values[name])


TEXT = {"num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64}
TEXT |= {"hidden_size": 128, "intermediate_size": 128}
OTHERS = {
    "a tied head of another name": ("BertForMaskedLM", TEXT),
    "a layer that stays in fp32": (
        "T5ForConditionalGeneration",
        {"d_model": 128, "d_ff": 128, "num_heads": 2, "num_layers": 1, "vocab_size": 64},
    ),
    "a tower that is renamed": (
        "LlavaForConditionalGeneration",
        {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": TEXT | {"model_type": "clip_vision_model", "image_size": 32},
        },
    ),
    "experts under other names": ("GraniteMoeForCausalLM", TEXT | {"num_local_experts": 2}),
}


@pytest.mark.parametrize("quantize", ["fp8", "fp8-channel"])
@pytest.mark.parametrize(("name", "sizes"), OTHERS.values(), ids=OTHERS)
def test_transformers_expects_quantized_data_just_where_there_is_some(
    tmp_path, name, sizes, quantize
):
    """As on a GPU, where it keeps the data, and reports a scale that it lacks or does not want."""
    cls = getattr(transformers, name)
    model = models.randomize(cls(cls.config_class(**sizes)))
    model.save_pretrained(tmp_path / "in")

    save(model.state_dict(), tmp_path / "out", source=tmp_path / "in", quantize=quantize)

    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        state = pretrained(tmp_path / "out", cls).state_dict()
    scaled = {name.partition("_scale")[0] for name in state if ".weight_scale" in name}
    assert scaled == {name for name, tensor in state.items() if tensor.dtype == fp8.E4M3} != set()


@pytest.mark.parametrize(
    ("name", "sizes", "cause"),
    [
        ("GPT2LMHeadModel", {"n_layer": 1, "n_embd": 32, "n_head": 2}, "finds no weight"),
        ("FalconForCausalLM", TEXT, "finds no weight"),
        ("GptOssForCausalLM", TEXT | {"num_local_experts": 4, "num_key_value_heads": 2}, "stacks"),
        ("Llama4ForCausalLM", TEXT | {"num_local_experts": 2, "num_key_value_heads": 2}, "stacks"),
    ],
)
def test_layers_that_transformers_would_not_decode_are_not_quantized(tmp_path, name, sizes, cause):
    cls = getattr(transformers, name)
    config = cls.config_class(**sizes)
    assert cause in refused(cls(config).state_dict(), tmp_path, config=config, quantize="fp8")


def test_a_layers_experts_are_quantized_together_or_not_at_all(saved, tmp_path):
    checkpoint = saved("qwen3_moe")
    save(checkpoint.state, tmp_path, source=checkpoint.path, quantize="mxfp4")
    assert {name.split(".")[3] for name in stored(tmp_path) if "packed" in name} == {"self_attn"}


def test_a_config_that_is_kept_in_the_folder_follows_the_weights(saved, tmp_path):
    checkpoint, config = saved("llama"), tmp_path / "config.json"
    save(checkpoint.state, tmp_path, source=checkpoint.path)
    plain = read_json(config)
    (tmp_path / "quant_config.json").write_text("the caller's own")

    with pytest.warns(UserWarning, match="is kept"):
        save(checkpoint.state, tmp_path, quantize="fp8", overwrite=True)
        scheme = read_json(config)
        save(stored(tmp_path), tmp_path, overwrite=True)
        assert read_json(config) == scheme
        save(checkpoint.state, tmp_path, overwrite=True)

    assert scheme.pop("quantization_config")["quant_method"] == "fp8"
    assert scheme == read_json(config) == plain
    assert (tmp_path / "quant_config.json").exists()


SHARDED = ("fp8", "fp8-channel", "mxfp4", "nvfp4", "int4-g32")


def from_megatron(config, source, out, options):
    from harness import cpu_megatron

    chunks = cpu_megatron.build(config, cpu_megatron.Parallel(tp=2, dp=2, ep=2, etp=2), vocab=128)
    load(state := dcp_hf.megatron.state_dict(chunks), source)
    for quantize in SHARDED:
        save(state, f"{out}/{quantize}", source=source, quantize=quantize, **options)


def from_fsdp(config, source, out, options):
    model = fully_shard(models.blank(config), mesh=init_device_mesh("cpu", (4,)))
    load(model.state_dict(), source)
    for quantize in SHARDED:
        save(model.state_dict(), f"{out}/{quantize}", source=source, quantize=quantize, **options)


@pytest.mark.parametrize(
    ("run", "place"), [(from_megatron, "minio"), (from_fsdp, "gcs")], indirect=["place"]
)
@pytest.mark.filterwarnings("ignore:Where it stacks")
def test_real_ranks_write_the_same_bytes_to_a_disk_and_a_bucket(saved, tmp_path, run, place):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 96, "intermediate_size": 128}
    sizes |= {"q_lora_rank": 32, "kv_lora_rank": 32, "num_hidden_layers": 2, "n_routed_experts": 4}
    sizes |= {"n_shared_experts": 1}
    checkpoint = saved("deepseek_v3", rope_interleave=False, **sizes)

    worlds.run(4, run, checkpoint.config, checkpoint.path, tmp_path, {})
    options = {"storage_options": place.options}
    worlds.run(4, run, checkpoint.config, checkpoint.path, place.url, options)

    for quantize in SHARDED:
        assert_stores(tmp_path / quantize, expected := quantized(stored(checkpoint.path), quantize))
        found = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
        load(found, f"{place.url}/{quantize}", dcp_hf.HFLoadPlanner(layout="plain"), **options)
        assert all(fp8.same_bits(found[name], tensor) for name, tensor in expected.items())


@pytest.mark.parametrize("case", ["fp8-block", "modelopt-fp8", "gptq-desc-act", "ct-nvfp4"])
def test_saved_in_bf16_no_trace_of_the_quantization_is_left(case, reference, tmp_path):
    source, values = reference(case)
    state = {name: tensor.bfloat16() for name, tensor in values.items()}
    save(stored(source), tmp_path, source=source)

    save(state, tmp_path, source=source, overwrite=True)

    assert_stores(tmp_path, state)
    assert "quant" not in (tmp_path / "config.json").read_text() + " ".join(files_of(tmp_path))
    pretrained(tmp_path)


@pytest.mark.parametrize(
    "case",
    [
        "fp8-ue8m0",
        "fp8-ue8m0-float32",
        "ct-fp8-block-64",
        "ct-mxfp4",
        "mxfp4",
        "modelopt-fp8-block",
    ],
)
def test_the_sources_scheme_is_reproduced(case, reference, tmp_path):
    source, values = reference(case)

    save(values, tmp_path, source=source, quantize="source", dtype="bfloat16")

    kinds = [{n: (t.dtype, t.shape) for n, t in stored(f).items()} for f in (tmp_path, source)]
    assert kinds[0] == kinds[1]
    schemes = [read_json(f / "config.json")["quantization_config"] for f in (tmp_path, source)]
    assert schemes[0] == schemes[1]
    load(found := blanks(values), tmp_path)
    exact = "ue8m0" in case or "mxfp4" in case
    torch.testing.assert_close(found, values, rtol=0 if exact else 2**-4, atol=0 if exact else 1e-5)


def test_the_sources_exclusions_hold_and_new_layers_join_them(saved, tmp_path):
    checkpoint, kept = saved("llama"), "model.layers.1.mlp.up_proj.weight"
    whole, _ = fp8.quantized_and_plain(checkpoint.path, tmp_path, (16, 16))
    static = {"model.layers.0.mlp.up_proj.input_scale": torch.tensor(0.5)}

    def exclude(tensors):
        del tensors[f"{kept}_scale_inv"]
        tensors.update({kept: checkpoint.state[kept], **static})

    scheme = fp8.settings((16, 16), ignored_layers=["lm_head", kept.removesuffix(".weight")])
    source = rewrite(whole, tmp_path / "in", exclude, quantization_config=scheme)
    head = {"value.weight": torch.ones(1, 32)}

    report = save(checkpoint.state | head, tmp_path / "out", source=source, quantize="source")

    assert_stores(tmp_path / "out", stored(source) | head)
    assert report.carried == list(static)
    scheme["ignored_layers"].append("value")
    assert read_json(tmp_path / "out" / "config.json")["quantization_config"] == scheme


@pytest.mark.parametrize("quantize", [None, "source", "fp8-channel"])
def test_a_carried_layer_is_encoded_as_the_output_is(saved, tmp_path, quantize):
    checkpoint, block = saved("deepseek_v3"), (16, 16)
    source, plain = fp8.quantized_and_plain(
        checkpoint.path, tmp_path, block, num_hidden_layers=3, num_nextn_predict_layers=1
    )
    state = {n: t.bfloat16() for n, t in checkpoint.state.items() if ".layers.3." not in n}
    name = "model.layers.3.self_attn.o_proj.weight"

    report = save(state, tmp_path / "out", source=source, quantize=quantize)

    expected = {
        None: {name: stored(plain)[name].bfloat16()},
        "source": {each: t for each, t in stored(source).items() if each.startswith(name)},
        "fp8-channel": encoded(name, stored(plain)[name], "fp8-channel"),
    }[quantize]
    found = {each: t for each, t in stored(tmp_path / "out").items() if each.startswith(name)}
    assert found.keys() == expected.keys()
    assert all(fp8.same_bits(found[each], tensor) for each, tensor in expected.items())
    assert (name in report.carried, name in report.inexact) == (True, quantize != "source")


def test_what_cannot_be_written_is_refused(reference, tmp_path):
    source, values = reference("awq")
    assert "need calibration data" in refused(values, tmp_path, source=source, quantize="source")
    assert "multiples of 32" in refused({"a.weight": torch.ones(2, 33)}, tmp_path, quantize="mxfp4")
    for name in ("a.weight_scale_inv", "a.scale"):
        taken = {"a.weight": torch.ones(2, 2), name: torch.ones(1)}
        assert "needs these names" in refused(taken, tmp_path, quantize="fp8")
    for options in ({"quantize": "int3"}, {"quantize": "source"}):
        with pytest.raises(dcp_hf.Error, match="quantize"):
            dcp_hf.HFWriter(tmp_path, **options)
