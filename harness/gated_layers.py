"""This module gives a `GPTModel` the weights that the bridges add for Qwen4, Muse and Beam.

They have the bridges' names and shards, but compute nothing. `conformance/bridge_families.py` runs
the real modules.
"""

import torch

from harness import cpu_megatron

# isort: split
from megatron.core import parallel_state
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


def without_norms(path, parallel):
    """Returns the stock model for a Qwen4 checkpoint, less the norms that Qwen4 does not have."""

    def edit(layer):
        layer.input_layernorm = layer.pre_mlp_layernorm = IdentityOp

    (model,) = cpu_megatron.build(path, parallel, edit=edit)
    if model.post_process:
        model.decoder.final_layernorm = None
    return model
