"""This module finds which of TensorRT-LLM's algorithms can take a stored weight as it is."""

from typing import NamedTuple

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.layouts.framework import ConversionSource
from dcp_hf.layouts.trtllm.options import WEIGHT_ONLY
from dcp_hf.layouts.trtllm.qdata import has_input_zero_point, input_scale_of
from dcp_hf.quant.weights import CHANNEL, E4M3, TENSOR, Packing, QuantizedWeight

FP8, ROWWISE, NVFP4, AWQ = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_AWQ"
AWQ_FP8, SMOOTH_QUANT = "W4A8_AWQ", "W8A8_SQ_PER_CHANNEL"
AWQS = (AWQ, AWQ_FP8)
NVFP4_GROUP = 16
_AWQ_GROUPS = {AWQ: (64, 128), AWQ_FP8: (128,)}
_INTEGER_MULTIPLE = 64


class QuantAlgorithm(NamedTuple):
    """A `QuantAlgorithm` is one of TensorRT-LLM's `quant_algo` values, with its group size."""

    name: str
    group: int | None = None

    @property
    def multiple(self) -> int:
        """The number of which its kernels need both sizes of a rank's matrix to be a multiple."""
        integer = self.name in (*AWQS, *WEIGHT_ONLY.values())
        return max(_INTEGER_MULTIPLE, self.group or 0) if integer else 1


def algorithm_of(source: ConversionSource, weight: QuantizedWeight) -> QuantAlgorithm | None:
    """Returns the algorithm that can take the weight's stored data and scales, if there is one."""
    qdata, scale, extras = weight.qdata, weight.scale, weight.operands.keys() - {"qdata", "scale"}
    calibrated = input_scale_of(source, weight) is not None
    if qdata.packing == Packing(1, 4, "fp4"):
        fits = scale.info.dtype == E4M3 and scale.block_shape == (1, NVFP4_GROUP)
        has_tensor_scale = extras in ({"factor"}, {"divisor"})
        return (
            QuantAlgorithm(NVFP4, NVFP4_GROUP) if fits and has_tensor_scale and calibrated else None
        )
    if scale.info.dtype not in FLOATS:
        return None
    if qdata.info.dtype == E4M3 and not extras and scale.block_shape in (TENSOR, CHANNEL):
        # Only the rowwise kernels scale their inputs as they run.
        return QuantAlgorithm(FP8 if calibrated and scale.block_shape == TENSOR else ROWWISE)
    if qdata.info.dtype == torch.int8 and not qdata.packing:
        fits = scale.block_shape in (TENSOR, CHANNEL) and extras <= {"column_factor"}
        symmetric = calibrated and not has_input_zero_point(source, weight)
        return QuantAlgorithm(SMOOTH_QUANT) if fits and symmetric else None
    name = AWQ_FP8 if calibrated and weight.kernel_scale else AWQ
    nibbles = qdata.packing and qdata.packing.bits == 4
    grouped = scale.block_shape in [(1, size) for size in _AWQ_GROUPS[name]]
    zero = weight.operands.get("zero")
    integer = zero is None or zero.info.dtype in (torch.int32, torch.int8)
    if nibbles and grouped and integer and extras <= {"zero", "column_factor"}:
        return QuantAlgorithm(name, scale.block_shape[1])
    return None
