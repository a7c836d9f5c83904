"""Copies values into another dtype, and refuses those that would not survive it."""

import math

import torch

from dcp_hf.catalog import dtype_name
from dcp_hf.errors import Error
from dcp_hf.planners.dtypes import Cast, cast_between


def convert(name: str, values: torch.Tensor, out: torch.Tensor, shift: float, remedy: str) -> None:
    """Sets `out` to `values + shift`, rounding once."""
    given, cast = values.dtype, cast_between(values.dtype, out.dtype)
    if shift:
        values = values.to(torch.promote_types(given, torch.float32)) + shift
    out.copy_(values)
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
