"""This module has shorthand for the tests of the weight sync, and slices vLLM's tensors."""

import re
from types import SimpleNamespace

import pytest
import torch

import dcp_hf
from tests.support.loading import load
from tests.support.megatron_models import build, weights

TWO = {"num_hidden_layers": 2}
TIED = TWO | {"tie_word_embeddings": True}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def stepped(values, steps=1):
    """Returns what `step` makes of a model's weights. No value stays as the source has it."""
    for _ in range(steps):
        values = {name: tensor * -1.5 + 0.25 for name, tensor in values.items()}
    return values


def step(tensors):
    """Changes every value in place, as an optimizer step would. A tied tensor changes once."""
    for tensor in {id(each): each for each in tensors}.values():
        tensor.data.mul_(-1.5).add_(0.25)


def trained(checkpoint, parallel=None, **options):
    """Returns a Megatron model one step away from its checkpoint, with nonzero padding."""
    chunks = build(checkpoint, parallel, **options)
    load(dcp_hf.megatron.state_dict(chunks), checkpoint.path)
    step(weights(chunks).values())
    return chunks


def nans(tensors, dtype=None):
    return {name: torch.full_like(each, torch.nan, dtype=dtype) for name, each in tensors.items()}


def error_of(call, *arguments, **options):
    with pytest.raises(dcp_hf.Error) as caught:
        call(*arguments, **options)
    return str(caught.value)


def gather_in_flight(chunk):
    """Returns a mock of Megatron's DDP wrapper whose parameter gather has not ended."""
    config = SimpleNamespace(overlap_param_gather=True)
    group = SimpleNamespace(ddp_config=config, param_gather_handle=1, param_gather_dispatched=True)
    return SimpleNamespace(module=chunk, bucket_groups=[group])


def vllm_tensors(hf, config, tp, rank):
    """Returns one vLLM rank's tensors, for Llama, Qwen2, Qwen3 or Qwen3-MoE without EP."""
    kv, state = config.num_key_value_heads, {}

    def part(name, dim=0):
        return hf[name].chunk(tp, dim)[rank]

    def heads(name):
        return part(name) if tp <= kv else hf[name].chunk(kv)[rank // (tp // kv)]

    def gate_up(module):
        return torch.cat([part(f"{module}.gate_proj.weight"), part(f"{module}.up_proj.weight")])

    for name, tensor in hf.items():
        if name in (EMBEDDING, HEAD):
            padding = tensor.new_zeros(-len(tensor) % 64, tensor.shape[1])
            state[name] = torch.cat([tensor, padding]).chunk(tp)[rank]
        elif ".q_proj." in name:
            k, v = (heads(name.replace("q_proj", each)) for each in ("k_proj", "v_proj"))
            state[name.replace("q_proj", "qkv_proj")] = torch.cat([part(name), k, v])
        elif found := re.fullmatch(r"(.*\.experts)\.0\.up_proj\.weight", name):
            experts = [f"{found[1]}.{number}" for number in range(config.num_experts)]
            downs = [part(f"{each}.down_proj.weight", 1) for each in experts]
            state[f"{found[1]}.routed_experts.w13_weight"] = torch.stack([*map(gate_up, experts)])
            state[f"{found[1]}.routed_experts.w2_weight"] = torch.stack(downs)
        elif name.endswith("mlp.up_proj.weight"):
            module = name.removesuffix(".up_proj.weight")
            state[f"{module}.gate_up_proj.weight"] = gate_up(module)
        elif name.endswith(("o_proj.weight", "mlp.down_proj.weight")):
            state[name] = part(name, 1)
        elif "_proj." not in name:
            state[name] = tensor
    return {name: tensor.contiguous() for name, tensor in state.items()}
