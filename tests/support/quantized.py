"""Quantizes tensors in plain torch, to give the values that a quantized save must store."""

from itertools import pairwise, product

import torch

from tests.support import fp8

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def fp4_bytes(groups):
    """Packs the nearest FP4 value of each number along the last dimension."""
    distances = (groups.double().abs()[..., None] - FP4).abs()
    # A tie goes to the even encoding.
    qdata = (distances + 1e-12 * (torch.arange(8) % 2)).argmin(-1) + 8 * groups.signbit()
    return (qdata[..., 0::2] + 16 * qdata[..., 1::2]).to(torch.uint8)


def microscaled(values, largest):
    """Returns groups along the last dimension under the least exponent that fits, and those."""
    groups = values.double().unflatten(-1, (-1, 32))
    amax = groups.abs().amax(-1, keepdim=True)
    exponents = torch.where(amax > 0, (amax / largest).log2().ceil(), 0)
    return groups / 2**exponents, (exponents[..., 0] + 127).to(torch.uint8)


def mxfp4(values):
    groups, scales = microscaled(values, 6)
    return fp4_bytes(groups), scales


def nvfp4(name, values, amax):
    groups, top = values.float().unflatten(-1, (-1, 16)), torch.tensor([448 * 6.0])
    divisor = top / amax if amax else torch.ones(1)
    scales = groups.abs().amax(-1, keepdim=True) / (1 / divisor * 6.0625)
    scales = scales.clamp(2**-9, 448).to(fp8.E4M3)
    return {
        f"{name}_packed": fp4_bytes(groups / (scales.float() / divisor)).flatten(1),
        f"{name}_scale": scales[..., 0],
        f"{name}_global_scale": divisor,
    }


def int4(name, values, size):
    groups = values.float().unflatten(-1, (-1, size))
    amax = groups.abs().amax(-1, keepdim=True)
    scales = torch.where(amax > 0, amax / torch.tensor([7.5]), 1).to(values.dtype)
    numbers = (groups / scales).round().clamp(-8, 7).long().view(len(values), -1, 8) + 8
    return {
        f"{name}_packed": (numbers << 4 * torch.arange(8)).sum(-1).int(),
        f"{name}_scale": scales[..., 0],
        f"{name}_shape": torch.tensor(values.shape),
    }


def encoded(name, values, quantize, fused=()):
    """`fused` has the other weights that share an NVFP4 tensor scale with this one."""
    if quantize == "nvfp4":
        return nvfp4(name, values, max(each.abs().max() for each in (values, *fused)).float())
    if quantize.startswith("int4"):
        return int4(name, values, int(quantize.partition("-g")[2] or 128))
    if quantize == "mxfp8":
        groups, scales = microscaled(values, 448)
        return {name: groups.flatten(1).float().to(fp8.E4M3), f"{name}_scale": scales}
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


FUSED = [
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
]


def fused_with(name, tensors):
    *parent, layer, _ = name.split(".")
    names = (".".join([*parent, each, "weight"]) for g in FUSED if layer in g for each in g)
    return [tensors[each] for each in names if each in tensors]


def quantized(tensors, quantize):
    parts = (
        encoded(n, t, quantize, fused_with(n, tensors)) if n.endswith(fp8.LINEAR) else {n: t}
        for n, t in tensors.items()
    )
    return {name: tensor for part in parts for name, tensor in part.items()}


def cut_at_random(tensors, world, chance):
    """Returns boxes for `states_of`, which cut each tensor anywhere and go to any ranks."""
    boxes = []
    for name, tensor in tensors.items():
        edges = [
            sorted({0, size, *chance.choices(range(size), k=chance.randint(0, 3))})
            for size in tensor.shape
        ]
        for box in product(*map(pairwise, edges)):
            ranks = set(chance.choices(range(world), k=chance.randint(1, 2)))
            boxes.append((name, tuple(slice(*span) for span in box), ranks))
    return boxes
