"""The stacks that a checkpoint can be converted to, by name."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.layouts.framework import Framework
from dcp_hf.layouts.megatron.torch_dist.files import TorchDist
from dcp_hf.layouts.mindformers.layout import MindFormers
from dcp_hf.layouts.mindspeed.files import MindSpeed
from dcp_hf.layouts.options import Options
from dcp_hf.layouts.trtllm.layout import Trtllm
from dcp_hf.layouts.vllm.files import Vllm

_ALL: tuple[type[Framework], ...] = (TorchDist, Vllm, MindSpeed, Trtllm, MindFormers)
FRAMEWORKS = {stack.name: stack for stack in _ALL}


def framework_named(name: object) -> type[Framework]:
    if not isinstance(name, str) or name not in FRAMEWORKS:
        raise Error(f"The layout must be one of {', '.join(['hf', *FRAMEWORKS])}, not {name!r}.")
    return FRAMEWORKS[name]


def options_of(stack: type[Framework], given: Mapping[str, Any]) -> Options:
    known = [each.name for each in fields(stack.options_class)]
    if unknown := sorted(given.keys() - set(known)):
        raise Error(
            f"The {stack.name} layout has no {' or '.join(unknown)}. It takes {', '.join(known)}."
        )
    return stack.options_class(**given)
