"""Binds a Megatron model's adapter, through the bindings of its base weights."""

from collections.abc import Callable
from contextlib import suppress

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error, Problems
from dcp_hf.families import architecture_of
from dcp_hf.layouts.layout import Binding
from dcp_hf.lora.factors import Adapted, Held, Selection
from dcp_hf.lora.layout import AdapterLayout, Entry
from dcp_hf.lora.peft_file import NewFile, OldFile, Pair, Spelling
from dcp_hf.lora.rows import ColumnsOf, Matrix, Renamed, RowsOf, matrices_of
from dcp_hf.pieces import Expr, Shape, Stored, Zeros

# By name: a base weight's expression, and its matrices with a row that each supplies.
_Weights = dict[str, tuple[Expr, dict[Matrix, int]]]

_UNMAPPED = (
    "No rule gives these adapted weights a Hugging Face name in this family. Check that the base "
    "checkpoint is this model's, or leave them out of the adapter:"
)
_MISSHAPEN = "Sizes differ from the base checkpoint's. Check that it is this model's:"
_REARRANGED = (
    "The rows of these layers are not whole rows of Hugging Face's, so PEFT cannot hold their "
    "factors. Leave them out of the adapter, or save with merge_adapter=True:"
)
TIED = (
    "Megatron uses one tensor as embedding and head, which PEFT would adapt apart. Leave these "
    "out of the adapter, or start from a checkpoint that does not tie them:"
)
_EXPERT_COPIES = (
    "PEFT cannot load whole experts as modules_to_save. Give them LoRA factors instead, or save "
    "with merge_adapter=True:"
)


def bind_megatron(
    selection: Selection, base: Catalog, saves: Callable[[str], bool], file: Catalog | None = None
) -> AdapterLayout:
    """`saves` picks, by HF name, base weights that go with the adapter. A load gives `file`."""
    binder = _Binder(selection, base)
    weights = [binder.weights(layer) for layer in selection.layers]
    spelling: Spelling
    if file:
        spelling = OldFile(file, base.names, expert_count(base))
    else:
        spelling = NewFile(base, (m for w in weights for _, found in w.values() for m in found))
    copied = {each.name.base for each in selection.copies}
    for each in selection.copies:
        binder.add_copy(each, spelling)
    for each in selection.base:
        if each.name.base not in copied and any(map(saves, binder.sources(each.name.base))):
            binder.add_copy(each, spelling)
    binder.problems.raise_any()
    for layer, found in zip(selection.layers, weights, strict=True):
        _add_layer(binder.layout, layer, found, spelling, file)
    return binder.layout


def expert_count(base: Catalog) -> int:
    """0 for a dense model."""
    architecture = architecture_of(base)
    with suppress(Error):
        return getattr(architecture.sizes, "experts", 0) if architecture else 0
    return 0


def is_tied(base: Catalog) -> bool:
    architecture = architecture_of(base)
    return bool(architecture and architecture.tied)


def _add_layer(
    layout: AdapterLayout,
    layer: Adapted,
    weights: _Weights,
    spelling: Spelling,
    file: Catalog | None,
) -> None:
    shape = layer.a[0].shard.shape
    pairs = {m: spelling.pair(m, shape[0]) for _, matrices in weights.values() for m in matrices}
    # A part of a fused layer that the file leaves alone has zeros for its B.
    present = {m: pair for m, pair in pairs.items() if not file or _stored(pair, file)} or pairs
    b = {m: pair.b if m in present else Zeros(pair.b.shape) for m, pair in pairs.items()}
    a: dict[Matrix, list[Binding]] = {}
    for name, (expr, matrices) in weights.items():
        layout.add(layer.b[name], [Binding(RowsOf((expr.shape[0], shape[0]), expr, b))])
        for matrix, row in matrices.items():
            each = present[matrix].a if matrix in present else []
            a[matrix] = [Binding(ColumnsOf(shape, expr, matrix, row, factor)) for factor in each]
    layout.add(layer.a, (binding for each in a.values() for binding in each))
    for source in (source for pair in present.values() for source in pair.sources):
        # transformers' routers are not linear layers, so PEFT adapts their parameter.
        if layer.module.endswith(".router"):
            source = source._replace(parameter="weight")
        entry = Entry(source.target, bool(source.parameter), shape[0], layer.settings)
        layout.entries[entry] = f"{source.module}.lora_A.weight", source.experts * shape[0]


def _stored(pair: Pair, file: Catalog) -> bool:
    return any(s.name in file.names for expr in (*pair.a, pair.b) for s in expr.sources())


class _Binder:
    def __init__(self, selection: Selection, base: Catalog) -> None:
        self.layout, self.problems = AdapterLayout(), Problems()
        assert selection.rules is not None
        self._rules, self._tied = selection.rules, is_tied(base)

    def sources(self, name: str) -> list[str]:
        binding = self._rules.bind(name)
        return [source.name for source in binding.expr.sources()] if binding else [name]

    def weights(self, layer: Adapted) -> _Weights:
        found = {}
        for name, shape in layer.shapes.items():
            if binding := self._bind(name, shape):
                if matrices := matrices_of(binding.expr):
                    found[name] = binding.expr, matrices
                else:
                    self.problems.add(_REARRANGED, name)
        return found

    def add_copy(self, copy: Held, spelling: Spelling) -> None:
        if ".experts." in copy.name.base:
            self.problems.add(_EXPERT_COPIES, copy.name.base)
        elif binding := self._bind(copy.name.base, copy.shard.shape):
            expr = Renamed(binding.expr.shape, binding.expr, spelling.tensor)
            self.layout.add_whole(copy, binding._replace(expr=expr))
            self.layout.copies.update(s.name.rpartition(".")[0] for s in binding.expr.sources())

    def _bind(self, name: str, shape: Shape) -> Binding | None:
        """Padded to `shape`."""
        binding = self._rules.bind(name)
        if binding is None:
            if own := self._rules.own_name(name):
                return Binding(Stored(own, shape))
            self.problems.add(_UNMAPPED, name)
        elif binding.padded and self._tied:
            self.problems.add(TIED, name)
        elif (whole := binding.expr.shape) == shape:
            return binding
        elif binding.padded and whole[1:] == shape[1:] and whole[0] < shape[0]:
            return binding._replace(expr=binding.expr.padded(shape[0]))
        else:
            self.problems.add(_MISSHAPEN, f"{name} is {shape}, not {whole}")
        return None
