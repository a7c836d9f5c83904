"""This module declares Falcon-H1, whose layers add a Mamba-2 mixer's output to attention's."""

from dcp_hf.errors import Error
from dcp_hf.families.building_blocks import gated_mlp, norm
from dcp_hf.families.builtin.llama import LLAMA
from dcp_hf.families.family import MAMBA_CONVOLUTION, MAMBA_INPUTS, MLP, QKVO, roles_if
from dcp_hf.families.mamba import MAMBA, mamba_mixer
from dcp_hf.model_config import Sizes, setting

_SCALED = ("embedding", "lm_head", "key", "attention_in", "attention_out", "ssm_in", "ssm_out")
_expansion = setting("mamba_expand")
_mamba_width = setting("mamba_d_ssm", default=lambda s: _expansion(s) * s.hidden)


def _mamba_head_dim(sizes: Sizes) -> int:
    size, left = divmod(_mamba_width(sizes), sizes.mamba_heads)
    if left or sizes.config.get("mamba_d_head", "auto") not in ("auto", size):
        raise Error(
            "config.json's mamba_d_ssm is not mamba_n_heads times mamba_d_head: restore the "
            "model's own config.json."
        )
    return size


FALCON_H1 = LLAMA.derive(
    "falcon_h1",
    "FalconH1",
    sizes={
        "mamba_heads": setting("mamba_n_heads"),
        "mamba_head_dim": _mamba_head_dim,
        "mamba_groups": setting("mamba_n_groups"),
        "mamba_state": setting("mamba_d_state"),
        "kernel": setting("mamba_d_conv"),
    },
    roles={
        "final_norm": norm("{base}final_layernorm"),
        "mlp_norm": norm("{block}pre_ff_layernorm"),
        **gated_mlp("", "{block}feed_forward.", lambda s: s.ffn),
        **mamba_mixer("{block}mamba."),
    },
    defaults={
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "mamba_d_ssm": 1024,
        "mamba_expand": 2,
        "mamba_n_groups": 1,
        "mamba_d_conv": 4,
        "mamba_conv_bias": True,
        "mamba_norm_before_gate": True,
        **{f"{name}_multiplier": 1.0 for name in _SCALED},
        "mlp_multipliers": [1.0] * 2,
        "ssm_multipliers": [1.0] * 5,
    },
    attention=lambda s, layer: (
        *QKVO,
        *MAMBA,
        *["mamba_norm"] * bool(s.config.get("mamba_rms_norm")),
    ),
    biased=roles_if(
        attention_bias=QKVO,
        mlp_bias=MLP,
        mamba_conv_bias=MAMBA_CONVOLUTION,
        mamba_proj_bias=MAMBA_INPUTS,
        projectors_bias=("mamba_out",),
    ),
)
