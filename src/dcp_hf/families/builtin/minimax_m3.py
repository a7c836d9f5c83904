"""This module declares MiniMax-M3, whose attention reads the blocks that an indexer chooses."""

from typing import Any

from dcp_hf.families.building_blocks import (
    ATTENTION,
    FUSED_GATE_UP,
    HEAD_NORMS,
    SIDE_BY_SIDE,
    multimodal,
    norm,
    one_of,
    router_bias,
    router_bias_and_shared,
    shared_expert,
    towers,
)
from dcp_hf.families.builtin.mixtral import MINIMAX_M2
from dcp_hf.families.family import NORMED_QKVO, Tower, Weight, always, by_layer, fused, never
from dcp_hf.families.layer_settings import flagged, section
from dcp_hf.model_config import Config, Sizes, setting

_SPARSE = "{block}block_sparse_moe"
# Published files have these settings in `sparse_attention_config`.
_INDEXER_KEYS = {
    "index_n_heads": "sparse_num_index_heads",
    "index_head_dim": "sparse_index_dim",
    "index_block_size": "sparse_block_size",
    "index_topk_blocks": "sparse_topk_blocks",
    "sparse_attention_freq": "sparse_attention_freq",
}


def _derived(config: Config) -> dict[str, Any]:
    sparse = section(config, "sparse_attention_config")
    return {usual: sparse[key] for usual, key in _INDEXER_KEYS.items() if key in sparse}


def _indexer(prefix: str) -> dict[str, Weight]:
    return {
        "block_index_q": Weight(
            prefix + "q_proj.{param}", lambda s: (s.index_heads * s.index_dim, s.hidden)
        ),
        "block_index_k": Weight(prefix + "k_proj.{param}", lambda s: (s.index_dim, s.hidden)),
        "block_index_q_norm": norm(prefix + "q_norm", lambda s: s.index_dim),
        "block_index_k_norm": norm(prefix + "k_norm", lambda s: s.index_dim),
    }


_INDEXER = one_of(_indexer(ATTENTION + "index_"), _indexer(ATTENTION + "indexer."))
_SHARED_IN_MEMORY = shared_expert("{block}mlp.shared_experts") | fused(
    "{block}mlp.shared_experts.gate_up_proj.{param}",
    ("shared_gate", "shared_up"),
    lambda s: (s.shared_ffn, s.shared_ffn),
)


def _attention(sizes: Sizes, layer: int) -> tuple[str, ...]:
    # Releases of transformers have different names for the layers with an indexer.
    is_full = by_layer(
        "layer_types",
        "full_attention",
        lambda s, layer: not flagged("sparse_attention_freq", never)(s, layer),
    )
    return NORMED_QKVO if is_full(sizes, layer) else (*NORMED_QKVO, *_INDEXER)


MINIMAX_M3_VL = multimodal(
    MINIMAX_M2,
    "minimax_m3_vl",
    "MiniMaxM3VL",
    generator="MiniMaxM3SparseForConditionalGeneration",
    sizes={
        "ffn": setting("dense_intermediate_size"),
        "shared_ffn": setting("shared_intermediate_size"),
        "index_heads": setting("index_n_heads", default=4, nullable=False),
        "index_dim": setting("index_head_dim", default=128, nullable=False),
        "index_block": setting("index_block_size", default=128, nullable=False),
        "index_blocks": setting("index_topk_blocks", default=16, nullable=False),
    },
    roles={
        **HEAD_NORMS,
        **_INDEXER,
        **one_of(router_bias(_SPARSE), router_bias()),
        **one_of(shared_expert(_SPARSE + ".shared_experts"), _SHARED_IN_MEMORY),
        **one_of({role: MINIMAX_M2.roles[role] for role in FUSED_GATE_UP}, FUSED_GATE_UP),
    },
    kinds={role: "other" if role.endswith("norm") else "linear" for role in _INDEXER},
    defaults={
        "num_key_value_heads": 4,
        "max_position_embeddings": 524288,
        "routed_scaling_factor": 2.0,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    },
    # The activation is gpt-oss's, and transformers does not read `rotary_dim`.
    constants={"hidden_act": "quick_gelu", "glu_offset": 1.0, "rotary_dim": None},
    derived=_derived,
    prefixes=SIDE_BY_SIDE,
    towers=towers("vision_tower", "multi_modal_projector")
    | {"patch_merge_mlp": Tower(("{towers}multi_modal_projector.merge_", "patch_merge_mlp."))},
    tied_by_text=True,
    attention=_attention,
    beside_experts=router_bias_and_shared,
    routed=by_layer("mlp_layer_types", "sparse", flagged("moe_layer_freq", always)),
    centred=lambda role: True,
    # Attention over short sequences needs no indexer, and megatron-core has none for this model.
    optional=(*MINIMAX_M2.optional, "*.self_attn.index*"),
)
