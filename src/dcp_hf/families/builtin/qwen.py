"""This module declares Qwen2 and Qwen3, both dense and with experts."""

from dcp_hf.families.building_blocks import (
    EXPERT_SIZES,
    HEAD_NORMS,
    NULLABLE_HEAD_DIM,
    ROUTED_EXPERTS,
    STRICT_KV_HEADS,
    shared_expert,
)
from dcp_hf.families.builtin.llama import LLAMA
from dcp_hf.families.family import (
    NORMED_QKVO,
    QKV,
    QKVO,
    SHARED_MLP,
    LayerTest,
    Weight,
    roles_if,
    sliding,
)
from dcp_hf.model_config import Sizes, setting


def _sliding_if_enabled(otherwise: LayerTest) -> LayerTest:
    """Returns a test like `sliding` that is false unless `use_sliding_window` is set."""
    test = sliding(otherwise)
    return lambda s, layer: bool(s.config.get("use_sliding_window")) and test(s, layer)


def is_sparse_layer(sizes: Sizes, layer: int) -> bool:
    """Tells whether a layer has experts, by `decoder_sparse_step` and `mlp_only_layers`."""
    dense = sizes.listed("mlp_only_layers") or ()
    return (layer + 1) % sizes.sparse_step == 0 and layer not in dense


SPARSE_SIZES = EXPERT_SIZES | {
    "sparse_step": setting("decoder_sparse_step", default=1, nullable=False)
}
# These declare a shared expert whose output is scaled by a gate of its own.
GATED_SHARED_SIZES = SPARSE_SIZES | {"shared_ffn": setting("shared_expert_intermediate_size")}
GATED_SHARED_ROLES = shared_expert("{block}mlp.shared_expert") | {
    "shared_router": Weight("{block}mlp.shared_expert_gate.{param}", lambda s: (1, s.hidden))
}
GATED_SHARED = (*SHARED_MLP, "shared_router")

QWEN2 = LLAMA.derive(
    "qwen2",
    "Qwen2",
    sizes={"window_edge": setting("max_window_layers", default=28, least=0, nullable=False)},
    defaults={"num_key_value_heads": 32, "sliding_window": 4096, "use_sliding_window": False},
    windowed=_sliding_if_enabled(lambda s, layer: layer >= s.window_edge),
    biased=lambda s: QKV,
)

QWEN2_MOE = QWEN2.derive(
    "qwen2_moe",
    "Qwen2Moe",
    sizes=GATED_SHARED_SIZES | STRICT_KV_HEADS,
    roles=ROUTED_EXPERTS | GATED_SHARED_ROLES,
    defaults={"num_key_value_heads": 16, "qkv_bias": True, "norm_topk_prob": False},
    beside_experts=lambda s: GATED_SHARED,
    routed=is_sparse_layer,
    windowed=_sliding_if_enabled(lambda s, layer: layer % 2 == 0 and layer < s.window_edge),
    biased=roles_if(qkv_bias=QKV),
)

QWEN3 = QWEN2.derive(
    "qwen3",
    "Qwen3",
    sizes={"head_dim": setting("head_dim", default=128, nullable=False)},
    roles=HEAD_NORMS,
    attention=lambda s, layer: NORMED_QKVO,
    biased=roles_if(attention_bias=QKVO),
)

QWEN3_MOE = QWEN3.derive(
    "qwen3_moe",
    "Qwen3Moe",
    sizes=SPARSE_SIZES | STRICT_KV_HEADS | NULLABLE_HEAD_DIM,
    roles=ROUTED_EXPERTS,
    defaults={"num_key_value_heads": 4, "norm_topk_prob": False},
    routed=is_sparse_layer,
    # Its class does not read `layer_types`.
    windowed=lambda s, layer: bool(s.config.get("use_sliding_window")),
)
