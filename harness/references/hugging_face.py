"""This module runs transformers' own `fp8` and `mxfp4`. torchao replaces its MXFP4 quantizer, which
needs a GPU.
"""

from functools import partial
from types import SimpleNamespace

import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from transformers import FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from harness.references import tiny


def fp8(folder, restate=lambda scale: scale, **options):
    """Writes a case. `restate` gives a scale another dtype or shape that transformers loads."""
    model = tiny.model()
    config = FineGrainedFP8Config(modules_to_not_convert=["lm_head"], **options)
    quantizer = SimpleNamespace(quantization_config=config)
    tensors, decoded = model.state_dict(), {}
    for name in tiny.projections(model):
        weight, scale = f"{name}.weight", f"{name}.weight_scale_inv"
        tensors |= Fp8Quantize(quantizer).convert({weight: tensors[weight]})
        tensors[scale] = restate(tensors[scale])
        if config.activation_scheme == "static":
            tensors[f"{name}.activation_scale"] = torch.rand(())
        decoded[weight] = Fp8Dequantize(quantizer)._dequantize_one(
            tensors[weight], tensors[scale], torch.float32
        )
    model.config.quantization_config = config
    tiny.save(folder, model.config, tensors)
    tiny.expect(folder, model.state_dict(), decoded)


def mxfp4(folder):
    model = tiny.model(
        "gpt_oss",
        hidden_size=128,
        intermediate_size=96,
        num_hidden_layers=2,
        head_dim=32,
        num_local_experts=4,
        num_experts_per_tok=2,
        max_position_embeddings=131072,
    )
    tensors, decoded = model.state_dict(), {}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        packed = MXTensor.to_mx(tensors.pop(name).mT.contiguous(), torch.float4_e2m1fn_x2, 32)
        blocks = packed.qdata.view(torch.uint8).unflatten(-1, (-1, 16))
        scales = packed.scale.view(torch.uint8).reshape(blocks.shape[:-1])
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        assert torch.equal(decoded[name].mT, packed.dequantize(torch.float32))
    model.config.quantization_config = Mxfp4Config(
        ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    )
    tiny.save(folder, model.config, tensors)
    tiny.expect(folder, model.state_dict(), decoded)


WRITERS = {
    "fp8-block": fp8,
    "fp8-ue8m0": partial(fp8, scale_fmt="ue8m0"),
    "fp8-ue8m0-uint8": partial(fp8, scale_fmt="ue8m0", restate=lambda s: s.view(torch.uint8)),
    "fp8-ue8m0-float32": partial(fp8, scale_fmt="ue8m0", restate=torch.Tensor.float),
    # The quantizer writes a per-tensor scale as [1, 1], while FP8Linear declares a scalar.
    "fp8-tensor": partial(fp8, weight_block_size=None),
    "fp8-tensor-static": partial(
        fp8, weight_block_size=None, activation_scheme="static", restate=torch.squeeze
    ),
    "mxfp4": mxfp4,
}
