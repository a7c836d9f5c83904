"""This module adapts Transformer Engine's quantized tensors, without importing that library.

It recognizes them by their class names and attributes. Every buffer is written in place, because
Megatron's DDP owns the memory, and a state dict's tensor may be only an alias of the parameter.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from dcp_hf.errors import Error
from dcp_hf.quant.encoding import QuantFormat
from dcp_hf.quant.weights import BLOCK, E4M3, grid_of
from dcp_hf.tensors.fp8 import FP8Tensor, LocalBox
from dcp_hf.tensors.local import StagedTensor

# From Blackwell on, blocks are multiplied as MXFP8, which keeps only the exponent of a scale.
_EXPONENTS_ONLY_CAPABILITY = (10, 0)


def is_quantized(tensor: torch.Tensor) -> bool:
    """Returns whether this is one of Transformer Engine's quantized tensors."""
    return any(
        base.__name__ in ("QuantizedTensor", "GroupedTensor") for base in type(tensor).__mro__
    )


def has_one_scale(tensor: torch.Tensor) -> bool:
    """Returns whether this is a quantized tensor with one scale, as under delayed scaling."""
    return is_quantized(tensor) and hasattr(tensor, "_scale_inv")


def check_supported(label: str, tensor: torch.Tensor) -> None:
    """Raises for a kind of quantized tensor whose buffers are not known."""
    if not (hasattr(tensor, "_rowwise_data") or has_one_scale(tensor)):
        raise Error(
            f"{label} is a {type(tensor).__name__}, which is not supported: build the model with "
            "one FP8 or ordinary parameter to a weight."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class TransformerEngineTensor(StagedTensor):
    """A `TransformerEngineTensor` is a quantized tensor whose values are staged in fp32."""

    # The value in the state dict: the tensor itself, or the DTensor that it is the local part of.
    owner: object

    @property
    def computed(self) -> bool:
        return True

    def read(self) -> list[torch.Tensor]:
        return [dequantize(self.tensor)]

    def write(self, buffers: list[torch.Tensor]) -> None:
        """Quantizes by the tensor's own recipe, into its existing buffers, with no collective."""
        tensor: Any = self.tensor
        (values,), single = buffers, has_one_scale(tensor)
        names = ("_data", "_transpose") if single else ("_rowwise_data", "_columnwise_data")
        rowwise, columnwise = (getattr(tensor, name) is not None for name in names)
        quantizer = tensor._get_quantizer().copy()
        quantizer.set_usage(rowwise=rowwise, columnwise=columnwise)
        if getattr(quantizer, "with_amax_reduction", False):
            quantizer.with_amax_reduction = False
        # Delayed scaling would use the scale of the values that were there before.
        if single and isinstance(scale := getattr(quantizer, "scale", None), torch.Tensor):
            amax = values.abs().max()
            largest = 448.0 if "E4M3" in tensor._fp8_dtype.name else 57344.0
            scale.copy_(torch.where(amax > 0, largest / amax, 1.0).clamp(max=2.0**126))
        quantizer.update_quantized(values, tensor)
        _set_initial_value(self.owner, lambda: values)

    def quantized(self) -> FP8Tensor | None:
        """Returns the tensor's e4m3 data, with a scale for each block of 128 x 128.

        Returns None for other data, and for a recipe whose scales cover less than such a block.
        """
        tensor: Any = self.tensor
        single = has_one_scale(tensor)
        qdata = tensor._data if single else tensor._rowwise_data
        if not (single or getattr(tensor, "_is_2D_scaled", False)) or qdata is None:
            return None
        if "E4M3" not in tensor._fp8_dtype.name or qdata.dim() != 2 or not qdata.is_contiguous():
            return None
        shape = tuple(qdata.shape)
        rows, columns = grid_of(shape, BLOCK)
        if single:
            scales = tensor._scale_inv.view(1, 1).expand(rows, columns)
        else:
            # Transformer Engine pads the grid.
            scales = tensor._rowwise_scale_inv[:rows, :columns]
        fp8 = partial(
            FP8Tensor,
            self.label,
            shape,
            QuantFormat(BLOCK, E4M3, scales.dtype),
            [LocalBox(qdata.view(E4M3), tuple(map(range, shape)))],
            [LocalBox(scales, (range(rows), range(columns)))],
        )
        if single:
            return fp8(may_be_power_of_two=False, read_only=True)
        capability = torch.cuda.get_device_capability(qdata.device) if qdata.is_cuda else (0, 0)
        return fp8(
            may_be_power_of_two=bool(getattr(tensor._quantizer, "force_pow_2_scales", False)),
            needs_power_of_two=capability >= _EXPONENTS_ONLY_CAPABILITY,
            after_copy=self._update_derived,
        )

    def _update_derived(self) -> None:
        """Updates the transposed copy and the initial value from the rowwise data and scales."""
        tensor: Any = self.tensor
        if tensor._columnwise_data is not None:
            rows, columns = grid_of(tensor._rowwise_data.shape, BLOCK)
            scales = tensor._rowwise_scale_inv[:rows, :columns]
            tensor._columnwise_data.copy_(tensor._rowwise_data.T)
            tensor._columnwise_scale_inv[:columns, :rows] = scales.T
        _set_initial_value(self.owner, partial(dequantize, tensor))


def dequantize(tensor: Any) -> torch.Tensor:
    """Returns the values of a quantized tensor, contiguous and in fp32."""
    with torch.no_grad():
        values: torch.Tensor = tensor.dequantize(dtype=torch.float32).contiguous()
    return values


def _set_initial_value(owner: object, values: Callable[[], torch.Tensor]) -> None:
    """Sets the value from which the optimizer's master weights start, if the parameter has one.

    It is overwritten and not cleared, because Megatron fails on one that has been cleared.
    """
    if (initial := getattr(owner, "_high_precision_init_val", None)) is not None:
        initial.copy_(values())
