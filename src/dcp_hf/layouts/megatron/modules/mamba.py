"""This module has the rules for Mamba-2's mixer.

TP gives each rank whole groups of heads, so its rows are not one run of the stored tensor. The
sharded state dict therefore has `in_proj` and `conv1d` in sections, which are each split evenly.
"""

from dcp_hf.families.family import MAMBA_CONVOLUTION, MAMBA_INPUTS
from dcp_hf.layouts.megatron.modules.rule import Rule, Setting, linear, norm

_SECTIONS = ("z", "x", "B", "C", "dt")


def _mixer(module: str) -> tuple[Rule, ...]:
    return (
        linear(
            module + "in_proj",
            *MAMBA_INPUTS,
            tp_dim=0,
            folded_norm="attention_norm",
            sections=_SECTIONS,
        ),
        Rule(module + "conv1d.{}", MAMBA_CONVOLUTION, tp_dim=0, sections=_SECTIONS[1:4]),
        Rule(module + "A_log", ("mamba_decay",), tp_dim=0),
        Rule(module + "dt_bias", ("mamba_step",), tp_dim=0),
        Rule(module + "D", ("mamba_skip",), tp_dim=0),
        # This norm is never zero-centered, whatever the model's config says.
        Rule(module + "norm.{}", ("mamba_norm",), tp_dim=0),
        linear(module + "out_proj", "mamba_out", tp_dim=1),
    )


STOCK_LAYER = _mixer("mixer.")
# A layer's norm is `norm` where it is not folded. Megatron-Bridge's Falcon-H1 has `mamba_mixer`.
LAYER = (
    *STOCK_LAYER,
    norm("norm", "attention_norm")._replace(only_with=("mamba_x",)),
    *_mixer("mamba_mixer."),
)

# Megatron-Bridge's Falcon-H1 has these fields, under the names that they have in config.json.
_MULTIPLIERS = (
    *("embedding_multiplier", "lm_head_multiplier", "key_multiplier", "mlp_multipliers"),
    *("attention_in_multiplier", "attention_out_multiplier"),
    *("ssm_in_multiplier", "ssm_out_multiplier", "ssm_multipliers"),
)
SETTINGS = tuple(Setting(name, name) for name in _MULTIPLIERS)
