"""These are the specimens of Qwen4, Muse and Beam, whose layers only the bridges have."""

import json
import re
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from tests.support.zoo.specimen import (
    CHOSEN,
    HEADS,
    HYBRID,
    LAYER,
    MOE,
    NESTED_LAYER,
    QWEN_TOWER,
    SHARED,
    TOWER,
    VISUAL,
    Bridged,
    Specimen,
    axes,
    seeing,
)

# The two tables have 120 and 184 rows, so TP cuts through a part and each last part is short.
QWEN4 = (HYBRID | SHARED | axes(2, 1, 1, partial_rotary_factor=0.5)) | {
    "hc_count": 3,
    "hc_lowrank": 6,
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 20,
    "ple_conv_kernel_size": 2,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 23,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 7,
    "indexer_n_heads": 8,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 10,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
    "output_gate_type": "sigmoid",
}
_QWEN4_SEEING = seeing(QWEN4, QWEN_TOWER | {"num_position_embeddings": 4})
_QWEN4_NAMES = (
    "layers.2.ple.ple_embedding.ngram_embedding.shard_6.weight",
    "layers.2.ple.ple_embedding.layer_multipliers",
    "layers.1.self_attn.indexer.index_qk_proj.weight",
    "layers.1.attn_hyper_connection.block_inject_weight.weight",
    "hyper_connection_mixer.hc_norm.weight",
)
_MUSE = HEADS | {
    "sliding_window": 3,
    "qk_scale_factor": 1.7,
    "output_multiplier": 0.6,
    "final_logit_softcapping": 3.0,
    "post_norm_eps": 1e-3,
}
_MUSE_TOWER = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
_MUSE_TOWER |= {"pos_emb_height": 2, "pos_emb_width": 2}
_PROJECTOR = {"out_hidden_size": 64, "projector_hidden_size": 12}
_VISION = ("vision_tower", "vision_adapter", "vision_projection")
_SPARK = {"num_local_experts": 4, "moe_intermediate_size": 20, "moe_hidden_size": 12}
_SPARK |= {"routed_scaling_factor": 1.5, "residual_gate_temperature": 0.4}
_SOUND = {"patch_sizes": [2], "hidden_sizes": [4], "depths": [1], "num_hidden_layers": 1}
_BEAM = {
    "num_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "sliding_window": 3,
    "final_logit_softcapping": 3.0,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        "full_attention": None,
    },
}

# With each of these settings, a bridge's model computes something else.
_WRONG = {"layernorm_epsilon": 0.25, "rotary_base": 77}
_WRONG_QWEN4 = _WRONG | {"moe_router_topk": 3, "moe_router_pre_softmax": True}
_WRONG_WINDOWS = _WRONG | {"window_size": (4, 0), "softmax_scale": 0.9}
_WRONG_MUSE = _WRONG_WINDOWS | {"post_norm_epsilon": 0.1, "output_multiplier": 0.5}
_WRONG_MUSE |= {"final_logit_softcapping": 4.0}
_WRONG_ROUTING = {"moe_router_topk": 4, "moe_router_topk_scaling_factor": 3.0}
_WITH_EXPERTS = ((2, 1, 2), (1, 2, 1))
_PATCHES = ("gated_kernels",)
_DELTA_NET = {"gdn_kernel_backend": "torch", "deterministic_mode": True}

_QWEN4_BY_NVIDIA = Bridged(
    # It has no pipeline.
    sizes=((2, 1, 2),),
    fields=_DELTA_NET,
    patches=_PATCHES,
    wrong=_WRONG_QWEN4
    | {"qsa_indexer_budget": 6, "qsa_indexer_compress_ratio": 4, "ple_eos_token_id": 3}
    | {"linear_attention_output_gate_activation": "silu"},
)
_TABLE_BY_EP = Bridged(
    sizes=((2, 1, 2),),
    fields=_DELTA_NET
    | {"ple_embedding_sharding": "ep", "ple_freeze_ngram_embeddings": True}
    | {"expert_tensor_parallel_size": 1},
    patches=_PATCHES,
)


def add_mtp(path):
    """Adds Qwen4's one MTP layer, which transformers neither builds nor saves."""
    tensors, generator = load_file(path / "model.safetensors"), torch.Generator().manual_seed(2)
    shapes = {"pre_fc_norm_embedding.weight": (32,), "pre_fc_norm_hidden.weight": (96,)}
    shapes |= dict.fromkeys(("fc_embedding.weight", "fc_hidden.weight"), (32, 32))
    for name, tensor in tensors.items():
        if found := re.search(r"layers\.1\..*|hyper_connection_mixer.*", name):
            shapes[found[0].replace("layers.1.", "layers.0.")] = tensor.shape
    tensors |= {f"mtp.{n}": torch.randn(shape, generator=generator) for n, shape in shapes.items()}
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    config = json.loads((path / "config.json").read_text())
    config.get("text_config", config)["mtp_num_hidden_layers"] = 1
    (path / "config.json").write_text(json.dumps(config))


_QWEN4_BY_SWIFT = (
    Bridged(
        sizes=((2, 1, 2),),
        fields=_DELTA_NET,
        patches=_PATCHES,
        wrong=_WRONG_QWEN4
        | {"indexer_budget": 6, "indexer_compress_ratio": 4, "eos_token_id": 3}
        | {"output_gate_type": "silu"},
    ),
    # The harness's pipeline passes on one residual stream only.
    Bridged(
        sizes=((2, 2, 1),),
        fields=_DELTA_NET | {"mtp_num_layers": 1},
        # The bridge would give its MTP layer a table too, if the first layer had one.
        settings={"text_config": QWEN4 | {"ple_layer_ids": [3]}},
        patches=(*_PATCHES, "trained_ngrams"),
        forward=False,
        edit=add_mtp,
    ),
)


def _stack_experts(path):
    """Stacks the experts as the published files do. Their FP8 versions keep them apart."""
    tensors = load_file(path / "model.safetensors")
    for name in [name for name in tensors if name.endswith(".experts.0.down_proj.weight")]:
        module = name.removesuffix("0.down_proj.weight")
        gate, up, down = (
            torch.stack([tensors.pop(f"{module}{n}.{part}_proj.weight") for n in range(4)])
            for part in ("gate", "up", "down")
        )
        tensors |= {module + "gate_up_proj": torch.cat([gate, up], 1), module + "down_proj": down}
    save_file(tensors, path / "model.safetensors", {"format": "pt"})


def _qwen4(settings, base, bridges, **fields):
    return Specimen(
        settings,
        tuple(base + name for name in _QWEN4_NAMES),
        gap="several residual streams",
        refused="ngram_table",
        builder=None,
        bridges=bridges,
        **fields,
    )


SPECIMENS = {
    "qwen4_exp_text": _qwen4(
        QWEN4, "model.", {"megatron-bridge": (_QWEN4_BY_NVIDIA, _TABLE_BY_EP)}
    ),
    "qwen4_exp": _qwen4(
        _QWEN4_SEEING,
        "model.language_model.",
        {"megatron-bridge": _QWEN4_BY_NVIDIA, "mcore-bridge": _QWEN4_BY_SWIFT},
        towers=VISUAL,
        edit=_stack_experts,
    ),
    "qwen4_moe": _qwen4(
        _QWEN4_SEEING,
        "model.language_model.",
        {"mcore-bridge": (replace(_QWEN4_BY_SWIFT[0], alone=True), _QWEN4_BY_SWIFT[1])},
        towers=VISUAL,
        edit=_stack_experts,
    ),
    "muse_glimmer": Specimen(
        seeing(_MUSE, _MUSE_TOWER, **_PROJECTOR),
        (NESTED_LAYER + "self_attn.gate_proj.weight", "model.vision_adapter.fc1.weight"),
        towers=_VISION,
        gap="normalizes its embeddings",
        refused="more than two norms",
        builder=None,
        bridges={
            "megatron-bridge": Bridged(
                patches=_PATCHES, wrong=_WRONG_MUSE | {"no_rope_freq": [0, 0, 1, 0]}
            ),
            "mcore-bridge": Bridged(patches=_PATCHES, wrong=_WRONG_WINDOWS),
        },
    ),
    "muse_spark": Specimen(
        seeing(
            _MUSE | CHOSEN | _SPARK,
            _MUSE_TOWER,
            audio_config=_SOUND | {"out_hidden_size": 32},
            **_PROJECTOR,
        ),
        (
            NESTED_LAYER + "post_attention_residual_gate.gate",
            NESTED_LAYER + "mlp.experts.gate_up_proj",
            NESTED_LAYER + "mlp.experts.post_expert_norm.weight",
        ),
        towers=(*_VISION, "audio_tower"),
        gap="gates its residuals",
        refused="attention_residual",
        builder=None,
        bridges={
            "megatron-bridge": Bridged(
                sizes=_WITH_EXPERTS,
                fields={"expert_tensor_parallel_size": 1},
                patches=_PATCHES,
                alone=True,
                wrong=_WRONG_MUSE
                | _WRONG_ROUTING
                | {"residual_gate_temperature": 0.3, "no_rope_freq": [0] * 8},
            )
        },
    ),
    "beam": Specimen(
        HEADS | MOE | _BEAM,
        (LAYER + "self_attn.gate_bias", LAYER + "mlp.experts.7.up_proj.weight"),
        gap="by its depth",
        refused="q_gate_offset",
        builder=None,
        bridges={
            "megatron-bridge": Bridged(
                sizes=_WITH_EXPERTS,
                patches=_PATCHES,
                wrong=_WRONG_WINDOWS
                | _WRONG_ROUTING
                | {"ssmax": False, "depth_scaled_residual": False, "final_logit_softcapping": None}
                | {"moe_router_group_topk": 2, "no_rope_freq": [1, 0] * 4},
            )
        },
    ),
}
