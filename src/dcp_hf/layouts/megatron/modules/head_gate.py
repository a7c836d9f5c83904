"""This module has the rule for attention that gates each head by one number, as Step-3.5's does."""

from collections.abc import Sequence

from dcp_hf.families.family import QKV
from dcp_hf.layouts.megatron.arrangements import RoleTensors, by_query_group, interleave
from dcp_hf.layouts.megatron.modules.rule import ATTENTION, linear
from dcp_hf.pieces import Expr, concat, stack


def _with_head_gates(tensors: RoleTensors, roles: Sequence[str]) -> Expr:
    """Puts the gates after all the other rows, or repeats each for every channel of its head.

    The second is how Megatron-Bridge makes do with `attention_output_gate`. Training lets the
    repeats diverge, and a save then refuses them.
    """
    query, key, value, gates = (tensors[role] for role in roles)
    if tensors.row_order.gates_last:
        return concat([by_query_group(tensors, QKV), gates], 0)
    repeated = stack([gates] * tensors.sizes.head_dim, 1).flatten(0, 1)
    return interleave([query, repeated, key, value], tensors.sizes.kv_heads)


LAYER = (
    linear(
        ATTENTION + "linear_qkv",
        *QKV,
        "head_gate",
        tp_dim=0,
        arrange=_with_head_gates,
        folded_norm="attention_norm",
    ),
)
