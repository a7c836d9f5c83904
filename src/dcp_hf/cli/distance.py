"""This module measures how far two tensors of any dtypes are apart."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

# A step has this many elements, so that their float64 copies stay in the CPU's cache. It is also
# the most that torch casts without waking its own threads, which costs more than it gains here.
_STEP = 1 << 15
# Multiples of this are exact in float64 up to 2**65, beyond any difference of 64-bit integers.
_COARSE = 1 << 12

_Floats = NDArray[np.float64]


class Distance(NamedTuple):
    """A `Distance` is the number of elements that differ, and the largest absolute difference."""

    differing: int = 0
    # This is exact for integers. It is NaN if one tensor has a NaN where the other has a number.
    largest: float = 0


def distance(tiles: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Distance:
    """Returns the distance between two tensors that are given as pairs of flat tiles.

    Elements of one dtype differ if their bytes do, and elements of two dtypes if their values do.
    Any two NaNs count as having the same value.
    """
    differing, largest = Distance()
    for first, second in tiles:
        same_dtype = first.dtype == second.dtype
        if same_dtype:
            count = int(np.count_nonzero(_bits(first) != _bits(second)))
            if not count:
                continue
            differing += count
        for a, b in zip(first.split(_STEP), second.split(_STEP), strict=True):
            with np.errstate(invalid="ignore", over="ignore"):
                differences, most = _measure(a, b)
            if not same_dtype:
                differing += int(np.count_nonzero(differences))
            if most > largest or math.isnan(most):
                largest = most
    return Distance(differing, largest)


def _bits(tile: torch.Tensor) -> NDArray[Any]:
    """Returns a tile's elements as unsigned integers of the same size."""
    return tile.view(torch.uint8).numpy().view(f"u{tile.itemsize}")


def _measure(a: torch.Tensor, b: torch.Tensor) -> tuple[_Floats, float]:
    """Returns the absolute differences, which are zero only for equal values, and the largest."""
    if a.is_complex() or b.is_complex():
        parts = ((x.real, x.imag) if x.is_complex() else (x, torch.zeros(len(x))) for x in (a, b))
        real, imaginary = (_measure(*pair)[0] for pair in zip(*parts, strict=True))
        # hypot would let an infinity hide a NaN.
        differences = np.where(np.isnan(real + imaginary), np.nan, np.hypot(real, imaginary))
        return differences, float(differences.max())

    integers = not (a.is_floating_point() or b.is_floating_point())
    wide = any(tile.dtype in (torch.int64, torch.uint64) for tile in (a, b))
    (x, x_rest), (y, y_rest) = (_split(t) if wide else (t.double().numpy(), 0.0) for t in (a, b))
    coarse, rest = x - y, x_rest - y_rest
    signed = coarse + rest if wide else coarse
    differences = np.abs(signed)
    if np.isnan(most := differences.max()):
        differences[(np.isinf(x) & (x == y)) | (np.isnan(x) & np.isnan(y))] = 0
        most = differences.max()
    if integers and wide:
        # Rounding keeps the order, so the largest is among those that round to `most`.
        rounded_off = ((coarse - signed) + rest) * np.sign(signed)
        return differences, int(most) + int(rounded_off[differences == most].max())
    return differences, int(most) if integers else float(most)


def _split(tile: torch.Tensor) -> tuple[_Floats, _Floats | float]:
    """Returns two float64 terms that add up to the values, as one cannot hold all of int64."""
    if tile.is_floating_point():
        return tile.double().numpy(), 0.0
    whole = (tile if tile.dtype == torch.uint64 else tile.long()).numpy()
    rest = np.fmod(whole, _COARSE)
    return (whole - rest).astype(np.float64), rest.astype(np.float64)
