"""This module takes in the state dicts of a sync, which the caller passes anew at each step."""

from collections.abc import Mapping

from torch.distributed.checkpoint.stateful import Stateful

from dcp_hf.errors import Error
from dcp_hf.state_dict.signature import Items
from dcp_hf.state_dict.values import flatten

State = Mapping[str, object]

CHANGED = (
    "{} is not what this Resharder was planned for: its names, shapes, dtypes, strides, shards or "
    "ties differ. Pass the same model's state dict at every step, or make a new Resharder."
)


def as_dict(state: State | None) -> dict[str, object]:
    """Returns the state with its `Stateful` values expanded, or an empty dict for None."""
    if not isinstance(state, Mapping | None):
        raise Error(
            f"Expected a state dict, not a {type(state).__name__}: pass model.state_dict(), or "
            "dcp_hf.megatron.state_dict(model)."
        )
    return {k: v.state_dict() if isinstance(v, Stateful) else v for k, v in (state or {}).items()}


def items_of(state: State) -> Items:
    """Returns the leaves of a nested state dict, each with its path."""
    return list(flatten(state))
