"""This module presents a model as a checkpoint with fewer layers and experts."""

import math
import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch

from dcp_hf.conversion.checks import check_config
from dcp_hf.conversion.cut.config import ConfigCut
from dcp_hf.conversion.cut.numbering import Numbering
from dcp_hf.engine.derived import Changed, EditedCheckpoint, Edits, read_whole, temporary_file
from dcp_hf.errors import Error
from dcp_hf.families import Architecture, Place
from dcp_hf.families.contradictions import Contradictions
from dcp_hf.pieces import Expr, Shape, Stored
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.schemes import SIDE_FILES
from dcp_hf.quant.weights import Operand, QuantizedWeight, grid_of
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.files import parse_object
from dcp_hf.storage.folder import encode_json
from dcp_hf.storage.side_files.search import SideFile

_STACK = re.compile(r"\.experts\.\D")
# Each new tensor has its name, and is a part of a stored one or else has been computed.
_Tensors = Iterator[tuple[str, Expr | torch.Tensor]]


class CutCheckpoint(EditedCheckpoint):
    """A `CutCheckpoint` has the first `layers` layers of `base`, and the first `experts` of each.

    None keeps them all. MTP layers and towers are kept.
    """

    def __init__(
        self, base: Checkpoint, layers: int | None, experts: int | None, budget: int
    ) -> None:
        catalog = DequantizedCatalog(base)
        catalog.check_decodable("Cut the model in another format.")
        check_config(catalog, tensors=False)
        old = (configs := ConfigCut(catalog)).old
        _check_count("layers", layers, old.sizes.layers)
        _check_count("experts", experts, old.count_experts())
        layers = layers or old.sizes.layers
        config, self._numbering = configs.config(layers, experts), Numbering(old, layers, experts)
        names = {name: new for name in base.names if (new := self._numbering.tensor(name))}
        base.prefetch_headers(names)
        cutter = _Cutter(base, catalog, old, Architecture(old.family, config, catalog), budget)
        tensors = dict(cutter.tensors(names))
        edits = Edits(None, {name: t for name, t in tensors.items() if isinstance(t, Expr)})
        # A process that is killed leaves its temporary folder behind, so none is made needlessly.
        if computed := {name: t for name, t in tensors.items() if not isinstance(t, Expr)}:
            edits = edits._replace(path=(path := temporary_file(self)[0]))
            with path.open("wb") as file:
                edits.tensors.update({n: Changed.appended(file, t) for n, t in computed.items()})
        super().__init__(base, edits, config)
        check_config(DequantizedCatalog(self))

    def side_config(self, file: str) -> Mapping[str, Any]:
        stated = super().side_config(file)
        return self._numbering.settings(stated) if file in SIDE_FILES else stated

    def side_files(self) -> list[SideFile]:
        return [self._renumbered(f) if f.name in SIDE_FILES else f for f in super().side_files()]

    def _renumbered(self, file: SideFile) -> SideFile:
        settings = self._numbering.settings(parse_object(file.read(), file.name))
        return SideFile.of(file.name, encode_json(settings))


class _Cutter:
    """A `_Cutter` narrows the tensors that are kept from the `old` shapes to the `new` ones."""

    def __init__(
        self,
        base: Checkpoint,
        catalog: DequantizedCatalog,
        old: Architecture,
        new: Architecture,
        budget: int,
    ) -> None:
        self._base, self._catalog, self._budget = base, catalog, budget
        self._old, self._new = old, new
        self._experts = (old.sizes.experts, new.sizes.experts) if old.count_experts() else (0, 0)
        self._numbering = Numbering(old, new.sizes.layers, self._experts[1] or None)
        hashed = (n for n in range(new.sizes.layers) if old.family.hashed(old.sizes, n))
        self._tables = {old.name("router_table", Place(layer=layer)) for layer in hashed}

    def tensors(self, names: Mapping[str, str]) -> _Tensors:
        """Yields the new tensors. `names` has the new name of each stored tensor that is kept."""
        narrowed: dict[str, Expr | torch.Tensor] = {}
        for weight in self._catalog.names:
            if new_name := self._numbering.tensor(weight):
                narrowed.update(self._narrowed(weight, new_name))
        for name, new_name in names.items():
            stored = Stored(name, self._base.info(name).shape)
            if name in self._tables and self._experts[0] != self._experts[1]:
                table = read_whole(self._base, name, self._budget)
                yield new_name, _among(table[:, : self._new.sizes.chosen], self._experts[1])
            elif name in self._catalog.extras:
                yield new_name, self._extra(stored, narrowed)
            else:
                yield new_name, narrowed.get(name, stored)

    def _narrowed(self, name: str, new_name: str) -> _Tensors:
        """Yields those of a weight's stored tensors that get smaller, under their old names."""
        before, after = self._old.shape_of(name), self._new.shape_of(new_name)
        if before is None or after is None:
            self._check_unknown(name)
        elif before != after and name not in self._tables:
            if (shape := self._catalog.info(name).shape) != before:
                reason = Contradictions(self._catalog).reason(name, shape, before)
                raise Error(
                    f"{name} is {shape}, but config.json implies {before}{reason}: restore the "
                    "checkpoint's own config.json, or fetch it again."
                )
            if len(before) != len(after) or not all(map(self._is_prefix, before, after)):
                raise Error(
                    f"{name} would go from {before} to {after}, and it is not known which part of "
                    "it to keep: give other numbers of layers and experts."
                )
            if weight := self._catalog.quantized(name):
                yield from self._operands(weight, after)
            else:
                yield name, _first(Stored(name, before), after)

    def _is_prefix(self, before: int, after: int) -> bool:
        """Tells whether a dimension stays, counts the experts, or has a run for each layer."""
        by_layer = before * self._new.sizes.layers == after * self._old.sizes.layers
        return before == after or (before, after) == self._experts or by_layer

    def _check_unknown(self, name: str) -> None:
        """Raises if a layer's tensor without a role seems to have an entry for each expert."""
        (before, after), old = self._experts, self._old
        if before == after or old.place_of(name) is None or old.optional_part(name) == name:
            return
        if old.mtp.original(name) is None and before in self._catalog.info(name).shape:
            raise Error(
                f"{name} may have an entry for each expert, but the family {old.family.name} does "
                "not declare it: leave experts out, or give the tensor a role (docs/families.md)."
            )

    def _operands(self, weight: QuantizedWeight, shape: Shape) -> _Tensors:
        """Yields the data and the scales of the first elements of a quantized weight."""
        for operand in weight.operands.values():
            if math.prod(operand.shape) > 1:
                yield operand.name, _first_blocks(weight, operand, shape)
        if record := weight.shape_record:
            yield record.name, torch.tensor(shape, dtype=record.info.dtype, device="cpu")

    def _extra(self, stored: Stored, narrowed: Container[str]) -> Expr:
        """Narrows scales that are no part of a weight, if there is one for each expert."""
        before, after = self._experts
        weight = f"{stored.name.rpartition('.')[0]}.weight"
        by_expert = weight in narrowed or _STACK.search(stored.name)
        return _first(stored, (after,)) if by_expert and stored.shape[:1] == (before,) else stored


def _check_count(name: str, count: object, most: int) -> None:
    if count is not None and not most:
        raise Error(f"This model has no {name}: leave {name} out.")
    if count is not None and not (type(count) is int and 1 <= count <= most):
        raise Error(f"{name} must be a whole number from 1 to the model's {most}, not {count!r}.")


def _first(tensor: Expr, shape: Shape) -> Expr:
    """Returns the box of this shape with which a tensor starts."""
    for dim, size in enumerate(shape):
        tensor = tensor.narrow(dim, 0, size) if size < tensor.shape[dim] else tensor
    return tensor


def _first_blocks(weight: QuantizedWeight, operand: Operand, shape: Shape) -> Expr:
    """Returns the part of an operand that the first `shape` elements of its weight need."""
    grid, stored = grid_of(shape, operand.span), operand.info.shape
    grid = (*grid[:-2], grid[-1], grid[-2]) if operand.transposed else grid
    if packing := operand.packing:
        size, span = shape[packing.dim - 2], operand.span[packing.dim]
        if size != weight.shape[packing.dim - 2] and size % span:
            raise Error(
                f"{weight.name} would be {shape}, but {operand.name} packs {span} of its rows or "
                "columns together: keep a multiple of that, or dequantize the checkpoint first."
            )
    # The stored shape is the grid's, a vector, or the grid's with its last dimensions split.
    if stored == operand.shape:
        wanted = grid
    elif len(stored) == 1:
        wanted = (math.prod(grid),)
    else:
        wanted = (grid[0], *stored[1:])
    return _first(Stored(operand.name, stored).reshape(operand.shape), grid).reshape(wanted)


def _among(table: torch.Tensor, experts: int) -> torch.Tensor:
    """Returns a table of each token's experts with only the first `experts`, and none repeated.

    Each number is taken modulo `experts`, and then counted on until it is new to its row.
    """
    table = table % experts
    for column in range(1, table.shape[1]):
        for _ in range(column):
            repeated = (table[:, :column] == table[:, column, None]).any(1)
            table[:, column] = (table[:, column] + repeated) % experts
    return table
