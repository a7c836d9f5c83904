"""Lets ms-swift's trainer build, wrap and save a model on CPU ranks, with mcore-bridge's own LoRA.

Importing this module patches the whole process. It adds to `cpu_trainers` what those LoRA layers
expect of Transformer Engine's linear layers.
"""

from unittest.mock import MagicMock

from harness import cpu_trainers, engine_layers  # noqa: F401

# isort: split
import modelscope
import torch
from megatron.core.extensions import transformer_engine as engine
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

# ruff: noqa: E402
torch.cuda.current_stream = torch.cuda.stream = MagicMock()
# The trainer imports this function, which would ask a hub for a newer model.
modelscope.check_local_model_is_latest = None

import swift.megatron.arguments
import swift.megatron.utils.utils
from mcore_bridge.tuners import lora, patcher
from swift.megatron.trainers.base import TrainerState  # noqa: F401

# Transformer Engine's parallel layers are subclasses of TELinear, and these stand-ins are not.
_LINEAR = (engine.TELinear, engine.TEColumnParallelLinear, engine.TERowParallelLinear)
patcher.TELinear = swift.megatron.utils.utils.TELinear = _LINEAR


def _features(_, layer):
    """Returns a layer's inputs and outputs, as mcore-bridge reads them for this kind of layer."""
    outputs, inputs = layer.weight.shape
    return layer.input_size if isinstance(layer, RowParallelLinear) else inputs, outputs


def _replicated(layer, prefix="", sharded_offsets=(), metadata=None):
    state = layer.state_dict(keep_vars=True)
    return make_sharded_tensors_for_checkpoint(state, prefix, None, sharded_offsets)


def _row_without_bias_add(layer, *arguments, _init=RowParallelLinear.__init__, **options):
    """megatron-core's own layer refuses to add an expert's bias, even if it has none."""
    _init(layer, *arguments, **options)
    layer.skip_bias_add |= layer.bias is None


def _forward_with_norm(layer, hidden):
    scale = layer.layer_norm_weight + layer.config.layernorm_zero_centered_gamma
    normed = torch.rms_norm(hidden, scale.shape, scale, layer.config.layernorm_epsilon)
    result, bias = ColumnParallelLinear.forward(layer, normed)
    return (result, normed) if getattr(layer, "return_layernorm_output", False) else result, bias


lora._build_local_te_linear = lambda inputs, outputs, *_, **__: engine.TELinear(inputs, outputs)
engine.TELinear.__repr__ = torch.nn.Linear.__repr__
engine.TELinear.sharded_state_dict = _replicated
RowParallelLinear.__init__ = _row_without_bias_add
lora.LoraParallelLinear._get_in_out_features = _features
engine_layers._NormedColumn.forward = _forward_with_norm
