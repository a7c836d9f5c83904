"""This module declares Qwen2-VL and its successors, and the Omni models."""

from dcp_hf.families.building_blocks import (
    NESTED,
    gated_mlp,
    multimodal,
    norm,
    one_of,
    separate_experts,
    stacked_experts,
    towers,
)
from dcp_hf.families.builtin.qwen import QWEN2, QWEN3, QWEN3_MOE
from dcp_hf.families.family import Prefixes, Tower, Weight, fused, never
from dcp_hf.model_config import Size, setting

_VISUAL = "{towers}visual."
_BLOCK = _VISUAL + "blocks.{layer}."


def _vision(*keys: str, default: int) -> Size:
    return setting(*keys, default=default, within="vision_config", nullable=False)


def _linear(module: str, rows: Size, columns: Size) -> Weight:
    return Weight(module + ".{param}", lambda s: (rows(s), columns(s)))


_width = _vision("hidden_size", default=3584)
_QWEN2_VL = {"rope_theta": 1e6, "mrope_section": [16, 24, 24]}

QWEN2_VL = multimodal(
    QWEN2,
    "qwen2_vl",
    "Qwen2VL",
    "visual",
    sizes={"window_edge": setting("max_window_layers", default=80, least=0, nullable=False)},
    defaults=_QWEN2_VL | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5},
    prefixes=(Prefixes("model."), *NESTED),
    tied_by_text=True,
)

# This family's vision tower has roles, so that a layout can shard it.
QWEN2_5_VL = multimodal(
    QWEN2_VL,
    "qwen2_5_vl",
    "Qwen2_5_VL",
    "visual",
    sizes={
        "tower_layers": _vision("depth", default=32),
        "tower_hidden": _width,
        "tower_heads": _vision("num_heads", default=16),
        "tower_ffn": _vision("intermediate_size", default=3420),
        "tower_out": _vision("out_hidden_size", default=3584),
        "channels": _vision("in_channels", "in_chans", default=3),
        "frames": _vision("temporal_patch_size", default=2),
        "patch": _vision("patch_size", default=14),
        "merge": _vision("spatial_merge_size", default=2),
        "merged": lambda s: s.tower_hidden * s.merge**2,
    },
    roles={
        "tower_patches": Weight(
            _VISUAL + "patch_embed.proj.{param}",
            lambda s: (s.tower_hidden, s.channels, s.frames, s.patch, s.patch),
        ),
        "tower_attention_norm": norm(_BLOCK + "norm1", _width),
        "tower_mlp_norm": norm(_BLOCK + "norm2", _width),
        **fused(
            _BLOCK + "attn.qkv.{param}",
            ("tower_q", "tower_k", "tower_v"),
            lambda s: (s.tower_hidden,) * 3,
            columns=lambda s: (s.tower_hidden,),
        ),
        "tower_o": _linear(_BLOCK + "attn.proj", _width, _width),
        **gated_mlp("tower_", _BLOCK + "mlp.", lambda s: s.tower_ffn, hidden=_width),
        "tower_final_norm": norm(_VISUAL + "merger.ln_q", _width),
        "merger_in": _linear(_VISUAL + "merger.mlp.0", lambda s: s.merged, lambda s: s.merged),
        "merger_out": _linear(_VISUAL + "merger.mlp.2", lambda s: s.tower_out, lambda s: s.merged),
    },
    prefixes=QWEN2_VL.prefixes,
)

_QWEN3_VL = {"rope_theta": 5e5, "mrope_section": [24, 20, 20], "mrope_interleaved": True}

QWEN3_VL = multimodal(QWEN3, "qwen3_vl", "Qwen3VL", "visual", defaults=_QWEN3_VL, windowed=never)

QWEN3_VL_MOE = multimodal(
    QWEN3_MOE,
    "qwen3_vl_moe",
    "Qwen3VLMoe",
    "visual",
    # Published files have [in, out]; transformers 5 can also save [out, in].
    roles=one_of(stacked_experts(transposed=True, either=True), separate_experts()),
    fp8_stacks=True,
    defaults=_QWEN3_VL | {"num_key_value_heads": 16},
    constants={"norm_topk_prob": True},
    windowed=never,
)

_THINKER = (
    Prefixes("thinker.model.", top="thinker.", towers="thinker."),
    Prefixes("thinker.model.language_model.", top="thinker.", towers="thinker.model."),
)


def _omni_towers(*speech: str) -> dict[str, Tower]:
    """Returns the thinker's towers, and the modules beside it that generate speech."""
    generators = {module: Tower((module + ".",), switch="enable_audio_output") for module in speech}
    return towers("visual", "audio_tower") | generators


QWEN2_5_OMNI = multimodal(
    QWEN2,
    "qwen2_5_omni",
    "Qwen2_5Omni",
    defaults=_QWEN2_VL | {"num_key_value_heads": 4, "sliding_window": 32768},
    prefixes=_THINKER,
    towers=_omni_towers("talker", "token2wav"),
)

QWEN3_OMNI_MOE = multimodal(
    QWEN3_MOE,
    "qwen3_omni_moe",
    "Qwen3OmniMoe",
    defaults=_QWEN3_VL | {"rope_theta": 1e6, "norm_topk_prob": True},
    prefixes=_THINKER,
    towers=_omni_towers("talker", "code2wav"),
    windowed=never,
)
