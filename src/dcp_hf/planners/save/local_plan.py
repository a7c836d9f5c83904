"""One rank's side of a save: which parts of which stored tensors its memory can supply."""

from collections import Counter
from itertools import islice
from typing import Literal, NamedTuple

import torch

from dcp_hf.catalog import TensorInfo
from dcp_hf.errors import Problems
from dcp_hf.layouts.layout import Binding, Layout
from dcp_hf.layouts.live import RankLayout
from dcp_hf.lora.summary import Summary
from dcp_hf.names import matches
from dcp_hf.pieces import Stored, View
from dcp_hf.planners.save.output import OutputMetadata, StateDictSummary
from dcp_hf.quant.encoding import Form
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

Part = Literal["", "qdata", "scale", "stored", "padding", "added", "omitted"]
# The parts that are rows beyond vocab_size.
EXTRA = ("padding", "added")


class Region(NamedTuple):
    """The elements `view` of the stored tensor `name`, from the model's tensor `origin`."""

    name: str
    origin: str
    view: View
    # A duplicate, for use only if no rank holds the tensor itself.
    spare: bool = False
    # Set if `view` is not of the values: it is of their FP8 codes or scales, or else of one of the
    # source's own codes and scales, which `name` then is. Rows beyond the tensor's last are "added"
    # tokens', or "padding" if the layout pads; the coordinator decides which of them to keep.
    part: Part = ""


class LocalSavePlan(NamedTuple):
    """What a rank tells the coordinator. The dtypes are the model's."""

    summary: StateDictSummary
    tensors: dict[str, TensorInfo]
    regions: list[Region]
    dropped: list[str]
    # The weights that it holds quantized, with the form in which their codes would be saved; None
    # for one that it holds as the source's own tensors, which are in `stored`.
    coded: dict[str, Form | None]
    stored: dict[str, TensorInfo]
    # The weights that it holds as codes and scales of any kind, and that so have no dtype.
    paired: list[str]
    # The numbers of the offers that are of rows beyond vocab_size.
    extra: list[int]
    lora: Summary | None = None


class LocalPlanBuilder:
    """Collects a rank's inventory, and a copy for each of its offers."""

    def __init__(self, output: OutputMetadata) -> None:
        self.output, self.recipe, self.problems = output, output.recipe, Problems()
        self.local_plan = LocalSavePlan(output.summary, {}, [], [], {}, {}, [], [])
        self.copies: list[Copy] = []
        self.tensors = LocalTensors()
        # transformers never pads a vocabulary.
        pads = output.summary.megatron or isinstance(self.recipe.layout, RankLayout)
        self._extra: Part = "padding" if pads else "added"
        self._seen = Counter[Region]()
        # Layers are cut alike. As one object, what they share reaches the coordinator once.
        self._views: dict[View, View] = {}
        self._infos: dict[TensorInfo, TensorInfo] = {}

    def bind(self, layout: Layout, name: str, shard: Shard) -> Binding | None:
        binding = layout.bind(name)
        if binding is None:
            if own := layout.own_name(name):
                return Binding(Stored(own, shard.shape))
            if not self._drops(name):
                self.problems.add(_UNMAPPED, name)
            return None
        expr = binding.expr
        if expr.shape == shard.shape:
            return binding
        grown = expr.shape[1:] == shard.shape[1:] and expr.shape[:1] < shard.shape[:1]
        if grown and binding.padded:
            return binding._replace(expr=expr.padded(shard.shape[0]))
        # No family says what the new config implies. The coordinator's review has the last word.
        architecture = self.output.architecture
        resized = expr.name if isinstance(expr, Stored) and self.output.amended else None
        if resized and not (architecture and architecture.shape_of(resized)):
            return Binding(Stored(resized, shard.shape))
        if not all(self._drops(source.name) for source in expr.sources()):
            self.problems.add(_MISSHAPEN, f"{name} is {shard.shape}, not {expr.shape}")
        return None

    def offer(self, local: LocalTensor, shard: Shard, binding: Binding, dtype: torch.dtype) -> None:
        expr = binding.expr
        if not shard.windows:
            # An empty tensor has no pieces, and must be stored all the same. Of one that other
            # ranks hold, a single part is enough to show it if they do not.
            for stored in islice(expr.sources(), None if 0 in shard.shape else 1):
                self.declare(stored, dtype)
        for source, window in (piece for each in shard.windows for piece in expr.pieces(each)):
            part: Part = ""
            if source is None:
                if (source := self._vocabulary(binding)) is None:
                    continue
                window, part = window.moved(0, source.shape[0]), self._extra
            copy = Copy(source, window.flat(source.shape), 0, shard.slot, -binding.shift)
            for name, required in (
                (source.name, True),
                *self.output.copies.get(source.name, ()),
            ):
                if self.declare(Stored(name, source.shape), dtype):
                    self.post(name, str(shard.name), local, copy, spare=not required, part=part)

    def post(
        self,
        name: str,
        origin: str,
        local: LocalTensor,
        copy: Copy,
        *,
        spare: bool = False,
        part: Part = "",
    ) -> None:
        flat = copy.window
        view = View(flat.start[0], tuple((axis.size, axis.step) for axis in flat.axes)).merged()
        offer = Region(name, origin, self._views.setdefault(view, view), spare, part)
        self._seen[offer] += 1
        # Two values under one name are not known to be equal, as replicas are.
        if (count := self._seen[offer]) > 1:
            offer = offer._replace(origin=f"{origin} (value {count})")
        if part in EXTRA:
            self.local_plan.extra.append(len(self.copies))
        self.local_plan.regions.append(offer)
        self.copies.append(Copy(copy.stored, copy.window, self.tensors.add(local), *copy[3:]))

    def declare(self, stored: Stored, dtype: torch.dtype) -> bool:
        if self._drops(stored.name):
            return False
        info = TensorInfo(stored.shape, dtype)
        info = self._infos.setdefault(info, info)
        if self.local_plan.tensors.setdefault(stored.name, info) != info:
            self.problems.add(INCONSISTENT, stored.name)
        return True

    def _vocabulary(self, binding: Binding) -> Stored | None:
        """Returns the stored embedding or head, if the binding is that with rows appended."""
        sources, architecture = set(binding.expr.sources()), self.output.architecture
        known = [architecture.name(role) for role in ("embedding", "head")] if architecture else []
        if len(sources) != 1 or (source := sources.pop()).shape[1:] != binding.expr.shape[1:]:
            return None
        return source if binding.padded or source.name in known else None

    def _drops(self, name: str) -> bool:
        if dropped := matches(name, self.recipe.drop):
            self.local_plan.dropped.append(name)
        return dropped
