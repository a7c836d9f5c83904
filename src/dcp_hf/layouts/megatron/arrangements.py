"""How Megatron's modules order the rows of the tensors that they fuse or rotate."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from dcp_hf.errors import Error
from dcp_hf.families import Architecture, Place
from dcp_hf.pieces import Expr, concat

_T = TypeVar("_T")


class RowOrder(NamedTuple):
    """Where implementations order one parameter differently. None: it cannot be seen."""

    # Whether each query is followed by its gate. In megatron-core, a group's queries come first.
    gate_by_head: bool | None = None
    # Whether Gated DeltaNet is transformers' own module.
    delta_as_stored: bool | None = None
    # Whether an indexer's head starts with its rotary rows, and whether their pairs are adjacent.
    indexer_rope: tuple[bool, bool] | None = None


class RoleTensors:
    """The family's tensors at one place, by role. One that the family lacks is a `KeyError`."""

    def __init__(self, architecture: Architecture, place: Place, row_order: RowOrder) -> None:
        self.sizes, self.row_order = architecture.sizes, row_order
        self._architecture, self._place = architecture, place

    def __getitem__(self, role: str) -> Expr:
        return self._architecture.tensor(role, self._place)

    def __contains__(self, role: str) -> bool:
        return role in self._architecture.family.roles

    def each(self, *roles: str) -> list[Expr]:
        return [self[role] for role in roles]


Arrangement = Callable[[RoleTensors], Expr]


def joined(*roles: str) -> Arrangement:
    return lambda parts: concat(parts.each(*roles), 0) if roles[1:] else parts[roles[0]]


def grouped(count: str, *roles: str) -> Arrangement:
    """For each of as many groups as the size `count`, its rows of every role."""
    return lambda parts: _by_group(parts.each(*roles), getattr(parts.sizes, count))


def attention(parts: RoleTensors) -> Expr:
    """Each KV head's queries, their gates if any, its key and its value together."""
    queries = [parts["q"]]
    if "q_gate" in parts:
        queries.append(parts["q_gate"])
        if _seen(parts.row_order.gate_by_head, "its attention's gates"):
            queries = [_by_group(queries, parts.sizes.heads)]
    return _by_group([*queries, parts["k"], parts["v"]], parts.sizes.kv_heads)


def convolution(parts: RoleTensors) -> Expr:
    tensors = parts.each("conv_q", "conv_k", "conv_v")
    as_stored = _seen(parts.row_order.delta_as_stored, "Gated DeltaNet's convolution")
    return _by_group(tensors, 1 if as_stored else parts.sizes.key_heads)


def latent(role: str, *, by_head: bool) -> Arrangement:
    """Latent attention wants the members of a rotary pair adjacent, in each head's last rows."""

    def arrange(parts: RoleTensors) -> Expr:
        tensor, sizes = parts[role], parts.sizes
        if sizes.rope_interleaved:
            return tensor
        heads = tensor.unflatten(0, (sizes.heads if by_head else 1, -1))
        plain = heads.shape[1] - sizes.rope_dim
        rotary = _repaired(heads.narrow(1, plain, sizes.rope_dim), adjacent=True)
        return concat([heads.narrow(1, 0, plain), rotary], 1).flatten(0, 1)

    return arrange


def indexer(role: str) -> Arrangement:
    """On disk each head starts with its rotary rows. megatron-core before 0.19 ends with them."""

    def arrange(parts: RoleTensors) -> Expr:
        tensor, sizes = parts[role], parts.sizes
        first, adjacent = _seen(parts.row_order.indexer_rope, "its indexer's rotary dimensions")
        if first and adjacent == bool(sizes.index_interleaved):
            return tensor
        heads = tensor.unflatten(0, (-1, sizes.index_dim))
        rotary = heads.narrow(1, 0, sizes.rope_dim)
        plain = heads.narrow(1, sizes.rope_dim, sizes.index_dim - sizes.rope_dim)
        if adjacent != bool(sizes.index_interleaved):
            rotary = _repaired(rotary, adjacent=adjacent)
        return concat([rotary, plain] if first else [plain, rotary], 1).flatten(0, 1)

    return arrange


def _by_group(tensors: list[Expr], groups: int) -> Expr:
    return concat([tensor.unflatten(0, (groups, -1)) for tensor in tensors], 1).flatten(0, 1)


def _repaired(rotary: Expr, *, adjacent: bool) -> Expr:
    """Turns two halves along dimension 1 into adjacent pairs, or the reverse."""
    return rotary.unflatten(1, (2, -1) if adjacent else (-1, 2)).transpose(1, 2).flatten(1, 2)


def _seen(habit: _T | None, what: str) -> _T:
    if habit is None:
        raise Error(
            f"A raw state dict does not show how the model orders {what}. Pass the model itself, "
            "as in HFLoadPlanner(model=model) and HFSavePlanner(model=model)."
        )
    return habit
