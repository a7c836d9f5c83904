"""This module gives a `GPTModel` the weights that the bridges add for Qwen4, Muse and Beam.

They have the bridges' names and shards, but compute nothing. `conformance/bridge_families.py` runs
the real modules.
"""

import re

import torch
from safetensors.torch import load_file

from harness import cpu_megatron

# isort: split
from megatron.core import parallel_state
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint


class Holder(MegatronModule):
    """This module has weights that are whole on each rank, or that TP splits by rows."""

    def __init__(self, config):
        super().__init__(config)
        self.axes = {}

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        own = self._parameters | self._buffers
        state = make_sharded_tensors_for_checkpoint(own, prefix, self.axes, sharded_offsets)
        for name, child in self.named_children():
            state |= child.sharded_state_dict(f"{prefix}{name}.", sharded_offsets, metadata)
        return state


def own_rows(tensor):
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    return tensor.chunk(ranks)[parallel_state.get_tensor_model_parallel_rank()]


def attach(root, name, like, *, split=False):
    """Gives `root` a blank tensor under a dotted name, and returns the tensor."""
    *path, last = name.split(".")
    module = root
    for step in path:
        if isinstance(getattr(module, step, None), IdentityOp | None) or step.endswith("_bda"):
            vars(module).pop(step, None)
            if not isinstance(module._modules.get(step), Holder):
                module.add_module(step, Holder(root.config))
        module = getattr(module, step)
    blank = torch.full_like(own_rows(like) if split else like, -1)
    if blank.is_floating_point():
        module.register_parameter(last, torch.nn.Parameter(blank))
    else:
        module.register_buffer(last, blank)
    if split:
        module.axes[last] = 0
    return getattr(module, last).detach()


def keep_on_host(hasher, like):
    """Keeps an n-gram table as mcore-bridge does by default, and returns this rank's rows."""
    hasher.host_table, hasher._host_table_loaded = torch.full_like(own_rows(like), -1), False
    hasher.padded_vocab_size = len(like)
    hasher.vocab_start = int(own_rows(torch.arange(len(like)))[0])
    return hasher.host_table


def without_norms(path, parallel, vocab=None):
    """Returns the stock model for a Qwen4 checkpoint, less the norms that Qwen4 does not have."""

    def edit(layer):
        layer.input_layernorm = layer.pre_mlp_layernorm = IdentityOp

    (model,) = cpu_megatron.build(path, parallel, vocab=vocab, edit=edit)
    if model.post_process:
        model.decoder.final_layernorm = None
    return model


def build(path, parallel, *, vocab):
    """Returns a Qwen4 with mcore-bridge's names, whose loss depends on each row of its tables."""
    model, tables = without_norms(path, parallel, vocab), []
    stored = load_file(path / "model.safetensors")
    for name, tensor in stored.items():
        if not re.search(r"hyper_connection|\.ple\.|\.indexer\.", name):
            continue
        own = name.removeprefix("model.").replace("self_attn.", "self_attention.")
        if ".shard_" not in name:
            attach(model.decoder, own, tensor)
        elif ".shard_0." in name:
            parts = [
                each for key, each in stored.items() if key.startswith(name[: -len("0.weight")])
            ]
            tables.append(own.replace("shard_0.", ""))
            attach(model.decoder, tables[-1], torch.cat(parts), split=True)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.removeprefix("decoder.") in tables)

    def scale(decoder, _, hidden):
        own = sum(decoder.get_parameter(name).sin().sum() for name in tables)
        return hidden * (1 + 0.01 * reduce_from_tensor_model_parallel_region(own))

    model.decoder.register_forward_hook(scale)
    # In training mode, experts would insist on sequence parallelism.
    for layer in model.decoder.layers:
        layer.mlp.train = lambda _: None
    return [model]
