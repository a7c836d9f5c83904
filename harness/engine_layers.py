"""This module puts plain torch modules in place of Transformer Engine's in megatron-core 0.21.

`install` patches the modules of Megatron's that have been imported. The replacements have
Transformer Engine's parameter names and extra state, and so its checkpoint keys.
"""

import sys

import torch

from harness import cpu_megatron, grouped, layers

# isort: split
from megatron.core.extensions import transformer_engine as engine
from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider
from megatron.core.models import backends
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint


class _ExtraState:
    def get_extra_state(self):
        return None

    def set_extra_state(self, state):
        pass


class _LayerNorm(_ExtraState, torch.nn.LayerNorm):
    pass


class _Norm(_ExtraState, torch.nn.RMSNorm):
    def __new__(cls, config=None, hidden_size=None, eps=1e-5, **_):
        if config is not None and config.normalization == "LayerNorm":
            return _LayerNorm(hidden_size, eps, dtype=config.params_dtype)
        return super().__new__(cls)

    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.zero_centered_gamma = config.layernorm_zero_centered_gamma

    def forward(self, hidden):
        scale = self.weight + self.zero_centered_gamma
        return torch.rms_norm(hidden, self.normalized_shape, scale, self.eps)


class _Linear(_ExtraState, layers.Duplicated):
    parallel_mode = "duplicated"


class _Column(ColumnParallelLinear):
    pass


class _Row(RowParallelLinear):
    pass


class _NormedColumn(ColumnParallelLinear):
    def __init__(self, input_size, output_size, *, config, **options):
        super().__init__(input_size, output_size, config=config, **options)
        self.layer_norm_weight = torch.nn.Parameter(
            torch.ones(input_size, dtype=config.params_dtype)
        )

    def forward(self, hidden):
        scale = self.layer_norm_weight + self.config.layernorm_zero_centered_gamma
        normed = torch.rms_norm(hidden, scale.shape, scale, self.config.layernorm_epsilon)
        return super().forward(normed)

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        state, axes = self.state_dict(keep_vars=True), {"weight": 0, "bias": 0}
        return make_sharded_tensors_for_checkpoint(state, prefix, axes, sharded_offsets)


class _Attention(cpu_megatron._Attention):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        # The trainers leave `kv_channels` alone for latent attention, whose values are wider.
        self.hidden_size_per_partition = -1


_REPLACEMENTS = {
    "TESpecProvider": TESpecProvider,
    "TENorm": _Norm,
    "LayerNormImpl": _Norm,
    "TELinear": _Linear,
    "TEColumnParallelLinear": _Column,
    "TERowParallelLinear": _Row,
    "TELayerNormColumnParallelLinear": _NormedColumn,
    "TEDotProductAttention": _Attention,
    "TEColumnParallelGroupedLinear": grouped.TEColumnParallelGroupedLinear,
    "TERowParallelGroupedLinear": grouped.TERowParallelGroupedLinear,
}
_LayerNorm.__name__ = "TENorm"
# Megatron-Bridge tells how a module is sharded by the name of its class.
for _name, _kind in reversed(_REPLACEMENTS.items()):
    _kind.__name__ = _name


def install():
    if engine.TENorm is not _Norm:
        # A dataclass may hold this as a default.
        engine.TENorm.__new__ = lambda _, *arguments, **options: _Norm(*arguments, **options)
    require = getattr(backends, "require", object())
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron."):
            held = vars(module)
            held.update({key: kind for key, kind in _REPLACEMENTS.items() if key in held})
            if held.get("require") is require:
                module.require = lambda *_, **__: None
            if name.endswith("transformer_engine_spec_provider"):
                module.is_te_min_version = lambda *_: True
    engine.TEGroupedLinear = grouped.GroupedLinear
