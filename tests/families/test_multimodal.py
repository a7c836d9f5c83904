"""The parts of multimodal models: sharded, passed over, carried over and dropped."""

import pytest
import torch
import transformers

import dcp_hf
from dcp_hf import HFSavePlanner
from harness import worlds
from tests.support import zoo
from tests.support.loading import load, refusal, rewrite, stored
from tests.support.models import TOKENS, VOCAB
from tests.support.saving import assert_stores, pretrained, read_json, refused, save

PIXELS = torch.randn(16, 3 * 2 * 2 * 2, generator=torch.Generator().manual_seed(0))
GRID = torch.tensor([[1, 4, 4]])
# Time, height and width, as they differ for an image's tokens.
POSITIONS = torch.randint(9, (3, *TOKENS.shape), generator=torch.Generator().manual_seed(0))


def language_model(path, **parallel):
    from harness import cpu_megatron

    return cpu_megatron.build(path, cpu_megatron.Parallel(**parallel), vocab=128)[0]


def with_built_tower(path, vision, **parallel):
    from harness import towers

    language = language_model(path, **parallel)
    return towers.Multimodal(language, {"vision_model": towers.QwenTower(language.config, vision)})


def see(path, vision, angles, folder):
    from harness import cpu_megatron

    model = with_built_tower(path, vision, tp=2, pp=2)
    report = load(dcp_hf.megatron.state_dict(model), path)
    save(dcp_hf.megatron.state_dict(model), folder, source=path)
    held = sum(tensor.numel() for tensor in model.vision_model.parameters())
    logits = cpu_megatron.logits([model.language_model], TOKENS, POSITIONS)
    return model.vision_model(PIXELS, angles), logits, held, report.unused


def test_a_sharded_tower_embeds_an_image_as_transformers_does(specimen, tmp_path):
    checkpoint = specimen("qwen2_5_vl")
    model, seen = pretrained(checkpoint.path, zoo.model_class("qwen2_5_vl")), {}
    visual = model.model.visual
    visual.blocks[0].register_forward_pre_hook(lambda _, __, o: seen.update(o), with_kwargs=True)
    expected = visual(PIXELS, GRID).pooler_output
    cos, sin = (each.reshape(len(PIXELS), -1) for each in seen["position_embeddings"])

    results = worlds.run(4, see, checkpoint.path, visual.config, sin.atan2(cos), tmp_path)

    for embeddings, logits, *_ in results[2:]:
        assert (embeddings - expected).abs().max() < 1e-4
        wanted = zoo.logits_of(
            model, position_ids=POSITIONS, attention_mask=torch.ones_like(TOKENS)
        )
        assert (logits[..., :VOCAB] - wanted).abs().max() < 1e-4
    for *_, held, unused in results:
        assert held < 0.5 * sum(tensor.numel() for tensor in visual.parameters())
        assert unused == []
    assert_stores(tmp_path, stored(checkpoint.path))


def misuse_towers(path, vision, folder):
    state = dcp_hf.megatron.state_dict(with_built_tower(path, vision))
    load(state, path)
    partial = {name: value for name, value in state.items() if "projection" not in name}
    vision.num_heads *= 2
    other = dcp_hf.megatron.state_dict(with_built_tower(path, vision))
    return refusal(partial, path), refused(partial, folder, source=path), refusal(other, path)


def test_half_a_tower_or_one_with_other_heads_is_refused(specimen, tmp_path):
    checkpoint = specimen("qwen2_5_vl")
    vision = checkpoint.config.vision_config
    ((loading, saving, heads),) = worlds.run(1, misuse_towers, checkpoint.path, vision, tmp_path)
    assert "visual.merger.mlp.0.weight" in loading
    assert "visual.merger.mlp.0.weight" in saving
    assert "num_attention_heads is 4, but config.json gives 2" in heads


def with_tower_as(attribute, checkpoint, folder):
    from harness import towers

    visual = zoo.model_class(checkpoint.config)._from_config(checkpoint.config).model.visual
    model = towers.Multimodal(language_model(checkpoint.path), {attribute: visual})
    state = dcp_hf.megatron.state_dict(model)
    if attribute != "vision_model":
        return refused(state, folder, source=checkpoint.path)
    load(state, checkpoint.path)
    return save(state, folder, source=checkpoint.path).carried


def test_a_tower_under_another_name_is_never_exported_as_the_sources(specimen, tmp_path):
    checkpoint = specimen("qwen3_vl")
    (message,) = worlds.run(1, with_tower_as, "eyes", checkpoint, tmp_path)
    assert "eyes.blocks.0" in message
    assert "Call the module visual" in message
    assert worlds.run(1, with_tower_as, "vision_model", checkpoint, tmp_path) == [[]]
    assert_stores(tmp_path, stored(checkpoint.path))


def text_only(path, folder, drop, options):
    state = dcp_hf.megatron.state_dict(language_model(path))
    load(state, path)
    carried = save(state, folder / "whole", source=path, **options).carried
    lacking = refused(state, folder / "none", config=read_json(path / "config.json"))
    attempt = save if "qwen3_5" in path.name else refused
    return carried, lacking, attempt(state, folder / "text", HFSavePlanner(drop=drop), source=path)


@pytest.mark.representative("qwen3_vl-model.visual.*")
@pytest.mark.parametrize(
    ("family", "drop"),
    [("qwen3_5", "model.visual.*"), ("qwen3_vl", "model.visual.*"), ("gemma3", "vision_tower.*")],
)
def test_a_language_model_alone_has_its_towers_carried_and_never_lost(
    specimen, tmp_path, family, drop
):
    checkpoint, options = specimen(family), {"config": {"vocab_size": VOCAB + 3}}
    ((carried, lacking, dropped),) = worlds.run(
        1, text_only, checkpoint.path, tmp_path, drop, options
    )

    towers = [n for n in stored(checkpoint.path) if any(t in n for t in zoo.ZOO[family].towers)]
    assert carried == sorted(towers)
    grown = pretrained(tmp_path / "whole", zoo.model_class(family))
    assert grown.config.text_config.vocab_size == VOCAB + 3
    assert (zoo.logits_of(grown)[..., :VOCAB] - checkpoint.logits).abs().max() < 1e-4
    assert drop in lacking
    if family == "qwen3_5":
        text = pretrained(tmp_path / "text", transformers.Qwen3_5ForCausalLM)
        assert (zoo.logits_of(text) - checkpoint.logits).abs().max() < 1e-4
    else:
        assert drop in dropped


def without_speech(path, folder):
    state = dcp_hf.megatron.state_dict(language_model(path))
    load(state, path)
    planner = HFSavePlanner(drop=["talker.*", "code2wav.*"])
    message = refused(state, folder, planner, source=path)
    save(state, folder, planner, source=path, config={"enable_audio_output": False})
    return message


def test_a_speech_generator_goes_only_with_the_setting_that_needs_it(specimen, tmp_path):
    path = rewrite(specimen("qwen3_omni_moe").path, tmp_path / "in", enable_audio_output=True)
    (message,) = worlds.run(1, without_speech, path, tmp_path / "out")
    assert "talker.*" in message
    pretrained(tmp_path / "out", zoo.model_class("qwen3_omni_moe"))


def quantize(path, folder):
    state = dcp_hf.megatron.state_dict(language_model(path))
    load(state, path)
    save(state, folder, source=path, quantize="fp8")


def test_an_fp8_export_excludes_the_tower_under_both_of_its_names(specimen, tmp_path):
    worlds.run(1, quantize, specimen("qwen2_5_vl").path, tmp_path)
    left = read_json(tmp_path / "config.json")["quantization_config"]["modules_to_not_convert"]
    assert {"visual.blocks.0.attn.qkv", "model.visual.blocks.0.attn.qkv"} <= set(left)
    found = stored(tmp_path)
    assert found["visual.blocks.0.attn.qkv.weight"].dtype == torch.float32
    assert found["model.layers.0.self_attn.q_proj.weight"].dtype == torch.float8_e4m3fn
