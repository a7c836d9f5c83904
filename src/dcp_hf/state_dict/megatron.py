"""The values of `dcp_hf.megatron.state_dict`.

DCP's default planner replaces whatever is not a tensor with None, so each description of a weight
travels inside a tensor subclass that has no data of its own.

Sees whether Megatron's distributed optimizer has yet to hand out its last step's weights.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch.distributed.checkpoint.planner import WriteItem

from dcp_hf.errors import Error
from dcp_hf.layouts.megatron.model import MegatronSettings, chunks_of, wrapper_chains
from dcp_hf.state_dict.envelope import Envelope
from dcp_hf.tensors.local import LocalTensor
from dcp_hf.tensors.megatron.owners import Owner, Owners
from dcp_hf.tensors.megatron.shards import (
    check_unpadded,
    from_megatron,
    is_bookkeeping,
    is_sharded,
)


class Holding(NamedTuple):
    """One entry of a sharded state dict, without its data, and the place to find that."""

    entry: Any
    owner: Owner

    def local(self) -> LocalTensor:
        owner = self.owner
        return from_megatron(self.entry, owner.tensor(), getattr(owner.module, owner.attribute))


class MegatronWeight(torch.Tensor):
    """This rank's part of the whole tensor `global_name`, whose shape it reports."""

    global_name: str
    model_settings: MegatronSettings
    # More than one where both ends of a pipeline, each with its copy of a tie, share a rank.
    holdings: list[Holding]
    # As the caller gave it, wrappers included.
    model: object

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


def leaves_of(model: object) -> dict[str, torch.Tensor]:
    model_settings, chunks = MegatronSettings.of(model), chunks_of(model)
    if not chunks:
        raise Error("dcp_hf.megatron.state_dict takes the model or its chunks, not its config.")
    leaves: dict[str, MegatronWeight] = {}
    for chunk in chunks:
        entries = chunk.sharded_state_dict(metadata=_metadata(chunk))
        owners = Owners([chunk])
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
            holding = Holding(described, owners.find(key, entry.data))
            local = holding.local()
            for name, shape in {str(s.name): s.shape for s in local.shards}.items():
                if name not in leaves:
                    # On the meta device DCP would replace the leaf with a new tensor.
                    leaf = leaves[name] = torch.Tensor._make_wrapper_subclass(
                        MegatronWeight, shape, dtype=local.tensor.dtype, device=torch.device("cpu")
                    )
                    leaf.global_name, leaf.model_settings, leaf.holdings = name, model_settings, []
                    leaf.model = model
                leaves[name].holdings.append(holding)
    return dict(leaves)


def _metadata(chunk: Any) -> dict[str, Any]:
    """A model built on its own process groups has no global parallel state to fall back on."""
    group = getattr(getattr(chunk, "pg_collection", None), "dp_cp", None)
    return {} if group is None else {"dp_cp_group": group}


def check_gathered(values: Iterable[object], model: object = None) -> None:
    """With `overlap_param_gather`, each replica has only its own slice of a step until then.

    That shows in the DDP wrappers: those of `model`, and those that `values` were made from.
    """
    models = {id(v.model): v.model for v in values if isinstance(v, MegatronWeight)}
    if any(
        _pending(group)
        for each in (model, *models.values())
        if each is not None
        for chain in wrapper_chains(each)
        for wrapper in chain
        for kind in ("bucket_groups", "expert_parallel_bucket_groups")
        for group in getattr(wrapper, kind, ())
    ):
        raise Error(
            "The model has overlap_param_gather set, and the weights of the last step have not "
            "been gathered yet, so stale ones would be saved. On every rank, first call "
            "start_param_sync(force_sync=True) on each DDP-wrapped chunk."
        )


def _pending(group: Any) -> bool:
    if not group.ddp_config.overlap_param_gather:
        return False
    # The cache is filled by the first reduction of gradients. Before that, replicas are equal.
    trained = any(s is not None for s in getattr(group, "cached_grad_buffer_shard_list", [True]))
    return group.param_gather_handle is not None or (trained and not group.param_gather_dispatched)
