"""Qwen2 and Qwen3, dense and MoE."""

from dcp_hf.families import moe
from dcp_hf.families.family import Weight
from dcp_hf.families.llama import HEAD_NORMS, LLAMA, NORMED_QKVO, QKV, QKVO
from dcp_hf.families.sizes import LayerTest, sliding, switched
from dcp_hf.model_config import Sizes, setting


def _if_asked(otherwise: LayerTest) -> LayerTest:
    test = sliding(otherwise)
    return lambda s, layer: bool(s.config.get("use_sliding_window")) and test(s, layer)


def sparse(sizes: Sizes, layer: int) -> bool:
    dense = sizes.listed("mlp_only_layers") or ()
    return (layer + 1) % sizes.sparse_step == 0 and layer not in dense


SPARSE_SIZES = moe.EXPERT_SIZES | {"sparse_step": setting("decoder_sparse_step", default=1)}
# A shared expert whose output is weighed by a gate of its own.
GATED_SHARED_SIZES = SPARSE_SIZES | {"shared_ffn": setting("shared_expert_intermediate_size")}
GATED_SHARED_ROLES = moe.shared("{block}mlp.shared_expert") | {
    "shared_router": Weight("{block}mlp.shared_expert_gate.{param}", lambda s: (1, s.hidden))
}
GATED_SHARED = (*moe.SHARED, "shared_router")

QWEN2 = LLAMA.derive(
    "qwen2",
    "Qwen2",
    sizes={"window_edge": setting("max_window_layers", default=28, least=0)},
    defaults={"sliding_window": 4096, "use_sliding_window": False},
    windowed=_if_asked(lambda s, layer: layer >= s.window_edge),
    biased=lambda s: QKV,
)

QWEN2_MOE = QWEN2.derive(
    "qwen2_moe",
    "Qwen2Moe",
    sizes=GATED_SHARED_SIZES,
    roles=moe.ROUTED_EXPERTS | GATED_SHARED_ROLES,
    defaults={"qkv_bias": True, "norm_topk_prob": False},
    beside_experts=lambda s: GATED_SHARED,
    routed=sparse,
    windowed=_if_asked(lambda s, layer: layer % 2 == 0 and layer < s.window_edge),
    biased=switched(qkv_bias=QKV),
)

QWEN3 = QWEN2.derive(
    "qwen3",
    "Qwen3",
    sizes={"head_dim": setting("head_dim", default=128)},
    roles=HEAD_NORMS,
    attention=lambda s, layer: NORMED_QKVO,
    biased=switched(attention_bias=QKVO),
)

QWEN3_MOE = QWEN3.derive(
    "qwen3_moe",
    "Qwen3Moe",
    sizes={"head_dim": LLAMA.sizes["head_dim"], **SPARSE_SIZES},
    roles=moe.ROUTED_EXPERTS,
    defaults={"norm_topk_prob": False},
    routed=sparse,
    # Its class does not read `layer_types`.
    windowed=lambda s, layer: bool(s.config.get("use_sliding_window")),
)
