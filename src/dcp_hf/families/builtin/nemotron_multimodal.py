"""This module declares the multimodal models around Nemotron-H: Omni, and Transcribe."""

from functools import partial

from dcp_hf.families.building_blocks import multimodal, norm, one_of
from dcp_hf.families.builtin.llama import LLAMA
from dcp_hf.families.builtin.nemotron import EXPERTS, MIXER, NEMOTRON_H, ungated_experts
from dcp_hf.families.family import Prefixes, Tower, Weight, fused
from dcp_hf.families.mamba import head_scalars
from dcp_hf.model_config import Sizes, setting

_BLOCK = "vision_model.radio_model.model.blocks.{layer}."
_PATCHES = "radio_model.model.patch_generator."
_vision = partial(setting, within="vision_config", nullable=False)
_width, _patch = _vision("hidden_size", default=1280), _vision("patch_size", default=16)


def _tower_ffn(sizes: Sizes) -> int:
    vision = sizes.whole.get("vision_config")
    ratio = vision.get("mlp_ratio") if isinstance(vision, dict) else None
    return int(_width(sizes) * (ratio if isinstance(ratio, int | float) and 0 < ratio < 1e3 else 4))


# Each pattern has the name in transformers' RADIO, and then any that megatron-core's has.
_RADIO = (
    (r"^(embeddings\.cls_register_token|class_token)", _PATCHES + "cls_token.token"),
    (r"^(embeddings\.position_embedding|position_embeddings)", _PATCHES + "pos_embed"),
    (r"^(embeddings\.patch_projection|embedder)", _PATCHES + "embedder"),
    (r"^(embeddings\.video_patch_projection|video_embedder)", _PATCHES + "video_embedder"),
    (r"^(?=input_conditioner|summary_idxs)", "radio_model."),
    (r"^encoder\.layer", "radio_model.model.blocks"),
    (r"attention\.[qkv]_proj", "attn.qkv"),
    (r"attention\.o_proj", "attn.proj"),
)


def _projector(norm: str, first: str, second: str) -> tuple[tuple[str, str], ...]:
    """Returns the renames from either bridge's projector to these stored names."""
    return (
        (r"^(norm\.|encoder\.linear_fc1\.layer_norm_)", norm + "."),
        (r"^(linear1|encoder\.linear_fc1)", first),
        (r"^(linear2|encoder\.linear_fc2)", second),
    )


_VISION_PROJECTOR = Tower(("mlp1.",), renames=_projector("0", "1", "3"))

# The layers of this family's vision tower have roles, since Megatron-Bridge shards them.
NEMOTRON_H_OMNI = multimodal(
    NEMOTRON_H,
    "nemotron_h_omni",
    "NemotronH_Omni_Reasoning_V3",
    generator="NemotronH_Omni_Reasoning_V3",
    sizes={"tower_heads": _vision("num_attention_heads", default=16)},
    roles={
        "tower_patches": Weight(
            f"vision_model.{_PATCHES}embedder.{{param}}", lambda s: (_width(s), 3 * _patch(s) ** 2)
        ),
        "tower_attention_norm": norm(_BLOCK + "norm1", _width),
        "tower_mlp_norm": norm(_BLOCK + "norm2", _width),
        **fused(
            _BLOCK + "attn.qkv.{param}",
            ("tower_q", "tower_k", "tower_v"),
            lambda s: (_width(s),) * 3,
            columns=lambda s: (_width(s),),
        ),
        "tower_o": Weight(_BLOCK + "attn.proj.{param}", lambda s: (_width(s), _width(s))),
        "tower_up": Weight(_BLOCK + "mlp.fc1.{param}", lambda s: (_tower_ffn(s), _width(s))),
        "tower_down": Weight(_BLOCK + "mlp.fc2.{param}", lambda s: (_width(s), _tower_ffn(s))),
        "tower_final_norm": norm("vision_projector.vision_final_layernorm", _width),
    },
    prefixes=tuple(
        Prefixes(f"language_model.{body}.", top="language_model.") for body in ("backbone", "model")
    ),
    # These have the names of the bridges' modules.
    towers={
        "vision_model": Tower(("vision_model.",), renames=_RADIO),
        "vision_projection": _VISION_PROJECTOR,
        "vision_projector.mlp1": _VISION_PROJECTOR,
        "vision_projector": Tower(("vision_projector.",), required=False),
        "sound_model": Tower(("sound_encoder.",), required=False),
        "sound_projection": Tower(
            ("sound_projection.",), renames=_projector("norm", "linear1", "linear2"), required=False
        ),
    },
    optional=("*.input_conditioner.*", "*.summary_idxs", "*.feature_extractor.*"),
)

_SORTFORMER = "diarization_model.sortformer_modules."
_PERCEPTION = (
    (r"diarization_model\.model\.audio_tower", "diarization_model.encoder"),
    (r"diarization_model\.model\.proj", _SORTFORMER + "encoder_proj"),
    (r"diarization_model\.model\.upsampler\.conv", _SORTFORMER + "subpixel_upsample"),
    (r"diarization_model\.classifier\.dense", _SORTFORMER + "first_hidden_to_hidden"),
    (r"diarization_model\.classifier\.out_proj", _SORTFORMER + "single_hidden_to_spks"),
    (r"diarization_model\.silence_embeds", _SORTFORMER + "learnable_sil_emb"),
    ("speaker_norm", "diar_norm"),
    (r"embedder\.projection", "pre_encode.proj"),
    ("input_layer_norm", "embed_norm"),
    (r"layer_norm\b", "final_norm"),
    ("layer_norm", "norm"),
    (r"self_attn\.[qkv]_proj", "attn.w_qkv"),
    (r"self_attn\.o_proj", "attn.out_proj"),
    ("self_attn", "attn"),
    (r"mlp\.fc1", "ffn.net.0"),
    (r"mlp\.fc2", "ffn.net.3"),
)

# This is Nemotron 3.5 Transcribe, in the form in which NeMo exports it.
NEMO_SPEECHLM = multimodal(
    NEMOTRON_H,
    "nemo_speechlm",
    "Nemotron3_5Transcribe",
    roles={
        **{role: LLAMA.roles[role] for role in ("embedding", "final_norm")},
        **one_of(head_scalars(MIXER + "_fp32_params."), head_scalars(MIXER)),
        **one_of(
            ungated_experts("gate_and_up_projs", "down_projs", stacked=True, transposed=True),
            EXPERTS,
        ),
    },
    prefixes=(Prefixes("llm.model.", top="llm."),),
    towers={"perception": Tower(("perception.",), renames=_PERCEPTION)},
    optional=("ctc_timestamp.*", "*.preprocessor.*", "*.hidden_to_spks.*", "*._extra_state"),
    fp32=(*LLAMA.fp32, "*._fp32_params.*", "perception.*"),
)
