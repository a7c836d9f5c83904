"""This module lists the frameworks that a checkpoint can be converted to, by name."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.layouts.framework import Framework
from dcp_hf.layouts.megatron.torch_dist.files import TorchDist
from dcp_hf.layouts.mindformers.layout import MindFormers
from dcp_hf.layouts.mindspeed.files import MindSpeed
from dcp_hf.layouts.options import Options, check_known
from dcp_hf.layouts.trtllm.layout import Trtllm
from dcp_hf.layouts.vllm.files import Vllm

_ALL: tuple[type[Framework], ...] = (TorchDist, Vllm, MindSpeed, Trtllm, MindFormers)
FRAMEWORKS = {framework.name: framework for framework in _ALL}


def framework_named(name: object) -> type[Framework]:
    """Returns the framework for the `to` or `layout` argument of a conversion."""
    if not isinstance(name, str) or name not in FRAMEWORKS:
        raise Error(f"The layout must be one of {', '.join(['hf', *FRAMEWORKS])}, not {name!r}.")
    return FRAMEWORKS[name]


def options_of(framework: type[Framework], given: Mapping[str, Any]) -> Options:
    """Returns a framework's checked options from a conversion's keywords."""
    check_known(framework.name, given, [field.name for field in fields(framework.options_class)])
    return framework.options_class(**given)
