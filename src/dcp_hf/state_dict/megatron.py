"""This module makes the values of `dcp_hf.megatron.state_dict`, and checks that they are current.

DCP's default planner replaces whatever is not a tensor with None, so each description of a weight
travels inside a tensor subclass that has no data of its own.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch.distributed.checkpoint.planner import WriteItem

from dcp_hf.errors import Error
from dcp_hf.layouts.megatron.model import MegatronSettings, chunks_of, wrapper_chains
from dcp_hf.state_dict.envelope import Envelope
from dcp_hf.tensors.local import LocalTensor, Shard, addressable
from dcp_hf.tensors.megatron import fsdp
from dcp_hf.tensors.megatron.host_tables import HostTable, check_filled, host_table_beside
from dcp_hf.tensors.megatron.loaded_rows import loaded_rows
from dcp_hf.tensors.megatron.owners import Owner, Owners
from dcp_hf.tensors.megatron.shards import (
    check_unpadded,
    from_megatron,
    is_bookkeeping,
    is_sharded,
)
from dcp_hf.tensors.megatron_fsdp import FlatShard


@dataclass(eq=False)
class ShardedEntry:
    """A `ShardedEntry` is an entry of a sharded state dict, with the module that has its data."""

    entry: Any
    owner: Owner
    # The shape, strides and dtype that the tensor last had, with the shards that follow from them.
    # Splitting an entry anew takes longer than all the rest that a save does for it.
    _known: tuple[object, list[Shard]] | None = None
    # The same under FSDP, for the parameter's shape and this rank's elements of it.
    _held: tuple[object, tuple[range, list[Shard]]] | None = None

    def local(self) -> LocalTensor:
        """Returns the local tensor for the parameter that the module has now."""
        owner = self.owner
        if shard := fsdp.flat_shard(self.entry.key, owner.module, owner.attribute):
            return self._under_fsdp(shard)
        tensor = owner.tensor()
        parameter = getattr(owner.module, owner.attribute) if owner.view else tensor
        plain = addressable(tensor) and tensor.layout == torch.strided and not tensor.is_nested
        form = (tensor.shape, tensor.stride(), tensor.dtype) if plain else None
        if self._known and self._known[0] == form:
            rows = loaded_rows(parameter)
            return LocalTensor(self.entry.key, tensor, self._known[1], parameter, rows)
        local = from_megatron(self.entry, tensor, parameter)
        self._known = None if local.staged else (form, local.shards)
        return local

    def _under_fsdp(self, shard: FlatShard) -> LocalTensor:
        form = shard.unsharded.shape, shard.elements
        if not self._held or self._held[0] != form:
            self._held = form, fsdp.held_part(self.entry, self.owner, shard)
        return fsdp.from_flat_shard(self.entry.key, shard, *self._held[1])


class _HostTableEntry(ShardedEntry):
    """A `_HostTableEntry` stands for a table that the sharded state dict leaves out."""

    def local(self) -> LocalTensor:
        return HostTable.of(self.entry.key, self.owner.module)


class MegatronWeight(torch.Tensor):
    """A `MegatronWeight` stands for this rank's part of the whole tensor `global_name`.

    It reports the shape of the whole tensor.
    """

    global_name: str
    model_settings: MegatronSettings
    # There are several if both ends of a pipeline, each with a tied weight, share a rank.
    entries: list[ShardedEntry]
    # This is the model as the caller gave it, wrappers included.
    model: object

    # DCP asks twice of every value whether it is `Stateful`. That takes half of the time if the
    # first class in which it looks has the answer.
    state_dict = load_state_dict = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise Error(
            f"The values of dcp_hf.megatron.state_dict() stand for shards and hold no data, so "
            f"{func} cannot run on them. Pass the dict to dcp.load with an HFReader, which fills "
            "the model in place with no load_state_dict, or to dcp.save or dcp.async_save with an "
            "HFWriter and no async_stager."
        )

    def __create_write_items__(self, name: str, value: object) -> list[WriteItem]:
        return [Envelope.of(name, self)]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"MegatronWeight({self.global_name!r}, shape={tuple(self.shape)}, {self.dtype})"


def weights_of(model: object) -> dict[str, torch.Tensor]:
    """Returns a `MegatronWeight` for each whole tensor of which the model holds a part."""
    model_settings, chunks = MegatronSettings.of(model), chunks_of(model)
    if not chunks:
        raise Error("dcp_hf.megatron.state_dict takes the model or its chunks, not its config.")
    weights: dict[str, MegatronWeight] = {}
    for located in (each for chunk in chunks for each in _entries(chunk, model_settings)):
        local = located.local()
        for name, shape in {str(s.name): s.shape for s in local.shards}.items():
            if name not in weights:
                # On the meta device DCP would replace the value with a new tensor.
                weight = weights[name] = torch.Tensor._make_wrapper_subclass(
                    MegatronWeight, shape, dtype=local.tensor.dtype, device=torch.device("cpu")
                )
                weight.global_name, weight.model_settings, weight.entries = (
                    name,
                    model_settings,
                    [],
                )
                weight.model = model
            weights[name].entries.append(located)
    return dict(weights)


def _entries(chunk: Any, model_settings: MegatronSettings) -> Iterator[ShardedEntry]:
    """Yields an entry for each of a chunk's weights, under its global key."""
    with fsdp.unsharded(chunk):
        owners, entries = Owners([chunk]), chunk.sharded_state_dict(metadata=_metadata(chunk))
        entries |= _omitted_final_mix(chunk, entries)
    for key, entry in entries.items():
        if is_bookkeeping(key, entry):
            continue
        if not is_sharded(entry):
            raise Error(
                f"{key} in sharded_state_dict() is a {type(entry).__name__}, which does not "
                "say how it is sharded: have its module return a ShardedTensor."
            )
        check_unpadded(entry)
        described = replace(entry, key=model_settings.gpt_name(entry.key), data=None)
        yield ShardedEntry(described, owner := owners.find(key, entry.data))
        if table := host_table_beside(described.key, owner):
            yield _HostTableEntry(replace(described, key=table[0]), table[1])


def _omitted_final_mix(chunk: Any, entries: dict[str, Any]) -> dict[str, Any]:
    """Returns entries for the final mix of hyper-connections, where the chunk's own lack it.

    mcore-bridge adds those parameters to a block that lists only its submodules'. Like the final
    norm, they are whole on each rank.
    """
    norm = entries.get("decoder.final_layernorm.weight")
    own = getattr(getattr(chunk, "decoder", None), "_parameters", {}) if is_sharded(norm) else {}
    return {
        key: type(norm).from_rank_offsets(key, parameter, replica_id=norm.replica_id)
        for name, parameter in own.items()
        if norm and name.startswith("hc_head_") and (key := f"decoder.{name}") not in entries
    }


def _metadata(chunk: Any) -> dict[str, Any]:
    """Returns the chunk's own process group, since there may be no global parallel state."""
    group = getattr(getattr(chunk, "pg_collection", None), "dp_cp", None)
    return {} if group is None else {"dp_cp_group": group}


def check_gathered(values: Iterable[object], model: object = None) -> None:
    """Raises if Megatron's distributed optimizer has yet to gather its last step's weights.

    With `overlap_param_gather`, each replica has only its own slice of a step until then. That
    shows in the DDP wrappers: those of `model`, and those that `values` were made from. It also
    raises for a table in host memory that has never been filled.
    """
    weights = [value for value in values if isinstance(value, MegatronWeight)]
    for table in (w.entries[0] for w in weights if isinstance(w.entries[0], _HostTableEntry)):
        check_filled(table.entry.key, table.owner)
    models = {id(weight.model): weight.model for weight in weights}
    if any(
        _is_stale(wrapper)
        for each in (model, *models.values())
        if each is not None
        for chain in wrapper_chains(each)
        for wrapper in chain
    ):
        raise Error(
            "The model has overlap_param_gather set, and the weights of the last step have not "
            "been gathered yet, so stale ones would be saved. On every rank, first call "
            "start_param_sync(force_sync=True) on each DDP-wrapped chunk."
        )


def refresh_caches(values: Iterable[object], model: object = None) -> None:
    """Has the models' modules recompute what they derive from their weights for inference.

    From megatron-core 0.21, Mamba's mixer keeps such values from the time of `eval()`.
    """
    models = {id(v.model): v.model for v in values if isinstance(v, MegatronWeight)}
    chunks = (chunk for each in (model, *models.values()) for chunk in chunks_of(each))
    # With thousands of experts, this is several times as fast as `modules()`.
    modules: list[Any] = [chunk for chunk in dict.fromkeys(chunks) if not chunk.training]
    for module in modules:
        modules += filter(None, module._modules.values())
        if hasattr(type(module), "refresh_cache"):
            module.refresh_cache()


def finish_gathering(model: object) -> None:
    """Has Megatron's DDP gather the last step's weights now. All ranks must call this."""
    for wrapper in (wrapper for chain in wrapper_chains(model) for wrapper in chain):
        if _is_stale(wrapper):
            wrapper.start_param_sync(force_sync=True)


def _is_stale(wrapper: object) -> bool:
    kinds = ("bucket_groups", "expert_parallel_bucket_groups")
    return any(_pending(group) for kind in kinds for group in getattr(wrapper, kind, ()))


def _pending(group: Any) -> bool:
    """Returns whether a bucket group's parameters are stale, or are being gathered."""
    if not group.ddp_config.overlap_param_gather:
        return False
    # The cache is filled by the first reduction of gradients. Before that, replicas are equal.
    trained = any(s is not None for s in getattr(group, "cached_grad_buffer_shard_list", [True]))
    return group.param_gather_handle is not None or (trained and not group.param_gather_dispatched)
