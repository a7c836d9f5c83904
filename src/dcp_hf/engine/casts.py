"""This module has the one cast that loads, saves, conversions and syncs all use."""

import math

import torch

from dcp_hf.catalog import Cast, cast_between, dtype_name
from dcp_hf.errors import Error

# What an error tells the user to do if a value does not fit.
WIDEN_THE_MODEL = "give the model's tensor a wider dtype"

# Rows that lie a multiple of this many bytes apart fall into a few sets of the CPU's cache.
_CONFLICTING_STRIDE = 1024
# Those sets hold about this many rows. Transposing so many at a time is twice as fast.
_BAND_ROWS = 16


def cast_into(
    name: str, values: torch.Tensor, out: torch.Tensor, shift: float, remedy: str
) -> None:
    """Sets `out` to `values + shift`, rounding once. Raises if a value does not fit its dtype.

    The error names the tensor `name` and suggests `remedy`.
    """
    given, cast = values.dtype, cast_between(values.dtype, out.dtype)
    if given != out.dtype:
        # The checks below compare the two tensors, and so need them on one device.
        values = values.to(out.device)
    if shift:
        values = values.to(torch.promote_types(given, torch.float32)) + shift
    _copy(values, out)
    if cast is Cast.ROUNDED:
        # The extremes show that nothing has overflowed. Only an infinity or a NaN needs a search.
        if all(math.isfinite(extreme) for extreme in torch.aminmax(out)):
            return
        lost = values.isfinite() & ~out.isfinite()
    elif cast is Cast.CHECKED:
        # Casting back shows a wrap-around, and the signs show a change of signedness.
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
    """Copies `values` into `out`, in bands of rows if it is a transpose that thrashes the cache."""
    for dim, size in enumerate(out.shape) if out.is_cpu and values.shape == out.shape else ():
        conflicts = not values.stride(dim) * values.element_size() % _CONFLICTING_STRIDE
        if out.stride(dim) == 1 and conflicts and _BAND_ROWS < size <= out.numel() >> 8:
            bands = zip(out.split(_BAND_ROWS, dim), values.split(_BAND_ROWS, dim), strict=True)
            for band, given in bands:
                band.copy_(given)
            return
    out.copy_(values)
