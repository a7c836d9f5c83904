"""Finds a plan's tensors again in a later state dict, so that none is kept between steps.

Trainers and engines offload, reallocate and replace their parameters. A tensor that a plan kept
would pin the old memory, and be stale.
"""

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch.distributed.checkpoint.stateful import Stateful

from dcp_hf.errors import Error
from dcp_hf.layouts.detect import Path, flatten
from dcp_hf.layouts.megatron.shards import is_bookkeeping
from dcp_hf.layouts.resolved import Resolver, is_megatron
from dcp_hf.layouts.targets import Target

State = Mapping[str, object]
Items = Sequence[tuple[Path, object]]

CHANGED = (
    "{} is not what this Resharder was planned for: its names, shapes, dtypes, strides, shards or "
    "ties differ. Pass the same model's state dict at every step, or make a new Resharder."
)


class Whereabouts:
    """Where in a state dict `targets` are."""

    def __init__(self, items: Items, targets: Sequence[Target]) -> None:
        self._outline, leaves = _outline(items)
        numbers = {_memory(leaf): number for number, leaf in enumerate(leaves)}
        places = [None if each.staging else numbers.get(_memory(each)) for each in targets]
        self._places = None if None in places else [each for each in places if each is not None]

    def find(self, items: Items) -> list[Target] | None:
        """None unless the dict is as it was, and each target is simply one of its tensors."""
        if self._places is None:
            return None
        outline, leaves = _outline(items)
        return [leaves[place] for place in self._places] if outline == self._outline else None


def as_dict(state: State | None) -> dict[str, object]:
    """Empty for a rank that has no part in that side."""
    if not isinstance(state, Mapping | None):
        raise Error(
            f"Expected a state dict, not a {type(state).__name__}: pass model.state_dict(), or "
            "dcp_hf.megatron.state_dict(model)."
        )
    return {k: v.state_dict() if isinstance(v, Stateful) else v for k, v in (state or {}).items()}


def items_of(state: State) -> Items:
    return list(flatten(state))


def _memory(target: Target) -> Hashable:
    return target.identity, target.tensor.dtype


def _outline(items: Items) -> tuple[list[object], list[Target]]:
    """All that a plan depends on, and the targets themselves."""
    resolver, leaves, first = Resolver(), list[Target](), dict[Hashable, int]()
    outline: list[object] = []
    for path, value in items:
        outline.append(path)
        described = isinstance(value, torch.Tensor) or is_megatron(value)
        if not described or is_bookkeeping(path[-1], value):
            continue
        for leaf in resolver.resolve(path[-1], value).targets:
            tie = first.setdefault(_memory(leaf), len(leaves))
            outline.append((leaf.shards, leaf.slots, leaf.tensor.dtype, bool(leaf.staging), tie))
            leaves.append(leaf)
    return outline, leaves
