"""This module runs the steps that all ranks of a conversion take together.

No tensor data passes between them. A step that fails on one rank raises on all of them.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from dcp_hf.errors import Error
from dcp_hf.storage.commit.workspace import Stopped
from dcp_hf.storage.options import own_rank, world_size

_Value = TypeVar("_Value")
_Result = TypeVar("_Result")


def on_each(step: Callable[[], _Result]) -> list[_Result]:
    """Runs a step on every rank, and returns all ranks' results."""
    if world_size() == 1:
        return [step()]
    results: list[Any] = [None] * world_size()
    try:
        result = step()
    except BaseException as failure:
        cause = (
            str(failure) if isinstance(failure, Error) else f"{type(failure).__name__}: {failure}"
        )
        kind = Stopped if isinstance(failure, Stopped) else Error
        dist.all_gather_object(results, kind(cause.removesuffix(": ")))
        if kind is Stopped:
            _raise_first(results)
        raise
    dist.all_gather_object(results, result)
    _raise_first(results)
    return results


def on_first(step: Callable[[], _Result]) -> _Result:
    """Runs a step on rank 0, and returns its result on every rank."""
    results: list[Any] = on_each(lambda: None if own_rank() else step())
    first: _Result = results[0]
    return first


def locally(step: Callable[[], _Result]) -> _Result:
    """Runs a step on every rank, and returns this rank's result, which is not sent."""
    results: list[_Result] = []
    on_each(lambda: results.append(step()))
    return results[0]


def through_first(value: _Value, step: Callable[[list[_Value]], list[_Result]]) -> _Result:
    """Has rank 0 turn all ranks' values into a result for each, and returns this rank's."""
    if world_size() == 1:
        return step([value])[0]
    values: list[Any] = [] if own_rank() else [None] * world_size()
    dist.gather_object(value, values or None)
    own: list[Any] = [None]
    dist.scatter_object_list(own, locally(lambda: step(values) if values else None))
    result: _Result = own[0]
    return result


def _raise_first(results: list[Any]) -> None:
    """Raises any rank's failure, and prefers a cause to a rank that was only stopped by it."""
    if failures := [result for result in results if isinstance(result, Error)]:
        raise min(failures, key=lambda result: isinstance(result, Stopped))
