"""Saves a tiny model of any transformers class, and builds an empty one to load it into."""

import copy

import pytest
import torch
import transformers

from dcp_hf import HFLoadPlanner
from tests.support import models
from tests.support.loading import load

# Each applies to the configs that have such a setting.
_TINY = {
    **dict.fromkeys(("hidden_size", "d_model", "embed_dim", "out_hidden_size"), 32),
    **dict.fromkeys(("intermediate_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"), 48),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "num_decoder_layers", "depth"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_key_value_heads"), 2),
    **dict.fromkeys(("num_attention_heads", "num_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    # Above ten, so that experts sorted as text would be out of order.
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 11),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"), 8),
    "vocab_size": models.VOCAB,
    "unpadded_vocab_size": models.VOCAB - 4,
    "head_dim": 8,
    "moe_intermediate_size": 20,
    "num_experts_per_tok": 2,
}


def tiny_settings(config):
    defaults = config.to_dict()
    settings = {key: size for key, size in _TINY.items() if key in defaults}
    settings |= {key: 0 for key in defaults if key.endswith("_token_id")}
    for key in config.sub_configs:
        if part := getattr(config, key):
            settings[key] = tiny_settings(part) | {"model_type": part.model_type}
    return settings


def save(path, class_name, **overrides):
    """Saves a tiny model of that class with every weight random, and returns it."""
    if (cls := getattr(transformers, class_name, None)) is None:
        pytest.skip(f"transformers {transformers.__version__} has no {class_name}")
    settings = tiny_settings(cls.config_class())
    for key, value in overrides.items():
        settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    model = models.randomize(cls(cls.config_class(**settings)))
    model.save_pretrained(path)
    return model


TIED = {"tie_word_embeddings": True}


def on_meta(config, cls=transformers.AutoModelForCausalLM, **options):
    with torch.device("meta"):
        build = getattr(cls, "from_config", None) or cls._from_config
        return build(copy.deepcopy(config), **options).eval()


def emptied(model, garbage=1e30):
    for tensor in (*model.to_empty(device="cpu").parameters(), *model.buffers()):
        local = getattr(tensor, "_local_tensor", tensor).data
        local.fill_(garbage if local.is_floating_point() else 7)
    return model


def fill(model, path, **options):
    return load(model.state_dict(), path, HFLoadPlanner(model=model, **options))
