"""This module defines what a layout is, and the layout of tensors that are as they are stored."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

import torch

from dcp_hf.catalog import Catalog
from dcp_hf.pieces import Expr, Stored


class Binding(NamedTuple):
    """A `Binding` says that a model's whole tensor equals `expr + shift`.

    If it is `padded`, the model's tensor may end in extra rows of zeros.
    """

    expr: Expr
    shift: float = 0.0
    padded: bool = False


class Layout(ABC):
    """A `Layout` is one way of naming and arranging a checkpoint's weights."""

    # Whether the state dict is a whole model, so that a tensor which no rank uses is an error.
    complete = False

    @abstractmethod
    def bind(self, name: str) -> Binding | None:
        """Returns a name's binding, which may mention absent tensors, or None if no rule has it."""

    def discarded_rows(self, name: str, binding: Binding) -> Expr | None:
        """Returns the stored rows of padding that the model's tensor lacks. A save zeroes them."""
        return None

    def own_name(self, name: str) -> str | None:
        """Returns what a save calls a tensor without a binding, or None if that could mislead."""
        return name

    def optional(self, name: str) -> bool:
        """Returns whether this stored tensor may go unused without remark."""
        return False

    def unused_of_partly_loaded(self, unused: Sequence[str]) -> list[str]:
        """Returns those of `unused` that belong to an optional part which is otherwise used."""
        return []

    def rebuilt(self, name: str) -> torch.Tensor | None:
        """Gives the value of a tensor that checkpoints omit because the model makes it itself."""
        return None

    def unused_but_required(self, unused: Sequence[str], *, whole_layers: bool) -> list[str]:
        """Lists those of `unused` without which a whole model is wrong, if it is not `complete`.

        `whole_layers` says that the state dict is known to have all of each layer that it has.
        """
        return []

    def outer_prefix(self, missing: Sequence[str]) -> str | None:
        """Gives a prefix without which the checkpoint would have most of these names."""
        return None

    def ties(self, names: Set[str]) -> Iterable[tuple[str, Expr, Expr]]:
        """Yields each of `names` that stands for two stored tensors, with their expressions."""
        return ()

    def unused_by_all_ranks(self, names: Set[str], used: Set[str]) -> Iterable[str]:
        """Yields the tensors that no rank uses, as far as a rank with `names` can tell alone."""
        return ()


class PlainLayout(Layout):
    """A `PlainLayout` takes every tensor under its stored name, in its stored shape."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog

    def bind(self, name: str) -> Binding | None:
        if name not in self.catalog.names:
            return None
        return Binding(Stored(name, self.catalog.info(name).shape))
