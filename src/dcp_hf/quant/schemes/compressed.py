"""This module reads `compressed-tensors`: FP8, INT8, packed integers, NVFP4 and MXFP4, in any mix.

A weight's config group is the one that its tensors fit. The groups' `targets` are not consulted,
because they name classes of a model that is not at hand, and hold untrusted regular expressions.
"""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.errors import Error
from dcp_hf.pieces import Shape
from dcp_hf.quant.schemes.scheme import (
    SCALES,
    Scheme,
    UnsupportedSettings,
    WeightTensors,
    beside_weight,
    parse_block_shape,
    positive_int,
)
from dcp_hf.quant.weights import (
    CHANNEL,
    E4M3,
    ELEMENT,
    EXPONENTS,
    FP8,
    TENSOR,
    WHOLE,
    BlockShape,
    Operand,
    Packing,
    QuantizedWeight,
    Role,
    clamp_block_shape,
)

_PACKED, _SCALE, _ZERO = ".weight_packed", ".weight_scale", ".weight_zero_point"
_SHAPE, _GROUPS, _GLOBAL = ".weight_shape", ".weight_g_idx", ".weight_global_scale"
_FORMATS = {
    *("dense", "fakequant", "mixed-precision", "naive-quantized", "int-quantized"),
    *("float-quantized", "pack-quantized", "mxfp8-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
}


class _Group(NamedTuple):
    """A `_Group` is what one of the `config_groups` says about its weights."""

    floats: bool
    bits: int
    block_shape: BlockShape
    symmetric: bool
    # Whether there is a second scale for the whole tensor, as in NVFP4.
    global_scale: bool


class CompressedTensors(Scheme):
    """This is the scheme of the `compressed-tensors` library."""

    suffixes: ClassVar = beside_weight(
        *(suffix[1:] for suffix in (_PACKED, _SCALE, _ZERO, _SHAPE, _GROUPS, _GLOBAL))
    )
    packed = (_PACKED,)
    exclusions = ("ignore",)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        groups = list(_table(settings, "config_groups").values())
        if not all(isinstance(group, dict) for group in groups):
            raise UnsupportedSettings("compressed-tensors groups that are only named")
        if _table(settings, "transform_config"):
            raise UnsupportedSettings("compressed-tensors transforms, which rotate the weights")
        stated = [part.get("format") for part in (settings, _table(settings, "sparsity_config"))]
        for name in filter(None, [*stated, *(group.get("format") for group in groups)]):
            if str(name) not in _FORMATS:
                raise UnsupportedSettings(f"the compressed-tensors format {name!r}")
        self.has_qdata = stated[0] not in ("dense", "fakequant")
        weights = (_table(group, "weights") for group in groups)
        self._groups = list(dict.fromkeys(map(_parse_group, filter(None, weights))))
        self.block_shapes = [group.block_shape for group in self._groups]
        self._widths: dict[tuple[str, Shape], int] = {}

    def weight(self, tensors: WeightTensors) -> QuantizedWeight:
        fitting: dict[object, QuantizedWeight] = {}
        failures = [tensors.error("no config group has its kind of quantized data")]
        for group in self._groups:
            try:
                if weight := self._weight_in(group, tensors):
                    block_shape = clamp_block_shape(group.block_shape, weight.shape)
                    fitting[weight.shape, group.bits, block_shape] = weight
            except Error as error:
                failures.append(error)
        if len(fitting) > 1:
            raise tensors.error("it fits several config groups that differ")
        if not fitting:
            raise failures[-1]
        return next(iter(fitting.values()))

    def _weight_in(self, group: _Group, tensors: WeightTensors) -> QuantizedWeight | None:
        """Describes the weight as one of `group`. Returns None if its data is of another kind."""
        qdata = self._qdata(group, tensors)
        if qdata is None:
            return None
        operand, shape = qdata
        packing, block_shapes = operand.packing, [group.block_shape]
        scales = [E4M3, *FLOATS] if group.global_scale else SCALES
        scale = tensors.grid(_SCALE, shape, block_shapes, scales)
        operands: dict[Role, Operand] = {"qdata": operand, "scale": scale}
        integers = packing is not None and not group.floats
        if group.global_scale:
            operands["divisor"] = tensors.grid(_GLOBAL, shape, [TENSOR], FLOATS)
        if _ZERO in tensors or not group.symmetric:
            plain = [torch.int8, *FP8, *FLOATS]
            packed_zeros = (
                tensors.info(_ZERO, [torch.int32, *plain]).dtype == torch.int32 and integers
            )
            stored = Packing(0, group.bits) if packed_zeros else None
            operands["zero"] = tensors.grid(
                _ZERO, shape, block_shapes, [torch.int32, *plain], packing=stored
            )
        if _GROUPS in tensors:
            operands["groups"] = tensors.grid(_GROUPS, shape, [(WHOLE, 1)], [torch.int32])
        read = {used.name for used in operands.values()}
        tensors.refuse_others(_SHAPE, *(s for s, name in tensors.names.items() if name in read))
        # Packed integers are stored from 0, and so are their zero points if those are packed too.
        offset = integers and not ("zero" in operands and operands["zero"].packing)
        return QuantizedWeight(
            tensors.name,
            shape,
            operands,
            zero=1 << (group.bits - 1) if offset else 0,
            power_of_two=scale.info.dtype in EXPONENTS,
            shuffled=_GROUPS in tensors,
            shape_record=_shape_record(tensors),
        )

    def _qdata(self, group: _Group, tensors: WeightTensors) -> tuple[Operand, Shape] | None:
        """Returns the data and the weight's shape, or None if `group` has another kind of data."""
        if _PACKED not in tensors:
            shape, dtype = tensors.info("", [*FP8, torch.int8], 2)
            qdata = tensors.grid("", shape, [ELEMENT], [dtype])
            return (qdata, shape) if (dtype in FP8) == group.floats else None
        (*rows, words), dtype = tensors.info(_PACKED, [torch.uint8, torch.int32], 2)
        if (dtype == torch.uint8) != group.floats or (group.floats and group.bits != 4):
            return None
        if group.bits not in (1, 2, 4, 8):
            raise tensors.error(f"quantized data of {group.bits} bits is not supported")
        packing = Packing(1, group.bits, "fp4" if group.floats else "unsigned")
        width = words * 8 * dtype.itemsize // group.bits
        if not group.floats and (width % group.block_shape[1] or len(self._groups) > 1):
            width = self._width(tensors, (*rows, words))
        shape = (*rows, width)
        return tensors.grid(_PACKED, shape, [ELEMENT], [dtype], packing=packing), shape

    def _width(self, tensors: WeightTensors, packed: Shape) -> int:
        """Returns the weight's recorded number of columns, since a row's last word may not be full.

        Each record costs a read, so one layer's stands for those of the same name in other layers.
        """
        key = re.sub("[0-9]+", "", tensors.name), packed
        if key not in self._widths:
            if tensors.info(_SHAPE, [torch.int32, torch.int64]).shape != (len(packed),):
                raise tensors.error(f"{tensors.names[_SHAPE]} is not a shape")
            self._widths[key] = max(0, tensors.catalog.integers(tensors.names[_SHAPE])[-1])
        return self._widths[key]


def _shape_record(tensors: WeightTensors) -> Operand | None:
    if (name := tensors.names.get(_SHAPE)) is None:
        return None
    info = tensors.catalog.info(name)
    return Operand(name, info, info.shape, TENSOR)


def _table(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Returns the setting `key`, which must be a JSON object if it is there."""
    table = settings.get(key) or {}
    if not isinstance(table, dict):
        raise UnsupportedSettings(f"{key} set to {table!r}")
    return table


def _parse_group(weights: Mapping[str, Any]) -> _Group:
    size = weights.get("group_size")
    strategy = weights.get("strategy") or (
        "tensor" if size is None else "channel" if size == -1 else "group"
    )
    if strategy in ("group", "tensor_group"):
        block_shape = (1, positive_int(size, "group_size"))
    elif strategy == "block":
        block_shape = parse_block_shape(weights.get("block_structure"), "block_structure")
    elif strategy in ("tensor", "channel"):
        block_shape = TENSOR if strategy == "tensor" else CHANNEL
    else:
        raise UnsupportedSettings(f"the compressed-tensors strategy {strategy!r}")
    if (kind := weights.get("type", "int")) not in ("int", "float"):
        raise UnsupportedSettings(f"compressed-tensors weights of the type {kind!r}")
    bits, symmetric = (
        positive_int(weights.get("num_bits", 8), "num_bits"),
        weights.get("symmetric", True),
    )
    return _Group(kind == "float", bits, block_shape, bool(symmetric), strategy == "tensor_group")
