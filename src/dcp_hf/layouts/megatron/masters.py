"""Brings the master weights of Megatron's optimizers in line with parameters that were loaded.

A mixed-precision optimizer copies the parameters when it is built, and each step writes its copies
back over them. Without this update, the first step after a load would undo the load.
"""

import gc
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch

from dcp_hf.layouts import engine
from dcp_hf.layouts.targets import Target

# Half of the gap between neighbouring FP8 (e4m3) values, and the least one, relative to the peak.
_FP8_RELATIVE, _FP8_LEAST = 2.0**-4, 2.0**-17


def update_masters(targets: Iterable[Target]) -> None:
    """Updates the masters of the targets' parameters, if a Megatron optimizer keeps any."""
    parameters = {
        id(each): each for t in targets for each in (t.tensor, t.parameter) if each is not None
    }
    mastered: list[Any] = [each for each in parameters.values() if hasattr(each, "main_param")]
    sharded = any(getattr(each, "main_param_sharded", False) for each in mastered)
    with torch.inference_mode(False), torch.no_grad():
        for parameter in mastered:
            if not getattr(parameter, "main_param_sharded", False):
                _update(parameter.main_param, parameter, slice(None))
        for optimizer in _distributed_optimizers() if sharded else ():
            for parameter, shard in _shards(optimizer):
                if id(parameter) in parameters:
                    _update_shard(optimizer, parameter, shard)


def _shards(optimizer: Any) -> Iterator[tuple[Any, torch.Tensor]]:
    """Yields each parameter that this rank has a range of, and what the inner optimizer steps."""
    parameters = (*optimizer.model_float16_groups, *optimizer.model_fp32_groups)
    shards = (*optimizer.shard_float16_groups, *optimizer.shard_fp32_groups)
    for parameter, shard in zip(chain(*parameters), chain(*shards), strict=True):
        master = getattr(parameter, "main_param", None)
        yield parameter, shard if master is None else master


def _update_shard(optimizer: Any, parameter: torch.Tensor, shard: torch.Tensor) -> None:
    """Updates the masters for the range of the flattened parameter that this rank owns."""
    owned = optimizer._get_model_param_range_map(parameter)["param"]
    elements, inner = slice(owned.start, owned.end), optimizer.optimizer
    _update(getattr(parameter, "main_param", None), parameter, elements)
    if (offloaded := getattr(inner, "param_to_inner_param", None)) is not None:
        _update(offloaded[shard], parameter, elements)
        return
    # A precision-aware Adam may keep only the bits that bf16 lacks, which cannot undo a load.
    master = inner.state.get(shard, {}).get("master_param")
    if master is not None and master.is_floating_point():
        master = inner.get_unscaled_state(shard, "master_param")
        _update(master, parameter, elements)
        inner.set_scaled_state(shard, "master_param", master)


def _update(master: torch.Tensor | None, parameter: torch.Tensor, elements: slice) -> None:
    """Sets the master to the parameter's `elements`, unless it already rounds to them.

    Such a master is left alone because it may have just come from the optimizer's own checkpoint,
    with more bits than the parameter has.
    """
    if master is None or not master.untyped_storage().nbytes():
        return
    quantized = engine.is_engine(parameter)
    values = engine.dequantised(parameter)[0] if quantized else parameter.detach()
    values = values.reshape(-1)[elements].view_as(master).to(master.device)
    if not quantized:
        torch.where(master.to(values.dtype) == values, master, values.to(master.dtype), out=master)
    elif not torch.allclose(
        master.float(), values, rtol=_FP8_RELATIVE, atol=_FP8_LEAST * float(values.abs().max())
    ):
        master.copy_(values)


def _distributed_optimizers() -> list[Any]:
    """Finds this process's distributed optimizers.

    Only an optimizer knows which range of a parameter its master stands for, and neither the
    parameter nor the model refers to it. The garbage collector lists every object that is alive.
    """
    found = list(_alive())
    if not found and gc.get_freeze_count():
        gc.unfreeze()
        found = list(_alive())
        gc.freeze()
    return found


def _alive() -> Iterator[Any]:
    kinds = [sys.modules["megatron.core.optimizer.distrib_optimizer"].DistributedOptimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    # An instance refers to its class. One for frozen parameters alone has no ranges.
    return (
        each
        for each in gc.get_referrers(*kinds)
        if type(each) in kinds and hasattr(each, "shard_fp32_groups")
    )
