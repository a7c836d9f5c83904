"""This module replaces `transformer_engine_torch`, and casts to FP8 in plain torch as
Hopper does.

The quantizer's usage, not the tensor's, decides which buffers a cast leaves: those that exist are
written in place, missing ones are allocated, and unwanted ones are dropped. The padding of a scale
grid starts as zero and is never written; on a GPU it may hold anything.
"""

import enum

import torch
import torch.distributed as dist
from torch.nn.functional import pad

DType = enum.IntEnum(
    "DType",
    {"kByte": 0, "kInt32": 2, "kFloat32": 4, "kFloat16": 5, "kBFloat16": 6}
    | {"kFloat8E4M3": 7, "kFloat8E5M2": 8, "kFloat8E8M0": 9, "kFloat4E2M1": 10, "kFloat8UE5M3": 11},
)
FP8FwdTensors = enum.IntEnum(
    "FP8FwdTensors",
    [f"GEMM{gemm}_{role}" for gemm in "123" for role in ("INPUT", "WEIGHT", "OUTPUT")],
    start=0,
)
FP8BwdTensors = enum.IntEnum(
    "FP8BwdTensors",
    [f"GRAD_{role}{gemm}" for gemm in "123" for role in ("OUTPUT", "INPUT")],
    start=0,
)

_TORCH = {
    DType.kFloat32: torch.float32,
    DType.kFloat16: torch.float16,
    DType.kBFloat16: torch.bfloat16,
    DType.kFloat8E4M3: torch.float8_e4m3fn,
    DType.kFloat8E5M2: torch.float8_e5m2,
}
_MX_BLOCK = 32
_MX_BIAS = 127


def _largest(quantizer):
    return torch.finfo(_TORCH[quantizer.dtype]).max


def _cast(scaled, quantizer):
    """Casts with saturation, where torch's own cast may give NaN."""
    limit = _largest(quantizer)
    return scaled.clamp(-limit, limit).to(_TORCH[quantizer.dtype]).view(torch.uint8)


def _scale(amax, quantizer):
    amax = amax.clamp(min=quantizer.amax_epsilon)
    # A Python number over a tensor would multiply by the reciprocal, and so round twice.
    scale = torch.full_like(amax, _largest(quantizer)) / amax
    scale = scale.clamp(max=torch.finfo(torch.float32).max)
    if quantizer.force_pow_2_scales:
        scale = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
    return torch.where(amax.isfinite() & (amax > 0), scale, 1.0)


def _block_amax(matrix, block):
    (rows, columns), (height, width) = matrix.shape, block
    padded = pad(matrix.abs(), (0, -columns % width, 0, -rows % height))
    return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).amax((1, 3))


def _spread(grid, block, matrix):
    spread = grid.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return spread[: matrix.shape[0], : matrix.shape[1]]


def _store(out, usage, qdata, grid):
    data = getattr(out, f"_{usage}_data")
    data.copy_(qdata.reshape(data.shape))
    getattr(out, f"_{usage}_scale_inv")[: grid.shape[0], : grid.shape[1]] = grid


def _usages(quantizer):
    return [usage for usage, wanted in quantizer.get_usages().items() if wanted]


def _quantize_blockwise(matrix, quantizer, out):
    square = quantizer.block_scaling_dim == 2
    block = (quantizer.block_len if square else 1, quantizer.block_len)
    for usage in _usages(quantizer):
        values = matrix if usage == "rowwise" else matrix.T
        scale = _scale(_block_amax(values, block), quantizer)
        qdata = _cast(values * _spread(scale, block, values), quantizer)
        _store(out, usage, qdata, (scale if square else scale.T).reciprocal())


def _mx_block(usage):
    return (1, _MX_BLOCK) if usage == "rowwise" else (_MX_BLOCK, 1)


def _quantize_mx(matrix, quantizer, out):
    if not quantizer.is_quantizable(matrix):
        raise RuntimeError(f"MXFP8 needs multiples of {_MX_BLOCK}, not {tuple(matrix.shape)}")
    if quantizer.optimize_for_gemm or quantizer.with_2d_quantization:
        raise NotImplementedError("swizzled and 2-D MXFP8 scales need the real extension")
    for usage in _usages(quantizer):
        block = _mx_block(usage)
        ratio = _block_amax(matrix, block).double() / _largest(quantizer)
        exponent = ratio.log2().ceil().clamp(-_MX_BIAS, _MX_BIAS)
        qdata = _cast(matrix * _spread((-exponent).exp2().float(), block, matrix), quantizer)
        _store(out, usage, qdata, (exponent + _MX_BIAS).to(torch.uint8))


def _quantize_whole(matrix, quantizer, out, scale):
    qdata = _cast(matrix * scale, quantizer)
    out._scale_inv.copy_(scale.reciprocal())
    if out._data is not None:
        out._data.copy_(qdata.view(out._data.shape))
    if out._transpose is not None:
        out._transpose.copy_(qdata.T.reshape(out._transpose.shape))
    out._transpose_invalid = out._transpose is None


def _quantize_current(matrix, quantizer, out):
    amax = matrix.abs().max().reshape(1)
    if quantizer.with_amax_reduction:
        dist.all_reduce(amax, dist.ReduceOp.MAX, quantizer._canonicalized_amax_reduction_group())
    _quantize_whole(matrix, quantizer, out, _scale(amax, quantizer))


def _quantize_delayed(matrix, quantizer, out):
    """Quantizes with the scale from earlier steps. This step's amax only informs later ones."""
    quantizer.amax.copy_(quantizer.amax.maximum(matrix.abs().max()))
    _quantize_whole(matrix, quantizer, out, quantizer.scale)


_KERNELS = {
    "Float8BlockQuantizer": _quantize_blockwise,
    "MXFP8Quantizer": _quantize_mx,
    "Float8CurrentScalingQuantizer": _quantize_current,
    "Float8Quantizer": _quantize_delayed,
}


def _layout(quantizer):
    """Returns a quantizer that can describe this one's buffers, which the delayed one cannot."""
    from transformer_engine.pytorch.tensor import Float8CurrentScalingQuantizer, Float8Quantizer

    if not isinstance(quantizer, Float8Quantizer):
        return quantizer
    current = Float8CurrentScalingQuantizer(quantizer.dtype, "cpu", **quantizer.get_usages())
    current.internal = quantizer.internal
    return current


def _buffers(quantizer, shape, device):
    allocated = _layout(quantizer).alloc_tensors(shape, device=device)
    return {name: buffer.zero_() for name, buffer in allocated.items()}


def create_empty_quantized_tensor(quantizer, shape, dtype, device, pin_memory):
    context = _layout(quantizer).create_metadata(shape, dtype=dtype)
    context["nontensor_kwargs"]["quantizer"] = quantizer
    buffers = _buffers(quantizer, shape, device)
    return context["cls"].__tensor_unflatten__(buffers, context, shape, None)


@torch.no_grad()
def quantize(tensor, quantizer, out=None, noop=None):
    if out is None:
        out = quantizer.make_empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    elif out.shape != tensor.shape:
        raise RuntimeError(f"cannot quantize {tuple(tensor.shape)} into {tuple(out.shape)}")
    else:
        wanted = _buffers(quantizer, tensor.shape, tensor.device)
        for name, _ in out._INNER_TENSORS:
            if name not in wanted or getattr(out, name) is None:
                setattr(out, name, wanted.get(name))
    if noop is None or not noop.item():
        matrix = tensor.float().reshape(-1, tensor.shape[-1])
        _KERNELS[type(quantizer).__name__](matrix, quantizer, out)
    return out


def dequantize(tensor, dtype):
    """Dequantizes MXFP8. Transformer Engine dequantizes the other kinds on a CPU by itself."""
    if tensor._with_gemm_swizzled_scales:
        raise NotImplementedError("swizzled MXFP8 scales need the real extension")
    usage = "rowwise" if tensor._rowwise_data is not None else "columnwise"
    data = getattr(tensor, f"_{usage}_data")
    matrix = data.view(_TORCH[tensor._fp8_dtype]).float().flatten(0, -2)
    scale = (getattr(tensor, f"_{usage}_scale_inv").float() - _MX_BIAS).exp2()
    return (matrix * _spread(scale, _mx_block(usage), matrix)).view(data.shape).to(_TORCH[dtype])


def fp8_transpose(data, dtype, out=None):
    moved = data.movedim(-1, 0)
    return moved.clone(memory_format=torch.contiguous_format) if out is None else out.copy_(moved)
