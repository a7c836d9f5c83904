"""This module writes checkpoints of about 1 GB each, and builds two ranks' models of them."""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dcp_hf
from benchmarks import checkpoints

LAYERS = 2
# As in Qwen3-30B-A3B, whose experts' tensors are each smaller than the least part of an upload.
HIDDEN, EXPERT_FFN, HEADS, KV_HEADS, HEAD = 2048, 768, 32, 4, 128
EXPERTS = 48


def dense(folder):
    return checkpoints.write(folder, LAYERS)


def experts(folder):
    """Writes an MoE model's random bf16 weights, with a file for each layer."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=checkpoints.VOCAB,
        hidden_size=HIDDEN,
        moe_intermediate_size=EXPERT_FFN,
        num_experts=EXPERTS,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD,
        tie_word_embeddings=True,
    )
    config.save_pretrained(folder)
    layer = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        "self_attn.q_norm": (HEAD,),
        "self_attn.k_norm": (HEAD,),
        "self_attn.q_proj": (HEADS * HEAD, HIDDEN),
        "self_attn.k_proj": (KV_HEADS * HEAD, HIDDEN),
        "self_attn.v_proj": (KV_HEADS * HEAD, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HEADS * HEAD),
        "mlp.gate": (EXPERTS, HIDDEN),
    }
    for expert in range(EXPERTS):
        layer[f"mlp.experts.{expert}.gate_proj"] = (EXPERT_FFN, HIDDEN)
        layer[f"mlp.experts.{expert}.up_proj"] = (EXPERT_FFN, HIDDEN)
        layer[f"mlp.experts.{expert}.down_proj"] = (HIDDEN, EXPERT_FFN)
    groups = [{f"layers.{i}.{name}": each for name, each in layer.items()} for i in range(LAYERS)]
    groups[0] |= {"embed_tokens": (checkpoints.VOCAB, HIDDEN), "norm": (HIDDEN,)}

    generator, weight_map = torch.Generator().manual_seed(0), {}
    pool = torch.randn(HEADS * HEAD * HIDDEN + 2**24, generator=generator).bfloat16()
    for number, group in enumerate(groups, 1):
        file, values = f"model-{number:05}-of-{LAYERS:05}.safetensors", {}
        for name, shape in group.items():
            start = int(torch.randint(2**24, (), generator=generator))
            value = pool[start : start + torch.Size(shape).numel()].view(shape)
            values[f"model.{name}.weight"] = value.clone()
        save_file(values, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(values, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def size(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def _megatron(folder, **sizes):
    from harness import cpu_megatron

    parallel = cpu_megatron.Parallel(**sizes, config={"params_dtype": torch.bfloat16, "bf16": True})
    (model,) = cpu_megatron.build(transformers.AutoConfig.from_pretrained(folder), parallel)
    state = partial(dcp_hf.megatron.state_dict, model.bfloat16())
    return state, [weight.detach() for weight in model.parameters()]


def _fsdp(folder):
    config, mesh = transformers.AutoConfig.from_pretrained(folder), init_device_mesh("cpu", (2,))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    return model.state_dict, [weight.detach().to_local() for weight in model.parameters()]


class Model(NamedTuple):
    checkpoint: Callable
    # Given the checkpoint's folder: a function that makes the state dict, and this rank's tensors.
    build: Callable


MODELS = {
    "EP=2": Model(experts, partial(_megatron, ep=2, dp=2)),
    "TP=2": Model(dense, partial(_megatron, tp=2)),
    "FSDP2": Model(dense, _fsdp),
}
