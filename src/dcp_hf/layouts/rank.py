"""One rank of another stack: its tensors, as files keep them and as a live model holds them."""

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
    tp_rank: int = 0
    pp_rank: int = 0
    ep_rank: int = 0
    dp_rank: int = 0


class FrameworkRank(ABC):
    """Making one, or its tensors, raises `Error` for an impossible model or split.

    `held` has the shapes of a live model's tensors, by their names in `tensors`.
    """

    name: ClassVar[str]
    options_class: ClassVar[type[Options]]
    # The fields of `RankCoordinates` that it has a use for.
    axes: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        architecture: Architecture,
        options: Any,
        position: RankCoordinates,
        held: Mapping[str, Shape] | None = None,
    ) -> None:
        self.architecture, self.sizes = architecture, architecture.sizes
        self.options, self.position, self.held = options, position, held or {}

    @cached_property
    def tensors(self) -> dict[str, Expr]:
        try:
            return self._declare()
        except ValueError as misfit:
            raise Error(
                f"The sizes in config.json do not fit each other ({misfit}): correct the file."
            ) from None

    @abstractmethod
    def _declare(self) -> dict[str, Expr]: ...

    @staticmethod
    def tensor_name(key: str) -> str | None:
        """The name in `tensors` for a model's key. None for state that is no weight."""
        return key

    @staticmethod
    def chunk(options: Any, outer: tuple[str, ...]) -> tuple[tuple[str, ...], str]:
        """From the keys above a dict: those that tell its model, and what precedes its names."""
        return outer, ""

    def regroup(
        self, local_tensors: list[LocalTensor], catalog: Catalog
    ) -> tuple[list[LocalTensor], dict[str, Expr]]:
        """The targets as the planners can take them, and expressions for any new names."""
        return local_tensors, {}

    def params(self, role: str) -> tuple[str, ...]:
        biased = role in _TOWER_BIASED or role in self.architecture.family.biased(self.sizes)
        return ("weight", "bias") if biased else ("weight",)

    def _module(self, module: str, place: Place, dim: int | None, *roles: str) -> NamedExprs:
        """The roles, each cut along `dim` and then joined. A bias is cut as the rows are."""
        for param in self.params(roles[0]):
            parts = [self.architecture.tensor(role, place._replace(param=param)) for role in roles]
            if dim is not None and dim < len(parts[0].shape):
                parts = [self._cut(p, dim, role) for p, role in zip(parts, roles, strict=True)]
            yield f"{module}.{param}", concat(parts, 0) if parts[1:] else parts[0]

    def _cut(self, whole: Expr, dim: int, role: str = "") -> Expr:
        return shard(whole, dim, self.options.tp, self.position.tp_rank)


def prefixed(prefix: str, tensors: Iterable[tuple[str, Expr]]) -> NamedExprs:
    return ((prefix + name, expr) for name, expr in tensors)


def check_family(name: str, architecture: Architecture, families: Sequence[str]) -> None:
    if architecture.family.name not in families:
        raise Error(
            f"The {name} layout is for {', '.join(families)}, and the checkpoint is of "
            f"{architecture.family.name}: keep it in Hugging Face's layout."
        )


def check_heads(count: int, tp: int, what: str = "attention heads") -> None:
    if count % tp:
        raise Error(f"{count} {what} cannot be shared among {tp} ranks: choose another tp.")
