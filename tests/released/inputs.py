"""Writes the inputs with transformers and PEFT. No code of dcp-hf takes part."""

import json
import zlib

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.released.cases import INPUTS, pretrained

_DENSE = {
    "vocab_size": 21,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "tie_word_embeddings": False,
}
_MOE = {"moe_intermediate_size": 6, "num_experts_per_tok": 2, "norm_topk_prob": True}
# MXFP4 needs a multiple of 32 inputs.
_WIDE = _DENSE | {"hidden_size": 32, "num_hidden_layers": 1}
MODELS = {
    "llama": ("llama", _DENSE),
    "tuned_llama": ("llama", _DENSE),
    # Its MLP has one whole block of FP8 and a partial one.
    "wide_llama": ("llama", _WIDE | {"intermediate_size": 160}),
    # vLLM fuses only weights that end at the edge of a block.
    "aligned_llama": (
        "llama",
        _DENSE
        | {"hidden_size": 8, "intermediate_size": 256, "num_hidden_layers": 1}
        | {"head_dim": 128, "num_attention_heads": 1, "num_key_value_heads": 1},
    ),
    "qwen3": ("qwen3", _DENSE | {"head_dim": 6, "tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", _DENSE | _MOE | {"head_dim": 6, "num_experts": 4}),
    "gpt_oss": (
        "gpt_oss",
        _WIDE
        | {"max_position_embeddings": 131072}
        | {
            "intermediate_size": 64,
            "head_dim": 8,
            "num_local_experts": 2,
            "num_experts_per_tok": 1,
        },
    ),
    # Its last layer becomes the MTP layer.
    "deepseek_v3": (
        "deepseek_v3",
        _DENSE
        | _MOE
        | {
            "num_hidden_layers": 3,
            "num_attention_heads": 2,
            "q_lora_rank": 12,
            "kv_lora_rank": 10,
            "qk_nope_head_dim": 6,
            "qk_rope_head_dim": 4,
            "v_head_dim": 7,
            "n_routed_experts": 4,
            "n_shared_experts": 1,
            "n_group": 2,
            "topk_group": 1,
            "first_k_dense_replace": 1,
        },
    ),
}
# Each adapter's lora_alpha.
ADAPTERS = {"lora": 6, "tuned_lora": 6, "rescaled_lora": 12}


def write_missing():
    """Inputs that exist are kept, since earlier releases' folders were made from them."""
    for name in (*MODELS, *ADAPTERS):
        if not (INPUTS / name).exists():
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            (_write_model if name in MODELS else _write_adapter)(name, generator)


def _randomize(tensors, generator):
    for tensor in tensors:
        tensor.detach().copy_(0.2 * torch.randn(tensor.shape, generator=generator))


def _write_model(name, generator):
    model_type, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    for key, buffer in model.named_buffers():
        if key.endswith("e_score_correction_bias"):
            buffer.data = buffer.float()
    _randomize(model.state_dict().values(), generator)
    model.save_pretrained(INPUTS / name)
    (INPUTS / name / "tokenizer_config.json").write_text('{"model_max_length": 32}\n')
    if model_type == "deepseek_v3":
        _make_last_layer_mtp(INPUTS / name, generator)


def _make_last_layer_mtp(folder, generator):
    """transformers builds no MTP layer, so its tensors are added under DeepSeek's names."""
    config = json.loads((folder / "config.json").read_text())
    last, hidden = config["num_hidden_layers"] - 1, config["hidden_size"]
    config |= {"num_hidden_layers": last, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    tensors = load_file(folder / "model.safetensors")
    shapes = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (hidden,))
    shapes["eh_proj"] = (hidden, 2 * hidden)
    added = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    _randomize(added.values(), generator)
    added["embed_tokens"] = tensors["model.embed_tokens.weight"]
    added["shared_head.head"] = tensors["lm_head.weight"]
    tensors |= {f"model.layers.{last}.{name}.weight": tensor for name, tensor in added.items()}
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})


def _write_adapter(name, generator):
    base = pretrained(INPUTS / "llama")
    base.name_or_path = base.config._name_or_path = ""  # PEFT would record this machine's path.
    config = peft.LoraConfig(r=3, lora_alpha=ADAPTERS[name], target_modules=["v_proj", "down_proj"])
    model = peft.get_peft_model(base, config)
    _randomize((each for each in model.parameters() if each.requires_grad), generator)
    model.save_pretrained(INPUTS / name)
    (INPUTS / name / "README.md").unlink()
