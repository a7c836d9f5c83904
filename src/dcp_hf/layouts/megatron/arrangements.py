"""This module orders the rows of the tensors that Megatron's modules fuse or rotate."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from dcp_hf.errors import Error
from dcp_hf.families import Architecture, Place
from dcp_hf.pieces import Expr, Zeros, concat

_T = TypeVar("_T")


class RowOrder(NamedTuple):
    """A `RowOrder` has the points on which implementations order one parameter differently.

    None means unknown.
    """

    # Whether each query head is followed by its gate. In megatron-core, all of a group's queries
    # come before their gates.
    gate_by_head: bool | None = None
    # Whether Gated DeltaNet is transformers' own module, and so has the stored order.
    delta_as_stored: bool | None = None
    # Whether an indexer's head starts with its rotary rows, and whether their pairs are adjacent.
    indexer_rope: tuple[bool, bool] | None = None
    # Whether a fused tensor leaves out the roles that its layer borrows, as mcore-bridge's does.
    # Otherwise it has rows for them that are never used.
    omits_borrowed: bool = False
    # Whether a gate that is one number for each head has one row, after all of `linear_qkv`'s.
    gates_last: bool = False
    # Whether the queries' gates have a module of their own, and no rows in `linear_qkv`.
    gates_apart: bool = False


class RoleTensors:
    """A `RoleTensors` gives a family's tensors at one place, by role.

    A role that the family lacks is a `KeyError`. One that the layer borrows is given as zeros, so a
    load clears any rows that the model has for it, and a save leaves them out.
    """

    def __init__(self, architecture: Architecture, place: Place, row_order: RowOrder) -> None:
        self.sizes, self.row_order = architecture.sizes_at(place), row_order
        self.borrowed = architecture.borrowed(place)
        self._architecture, self._place = architecture, place

    def __getitem__(self, role: str) -> Expr:
        tensor = self._architecture.tensor(role, self._place)
        return Zeros(tensor.shape) if role in self.borrowed else tensor

    @property
    def routed(self) -> bool:
        """Whether the layer has experts."""
        return self._architecture.family.routed(self.sizes, self._place.layer or 0)

    def __contains__(self, role: str) -> bool:
        return role in self._architecture.family.roles


# A function that builds one of Megatron's tensors from the given roles.
Arrangement = Callable[[RoleTensors, Sequence[str]], Expr]


def concatenated(tensors: RoleTensors, roles: Sequence[str]) -> Expr:
    """Puts all the rows of each role after those of the one before."""
    return concat([tensors[role] for role in roles], 0) if roles[1:] else tensors[roles[0]]


def grouped_by(size: str) -> Arrangement:
    """Returns the arrangement in `sizes.<size>` groups, each with its share of every role."""
    return lambda tensors, roles: interleave(
        [tensors[role] for role in roles], getattr(tensors.sizes, size)
    )


def by_query_group(tensors: RoleTensors, roles: Sequence[str]) -> Expr:
    """Keeps together each KV head's queries, their gates if there are any, its key and value."""
    query, key, value = roles
    queries = [tensors[query]]
    if "q_gate" in tensors and not tensors.row_order.gates_apart:
        queries.append(tensors["q_gate"])
        if _known(tensors.row_order.gate_by_head, "its attention's gates"):
            queries = [interleave(queries, tensors.sizes.heads)]
    omitted = tensors.borrowed if tensors.row_order.omits_borrowed else ()
    others = [tensors[role] for role in (key, value) if role not in omitted]
    return interleave([*queries, *others], tensors.sizes.kv_heads)


def delta_convolution(tensors: RoleTensors, roles: Sequence[str]) -> Expr:
    """Groups the rows by key head, unless the module is transformers' own."""
    parts = [tensors[role] for role in roles]
    as_stored = _known(tensors.row_order.delta_as_stored, "Gated DeltaNet's convolution")
    return interleave(parts, 1 if as_stored else tensors.sizes.key_heads)


def latent_query(tensors: RoleTensors, roles: Sequence[str]) -> Expr:
    """Makes the rotary pairs adjacent in the last rows of each head, as latent attention needs."""
    return _with_adjacent_pairs(tensors, roles, per_head=True)


def latent_key(tensors: RoleTensors, roles: Sequence[str]) -> Expr:
    """Makes the rotary pairs adjacent in the tensor's last rows, which all heads share."""
    return _with_adjacent_pairs(tensors, roles, per_head=False)


def indexer(tensors: RoleTensors, roles: Sequence[str]) -> Expr:
    """Moves and pairs the rotary rows of each indexer head as the model's `RowOrder` says.

    On disk each head starts with its rotary rows. In megatron-core before 0.19 it ends with them.
    """
    tensor, sizes = concatenated(tensors, roles), tensors.sizes
    if not sizes.rope_dim:
        return tensor
    first, adjacent = _known(tensors.row_order.indexer_rope, "its indexer's rotary dimensions")
    if first and adjacent == bool(sizes.index_interleaved):
        return tensor
    heads = tensor.unflatten(0, (-1, sizes.index_dim))
    rotary = heads.narrow(1, 0, sizes.rope_dim)
    plain = heads.narrow(1, sizes.rope_dim, sizes.index_dim - sizes.rope_dim)
    if adjacent != bool(sizes.index_interleaved):
        rotary = _reorder_pairs(rotary, adjacent=adjacent)
    return concat([rotary, plain] if first else [plain, rotary], 1).flatten(0, 1)


def _with_adjacent_pairs(tensors: RoleTensors, roles: Sequence[str], *, per_head: bool) -> Expr:
    tensor, sizes = concatenated(tensors, roles), tensors.sizes
    if sizes.rope_interleaved:
        return tensor
    heads = tensor.unflatten(0, (sizes.heads if per_head else 1, -1))
    plain = heads.shape[1] - sizes.rope_dim
    rotary = _reorder_pairs(heads.narrow(1, plain, sizes.rope_dim), adjacent=True)
    return concat([heads.narrow(1, 0, plain), rotary], 1).flatten(0, 1)


def interleave(tensors: list[Expr], groups: int) -> Expr:
    """Returns `groups` groups of rows, each with its share of every tensor in turn."""
    return concat([tensor.unflatten(0, (groups, -1)) for tensor in tensors], 1).flatten(0, 1)


def _reorder_pairs(rotary: Expr, *, adjacent: bool) -> Expr:
    """Turns two halves along dimension 1 into adjacent pairs, or the reverse."""
    return rotary.unflatten(1, (2, -1) if adjacent else (-1, 2)).transpose(1, 2).flatten(1, 2)


def _known(order: _T | None, what: str) -> _T:
    if order is None:
        raise Error(
            f"A raw state dict does not show how the model orders {what}. Pass the model itself, "
            "as in HFLoadPlanner(model=model) and HFSavePlanner(model=model)."
        )
    return order
