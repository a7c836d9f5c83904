"""This module writes a tiny checkpoint of each family, with published names and random weights.

transformers writes the tensors and computes the logits. Where it saves a model that was built from
a config under other names than the published, `names` corrects them.
"""

import json
import re
from dataclasses import dataclass, field

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.deepseek_v2 import modeling_deepseek_v2
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa

from tests.support.models import SETTINGS, TOKENS, Saved, randomize

_DENSE = SETTINGS["llama"] | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_HEADS = _DENSE | {"head_dim": 8}
_CHOSEN = {"num_experts_per_tok": 2}
_MOE = _CHOSEN | {"moe_intermediate_size": 20, "num_experts": 4}
_GROUPED = _CHOSEN | {
    "moe_intermediate_size": 20,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "norm_topk_prob": True,
}
_LATENT = _DENSE | SETTINGS["deepseek_v3"]
_INDEXED = _LATENT | {"index_n_heads": 16, "index_head_dim": 10, "index_topk": 4}
_GEMMA = _HEADS | {"tie_word_embeddings": True, "sliding_window": 3, "query_pre_attn_scalar": 12}
_HYBRID = _HEADS | {
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
    # Narrow heads give near-zero outputs, whose norm with 1e-6 makes a last bit 4e-4 in a logit.
    "rms_norm_eps": 0.01,
}
_SHARED = _MOE | {"shared_expert_intermediate_size": 24}
_LLAMA4 = _HEADS | {
    "intermediate_size": 32,
    "intermediate_size_mlp": 48,
    "num_local_experts": 4,
    "interleave_moe_layer_step": 2,
    "no_rope_layer_interval": 3,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 2}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
_CLIP_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4}
_AUDIO = {
    "d_model": 8,
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 8,
    "output_dim": 32,
    "num_mel_bins": 8,
    "downsample_hidden_size": 4,
}


def _axes(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "mrope_section": list(sections), **more}}


def _seeing(text, tower, **more):
    tied = text["tie_word_embeddings"]
    return {"text_config": text, "vision_config": tower, "tie_word_embeddings": tied, **more}


@dataclass(frozen=True)
class Specimen:
    settings: dict
    # Some of the names in the published checkpoints' indexes.
    published: tuple
    names: dict = field(default_factory=dict)
    # For a family that transformers lacks: the one that computes the same.
    like: str | None = None
    # The modules beside the language model.
    towers: tuple = ()
    # Tensors that transformers would not write, with their shapes.
    extra: dict = field(default_factory=dict)


_L = "model.layers.1."
_NESTED = "model.language_model.layers.1."
_SIDE_BY_SIDE = {r"^model\.language_model\.": "language_model.model.", r"^model\.(?=vi|mu)": ""}
_VISUAL = ("visual",)

ZOO = {
    "gemma2": Specimen(
        _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        (_L + "pre_feedforward_layernorm.weight",),
    ),
    "gemma3_text": Specimen(
        _GEMMA | {"sliding_window_pattern": 3}, (_L + "self_attn.q_norm.weight",)
    ),
    "gemma3": Specimen(
        _seeing(_GEMMA | {"sliding_window_pattern": 2}, _CLIP_TOWER, mm_tokens_per_image=1),
        (
            "language_model.model.layers.1.mlp.up_proj.weight",
            "vision_tower.vision_model.post_layernorm.weight",
        ),
        _SIDE_BY_SIDE | {r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model."},
        towers=("vision_tower", "multi_modal_projector"),
    ),
    "phi3": Specimen(
        _DENSE | {"sliding_window": 5},
        (_L + "self_attn.qkv_proj.weight", _L + "mlp.gate_up_proj.weight"),
    ),
    "glm4": Specimen(
        _HEADS, (_L + "post_self_attn_layernorm.weight", _L + "self_attn.k_proj.bias")
    ),
    "ernie4_5": Specimen(_HEADS | {"tie_word_embeddings": True}, (_L + "mlp.up_proj.weight",)),
    "mixtral": Specimen(
        _DENSE | _CHOSEN | {"num_local_experts": 4}, (_L + "block_sparse_moe.experts.3.w3.weight",)
    ),
    "qwen2_moe": Specimen(
        _DENSE | _SHARED | {"mlp_only_layers": [2]}, (_L + "mlp.shared_expert_gate.weight",)
    ),
    "olmoe": Specimen(
        _DENSE | _CHOSEN | {"num_experts": 4}, (_L + "mlp.experts.3.up_proj.weight",)
    ),
    "glm4_moe": Specimen(
        _HEADS | _GROUPED | {"use_qk_norm": True, "attention_bias": True},
        (_L + "mlp.gate.e_score_correction_bias", _L + "mlp.shared_experts.up_proj.weight"),
    ),
    "ernie4_5_moe": Specimen(
        _DENSE | {"moe_intermediate_size": 20, "moe_num_experts": 4, "moe_k": 2},
        (_L + "mlp.moe_statics.e_score_correction_bias",),
        extra={"model.mtp_linear_proj.0.weight": (32, 64)},
    ),
    "dots1": Specimen(
        _DENSE | _GROUPED | {"sliding_window": 3, "max_window_layers": 2},
        (_L + "self_attn.k_norm.weight", _L + "mlp.experts.7.down_proj.weight"),
    ),
    "minimax_m2": Specimen(
        _HEADS
        | _CHOSEN
        | {"num_local_experts": 4, "rotary_dim": 4}
        | {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
        (_L + "block_sparse_moe.e_score_correction_bias", _L + "block_sparse_moe.gate.weight"),
    ),
    "llama4_text": Specimen(_LLAMA4, (_L + "feed_forward.experts.gate_up_proj",)),
    "llama4": Specimen(
        _seeing(
            _LLAMA4 | {"use_qk_norm": False},
            _CLIP_TOWER
            | {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8},
        ),
        (
            "language_model.model.layers.1.feed_forward.router.weight",
            "language_model.lm_head.weight",
        ),
        towers=("vision_model", "multi_modal_projector"),
    ),
    "gpt_oss": Specimen(
        _HEADS
        | _CHOSEN
        | {
            "intermediate_size": 32,
            "num_local_experts": 4,
            "sliding_window": 3,
            "swiglu_limit": 7.0,
        },
        (_L + "self_attn.sinks", _L + "mlp.experts.gate_up_proj_bias", _L + "mlp.router.bias"),
    ),
    "deepseek_v2": Specimen(
        _LATENT
        | {"n_group": 4, "topk_group": 2, "topk_method": "group_limited_greedy"}
        | {"norm_topk_prob": False, "routed_scaling_factor": 2.0},
        (_L + "self_attn.kv_a_proj_with_mqa.weight",),
    ),
    "kimi_k2": Specimen(
        _LATENT | {"n_group": 1},
        (_L + "self_attn.q_a_proj.weight",),
        like="deepseek_v3",
        extra={_L + "self_attn.rotary_emb.inv_freq": (2,)},
    ),
    "glm4_moe_lite": Specimen(
        _LATENT | {"rms_norm_eps": 1e-6}, (_L + "self_attn.q_b_proj.weight",)
    ),
    "deepseek_v32": Specimen(_INDEXED, (_L + "self_attn.indexer.k_norm.bias",)),
    "glm_moe_dsa": Specimen(
        _INDEXED | {"rms_norm_eps": 1e-6}, (_L + "self_attn.indexer.wq_b.weight",)
    ),
    "qwen3_next": Specimen(
        _HYBRID | _SHARED,
        ("model.layers.0.linear_attn.in_proj_qkvz.weight", _L + "mlp.experts.3.gate_proj.weight"),
    ),
    "qwen3_5_text": Specimen(_HYBRID, ()),
    "qwen3_5": Specimen(
        _seeing(_HYBRID | _axes(1, 1, 0), _QWEN_TOWER | {"num_position_embeddings": 4}),
        (
            "model.language_model.layers.0.linear_attn.in_proj_z.weight",
            "model.visual.pos_embed.weight",
        ),
        towers=_VISUAL,
    ),
    "qwen3_5_moe": Specimen(
        _seeing(_HYBRID | _SHARED | _axes(1, 1, 0), _QWEN_TOWER | {"num_position_embeddings": 4}),
        (_NESTED + "mlp.experts.gate_up_proj",),
        towers=_VISUAL,
    ),
    "qwen2_5_vl": Specimen(
        _seeing(
            _DENSE | {"num_attention_heads": 4} | _axes(2, 1, 1),
            _QWEN_TOWER | {"fullatt_block_indexes": [1]},
        ),
        (_L + "self_attn.q_proj.bias", "visual.blocks.1.attn.qkv.weight"),
        {r"^model\.language_model\.": "model.", r"^model\.visual\.": "visual."},
        towers=_VISUAL,
    ),
    "qwen3_vl": Specimen(
        _seeing(_HEADS | _axes(2, 1, 1) | {"tie_word_embeddings": True}, _QWEN3_TOWER),
        (_NESTED + "self_attn.q_norm.weight", "model.visual.deepstack_merger_list.0.norm.weight"),
        towers=_VISUAL,
    ),
    "qwen3_vl_moe": Specimen(
        _seeing(_HEADS | _MOE | _axes(2, 1, 1), _QWEN3_TOWER),
        (_NESTED + "mlp.experts.down_proj",),
        towers=_VISUAL,
    ),
    "qwen3_omni_moe": Specimen(
        {
            "thinker_config": _seeing(
                _HEADS | _MOE | _axes(2, 1, 1), _QWEN3_TOWER, audio_config=_AUDIO
            ),
            "enable_audio_output": False,
        },
        ("thinker.model.layers.1.mlp.experts.3.up_proj.weight", "thinker.lm_head.weight"),
        towers=("visual", "audio_tower"),
        extra={"talker.codec_head.weight": (8, 4), "code2wav.code_embedding.weight": (8, 4)},
    ),
    "glm4v_moe": Specimen(
        _seeing(
            _HEADS | _GROUPED | {"head_dim": 16} | _axes(2, 1, 1, partial_rotary_factor=0.5),
            _QWEN_TOWER | {"image_size": 4},
        ),
        (_NESTED + "mlp.experts.7.up_proj.weight", "model.visual.post_layernorm.weight"),
        towers=_VISUAL,
    ),
    "kimi_vl": Specimen(
        _LATENT | {"q_lora_rank": None, "n_group": 1},
        ("language_model.model.layers.1.self_attn.q_proj.weight", "language_model.lm_head.weight"),
        {r"^(?=model|lm_head)": "language_model."},
        like="deepseek_v3",
        towers=("vision_tower", "multi_modal_projector"),
        extra={
            "vision_tower.final_layernorm.weight": (16,),
            "multi_modal_projector.linear_1.weight": (8, 16),
        },
    ),
}
# The families that the installed transformers is too old to build. A test that names one skips.
TOO_NEW = {f for f, each in ZOO.items() if (each.like or f) not in transformers.CONFIG_MAPPING}
# Without this function, transformers pairs GLM-5's rotated channels otherwise than its makers do.
if not hasattr(modeling_glm_moe_dsa, "apply_rotary_pos_emb_interleave"):
    TOO_NEW.add("glm_moe_dsa")
ZOO = {family: each for family, each in ZOO.items() if family not in TOO_NEW}
# transformers 5.9 reads this attribute for routing by groups, and forgets to set it.
modeling_deepseek_v2.DeepseekV2Moe.num_experts = _LATENT["n_routed_experts"]


def model_class(kind):
    auto = transformers.models.auto.modeling_auto
    kind = getattr(kind, "model_type", kind)
    names = (auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    return getattr(transformers, next(each[kind] for each in names if kind in each))


def logits_of(model, **inputs):
    with torch.no_grad():
        return getattr(model, "thinker", model)(input_ids=TOKENS, use_cache=False, **inputs).logits


def save(path, family, **changes):
    if family in TOO_NEW:
        pytest.skip(f"transformers {transformers.__version__} cannot compute {family}")
    specimen = ZOO[family]
    settings = json.loads(json.dumps(specimen.settings | changes))
    config = transformers.AutoConfig.for_model(specimen.like or family, **settings)
    model = randomize(model_class(config)._from_config(config, attn_implementation="eager"))
    model.save_pretrained(path, save_original_format=family != "qwen3_5_moe")

    tensors, generator = {}, torch.Generator().manual_seed(1)
    for name, tensor in load_file(path / "model.safetensors").items():
        for pattern, replacement in specimen.names.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor.clone()
    tensors |= {n: torch.randn(shape, generator=generator) for n, shape in specimen.extra.items()}
    assert tensors.keys() >= set(specimen.published), sorted(tensors)
    save_file(tensors, path / "model.safetensors", {"format": "pt"})

    if specimen.like:
        stated = json.loads((path / "config.json").read_text()) | {"model_type": family}
        if specimen.towers:
            outer = {"model_type": family, "architectures": ["KimiVLForConditionalGeneration"]}
            stated = outer | {"text_config": stated, "tie_word_embeddings": False}
        (path / "config.json").write_text(json.dumps(stated))
    return Saved(path, config, model.state_dict(), logits_of(model))
