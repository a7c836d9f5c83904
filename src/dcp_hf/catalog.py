"""A checkpoint as planning sees it: names, shapes, dtypes and `config.json`. No bytes.

Which casts a load or a save performs.
"""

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
    shape: tuple[int, ...]
    dtype: torch.dtype


class Catalog(ABC):
    """Everything is fetched on first use, and raises `Error` if the checkpoint is damaged."""

    @property
    @abstractmethod
    def names(self) -> Mapping[str, object]:
        """Keyed by the tensors' names, in an order that every rank shares. Reads no header."""

    @property
    @abstractmethod
    def config(self) -> Mapping[str, Any]:
        """The parsed `config.json`; empty if there is none."""

    @abstractmethod
    def info(self, name: str) -> TensorInfo:
        """May read the header of the tensor's file, so ask only about tensors that are needed."""

    def expect(self, names: Iterable[str]) -> None:  # noqa: B027  (Only remote headers are slow.)
        """Says that `info` is about to be asked for these, so that it can fetch them together."""

    @abstractmethod
    def shape_is_recorded(self, name: str) -> bool:
        """False for per-rank files, where a tensor seems smaller if the last rank's is gone."""

    def side_config(self, file: str) -> Mapping[str, Any]:
        """Another JSON file beside `config.json`; empty if there is none."""
        return {}

    def integers(self, name: str) -> tuple[int, ...]:
        """The values of a tensor of a few integers, in which a format records a shape."""
        raise KeyError(name)

    def all_zero(self, names: Sequence[str]) -> set[str]:
        """Returns those of these small tensors that are known to hold nothing but zeros."""
        return set()

    def adapted(self) -> "Catalog":
        """For a LoRA adapter, the checkpoint of its base model."""
        raise NotImplementedError


class Listed(Catalog):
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
    return str(dtype).removeprefix("torch.")


class Cast(Enum):
    EXACT = auto()
    # Rounds, and fails on a value that would become infinite.
    ROUNDED = auto()
    # Between integer types: fails on a value that would change.
    CHECKED = auto()
    # Would misread quantized codes, or integers, as weights.
    REFUSED = auto()


def cast_between(stored: torch.dtype, local: torch.dtype) -> Cast:
    if stored == local:
        return Cast.EXACT
    if stored in FLOATS and local in FLOATS:
        return Cast.EXACT if local.itemsize > stored.itemsize else Cast.ROUNDED
    if any(dtype.is_floating_point or dtype.is_complex for dtype in (stored, local)):
        return Cast.REFUSED
    return Cast.CHECKED


def commonest_float(tensors: Iterable[TensorInfo]) -> torch.dtype | None:
    """The dtype of a model, as `config.json` states it."""
    elements: Counter[torch.dtype] = Counter()
    for (shape, dtype), count in Counter(tensors).items():
        if dtype in FLOATS:
            elements[dtype] += count * math.prod(shape)
    return max(elements, key=elements.__getitem__, default=None)
