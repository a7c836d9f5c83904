"""Each family, in real sharded megatron-core and FSDP2 models, against transformers."""

import importlib
import json
from dataclasses import replace

import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dcp_hf
from dcp_hf import HFSavePlanner, model_config
from dcp_hf.cli import main
from dcp_hf.families import registry
from dcp_hf.layouts.megatron.settings.translation import translate
from harness import worlds
from tests.support import zoo
from tests.support.loading import assert_same, load, rewrite, stored
from tests.support.models import SETTINGS, TOKENS, VOCAB
from tests.support.saving import assert_stores, pretrained, read_json, save
from tests.support.zoo import ZOO

WITHIN_TRANSFORMERS = [family for family, specimen in ZOO.items() if not specimen.like]
# FSDP2 needs no family. These stand for the ways in which transformers converts stored tensors.
CONVERTED = {
    *("gemma3", "mixtral", "gpt_oss", "llama4_text", "qwen3_vl_moe", "qwen3_next", "kimi_k2"),
    *("deepseek_v4", "nemotron_h", "gemma4", "qwen4_exp", "inkling2", "ernie4_5_vl_moe"),
}


def test_every_family_has_a_specimen():
    # Each of these differs from its multimodal model's language model only in its prefix.
    texts = {"qwen3_5_moe_text", "qwen4_moe_text", "muse_spark_text"}
    assert registry.FAMILIES.keys() - texts == {*ZOO, *zoo.TOO_NEW, *SETTINGS}


@pytest.mark.parametrize("family", WITHIN_TRANSFORMERS)
def test_no_key_is_needed_that_transformers_config_lacks(family):
    # A specimen's settings start from Llama's, and transformers keeps the keys it does not know.
    config = json.loads(transformers.AutoConfig.for_model(family).to_json_string(use_diff=False))
    text = model_config.text_of(config)
    given = model_config.text_of(ZOO[family].settings)
    text |= {
        key: value
        for key, value in given.items()
        if text.get(key, 0) is None and type(value) is int
    }

    assert translate(config).fields["hidden_size"] == text["hidden_size"]


def towers_of(family, checkpoint):
    """Fresh modules of transformers' own; or, where it has none, bare holders of the tensors."""
    from harness import towers

    if ZOO[family].like or ZOO[family].own_towers:
        return {name: towers.holder(stored(checkpoint.path), name) for name in ZOO[family].towers}
    model = zoo.model_class(checkpoint.config)._from_config(checkpoint.config)
    holder = getattr(model, "thinker", model)
    if not hasattr(holder, ZOO[family].towers[0]):
        holder = holder.model
    return {name: getattr(holder, name) for name in ZOO[family].towers}


def through_megatron(family, checkpoint, folder):
    from harness import cpu_megatron, towers

    routed = any("experts" in name for name in checkpoint.state)
    tp, experts = ZOO[family].tp, {"ep": 2, "etp": 1} if routed else {}
    parallel = cpu_megatron.Parallel(tp=tp, pp=2, dp=2 // tp, **experts)
    builder = importlib.import_module(f"harness.{ZOO[family].builder}")
    (model,) = chunks = builder.build(checkpoint.path, parallel, vocab=128)
    held = towers_of(family, checkpoint) if ZOO[family].towers and model.pre_process else {}
    if ZOO[family].towers:
        model = towers.Multimodal(model, held, gathered=len(family) % 2)

    loaded = load(dcp_hf.megatron.state_dict(model), checkpoint.path)
    assert not [n for n, tensor in cpu_megatron.weights([model]).items() if tensor.isnan().any()]
    saved = save(
        model.sharded_state_dict(),
        folder / "same",
        HFSavePlanner(model=model),
        source=checkpoint.path,
    )
    config = read_json(checkpoint.path / "config.json")
    save(dcp_hf.megatron.state_dict(model), folder / "fresh", config=config)
    seen = {f"{name}.{k}": v for name, each in held.items() for k, v in each.state_dict().items()}
    return loaded, saved, seen, cpu_megatron.logits(chunks, TOKENS)


@pytest.mark.representative("gemma3_text")
@pytest.mark.parametrize("family", zoo.with_megatron_models())
def test_megatron_gives_transformers_logits_and_saves_what_it_loaded(family, specimen, tmp_path):
    checkpoint = specimen(family)
    original, extra = stored(checkpoint.path), ZOO[family].extra

    results = worlds.run(4, through_megatron, family, checkpoint, tmp_path)

    for *_, logits in results[2:]:
        assert (logits[..., :VOCAB] - checkpoint.logits).abs().max() < 1e-4
    towers = results[0][2]
    expected = original if ZOO[family].like or ZOO[family].own_towers else checkpoint.state
    assert bool(towers) == bool(ZOO[family].towers)
    for name, tensor in towers.items():
        (own,) = (t for n, t in expected.items() if f".{n}".endswith(f".{name}"))
        assert torch.equal(tensor, own), name

    # megatron-core's Gated DeltaNet keeps zero-centred a norm that the files do not.
    lossy = {name for name in original if name.endswith("linear_attn.norm.weight")}
    assert {name for loaded, *_ in results for name in loaded.inexact} == lossy
    assert {name for _, saved, *_ in results for name in saved.inexact} == lossy
    assert_stores(
        tmp_path / "same", {n: t - 1 + 1 if n in lossy else t for n, t in original.items()}
    )
    carried = sorted(name for name in extra if name not in towers)
    assert results[0][0].unused == results[0][1].carried == carried

    tp = str(ZOO[family].tp)
    assert main(["plan", str(checkpoint.path), "--tp", tp, "--pp", "2", "--save"]) == 0

    fresh = stored(tmp_path / "fresh")
    assert fresh.keys() == original.keys() - set(carried) or family == "gemma3"
    if not ZOO[family].like:
        reopened = pretrained(
            tmp_path / "fresh", zoo.model_class(checkpoint.config), attn_implementation="eager"
        )
        assert (zoo.logits_of(reopened) - checkpoint.logits).abs().max() < 1e-4


def through_fsdp(checkpoints, folder):
    mesh = init_device_mesh("cpu", (2,))
    found = {}
    for family, checkpoint in checkpoints.items():
        kind = zoo.model_class(checkpoint.config)
        model = kind._from_config(checkpoint.config, attn_implementation="eager").eval()
        fully_shard(getattr(model, "thinker", model), mesh=mesh)
        load(model.state_dict(), checkpoint.path)
        save(model.state_dict(), folder / family, source=checkpoint.path)
        found[family] = zoo.logits_of(model)
    return found


@pytest.fixture(scope="module")
def fsdp(specimen, tmp_path_factory, request):
    """Runs, in one world, the families for which this session has a test that is not skipped."""
    folder = tmp_path_factory.mktemp("fsdp")
    tests = (
        each for each in request.session.items if each.originalname.startswith("test_fsdp2_gi")
    )
    families = [t.callspec.params["family"] for t in tests if not t.get_closest_marker("skip")]
    checkpoints = {each: replace(specimen(each), state=None, logits=None) for each in families}
    return folder, worlds.run(2, through_fsdp, checkpoints, folder)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=[pytest.mark.long] * (family not in CONVERTED))
        for family in (*WITHIN_TRANSFORMERS, "kimi_k2")
    ],
)
def test_fsdp2_gives_transformers_logits_and_saves_what_it_loaded(family, specimen, fsdp):
    (folder, results), checkpoint = fsdp, specimen(family)
    for found in results:
        assert (found[family] - checkpoint.logits).abs().max() < 1e-4
    assert_stores(folder / family, stored(checkpoint.path))
    assert read_json(folder / family / "config.json") == read_json(checkpoint.path / "config.json")


@pytest.mark.parametrize("family", WITHIN_TRANSFORMERS)
def test_the_specimen_is_a_checkpoint_that_transformers_reads(family, specimen):
    checkpoint = specimen(family)
    model = zoo.model_class(checkpoint.config).from_pretrained(checkpoint.path)
    assert_same(model.state_dict(), checkpoint.state)


@pytest.mark.parametrize("family", ZOO)
def test_inspect_knows_every_tensor_of_the_language_model(family, specimen, tmp_path, capsys):
    def problems(path):
        main(["inspect", "--json", str(path)])
        return "\n".join(json.loads(capsys.readouterr().out)["problems"])

    checkpoint = specimen(family)
    assert problems(checkpoint.path) == ""
    towers, extra = ZOO[family].towers, ZOO[family].extra
    names = [
        n for n in stored(checkpoint.path) if n not in extra and not any(t in n for t in towers)
    ]
    grown = rewrite(
        checkpoint.path,
        tmp_path,
        lambda t: t.update({n: t[n].repeat_interleave(2, 0) for n in names}),
    )
    found = problems(grown)
    assert [name for name in names if f"{name!r} is" not in found] == []


@pytest.mark.parametrize("family", [family for family, each in ZOO.items() if not each.builder])
def test_plan_covers_a_model_that_only_a_bridge_builds(family, specimen):
    assert main(["plan", str(specimen(family).path), "--pp", "2", "--save"]) == 0
