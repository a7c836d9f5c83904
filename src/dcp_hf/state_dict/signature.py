"""This module finds a plan's tensors in a later state dict, so that a plan need not keep them.

Trainers and engines offload, reallocate and replace their parameters. A tensor that a plan kept
would pin the old memory, and be stale.
"""

from collections.abc import Hashable, Iterable, Sequence

import torch

from dcp_hf.layouts.megatron.model import chunks_of
from dcp_hf.state_dict.values import Path, Resolved, Resolver, is_megatron
from dcp_hf.tensors.local import LocalTensor, LocalTensors
from dcp_hf.tensors.megatron.owners import Owners
from dcp_hf.tensors.megatron.shards import is_bookkeeping, is_sharded

Items = Sequence[tuple[Path, object]]


class Signature:
    """A `Signature` describes a state dict. Its `form` is all that a plan depends on.

    The form holds no tensor, so it can be cached. A raw Megatron dict is checked to be the memory
    of `model`, as planning would check it.
    """

    def __init__(self, items: Items, model: object = None) -> None:
        self.form: list[object] = []
        self.leaves: list[LocalTensor] = []
        self._places: dict[Hashable, int] = {}
        chunks = [] if model is None else chunks_of(model)
        resolver, owners = Resolver(), Owners(chunks) if chunks else None
        for path, value in items:
            self.form.append(path)
            described = isinstance(value, torch.Tensor | Resolved) or is_megatron(value)
            if not described or is_bookkeeping(path[-1], value):
                continue
            resolved = resolver.resolve(path[-1], value)
            self.form.append((resolved.megatron, resolved.model_settings, resolved.global_name))
            for leaf in resolved.local_tensors:
                if owners and is_sharded(value):
                    owners.find(path[-1], leaf.tensor)
                tie = self._places.setdefault(_memory(leaf), len(self.leaves))
                self.form.append((leaf.shards, leaf.slots, leaf.tensor.dtype, leaf.staged, tie))
                self.leaves.append(leaf)

    def places(self, local_tensors: Iterable[LocalTensor]) -> list[int] | None:
        """Returns each tensor's index in `leaves`, or None unless all are the dict's own."""
        places = [-1 if t.staged else self._places.get(_memory(t), -1) for t in local_tensors]
        return None if -1 in places else places

    def tensors_at(self, places: Iterable[int]) -> LocalTensors:
        """Returns this state dict's tensors for the `places` of an earlier one of equal form."""
        return LocalTensors(self.leaves[place] for place in places)


def _memory(local: LocalTensor) -> Hashable:
    return local.identity, local.tensor.dtype
