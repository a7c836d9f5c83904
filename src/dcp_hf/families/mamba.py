"""This module declares the tensors of Mamba-2's mixer, which several families share.

They need the sizes `mamba_heads`, `mamba_head_dim`, `mamba_groups`, `mamba_state` and `kernel`.
"""

from dcp_hf.families.building_blocks import Roles, norm
from dcp_hf.families.family import MAMBA_CONVOLUTION, MAMBA_INPUTS, Weight, fused
from dcp_hf.model_config import Sizes
from dcp_hf.pieces import Shape

_BY_HEAD = {"mamba_decay": "A_log", "mamba_step": "dt_bias", "mamba_skip": "D"}
# The roles of a mixer, except for "mamba_norm", which some models lack.
MAMBA = (*MAMBA_INPUTS, *MAMBA_CONVOLUTION, *_BY_HEAD, "mamba_out")


def _width(sizes: Sizes) -> int:
    return sizes.mamba_heads * sizes.mamba_head_dim


def _convolved(sizes: Sizes) -> Shape:
    return (_width(sizes), *(sizes.mamba_groups * sizes.mamba_state,) * 2)


def head_scalars(module: str) -> Roles:
    """Returns the roles of the parameters that have one value for each head."""
    return {
        role: Weight(module + name, lambda s: (s.mamba_heads,)) for role, name in _BY_HEAD.items()
    }


def mamba_mixer(module: str) -> Roles:
    """Returns the roles of the mixer whose tensors' names start with `module`."""
    return {
        **fused(
            module + "in_proj.{param}",
            MAMBA_INPUTS,
            lambda s: (_width(s), *_convolved(s), s.mamba_heads),
        ),
        **fused(
            module + "conv1d.{param}",
            MAMBA_CONVOLUTION,
            _convolved,
            columns=lambda s: (1, s.kernel),
        ),
        **head_scalars(module),
        "mamba_norm": norm(module + "norm", _width),
        "mamba_out": Weight(module + "out_proj.{param}", lambda s: (s.hidden, _width(s))),
    }
