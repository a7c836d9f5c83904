"""This module makes a layout of the caller's own function."""

from collections.abc import Callable, Iterable, KeysView, Mapping, Sequence, Set
from functools import cache, cached_property
from importlib.metadata import entry_points
from typing import Any

import torch

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error
from dcp_hf.families import Architecture, Place, Sizes, require_architecture
from dcp_hf.layouts.layout import Binding, Layout
from dcp_hf.layouts.live import RankLayout, in_vllm_worker
from dcp_hf.pieces import Expr, Stored

BUILT_IN = ("megatron", "transformers", "plain", "vllm", "torchtitan")


class Checkpoint:
    """A `Checkpoint` is what a layout sees of the checkpoint that is being loaded or saved."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @property
    def config(self) -> Mapping[str, Any]:
        return self._catalog.config

    @property
    def names(self) -> KeysView[str]:
        return self._catalog.names.keys()

    @property
    def sizes(self) -> Sizes:
        """The family's sizes, such as `heads`, `kv_heads`, `head_dim` and `experts`."""
        return self._architecture.sizes

    def stored(self, name: str) -> Expr:
        """Returns a tensor by its name on disk."""
        if name not in self._catalog.names:
            raise Error(f"The layout asks for {name}, which the checkpoint or source lacks.")
        return Stored(name, self._catalog.info(name).shape)

    def tensor(
        self, role: str, layer: int | None = None, expert: int | None = None, *, bias: bool = False
    ) -> Expr:
        """Returns a tensor by its role, as [out, in], however the family stores it."""
        roles = self._architecture.family.roles
        if role not in roles:
            raise Error(f"The layout asks for the role {role!r}. There are: {', '.join(roles)}.")
        template = roles[role].name
        if ("{block}" in template and layer is None) or ("expert_" in role) != (expert is not None):
            raise Error(f"The layout asks for {role!r} without its layer or expert: give them.")
        return self._architecture.tensor(role, Place("bias" if bias else "weight", layer, expert))

    @cached_property
    def _architecture(self) -> Architecture:
        return require_architecture(self._catalog)


# Rules give the expression for a name in the model, or None to leave it to the usual layout.
Rules = Callable[[str, Checkpoint], Expr | None]

# What a caller may give as `layout`.
Choice = str | Rules | RankLayout | None

_REGISTERED: dict[str, Rules] = {}


def register(name: str, layout: Rules) -> None:
    """Lets the planners' `layout` argument be `name`, in this process."""
    if name in BUILT_IN or not callable(layout):
        raise Error(f"A layout is a function, under a name other than {', '.join(BUILT_IN)}.")
    _REGISTERED[name] = layout


def resolve(layout: Choice) -> Choice:
    """Returns the function for a name that is not built in, or this worker's rank for "vllm"."""
    if layout == "vllm":
        return in_vllm_worker()
    if layout is None or callable(layout) or isinstance(layout, RankLayout) or layout in BUILT_IN:
        return layout
    if found := isinstance(layout, str) and (_REGISTERED.get(layout) or _installed(layout)):
        return found
    raise Error(
        f"layout must be one of {', '.join([*BUILT_IN, *_REGISTERED])} or a function, not "
        f"{layout!r}. For one of your own, see docs/families.md; for a rank of another framework, "
        "dcp_hf.rank_layout."
    )


@cache
def _installed(name: str) -> Rules | None:
    return next((entry.load() for entry in entry_points(group="dcp_hf.layouts", name=name)), None)


class CustomLayout(Layout):
    """A `CustomLayout` tries the caller's rules, and then those of the detected layout."""

    def __init__(self, rules: Rules, catalog: Catalog, usual: Layout) -> None:
        self._rules, self._checkpoint, self._usual = rules, Checkpoint(catalog), usual
        self.complete = usual.complete

    def bind(self, name: str) -> Binding | None:
        try:
            expr = self._rules(name, self._checkpoint)
        except ValueError as misfit:
            raise Error(f"The layout's rule for {name} does not fit: {misfit}.") from misfit
        if expr is not None and not isinstance(expr, Expr):
            raise Error(f"The layout gave a {type(expr).__name__} for {name}, not an Expr or None.")
        if expr is None:
            return self._usual.bind(name)
        # A Megatron model's norm is still zero-centered or not, and its vocabulary still padded.
        usual = self._usual.bind(name) if self.complete else None
        return usual._replace(expr=expr) if usual else Binding(expr)

    def own_name(self, name: str) -> str | None:
        return self._usual.own_name(name)

    def optional(self, name: str) -> bool:
        return self._usual.optional(name)

    def unused_of_partly_loaded(self, unused: Sequence[str]) -> list[str]:
        return self._usual.unused_of_partly_loaded(unused)

    def rebuilt(self, name: str) -> torch.Tensor | None:
        return self._usual.rebuilt(name)

    def unused_but_required(self, unused: Sequence[str], *, whole_layers: bool) -> list[str]:
        return self._usual.unused_but_required(unused, whole_layers=whole_layers)

    def ties(self, names: Set[str]) -> Iterable[tuple[str, Expr, Expr]]:
        return self._usual.ties(names)

    def unused_by_all_ranks(self, names: Set[str], used: Set[str]) -> Iterable[str]:
        return self._usual.unused_by_all_ranks(names, used)
