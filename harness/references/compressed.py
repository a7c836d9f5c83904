"""This module runs compressed-tensors. It observes the ranges itself, since calibration belongs to
llm-compressor.
"""

import json
from functools import partial
from unittest import mock

import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.compressors.nvfp4 import base as nvfp4
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from harness.references import tiny


def scheme(preset, targets=("Linear",), **weights):
    fields = preset_name_to_scheme(preset, list(targets)).model_dump()
    fields["weights"] |= weights
    return QuantizationScheme.model_validate(fields)


def write(folder, schemes, ignore=("lm_head",), verbatim=False, **settings):
    """Writes a case. The library rewrites targets so that none overlap, unless they are
    `verbatim`.
    """
    model = tiny.model(**settings)
    names = list(model.state_dict())
    groups = {f"group_{index}": group for index, group in enumerate(schemes)}
    config = QuantizationConfig(config_groups=groups, ignore=list(ignore))
    apply_quantization_config(model, config, show_progress=False)
    for module in _quantized(model).values():
        _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    if verbatim:
        # Only after compressing, which gives an overlapped group the format of its rival.
        config.format = compressor.quantization_config.format
        for group in config.config_groups.values():
            group.format = infer_module_format(torch.nn.Linear, group)
        config.quantization_status = compressor.quantization_config.quantization_status
        compressor = ModelCompressor(config)
    tiny.save(folder, model.config, model.state_dict())
    compressor.update_config(folder / "checkpoint")
    tiny.expect(folder, names, _decode(folder, type(model), model.config))


def _quantized(model):
    modules = tiny.projections(model).items()
    return {name: module for name, module in modules if hasattr(module, "quantization_scheme")}


def _calibrate(module):
    weight, args = module.weight, module.quantization_scheme.weights
    tile = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "block": args.block_structure,
    }.get(args.strategy, (1, args.group_size))
    largest = partial(torch.nn.functional.max_pool2d, kernel_size=tuple(tile), ceil_mode=True)
    low, high = -largest(-weight[None])[0], largest(weight[None])[0]
    global_scale = None
    if hasattr(module, "weight_global_scale"):
        global_scale = module.weight_global_scale.copy_(generate_gparam(low.min(), high.max()))
    scale, zero = calculate_qparams(low, high, args, global_scale)
    module.weight_scale.copy_(scale.reshape(module.weight_scale.shape))
    module.weight_zero_point.copy_(zero.reshape(module.weight_scale.shape))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(module, name):
            getattr(module, name).uniform_(0.1, 0.5)


def _decode(folder, architecture, config):
    """Decodes from the files alone, so that the library picks each layer's group from the
    config.
    """
    written = json.loads((folder / "checkpoint" / "config.json").read_text())
    with torch.device("meta"):
        model = architecture(config)
    quantization = QuantizationConfig.model_validate(written["quantization_config"])
    apply_quantization_config(model, quantization, show_progress=False)
    tensors, decoded = tiny.stored(folder), {}
    # The result has the dtype of the scale, or for FP4 that of the unpacked data.
    unpack = partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)
    with mock.patch.object(nvfp4, "unpack_fp4_from_uint8", unpack):
        for name, module in _quantized(model).items():
            state, group = tiny.under(name, tensors), module.quantization_scheme
            if state["weight_scale"].dtype == torch.bfloat16:
                state["weight_scale"] = state["weight_scale"].float()
            compressor = BaseCompressor.get_value_from_registry(group.format)
            decoded[f"{name}.weight"] = compressor.decompress(state, group)["weight"]
    return decoded


def case(*schemes, **options):
    return partial(write, schemes=schemes, **options)


CHANNEL = {"strategy": "channel", "group_size": None}
# The targets overlap, and neither the first nor the last matching group always wins.
MIXED = case(
    scheme("W8A16", [r"re:model\.layers\.\d+\.mlp"], strategy="group", group_size=64),
    scheme("W4A16", ["Linear"]),
    scheme("FP8_DYNAMIC", ["re:.*[qk]_proj$", "re:.*down_proj$"]),
    scheme("W4A16_ASYM", ["model.layers.0.mlp.down_proj"], group_size=32),
    scheme("NVFP4A16", ["model.layers.1.self_attn.q_proj", "re:model.layers.1.*(up|v)_proj"]),
    ignore=["lm_head", r"re:.*layers\.1\.self_attn\.[ko]_proj"],
    num_hidden_layers=2,
)
WRITERS = {
    "ct-fp8-tensor": case(scheme("FP8")),
    "ct-fp8-channel": case(scheme("FP8_DYNAMIC")),
    "ct-fp8-block": case(scheme("FP8_BLOCK")),
    # Two blocks divide 192 evenly, so a block size inferred from the shapes is silently wrong.
    "ct-fp8-block-partial": case(scheme("FP8_BLOCK"), hidden_size=192, intermediate_size=328),
    "ct-fp8-block-64": case(scheme("FP8_BLOCK", block_structure=[64, 64])),
    "ct-int8-channel": case(scheme("W8A8")),
    "ct-int8-channel-asymmetric": case(scheme("W8A8", symmetric=False)),
    "ct-int8-packed": case(scheme("W8A16", **CHANNEL)),
    "ct-int8-packed-asymmetric": case(
        scheme("W8A16", strategy="group", group_size=64, symmetric=False)
    ),
    "ct-int4-group": case(scheme("W4A16")),
    "ct-int4-group-asymmetric": case(scheme("W4A16_ASYM", group_size=32)),
    "ct-int4-channel": case(scheme("W4A16", **CHANNEL)),
    # The last word is padded: of the weights in down_proj, of the zero points in gate and up.
    "ct-int4-channel-ragged": case(scheme("W4A16_ASYM", **CHANNEL), intermediate_size=99),
    "ct-nvfp4": case(scheme("NVFP4")),
    "ct-mxfp4": case(scheme("MXFP4A16")),
    "ct-mxfp8": case(scheme("MXFP8")),
    "ct-mixed": MIXED,
    "ct-mixed-overlapping": partial(MIXED, verbatim=True),
}
