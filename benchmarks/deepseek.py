"""This module writes checkpoints of DeepSeek-V3's shapes, without consulting dcp-hf's family."""

import json
import math
import os

import torch

V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "tie_word_embeddings": False,
}
# Kimi K2's sizes, with 1.03 trillion parameters.
TRILLION = V3 | {
    "vocab_size": 163840,
    "num_nextn_predict_layers": 0,
    "first_k_dense_replace": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
}
FP8 = {
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
}
_SIZES = {"BF16": 2, "F32": 4, "F8_E4M3": 1}


def tensors(config):
    """Yields each stored tensor's name, dtype and shape."""
    hidden, heads, layers = (
        config[f] for f in ("hidden_size", "num_attention_heads", "num_hidden_layers")
    )
    query, latent, vocab = config["q_lora_rank"], config["kv_lora_rank"], config["vocab_size"]
    experts, width = config["n_routed_experts"], config["moe_intermediate_size"]

    def plain(module, *shape):
        yield f"{module}.weight", "BF16", shape

    def linear(module, *shape):
        if "quantization_config" not in config:
            yield from plain(module, *shape)
            return
        yield f"{module}.weight", "F8_E4M3", shape
        yield f"{module}.weight_scale_inv", "F32", tuple(-(-each // 128) for each in shape)

    def mlp(module, inner):
        yield from linear(f"{module}.gate_proj", inner, hidden)
        yield from linear(f"{module}.up_proj", inner, hidden)
        yield from linear(f"{module}.down_proj", hidden, inner)

    yield from plain("model.embed_tokens", vocab, hidden)
    for layer in range(layers + config["num_nextn_predict_layers"]):
        at = f"model.layers.{layer}."
        yield from linear(at + "self_attn.q_a_proj", query, hidden)
        yield from plain(at + "self_attn.q_a_layernorm", query)
        yield from linear(at + "self_attn.q_b_proj", heads * 192, query)
        yield from linear(at + "self_attn.kv_a_proj_with_mqa", latent + 64, hidden)
        yield from plain(at + "self_attn.kv_a_layernorm", latent)
        yield from linear(at + "self_attn.kv_b_proj", heads * 256, latent)
        yield from linear(at + "self_attn.o_proj", hidden, heads * 128)
        yield from plain(at + "input_layernorm", hidden)
        yield from plain(at + "post_attention_layernorm", hidden)
        if layer < config["first_k_dense_replace"]:
            yield from mlp(at + "mlp", config["intermediate_size"])
            continue
        yield from plain(at + "mlp.gate", experts, hidden)
        yield at + "mlp.gate.e_score_correction_bias", "F32", (experts,)
        yield from mlp(at + "mlp.shared_experts", width)
        for expert in range(experts):
            yield from mlp(f"{at}mlp.experts.{expert}", width)
        if layer >= layers:
            for module in ("enorm", "hnorm", "shared_head.norm"):
                yield from plain(at + module, hidden)
            yield from plain(at + "eh_proj", hidden, 2 * hidden)
            yield from plain(at + "embed_tokens", vocab, hidden)
            yield from plain(at + "shared_head.head", vocab, hidden)
    yield from plain("model.norm", hidden)
    yield from plain("lm_head", vocab, hidden)


def write(folder, config, files, *, sparse):
    """Writes `files` files of about equal size. Sparse ones have their headers and nothing else."""
    listed = [(*each, math.prod(each[2]) * _SIZES[each[1]]) for each in tensors(config)]
    total, done, files_of, weight_map = sum(size for *_, size in listed), 0, {}, {}
    for name, dtype, shape, size in listed:
        weight_map[name] = file = f"model-{done * files // total + 1:05}-of-{files:06}.safetensors"
        files_of.setdefault(file, []).append((name, dtype, shape, size))
        done += size
    folder.mkdir(parents=True)
    noise = (
        torch.randn(1 << 22, generator=torch.manual_seed(0)).bfloat16().view(torch.uint8).numpy()
    )
    for file, held in files_of.items():
        header, ends = {"__metadata__": {"format": "pt"}}, [0]
        # In safetensors' order, which separates scales from their quantized data.
        for name, dtype, shape, size in sorted(held, key=lambda each: (-_SIZES[each[1]], each[0])):
            ends.append(ends[-1] + size)
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": ends[-2:]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file).open("wb") as out:
            out.write(len(text).to_bytes(8, "little") + text)
            for _ in range(0, 0 if sparse else ends[-1], len(noise)):
                out.write(noise)
            out.truncate(8 + len(text) + ends[-1])
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_text(json.dumps(config))
    os.sync()
    return folder
