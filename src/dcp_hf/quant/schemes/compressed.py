"""`compressed-tensors`: FP8, INT8, packed integers, NVFP4 and MXFP4, in any mix.

A weight's config group is the one that its tensors fit. The groups' `targets` are not consulted:
they name classes of a model that is not at hand, and hold regular expressions from a stranger.
"""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.errors import Error
from dcp_hf.pieces import Shape
from dcp_hf.quant.schemes.scheme import SCALES, Members, Refused, Scheme, block, count, of_weight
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
    Quantized,
    Role,
    clamped,
)

_PACKED, _SCALE, _ZERO = ".weight_packed", ".weight_scale", ".weight_zero_point"
_SHAPE, _GROUPS, _GLOBAL = ".weight_shape", ".weight_g_idx", ".weight_global_scale"
_FORMATS = {
    *("dense", "fakequant", "mixed-precision", "naive-quantized", "int-quantized"),
    *("float-quantized", "pack-quantized", "mxfp8-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
}


class _Group(NamedTuple):
    floats: bool
    bits: int
    block_shape: BlockShape
    symmetric: bool
    # NVFP4, which has a second scale for the whole tensor.
    global_scale: bool


class CompressedTensors(Scheme):
    suffixes: ClassVar = of_weight(
        *(suffix[1:] for suffix in (_PACKED, _SCALE, _ZERO, _SHAPE, _GROUPS, _GLOBAL))
    )
    packed = (_PACKED,)
    exclusions = ("ignore",)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        groups = list(_table(settings, "config_groups").values())
        if not all(isinstance(group, dict) for group in groups):
            raise Refused("compressed-tensors groups that are only named")
        if _table(settings, "transform_config"):
            raise Refused("compressed-tensors transforms, which rotate the weights")
        stated = [each.get("format") for each in (settings, _table(settings, "sparsity_config"))]
        for name in filter(None, [*stated, *(group.get("format") for group in groups)]):
            if str(name) not in _FORMATS:
                raise Refused(f"the compressed-tensors format {name!r}")
        self.has_codes = stated[0] not in ("dense", "fakequant")
        weights = (_table(group, "weights") for group in groups)
        self._groups = list(dict.fromkeys(map(_group, filter(None, weights))))
        self.cells = [group.block_shape for group in self._groups]
        self._widths: dict[tuple[str, Shape], int] = {}

    def weight(self, members: Members) -> Quantized:
        found: dict[object, Quantized] = {}
        failures = [members.misfit("no config group has its kind of codes")]
        for group in self._groups:
            try:
                if weight := self._as_of(group, members):
                    found[weight.shape, group.bits, clamped(group.block_shape, weight.shape)] = (
                        weight
                    )
            except Error as error:
                failures.append(error)
        if len(found) > 1:
            raise members.misfit("it fits several config groups that differ")
        if not found:
            raise failures[-1]
        return next(iter(found.values()))

    def _as_of(self, group: _Group, members: Members) -> Quantized | None:
        qdata = self._codes(group, members)
        if qdata is None:
            return None
        operand, shape = qdata
        packing, cells = operand.packing, [group.block_shape]
        scales = [E4M3, *FLOATS] if group.global_scale else SCALES
        scale = members.grid(_SCALE, shape, cells, scales)
        operands: dict[Role, Operand] = {"qdata": operand, "scale": scale}
        integers = packing is not None and not group.floats
        if group.global_scale:
            operands["divisor"] = members.grid(_GLOBAL, shape, [TENSOR], FLOATS)
        if _ZERO in members or not group.symmetric:
            plain = [torch.int8, *FP8, *FLOATS]
            down = members.info(_ZERO, [torch.int32, *plain]).dtype == torch.int32 and integers
            stored = Packing(0, group.bits) if down else None
            operands["zero"] = members.grid(
                _ZERO, shape, cells, [torch.int32, *plain], packing=stored
            )
        if _GROUPS in members:
            operands["groups"] = members.grid(_GROUPS, shape, [(WHOLE, 1)], [torch.int32])
        read = {each.name for each in operands.values()}
        members.refuse_others(_SHAPE, *(s for s, name in members.names.items() if name in read))
        # Packed integers are stored from 0, and so are their zero points if those are packed too.
        offset = integers and not ("zero" in operands and operands["zero"].packing)
        return Quantized(
            members.name,
            shape,
            operands,
            zero=1 << (group.bits - 1) if offset else 0,
            exponents=scale.info.dtype in EXPONENTS,
            shuffled=_GROUPS in members,
            others=(members.names[_SHAPE],) if _SHAPE in members else (),
        )

    def _codes(self, group: _Group, members: Members) -> tuple[Operand, Shape] | None:
        """With the weight's shape. None if the codes are not of the group's kind."""
        if _PACKED not in members:
            shape, dtype = members.info("", [*FP8, torch.int8], 2)
            qdata = members.grid("", shape, [ELEMENT], [dtype])
            return (qdata, shape) if (dtype in FP8) == group.floats else None
        (*rows, words), dtype = members.info(_PACKED, [torch.uint8, torch.int32], 2)
        if (dtype == torch.uint8) != group.floats or (group.floats and group.bits != 4):
            return None
        if group.bits not in (1, 2, 4, 8):
            raise members.misfit(f"codes of {group.bits} bits are not supported")
        packing = Packing(1, group.bits, "fp4" if group.floats else "unsigned")
        width = words * 8 * dtype.itemsize // group.bits
        if not group.floats and (width % group.block_shape[1] or len(self._groups) > 1):
            width = self._width(members, (*rows, words))
        shape = (*rows, width)
        return members.grid(_PACKED, shape, [ELEMENT], [dtype], packing=packing), shape

    def _width(self, members: Members, packed: Shape) -> int:
        """A last word may not be full. One layer's record speaks for its like: each is a read."""
        key = re.sub("[0-9]+", "", members.name), packed
        if key not in self._widths:
            if members.info(_SHAPE, [torch.int32, torch.int64]).shape != (len(packed),):
                raise members.misfit(f"{members.names[_SHAPE]} is not a shape")
            self._widths[key] = max(0, members.catalog.integers(members.names[_SHAPE])[-1])
        return self._widths[key]


def _table(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    table = settings.get(key) or {}
    if not isinstance(table, dict):
        raise Refused(f"{key} set to {table!r}")
    return table


def _group(weights: Mapping[str, Any]) -> _Group:
    size = weights.get("group_size")
    strategy = weights.get("strategy") or (
        "tensor" if size is None else "channel" if size == -1 else "group"
    )
    if strategy in ("group", "tensor_group"):
        block_shape = (1, count(size, "group_size"))
    elif strategy == "block":
        block_shape = block(weights.get("block_structure"), "block_structure")
    elif strategy in ("tensor", "channel"):
        block_shape = TENSOR if strategy == "tensor" else CHANNEL
    else:
        raise Refused(f"the compressed-tensors strategy {strategy!r}")
    if (kind := weights.get("type", "int")) not in ("int", "float"):
        raise Refused(f"compressed-tensors weights of the type {kind!r}")
    bits, symmetric = count(weights.get("num_bits", 8), "num_bits"), weights.get("symmetric", True)
    return _Group(kind == "float", bits, block_shape, bool(symmetric), strategy == "tensor_group")
