"""This module lists the families and parallel sizes at which Megatron models load and save."""

from dataclasses import dataclass, field

LOCAL_KEYS = {}
ENGINE_KEYS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}
ENGINE_LATENT_KEYS = {
    "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
    "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}
GROUPED = {"moe_grouped_gemm": True, "moe_use_legacy_grouped_gemm": True}
TIED = {"tie_word_embeddings": True}


@dataclass
class Case:
    family: str
    parallel: dict
    settings: dict = field(default_factory=dict)
    keys: dict | None = None
    # With metadata, the load takes Megatron's own dict and HFLoadPlanner.
    metadata: dict | None = None


CASES = {
    "llama, one rank": Case("llama", {}),
    "llama, TP above the KV heads": Case("llama", {"tp": 4}, keys=LOCAL_KEYS),
    "llama, a shard boundary inside a head": Case("llama", {"tp": 8}),
    "llama, every bias": Case("llama", {"tp": 2}, {"attention_bias": True, "mlp_bias": True}),
    "llama, tied on one stage": Case("llama", {"tp": 2}, TIED),
    "llama, tied across stages": Case("llama", {"tp": 2, "pp": 2}, TIED, keys=ENGINE_KEYS),
    "llama, tied, raw dict": Case("llama", {"pp": 2, "vpp": 2}, TIED, metadata={}),
    "mistral, DP and CP replicas": Case("mistral", {"tp": 2, "cp": 2, "dp": 2}),
    "mistral, layer in the key": Case(
        "mistral", {"tp": 2, "pp": 2}, metadata={"non_homogeneous_layers": True}
    ),
    "qwen2, TP above the KV heads": Case("qwen2", {"tp": 4}, metadata={}),
    "qwen2, uneven stages": Case(
        "qwen2", {"pp": 2, "config": {"num_layers_in_first_pipeline_stage": 1}}
    ),
    "qwen3, virtual stages": Case("qwen3", {"tp": 2, "pp": 2, "vpp": 2}, TIED),
    "qwen3, singleton shards": Case("qwen3", {"tp": 2}, metadata={"singleton_local_shards": True}),
    "qwen3_moe, EP": Case("qwen3_moe", {"dp": 4, "ep": 4}),
    "qwen3_moe, TP, PP, EP and ETP": Case(
        "qwen3_moe", {"tp": 2, "pp": 2, "dp": 2, "ep": 2, "etp": 2}
    ),
    "qwen3_moe, experts not cut by TP": Case(
        "qwen3_moe", {"tp": 2, "ep": 2, "etp": 1}, metadata={"singleton_local_shards": True}
    ),
    "qwen3_moe, stacked file into ETP": Case(
        "qwen3_moe", {"tp": 2, "dp": 2, "ep": 2, "etp": 2}, {"stacked": True}
    ),
    "qwen3_moe, square experts": Case("qwen3_moe", {"tp": 2}, {"moe_intermediate_size": 32}),
    "qwen3_moe, square stacked experts into a factory that copies": Case(
        "qwen3_moe",
        {"dp": 2, "ep": 2, "config": GROUPED},
        {"moe_intermediate_size": 32, "stacked": True},
    ),
    "qwen3_moe, a factory that copies": Case(
        "qwen3_moe", {"tp": 2, "dp": 2, "ep": 2, "etp": 2, "config": GROUPED}
    ),
    "qwen3_moe, a factory that copies singletons": Case(
        "qwen3_moe", {"tp": 2, "config": GROUPED}, metadata={"singleton_local_shards": True}
    ),
    "deepseek_v3, TP, EP and ETP": Case("deepseek_v3", {"tp": 2, "dp": 2, "ep": 2, "etp": 2}),
    "deepseek_v3, virtual stages and EP": Case(
        "deepseek_v3", {"pp": 2, "vpp": 2, "dp": 2, "ep": 2}, keys=ENGINE_LATENT_KEYS
    ),
    "deepseek_v3, no query compression": Case(
        "deepseek_v3", {"tp": 2}, {"q_lora_rank": None}, metadata={}
    ),
    "deepseek_v3, rotary halves": Case("deepseek_v3", {"tp": 2}, {"rope_interleave": False}),
}
