"""This module runs transformers' weight conversions on expressions in place of data.

transformers declares how each architecture's files become parameters, as operations on tensors.
Tracing those at the level of torch's operators covers every conversion that only moves elements,
present or future, and refuses any that computes.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch

from dcp_hf.pieces import Expr, Zeros, concat, stack

aten = torch.ops.aten


class Traced(torch.Tensor):
    """`Traced` is a tensor with an expression and no data.

    An operator that does more than move elements raises `ValueError`.
    """

    expr: Expr

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(expr: Expr, dtype: torch.dtype) -> "Traced":
        traced = torch.Tensor._make_wrapper_subclass(
            Traced, expr.shape, dtype=dtype, device=torch.device("cpu")
        )
        traced.expr = expr
        return traced

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        first, *rest = args
        operands = first if isinstance(first, list | tuple) else [first]
        follow = _OPERATORS.get(func)
        if follow is None or not all(isinstance(operand, Traced) for operand in operands):
            raise ValueError(f"it computes new values with {func}")
        exprs = [operand.expr for operand in operands]
        result = follow(exprs if operands is first else exprs[0], *rest)
        if isinstance(result, list):
            return [Traced.of(expr, operands[0].dtype) for expr in result]
        return Traced.of(result, operands[0].dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({tuple(self.shape)})"


def _dim(expr: Expr, dim: int, new: int = 0) -> int:
    """Returns `dim` as a non-negative dimension of a tensor with `new` more dimensions."""
    return dim % (len(expr.shape) + new)


def _split(expr: Expr, sizes: Sequence[int], dim: int = 0) -> list[Expr]:
    if sum(sizes) != expr.shape[dim]:
        raise ValueError(f"dimension {dim} of {expr.shape} does not split into {sizes}")
    starts = accumulate(sizes, initial=0)
    return [expr.narrow(_dim(expr, dim), at, n) for at, n in zip(starts, sizes, strict=False)]


def _split_evenly(expr: Expr, size: int, dim: int = 0) -> list[Expr]:
    total = expr.shape[dim]
    return _split(expr, [min(size, total - at) for at in range(0, total, size)], dim)


def _slice(
    expr: Expr, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Expr:
    if step != 1:
        raise ValueError("it takes a slice with a step")
    kept = range(expr.shape[dim])[start:end]
    return expr.narrow(_dim(expr, dim), kept.start, len(kept))


def _view(expr: Expr, shape: Sequence[int]) -> Expr:
    return expr.reshape(torch.empty(expr.shape, device="meta").view(shape).shape)


def _squeeze(expr: Expr, dim: int) -> Expr:
    return expr.select(_dim(expr, dim), 0) if expr.shape[dim] == 1 else expr


_OPERATORS: dict[Any, Callable[..., Expr | list[Expr]]] = {
    # The load itself casts to the parameter's dtype.
    **dict.fromkeys(
        (aten.clone.default, aten.detach.default, aten.alias.default, aten._to_copy.default),
        lambda expr: expr,
    ),
    aten.cat.default: lambda parts, dim=0: concat(parts, _dim(parts[0], dim)),
    aten.stack.default: lambda parts, dim=0: stack(parts, _dim(parts[0], dim, new=1)),
    aten.split.Tensor: _split_evenly,
    aten.split_with_sizes.default: _split,
    aten.slice.Tensor: _slice,
    aten.select.int: lambda e, dim, at: e.select(_dim(e, dim), range(e.shape[dim])[at]),
    aten.squeeze.dim: _squeeze,
    aten.unsqueeze.default: lambda e, dim: e.unsqueeze(_dim(e, dim, new=1)),
    aten.view.default: _view,
    aten._unsafe_view.default: _view,
    aten.transpose.int: lambda e, a, b: e.transpose(_dim(e, a), _dim(e, b)),
    aten.permute.default: lambda e, order: e.permute([_dim(e, dim) for dim in order]),
    aten.new_zeros.default: lambda e, shape: Zeros(tuple(shape)),
}
