"""This module declares DeepSeek-V2, V3 and V3.2, and the Kimi models that have the same layers."""

from collections.abc import Callable

from dcp_hf.families.building_blocks import (
    ATTENTION,
    EXPERT_SIZES,
    ROUTED_EXPERTS,
    SIDE_BY_SIDE,
    STRICT_KV_HEADS,
    multimodal,
    norm,
    router_bias,
    router_bias_and_shared,
    shared_expert,
)
from dcp_hf.families.builtin.llama import LLAMA
from dcp_hf.families.family import (
    MLP,
    SHARED_MLP,
    Family,
    LayerTest,
    Prefixes,
    Tower,
    Weight,
    always,
    by_layer,
    roles_if,
)
from dcp_hf.families.wrapper import wrapper
from dcp_hf.model_config import Sizes, setting

_INDEXER = ATTENTION + "indexer."
_shared_experts = setting("n_shared_experts", least=0, nullable=False)


def with_deepseek_experts(parent: Family, *, dense_layers: int) -> Family:
    """Returns `parent` with DeepSeek-V3's MoE layers, as a base to derive from.

    `dense_layers` is the default number of dense layers that precede them.
    """
    return parent.derive(
        parent.name,
        parent.stem,
        sizes={
            "dense_layers": setting(
                "first_k_dense_replace", default=dense_layers, least=0, nullable=False
            ),
            "experts": setting("n_routed_experts", "num_local_experts", "num_experts"),
            "expert_ffn": EXPERT_SIZES["expert_ffn"],
            "shared_ffn": lambda s: _shared_experts(s) * s.expert_ffn,
        },
        roles=ROUTED_EXPERTS | router_bias() | shared_expert("{block}mlp.shared_experts"),
        defaults={
            "norm_topk_prob": True,
            "n_shared_experts": 1,
            "routed_scaling_factor": 1.0,
            "n_group": 1,
            "topk_group": 1,
        },
        # `group_scores` is how many of its best scores are summed to rank a group of experts.
        constants={"scoring_func": "sigmoid", "group_scores": 2},
        beside_experts=router_bias_and_shared,
        routed=by_layer("mlp_layer_types", "sparse", lambda s, layer: layer >= s.dense_layers),
    )


def latent_attention(indexed: LayerTest | None = None) -> Callable[[Sizes, int], tuple[str, ...]]:
    """Returns a family's `attention`. The layers that pass `indexed` also have an indexer."""
    indexer = ("index_q", "index_k", "index_norm", "index_weights")
    return lambda s, layer: (
        *(("q_down", "q_norm", "q_up") if s.q_rank else ("q",)),
        *("kv_down", "kv_norm", "kv_up", "o"),
        *(indexer if indexed and indexed(s, layer) else ()),
    )


_biased = roles_if(attention_bias=("q_down", "kv_down", "o"))

DEEPSEEK_V3 = with_deepseek_experts(LLAMA, dense_layers=3).derive(
    "deepseek_v3",
    "DeepseekV3",
    sizes={
        "q_rank": setting("q_lora_rank", default=0),
        "kv_rank": setting("kv_lora_rank"),
        "nope_dim": setting("qk_nope_head_dim"),
        "rope_dim": setting("qk_rope_head_dim"),
        "head_dim": lambda s: s.nope_dim + s.rope_dim,
        "v_dim": setting("v_head_dim"),
        "rope_interleaved": lambda s: int(bool(s.config.get("rope_interleave", True))),
    },
    roles={
        "q_down": Weight(ATTENTION + "q_a_proj.{param}", lambda s: (s.q_rank, s.hidden)),
        "q_norm": norm(ATTENTION + "q_a_layernorm", lambda s: s.q_rank),
        "q_up": Weight(ATTENTION + "q_b_proj.{param}", lambda s: (s.heads * s.head_dim, s.q_rank)),
        "kv_down": Weight(
            ATTENTION + "kv_a_proj_with_mqa.{param}", lambda s: (s.kv_rank + s.rope_dim, s.hidden)
        ),
        "kv_norm": norm(ATTENTION + "kv_a_layernorm", lambda s: s.kv_rank),
        "kv_up": Weight(
            ATTENTION + "kv_b_proj.{param}", lambda s: (s.heads * (s.nope_dim + s.v_dim), s.kv_rank)
        ),
    },
    defaults={
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
    },
    attention=latent_attention(),
    biased=_biased,
)

DEEPSEEK_V2 = DEEPSEEK_V3.derive(
    "deepseek_v2",
    "DeepseekV2",
    sizes={"dense_layers": setting("first_k_dense_replace", default=0, least=0, nullable=False)},
    defaults={
        "num_key_value_heads": None,
        "routed_scaling_factor": 1.0,
        "n_shared_experts": 2,
        "topk_method": "greedy",
        "n_group": None,
        "topk_group": None,
    },
    constants={
        "scoring_func": "softmax",
        "norm_topk_prob": False,
        "group_scores": 1,
        "rope_interleave": True,
    },
    beside_experts=lambda s: SHARED_MLP if s.shared_ffn else (),
    biased=roles_if(attention_bias=("q_down", "kv_down", "o"), mlp_bias=MLP),
)

DEEPSEEK_V32 = DEEPSEEK_V3.derive(
    "deepseek_v32",
    "DeepseekV32",
    sizes={
        **STRICT_KV_HEADS,
        "q_rank": setting("q_lora_rank", nullable=False),
        "index_heads": setting("index_n_heads"),
        "index_dim": setting("index_head_dim"),
        # This is `rope_interleaved` for the rotary rows at the start of each indexer head.
        "index_interleaved": lambda s: 0,
    },
    roles={
        "index_q": Weight(
            _INDEXER + "wq_b.{param}", lambda s: (s.index_heads * s.index_dim, s.q_rank)
        ),
        "index_k": Weight(_INDEXER + "wk.{param}", lambda s: (s.index_dim, s.hidden)),
        "index_norm": norm(_INDEXER + "k_norm", lambda s: s.index_dim),
        "index_weights": Weight(
            _INDEXER + "weights_proj.{param}", lambda s: (s.index_heads, s.hidden)
        ),
    },
    defaults={"index_topk": 2048},
    constants={"rope_interleave": True},
    attention=latent_attention(always),
    biased=lambda s: (*_biased(s), "index_norm"),
)

KIMI_K2 = DEEPSEEK_V3.derive("kimi_k2", "DeepseekV3")

KIMI_VL = multimodal(
    DEEPSEEK_V3, "kimi_vl", "KimiVL", "vision_tower", "multi_modal_projector", prefixes=SIDE_BY_SIDE
)

KIMI_K25 = wrapper(
    DEEPSEEK_V3,
    "kimi_k25",
    "Kimi_K25",
    # transformers saves the language model's layers as "blocks", and a few tensors of the towers
    # under the prefix that they have in memory.
    towers={m: Tower((f"model.{m}.", f"{{towers}}{m}.")) for m in ("vision_tower", "mm_projector")},
    prefixes=(*SIDE_BY_SIDE, Prefixes("language_model.model.", "language_model.", layers="blocks")),
)
