"""This module reads `gptq` and `awq`, which pack integers into 32-bit words.

Both have a scale and a zero point for each group of inputs, and store every tensor transposed.
"""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.quant.schemes.scheme import (
    Scheme,
    UnsupportedSettings,
    WeightTensors,
    beside_weight,
    positive_int,
)
from dcp_hf.quant.weights import ELEMENT, WHOLE, BlockShape, Operand, Packing, QuantizedWeight, Role

_QDATA, _ZEROS, _SCALES, _GROUPS = ".qweight", ".qzeros", ".scales", ".g_idx"
# AWQ's words hold the outputs 0, 2, 4, 6, 1, 3, 5, 7.
_AWQ = Packing(0, 4, slots=(0, 4, 1, 5, 2, 6, 3, 7))


class Gptq(Scheme):
    """In this scheme words run along the inputs, and `g_idx` may put an input in any group."""

    suffixes: ClassVar = beside_weight("qweight", "qzeros", "scales", "g_idx")
    packed = (_QDATA,)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        stored = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        if stored not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
            raise UnsupportedSettings(f"GPTQ in a kernel's own format ({stored!r})")
        if settings.get("rotation") or settings.get("adapter"):
            raise UnsupportedSettings("GPTQ with a rotation or an adapter")
        # The first version of the format stores each zero point less one.
        self._zero = int(stored == "gptq")
        dynamic = settings.get("dynamic")
        overrides = dynamic.values() if isinstance(dynamic, dict) else ()
        layers = [settings, *({**settings, **o} for o in overrides if isinstance(o, dict))]
        self._block_shapes = [_group_shape(layer.get("group_size", -1)) for layer in layers]
        self._bits = {positive_int(layer.get("bits"), "bits") for layer in layers}
        if not self._bits <= {2, 4, 8}:
            raise UnsupportedSettings(f"GPTQ of {min(self._bits - {2, 4, 8})} bits")
        self._shuffled = any(layer.get("desc_act", True) for layer in layers)
        self._needs_groups = bool(settings.get("desc_act"))

    def weight(self, tensors: WeightTensors) -> QuantizedWeight:
        tensors.refuse_others(*self.suffixes)
        *_, words, outputs = tensors.info(_QDATA, [torch.int32], 2).shape
        zeros = tensors.info(_ZEROS, [torch.int32], 2).shape[-1]
        bits = next((n for n in self._bits if n * outputs == 32 * zeros), min(self._bits))
        shape = (outputs, words * 32 // bits)
        operands = _operands(tensors, shape, self._block_shapes, Packing(1, bits), Packing(0, bits))
        if grouped := _GROUPS in tensors or self._needs_groups:
            operands["groups"] = tensors.grid(_GROUPS, shape, [(WHOLE, 1)], [torch.int32])
        shuffled = grouped and self._shuffled
        return QuantizedWeight(tensors.name, shape, operands, zero=self._zero, shuffled=shuffled)


class Awq(Scheme):
    """In this scheme each word holds eight outputs of 4 bits, interleaved."""

    suffixes: ClassVar = beside_weight("qweight", "qzeros", "scales")
    packed = (_QDATA,)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        version = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if version != "gemm" or settings.get("backend") == "llm-awq":
            raise UnsupportedSettings(f"AWQ in a kernel's own format ({version!r})")
        if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
            raise UnsupportedSettings(f"AWQ of {bits!r} bits")
        self._block_shape = _group_shape(
            settings.get("group_size", settings.get("q_group_size", 128))
        )

    def check(self, names: Collection[str]) -> None:
        # A scale without a weight divides an activation, and the next weight has been multiplied by
        # it. That weight would be wrong in a model that lacks the scale.
        for name in names:
            stem = name.removesuffix(_SCALES)
            if stem != name and not any(stem + end in names for end in (_QDATA, _ZEROS)):
                raise UnsupportedSettings(f"AWQ and a scaled activation ({name})")

    def weight(self, tensors: WeightTensors) -> QuantizedWeight:
        tensors.refuse_others(*self.suffixes)
        *_, inputs, words = tensors.info(_QDATA, [torch.int32], 2).shape
        shape = (8 * words, inputs)
        return QuantizedWeight(
            tensors.name, shape, _operands(tensors, shape, [self._block_shape], _AWQ, _AWQ)
        )


def _group_shape(size: object) -> BlockShape:
    """Returns the block shape for a `group_size`, where -1 stands for a whole row."""
    return 1, WHOLE if size == -1 else positive_int(size, "group_size")


def _operands(
    tensors: WeightTensors,
    shape: tuple[int, int],
    block_shapes: list[BlockShape],
    qdata: Packing,
    zeros: Packing,
) -> dict[Role, Operand]:
    """Returns the data, scales and zero points, given how the first and the last are packed."""
    scale = tensors.grid(_SCALES, shape, block_shapes, FLOATS, transposed=True)
    words = [torch.int32]
    return {
        "qdata": tensors.grid(_QDATA, shape, [ELEMENT], words, transposed=True, packing=qdata),
        "scale": scale,
        "zero": tensors.grid(
            _ZEROS, shape, [scale.block_shape], words, transposed=True, packing=zeros
        ),
    }
