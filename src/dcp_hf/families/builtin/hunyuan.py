"""This module declares Hy3, which has Qwen3's attention and DeepSeek-V3's experts."""

from dataclasses import replace

from dcp_hf.families.building_blocks import (
    STRICT_KV_HEADS,
    norm,
    one_of,
    router,
    router_bias,
    shared_expert,
)
from dcp_hf.families.builtin.deepseek import with_deepseek_experts
from dcp_hf.families.builtin.qwen import QWEN3
from dcp_hf.families.family import MLP, QKVO, SHARED_MLP, never, roles_if
from dcp_hf.model_config import setting

_shared_experts = setting("num_shared_experts", default=1, least=0, nullable=False)
_MLP = "{block}mlp"
_BIAS = router_bias(_MLP)["router_bias"]

HY_V3 = with_deepseek_experts(QWEN3, dense_layers=1).derive(
    "hy_v3",
    "HYV3",
    sizes={**STRICT_KV_HEADS, "shared_ffn": lambda s: _shared_experts(s) * s.expert_ffn},
    roles={
        **one_of(router(_MLP + ".router.gate"), router()),
        "router_bias": replace(_BIAS, name=_MLP + ".expert_bias", otherwise=_BIAS),
        **one_of(shared_expert(_MLP + ".shared_mlp"), shared_expert(_MLP + ".shared_experts")),
        "mtp_final_norm": norm("{block}final_layernorm"),
    },
    defaults={
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 11_158_840.0,
        "routed_scaling_factor": 2.826,
    },
    constants={"norm_topk_prob": True, "n_group": 1, "topk_group": 1},
    spellings={"routed_scaling_factor": ("router_scaling_factor",)},
    irregular=True,
    mtp_copies=False,
    windowed=never,
    biased=roles_if(attention_bias=QKVO, mlp_bias=(*MLP, *SHARED_MLP)),
    fp32=(*QWEN3.fp32, "*.mlp.expert_bias", "*.gate.weight"),
)
