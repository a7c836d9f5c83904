"""Sees whether Megatron's distributed optimizer has yet to hand out its last step's weights."""

from collections.abc import Iterable
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.layouts.megatron.leaves import MegatronWeight
from dcp_hf.layouts.megatron.traits import nests_of


def check_gathered(values: Iterable[object], model: object = None) -> None:
    """With `overlap_param_gather`, each replica has only its own slice of a step until then.

    That shows in the DDP wrappers: those of `model`, and those that `values` were made from.
    """
    models = {id(v.model): v.model for v in values if isinstance(v, MegatronWeight)}
    if any(
        _pending(group)
        for each in (model, *models.values())
        for nest in nests_of(each)
        for wrapper in nest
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
