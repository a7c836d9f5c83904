"""This module has the one cast that loads, saves, conversions and syncs all use."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from dcp_hf.catalog import FLOATS, Cast, cast_between, dtype_name
from dcp_hf.errors import Error
from dcp_hf.quant.value_checks import check_later

# What an error tells the user to do if a value does not fit.
WIDEN_THE_MODEL = "give the model's tensor a wider dtype"
WIDEN_THE_FILE = "save with a wider dtype"

# Rows that lie a multiple of this many bytes apart fall into a few sets of the CPU's cache.
_CONFLICTING_STRIDE = 1024
# Those sets hold about this many rows. Transposing so many at a time is twice as fast.
_BAND_ROWS = 16
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# The tensors whose values follow one another in a vector: each one's name and number of values.
# They are gone through only for an error, and so can be given as a generator.
Names = Iterable[tuple[str, int]]


def cast_into(
    name: str | Names, values: torch.Tensor, out: torch.Tensor, shift: float, remedy: str
) -> None:
    """Sets `out` to `values + shift`, rounding once. Raises if a value does not fit its dtype.

    The error names the tensor, which is `name` or one of several `Names`, and suggests `remedy`. On
    a device it comes later if checks are being deferred, as they are within a `PinnedRing`.
    """
    given = values.dtype
    if given != out.dtype:
        # The checks compare the two tensors, and so need them on one device.
        values = values.to(out.device)
    values = _shifted(values, shift)
    _copy(values, out)
    if given != out.dtype:
        _check(
            [(name, values.numel())] if isinstance(name, str) else name, values, out, given, remedy
        )


def cast_into_each(
    names: Names, values: torch.Tensor, outs: Sequence[torch.Tensor], shift: float, remedy: str
) -> None:
    """Casts consecutive parts of a vector into the vectors `outs`, as `cast_into` would.

    They are on one device and `outs` have one dtype. Floats take a few kernels, however many parts.
    """
    given, dtype = values.dtype, outs[0].dtype
    values = _shifted(values, shift)
    if as_bytes := given == dtype and not shift:
        # CUDA's fused copy takes floats through fp32, which would change the bits of a NaN.
        values, outs = values.view(torch.uint8), [out.view(torch.uint8) for out in outs]
    parts = values.split_with_sizes([out.numel() for out in outs])
    if as_bytes or given in FLOATS:
        torch._foreach_copy_(list(outs), parts)
    else:
        # The fused kernel lacks most unsigned dtypes.
        for out, part in zip(outs, parts, strict=True):
            out.copy_(part)
    match cast_between(given, dtype):
        case Cast.ROUNDED:
            _check_largest(names, values, _Refusal(given, dtype, remedy))
        case Cast.CHECKED:
            _check(names, values, values.to(dtype), given, remedy)


class _Refusal(NamedTuple):
    """A `_Refusal` words the error for a value of dtype `given` that does not fit in `dtype`."""

    given: torch.dtype
    dtype: torch.dtype
    remedy: str

    def error(self, names: Names, index: int, value: object) -> Error:
        name = next(name for name, count in names if (index := index - count) < 0)
        return Error(
            f"{name} holds {value}, which {dtype_name(self.dtype)} "
            f"cannot represent: {self.remedy}, such as {dtype_name(self.given)}."
        )


def _shifted(values: torch.Tensor, shift: float) -> torch.Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32)) + shift if shift else values


def _check(
    names: Names, values: torch.Tensor, out: torch.Tensor, given: torch.dtype, remedy: str
) -> None:
    """Checks that `out`, which was cast from `values`, has lost none of them."""
    cast, refusal = cast_between(given, out.dtype), _Refusal(given, out.dtype, remedy)
    if cast is Cast.CHECKED:
        # Casting back shows a wrap-around, and the signs show a change of signedness.
        lost = (out.to(given) != values) | ((out.float() < 0) != (values.float() < 0))
        _check_first(names, values, lost, refusal)
    elif cast is Cast.ROUNDED and not out.is_cpu:
        _check_largest(names, values, refusal)
    # The extremes show that nothing has overflowed. Only an infinity or a NaN needs a search.
    elif cast is Cast.ROUNDED and not all(map(math.isfinite, torch.aminmax(out))):
        _check_first(names, values, values.isfinite() & ~out.isfinite(), refusal)


def _check_first(names: Names, values: torch.Tensor, lost: torch.Tensor, refusal: _Refusal) -> None:
    """Refuses the first of the values that are marked as lost, if there is one."""
    dtype, bits_dtype = values.dtype, _SIGNED[values.element_size()]

    def check(any_lost: int, index: int, bits: int) -> None:
        if any_lost:
            value = torch.tensor(bits, dtype=bits_dtype, device="cpu").view(dtype).item()
            raise refusal.error(names, index, value)

    any_lost, index = lost.reshape(-1).byte().max(0)
    # Most unsigned dtypes cannot be indexed.
    check_later(check, any_lost, index, values.view(bits_dtype).take(index))


def _check_largest(names: Names, values: torch.Tensor, refusal: _Refusal) -> None:
    """Refuses the largest finite value if it overflows. The host does not wait for the search."""
    dtype = values.dtype

    def check(index: int, value: float) -> None:
        beyond = torch.finfo(refusal.dtype).max < abs(value) < math.inf
        # A value just beyond the largest may still be rounded down to it.
        if beyond and torch.tensor(value, dtype=dtype, device="cpu").to(refusal.dtype).isinf():
            raise refusal.error(names, index, value)

    index = values.nan_to_num(0.0, 0.0, 0.0).abs_().argmax()
    check_later(check, index, values.take(index))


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
