"""This module converts between activation functions and their names in transformers."""

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch.nn import functional

from dcp_hf.errors import Error

TANH_GELU = "gelu_pytorch_tanh"
UNKNOWN = "a function that transformers does not have"
_FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    TANH_GELU: partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "mish": functional.mish,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
_SYNONYMS = {
    "swish": "silu",
    "gelu_python": "gelu",
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"), TANH_GELU),
}


def canonical_name(name: str) -> str:
    """Returns one name for each function, and `UNKNOWN` for any that `name_of` cannot tell."""
    name = _SYNONYMS.get(name, name)
    return name if name in _FUNCTIONS else UNKNOWN


def function_named(name: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns the function object that megatron-core's fused kernels recognize."""
    from megatron.core.activations import fast_gelu, squared_relu
    from megatron.core.fusions.fused_bias_geglu import quick_gelu

    functions: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "silu": functional.silu,
        "gelu": functional.gelu,
        TANH_GELU: fast_gelu,
        "quick_gelu": quick_gelu,
        "relu2": squared_relu,
    }
    if canonical_name(name) not in functions:
        raise Error(f"config.json's activation {name!r} is none of {', '.join(functions)}.")
    return functions[canonical_name(name)]


@lru_cache(maxsize=16)
def name_of(function: Callable[..., Any]) -> str | None:
    """Identifies a function by its values. Returns None if it cannot be run on the CPU."""
    points = torch.linspace(-12, 12, 49, dtype=torch.float32, device="cpu")
    try:
        # Megatron wraps its own in torch.compile, which would take seconds to run once.
        with torch.no_grad():
            values = inspect.unwrap(function)(points.clone())
        matching = (
            n for n, f in _FUNCTIONS.items() if torch.allclose(values, f(points), atol=1e-5)
        )
        return next(matching, UNKNOWN)
    except Exception:
        return None
