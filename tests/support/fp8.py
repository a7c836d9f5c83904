"""This module quantizes to FP8 one block at a time, and writes checkpoints with the result."""

import json
from itertools import product

import torch
from safetensors.torch import save_file

from tests.support.loading import rewrite, stored

E4M3 = torch.float8_e4m3fn
LINEAR = ("_proj.weight", "_proj_with_mqa.weight")


def blocks(shape, block):
    """Yields each block's index in the grid, and its slices."""
    counts = [-(-size // length) for size, length in zip(shape, block, strict=True)]
    for at in product(*map(range, counts)):
        yield at, tuple(slice(i * n, (i + 1) * n) for i, n in zip(at, block, strict=True))


def quantize(values, block=(128, 128), *, exponents=False):
    """Returns the quantized data, and the scales that it is multiplied by."""
    values = values.float()
    qdata = torch.empty(values.shape, dtype=E4M3)
    scales = torch.empty([-(-size // n) for size, n in zip(values.shape, block, strict=True)])
    for at, part in blocks(values.shape, block):
        scale = values[part].abs().max() / 448 if values[part].any() else torch.tensor(1.0)
        scales[at] = scale.double().log2().ceil().exp2() if exponents else scale
        qdata[part] = (values[part] / scales[at]).clamp(-448, 448).to(E4M3)
    return qdata, scales


def dequantize(qdata, scales, block=(128, 128)):
    values = qdata.float()
    for at, part in blocks(qdata.shape, block):
        values[part] *= scales[at].float()
    return values


def uneven(*shape, seed=0):
    """Returns values whose size changes from place to place, so that no two blocks share
    a scale.
    """
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator)
    for dim in (-1, -2):
        sizes = (2 * torch.rand(shape[dim], generator=generator)).exp()
        values *= sizes if dim == -1 else sizes[:, None]
    return values


def settings(block=(128, 128), **more):
    return {"quant_method": "fp8", "weight_block_size": list(block), **more}


def write(folder, tensors, scheme=None):
    """Writes a single file with no index, and a config.json only if there is a scheme."""
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    if scheme:
        (folder / "config.json").write_text(json.dumps({"quantization_config": scheme}))
    return folder


def quantized_and_plain(source, folder, block=(128, 128), *, exponents=False, **config):
    """Writes a model's checkpoint in FP8, and the same dequantized to fp32. Returns both
    folders.
    """
    values, folder = stored(source), folder.resolve()
    pairs = {
        n: quantize(t, block, exponents=exponents) for n, t in values.items() if n.endswith(LINEAR)
    }

    def encode(tensors):
        for name, (qdata, scales) in pairs.items():
            tensors.update({name: qdata, f"{name}_scale_inv": scales})

    def decode(tensors):
        tensors.update({name: dequantize(*pair, block) for name, pair in pairs.items()})

    scheme = settings(
        block, activation_scheme="dynamic", scale_fmt="ue8m0" if exponents else "float"
    )
    folder.mkdir(exist_ok=True)
    return (
        rewrite(source, folder / "fp8", encode, quantization_config=scheme, **config),
        rewrite(source, folder / "plain", decode, **config),
    )


def same_bits(first, second):
    return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(
        *(each.contiguous().reshape(-1).view(torch.uint8) for each in (first, second))
    )
