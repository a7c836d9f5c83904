"""This module runs NVIDIA ModelOpt, through its own calibration and `export_hf_checkpoint`."""

import json
from functools import partial
from unittest import mock

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint, quant_utils, unified_export_hf
from modelopt.torch.quantization.nn import TensorQuantizer
from modelopt.torch.quantization.qtensor import FP8QTensor, INT8QTensor, MXFP8QTensor, NVFP4QTensor
from modelopt.torch.quantization.tensor_quant import fake_tensor_quant

from harness.references import tiny

BLOCK = 128


def write(folder, recipe, side_file_only=False, **settings):
    model = tiny.model(**settings)
    names = list(model.state_dict())
    shapes = {name: linear.weight.shape for name, linear in tiny.projections(model).items()}
    tokens = torch.randint(model.config.vocab_size, (1, 8))
    mtq.quantize(model, recipe, lambda model: model(tokens))
    spy = mock.Mock(wraps=unified_export_hf.to_quantized_weight)
    with mock.patch.object(unified_export_hf, "to_quantized_weight", spy):
        export_hf_checkpoint(model, export_dir=folder / "checkpoint")
    if side_file_only:
        path = folder / "checkpoint" / "config.json"
        config = json.loads(path.read_text())
        del config["quantization_config"]
        path.write_text(json.dumps(config, indent=2))
    tensors, decoded = tiny.stored(folder), {}
    for name, shape in shapes.items():
        state = tiny.under(name, tensors)
        if "weight_scale" in state:
            decoded[f"{name}.weight"] = _smoothed(_decode(state, shape, spy), state)
    tiny.expect(folder, names, decoded)


def _decode(state, shape, spy):
    qdata, scale = state["weight"], state["weight_scale"]

    def decode(kind, **arguments):
        return kind(shape, torch.float32, qdata).dequantize(**arguments)

    if scale.dtype == torch.float8_e4m3fn:
        double_scale = state["weight_scale_2"]
        return decode(NVFP4QTensor, scale=scale, double_scale=double_scale, block_sizes={-1: 16})
    if qdata.dtype == torch.uint8:
        calls = (call.args for call in spy.call_args_list)
        return _int4(state, next(weight for weight, used, *_ in calls if torch.equal(used, scale)))
    if scale.dtype == torch.uint8:
        return decode(MXFP8QTensor, scale=scale)
    if scale.ndim == 4:
        return decode(FP8QTensor, scale=scale[:, 0, :, 0], block_sizes={-1: BLOCK, -2: BLOCK})
    return decode(INT8QTensor if qdata.dtype == torch.int8 else FP8QTensor, scale=scale.view(-1, 1))


def _int4(state, weight):
    """Returns ModelOpt's simulated values, which pack to this layout. ModelOpt cannot unpack it."""
    scale = state["weight_scale"]
    groups = weight.unflatten(-1, (-1, BLOCK))
    values = fake_tensor_quant(groups, 7 * scale[..., None], None, 4, False, False).flatten(-2)
    assert torch.equal(quant_utils.pack_int4_in_uint8(values, scale, BLOCK), state["weight"])
    return values


def _smoothed(weight, state):
    """Scaling each input of a layer is the same as scaling each column of its weight."""
    if "pre_quant_scale" not in state:
        return weight
    smoother = TensorQuantizer(if_quant=False)
    smoother.pre_quant_scale = state["pre_quant_scale"].float()
    return smoother(weight)


def _extend(recipe, *entries):
    return recipe | {"quant_cfg": [*recipe["quant_cfg"], *entries]}


def _only(pattern, recipe):
    """Returns the recipe's weight and input quantizers, for the modules that match `pattern`."""
    return [
        entry | {"quantizer_name": pattern + entry["quantizer_name"]}
        for entry in recipe["quant_cfg"]
        if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer")
    ]


FP8_WITH_CACHE = _extend(mtq.FP8_DEFAULT_CFG, *mtq.FP8_KV_CFG["quant_cfg"])
MIXED = _extend(
    mtq.FP8_DEFAULT_CFG,
    *_only("*layers.0.mlp", mtq.NVFP4_DEFAULT_CFG),
    *_only("*layers.1.mlp", mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG),
    {"quantizer_name": "*layers.1.self_attn*", "enable": False},
)
WRITERS = {
    "modelopt-fp8": partial(write, recipe=FP8_WITH_CACHE),
    "modelopt-fp8-side-file": partial(write, recipe=FP8_WITH_CACHE, side_file_only=True),
    "modelopt-fp8-channel": partial(write, recipe=mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG),
    "modelopt-fp8-block": partial(write, recipe=mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG),
    "modelopt-int8": partial(write, recipe=mtq.INT8_WEIGHT_ONLY_CFG),
    "modelopt-int8-smoothquant": partial(write, recipe=mtq.INT8_SMOOTHQUANT_CFG),
    "modelopt-nvfp4": partial(write, recipe=mtq.NVFP4_DEFAULT_CFG),
    "modelopt-mxfp8": partial(write, recipe=mtq.MXFP8_DEFAULT_CFG),
    # In bfloat16 many weights lie halfway between steps, where simulation and export disagree.
    "modelopt-w4a16-awq": partial(write, recipe=mtq.INT4_AWQ_CFG, dtype=torch.float32),
    "modelopt-w4a8-awq": partial(write, recipe=mtq.W4A8_AWQ_BETA_CFG, dtype=torch.float32),
    "modelopt-mixed": partial(write, recipe=MIXED, num_hidden_layers=2),
}
