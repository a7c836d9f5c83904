"""This module builds megatron-core's `TEGroupedMLP` over a grouped linear layer in plain torch."""

import ast
import functools
import inspect
from types import SimpleNamespace

import torch
from megatron.core.extensions import transformer_engine as wrappers
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import TEGroupedMLP

_CLASSES = ("TEGroupedLinear", "TEColumnParallelGroupedLinear", "TERowParallelGroupedLinear")


class _GroupedLinear(torch.nn.Module):
    """This layer does what megatron-core asks of Transformer Engine's. It gets its parameters
    later.
    """

    def __init__(self, *, num_gemms, bias, return_bias, **_):
        super().__init__()
        self.num_gemms, self.use_bias, self.return_bias = num_gemms, bias, return_bias
        self.fp8 = self.fp8_calibration = False
        self.fp8_meta = {"fp8_checkpoint": False}

    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def forward(self, rows, counts, is_first_microbatch):
        biases = [getattr(self, f"bias{index}", None) for index in range(self.num_gemms)]
        parts = [
            torch.nn.functional.linear(
                part, getattr(self, f"weight{index}"), None if self.return_bias else biases[index]
            )
            for index, part in enumerate(rows.split(counts))
        ]
        return (torch.cat(parts), biases) if self.return_bias else torch.cat(parts)


@functools.cache
def _submodules():
    """Runs the class statements that megatron-core skips when it has no Transformer Engine."""
    scope = vars(wrappers) | {
        "te": SimpleNamespace(pytorch=SimpleNamespace(GroupedLinear=_GroupedLinear)),
        "is_te_min_version": lambda *_: True,
        "_get_extra_te_kwargs": lambda _config: {},
    }
    nodes = ast.walk(ast.parse(inspect.getsource(wrappers)))
    body = [node for node in nodes if isinstance(node, ast.ClassDef) and node.name in _CLASSES]
    exec(compile(ast.Module(body, []), wrappers.__file__, "exec"), scope)
    return MLPSubmodules(linear_fc1=scope[_CLASSES[1]], linear_fc2=scope[_CLASSES[2]])


def regrouped(sequential):
    """Returns a `TEGroupedMLP` that shares its parameters with a `SequentialMLP`."""
    experts, groups = sequential.local_experts, ProcessGroupCollection.use_mpu_process_groups()
    grouped = TEGroupedMLP(len(experts), sequential.config, _submodules(), groups)
    for index, expert in enumerate(experts):
        for path, parameter in expert.named_parameters():
            linear, name = path.split(".")
            grouped.get_submodule(linear).register_parameter(f"{name}{index}", parameter)
    return grouped.train(sequential.training)
