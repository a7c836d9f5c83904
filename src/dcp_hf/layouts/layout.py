"""What a layout is, and the plainest one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

import torch

from dcp_hf.catalog import Catalog
from dcp_hf.pieces import Expr, Stored


class Binding(NamedTuple):
    """A model's whole tensor equals `expr + shift`. If `padded`, it may end in extra zero rows."""

    expr: Expr
    shift: float = 0.0
    padded: bool = False


class Layout(ABC):
    """One way of naming and arranging a checkpoint's weights."""

    # Whether the state dict is a whole model, so that a tensor which no rank uses is an error.
    complete = False

    @abstractmethod
    def bind(self, name: str) -> Binding | None:
        """None if no rule covers the name. The binding may mention tensors that are absent."""

    def own_name(self, name: str) -> str | None:
        """What a save calls a tensor that has no binding; None if that could mislead."""
        return name

    def optional(self, name: str) -> bool:
        """Whether this checkpoint tensor may go unused without remark."""
        return False

    def unfinished(self, unused: Sequence[str]) -> list[str]:
        """Those of `unused` that are optional as part of a whole, of which the rest is used."""
        return []

    def rebuilt(self, name: str) -> torch.Tensor | None:
        """Gives the value of a tensor that checkpoints omit because the model makes it itself."""
        return None

    def left_out(self, unused: Sequence[str], *, whole_layers: bool) -> list[str]:
        """Lists those of `unused` without which a whole model is wrong, if it is not `complete`.

        `whole_layers` says that the state dict is known to have all of each layer that it has.
        """
        return []

    def outer_prefix(self, missing: Sequence[str]) -> str | None:
        """Gives a prefix without which the checkpoint would have most of these names."""
        return None

    def ties(self, names: Set[str]) -> Iterable[tuple[str, Expr, Expr]]:
        """Each of `names` that stands for two stored tensors, with the two."""
        return ()

    def abandoned(self, names: Set[str], used: Set[str]) -> Iterable[str]:
        """Tensors that no rank uses, as far as one rank holding `names` can tell by itself."""
        return ()


class PlainLayout(Layout):
    """Every tensor as it is on disk."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog

    def bind(self, name: str) -> Binding | None:
        if name not in self.catalog.names:
            return None
        return Binding(Stored(name, self.catalog.info(name).shape))
