"""This module declares Step-3.5 and Step-3.7, which gate each attention head by one number.

Published files and transformers have different keys for the same settings, and both are read.
"""

from dataclasses import replace
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.families.building_blocks import (
    ATTENTION,
    HEAD_NORMS,
    NESTED,
    STRICT_HEAD_DIM,
    STRICT_KV_HEADS,
    gated_mlp,
    multimodal,
    norm,
    one_of,
    router,
    router_bias,
    router_bias_and_shared,
    shared_expert,
    stacked_experts,
)
from dcp_hf.families.builtin.llama import LLAMA
from dcp_hf.families.family import (
    MLP,
    NORMED_QKVO,
    QKVO,
    SHARED_MLP,
    Prefixes,
    Tower,
    Weight,
    by_layer,
    roles_if,
    sliding,
)
from dcp_hf.families.layer_settings import FULL, SLIDING, flagged, section, stated_sizes
from dcp_hf.model_config import Config, Sizes, setting

_STACKS = gated_mlp("expert_", "{block}moe.", lambda s: s.expert_ffn)
_PUBLISHED_MOE = {
    **{role: replace(weight, stacked=True) for role, weight in _STACKS.items()},
    **router("{block}moe.gate"),
    "router_bias": Weight("{block}moe.router_bias", lambda s: (s.experts,)),
    **shared_expert("{block}share_expert"),
}
_MOE_IN_MEMORY = (
    stacked_experts() | router() | router_bias() | shared_expert("{block}mlp.shared_experts")
)


def _is_windowed_mtp(sizes: Sizes, layer: int) -> bool:
    kinds, number = sizes.listed("mtp_layer_types") or (), layer - sizes.layers
    return 0 <= number < len(kinds) and kinds[number] == SLIDING


_is_windowed = sliding(_is_windowed_mtp)
_is_flagged = flagged("moe_layer_freq", lambda s, layer: 3 <= layer < s.layers)


def _is_enumerated(sizes: Sizes, layer: int) -> bool:
    """Tells whether `moe_layers_enum`, a list or a string such as "3,4,5", names the layer."""
    if isinstance(text := sizes.config.get("moe_layers_enum"), str):
        return str(layer) in map(str.strip, text.split(","))
    numbers = sizes.listed("moe_layers_enum")
    return _is_flagged(sizes, layer) if numbers is None else layer in numbers


def _layer_sizes(sizes: Sizes, layer: int) -> dict[str, int]:
    stated = stated_sizes(sizes, layer) if layer < sizes.layers else None
    if stated is None and _is_windowed(sizes, layer):
        return {"heads": sizes.sliding_heads}
    return stated or {}


def _derived(config: Config) -> dict[str, Any]:
    """Gives each kind of layer its RoPE, from the lists by layer that published files have."""
    other = section(config, "attention_other_setting").get("num_attention_heads")
    found = {"num_sliding_attention_heads": config.get("num_sliding_attention_heads") or other}
    kinds = Sizes({}, config, {}).listed("layer_types") or [FULL]
    stated, ropes = section(config, "rope_parameters"), {}

    def first(key: str, kind: str) -> Any:
        if not isinstance(values := config.get(key), list):
            return values
        if (layer := kinds.index(kind) if kind in kinds else 0) >= len(values):
            raise Error(f"config.json's {key} has no entry for layer {layer}: correct the file.")
        return values[layer]

    for kind in (FULL, SLIDING):
        base, share = first("rope_theta", kind), first("partial_rotary_factors", kind)
        scaling = section(config, "rope_scaling") if kind == FULL else {}
        usual = {"rope_theta": base, "partial_rotary_factor": share or 1.0, **scaling}
        ropes[kind] = stated.get(kind) or usual
    return found | {"rope_parameters": ropes, "rope_scaling": None, "rope_theta": 1e4}


STEP3P5 = LLAMA.derive(
    "step3p5",
    "Step3p5",
    sizes={
        **STRICT_KV_HEADS,
        **STRICT_HEAD_DIM,
        "sliding_heads": setting("num_sliding_attention_heads", default=lambda s: s.heads),
        "experts": setting("moe_num_experts", "n_routed_experts"),
        "expert_ffn": setting("moe_intermediate_size"),
        "shared_ffn": setting("share_expert_dim", "share_expert_dims"),
    },
    roles={
        **HEAD_NORMS,
        "head_gate": Weight(ATTENTION + "g_proj.{param}", lambda s: (s.heads, s.hidden)),
        **one_of(_PUBLISHED_MOE, _MOE_IN_MEMORY),
        "mtp_final_norm": norm("{block}transformer.shared_head.norm"),
        "mtp_head": Weight(
            "{block}transformer.shared_head.output.{param}", lambda s: (s.vocab, s.hidden)
        ),
    },
    kinds={"head_gate": "unscaled"},
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 128000,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 1.0,
        "query_pre_attn_scalar": None,
        "swiglu_limits": None,
        "swiglu_limits_shared": None,
    },
    constants={
        "hidden_act": "silu",
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "partial_rotary_factor": None,
    },
    spellings={
        "num_key_value_heads": ("num_attention_groups", "num_key_value_heads"),
        "num_experts_per_tok": ("moe_top_k", "num_experts_per_tok"),
        "routed_scaling_factor": ("moe_router_scaling_factor",),
    },
    derived=_derived,
    irregular=True,
    fp8_stacks=True,
    mtp_like_last=False,
    attention=lambda s, layer: (*NORMED_QKVO, "head_gate"),
    beside_experts=router_bias_and_shared,
    routed=by_layer("mlp_layer_types", "sparse", _is_enumerated),
    windowed=_is_windowed,
    layer_sizes=_layer_sizes,
    biased=roles_if(attention_bias=QKVO, mlp_bias=(*MLP, *SHARED_MLP)),
    centred=lambda role: True,
    fp32=(*LLAMA.fp32, "*.moe.router_bias"),
)

STEP3P7 = multimodal(
    STEP3P5,
    "step3p7",
    "Step3p7",
    prefixes=(Prefixes("model."), *NESTED),
    towers={
        "vision_model": Tower(("{towers}vision_model.",)),
        "multi_modal_projector": Tower(("{towers}multi_modal_projector.", "vit_large_projector.")),
    },
)
