"""The options of a layout, as dataclasses whose fields are keywords and command-line flags.

`dcp-hf --help` imports this module and those that declare options, so they must not import torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import accumulate
from typing import Any, get_args, get_origin

from dcp_hf.errors import Error


def option(default: Any, about: str) -> Any:
    """A field of a stack's `Options`: a bool, an int, a str or a tuple of either of the last."""
    return field(default=default, metadata={"help": about})


@dataclass(frozen=True)
class Options:
    """Each field is a keyword of `dcp_hf.convert` and a flag of `dcp-hf convert`."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if isinstance(value, list):
                object.__setattr__(self, each.name, tuple(value))
            if not _fits(getattr(self, each.name), each.type):
                kind = getattr(each.type, "__name__", "") if type(each.type) is type else each.type
                raise Error(f"{each.name} must be of the type {kind}, not {value!r}.")
            if each.name in SIZES and value is not None and not 1 <= value <= MAX_SIZE:
                raise Error(f"{each.name} must be from 1 to {MAX_SIZE:,}, not {value!r}.")


def _fits(value: object, kind: Any) -> bool:
    if get_origin(kind) is tuple:
        return type(value) is tuple and all(type(each) is get_args(kind)[0] for each in value)
    return type(value) in (get_args(kind) or [kind])


MAX_SIZE = 65_536
SIZES = {
    "tp": "tensor-parallel size",
    "pp": "pipeline-parallel size",
    "vpp": "virtual stages on each pipeline rank",
    "ep": "expert-parallel size",
    "etp": "tensor-parallel size within an expert",
    "cp": "context-parallel size",
    "dp": "data-parallel size",
}


def size(name: str, default: int | None = 1) -> Any:
    return option(default, SIZES[name])


def stages(counts: Sequence[int], pp: int, layers: int, option: str) -> list[range]:
    """Each stage's layers, from how many it has."""
    whole = all(type(count) is int and count >= 0 for count in counts)
    if not whole or len(counts) != pp or sum(counts) != layers:
        raise Error(
            f"{option} is {list(counts)}, but must give each of {pp} stages its number of layers, "
            f"{layers} in all."
        )
    return [range(end - n, end) for n, end in zip(counts, accumulate(counts), strict=True)]
