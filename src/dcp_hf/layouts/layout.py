"""What a layout is, and the plainest one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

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

    def rebuilt(self, name: str) -> bool:
        """Whether the model makes this tensor itself, so that checkpoints omit it."""
        return False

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
