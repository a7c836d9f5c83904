"""This module lets your own code add families and layouts.

A *family* says what a `model_type` calls its tensors. Derive it from the nearest built-in one:

    from dcp_hf import extend

    MINE = extend.family("llama").derive(
        "mine",
        "Mine",
        roles={"o": extend.Weight("{block}self_attn.out.{param}", lambda s: (s.hidden, s.hidden))},
    )
    extend.register_family(MINE)

A *layout* says how a model arranges them. It is a function that serves both load and save:

    def mine(name, checkpoint):
        if match := re.fullmatch(r"blocks\\.(\\d+)\\.qkv", name):
            return extend.concat([checkpoint.tensor(role, int(match[1])) for role in "qkv"], 0)

    dcp.load(state, storage_reader=HFReader(path), planner=HFLoadPlanner(layout=mine))

Packages can offer either through the entry-point groups `dcp_hf.families` and `dcp_hf.layouts`.
"""

from dcp_hf.families.family import Family, Prefixes, Weight, fused
from dcp_hf.families.registry import family
from dcp_hf.families.registry import register as register_family
from dcp_hf.families.wrapper import wrapper
from dcp_hf.layouts.custom import Checkpoint
from dcp_hf.layouts.custom import register as register_layout
from dcp_hf.model_config import setting
from dcp_hf.pieces import Expr, concat, stack

__all__ = [
    "Checkpoint",
    "Expr",
    "Family",
    "Prefixes",
    "Weight",
    "concat",
    "family",
    "fused",
    "register_family",
    "register_layout",
    "setting",
    "stack",
    "wrapper",
]
