"""Steps that all ranks of a conversion take together. Only descriptions pass between them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from dcp_hf.errors import Error
from dcp_hf.storage.options import world_size

_Result = TypeVar("_Result")


def own_rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def on_each(step: Callable[[], _Result]) -> list[_Result]:
    """Every rank's result. If the step fails on one, it fails on all."""
    if world_size() == 1:
        return [step()]
    results: list[Any] = [None] * world_size()
    try:
        result = step()
    except Exception as failure:
        cause = (
            str(failure) if isinstance(failure, Error) else f"{type(failure).__name__}: {failure}"
        )
        dist.all_gather_object(results, Error(cause))
        raise
    dist.all_gather_object(results, result)
    if others := [each for each in results if isinstance(each, Error)]:
        raise others[0]
    return results


def on_first(step: Callable[[], _Result]) -> _Result:
    results: list[Any] = on_each(lambda: None if own_rank() else step())
    first: _Result = results[0]
    return first
