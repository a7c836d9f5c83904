"""This module keeps DoRA's untrained magnitudes in step with base weights that are being loaded.

A magnitude starts as the norms of its base weight's rows, so that a new adapter changes nothing.
If the model was wrapped before it had its weights, those are the norms of other values.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.errors import Error, listing
from dcp_hf.lora.model_adapters import LayerSettings, ModelAdapters
from dcp_hf.lora.selection import NamedShard
from dcp_hf.pieces import Shape, Window, contiguous_strides
from dcp_hf.state_dict.detect import Group
from dcp_hf.tensors.local import LocalTensor, StagedTensor, writable
from dcp_hf.tensors.megatron.masters import update_masters

_UNDERIVABLE = (
    "These DoRA magnitudes were taken from the present base weights, and cannot be derived from "
    "new ones. Pass HFLoadPlanner(model=model) and the whole state dict. For a convolution, packed "
    "weights or an orthogonal initialization, load the base weights before wrapping the model:"
)

_Norms = Callable[[], torch.Tensor]


@dataclass(frozen=True, eq=False, kw_only=True)
class _WholeRows(StagedTensor):
    """A `_WholeRows` reads rows of which the rank holds only parts, and keeps just their norms."""

    shape: Shape
    input_dim: int
    norms: torch.Tensor

    @property
    def shapes(self) -> list[Shape]:
        return [self.shape]

    def read(self) -> list[torch.Tensor]:
        return [self.tensor.new_zeros(self.shape)]

    def write(self, buffers: list[torch.Tensor]) -> None:
        self.norms.copy_(_norms(buffers[0], self.input_dim))


def derive_magnitudes(
    groups: Sequence[Group],
    shards: Sequence[NamedShard],
    adapters: ModelAdapters,
    rename: Callable[[str], str],
    was_loaded: Callable[[LocalTensor], bool],
) -> None:
    """Has the load of `groups` set the magnitudes of each adapter that proves to be untrained.

    `shards` are those of the whole state dict. A magnitude that `was_loaded` from an adapter's file
    is left alone.
    """
    weights = {named.name.base: named for named in shards if named.name.kind == "base"}
    filled = {local.identity: (group, local) for group in groups for local in group.local_tensors}
    by_adapter = defaultdict[str | None, list[NamedShard]](list)
    for named in shards:
        if named.name.kind == "M" and not was_loaded(named.local):
            by_adapter[named.name.adapter].append(named)

    underivable = []
    for adapter, magnitudes in by_adapter.items():
        settings, updates = adapters.by_owner(adapter, rename), {}
        # Neither factor starts as zeros then, so nothing shows whether they have been trained.
        orthogonal = (
            adapters.configs.get(adapter or "", {}).get("init_lora_weights") == "orthogonal"
        )
        for magnitude in magnitudes:
            weight = weights.get(f"{magnitude.name.base}.weight")
            target = weight and filled.get(weight.local.identity)
            layer = None if orthogonal else settings.get(magnitude.name.owner)
            if not (layer and target and (norms := _norms_after_load(magnitude, layer, *target))):
                underivable.append(magnitude.name.owner)
            else:
                updates[magnitude.local] = norms
        zeros = [n.local for n in shards if n.name.adapter == adapter and _starts_as_zeros(n)]
        if updates:
            groups[0].after_load.append(partial(_set_if_untrained, updates, zeros))
    if underivable:
        raise Error(listing(_UNDERIVABLE, underivable))


def _norms_after_load(
    magnitude: NamedShard, layer: LayerSettings, group: Group, weight: LocalTensor
) -> _Norms | None:
    """Returns what gives the local magnitudes' values, or None if nothing can."""
    values, input_dim = weight.tensor, 0 if layer.transposed else 1
    if values.dim() != 2 or values.dtype not in FLOATS or len(magnitude.shard.shape) != 1:
        return None
    if not magnitude.shard.windows:
        return lambda: values.new_empty(0)
    # Megatron-Bridge takes the norms of whatever rows and columns the rank holds.
    if weight.parameter is not None:
        fits = len(values) == len(magnitude.local.tensor)
        return partial(_norms, values, 1) if fits else None

    shard, ((rows,),) = weight.shards[0], (window.bounds for window in magnitude.shard.windows)
    inputs = range(shard.shape[input_dim])
    box = (inputs, rows) if layer.transposed else (rows, inputs)
    if [window.bounds for window in shard.windows] == [box]:
        return partial(_norms, values, input_dim)
    shape = tuple(map(len, box))
    windows = Window.box([span.start for span in box], shape, contiguous_strides(shape))
    norms = values.new_empty(len(rows), dtype=torch.float32)
    own = weight.label, values.new_empty(1), [shard._replace(windows=windows)]
    group.local_tensors.append(_WholeRows(*own, shape=shape, input_dim=input_dim, norms=norms))
    return lambda: norms


def _norms(values: torch.Tensor, input_dim: int) -> torch.Tensor:
    precise = values.detach().to(torch.promote_types(values.dtype, torch.float32))
    norms: torch.Tensor = torch.linalg.vector_norm(precise, dim=input_dim)
    return norms


def _starts_as_zeros(factor: NamedShard) -> bool:
    return factor.name.kind == ("A" if ".lora_embedding_" in factor.name.stored else "B")


def _set_if_untrained(updates: Mapping[LocalTensor, _Norms], zeros: Sequence[LocalTensor]) -> None:
    trained = any(factor.tensor.any() for factor in zeros)
    # A magnitude that is not finite was taken from garbage, however the factors started.
    stale = [each for each in updates if not (trained and each.tensor.isfinite().all())]
    for magnitude in stale:
        with writable(magnitude.tensor):
            magnitude.tensor.copy_(updates[magnitude]())
    update_masters(stale)
