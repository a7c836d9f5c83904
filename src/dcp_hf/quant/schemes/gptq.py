"""`gptq` and `awq`: integers packed in words, with a scale and a zero point to a group of inputs.

Both store every tensor transposed. GPTQ packs its codes along the inputs, AWQ along the outputs.
"""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.quant.schemes.scheme import Members, Refused, Scheme, count, of_weight
from dcp_hf.quant.weights import ELEMENT, WHOLE, BlockShape, Operand, Packing, Quantized, Role

_CODES, _ZEROS, _SCALES, _GROUPS = ".qweight", ".qzeros", ".scales", ".g_idx"
# AWQ's words hold the outputs 0, 2, 4, 6, 1, 3, 5, 7.
_AWQ = Packing(0, 4, slots=(0, 4, 1, 5, 2, 6, 3, 7))


class Gptq(Scheme):
    suffixes: ClassVar = of_weight("qweight", "qzeros", "scales", "g_idx")
    packed = (_CODES,)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        stored = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        if stored not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
            raise Refused(f"GPTQ in a kernel's own format ({stored!r})")
        if settings.get("rotation") or settings.get("adapter"):
            raise Refused("GPTQ with a rotation or an adapter")
        # The first format stores each zero point less one.
        self._zero = int(stored == "gptq")
        dynamic = settings.get("dynamic")
        overrides = dynamic.values() if isinstance(dynamic, dict) else ()
        layers = [settings, *({**settings, **each} for each in overrides if isinstance(each, dict))]
        self._cells = [_cell(layer.get("group_size", -1)) for layer in layers]
        self._bits = {count(layer.get("bits"), "bits") for layer in layers}
        if not self._bits <= {2, 4, 8}:
            raise Refused(f"GPTQ of {min(self._bits - {2, 4, 8})} bits")
        self._shuffled = any(layer.get("desc_act", True) for layer in layers)
        self._needs_groups = bool(settings.get("desc_act"))

    def weight(self, members: Members) -> Quantized:
        members.refuse_others(*self.suffixes)
        *_, words, outputs = members.info(_CODES, [torch.int32], 2).shape
        zeros = members.info(_ZEROS, [torch.int32], 2).shape[-1]
        bits = next((n for n in self._bits if n * outputs == 32 * zeros), min(self._bits))
        shape = (outputs, words * 32 // bits)
        operands = _operands(members, shape, self._cells, Packing(1, bits), Packing(0, bits))
        if grouped := _GROUPS in members or self._needs_groups:
            operands["groups"] = members.grid(_GROUPS, shape, [(WHOLE, 1)], [torch.int32])
        shuffled = grouped and self._shuffled
        return Quantized(members.name, shape, operands, zero=self._zero, shuffled=shuffled)


class Awq(Scheme):
    suffixes: ClassVar = of_weight("qweight", "qzeros", "scales")
    packed = (_CODES,)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        version = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if version != "gemm" or settings.get("backend") == "llm-awq":
            raise Refused(f"AWQ in a kernel's own format ({version!r})")
        if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
            raise Refused(f"AWQ of {bits!r} bits")
        self._cell = _cell(settings.get("group_size", settings.get("q_group_size", 128)))

    def check(self, names: Collection[str]) -> None:
        # A scale on an activation's output, which the next weight has been multiplied by.
        for name in names:
            stem = name.removesuffix(_SCALES)
            if stem != name and not any(stem + each in names for each in (_CODES, _ZEROS)):
                raise Refused(f"AWQ and a scaled activation ({name})")

    def weight(self, members: Members) -> Quantized:
        members.refuse_others(*self.suffixes)
        *_, inputs, words = members.info(_CODES, [torch.int32], 2).shape
        shape = (8 * words, inputs)
        return Quantized(members.name, shape, _operands(members, shape, [self._cell], _AWQ, _AWQ))


def _cell(size: object) -> BlockShape:
    return 1, WHOLE if size == -1 else count(size, "group_size")


def _operands(
    members: Members,
    shape: tuple[int, int],
    cells: list[BlockShape],
    qdata: Packing,
    zeros: Packing,
) -> dict[Role, Operand]:
    scale = members.grid(_SCALES, shape, cells, FLOATS, transposed=True)
    words = [torch.int32]
    return {
        "qdata": members.grid(_CODES, shape, [ELEMENT], words, transposed=True, packing=qdata),
        "scale": scale,
        "zero": members.grid(
            _ZEROS, shape, [scale.block_shape], words, transposed=True, packing=zeros
        ),
    }
