"""`fp8` and `fbgemm_fp8`: FP8 codes under the weight's name, and a scale to multiply them by."""

from collections.abc import Mapping
from typing import Any, ClassVar

from dcp_hf.quant.schemes.scheme import SCALES, Members, Scheme, block, of_weight
from dcp_hf.quant.weights import BLOCK, CHANNEL, EXPONENTS, FP8, TENSOR, Operand, Quantised, Role


class Fp8(Scheme):
    # A stack of experts is not called `weight`. Despite its name, `scale_inv` is not inverted.
    suffixes: ClassVar = {"_scale_inv": "", **of_weight("weight_scale", "scale", "qscale_weight")}
    exclusions = ("modules_to_not_convert", "ignored_layers")

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        if (size := settings.get("weight_block_size")) is not None:
            self._cells = [block(size, "weight_block_size")]
        else:
            self._cells = [TENSOR, CHANNEL, *([] if "weight_block_size" in settings else [BLOCK])]

    def recognises(self, members: Members) -> bool:
        # A norm may have a `scale` of its own.
        if self.settings and members.names.keys() != {"", ".scale"}:
            return "" in members
        return "" in members and members.catalog.info(members.name).dtype.itemsize == 1

    def weight(self, members: Members) -> Quantised:
        codes = members.codes(FP8)
        suffix = max(members.names)
        members.refuse_others("", suffix)
        scale = members.grid(suffix, codes.shape, self._cells, SCALES)
        exponents = scale.info.dtype in EXPONENTS or self.settings.get("scale_fmt") == "ue8m0"
        operands: dict[Role, Operand] = {"codes": codes, "scale": scale}
        return Quantised(members.name, codes.shape, operands, exponents=exponents)


class Undeclared(Fp8):
    """For a checkpoint with no `quantization_config`: only FP8 codes show that it is quantised."""

    def recognises(self, members: Members) -> bool:
        return "" in members and members.catalog.info(members.name).dtype in FP8
