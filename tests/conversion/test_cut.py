"""`convert(layers=, experts=)`, against transformers' model after the same cut in memory."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

import dcp_hf
from dcp_hf.cli import main
from dcp_hf.conversion.cut.checkpoint import _among
from harness import worlds
from tests.support import mindformers, mtp, zoo
from tests.support.loading import assert_same, rewrite, stored
from tests.support.models import SETTINGS
from tests.support.quantized import SIZES
from tests.support.saving import read_json
from tests.support.zoo import ZOO

COUNT = re.compile("(moe_)?(num|n)_(local_|routed_)?experts")
CHOSEN = re.compile("top_k|top_k_experts|num_experts_per_tok|moe_k")
ROUTING = re.compile(r"experts|router|moe_statics|\.gate$|e_score|expert_bias|moe$|mlp$")
# These have groups, a pattern of layers, tables of experts, and embeddings for each layer.
ALWAYS = ("deepseek_v3", "nemotron_h", "deepseek_v4", "gemma4_text")


def loaded(checkpoint, folder):
    """Returns transformers' model of a folder, and the tensors that it misses or does not use."""
    kind, options = zoo.model_class(checkpoint.config), {"attn_implementation": "eager"}
    model, info = kind.from_pretrained(folder, output_loading_info=True, **options)
    return model.eval(), {str(name) for names in info.values() for name in names}


def layers_of(model):
    """Returns the language model's list of layers."""
    decoder = getattr(model, "thinker", model).get_decoder()
    return next(m for name, m in decoder.named_modules() if name.split(".")[-1] == "layers")


def count_experts(model):
    counts = (
        v for m in layers_of(model).modules() for k, v in vars(m).items() if COUNT.fullmatch(k)
    )
    return next(counts, None)


def spread(row, experts):
    """Returns one token's experts among fewer, as the manual says that they are chosen."""
    taken = []
    for expert in row[:experts]:
        taken.append(next(e % experts for e in range(expert, 99) if e % experts not in taken))
    return taken


def cut_in_memory(model, layers, experts, groups=(1, 1)):
    kept, before = layers_of(model), count_experts(model)
    del kept[layers:]
    for path, module in kept.named_modules() if experts else ():
        for key, value in vars(module).items():
            if COUNT.fullmatch(key) or CHOSEN.fullmatch(key):
                setattr(module, key, min(value, experts))
            elif key in ("n_group", "num_group", "topk_group") and value:
                setattr(module, key, groups[key == "topk_group"])
        for key, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if key == "tid2eid":
                module.tid2eid = torch.tensor([spread(row, experts) for row in tensor.tolist()])
            elif tensor is not None and ROUTING.search(path) and "shared" not in path:
                dim = int(tensor.shape[0] == 1 and tensor.ndim > 1)
                if tensor.shape[dim] == before:
                    tensor.data = tensor.data.narrow(dim, 0, experts)
    return model


def assert_cut(checkpoint, folder, layers, experts, groups=(1, 1)):
    whole, usual = loaded(checkpoint, checkpoint.path)
    experts = experts if count_experts(whole) else None
    dcp_hf.convert(checkpoint.path, folder, layers=layers, experts=experts)
    small, faults = loaded(checkpoint, folder)
    assert faults <= usual
    wanted = zoo.logits_of(cut_in_memory(whole, layers, experts, groups))
    assert (len(layers_of(small)), count_experts(small)) == (layers, count_experts(whole))
    assert not torch.allclose(wanted, checkpoint.logits, atol=1e-3)
    torch.testing.assert_close(zoo.logits_of(small), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=[pytest.mark.long] * (family not in ALWAYS))
        for family in (*SETTINGS, *(family for family, each in ZOO.items() if not each.like))
    ],
)
def test_each_family_computes_what_its_first_layers_and_experts_do(
    saved, specimen, tmp_path, family
):
    checkpoint = (specimen if family in ZOO else saved)(family)
    count, refused = len(layers_of(loaded(checkpoint, checkpoint.path)[0])), []
    for layers in range(count - 1, 0, -1):
        try:
            assert_cut(checkpoint, tmp_path / str(layers), layers, 3)
        except dcp_hf.Error as error:
            refused.append(layers)
            assert f"cannot be cut to {layers} layers" in str(error)
        if count - layers - len(refused) == 2:
            break
    assert bool(refused) == family.startswith(("gemma4", "inkling2_loop"))
    if len(refused) == count - 1:
        assert_cut(checkpoint, tmp_path / "all", count, 3)


@pytest.mark.parametrize("family", [family for family, each in ZOO.items() if each.like])
def test_a_family_that_transformers_lacks_keeps_the_start_of_its_tensors(
    specimen, tmp_path, family
):
    source = specimen(family).path
    routed = any(".gate." in name for name in stored(source))
    dcp_hf.convert(source, tmp_path, layers=3, experts=3 if routed else None)
    wanted = {
        name: tensor[:3] if ".gate." in name or ".moe." in name else tensor
        for name, tensor in stored(source).items()
        if not re.search(r"layers\.[3-9]\.|experts\.[3-9]\.", name)
    }
    assert_same(stored(tmp_path), wanted)


@pytest.mark.parametrize(
    ("family", "experts", "groups"),
    [("deepseek_v2", 6, (3, 2)), ("deepseek_v2", 2, (1, 1)), ("mixtral", 1, (1, 1))],
)
def test_whole_groups_stay_and_no_more_are_chosen_than_are_left(
    specimen, tmp_path, family, experts, groups
):
    assert_cut(specimen(family), tmp_path, 4, experts, groups)


def test_a_table_of_experts_never_repeats_one_for_a_token():
    generator = torch.Generator().manual_seed(0)
    table = torch.rand(200, 32, generator=generator).argsort()[:, :6]
    for experts in (1, 5, 6, 7, 31):
        wanted = [spread(row, experts) for row in table.tolist()]
        assert _among(table[:, :experts], experts).tolist() == wanted


@pytest.mark.parametrize(("family", "layers"), [("glm4_moe", 1), ("qwen3_next", 2)])
def test_mtp_layers_move_up_and_lose_their_experts_too(specimen, tmp_path, family, layers):
    source, _ = mtp.with_mtp(family, specimen(family), tmp_path / "mtp")
    # The second source has checksums, of which the routers' cover more rows than are read.
    dcp_hf.convert(source, tmp_path / "summed")
    paths = [str(tmp_path / "summed"), str(tmp_path / "cut")]
    assert main(["convert", *paths, "--layers", str(layers), "--experts", "2"]) == 0
    wanted = {
        name.replace(".layers.4.", f".layers.{layers}."): tensor[:2] if ".gate." in name else tensor
        for name, tensor in stored(source).items()
        if not re.search(rf"^model\.layers\.[{layers}-3]\.|experts\.[2-9]\.", name)
    }
    assert_same(stored(tmp_path / "cut"), wanted)
    assert main(["verify", paths[1]]) == 0


def test_dense_layers_and_quantization_settings_are_counted_again(tmp_path):
    named = ["model.layers.0.mlp", "model.layers.1.self_attn*", r"re:model\.layers\.3\.eh_proj"]
    named += ["model.layers.4.mlp.experts.1.up_proj", "model.layers.4.mlp.experts.3.up_proj"]
    settings = {"quant_method": "fp8", "modules_to_not_convert": [*named, "lm_head"]}
    config = {"quantization_config": settings, "num_experts_per_tok": 2}
    source = mindformers.write(tmp_path / "hf", mindformers.weights(), **config)
    side = {"quantization": {"quantized_layers": {name: {"quant_algo": "FP8"} for name in named}}}
    (source / "hf_quant_config.json").write_text(json.dumps(side))
    scale = {"model.layers.0.self_attn.o_proj.weight_scale_inv": torch.ones(1)}
    tensors = stored(source) | scale
    name = next(iter(scale)).removesuffix("_scale_inv")
    save_file(tensors | {name: tensors[name].to(torch.float8_e4m3fn)}, source / "model.safetensors")

    dcp_hf.convert(source, tmp_path / "cut", layers=1, experts=2)
    wanted = [named[0], r"re:model\.layers\.1\.eh_proj", "model.layers.2.mlp.experts.1.up_proj"]
    found = read_json(tmp_path / "cut/config.json")["quantization_config"]
    assert found["modules_to_not_convert"] == [*wanted, "lm_head"]
    found = read_json(tmp_path / "cut/hf_quant_config.json")["quantization"]
    assert list(found["quantized_layers"]) == wanted

    settings["modules_to_not_convert"] = [r"re:model\.layers\.[0-2]\..*"]
    ranged = rewrite(source, tmp_path / "ranged", quantization_config=settings)
    with pytest.raises(dcp_hf.Error, match="cannot be renumbered"):
        dcp_hf.convert(ranged, tmp_path / "out", layers=1)


def test_an_mtp_layer_does_not_come_to_count_as_dense(saved, tmp_path):
    checkpoint = saved("deepseek_v3", first_k_dense_replace=3)
    counts = {"num_hidden_layers": 3, "num_nextn_predict_layers": 1}
    dcp_hf.convert(rewrite(checkpoint.path, tmp_path / "mtp", **counts), tmp_path / "cut", layers=2)
    assert read_json(tmp_path / "cut/config.json")["first_k_dense_replace"] == 2
    assert "model.layers.2.mlp.gate.weight" in stored(tmp_path / "cut")


@pytest.mark.parametrize(("family", "quantize"), [("gpt_oss", "mxfp4"), ("qwen3_moe", "fp8")])
def test_a_quantized_model_stays_quantized_with_the_same_values(
    saved, specimen, tmp_path, family, quantize
):
    sizes = SIZES | {"intermediate_size" if family in ZOO else "moe_intermediate_size": 128}
    source = (specimen if family in ZOO else saved)(family, **sizes).path
    dcp_hf.convert(source, tmp_path / "whole", quantize=quantize)
    dcp_hf.convert(tmp_path / "whole", tmp_path / "cut", layers=1, experts=3)
    wanted = {
        name: tensor[:3]
        if len(tensor) == 4 and re.search(r"router|gate\.|experts\.\D", name)
        else tensor
        for name, tensor in stored(tmp_path / "whole").items()
        if not re.search(r"layers\.1\.|experts\.3\.", name)
    }
    assert_same(stored(tmp_path / "cut"), wanted)

    dcp_hf.convert(tmp_path / "whole", tmp_path / "first", layers=1, experts=3, dtype="float32")
    dcp_hf.convert(tmp_path / "whole", tmp_path / "plain", dtype="float32")
    dcp_hf.convert(tmp_path / "plain", tmp_path / "second", layers=1, experts=3)
    assert_same(stored(tmp_path / "first"), stored(tmp_path / "second"))


@pytest.mark.parametrize("case", ["ct-int4-group-asymmetric", "gptq-symmetric", "ct-fp8-block"])
def test_a_quantized_router_keeps_the_values_of_its_first_rows(saved, reference, tmp_path, case):
    """The router is a projection that the format's own library has quantized."""
    (theirs, values), donor = reference(case), "model.layers.0.self_attn.k_proj."
    sizes = {"hidden_size": 256, "num_experts": 128, "num_hidden_layers": 1}
    plain, router = saved("qwen3_moe", **sizes, moe_intermediate_size=4), "model.layers.0.mlp.gate."

    def replace_router(tensors):
        del tensors[f"{router}weight"]
        own = {n: t for n, t in stored(theirs).items() if n.startswith(donor) and "bias" not in n}
        tensors.update({name.replace(donor, router): tensor for name, tensor in own.items()})

    settings = read_json(theirs / "config.json")["quantization_config"]
    source = rewrite(plain.path, tmp_path / "hf", replace_router, quantization_config=settings)
    dcp_hf.convert(source, tmp_path / "cut", experts=16)
    dcp_hf.convert(tmp_path / "cut", tmp_path / "plain", dtype="float32")
    assert torch.equal(stored(tmp_path / "plain")[f"{router}weight"], values[f"{donor}weight"][:16])
    if case.startswith("ct-int4"):
        assert stored(tmp_path / "cut")[f"{router}weight_shape"].tolist() == [16, 256]
    if "fp8" not in case:
        with pytest.raises(dcp_hf.Error, match="packs 8 of its rows"):
            dcp_hf.convert(source, tmp_path / "out", experts=12)


def cut_on_ranks(source, folder):
    dcp_hf.convert(source, folder / "ranks", layers=2, experts=3, max_shard_size="20KB")
    dcp_hf.convert(source, folder / "vllm", layers=2, experts=3, to="vllm", tp=2)


@pytest.mark.long
def test_ranks_other_layouts_and_overwrites_give_the_same_model(saved, tmp_path):
    source, cut = saved("qwen3_moe").path, {"layers": 2, "experts": 3}
    dcp_hf.convert(source, tmp_path / "alone", **cut)
    dcp_hf.convert(source, tmp_path / "itself")
    worlds.run(2, cut_on_ranks, tmp_path / "itself", tmp_path)
    dcp_hf.convert(tmp_path / "vllm", tmp_path / "back")
    dcp_hf.convert(source, tmp_path / "fused", to="megatron")
    dcp_hf.convert(tmp_path / "fused", tmp_path / "again", layers=3)
    dcp_hf.convert(tmp_path / "fused", tmp_path / "again", **cut, overwrite=True)
    dcp_hf.convert(tmp_path / "itself", tmp_path / "itself", **cut, overwrite=True)
    for folder in (tmp_path / name for name in ("ranks", "back", "again", "itself")):
        assert_same(stored(folder), stored(tmp_path / "alone"))
        assert read_json(folder / "config.json") == read_json(tmp_path / "alone/config.json")


def test_a_cut_that_computes_no_tensor_needs_no_temporary_folder(saved, tmp_path, monkeypatch):
    source = saved("qwen3_moe").path
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    dcp_hf.convert(source, tmp_path / "out", layers=1, experts=2)
    assert read_json(tmp_path / "out/config.json")["num_hidden_layers"] == 1


def test_damage_in_a_row_that_is_kept_is_found(saved, tmp_path):
    dcp_hf.convert(saved("qwen3_moe").path, source := tmp_path / "summed")
    row = stored(source)["model.layers.0.mlp.gate.weight"][0].numpy().tobytes()
    (file,) = source.glob("*.safetensors")
    file.write_bytes(file.read_bytes().replace(row, bytes(len(row))))
    with pytest.raises(dcp_hf.Error, match=r"mlp\.gate\.weight"):
        dcp_hf.convert(source, tmp_path / "cut", experts=2)


def test_what_cannot_be_cut_is_refused_by_name(saved, tmp_path):
    dense, moe, out = saved("llama").path, saved("deepseek_v3").path, tmp_path / "out"
    counts = {"model.layers.1.mlp.load": torch.ones(8)}
    for named, source, options in (
        ("from 1 to the model's 4", dense, {"layers": 5}),
        ("from 1 to the model's 4", dense, {"layers": 0}),
        ("from 1 to the model's 8", moe, {"experts": True}),
        ("has no experts", dense, {"experts": 2}),
        ("at least 2", moe, {"experts": 1}),
        ("No family", rewrite(dense, tmp_path / "a", model_type="mine"), {"layers": 1}),
        (
            "mlp.load may have",
            rewrite(moe, tmp_path / "b", lambda t: t.update(counts)),
            {"experts": 2},
        ),
        (
            "from n_routed_experts=6",
            rewrite(moe, tmp_path / "c", n_routed_experts=6),
            {"experts": 2},
        ),
    ):
        with pytest.raises(dcp_hf.Error, match=named):
            dcp_hf.convert(source, out, **options)
        assert not out.exists()
