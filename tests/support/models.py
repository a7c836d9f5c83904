"""This module has transformers write tiny checkpoints with random weights, and keeps
their logits.
"""

from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers

VOCAB = 101
TOKENS = torch.randint(VOCAB, (2, 8), generator=torch.Generator().manual_seed(0))

_DENSE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "tie_word_embeddings": False,
}
_MOE = {"moe_intermediate_size": 20, "num_experts_per_tok": 2, "norm_topk_prob": True}
SETTINGS = {
    "llama": _DENSE,
    "mistral": _DENSE | {"head_dim": 6},
    "qwen2": _DENSE,
    "qwen3": _DENSE | {"head_dim": 8},
    "qwen3_moe": _DENSE | _MOE | {"head_dim": 8, "num_experts": 4},
    "deepseek_v3": _DENSE
    | _MOE
    | {
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 12,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 4,
        "v_head_dim": 8,
        "n_routed_experts": 8,
        "n_shared_experts": 2,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    },
}


@dataclass(frozen=True)
class Saved:
    path: Path
    config: transformers.PreTrainedConfig
    # As transformers holds them in memory.
    state: dict
    logits: torch.Tensor


def randomize(model, seed=0):
    """Randomizes every tensor, since a swap of two norms or biases would not show at their initial
    values.
    """
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor is not None and tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            tensor.copy_(1 + 0.3 * noise if "norm" in name else 0.2 * noise)
        elif name.endswith("tid2eid"):
            # Each token has distinct experts, of the router that is beside this table.
            experts = len(model.get_parameter(name.replace("tid2eid", "weight")))
            order = torch.rand(len(tensor), experts, generator=generator).argsort()
            tensor.copy_(order[:, : tensor.shape[1]])
    return model.eval()


def save(path, family, *, stacked=False, shard_size="40KB", **settings):
    config = transformers.AutoConfig.for_model(family, **SETTINGS[family] | settings)
    model = randomize(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(path, max_shard_size=shard_size, save_original_format=not stacked)
    with torch.no_grad():
        return Saved(path, config, model.state_dict(), model(TOKENS).logits)


def blank(config):
    """Returns a transformers model whose every weight is NaN."""
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for tensor in model.state_dict().values():
        tensor.fill_(torch.nan)
    return model


def pinned_megatron():
    """Returns whether megatron-core is the pinned release, and not one from `scripts/newest`."""
    return version("megatron-core").startswith("0.16.")


def has_grouped():
    """Returns whether megatron-core has grouped experts without Transformer Engine."""
    return bool(find_spec("megatron.core.transformer.moe.grouped_gemm_util"))


def skip_without_grouped(parallel):
    if parallel.get("config", {}).get("moe_use_legacy_grouped_gemm") and not has_grouped():
        pytest.skip("this megatron-core has no GroupedMLP")
