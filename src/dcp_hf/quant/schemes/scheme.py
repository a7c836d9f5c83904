"""What a quantized format has to say, and the checks of shapes and dtypes that all share."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from dcp_hf.catalog import FLOATS, Catalog, TensorInfo, dtype_name
from dcp_hf.errors import Error
from dcp_hf.pieces import Shape
from dcp_hf.quant.weights import (
    EXPONENTS,
    BlockShape,
    Operand,
    Packing,
    Quantized,
    clamped,
    grid_of,
    span_of,
)

SCALES = (*FLOATS, *EXPONENTS)
# What calibrates activations and the KV cache. It has no bearing on a weight's values.
ACTIVATIONS = (
    *(".input_scale", ".input_zero_point", ".input_global_scale", ".input_scale_ub"),
    *(".activation_scale", "_activation_scale", ".qscale_act", ".output_scale"),
    *(f".{kind}_scale" for kind in ("q", "k", "v", "kv", "prob")),
    *(f".{kind}_zero_point" for kind in ("q", "k", "v", "output")),
)


class Refused(Exception):
    """Completes "config.json describes a checkpoint quantized with ..."."""


class Members:
    """One weight's stored tensors, by suffix. The suffix of the weight's own name is empty."""

    def __init__(self, catalog: Catalog, name: str, names: Mapping[str, str]) -> None:
        self.catalog, self.name, self.names = catalog, name, names

    def __contains__(self, suffix: str) -> bool:
        return suffix in self.names

    def info(self, suffix: str, dtypes: Sequence[torch.dtype], dims: int = 0) -> TensorInfo:
        """Of a tensor that has to be there, with at least `dims` dimensions."""
        if suffix not in self.names:
            present = next(iter(self.names.values()))
            raise self.misfit(f"it has {present}, but no {suffix.lstrip('._') or 'codes'}")
        info = self.catalog.info(self.names[suffix])
        if info.dtype not in dtypes or len(info.shape) < dims:
            found = f"{dtype_name(info.dtype)} of shape {info.shape}"
            raise self.misfit(f"{self.names[suffix]} cannot be {found}")
        return info

    def grid(
        self,
        suffix: str,
        shape: Shape,
        cells: Iterable[BlockShape],
        dtypes: Sequence[torch.dtype],
        *,
        transposed: bool = False,
        packing: Packing | None = None,
    ) -> Operand:
        """A tensor over a weight of `shape`, with the one of `cells` that its own shape fits."""
        info, expected = self.info(suffix, dtypes), []
        fitting: dict[BlockShape, Operand] = {}
        for block_shape in cells:
            grid = grid_of(shape, span_of(block_shape, packing, info.dtype))
            grid = (*grid[:-2], grid[-1], grid[-2]) if transposed else grid
            expected.append(str(grid))
            if math.prod(info.shape) == 1 and grid[-2:] == (1, 1):
                grid = (1,) * len(grid)
            elif info.shape not in _spellings(grid):
                continue
            operand = Operand(self.names[suffix], info, grid, block_shape, transposed, packing)
            fitting.setdefault(clamped(block_shape, shape), operand)
        if len(fitting) != 1:
            wanted = "only one of its block sizes" if fitting else " or ".join(expected)
            raise self.misfit(
                f"{self.names[suffix]} is {info.shape}, and for a weight of {shape} should fit "
                f"{wanted or 'another format'}"
            )
        return next(iter(fitting.values()))

    def refuse_others(self, *read: str) -> None:
        """A tensor that goes unread might have changed the values."""
        if others := self.names.keys() - set(read):
            raise self.misfit(f"{self.names[min(others)]} has no place in its format")

    def misfit(self, cause: str) -> Error:
        return Error(
            f"The quantized weight {self.name} cannot be decoded: {cause}. Restore the "
            "checkpoint's own config.json, or fetch it again."
        )


class Scheme:
    """`settings` is the `quantization_config`. One that cannot be followed raises `Refused`."""

    # What stored names end in, and what the name of their weight ends in instead.
    suffixes: ClassVar[Mapping[str, str]] = {}
    # The suffixes of codes that do not have the weight's own name.
    packed: ClassVar[tuple[str, ...]] = ()
    # Where the settings list the modules that are not quantized: the first that they have.
    exclusions: ClassVar[tuple[str, ...]] = ("modules_to_not_convert",)
    # False where the weights are stored as they were, with scales for a later quantization.
    has_codes = True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        # The cells that the settings state for FP8 scales.
        self.cells: list[BlockShape] = []
        # None if the checkpoint does not state one.
        self.method = str(settings.get("quant_method", "unknown")) if settings else None

    @classmethod
    def split(cls, name: str) -> tuple[str, str] | None:
        """The weight that a stored name is part of, and the suffix."""
        for suffix, replacement in cls.suffixes.items():
            if name.endswith(suffix):
                return name.removesuffix(suffix) + replacement, suffix
        return None

    def check(self, names: Collection[str]) -> None:
        """Raises `Refused` for a tensor without which the weights would be wrong."""

    def recognizes(self, members: Members) -> bool:
        """A scale without codes is an ordinary tensor."""
        return any(suffix in members for suffix in ("", *self.packed))

    def weight(self, members: Members) -> Quantized:
        raise NotImplementedError


class Unsupported(Scheme):
    def __init__(self, settings: Mapping[str, Any], cause: str) -> None:
        super().__init__(settings)
        self.settings, self.cause = {}, cause


def of_weight(*names: str) -> dict[str, str]:
    """The suffixes of tensors that lie beside a module's `weight`."""
    return {f".{name}": ".weight" for name in names}


def count(value: object, key: str) -> int:
    if type(value) is not int or not 0 < value < 1 << 31:
        raise Refused(f"{key} set to {value!r}")
    return value


def block(value: object, key: str) -> BlockShape:
    if not isinstance(value, list) or len(value) != 2:
        raise Refused(f"{key} set to {value!r}")
    return count(value[0], key), count(value[1], key)


def _spellings(grid: Shape) -> list[Shape]:
    """A single row or column may be stored as a vector, and ModelOpt gives cells two dimensions."""
    if len(grid) != 2:
        return [grid]
    return [grid, (grid[0], 1, grid[1], 1), *([(math.prod(grid),)] if 1 in grid else [])]
