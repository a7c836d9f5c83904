"""This module has the type that describes a tiny checkpoint, and settings that many share."""

from dataclasses import dataclass, field

from tests.support.models import SETTINGS


@dataclass(frozen=True)
class Bridged:
    """A `Bridged` says how `conformance/bridge_families.py` builds one of a bridge's models."""

    # The tensor, pipeline and expert-parallel sizes of each run, on as many ranks as they need.
    sizes: tuple = ((2, 1, 1), (1, 2, 1))
    # Fields to set on the model's config.
    fields: dict = field(default_factory=dict)
    # Changes to the specimen's settings, where the bridge builds only some of the family's models.
    settings: dict = field(default_factory=dict)
    # The modules of `harness` that replace GPU kernels, which each rank imports first.
    patches: tuple = ()
    # Whether the model's forward pass runs on CPUs, so that its logits can be compared.
    forward: bool = True
    # Whether to run the language model alone, where the whole model's forward pass needs images.
    text_only: bool = False
    # Whether the language model is also loaded from a checkpoint of its own `_text` type.
    alone: bool = False
    # A function that changes the specimen's folder in place, such as by adding MTP layers.
    edit: object = None
    # The ends of the names of tensors with elements that the model never uses. Where dcp-hf clears
    # those, the bridge may put anything.
    unused: tuple = ()
    # Settings, as fields of the model's config, with each of which a load must be refused.
    wrong: dict = field(default_factory=lambda: {"layernorm_epsilon": 0.25})


@dataclass(frozen=True)
class Specimen:
    settings: dict
    # Some of the names in the published checkpoints' indexes.
    published: tuple
    # Regular expressions that turn the names which transformers saves into the published ones.
    names: dict = field(default_factory=dict)
    # For a family that transformers lacks: the one that computes the same.
    like: str | None = None
    # The modules beside the language model.
    towers: tuple = ()
    # Whether the bridges build them from the checkpoint's own code, which has the stored names.
    own_towers: bool = False
    # Tensors that transformers would not write, with their shapes.
    extra: dict = field(default_factory=dict)
    # A function that changes the folder in place, to make it like a published one.
    edit: object = None
    # Words from the error of `megatron.config`, if stock megatron-core cannot express the model.
    gap: str | None = None
    # Words from its warning, if stock megatron-core differs only for some inputs.
    limit: str | None = None
    # Words from the error of `convert(to="megatron")`, if it refuses the model.
    refused: str | None = None
    # The module of `harness` whose `build` makes the Megatron model. None if only a bridge can.
    builder: str | None = "cpu_megatron"
    # Whether that model needs megatron-core 0.21.
    newer: bool = False
    # Whether it is compared with transformers only with `--all`, since a close relative always is.
    long: bool = False
    # The tensor-parallel size at which it is tested. It is 1 if megatron-core allows no other.
    tp: int = 2
    # A `Bridged` for "megatron-bridge" or "mcore-bridge", if its own model and loader are checked.
    # A tuple of them checks several kinds of model.
    bridges: dict = field(default_factory=dict)


DENSE = SETTINGS["llama"] | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
HEADS = DENSE | {"head_dim": 8}
CHOSEN = {"num_experts_per_tok": 2}
MOE = CHOSEN | {"moe_intermediate_size": 20, "num_experts": 4}
GROUPED = CHOSEN | {
    "moe_intermediate_size": 20,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "norm_topk_prob": True,
}
LATENT = DENSE | SETTINGS["deepseek_v3"]
INDEXED = LATENT | {"index_n_heads": 16, "index_head_dim": 10, "index_topk": 4}
GEMMA = HEADS | {"tie_word_embeddings": True, "sliding_window": 3, "query_pre_attn_scalar": 12}
HYBRID = HEADS | {
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
    # Narrow heads give near-zero outputs, whose norm with 1e-6 makes a last bit 4e-4 in a logit.
    "rms_norm_eps": 0.01,
}
SHARED = MOE | {"shared_expert_intermediate_size": 24}
LLAMA4 = HEADS | {
    "intermediate_size": 32,
    "intermediate_size_mlp": 48,
    "num_local_experts": 4,
    "interleave_moe_layer_step": 2,
    "no_rope_layer_interval": 3,
}
TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 2}
QWEN_TOWER = TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
CLIP_TOWER = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4}
AUDIO = {
    "d_model": 8,
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 8,
    "output_dim": 32,
    "num_mel_bins": 8,
    "downsample_hidden_size": 4,
}


def axes(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "mrope_section": list(sections), **more}}


def seeing(text, tower, **more):
    tied = text["tie_word_embeddings"]
    return {"text_config": text, "vision_config": tower, "tie_word_embeddings": tied, **more}


LAYER = "model.layers.1."
NESTED_LAYER = "model.language_model.layers.1."
SIDE_BY_SIDE = {r"^model\.language_model\.": "language_model.model.", r"^model\.(?=vi|mu)": ""}
VISUAL = ("visual",)
