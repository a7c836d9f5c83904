"""Builds a small model of any type that transformers generates text with, from its default config.

Widths are whole blocks of 128, as in published models.
"""

import copy
import re

import pytest
import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto

from dcp_hf.layouts.transformers.classes import _modeling_module, _would_fetch

CLASSES = {
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
}
UNBUILT = {
    **dict.fromkeys(("fast_vlm", "gemma3n", "perception_lm"), "its tower needs timm and Pillow"),
    **dict.fromkeys(("gemma4_assistant", "musicgen", "musicgen_melody"), "it has no defaults"),
    **dict.fromkeys(
        ("apertus1p5", "fun_asr_nano", "granite4_vision", "inkling_mm_model"),
        "its tower stays large",
    ),
    **dict.fromkeys(("kyutai_speech_to_text", "vibevoice_asr"), "its codec stays large"),
    "qwen2_5_omni": "it needs a file of speakers, and its thinker is a type of its own",
    "dots3_note": "its layers' own settings do not shrink, unlike those of dots3_note_text",
}
_MAX_VALUES = 130_000_000
_DEPTH = re.compile(r"(?:^|_)(?:num_hidden_layers|n_layers?|num_layers|depth|coder_layers)$")
# The first pattern that a setting's name matches gives its value.
_SIZES = {
    r"vocab_size": 256,
    r"qk_[nr]ope_head_dim": 32,
    r"kv_lora_rank": 64,
    r"(?:mamba_n|mamba_num|^num)_heads$": 4,
    r"(?:head_dim|head_size|d_head|d_kv|kv_channels)$": 64,
    r"(?:^|_)heads?$|^num_heads_|_heads_per_|^num_query_groups": 2,
    r"per_tok|(?<!index_)top_?k$|^moe_k$|top_k_": 2,
    r"shared_experts?$|^n_groups?$|topk_group|first_k_dense|num_dense_layers|start_index": 1,
    r"(?:_experts|expert_num)$": 4,
    r"intermediate|ffn_dim|ffn_hidden|d_ff|dff$|n_inner|d_inner|mlp_dim|ff_dim": 256,
    r"hidden_size|hidden_dim|d_model|embed_dim|n_embd|emb_dim|embedding_(?:size|dim)|_rank$": 128,
    r"^dim$|_width$|proj\w*_dim$|output_dim$|latent_size$": 128,
    r"max_position_embeddings|n_positions": 128,
}
_UNSET = {"head_dim": 64, "num_key_value_heads": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_UNSET |= {"num_experts_per_tok": 2}


def _text(**changes):
    return {"text_config": changes}


_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_COMPASS = {"rope_parameters": {"full_attention": _ROPE}}
_QWEN4 = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 64}
_QWEN4 |= {"indexer_budget": 16, "indexer_compress_ratio": 4}
_TOKENS = {"vocabulary_map": {"<image>": 5}}
# These types' defaults are incomplete, or do not survive the rules above.
_CHANGES = {
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "chameleon": _TOKENS,
    "cohere_compass": _text(**_COMPASS),
    "cohere_compass_text": _COMPASS,
    "cosmos3_edge": _text(head_dim=128),
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": _text(mlp_layer_types=["dense", "sparse"]),
    "diffusion_gemma": _text(num_experts=4, top_k_experts=2, moe_intermediate_size=128),
    "emu3": _TOKENS | {"vq_config": {"base_channels": 32}},
    "ernie4_5_vl_moe": _text(head_dim=128, num_attention_heads=1, num_key_value_heads=1),
    "falcon_h1": {"mamba_d_ssm": 256},
    "gemma3n_text": {"intermediate_size": 256},
    "hy_v4_vl": _text(qk_rope_head_dim=64),
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen4_exp": _text(**_QWEN4),
    "qwen4_exp_text": _QWEN4,
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [64, 64]},
}
_CHANGES["mistral_large4"] = _text(kv_source_layers=[0, 1, 2, 3, 3])


def _shrunk(settings, cls, *, shallow):
    depths = [value for key, value in settings.items() if _DEPTH.search(key)]
    lists = {
        key: value
        for key, value in settings.items()
        if isinstance(value, list | tuple)
        and (len(value) in depths or key.endswith(("layer_types", "block_type")))
    }
    # One layer of each kind is kept, and the last.
    kinds = [tuple(map(str, layer)) for layer in zip(*lists.values(), strict=False)]
    kept = sorted({*sorted(map(kinds.index, set(kinds)))[:4], len(kinds) - 1}) if kinds else [0, 1]
    small = {}
    for key, value in settings.items():
        if key in cls.sub_configs and isinstance(value, dict):
            part = cls.sub_configs[key]
            if part is transformers.AutoConfig or part is transformers.PreTrainedConfig:
                part = transformers.CONFIG_MAPPING[value["model_type"]]
            value = _shrunk(value, part, shallow=shallow)
        elif key == "per_layer_config" and value and kinds and shallow:
            by_number = {int(layer): own for layer, own in value.items()}
            value = {
                at: _shrunk(by_number[layer], cls, shallow=True)
                for at, layer in enumerate(kept)
                if layer in by_number
            }
        elif key in lists and kinds and shallow:
            value = [value[layer] for layer in kept]
        elif key.endswith(("token_id", "token_index")) and isinstance(value, int):
            value = min(value, 255)
        elif value is None and key in _UNSET:
            value = _UNSET[key]
        elif type(value) is int and value > 1:
            size = next((size for name, size in _SIZES.items() if re.search(name, key)), value)
            value = (len(kept) if shallow else value) if _DEPTH.search(key) else size
        small[key] = value
    return small


def _merged(settings, changes):
    nested = {
        key: _merged(settings[key], value)
        for key, value in changes.items()
        if isinstance(value, dict) and isinstance(settings.get(key), dict)
    }
    return settings | changes | nested


def _small_config(cls, config_class, changes, *, shallow):
    settings = _shrunk(config_class().to_dict(), config_class, shallow=shallow)
    config = config_class.from_dict(_merged(settings, changes))
    with torch.device("meta"):
        model = cls._from_config(copy.deepcopy(config))
    if model.num_parameters() > _MAX_VALUES:
        name, largest = max(model.named_parameters(), key=lambda each: each[1].numel())
        raise ValueError(f"it is too large: {name} is {tuple(largest.shape)}")
    return config


def small_model(model_type, **changes):
    """Returns the model with every weight random, or raises if its defaults give no small one."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    if _would_fetch(_modeling_module(config_class)):
        pytest.skip("it downloads a kernel")
    cls = getattr(transformers, CLASSES[model_type])
    changes = _CHANGES.get(model_type, {}) | changes
    try:
        config = _small_config(cls, config_class, changes, shallow=True)
    # Many configs name layers by their numbers.
    except Exception:
        config = _small_config(cls, config_class, changes, shallow=False)
    with no_init_weights():
        model = cls._from_config(config, dtype=torch.float32)
    model.tie_weights()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.named_parameters():
        if tensor.is_floating_point():
            tensor.data.uniform_(-0.15, 0.15, generator=generator).add_("norm" in name)
    return model.eval()
