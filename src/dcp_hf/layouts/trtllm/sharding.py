"""This module works out the box of each weight that a tensor-parallel rank holds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dcp_hf.errors import Error
from dcp_hf.families import Place
from dcp_hf.layouts.framework import ConversionSource
from dcp_hf.layouts.trtllm.modules import LinearModule, experts_of, has_shared_expert
from dcp_hf.layouts.trtllm.options import TrtllmOptions
from dcp_hf.pieces import Expr, Zeros, concat

# This bounds the memory of a step that computes quantized data.
BAND_ELEMENTS = 1 << 22
# This is a multiple of the number of rows that any format packs into one element.
_BAND_ROWS = 8


class WeightBox(NamedTuple):
    """A `WeightBox` is a box of a role's weight. Where it exceeds the weight, it has zeros."""

    role: str
    place: Place
    rows: range
    columns: range

    def bands(self) -> "Iterator[WeightBox]":
        """Yields slices of the box, by rows, that are small enough for one compute step."""
        step = max(1, BAND_ELEMENTS // len(self.columns) // _BAND_ROWS) * _BAND_ROWS
        for first in range(0, len(self.rows), step):
            yield self._replace(rows=self.rows[first : first + step])


class LinearShard(NamedTuple):
    """A `LinearShard` is a rank's part of a module: the boxes of its matrix, or of each
    expert's.
    """

    module: LinearModule
    layer: int
    matrices: list[list[WeightBox]]

    @property
    def parts(self) -> list[WeightBox]:
        return [part for matrix in self.matrices for part in matrix]

    @property
    def stack(self) -> tuple[int, ...]:
        """The dimensions that precede those of a matrix, which count the experts if there
        are any.
        """
        return (len(self.matrices),) if self.module.routed else ()

    @property
    def rows(self) -> int:
        return sum(len(part.rows) for part in self.matrices[0])

    @property
    def columns(self) -> int:
        return len(self.matrices[0][0].columns)


class TensorParallelSplit:
    """This class divides the linear modules among the tensor-parallel ranks.

    Integer kernels need each rank's sizes to be multiples of `multiple`, so the MLPs are padded.
    """

    def __init__(self, source: ConversionSource, options: TrtllmOptions, multiple: int) -> None:
        self._source, self._options = source, options
        sizes, tp, experts = source.sizes, options.tp, len(experts_of(source))
        if sizes.heads % (tp * options.cp) or (sizes.kv_heads % tp and tp % sizes.kv_heads):
            raise Error(
                f"{sizes.heads} heads and {sizes.kv_heads} KV heads cannot be spread evenly at "
                f"tp={tp} and cp={options.cp}: choose other sizes."
            )
        if options.moe_ep > 1 and (not experts or experts % options.moe_ep):
            raise Error(
                f"{experts} experts cannot be spread over {options.moe_ep} ranks: choose another "
                "ep."
            )
        # Each MLP's padded width is under the prefix of its roles' names.
        self.widths = {"": sizes.ffn} if not experts else {"expert_": sizes.expert_ffn}
        self.widths |= {"shared_": sizes.shared_ffn} if has_shared_expert(source) else {}
        for kind, width in self.widths.items():
            count, by = (options.moe_tp, "etp") if kind == "expert_" else (tp, "tp")
            if multiple == 1 and width % count:
                raise Error(
                    f"An MLP of width {width} cannot be cut into {count} equal parts: choose "
                    f"another {by}."
                )
            self.widths[kind] = rounded_up(width, count * multiple)

    def linear(self, module: LinearModule, layer: int, rank: int) -> LinearShard:
        """Returns a rank's shard of one layer's module."""
        ep = self._options.moe_ep
        local = len(experts_of(self._source)) // ep
        places = module.places(layer, range(rank % ep * local, (rank % ep + 1) * local))
        boxes = [(role, *self._box(role, module.dim, rank)) for role in module.roles]
        matrices = [
            [WeightBox(role, place, rows, columns) for role, rows, columns in boxes]
            for place in places
        ]
        return LinearShard(module, layer, matrices)

    def _box(self, role: str, dim: int, rank: int) -> tuple[range, range]:
        """Returns the rows and the columns that a rank has of a role's weight."""
        sizes, count = self._source.sizes, self._options.tp
        if role in ("q", "o"):
            width = sizes.heads * sizes.head_dim
        elif role in ("k", "v"):
            width, copies = sizes.kv_heads * sizes.head_dim, max(1, count // sizes.kv_heads)
            count, rank = count // copies, rank // copies
        else:
            width = self.widths[role[: role.find("_") + 1]]
        if role.startswith("expert_"):
            count, rank = self._options.moe_tp, rank // self._options.moe_ep
        sharded, whole = (
            range(rank * width // count, (rank + 1) * width // count),
            range(sizes.hidden),
        )
        return (whole, sharded) if dim else (sharded, whole)


def padded_box(expr: Expr, box: Sequence[range]) -> Expr:
    """Returns a box of a tensor, with zeros where the box reaches beyond the tensor's end."""
    for dim, span in enumerate(box):
        if (beyond := span.stop - expr.shape[dim]) > 0:
            expr = concat([expr, Zeros((*expr.shape[:dim], beyond, *expr.shape[dim + 1 :]))], dim)
        if len(span) < expr.shape[dim]:
            expr = expr.narrow(dim, span.start, len(span))
    return expr


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
