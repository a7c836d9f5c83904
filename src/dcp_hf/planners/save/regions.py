"""This module defines the `LocalSavePlan`, which lists the regions that one rank can supply."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Literal, NamedTuple

import torch

from dcp_hf.catalog import TensorInfo
from dcp_hf.errors import Problems
from dcp_hf.layouts.layout import Binding, Layout
from dcp_hf.layouts.live import RankLayout
from dcp_hf.names import matches
from dcp_hf.pieces import Shape, Stored, View, Window
from dcp_hf.planners.save.options import OutputMetadata, StateDictSummary
from dcp_hf.quant.encoding import QuantFormat
from dcp_hf.storage.wire import Table
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensor, LocalTensors, Shard

_UNMAPPED = (
    "No rule gives these a Hugging Face name in this family. Check that the source or config is "
    "this model's, or leave them out with HFSavePlanner(drop=[...]):"
)
_MISSHAPEN = (
    "Sizes differ from those that the source and config.json give. If the model was resized, say "
    'so, as in HFWriter(config={"vocab_size": ...}):'
)
INCONSISTENT = (
    "These tensors are held in more than one shape or dtype. Give every rank the same model, and "
    "pass sharded weights as DTensors or through dcp_hf.megatron.state_dict:"
)

# A region's kind says what its elements are:
#   ""                 the tensor's values
#   "qdata", "scale"   the weight's FP8 data, or its scales
#   "stored"           one of the source's own quantized tensors, whose name the region then has
#   "added"            rows beyond the tensor's last, which belong to added tokens
#   "padding"          such rows in a layout that pads; the coordinator decides which to keep
#   "omitted"          nothing, because the coordinator has withdrawn the region
RegionKind = Literal["", "qdata", "scale", "stored", "padding", "added", "omitted"]
EXTRA_ROWS = ("padding", "added")
# The origin of a region that stands for stored rows which the model discards, and that is zeros.
PADDING = "the vocabulary's padding"


class Region(NamedTuple):
    """A `Region` is the elements `view` of the stored tensor `name`, which a rank holds."""

    name: str
    # The name of the model's tensor in which it holds them.
    origin: str
    view: View
    # Whether it is a duplicate of another tensor, to be used only if no rank holds `name` itself.
    fallback: bool = False
    kind: RegionKind = ""


@dataclass(frozen=True)
class LocalSavePlan:
    """A `LocalSavePlan` tells the coordinator what one rank holds. Replicas' plans are equal."""

    summary: StateDictSummary
    # The stored tensors of which the rank holds any part, in the model's dtypes.
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    regions: list[Region] = field(default_factory=Table)
    # The names of the rank's tensors that the caller has asked to leave out.
    dropped: list[str] = field(default_factory=list)
    # The weights that the rank holds quantized, with the format in which they would be saved. The
    # format is None for a weight that it holds as the source's own tensors, which `stored` lists.
    quantized: dict[str, QuantFormat | None] = field(default_factory=dict)
    stored: dict[str, TensorInfo] = field(default_factory=dict)
    # The weights that it holds as separate quantized data and scales, and which so have no dtype.
    paired: list[str] = field(default_factory=list)
    # The numbers of the regions that consist of rows beyond vocab_size.
    extra_rows: list[int] = field(default_factory=list)
    # The rows of the model's tensors that it never uses, and which no stored tensor has. They are
    # listed under the model's name, each with a stored tensor that fills other rows.
    unused: dict[str, list[tuple[Stored, Window]]] = field(default_factory=dict)


# The distinct local plans of a save, each with the ranks that have it.
LocalPlans = Sequence[tuple[LocalSavePlan, Sequence[int]]]


class RegionCollector:
    """A `RegionCollector` turns a rank's shards into the regions of its `LocalSavePlan`.

    Attributes:
        copies: For each region, where its elements are among `tensors`. These stay on the rank.
        problems: The offenders so far, which the caller raises together.
    """

    def __init__(self, output: OutputMetadata) -> None:
        self.output, self.options, self.problems = output, output.options, Problems()
        self.plan = LocalSavePlan(output.summary)
        self.copies: list[Copy] = []
        self.tensors = LocalTensors()
        # transformers never pads a vocabulary.
        pads = output.summary.megatron or isinstance(self.options.layout, RankLayout)
        self._extra_kind: RegionKind = "padding" if pads else "added"
        self._counts: dict[Region, int] = {}
        # All layers are sharded alike. If equal values are one object, pickle sends them once.
        self._views: dict[View, View] = {}
        self._infos: dict[tuple[Shape, torch.dtype], TensorInfo] = {}
        # Each piece's flat window and view, by its window's start and axes and its tensor's shape.
        self._flat: dict[object, tuple[Window, View]] = {}

    def bind(self, layout: Layout, name: str, shard: Shard) -> Binding | None:
        """Returns the model's tensor `name` as an expression over stored tensors.

        It returns None if the tensor is dropped, or if it has been added to `problems`.
        """
        binding = layout.bind(name)
        if binding is None:
            if own_name := layout.own_name(name):
                return Binding(Stored(own_name, shard.shape))
            if not self._drops(name):
                self.problems.add(_UNMAPPED, name)
            return None
        expr = binding.expr
        if expr.shape == shard.shape:
            return binding
        grown = expr.shape[1:] == shard.shape[1:] and expr.shape[:1] < shard.shape[:1]
        if grown and binding.padded:
            return binding._replace(expr=expr.padded(shard.shape[0]))
        # If no family says what shape a changed config implies, the model's shape is accepted. The
        # coordinator later checks it against the config.
        architecture = self.output.architecture
        resized = expr.name if isinstance(expr, Stored) and self.output.amended else None
        if resized and not (architecture and architecture.shape_of(resized)):
            return Binding(Stored(resized, shard.shape))
        if not all(self._drops(source.name) for source in expr.sources()):
            self.problems.add(_MISSHAPEN, f"{name} is {shard.shape}, not {expr.shape}")
        return None

    def add_shard(
        self, local: LocalTensor, shard: Shard, binding: Binding, dtype: torch.dtype
    ) -> None:
        """Adds a region for each piece of a stored tensor that the shard holds."""
        expr = binding.expr
        if not shard.windows:
            # An empty tensor has no pieces, and must be stored all the same. If it is only this
            # rank's shard that is empty, one declared tensor is enough to notice absent ranks.
            for stored in islice(expr.sources(), None if 0 in shard.shape else 1):
                self.declare(stored, dtype)
        origin, slot, shift, number = str(shard.name), shard.slot, -binding.shift, None
        duplicates = self.output.duplicates
        for source, window in chain.from_iterable(map(expr.pieces, shard.windows)):
            kind: RegionKind = ""
            if source is None:
                if (source := self._vocabulary_tensor(binding)) is None:
                    for beside in islice(expr.sources(), 1):
                        self.plan.unused.setdefault(origin, []).append((beside, window))
                    continue
                window, kind = window.moved(0, source.shape[0]), self._extra_kind
            (start, axes, offset), name, shape = window, source.name, source.shape
            if (known := self._flat.get((start, axes, shape))) is None:
                flat = window.flat(shape)
                known = self._flat[start, axes, shape] = flat, self._view(flat)
            (start, axes, _), view = known
            for each, required in ((name, True), *duplicates.get(name, ())):
                if self.declare(source if each is name else Stored(each, shape), dtype):
                    number = self.tensors.add(local) if number is None else number
                    copy = Copy(source, Window(start, axes, offset), number, slot, shift)
                    self._append(Region(each, origin, view, not required, kind), copy)

    def add_region(
        self, name: str, origin: str, local: LocalTensor, copy: Copy, *, kind: RegionKind
    ) -> None:
        """Adds the region that `copy` takes from `local`, and gives the copy its tensor number."""
        numbered = Copy(copy.stored, copy.window, self.tensors.add(local), *copy[3:])
        self._append(Region(name, origin, self._view(copy.window), False, kind), numbered)

    def _view(self, flat: Window) -> View:
        """Returns the elements of the stored tensor that a flat window has."""
        view = View(flat.start[0], tuple((axis.size, axis.step) for axis in flat.axes)).merged()
        return self._views.setdefault(view, view)

    def _append(self, region: Region, copy: Copy) -> None:
        count = self._counts[region] = self._counts.get(region, 0) + 1
        # Unlike replicas, two values under one name are not known to be equal.
        if count > 1:
            region = region._replace(origin=f"{region.origin} (value {count})")
        if region.kind in EXTRA_ROWS:
            self.plan.extra_rows.append(len(self.copies))
        self.plan.regions.append(region)
        self.copies.append(copy)

    def declare(self, stored: Stored, dtype: torch.dtype) -> bool:
        """Lists a stored tensor in the plan. It returns False instead if the tensor is dropped."""
        if self.options.drop and self._drops(stored.name):
            return False
        if (info := self._infos.get((stored.shape, dtype))) is None:
            info = self._infos[stored.shape, dtype] = TensorInfo(stored.shape, dtype)
        if self.plan.tensors.setdefault(stored.name, info) is not info:
            self.problems.add(INCONSISTENT, stored.name)
        return True

    def _vocabulary_tensor(self, binding: Binding) -> Stored | None:
        """Returns the stored embedding or head, if the binding is that with rows appended."""
        sources, architecture = set(binding.expr.sources()), self.output.architecture
        known = [architecture.name(role) for role in ("embedding", "head")] if architecture else []
        if len(sources) != 1 or (source := sources.pop()).shape[1:] != binding.expr.shape[1:]:
            return None
        return source if binding.padded or source.name in known else None

    def _drops(self, name: str) -> bool:
        """Returns whether the caller has asked to leave the name out, and if so notes that."""
        if dropped := matches(name, self.options.drop):
            self.plan.dropped.append(name)
        return dropped
