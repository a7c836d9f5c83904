"""A checkpoint as planning sees it: names, shapes, dtypes and `config.json`. No bytes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch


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


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
