"""This module has the families whose layers differ in their sizes, or have norms only after."""

import json
from dataclasses import replace
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from tests.support.zoo.specimen import (
    CHOSEN,
    CLIP_TOWER,
    HEADS,
    LAYER,
    MOE,
    NESTED_LAYER,
    QWEN_TOWER,
    VISUAL,
    Bridged,
    Specimen,
    seeing,
)

FULL, SLIDING = "full_attention", "sliding_attention"
_WINDOWS = {"sliding_window": 3, "layer_types": [SLIDING, FULL] * 2}

_GEMMA = (
    HEADS
    | _WINDOWS
    | {
        "tie_word_embeddings": True,
        "num_key_value_heads": 4,
        # Its scores are not divided by the head size, so with wider heads fp32 is not exact enough.
        "head_dim": 4,
        "global_head_dim": 8,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
        },
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "final_logit_softcapping": 3.0,
    }
)
# As in the two smallest published models.
GEMMA_SMALL = _GEMMA | {
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 4,
    "vocab_size_per_layer_input": 102,
}
GEMMA_MOE = _GEMMA | {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 20,
}
_GEMMA_TOWER = CLIP_TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
_GEMMA_AUDIO = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "output_proj_dims": 8,
    "subsampling_conv_channels": [4, 4],
}
_GEMMA_GAP = {"gap": "differ in their head size", "refused": "more than two norms"}

_EXAONE = HEADS | _WINDOWS
_POST_NORMS = {"gap": "a norm follows", "refused": "norms follow"}

_MIMO = (
    HEADS
    | CHOSEN
    | {
        "head_dim": 12,
        "v_head_dim": 8,
        "n_routed_experts": 4,
        "moe_intermediate_size": 20,
        "sliding_window": 3,
        "attention_value_scale": 0.7,
        # The published file has these keys, which Megatron-Bridge reads.
        "hybrid_layer_pattern": [0, 1, 1, 1],
        "moe_layer_freq": [0, 1, 1, 1],
        "swa_num_key_value_heads": 4,
        "sliding_window_size": 2,
        "layernorm_epsilon": 1e-5,
        "rope_theta": 5e6,
        "swa_rope_theta": 1e4,
        "partial_rotary_factor": 0.334,
        "scoring_func": "sigmoid",
    }
)
_MINIMAX = (
    HEADS
    | CHOSEN
    | {
        "intermediate_size": 20,
        "dense_intermediate_size": 48,
        "shared_intermediate_size": 24,
        "num_local_experts": 4,
        "swiglu_limit": 1.5,
        "rotary_dim": 4,
        "partial_rotary_factor": 0.5,
        "moe_layer_freq": [0, 1, 1, 1],
        "index_n_heads": 2,
        "index_head_dim": 6,
        "index_block_size": 8,
        "index_topk_blocks": 4,
        "layer_types": [FULL, *["indexed_attention"] * 3],
    }
)
# These are the published files' keys, which transformers reads and then replaces by its own.
STEP = {key: value for key, value in HEADS.items() if key != "num_key_value_heads"} | {
    "num_attention_heads": 4,
    "num_attention_groups": 2,
    "attention_other_setting": {
        "attention_type": SLIDING,
        "num_attention_heads": 6,
        "num_attention_groups": 2,
        "head_dim": 8,
    },
    "sliding_window": 3,
    "layer_types": [FULL, SLIDING, SLIDING, FULL],
    "rope_theta": [5e4, 100.0, 100.0, 5e4],
    "partial_rotary_factors": [0.5, 1.0, 1.0, 0.5],
    "moe_layers_enum": "1,2,3",
    "moe_num_experts": 4,
    "moe_top_k": 2,
    "moe_intermediate_size": 20,
    "share_expert_dim": 24,
    "moe_router_scaling_factor": 1.5,
    **dict.fromkeys(("use_head_wise_attn_gate", "use_qk_norm", "use_moe_router_bias"), True),
    "moe_router_activation": "sigmoid",
}


_STEP_TOWER = {
    "width": 16,
    "layers": 1,
    "heads": 2,
    "patch_size": 2,
    "image_size": 8,
    "mlp_ratio": 1.5,
}
# With megatron-core 0.21, Megatron-Bridge gives all layers one RoPE.
_STEP_WITH_ONE_ROPE = STEP | {
    "rope_theta": [5e4] * 4,
    "partial_rotary_factors": [1.0] * 4,
    "num_nextn_predict_layers": 0,
    "swiglu_limits": [0, 0, 30.0, 0],
    "swiglu_limits_shared": [0, 0, 0, 40.0],
}
_EVEN = {"vocab_size": 128}


def change(path, edit):
    """Lets `edit` change the tensors and the config of a folder."""
    tensors = {name: t.clone() for name, t in load_file(path / "model.safetensors").items()}
    config = json.loads((path / "config.json").read_text())
    edit(tensors, config)
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    (path / "config.json").write_text(json.dumps(config))


def _with_published_step_keys(path, text=STEP, *, alone=False):
    def edit(tensors, config):
        own = text | {"model_type": "step3p5", "rms_norm_eps": 1e-5}
        config |= {"text_config": own, "vision_config": _STEP_TOWER}
        if alone:
            config.clear()
            config |= own | {"architectures": ["Step3p5ForCausalLM"]}
            for name in [name for name in tensors if name.startswith(("vision_", "vit_"))]:
                del tensors[name]

    change(path, edit)


def _add_layer(tensors, block, *, attention, mlp):
    """Adds a layer with random weights, which has the attention and the MLP of two others."""
    generator = torch.Generator().manual_seed(len(tensors))
    for name, tensor in list(tensors.items()):
        if name.startswith((attention + "self_attn.", mlp + "mlp.")) or (
            name.startswith(mlp) and name.endswith("layernorm.weight")
        ):
            within = name.removeprefix(attention).removeprefix(mlp)
            tensors[block + within] = torch.randn(tensor.shape, generator=generator)
    return lambda *shape: torch.randn(shape, generator=generator)


def with_exaone_mtp(path):
    def edit(tensors, config):
        first = "model.language_model.layers.0." if "text_config" in config else "model.layers.0."
        random = _add_layer(tensors, "mtp.layers.0.", attention=first, mlp=first)
        norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        tensors |= {f"mtp.{name}.weight": random(32) for name in norms}
        tensors["mtp.fc.weight"] = random(32, 64)
        config.get("text_config", config)["num_nextn_predict_layers"] = 1

    change(path, edit)


def _add_numbered_mtp(tensors, block, final_norm):
    random = _add_layer(tensors, block, attention=LAYER, mlp="model.layers.0.")
    tensors |= {f"{block}{name}.weight": random(32) for name in ("enorm", "hnorm", final_norm)}
    tensors[block + "eh_proj.weight"] = random(32, 64)


def with_mimo_mtp(path):
    def edit(tensors, _):
        for block in ("model.mtp.layers.0.", "model.mtp.layers.1."):
            _add_numbered_mtp(tensors, block, "final_layernorm")
            norm = tensors.pop(block + "post_attention_layernorm.weight")
            tensors[block + "pre_mlp_layernorm.weight"] = norm

    change(path, edit)


def with_step_mtp(path):
    def edit(tensors, config):
        for block in ("model.layers.4.", "model.layers.5."):
            _add_numbered_mtp(tensors, block, "transformer.shared_head.norm")
            head = tensors["lm_head.weight"].clone()
            tensors[block + "transformer.shared_head.output.weight"] = head
        text = config.get("text_config", config)
        text |= {
            k: [*v, v[1], v[1]] for k, v in text.items() if isinstance(v, list) and len(v) == 4
        }
        text["num_nextn_predict_layers"] = 2

    change(path, edit)


def _bridged_step(path, *, mtp=False):
    alone = "vit_large_projector.weight" not in load_file(path / "model.safetensors")
    _with_published_step_keys(path, _STEP_WITH_ONE_ROPE | _EVEN, alone=alone)
    if mtp:
        with_step_mtp(path)


def _gemma(text, wrong, *, sizes=((2, 1, 1), (1, 2, 1)), nested=True, **fields):
    text = text | _EVEN | {"vocab_size_per_layer_input": 128}
    return Bridged(
        sizes,
        fields,
        {"text_config": text} if nested else text,
        unused=("linear_qkv.weight", "k_layernorm.weight"),
        wrong={"layernorm_epsilon": 0.25, **wrong},
    )


_ONLY_TP, _WITH_EP = ((2, 1, 1),), ((2, 1, 1), (1, 2, 2))
_WRONG_GEMMA = {"attention_k_eq_v": False, "final_logit_softcapping": 30.0}
_WRONG_DENSE = _WRONG_GEMMA | {
    "window_size": (4, 0),
    "sliding_window_rope_base": 500.0,
    "full_attention_rope_partial_factor": 0.25,
    "scale_embeddings_by_hidden_size": False,
    "softmax_scale": 0.5,
}
_WRONG_MOE = _WRONG_GEMMA | {"window_size": 4, "rotary_base": (1e4, 1e5), "moe_router_topk": 3}
_NO_TABLE = {"hidden_size_per_layer_input": 0}
_EXAONE_VL = Bridged(
    settings={"text_config": _EXAONE | _EVEN | {"model_type": "exaone4"}},
    wrong={"layernorm_epsilon": 0.25, "rotary_base": 100.0},
)
_STEP_BRIDGED = Bridged(
    _WITH_EP,
    # No release of megatron-core has `head_wise_attn_gate`.
    fields={"attention_output_gate": True},
    settings={"text_config": _STEP_WITH_ONE_ROPE | _EVEN},
    edit=_bridged_step,
    wrong={
        "rotary_base": 100.0,
        "swiglu_limits_shared": [0] * 6,
        "moe_router_topk_scaling_factor": 1.0,
        "sliding_attention_setting": {
            "window_size": [3, 0],
            "num_attention_heads": 6,
            "num_query_groups": 2,
            "kv_channels": 8,
        },
    },
)
_STEP_SPECIMEN = {
    "settings": seeing(STEP, _STEP_TOWER),
    "gap": "by one number",
    "refused": "by one number",
    "builder": None,
    "bridges": {
        "megatron-bridge": (
            _STEP_BRIDGED,
            replace(
                _STEP_BRIDGED, sizes=_ONLY_TP, edit=partial(_bridged_step, mtp=True), forward=False
            ),
        )
    },
}
_STEP_NAMES = (LAYER + "moe.gate_proj.weight", LAYER + "self_attn.g_proj.weight")

SPECIMENS = {
    "gemma4_text": Specimen(
        GEMMA_SMALL,
        (LAYER + "layer_scalar", LAYER + "self_attn.k_norm.weight"),
        # Published files have these, although the layer reuses another layer's keys and values.
        extra={
            f"model.layers.{layer}.self_attn.k_norm.weight": (width,)
            for layer, width in ((2, 4), (3, 8))
        }
        | {f"model.layers.2.self_attn.{each}_proj.weight": (16, 32) for each in "kv"},
        builder=None,
        bridges={
            "megatron-bridge": _gemma(
                GEMMA_SMALL,
                _WRONG_DENSE | {"num_kv_shared_layers": 1},
                sizes=_ONLY_TP,
                nested=False,
            )
        },
        **_GEMMA_GAP,
    ),
    "gemma4": Specimen(
        seeing(GEMMA_MOE, _GEMMA_TOWER, audio_config=_GEMMA_AUDIO),
        ("model.audio_tower.output_proj.bias", NESTED_LAYER + "layer_scalar"),
        towers=("vision_tower", "embed_vision", "audio_tower", "embed_audio"),
        builder=None,
        bridges={
            "megatron-bridge": (
                # The bridge gives the norm after attention this epsilon, whatever the config's is.
                _gemma(GEMMA_MOE | {"rms_norm_eps": 1e-5}, _WRONG_MOE, sizes=_WITH_EP),
                _gemma(_GEMMA | _NO_TABLE, {}, sizes=_ONLY_TP),
            ),
            "mcore-bridge": (
                _gemma(GEMMA_MOE, {"moe_router_topk": 3, "window_size": (4, 0)}, sizes=_WITH_EP),
                # With 1e-6, transformers' own logits are 1e-4 from those that it gives in fp64.
                _gemma(
                    GEMMA_SMALL | {"rms_norm_eps": 0.01}, {"softmax_scale": 0.5}, sizes=_ONLY_TP
                ),
            ),
        },
        **_GEMMA_GAP,
    ),
    "gemma4_unified": Specimen(
        seeing(
            _GEMMA,
            {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8},
            audio_config={"audio_embed_dim": 8},
        ),
        (
            "model.vision_embedder.patch_dense.weight",
            "model.embed_vision.embedding_projection.weight",
        ),
        towers=("embed_vision", "vision_embedder", "embed_audio"),
        builder=None,
        # The bridge reads two keys that the published file has, and transformers' class does not.
        bridges={"mcore-bridge": _gemma(_GEMMA | _NO_TABLE | {"enable_moe_block": False}, {})},
        **_GEMMA_GAP,
    ),
    "exaone4": Specimen(
        _EXAONE,
        (LAYER + "post_feedforward_layernorm.weight",),
        builder=None,
        bridges={
            "megatron-bridge": Bridged(wrong={"no_rope_freq": [0] * 4, "window_size": (4, 0)})
        },
        **_POST_NORMS,
    ),
    "exaone4_5": Specimen(
        seeing(
            _EXAONE | {"model_type": "exaone4"},
            QWEN_TOWER | {"num_heads": 4, "num_key_value_heads": 2, "fullatt_block_indexes": [1]},
        ),
        (NESTED_LAYER + "post_feedforward_layernorm.weight", "model.visual.blocks.1.attn.qkv.bias"),
        towers=VISUAL,
        builder=None,
        bridges={
            "megatron-bridge": (
                _EXAONE_VL,
                # The bridge's forward pass gives MTP layers no positions.
                replace(_EXAONE_VL, sizes=_ONLY_TP, edit=with_exaone_mtp, forward=False),
            )
        },
        **_POST_NORMS,
    ),
    "exaone_moe": Specimen(
        _EXAONE | MOE | {"num_shared_experts": 2},
        (LAYER + "mlp.e_score_correction_bias", LAYER + "mlp.experts.3.up_proj.weight"),
        bridges={
            "megatron-bridge": Bridged(
                _WITH_EP,
                edit=with_exaone_mtp,
                wrong={"sliding_windows": [4, 0, 4, 0], "moe_router_topk_scaling_factor": 1.0},
            )
        },
    ),
    "mimo_v2_flash": Specimen(
        _MIMO,
        (LAYER + "self_attn.attention_sink_bias", LAYER + "mlp.gate.e_score_correction_bias"),
        gap="value heads",
        refused="value heads",
        builder=None,
        bridges={
            "megatron-bridge": Bridged(
                _WITH_EP,
                # Megatron-Bridge takes `sliding_window_size` for one token less than transformers.
                fields={"window_size": 3},
                edit=with_mimo_mtp,
                wrong={"window_size": 2, "rotary_base": (500, 5e6), "attention_value_scale": None},
            )
        },
    ),
    "minimax_m3_vl": Specimen(
        seeing(_MINIMAX, CLIP_TOWER | {"hidden_size": 24}, projector_hidden_size=8),
        (
            "language_model.model.layers.1.self_attn.index_q_proj.weight",
            "language_model.model.layers.1.block_sparse_moe.experts.3.w3.weight",
            "patch_merge_mlp.linear_1.weight",
        ),
        towers=("vision_tower", "multi_modal_projector", "patch_merge_mlp"),
        limit="indexer lets",
        refused="block_index_k",
        builder=None,
        bridges={
            "megatron-bridge": Bridged(
                _WITH_EP,
                {"seq_length": 32, "lightning_indexer_layers": [1, 2, 3]},
                wrong={"seq_length": 33, "activation_func_clamp_value": 7.0, "rotary_percent": 1.0},
            )
        },
    ),
    "step3p5": Specimen(
        published=_STEP_NAMES,
        like="step3p7",
        edit=partial(_with_published_step_keys, alone=True),
        **_STEP_SPECIMEN,
    ),
    "step3p7": Specimen(
        published=(*_STEP_NAMES, "vit_large_projector.weight"),
        towers=("vision_model", "vit_large_projector"),
        edit=_with_published_step_keys,
        **_STEP_SPECIMEN,
    ),
}
