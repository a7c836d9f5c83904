"""Quantizes tensors in plain torch, to give the values that a quantized save must store."""

import torch

from tests.support import fp8

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def mxfp4(values):
    """Quantizes along the last dimension, with the least exponent that fits and the nearest FP4
    value.
    """
    groups = values.double().unflatten(-1, (-1, 32))
    amax = groups.abs().amax(-1, keepdim=True)
    exponents = torch.where(amax > 0, (amax / 6).log2().ceil(), 0)
    distances = ((groups / 2**exponents).abs()[..., None] - FP4).abs()
    # A tie goes to the even encoding.
    qdata = (distances + 1e-12 * (torch.arange(8) % 2)).argmin(-1) + 8 * groups.signbit()
    blocks = qdata[..., 0::2] + 16 * qdata[..., 1::2]
    return blocks.to(torch.uint8), (exponents[..., 0] + 127).to(torch.uint8)


def encoded(name, values, quantize):
    if values.dim() == 3 and quantize == "mxfp4":
        return dict(zip((f"{name}_blocks", f"{name}_scales"), mxfp4(values.mT), strict=True))
    if values.dim() == 3:
        parts = zip(*map(fp8.quantize, values), strict=True)
        return dict(zip((name, f"{name}_scale_inv"), map(torch.stack, parts), strict=True))
    if quantize == "mxfp4":
        blocks, scales = mxfp4(values)
        return {f"{name}_packed": blocks.flatten(1), f"{name}_scale": scales}
    if quantize == "fp8-channel":
        return dict(zip((name, f"{name}_scale"), fp8.quantize(values, (1, 10**9)), strict=True))
    return dict(zip((name, f"{name}_scale_inv"), fp8.quantize(values), strict=True))


SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}


def quantized(tensors, quantize):
    parts = (
        encoded(n, t, quantize) if n.endswith(fp8.LINEAR) else {n: t} for n, t in tensors.items()
    )
    return {name: tensor for part in parts for name, tensor in part.items()}
