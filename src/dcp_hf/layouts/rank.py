"""This module is the base for frameworks in which each rank has plain tensors of its own.

One declaration of a rank's tensors serves both its files and a live model (see `live.py`).
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error
from dcp_hf.families import Architecture, Place
from dcp_hf.layouts.framework import shard
from dcp_hf.layouts.options import Options
from dcp_hf.pieces import Expr, Shape, concat
from dcp_hf.tensors.local import LocalTensor

_TOWER_BIASED = (
    *(f"tower_{role}" for role in ("q", "k", "v", "o", "gate", "up", "down")),
    *("merger_in", "merger_out"),
)

NamedExprs = Iterator[tuple[str, Expr]]


class RankCoordinates(NamedTuple):
    """These are a rank's indices along the tensor, pipeline, expert and data-parallel axes."""

    tp_rank: int = 0
    pp_rank: int = 0
    ep_rank: int = 0
    dp_rank: int = 0


class FrameworkRank(ABC):
    """A `FrameworkRank` declares the tensors of one rank of a framework's model.

    `live_shapes` has the shapes of a live model's tensors, or a saved one's, by their names in
    `tensors`. The names show some of the options that the model was built with. Using `tensors`
    raises `Error` for a model or for parallel sizes that the framework cannot have.
    """

    name: ClassVar[str]
    options_class: ClassVar[type[Options]]
    # These are the fields of `RankCoordinates` that the framework uses.
    axes: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        architecture: Architecture,
        options: Any,
        coordinates: RankCoordinates,
        live_shapes: Mapping[str, Shape] | None = None,
    ) -> None:
        self.architecture, self.sizes = architecture, architecture.sizes
        self.options, self.coordinates, self.live_shapes = options, coordinates, live_shapes or {}

    @cached_property
    def tensors(self) -> dict[str, Expr]:
        """The expression for each of the rank's tensors, by the framework's name for it."""
        try:
            return self._declare()
        except ValueError as cause:
            raise Error(
                f"The sizes in config.json do not fit each other ({cause}): correct the file."
            ) from None

    @abstractmethod
    def _declare(self) -> dict[str, Expr]: ...

    @staticmethod
    def tensor_name(key: str) -> str | None:
        """Returns the name in `tensors` for a state dict's key, or None if it is not a weight."""
        return key

    @staticmethod
    def chunk(options: Any, outer: tuple[str, ...]) -> tuple[tuple[str, ...], str]:
        """Splits the keys above a state dict into those of its model and a prefix for its names.

        The prefix tells the virtual stages of one model apart.
        """
        return outer, ""

    def regroup(
        self, local_tensors: list[LocalTensor], catalog: Catalog
    ) -> tuple[list[LocalTensor], dict[str, Expr]]:
        """Returns the local tensors as the planners take them, and expressions for new names."""
        return local_tensors, {}

    def params(self, role: str) -> tuple[str, ...]:
        """Returns the names of the parameters that a role's module has."""
        biased = role in _TOWER_BIASED or role in self.architecture.family.biased(self.sizes)
        return ("weight", "bias") if biased else ("weight",)

    def _module(self, module: str, place: Place, dim: int | None, *roles: str) -> NamedExprs:
        """Yields a module's parameters, which are the roles sharded along `dim` and then fused.

        A bias is sharded as the rows are.
        """
        for param in self.params(roles[0]):
            parts = [self.architecture.tensor(role, place._replace(param=param)) for role in roles]
            if dim is not None and dim < len(parts[0].shape):
                parts = [self._shard(p, dim, role) for p, role in zip(parts, roles, strict=True)]
            yield f"{module}.{param}", concat(parts, 0) if parts[1:] else parts[0]

    def _shard(self, whole: Expr, dim: int, role: str = "") -> Expr:
        """Returns this rank's tensor-parallel shard of a role's tensor."""
        return shard(whole, dim, self.options.tp, self.coordinates.tp_rank)

    def _expert(self, place: Place, expert: int, ranks: int, rank: int) -> tuple[Expr, Expr]:
        """Returns one of `ranks` shards of an expert's fused gate and up, and of its down."""
        place = place._replace(expert=expert)
        gate, up, down = (
            shard(self.architecture.tensor(f"expert_{role}", place), dim, ranks, rank)
            for role, dim in (("gate", 0), ("up", 0), ("down", 1))
        )
        return concat([gate, up], 0), down


def prefixed(prefix: str, tensors: Iterable[tuple[str, Expr]]) -> NamedExprs:
    """Yields the same tensors with a prefix before each name."""
    return ((prefix + name, expr) for name, expr in tensors)


def check_family(name: str, architecture: Architecture, families: Sequence[str]) -> None:
    """Raises unless the checkpoint is of a family that the layout `name` was tested with."""
    if architecture.family.name not in families:
        raise Error(
            f"The {name} layout is for {', '.join(families)}, and the checkpoint is of "
            f"{architecture.family.name}: keep it in Hugging Face's layout."
        )


def check_heads(count: int, tp: int, what: str = "attention heads") -> None:
    """Raises unless the heads can be divided evenly among the tensor-parallel ranks."""
    if count % tp:
        raise Error(f"{count} {what} cannot be shared among {tp} ranks: choose another tp.")
