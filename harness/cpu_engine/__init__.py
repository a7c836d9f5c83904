"""This package runs Transformer Engine's FP8 tensors on a CPU, also in megatron-core models.

With a GPU and an installed Transformer Engine, `REAL` is true and nothing is replaced. Otherwise
importing this package makes `transformer_engine.pytorch.tensor` importable for the whole process,
except from megatron-core, with `extension` in place of the compiled code.
"""

import re
from types import MethodType

import torch

from harness.cpu_engine import imports

REAL = imports.real()
if not REAL:
    imports.without_extension()

from transformer_engine.pytorch import constants  # noqa: E402
from transformer_engine.pytorch import tensor as engine  # noqa: E402

# Earlier releases have this enum only in their extension.
DType = getattr(constants, "DType", None) or constants.tex.DType

RECIPES = ("blockwise", "blockwise-fp32", "blockwise-1d", "current", "delayed", "mxfp8")
_LINEAR_WEIGHT = re.compile(r"(.*\.linear_\w+)\.(weight\d*)")


def _quantizer(recipe, columnwise, device):
    common = {"fp8_dtype": DType.kFloat8E4M3, "rowwise": True, "columnwise": columnwise}
    match recipe:
        case "blockwise":
            return engine.Float8BlockQuantizer(**common)
        case "blockwise-fp32":
            return engine.Float8BlockQuantizer(force_pow_2_scales=False, **common)
        case "blockwise-1d":
            return engine.Float8BlockQuantizer(block_scaling_dim=1, **common)
        case "current":
            return engine.Float8CurrentScalingQuantizer(device=device, **common)
        case "delayed":
            # As in a layer that has taken no step yet.
            scale, amax = torch.ones(1, device=device), torch.zeros(1, device=device)
            return engine.Float8Quantizer(scale, amax, **common)
        case "mxfp8":
            return engine.MXFP8Quantizer(**common)
    raise ValueError(f"{recipe!r} is not one of {RECIPES}")


def _init_val(parameter):
    return vars(parameter).get("_high_precision_init_val")


def _clear_init_val(parameter):
    vars(parameter).pop("_high_precision_init_val", None)


def quantized(tensor, recipe, *, columnwise=True, init_val=False):
    """Returns `tensor` as an E4M3 parameter, on the GPU if `REAL`. MXFP8 needs multiples of 32.

    With `init_val` it keeps the unquantized values, from which master weights are made.
    """
    source = tensor.detach().to("cuda" if REAL else "cpu").contiguous()
    parameter = torch.nn.Parameter(_quantizer(recipe, columnwise, source.device)(source))
    if init_val:
        parameter._high_precision_init_val = source.to("cpu", copy=True)
        parameter.get_high_precision_init_val = MethodType(_init_val, parameter)
        parameter.clear_high_precision_init_val = MethodType(_clear_init_val, parameter)
    return parameter


def convert(chunks, recipe, **options):
    """Quantizes the linear weights of the decoder layers in place, as `fp8_param=True` does.

    NaN becomes noise that is the same on every rank; other values are kept. `options` are those
    of `quantized`.
    """
    generator = torch.Generator().manual_seed(0)
    for chunk in chunks:
        layers = chunk.decoder.layers
        for path, plain in list(layers.named_parameters()):
            if found := _LINEAR_WEIGHT.fullmatch(path):
                noise = torch.randn(plain.shape, generator=generator).to(plain.dtype)
                parameter = quantized(torch.where(plain.isnan(), noise, plain), recipe, **options)
                vars(parameter).update(vars(plain) | vars(parameter))
                layers.get_submodule(found[1]).register_parameter(found[2], parameter)
    return chunks


def grouped_experts(chunks):
    """Turns each `SequentialMLP` into a `TEGroupedMLP` in place, before or after `convert`."""
    # Importing megatron-core takes seconds, and `quantized` has no need of it.
    from harness.cpu_engine.grouped import regrouped

    for chunk in chunks:
        for layer in chunk.decoder.layers:
            if hasattr(layer.mlp, "experts"):
                layer.mlp.experts = regrouped(layer.mlp.experts)
    return chunks
