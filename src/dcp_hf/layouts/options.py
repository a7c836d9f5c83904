"""This module is the base of each layout's options, which are both keywords and flags.

`dcp-hf --help` imports this module and those that declare options, so they must not import torch.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from itertools import accumulate
from typing import Any, get_args, get_origin

from dcp_hf.errors import Error


def option(default: Any, about: str) -> Any:
    """Returns a field of `Options`, which is a bool, an int, a str, or a tuple of ints or strs."""
    return field(default=default, metadata={"help": about})


@dataclass(frozen=True)
class Options:
    """`Options` is the base class of a layout's options, and checks their types and sizes.

    Each field is a keyword of `dcp_hf.convert` and a flag of `dcp-hf convert`.
    """

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            if isinstance(value, list):
                object.__setattr__(self, declared.name, tuple(value))
            if not _fits(getattr(self, declared.name), declared.type):
                kind = (
                    getattr(declared.type, "__name__", "")
                    if type(declared.type) is type
                    else declared.type
                )
                raise Error(f"{declared.name} must be of the type {kind}, not {value!r}.")
            if declared.name in SIZES and value is not None and not 1 <= value <= MAX_SIZE:
                raise Error(f"{declared.name} must be from 1 to {MAX_SIZE:,}, not {value!r}.")


def check_known(layout: str, given: Iterable[str], known: Sequence[str]) -> None:
    """Raises if any of the given keywords is not one that the layout takes."""
    if unknown := sorted(set(given) - set(known)):
        raise Error(
            f"The {layout} layout has no {' or '.join(unknown)}. It takes {', '.join(known)}."
        )


def _fits(value: object, kind: Any) -> bool:
    """Returns whether a value has exactly the type of a field's annotation."""
    if get_origin(kind) is tuple:
        return type(value) is tuple and all(type(item) is get_args(kind)[0] for item in value)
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
    """Returns the field for one of the parallel sizes in `SIZES`."""
    return option(default, SIZES[name])


def stages(counts: Sequence[int], pp: int, layers: int, option: str) -> list[range]:
    """Returns each pipeline stage's layers from their counts. `option` names them in errors."""
    valid = all(type(count) is int and count >= 0 for count in counts)
    if not valid or len(counts) != pp or sum(counts) != layers:
        raise Error(
            f"{option} is {list(counts)}, but must give each of {pp} stages its number of layers, "
            f"{layers} in all."
        )
    return [range(end - n, end) for n, end in zip(counts, accumulate(counts), strict=True)]
