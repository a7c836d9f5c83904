"""This module finds one expert's tensors, by their published names, in a stored stack."""

import re

from dcp_hf.catalog import Catalog
from dcp_hf.families import Architecture
from dcp_hf.layouts.transformers.classes import CandidateClasses
from dcp_hf.pieces import Expr, Stored

_ROLES = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
_ROLES |= {"w1": "gate", "w3": "up", "w2": "down"}
_EXPERT = re.compile(
    rf"(?P<module>.*\.experts)\.(?P<number>[0-9]{{1,9}})\.(?P<part>{'|'.join(_ROLES)})"
    r"\.(?P<param>weight|bias)"
)


def moe_renamed(name: str) -> str:
    """Returns the name that transformers has in memory for a tensor of a Mixtral-like MoE block."""
    return name.replace("block_sparse_moe.", "mlp.")


def stack_of(name: str, catalog: Catalog) -> str | None:
    """Returns the name of the stored stack that has an expert's tensor. It reads no header."""
    if not (match := _EXPERT.fullmatch(name)):
        return None
    projection = "down_proj" if _ROLES[match["part"]] == "down" else "gate_up_proj"
    stack = moe_renamed(f"{match['module']}.{projection}") + "_bias" * (match["param"] == "bias")
    return stack if stack in catalog.names else None


def unstacked(
    name: str, catalog: Catalog, architecture: Architecture | None, classes: CandidateClasses
) -> Expr | None:
    """Returns an expert's tensor as a part of its stack, if the stack's arrangement is known."""
    if not ((stack := stack_of(name, catalog)) and (match := _EXPERT.fullmatch(name))):
        return None
    role, number = _ROLES[match["part"]], int(match["number"])
    shape = catalog.info(stack).shape
    if not shape or number >= shape[0]:
        return None
    if architecture and f"expert_{role}" in architecture.family.roles:
        if place := architecture.place_of(name):
            place = place._replace(param=match["param"], expert=number)
            expr = architecture.tensor(f"expert_{role}", place)
            return expr if [source.name for source in expr.sources()] == [stack] else None
        return None
    if len(shape) != 3 or not (classes.likeliest and classes.likeliest.stacks_plainly(stack)):
        return None
    expert, half = Stored(stack, shape).select(0, number), shape[1] // 2
    return expert if role == "down" else expert.narrow(0, half * (role == "up"), half)
