"""This module declares ERNIE 4.5 VL, which has experts for text and others for images."""

from typing import Any

from dcp_hf.families.building_blocks import gated_mlp, multimodal, separate_experts
from dcp_hf.families.builtin.ernie import ERNIE4_5_MOE
from dcp_hf.families.family import EXPERT_MLP, Prefixes, Tower, Weight, by_layer
from dcp_hf.model_config import Size, Sizes, setting

_IMAGE_POOL = ("image_router", "image_router_bias", *(f"image_{role}" for role in EXPERT_MLP))


def _of_pool(pool: int, key: str, **options: Any) -> Size:
    """Reads a size that the config gives once for both pools, or as a list with each pool's."""

    def read(sizes: Sizes) -> int:
        value = sizes.config.get(key)
        own = value[pool] if isinstance(value, list) and len(value) == 2 else value
        return setting(key, **options)(Sizes({}, {key: own}, sizes.whole))

    return read


def _router(name: str) -> Weight:
    return Weight("{block}mlp.gate." + name, lambda s: (s.experts, s.hidden), transposed=True)


def _router_bias(pool: int) -> Weight:
    return Weight(
        "{block}mlp.moe_statics.e_score_correction_bias",
        lambda s: (2, s.experts),
        lambda s, rows: rows.select(0, pool),
    )


ERNIE4_5_VL_MOE = multimodal(
    ERNIE4_5_MOE,
    "ernie4_5_vl_moe",
    "Ernie4_5_VLMoe",
    sizes={
        "experts": _of_pool(0, "moe_num_experts"),
        "expert_ffn": _of_pool(0, "moe_intermediate_size"),
        "image_expert_ffn": _of_pool(1, "moe_intermediate_size"),
        "first_sparse": _of_pool(0, "moe_layer_start_index", default=1, least=0),
    },
    roles={
        **separate_experts(),
        **gated_mlp(
            "image_expert_", "{block}mlp.experts.{second_pool}.", lambda s: s.image_expert_ffn
        ),
        "router": _router("weight"),
        "image_router": _router("weight_1"),
        "router_bias": _router_bias(0),
        "image_router_bias": _router_bias(1),
    },
    kinds={"image_router": "unscaled", "image_router_bias": "other"}
    | dict.fromkeys(_IMAGE_POOL[2:], "linear"),
    defaults={"mrope_section": [22, 22, 20]},
    constants={"mrope_interleaved": True},
    prefixes=(Prefixes("model."),),
    towers={
        "vision_tower": Tower(("model.vision_model.", "vision_model.")),
        "resampler_model": Tower(
            ("model.resampler_model.",),
            renames=(
                ("_linear.fc1", "_linear.0"),
                ("_linear.fc2", "_linear.2"),
                ("_linear.ln", "_linear.3"),
            ),
        ),
    },
    beside_experts=lambda s: (*ERNIE4_5_MOE.beside_experts(s), *_IMAGE_POOL),
    routed=by_layer("mlp_layer_types", "sparse", lambda s, layer: layer >= s.first_sparse),
    fp32=(*ERNIE4_5_MOE.fp32, "*.mlp.gate.weight_1"),
)
