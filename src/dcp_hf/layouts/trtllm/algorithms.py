"""Which of TensorRT-LLM's algorithms can take a stored weight as it is."""

from typing import NamedTuple

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.layouts.stack import Source
from dcp_hf.layouts.trtllm.codes import input_scale_of
from dcp_hf.layouts.trtllm.options import WEIGHT_ONLY
from dcp_hf.quant.weights import CHANNEL, E4M3, TENSOR, Packing, Quantised

FP8, ROWWISE, NVFP4, AWQ = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_AWQ"
NVFP4_GROUP = 16
_AWQ_GROUPS = (64, 128)
_INTEGER_MULTIPLE = 64


class Algorithm(NamedTuple):
    name: str
    group: int | None = None

    @property
    def multiple(self) -> int:
        """What its kernels need both sizes of a rank's matrix to be a multiple of."""
        integer = self.name in (AWQ, *WEIGHT_ONLY.values())
        return max(_INTEGER_MULTIPLE, self.group or 0) if integer else 1


def algorithm_of(source: Source, weight: Quantised) -> Algorithm | None:
    """None if there is none."""
    codes, scale, extras = weight.codes, weight.scale, weight.operands.keys() - {"codes", "scale"}
    calibrated = input_scale_of(source, weight) is not None
    if codes.packing == Packing(1, 4, "fp4"):
        fits = scale.info.dtype == E4M3 and scale.cell == (1, NVFP4_GROUP)
        whole = extras in ({"factor"}, {"divisor"})
        return Algorithm(NVFP4, NVFP4_GROUP) if fits and whole and calibrated else None
    if scale.info.dtype not in FLOATS:
        return None
    if codes.info.dtype == E4M3 and not extras and scale.cell in (TENSOR, CHANNEL):
        # Only the rowwise kernels scale their inputs as they run.
        return Algorithm(FP8 if calibrated and scale.cell == TENSOR else ROWWISE)
    nibbles = codes.packing and codes.packing.bits == 4
    grouped = scale.cell in [(1, size) for size in _AWQ_GROUPS]
    zero = weight.operands.get("zero")
    integer = zero is None or zero.info.dtype in (torch.int32, torch.int8)
    if nibbles and grouped and integer and extras <= {"zero", "column_factor"}:
        return Algorithm(AWQ, scale.cell[1])
    return None
