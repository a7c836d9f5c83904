"""This module describes a checkpoint as planning sees it, and says which casts are allowed."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from dcp_hf.requirements import check_version

# `import dcp_hf.megatron` passes by the check in `dcp_hf`, and this is the first module it needs.
check_version("torch")

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class TensorInfo(NamedTuple):
    """A `TensorInfo` is the shape and dtype of a stored tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Catalog(ABC):
    """A `Catalog` has a checkpoint's tensor names, shapes, dtypes and config, but not its data.

    Everything is fetched on first use, which raises `Error` if the checkpoint is damaged.
    """

    # Whether a checkpoint that has no tensors yet is to get a matrix for each expert.
    experts_apart = False

    @property
    @abstractmethod
    def names(self) -> Mapping[str, object]:
        """The tensors' names as keys, in an order that every rank shares. No header is read."""

    @property
    @abstractmethod
    def config(self) -> Mapping[str, Any]:
        """The parsed `config.json`, which is empty if there is no such file."""

    @abstractmethod
    def info(self, name: str) -> TensorInfo:
        """Returns a tensor's shape and dtype. This may read a header, so ask only when needed."""

    def prefetch_headers(self, names: Iterable[str]) -> None:  # noqa: B027  (Only remote headers are slow.)
        """Announces calls of `info` for these names, so that their headers are fetched together."""

    @abstractmethod
    def shape_is_recorded(self, name: str) -> bool:
        """Returns whether a header states the tensor's whole shape.

        Per-rank files do not, so there a tensor seems smaller if the last rank's file is gone.
        """

    def side_config(self, file: str) -> Mapping[str, Any]:
        """Returns another JSON file beside `config.json`, or an empty dict if it is absent."""
        return {}

    def integers(self, name: str) -> tuple[int, ...]:
        """Returns the values of a small integer tensor in which a format records a shape."""
        raise KeyError(name)

    def all_zero(self, names: Sequence[str]) -> set[str]:
        """Returns those of these small tensors that are known to hold nothing but zeros."""
        return set()

    def adapted(self) -> "Catalog":
        """Returns the checkpoint of the base model, if this one is a LoRA adapter."""
        raise NotImplementedError


class Listed(Catalog):
    """`Listed` is a catalog whose tensors and config are given in memory."""

    def __init__(self, tensors: Mapping[str, TensorInfo], config: Mapping[str, Any]) -> None:
        self._tensors, self._config = tensors, config

    @property
    def names(self) -> Mapping[str, object]:
        return self._tensors

    @property
    def config(self) -> Mapping[str, Any]:
        return self._config

    def info(self, name: str) -> TensorInfo:
        return self._tensors[name]

    def shape_is_recorded(self, name: str) -> bool:
        return True


def dtype_name(dtype: torch.dtype) -> str:
    """Returns the name of a dtype as `config.json` and messages spell it."""
    return str(dtype).removeprefix("torch.")


class Cast(Enum):
    """A `Cast` says what happens to values that are copied from one dtype to another."""

    EXACT = auto()
    # Values are rounded, and one that would become infinite is an error.
    ROUNDED = auto()
    # Both dtypes are integers, and a value that would change is an error.
    CHECKED = auto()
    # The cast would misread quantized data, or integers, as weights.
    REFUSED = auto()


def cast_between(stored: torch.dtype, local: torch.dtype) -> Cast:
    """Returns the kind of cast that takes values from the first dtype to the second."""
    if stored == local:
        return Cast.EXACT
    if stored in FLOATS and local in FLOATS:
        return Cast.EXACT if local.itemsize > stored.itemsize else Cast.ROUNDED
    if any(dtype.is_floating_point or dtype.is_complex for dtype in (stored, local)):
        return Cast.REFUSED
    return Cast.CHECKED


def commonest_float(tensors: Iterable[TensorInfo]) -> torch.dtype | None:
    """Returns the floating-point dtype with the most elements, which `config.json` states."""
    elements: Counter[torch.dtype] = Counter()
    for (shape, dtype), count in Counter(tensors).items():
        if dtype in FLOATS:
            elements[dtype] += count * math.prod(shape)
    return max(elements, key=elements.__getitem__, default=None)
