"""This module declares Gemma 4, whose layers differ in their heads and may share keys and values.

Small models add an embedding for each layer. One model has experts beside each dense MLP.
"""

from dcp_hf.families.building_blocks import (
    EXPERT_SIZES,
    HEAD_NORMS,
    NESTED,
    multimodal,
    norm,
    router,
    shared_expert,
    stacked_experts,
)
from dcp_hf.families.builtin.gemma import GEMMA2
from dcp_hf.families.family import (
    NORMED_QKVO,
    SHARED_MLP,
    Prefixes,
    Tower,
    Weight,
    sliding,
)
from dcp_hf.families.layer_settings import FULL, SLIDING, stated_sizes
from dcp_hf.model_config import Sizes, setting

_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_TABLE_ROLES = {
    "layer_embedding": Weight(
        "{base}embed_tokens_per_layer.{param}", lambda s: (s.layer_vocab, s.layers * s.layer_input)
    ),
    "layer_embedding_projection": Weight(
        "{base}per_layer_model_projection.{param}", lambda s: (s.layers * s.layer_input, s.hidden)
    ),
    "layer_embedding_norm": norm("{base}per_layer_projection_norm", lambda s: s.layer_input),
}
_INPUT_ROLES = {
    "layer_input_gate": Weight(
        "{block}per_layer_input_gate.{param}", lambda s: (s.layer_input, s.hidden)
    ),
    "layer_input_out": Weight(
        "{block}per_layer_projection.{param}", lambda s: (s.hidden, s.layer_input)
    ),
    "layer_input_norm": norm("{block}post_per_layer_input_norm"),
}
_MOE_ROLES = {
    "router_input_scale": Weight("{block}router.scale", lambda s: (s.hidden,)),
    "expert_scales": Weight("{block}router.per_expert_scale", lambda s: (s.experts,)),
    "pre_experts_norm": norm("{block}pre_feedforward_layernorm_2"),
    "post_experts_norm": norm("{block}post_feedforward_layernorm_2"),
    "pre_shared_norm": GEMMA2.roles["mlp_norm"],
    "post_shared_norm": norm("{block}post_feedforward_layernorm_1"),
}
_OWN_ROLES = {
    "layer_scale": Weight("{block}layer_scalar", lambda s: (1,)),
    **_TABLE_ROLES,
    **_INPUT_ROLES,
    **_MOE_ROLES,
}
_listed_as_sliding = sliding(lambda s, layer: (layer + 1) % 6 > 0)


def _is_windowed(sizes: Sizes, layer: int) -> bool:
    return layer != sizes.layers - 1 and _listed_as_sliding(sizes, layer)


def _borrowed(sizes: Sizes, layer: int) -> tuple[str, ...]:
    if layer >= sizes.layers - sizes.sharing_layers:
        return ("k", "v", "k_norm")
    keys_as_values = sizes.config["attention_k_eq_v"] and not _is_windowed(sizes, layer)
    return ("v",) if keys_as_values else ()


def _layer_sizes(sizes: Sizes, layer: int) -> dict[str, int]:
    own = stated_sizes(sizes, layer)
    if own is None and not _is_windowed(sizes, layer):
        own = {"head_dim": sizes.full_head_dim}
        own |= {"kv_heads": sizes.full_kv_heads} if sizes.config["attention_k_eq_v"] else {}
    is_wide = sizes.config.get("use_double_wide_mlp") and "k" in _borrowed(sizes, layer)
    return (own or {}) | {"ffn": sizes.ffn * (2 if is_wide else 1)}


def _beside_mlp(sizes: Sizes, layer: int) -> tuple[str, ...]:
    attention = (role for role in NORMED_QKVO if role not in _borrowed(sizes, layer))
    return (*attention, "layer_scale", *(_INPUT_ROLES if sizes.layer_input else ()))


GEMMA4_TEXT = GEMMA2.derive(
    "gemma4_text",
    "Gemma4Text",
    generator="Gemma4ForCausalLM",
    sizes={
        **EXPERT_SIZES,
        "chosen": setting("top_k_experts"),
        "shared_ffn": lambda s: s.ffn,
        "full_head_dim": setting("global_head_dim", default=512, nullable=False),
        "full_kv_heads": setting("num_global_key_value_heads", default=lambda s: s.kv_heads),
        "sharing_layers": setting("num_kv_shared_layers", default=0, least=0, nullable=False),
        "layer_vocab": setting(
            "vocab_size_per_layer_input", default=262144, least=0, nullable=False
        ),
        "layer_input": setting("hidden_size_per_layer_input", default=256, least=0, nullable=False),
    },
    roles={
        **HEAD_NORMS,
        **router("{block}router.proj"),
        **stacked_experts("{block}"),
        # Beside experts, the dense MLP does the job of a shared expert.
        **shared_expert("{block}mlp"),
        **_OWN_ROLES,
    },
    kinds=dict.fromkeys(_OWN_ROLES, "other"),
    defaults={
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "final_logit_softcapping": None,
        "attention_k_eq_v": False,
    },
    constants={
        "attn_logit_softcapping": None,
        "query_pre_attn_scalar": 1,
        "norm_topk_prob": True,
        "norm_values": True,
    },
    derived=lambda config: {"rope_parameters": config.get("rope_parameters") or _ROPE},
    prefixes=(Prefixes("model."), Prefixes(""), *NESTED),
    beside_layers=lambda s: tuple(_TABLE_ROLES) if s.layer_input else (),
    attention=_beside_mlp,
    beside_experts=lambda s: (*SHARED_MLP, *_MOE_ROLES),
    routed=lambda s, layer: bool(s.config.get("enable_moe_block")),
    windowed=_is_windowed,
    layer_sizes=_layer_sizes,
    borrowed=_borrowed,
    centred=lambda role: False,
)


def _tower(config: str, *modules: str) -> Tower:
    """Returns a tower that is stored under any of these modules, if the model has `config`."""
    return Tower(tuple("{towers}" + module + "." for module in modules), switch=config)


GEMMA4 = multimodal(
    GEMMA4_TEXT,
    "gemma4",
    "Gemma4",
    towers={
        **{name: _tower("vision_config", name) for name in ("vision_tower", "embed_vision")},
        **{name: _tower("audio_config", name) for name in ("audio_tower", "embed_audio")},
    },
)

_PROJECTOR = "embed_vision.multimodal_embedder"

GEMMA4_UNIFIED = multimodal(
    GEMMA4_TEXT,
    "gemma4_unified",
    "Gemma4Unified",
    sizes={"layer_input": lambda s: 0},
    defaults={"max_position_embeddings": 262144, "sliding_window": 1024},
    constants={"enable_moe_block": False},
    towers={
        _PROJECTOR: _tower("vision_config", _PROJECTOR, "embed_vision"),
        "embed_vision": _tower("vision_config", "embed_vision", "vision_embedder"),
        "embed_audio": _tower("audio_config", "embed_audio"),
    },
)
