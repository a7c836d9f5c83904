"""This module declares Nemotron-H, which is also the type of the Nemotron 3 models.

Each of its layers is a norm and one `mixer`: Mamba-2, attention, an MLP or a mixture of experts.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.families.building_blocks import (
    STRICT_HEAD_DIM,
    STRICT_KV_HEADS,
    Roles,
    mtp_roles,
    norm,
    one_of,
    router,
    router_bias,
)
from dcp_hf.families.builtin.llama import LLAMA
from dcp_hf.families.family import (
    MAMBA_CONVOLUTION,
    MAMBA_INPUTS,
    QKVO,
    Prefixes,
    Weight,
    never,
    roles_if,
)
from dcp_hf.families.mamba import MAMBA, mamba_mixer
from dcp_hf.model_config import Size, Sizes, setting

MIXER = "{block}mixer."
_LATENT = ("latent_down", "latent_up")
# Configs give the kinds of layers as a list of names, or as a string of these symbols.
_SYMBOLS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "M"),
    **dict.fromkeys(("*", "attention", "full_attention"), "*"),
    **dict.fromkeys(("-", "mlp"), "-"),
    **dict.fromkeys(("E", "moe"), "E"),
}


def _layers(sizes: Sizes, prefix: str = "") -> tuple[str, Sequence[Any]]:
    """Returns the key that gives the kinds of layers, and its value. MTP's have a `prefix`."""
    names, pattern = prefix + "layers_block_type", prefix + "hybrid_override_pattern"
    if listed := sizes.listed(names):
        return names, listed
    if (symbols := sizes.config.get(pattern)) and isinstance(symbols, str):
        return pattern, symbols
    raise Error(f"config.json does not set {names} or {pattern}: restore the model's own file.")


def _symbol(sizes: Sizes, layer: int) -> str:
    """Returns the kind of a layer. Those within MTP layers are numbered on from the decoder's."""
    in_mtp = layer >= sizes.layers
    key, kinds = _layers(sizes, "mtp_" * in_mtp)
    kind = kinds[(layer - sizes.layers) % len(kinds)]
    if not isinstance(kind, str) or kind not in _SYMBOLS:
        raise Error(
            f"config.json has {kind!r} in {key}, but a layer must be one of "
            f"{', '.join(_SYMBOLS)}: correct the file."
        )
    return _SYMBOLS[kind]


def _ungated_mlp(
    role_prefix: str,
    names: tuple[str, str],
    width: Size,
    hidden: Size = lambda s: s.hidden,
    **options: Any,
) -> Roles:
    up, down = (MIXER + name for name in names)
    return {
        f"{role_prefix}up": Weight(up, lambda s: (width(s), hidden(s)), **options),
        f"{role_prefix}down": Weight(down, lambda s: (hidden(s), width(s)), **options),
    }


def ungated_experts(up: str, down: str, **options: Any) -> Roles:
    """Returns the roles of the routed experts, given their tensors' names after `experts.`."""
    names = ("experts." + up, "experts." + down)
    return _ungated_mlp(
        "expert_", names, lambda s: s.expert_ffn, lambda s: s.expert_hidden, **options
    )


_MODULES = ("up_proj.{param}", "down_proj.{param}")
EXPERTS = one_of(
    ungated_experts(*("{expert}." + name for name in _MODULES)),
    ungated_experts("up_proj", "down_proj", stacked=True),
)
_EMBEDDING = LLAMA.roles["embedding"]

# A family with no role for a gate has ungated MLPs, so most of Llama's roles must not be inherited.
_HEADS_ONLY = replace(LLAMA, roles={role: LLAMA.roles[role] for role in ("head", "score")})

NEMOTRON_H = _HEADS_ONLY.derive(
    "nemotron_h",
    "NemotronH",
    sizes={
        **STRICT_KV_HEADS,
        **STRICT_HEAD_DIM,
        "layers": lambda s: len(_layers(s)[1]),
        "mtp_span": lambda s: len(_layers(s, "mtp_")[1]),
        "mamba_heads": setting("mamba_num_heads"),
        "mamba_head_dim": setting("mamba_head_dim"),
        "mamba_groups": setting("mamba_n_groups", "n_groups"),
        "mamba_state": setting("ssm_state_size"),
        "kernel": setting("mamba_d_conv", "conv_kernel"),
        "experts": setting("n_routed_experts"),
        "expert_ffn": setting("moe_intermediate_size"),
        "expert_hidden": setting("moe_latent_size", default=lambda s: s.hidden),
        "shared_ffn": setting("moe_shared_expert_intermediate_size"),
    },
    roles={
        # Some releases of transformers 5 saved the second name.
        "embedding": replace(
            _EMBEDDING,
            name="{base}embeddings.{param}",
            otherwise=replace(_EMBEDDING, name="{base}embedding.{param}"),
        ),
        "final_norm": norm("{base}norm_f"),
        **dict.fromkeys(("attention_norm", "mlp_norm"), norm("{block}norm")),
        **{r: replace(LLAMA.roles[r], name=MIXER + r + "_proj.{param}") for r in QKVO},
        **mamba_mixer(MIXER),
        **_ungated_mlp("", _MODULES, lambda s: s.ffn),
        **router(MIXER + "gate"),
        **router_bias(MIXER + "gate"),
        **EXPERTS,
        **_ungated_mlp(
            "shared_",
            ("shared_experts.up_proj.{param}", "shared_experts.down_proj.{param}"),
            lambda s: s.shared_ffn,
        ),
        "latent_down": Weight(
            MIXER + "fc1_latent_proj.{param}", lambda s: (s.expert_hidden, s.hidden)
        ),
        "latent_up": Weight(
            MIXER + "fc2_latent_proj.{param}", lambda s: (s.hidden, s.expert_hidden)
        ),
        **mtp_roles("{block}enorm", "{block}hnorm", "{block}eh_proj", "{block}final_layernorm"),
    },
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "mamba_hidden_act": "silu",
        "hidden_act": "relu2",
        "rms_norm_eps": 1e-5,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "mtp_hybrid_override_pattern": "*E",
    },
    constants={"scoring_func": "sigmoid", "group_scores": 2},
    spellings={
        "rms_norm_eps": ("layer_norm_epsilon",),
        "hidden_act": ("mlp_hidden_act",),
        "use_conv_bias": ("mamba_conv_bias", "use_conv_bias"),
        "time_step_limit": ("mamba_dt_limit", "time_step_limit"),
    },
    prefixes=(Prefixes("backbone."), Prefixes("model."), Prefixes("")),
    irregular=True,
    mtp_block="{top}mtp.layers.{layer}.",
    attention=lambda s, layer: {"M": (*MAMBA, "mamba_norm"), "*": QKVO}.get(_symbol(s, layer), ()),
    dense_mlp=lambda s, layer: ("up", "down") if _symbol(s, layer) == "-" else (),
    beside_experts=lambda s: (
        *("router_bias", "shared_up", "shared_down"),
        *(() if s.config.get("moe_latent_size") is None else _LATENT),
    ),
    routed=lambda s, layer: _symbol(s, layer) == "E",
    rotated=never,
    biased=roles_if(
        use_conv_bias=MAMBA_CONVOLUTION,
        use_bias=(*MAMBA_INPUTS, "mamba_out"),
        mlp_bias=("up", "down", "shared_up", "shared_down", *_LATENT),
    ),
)
