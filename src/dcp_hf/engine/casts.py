"""Copies values into another dtype, and refuses those that would not survive it."""

import math

import torch

from dcp_hf.catalog import Cast, cast_between, dtype_name
from dcp_hf.errors import Error

# Rows that lie a multiple of this many bytes apart fall into a few sets of the CPU's cache, which
# hold about a band of them. Transposing a band at a time is then twice as fast.
_CONFLICTING, _BAND = 1024, 16


def convert(name: str, values: torch.Tensor, out: torch.Tensor, shift: float, remedy: str) -> None:
    """Sets `out` to `values + shift`, rounding once."""
    given, cast = values.dtype, cast_between(values.dtype, out.dtype)
    if shift:
        values = values.to(torch.promote_types(given, torch.float32)) + shift
    _copy(values, out)
    if cast is Cast.ROUNDED:
        # Two numbers vouch for the usual block; only one with an infinity or a NaN is searched.
        if all(math.isfinite(extreme) for extreme in torch.aminmax(out)):
            return
        lost = values.isfinite() & ~out.isfinite()
    elif cast is Cast.CHECKED:
        # Converting back shows a wrap-around; the signs show a change of signedness.
        lost = (out.to(given) != values) | ((out.double() < 0) != (values.double() < 0))
    else:
        return
    if lost.any():
        value = values.reshape(-1)[int(lost.reshape(-1).byte().argmax())].item()
        raise Error(
            f"{name} holds {value}, which {dtype_name(out.dtype)} cannot represent: {remedy}, "
            f"such as {dtype_name(given)}."
        )


def _copy(values: torch.Tensor, out: torch.Tensor) -> None:
    for dim, size in enumerate(out.shape) if out.is_cpu and values.shape == out.shape else ():
        apart = values.stride(dim) * values.element_size()
        if out.stride(dim) == 1 and not apart % _CONFLICTING and _BAND < size <= out.numel() >> 8:
            for band, given in zip(out.split(_BAND, dim), values.split(_BAND, dim), strict=True):
                band.copy_(given)
            return
    out.copy_(values)
