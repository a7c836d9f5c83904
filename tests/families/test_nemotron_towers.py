"""The towers around Nemotron-H, as the bridges hold them, against transformers' own load."""

import pytest
import torch
from torch.nn import ModuleDict

import dcp_hf
from harness import worlds
from tests.support import zoo
from tests.support.loading import assert_same, load, rewrite, stored
from tests.support.saving import assert_stores, pretrained, save

pytestmark = pytest.mark.long


def filled(path, folder, towers_for, *, gathered):
    """Returns the towers, after they have been loaded and saved beside the language model."""
    from harness import cpu_mamba, cpu_megatron, towers

    (language,) = cpu_mamba.build(path, cpu_megatron.Parallel(tp=2))
    held = towers_for(language.config)
    model = towers.Multimodal(language, {}, gathered=False)
    for name, tower in ({"visual": ModuleDict(held)} if gathered else held).items():
        model.add_module(name, tower)
    for tensor in cpu_megatron.weights([model]).values():
        tensor.fill_(-7)
    load(dcp_hf.megatron.state_dict(model), path)
    report = save(dcp_hf.megatron.state_dict(model), folder, source=path)
    return held, report.carried


def in_transformers_modules(family, path, folder):
    """mcore-bridge keeps these modules under these names."""

    def towers_of(model):
        if family == "nemo_speechlm":
            parts = {"encoder": model.model.audio_tower, "proj": model.model.multi_modal_projector}
            return {"perception": ModuleDict(parts)}
        own = model.multi_modal_projector
        parts = {"norm": own.layer_norm, "linear1": own.linear_1, "linear2": own.linear_2}
        projector = ModuleDict({"mlp1": ModuleDict(parts)})
        return {"vision_model": model.vision_model, "vision_projector": projector}

    expected, ours = (towers_of(pretrained(path, zoo.model_class(family))) for _ in range(2))
    _, carried = filled(path, folder, lambda config: ours, gathered=True)
    assert_same(ModuleDict(ours).state_dict(), ModuleDict(expected).state_dict())
    return carried


@pytest.mark.parametrize(
    ("family", "others"), [("nemotron_h_omni", "sound_"), ("nemo_speechlm", ("ctc_", "llm.mtp."))]
)
def test_transformers_modules_get_their_rows_of_fused_and_renamed_tensors(
    family, others, specimen, tmp_path
):
    path = specimen(family).path
    for carried in worlds.run(2, in_transformers_modules, family, path, tmp_path):
        assert all(name.startswith(others) for name in carried)
    assert_stores(tmp_path, stored(path))


def megatron_towers(language):
    """Returns megatron-core's RADIO and projectors, as Megatron-Bridge builds them."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.models.vision.multimodal_projector import MultimodalProjector
    from megatron.core.models.vision.radio import RADIOViTModel
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.mlp import MLPSubmodules

    common = {"num_layers": 1, "num_attention_heads": 2, "tensor_model_parallel_size": 2}
    common |= {"use_cpu_initialization": True, "transformer_impl": "local"}
    vision = TransformerConfig(hidden_size=8, layernorm_epsilon=1e-6, **common)
    dense = TransformerConfig(
        hidden_size=language.hidden_size,
        ffn_hidden_size=8,
        activation_func=language.activation_func,
        add_bias_linear=False,
        **common,
    )
    spec = get_gpt_layer_local_spec()
    spec.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.no_mask
    sizes = dict.fromkeys(("img_h", "img_w", "max_img_h", "max_img_w"), 4)
    video = {"temporal_patch_dim": 2, "separate_video_embedder": True}
    towers = {
        "vision_model": RADIOViTModel(
            vision, spec, class_token_len=10, patch_dim=2, **sizes, **video
        )
    }
    linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
    for name, width in (("vision_projection", 32), ("sound_projection", 8)):
        towers[name] = MultimodalProjector(dense, linears, "mlp", width)
        # Transformer Engine's layer has this.
        towers[name].encoder.linear_fc1.layer_norm_weight = torch.nn.Parameter(torch.empty(width))
    return towers


@torch.no_grad()
def in_megatron_modules(path, folder):
    from harness import cpu_megatron  # noqa: F401

    theirs, other = (pretrained(path, zoo.model_class("nemotron_h_omni")) for _ in range(2))
    sound = {"sound_model": ModuleDict({"encoder": other.audio_tower})}
    ours, carried = filled(path, folder, lambda c: megatron_towers(c) | sound, gathered=False)

    assert_same(other.audio_tower.state_dict(), theirs.audio_tower.state_dict())
    radio, embeddings = ours["vision_model"].eval(), theirs.vision_model.embeddings
    assert torch.equal(radio.class_token, embeddings.cls_register_token)
    assert torch.equal(radio.position_embeddings, embeddings.position_embedding)
    torch.manual_seed(0)
    for own, linear in (
        (radio.embedder, embeddings.patch_projection),
        (radio.video_embedder, embeddings.video_patch_projection),
    ):
        patches = torch.randn(3, 1, linear.in_features)
        torch.testing.assert_close(own(patches)[0], linear(patches))
    hidden = torch.randn(5, 1, 8)
    expected = theirs.vision_model.encoder.layer[0](hidden.transpose(0, 1)).transpose(0, 1)
    torch.testing.assert_close(radio.decoder(hidden, None), expected)
    for name, projector in (
        ("vision_projection", theirs.multi_modal_projector),
        ("sound_projection", theirs.embed_audio),
    ):
        scale = ours[name].encoder.linear_fc1.layer_norm_weight
        hidden = torch.randn(3, 1, len(scale))
        normed = torch.rms_norm(hidden, scale.shape, scale, 1e-5)
        torch.testing.assert_close(ours[name](normed), projector(hidden))
    return carried


@pytest.mark.newer_megatron
def test_megatrons_own_towers_compute_what_transformers_do(specimen, tmp_path):
    def as_published(tensors):
        for name in [name for name in tensors if "layer_scale" in name]:
            del tensors[name]

    path = rewrite(specimen("nemotron_h_omni").path, tmp_path / "in", as_published)
    for carried in worlds.run(2, in_megatron_modules, path, tmp_path / "out"):
        assert all(name.endswith("summary_idxs") for name in carried)
    assert_stores(tmp_path / "out", stored(path))
