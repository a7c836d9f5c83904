"""This module defines `Scheme`, and the checks of shapes and dtypes that all formats share."""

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
    QuantizedWeight,
    clamp_block_shape,
    element_span,
    grid_of,
)

SCALES = (*FLOATS, *EXPONENTS)
# The suffixes of tensors that calibrate activations or the KV cache, and do not affect any weight.
ACTIVATIONS = (
    *(".input_scale", ".input_zero_point", ".input_global_scale", ".input_scale_ub"),
    *(".activation_scale", "_activation_scale", ".qscale_act", ".output_scale"),
    *(f".{kind}_scale" for kind in ("q", "k", "v", "kv", "prob")),
    *(f".{kind}_zero_point" for kind in ("q", "k", "v", "output")),
)


class UnsupportedSettings(Exception):
    """A scheme raises this for settings that it cannot follow.

    The message completes the sentence "config.json describes a checkpoint quantized with ...".
    """


class WeightTensors:
    """`WeightTensors` gives a scheme the stored tensors of one weight, by their suffixes.

    The tensor that has the weight's own name has the empty suffix.
    """

    __slots__ = ("catalog", "name", "names")

    def __init__(self, catalog: Catalog, name: str, names: Mapping[str, str]) -> None:
        self.catalog, self.name, self.names = catalog, name, names

    def __contains__(self, suffix: str) -> bool:
        return suffix in self.names

    def info(self, suffix: str, dtypes: Sequence[torch.dtype], dims: int = 0) -> TensorInfo:
        """Describes a tensor that must exist, in one of `dtypes` and `dims` dimensions or more."""
        if suffix not in self.names:
            present = next(iter(self.names.values()))
            raise self.error(f"it has {present}, but no {suffix.lstrip('._') or 'quantized data'}")
        info = self.catalog.info(self.names[suffix])
        if info.dtype not in dtypes or len(info.shape) < dims:
            actual = f"{dtype_name(info.dtype)} of shape {info.shape}"
            raise self.error(f"{self.names[suffix]} cannot be {actual}")
        return info

    def grid(
        self,
        suffix: str,
        shape: Shape,
        block_shapes: Iterable[BlockShape],
        dtypes: Sequence[torch.dtype],
        *,
        transposed: bool = False,
        packing: Packing | None = None,
    ) -> Operand:
        """Returns a tensor as an operand of a weight of `shape`.

        Exactly one of `block_shapes` must fit the tensor's own shape, not counting those that cut
        the weight alike.
        """
        info, expected = self.info(suffix, dtypes), []
        fitting: dict[BlockShape, Operand] = {}
        for block_shape in block_shapes:
            grid = grid_of(shape, element_span(block_shape, packing, info.dtype))
            grid = (*grid[:-2], grid[-1], grid[-2]) if transposed else grid
            expected.append(str(grid))
            if math.prod(info.shape) == 1 and grid[-2:] == (1, 1):
                grid = (1,) * len(grid)
            elif info.shape not in _stored_shapes(grid):
                continue
            operand = Operand(self.names[suffix], info, grid, block_shape, transposed, packing)
            fitting.setdefault(clamp_block_shape(block_shape, shape), operand)
        if len(fitting) != 1:
            wanted = "only one of its block sizes" if fitting else " or ".join(expected)
            raise self.error(
                f"{self.names[suffix]} is {info.shape}, and for a weight of {shape} should fit "
                f"{wanted or 'another format'}"
            )
        return next(iter(fitting.values()))

    def refuse_others(self, *read: str) -> None:
        """Raises if the weight has a tensor other than these, since it might change the values."""
        if others := self.names.keys() - set(read):
            raise self.error(f"{self.names[min(others)]} has no place in its format")

    def error(self, cause: str) -> Error:
        """Returns the error for a weight whose tensors do not fit its format."""
        return Error(
            f"The quantized weight {self.name} cannot be decoded: {cause}. Restore the "
            "checkpoint's own config.json, or fetch it again."
        )


class Scheme:
    """A `Scheme` knows which stored tensors make up a weight in one format, and what they mean.

    `settings` is the `quantization_config`. A subclass raises `UnsupportedSettings` if it cannot
    follow them.
    """

    # Each suffix of a stored name, with what replaces it in the name of the weight.
    suffixes: ClassVar[Mapping[str, str]] = {}
    # The suffixes of quantized data that is not stored under the weight's own name.
    packed: ClassVar[tuple[str, ...]] = ()
    # Any other suffix shows that a tensor of the weight's own name is quantized. These do not, so
    # `recognizes` has to decide.
    ambiguous: ClassVar[tuple[str, ...]] = ()
    # The keys under which settings may list the unquantized modules. The first one present counts.
    exclusions: ClassVar[tuple[str, ...]] = ("modules_to_not_convert",)
    # False if the weights are stored unquantized, with scales for a later quantization beside them.
    has_qdata = True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        # The block shapes that the settings state for FP8 scales.
        self.block_shapes: list[BlockShape] = []
        # The `quant_method`, or None if the checkpoint has no settings.
        self.method = str(settings.get("quant_method", "unknown")) if settings else None

    @classmethod
    def split(cls, name: str) -> tuple[str, str] | None:
        """Returns the weight that a stored name would be part of, and the name's suffix."""
        for suffix, replacement in cls.suffixes.items():
            if name.endswith(suffix):
                return name.removesuffix(suffix) + replacement, suffix
        return None

    @classmethod
    def split_all(cls, names: list[str]) -> dict[str, dict[str, str]]:
        """Returns the weight that `split` gives each name, for each suffix that occurs."""
        found = {}
        for suffix, replacement in cls.suffixes.items():
            cut = -len(suffix)
            if own := {name: name[:cut] + replacement for name in names if name.endswith(suffix)}:
                found[suffix] = own
                names = [] if len(own) == len(names) else [n for n in names if n not in own]
        return found

    def check(self, names: Collection[str]) -> None:
        """Raises `UnsupportedSettings` for a tensor without which the weights would be wrong."""

    def recognizes(self, tensors: WeightTensors) -> bool:
        """Returns whether these are a quantized weight. A scale alone is an ordinary tensor.

        It is not asked where `packed` or `ambiguous` settles that they are one.
        """
        return any(suffix in tensors for suffix in ("", *self.packed))

    def weight(self, tensors: WeightTensors) -> QuantizedWeight:
        """Describes a weight that `recognizes` accepts, or raises if its tensors do not fit."""
        raise NotImplementedError


class Unsupported(Scheme):
    """`Unsupported` stands for a format that cannot be decoded, and recognizes no weight."""

    def __init__(self, settings: Mapping[str, Any], cause: str) -> None:
        super().__init__(settings)
        self.settings, self.cause = {}, cause


def beside_weight(*names: str) -> dict[str, str]:
    """Returns `Scheme.suffixes` for tensors of these names beside a module's `weight`."""
    return {f".{name}": ".weight" for name in names}


def positive_int(value: object, key: str) -> int:
    """Returns the value of the setting `key`, which must be a positive integer."""
    if type(value) is not int or not 0 < value < 1 << 31:
        raise UnsupportedSettings(f"{key} set to {value!r}")
    return value


def parse_block_shape(value: object, key: str) -> BlockShape:
    """Returns the value of the setting `key`, which must be two positive integers."""
    if not isinstance(value, list) or len(value) != 2:
        raise UnsupportedSettings(f"{key} set to {value!r}")
    return positive_int(value[0], key), positive_int(value[1], key)


def _stored_shapes(grid: Shape) -> list[Shape]:
    """Returns the shapes in which a grid may be stored.

    A single row or column may be a vector, and ModelOpt adds a dimension of 1 after each.
    """
    if len(grid) != 2:
        return [grid]
    return [grid, (grid[0], 1, grid[1], 1), *([(math.prod(grid),)] if 1 in grid else [])]
