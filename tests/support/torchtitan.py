"""This module arranges transformers' weights as torchtitan 0.4 has them, with torch alone.

`conformance/torchtitan_runs.py` checks the same layout with torchtitan's own models.
"""

import re

import torch

_RENAMED = {
    r"^model\.": "",
    "embed_tokens": "tok_embeddings",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    r"\.mlp\.": ".feed_forward.",
    r"\b([qkvo])_proj": r"w\1",
    r"q_([ab])_proj": r"wq_\1",
    "kv_a_proj_with_mqa": "wkv_a",
    "kv_b_proj": "inner_attention.wkv_b",
    "_a_layernorm": "_norm",
    r"gate\.e_score_correction_bias": "expert_bias_E",
    r"\.(gate|router)\.": ".router.gate.",
    r"\.experts\.(\w+_proj)$": r".routed_experts.\1.weight",
    r"\.experts\.(\w+_proj)_bias$": r".routed_experts.\1.bias",
    "down_proj": "w2",
    "gate_up_proj|gate_proj": "w13",
}


def paired(rows, width):
    """Returns the rows of each head of this width, with row i beside row i + width / 2."""
    order = [half * width // 2 + i for i in range(width // 2) for half in (0, 1)]
    return torch.cat([head[order] for head in rows.split(width)])


def state_of(saved):
    """Returns a copy of a saved transformers model's weights, as torchtitan's state dict."""
    config, state = saved.config, {}
    for name, tensor in saved.state.items():
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        state[name] = tensor
    for name, tensor in list(state.items()):
        if ".wk." in name:
            parts = [state.pop(name.replace(".wk.", f".w{each}.")) for each in "qkv"]
            if config.model_type == "llama":
                parts[:2] = (paired(part, config.head_dim) for part in parts[:2])
            groups = zip(*(part.chunk(config.num_key_value_heads) for part in parts), strict=True)
            packed = torch.cat([part for group in groups for part in group])
            state[name.replace(".wk.", ".qkv_linear.wqkv.")] = packed
        elif "routed_experts" in name and config.model_type == "gpt_oss":
            tensor = tensor.transpose(1, -1)
            state[name] = (
                torch.stack([tensor[:, ::2], tensor[:, 1::2]], 1) if "w13" in name else tensor
            )
        elif "routed_experts.w13" in name:
            state[name] = torch.stack(tensor.chunk(2, 1), 1)
        elif "w13" in name:
            state[name] = torch.stack([tensor, state.pop(name.replace("w13", "up_proj"))])
    return {name: tensor.contiguous().clone() for name, tensor in state.items()}
