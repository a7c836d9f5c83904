"""This module makes a small DeepSeek-V3 with MTP, and MindFormers' tensors for it in
plain torch.

It needs only torch and safetensors, since the conformance check uses it beside MindSpore.
"""

import json

import torch
from safetensors.torch import save_file

HIDDEN, HEADS, NOPE, ROPE, V, Q_RANK, KV_RANK, EXPERTS, WIDTH = 40, 3, 10, 6, 8, 24, 20, 4, 12
CONFIG = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "vocab_size": 37,
    "hidden_size": HIDDEN,
    "intermediate_size": 56,
    "num_hidden_layers": 3,
    "num_nextn_predict_layers": 2,
    "first_k_dense_replace": 2,
    "num_attention_heads": HEADS,
    "qk_nope_head_dim": NOPE,
    "qk_rope_head_dim": ROPE,
    "v_head_dim": V,
    "q_lora_rank": Q_RANK,
    "kv_lora_rank": KV_RANK,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 2,
    "moe_intermediate_size": WIDTH,
    "tie_word_embeddings": False,
}


def weights(vocab=37, layers=5, *, q_rank=Q_RANK):
    """Returns the model's Hugging Face tensors. Layers 3 and 4 are MTP's."""

    def mlp(module, width):
        wide = {f"{module}.{name}_proj": (width, HIDDEN) for name in ("gate", "up")}
        return wide | {f"{module}.down_proj": (HIDDEN, width)}

    shapes = {
        "model.embed_tokens": (vocab, HIDDEN),
        "lm_head": (vocab, HIDDEN),
        "model.norm": (HIDDEN,),
    }
    for layer in range(layers):
        own = {
            "input_layernorm": (HIDDEN,),
            "post_attention_layernorm": (HIDDEN,),
            "self_attn.kv_a_proj_with_mqa": (KV_RANK + ROPE, HIDDEN),
            "self_attn.kv_a_layernorm": (KV_RANK,),
            "self_attn.kv_b_proj": (HEADS * (NOPE + V), KV_RANK),
            "self_attn.o_proj": (HIDDEN, HEADS * V),
            f"self_attn.q_{'b_' if q_rank else ''}proj": (HEADS * (NOPE + ROPE), q_rank or HIDDEN),
        }
        if q_rank:
            own |= {"self_attn.q_a_proj": (q_rank, HIDDEN), "self_attn.q_a_layernorm": (q_rank,)}
        if layer < 2:
            own |= mlp("mlp", 56)
        else:
            own |= mlp("mlp.shared_experts", 2 * WIDTH) | {"mlp.gate": (EXPERTS, HIDDEN)}
            for expert in range(EXPERTS):
                own |= mlp(f"mlp.experts.{expert}", WIDTH)
        if layer >= 3:
            own |= dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (HIDDEN,))
            own |= {"eh_proj": (HIDDEN, 2 * HIDDEN)}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    generator = torch.Generator().manual_seed(0)
    made = {
        f"{n}.weight": torch.randn(s, generator=generator).bfloat16() for n, s in shapes.items()
    }
    for layer in range(2, layers):
        at = f"model.layers.{layer}."
        made[at + "mlp.gate.e_score_correction_bias"] = torch.randn(EXPERTS, generator=generator)
        if layer >= 3:
            made[at + "embed_tokens.weight"] = made["model.embed_tokens.weight"].clone()
            made[at + "shared_head.head.weight"] = made["lm_head.weight"].clone()
    return made


def write(folder, tensors, **config):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    return folder


def expected(hf, variant, *, interleaved=True):
    """Returns the tensors that each file should hold."""
    trains = variant != "inference"
    count = 1 + max(int(name.split(".")[2]) for name in hf if ".layers." in name)
    first = {"model.tok_embeddings.embedding_weight": hf["model.embed_tokens.weight"]}
    last = {
        "model.norm_out.weight": hf["model.norm.weight"],
        "lm_head.weight": hf["lm_head.weight"],
    }
    layers = [_layer(hf, layer, variant, interleaved) for layer in range(count)]
    if trains:
        layers[0] |= first
        layers[-1] |= last
        return {
            f"ms-model-0000{layer + 1}-of-0000{count}.safetensors": {
                name: tensor.float() if _in_fp32(name) else tensor for name, tensor in held.items()
            }
            for layer, held in enumerate(layers)
        }
    files = {"model.safetensors": first | last}
    for layer, held in enumerate(layers):
        for name, tensor in held.items():
            stack = f"_routed_experts_{name.split('.')[-2]}" if ".ffn." in name else ""
            files.setdefault(f"model_layer_{layer}{stack}.safetensors", {})[name] = tensor
    return files


def _in_fp32(name):
    return "norm" in name or ("routed_experts" in name and ".ffn." not in name)


def _layer(hf, layer, variant, interleaved):
    at, trains = f"model.layers.{layer}.", variant != "inference"
    own = {n[len(at) :].removesuffix(".weight"): t for n, t in hf.items() if n.startswith(at)}
    order = [*range(0, ROPE, 2), *range(1, ROPE, 2)] if interleaved else list(range(ROPE))
    query = own.get("self_attn.q_b_proj", own.get("self_attn.q_proj")).chunk(HEADS)
    plain, rotary = [head[:NOPE] for head in query], [head[NOPE:][order] for head in query]
    latent, key = own["self_attn.kv_a_proj_with_mqa"].split(KV_RANK)
    keys_values = own["self_attn.kv_b_proj"].chunk(HEADS)
    out = {
        "attention_norm": own["input_layernorm"],
        "ffn_norm": own["post_attention_layernorm"],
        "attention.lkv_norm": own["self_attn.kv_a_layernorm"],
        "attention.lkv2kv_k_nope": torch.cat([head[:NOPE] for head in keys_values]),
        "attention.lkv2kv_v": torch.cat([head[NOPE:] for head in keys_values]),
        "attention.wo": own["self_attn.o_proj"],
    }
    if low_rank := "self_attn.q_a_proj" in own:
        out["attention.q2l_proj"] = own["self_attn.q_a_proj"]
        out["attention.lq_norm"] = own["self_attn.q_a_layernorm"]
    if trains:
        out["attention.l2q_nope_proj"] = torch.cat(plain)
        out["attention.l2q_pe_proj"] = torch.cat(rotary)
        out |= {"attention.kv2l_latent_kv": latent, "attention.kv2l_k_pe": key[order]}
    else:
        whole = torch.cat([rows for head in zip(plain, rotary, strict=True) for rows in head])
        out["attention.l2q_proj" if low_rank else "attention.q_proj"] = whole
        out["attention.kv2l"] = torch.cat([latent, key[order]])
    shared = "shared_experts." if layer >= 2 else ""
    for w, name in (("w1", "gate"), ("w2", "down"), ("w3", "up")):
        out[f"feed_forward.{shared}{w}"] = own[f"mlp.{shared}{name}_proj"]
    if layer >= 3 and not trains:
        kept = ("enorm", "hnorm", "eh_proj", "shared_head.norm", "shared_head.head")
        out |= {name: own[name] for name in kept} | {"tok_embeddings": own["embed_tokens"]}
    out = {f"{at}{name}.weight": tensor for name, tensor in out.items()}
    if layer >= 3 and trains:
        fuser = f"model.mtp_hidden_fusers.{layer - 3}"
        out[f"{fuser}.norm_emb.weight"], out[f"{fuser}.norm.weight"] = own["enorm"], own["hnorm"]
        out[f"{fuser}.dense.weight"] = own["eh_proj"]
        out[f"model.mtp_norms.{layer - 3}.weight"] = own["shared_head.norm"]
    routed = _routed(own, variant) if layer >= 2 else {}
    return out | {f"{at}feed_forward.routed_experts.{name}": t for name, t in routed.items()}


def _routed(own, variant):
    router, bias = own["mlp.gate"], own["mlp.gate.e_score_correction_bias"]
    gate, up, down = (
        torch.stack([own[f"mlp.experts.{expert}.{name}_proj"] for expert in range(EXPERTS)])
        for name in ("gate", "up", "down")
    )
    if variant == "grouped":
        stacks = {"ffn.w1": torch.cat([gate, up], 1).mT, "ffn.w2": down.mT}
        return stacks | {"router_dense.weight": router, "topk_bias": bias}
    stacks = {"ffn.w1.weight": gate, "ffn.w3.weight": up, "ffn.w2.weight": down}
    if variant == "ungrouped":
        return stacks | {"router.dense.weight": router, "router.router.topk_bias": bias}
    turned = {name: stack.mT for name, stack in stacks.items()}
    return turned | {"router.dense.weight": router, "router.e_score_correction_bias": bias}
