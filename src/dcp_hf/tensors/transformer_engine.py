"""The adapter for Transformer Engine's quantized tensors, which are known by their attributes.

Every buffer is written in place: Megatron's DDP owns the memory, and a state dict's tensor may be
only an alias of the parameter. The `owner` is the state dict's value: the tensor, or its DTensor.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from dcp_hf.errors import Error
from dcp_hf.quant.encoding import Scaled
from dcp_hf.quant.weights import BLOCK, E4M3, grid_of
from dcp_hf.tensors.local import StagedTensor

# From Blackwell on, blocks are multiplied as MXFP8, which has only the exponent of a scale.
_EXPONENTS_ONLY = (10, 0)


def is_quantized(tensor: torch.Tensor) -> bool:
    return any(
        base.__name__ in ("QuantizedTensor", "GroupedTensor") for base in type(tensor).__mro__
    )


def has_one_scale(tensor: torch.Tensor) -> bool:
    return is_quantized(tensor) and hasattr(tensor, "_scale_inv")


def check_supported(label: str, tensor: torch.Tensor) -> None:
    if not (hasattr(tensor, "_rowwise_data") or has_one_scale(tensor)):
        raise Error(
            f"{label} is a {type(tensor).__name__}, which is not supported: build the model with "
            "one FP8 or ordinary parameter to a weight."
        )


def scaled_of(tensor: Any, owner: object) -> Scaled | None:
    """None for a recipe whose scales do not cover whole blocks, or for codes that are not e4m3."""
    single = has_one_scale(tensor)
    qdata = tensor._data if single else tensor._rowwise_data
    if not (single or getattr(tensor, "_is_2D_scaled", False)) or qdata is None:
        return None
    if "E4M3" not in tensor._fp8_dtype.name or qdata.dim() != 2 or not qdata.is_contiguous():
        return None
    rows, columns = grid_of(qdata.shape, BLOCK)
    if single:
        return Scaled(qdata.view(E4M3), tensor._scale_inv.view(1, 1).expand(rows, columns))
    return Scaled(
        qdata.view(E4M3),
        # The grid is padded.
        tensor._rowwise_scale_inv[:rows, :columns],
        bool(getattr(tensor._quantizer, "force_pow_2_scales", False)),
        qdata.is_cuda and torch.cuda.get_device_capability(qdata.device) >= _EXPONENTS_ONLY,
        partial(_refresh, tensor, owner),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class TransformerEngineTensor(StagedTensor):
    """A quantized tensor of Transformer Engine, whose values are staged in fp32."""

    owner: object

    @property
    def computed(self) -> bool:
        return True

    def read(self) -> list[torch.Tensor]:
        return dequantized(self.tensor)

    def write(self, buffers: list[torch.Tensor]) -> None:
        requantize(self.tensor, self.owner, buffers)

    def quantized(self) -> Scaled | None:
        return scaled_of(self.tensor, self.owner)


def dequantized(tensor: Any) -> list[torch.Tensor]:
    with torch.no_grad():
        return [tensor.dequantize(dtype=torch.float32).contiguous()]


def requantize(tensor: Any, owner: object, slots: list[torch.Tensor]) -> None:
    """By the tensor's own recipe, into just the buffers that it has, and with no collective."""
    (values,), single = slots, has_one_scale(tensor)
    buffers = ("_data", "_transpose") if single else ("_rowwise_data", "_columnwise_data")
    rowwise, columnwise = (getattr(tensor, name) is not None for name in buffers)
    quantizer = tensor._get_quantizer().copy()
    quantizer.set_usage(rowwise=rowwise, columnwise=columnwise)
    if getattr(quantizer, "with_amax_reduction", False):
        quantizer.with_amax_reduction = False
    # Delayed scaling would use the scale of the values that were there before.
    if single and isinstance(scale := getattr(quantizer, "scale", None), torch.Tensor):
        peak = values.abs().max()
        most = 448.0 if "E4M3" in tensor._fp8_dtype.name else 57344.0
        scale.copy_(torch.where(peak > 0, most / peak, 1.0).clamp(max=2.0**126))
    quantizer.update_quantized(values, tensor)
    _seed_optimizer(owner, lambda: values)


def _refresh(tensor: Any, owner: object) -> None:
    if tensor._columnwise_data is not None:
        rows, columns = grid_of(tensor._rowwise_data.shape, BLOCK)
        tensor._columnwise_data.copy_(tensor._rowwise_data.T)
        tensor._columnwise_scale_inv[:columns, :rows] = tensor._rowwise_scale_inv[:rows, :columns].T
    _seed_optimizer(owner, lambda: dequantized(tensor)[0])


def _seed_optimizer(owner: object, values: Callable[[], torch.Tensor]) -> None:
    """The master weights start from this value. Megatron fails on one that has been cleared."""
    if (initial := getattr(owner, "_high_precision_init_val", None)) is not None:
        initial.copy_(values())
