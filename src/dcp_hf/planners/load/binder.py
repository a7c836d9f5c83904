"""This module binds a load's shards to stored tensors, and notes whatever does not fit."""

from collections.abc import Iterable, Sequence
from functools import cache

import torch

from dcp_hf.catalog import FLOATS, Cast, Catalog, cast_between, dtype_name
from dcp_hf.errors import Error, Problems, listing
from dcp_hf.families.contradictions import Contradictions
from dcp_hf.layouts.layout import Binding, Layout
from dcp_hf.layouts.transformers.layout import TransformersLayout
from dcp_hf.names import OPTIMIZER_STATE, matches
from dcp_hf.pieces import Expr, Stored
from dcp_hf.planners.load.plan import LocalLoadPlan, Tie
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensor, LocalTensors, Shard

UNREADABLE = "The checkpoint cannot be read:"
_MISSING = (
    "The model needs tensors that the checkpoint lacks. Check that the two belong together. Map "
    "other names with HFLoadPlanner(rename=...), or for new tensors keep their initial values "
    "with HFLoadPlanner(allow_missing=[...]):"
)
_OPTIMIZER = (
    "A Hugging Face folder holds a model's weights and no optimizer state. That is saved and "
    "restored by dcp_hf.Checkpointer. To load the weights alone, leave out:"
)
_UNAIDED = "If these are the names of a transformers model, only transformers can explain them:"
_PREFIXED = (
    "The checkpoint has these tensors without the prefix {0!r}. Pass the inner model's state dict, "
    "or HFLoadPlanner(rename=lambda name: name.replace({0!r}, '', 1)):"
)
_MISSHAPEN = "Sizes differ. Build the model with the checkpoint's sizes:"
_CONTRADICTED = (
    "Stored tensors do not have the shapes that config.json and their neighbors imply. Restore "
    "the checkpoint's own config.json, or fetch it again. If HFReader(config=...) gives a size, "
    "such as vocab_size, leave that out for a load:"
)
_UNCASTABLE = (
    "A cast would misread these. FP8 or integer data is decoded only with its scales, and "
    "these have none in a known format: fetch the checkpoint again, or give the model's tensors "
    "the stored dtype:"
)
_UNSCALED = (
    "These weights are quantized, and the model's tensors can hold neither their values nor all "
    "their scales. Give them a floating-point dtype of 16 bits or more, or put the scales beside "
    'them; for the bare data, pass HFLoadPlanner(layout="plain"):'
)
UNCOVERED = (
    "The shards of these tensors do not fill each element exactly once. Give each its own memory "
    "(not an expanded view), and check its module's sharded_state_dict:"
)


@cache
def _to_fill(local: torch.dtype) -> str:
    return f"is to fill {dtype_name(local)}"


class Binder:
    """A `Binder` builds a load's plan, and collects its problems so that one error lists them all.

    The stored tensors that it uses are recorded in the last of the plan's `parts`.
    """

    def __init__(
        self, catalog: DequantizedCatalog, allow_missing: Sequence[str], pad_vocabulary: bool
    ) -> None:
        self.plan, self.problems = LocalLoadPlan(stored=catalog.names), Problems()
        self.tensors, self._stored_info = LocalTensors(), catalog.stored.info
        self._catalog, self._allow_missing, self._pad_vocabulary = (
            catalog,
            allow_missing,
            pad_vocabulary,
        )
        self._contradictions = Contradictions(catalog)
        # The values of the tensors that the model makes itself.
        self.rebuilt: dict[str, torch.Tensor] = {}
        # The names of the current model that no rule explains.
        self._unbound: list[str] = []
        # The keys of the state dict that lead to the names being bound.
        self.outer: tuple[str, ...] = ()

    def bind(self, layout: Layout, shard: Shard) -> Binding | None:
        """Returns a shard's binding, padded to its shape, or None if there is nothing to load."""
        if shard.name is None:
            return None
        binding = layout.bind(shard.name)
        if binding is None:
            allowed = matches(shard.name, self._allow_missing)
            value = None if allowed else layout.rebuilt(shard.name)
            if value is not None and value.shape == shard.shape:
                self.plan.missing.add(shard.name)
                self.rebuilt[shard.name] = value
            else:
                self._unbound += [] if self._is_optimizers(shard.name) else [shard.name]
                self.lacks(shard.name)
            return None
        names = binding.expr.names()
        present = list(filter(self._catalog.names.__contains__, names))
        self.plan.parts[-1].used.update(present)
        if len(present) < len(names):
            for name in names:
                if name not in self._catalog.names:
                    self.lacks(name, f"for {shard.name}")
        if names and not present:
            return None
        shape = binding.expr.shape
        if shape == shard.shape:
            return binding
        grown = shape[1:] == shard.shape[1:] and shape[:1] < shard.shape[:1]
        if (
            grown
            and binding.padded
            and (self._pad_vocabulary or layout.complete)
            and self._counted(present[0])
        ):
            return binding._replace(expr=binding.expr.padded(shard.shape[0]))
        self.misshapen(shard, shape, present[0] if present else shard.name)
        return None

    def fill(self, local: LocalTensor, copies: Iterable[Copy]) -> None:
        """Adds copies to the plan, numbered so that they fill `local`."""
        number = self.tensors.add(local)
        self.plan.copies += (Copy(c.stored, c.window, number, *c[3:]) for c in copies)

    def pass_over(self, layout: Layout, local: LocalTensor) -> None:
        """Counts the stored tensors behind `local` as used, although it keeps its values."""
        for binding in (layout.bind(shard.name) for shard in local.shards if shard.name):
            names = {source.name for source in binding.expr.sources()} if binding else set()
            self.plan.parts[-1].used.update(names & self._catalog.names.keys())

    def check_prefix(self, layout: Layout) -> None:
        """Raises if a wrapper's prefix is why names are missing, or why nothing would be loaded."""
        unbound, self._unbound = self._unbound, []
        if any(not matches(name, self._allow_missing) for name in unbound) and (
            problem := isinstance(layout, TransformersLayout) and layout.why_unavailable()
        ):
            self.problems.add(_UNAIDED, problem)
        # A blanket allowance may have been given without a look at the names.
        if "*" not in self._allow_missing or any(part.used for part in self.plan.parts):
            unbound = [name for name in unbound if not matches(name, self._allow_missing)]
        if unbound and (prefix := layout.outer_prefix(unbound)):
            raise Error(listing(_PREFIXED.format(prefix), unbound))

    def choose(self, layout: Layout, tied: list[LocalTensor]) -> LocalTensor:
        """Returns the first that the checkpoint has of several local tensors in one memory."""
        if len(tied) == 1:
            return tied[0]
        found = [
            (local, binding.expr)
            for local in tied
            if (name := local.shards[0].name) and (binding := layout.bind(name))
        ]
        for _, other in found[1:]:
            self.tie(found[0][1], other, found[0][0])
        return found[0][0] if found else tied[0]

    def tie(self, first: Expr, second: Expr, holder: LocalTensor) -> None:
        """Plans a check that two stored tensors are equal in the rows that `holder` has."""
        names = {source.name for expr in (first, second) for source in expr.sources()}
        if first != second and all(name in self._catalog.names for name in names):
            self.plan.parts[-1].used.update(names)
            self.plan.ties += (
                Tie(
                    first,
                    second,
                    range(window.start[0], window.last(0) + 1) if window.start else range(1),
                )
                for shard in holder.shards
                for window in shard.windows
            )

    def whole(self, bindings: list[Binding | None]) -> bool:
        """Returns whether the checkpoint has every tensor that the bindings mention."""
        names = self._catalog.names
        return all(b and all(s.name in names for s in b.expr.sources()) for b in bindings)

    def check(self, catalog: Catalog, sources: list[Stored], local: torch.dtype) -> bool:
        """Returns whether the headers give `sources` their expected shapes, and castable dtypes."""
        found = []
        quantized = self._catalog.quantized_weights if catalog is self._catalog else {}
        describe = catalog.info if quantized or catalog is not self._catalog else self._stored_info
        for source in sources:
            try:
                shape, dtype = describe(source.name)
            except Error as error:
                found.append((UNREADABLE, str(error)))
                continue
            if shape != source.shape:
                line = self._contradictions.describe(source.name, shape, source.shape)
                found.append((_CONTRADICTED, line))
            if dtype is local and source.name not in quantized:
                continue
            cast, wanted = cast_between(dtype, local), _to_fill(local)
            if source.name in quantized:
                found += [] if local in FLOATS else [(_UNSCALED, f"{source.name} {wanted}")]
            elif cast is Cast.REFUSED:
                found.append((_UNCASTABLE, f"{source.name} is {dtype_name(dtype)}, and {wanted}"))
            elif cast is Cast.ROUNDED:
                self.plan.inexact.add(source.name)
        for problem in found:
            self.problems.add(*problem)
        return not found

    def lacks(self, name: str, note: str = "") -> None:
        """Records a name that the checkpoint lacks, which is a problem unless it is allowed."""
        self.plan.missing.add(name)
        if matches(name, self._allow_missing):
            return
        if self._is_optimizers(name):
            self.problems.add(_OPTIMIZER, ".".join((*self.outer, name)))
        else:
            line = self._contradictions.absent(name)
            self.problems.add(_MISSING, f"{line} ({note})" if note else line)

    def misshapen(self, shard: Shard, shape: tuple[int, ...], source: str) -> None:
        """Records that a shard's whole tensor has another shape in the checkpoint."""
        self.problems.add(
            _MISSHAPEN,
            f"{shard.name} is {shard.shape} in the model but {shape} in the checkpoint"
            + ("" if source == shard.name else f" (from {source})"),
        )

    def _is_optimizers(self, name: str) -> bool:
        """Returns whether a name that the checkpoint lacks is a part of an optimizer's state."""
        parts = ".".join((*self.outer, name)).split(".")
        # Whatever an optimizer calls its state, it files that under the name of a weight.
        per_weight = "state" in parts and not {"weight", "bias"}.isdisjoint(parts[-2:-1])
        per_weight |= self.outer[-2:-1] == ("state",) and "." not in name
        return per_weight or not OPTIMIZER_STATE.isdisjoint(parts)

    def _counted(self, name: str) -> bool:
        """Returns whether a header or the config counts the rows. Padding must hide no loss."""
        return "vocab_size" in self._catalog.config or self._catalog.shape_is_recorded(name)
