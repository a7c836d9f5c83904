"""This module binds a rank's shards of an adapter to the tensors of PEFT's file.

The result is an `AdapterLayout`, which a load and a save use like any other layout. A model that
PEFT has wrapped holds the file's own tensors. A Megatron model's factors are bound through the
bindings of its base weights.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error, Problems
from dcp_hf.families import architecture_of
from dcp_hf.layouts.layout import Binding, Layout
from dcp_hf.lora.expressions import ColumnsOf, Matrix, Renamed, RowsOf, matrices_of
from dcp_hf.lora.model_adapters import LayerSettings
from dcp_hf.lora.peft_file import (
    EXPERT_STACKS,
    TRANSPOSED_EXPERTS,
    AdapterFile,
    FileToLoad,
    FileToSave,
    MatrixFactors,
    stored_factors,
)
from dcp_hf.lora.selection import AdaptedLayer, AdapterSelection, NamedShard
from dcp_hf.lora.wrappers import PEFT_PREFIX, ParsedName
from dcp_hf.pieces import Expr, Shape, Stored, Zeros, concat, stack
from dcp_hf.tensors.local import LocalTensor, Shard

# For each base weight of a layer, this has its expression and the result of `matrices_of`.
_BaseWeights = dict[str, tuple[Expr, dict[Matrix, int]]]

_UNMAPPED = (
    "No rule gives these adapted weights a Hugging Face name in this family. Check that the base "
    "checkpoint is this model's, or leave them out of the adapter:"
)
_MISSHAPEN = "Sizes differ from the base checkpoint's. Check that it is this model's:"
_REARRANGED = (
    "The rows of these layers are not whole rows of Hugging Face's, so PEFT cannot hold their "
    "factors. Leave them out of the adapter, or save with merge_adapter=True:"
)
TIED_EMBEDDING = (
    "Megatron uses one tensor as embedding and head, which PEFT would adapt apart. Leave these "
    "out of the adapter, or start from a checkpoint that does not tie them:"
)
_NO_PLACE_FOR_MAGNITUDE = (
    "PEFT has no DoRA for routers or stacks of experts. Leave these out of the adapter, or save "
    "with merge_adapter=True:"
)
_SCALED_BIAS = (
    "Megatron-Bridge's DoRA scales these layers' biases too, and PEFT's does not. Leave them out "
    "of the adapter, or save with merge_adapter=True:"
)
_SAVED_EXPERTS = (
    "PEFT cannot load whole experts as modules_to_save. Give them LoRA factors instead, or save "
    "with merge_adapter=True:"
)


class AdapterTarget(NamedTuple):
    """An `AdapterTarget` is a module or a parameter that has factors in the file."""

    # The name that the config's targets and patterns are matched against.
    name: str
    is_parameter: bool
    # This is None for a stack whose number of experts is not known.
    rank: int | None
    settings: LayerSettings | None
    # Whether it has DoRA's magnitude too.
    dora: bool = False


class AdapterLayout(Layout):
    """An `AdapterLayout` holds the bindings of one adapter on one rank.

    A name may have several bindings, as a fused layer's A has one for each of its parts. A save
    writes all of them, and a load requires them to be equal.
    """

    complete = True

    def __init__(self) -> None:
        self.bindings: dict[str, list[Binding]] = {}
        # For each target, the name of its A in the file and the rows that the model implies for it.
        self.targets: dict[AdapterTarget, tuple[str, int]] = {}
        # The modules of which the adapter has a whole copy.
        self.saved_modules: set[str] = set()
        self._shards: dict[LocalTensor, dict[Shard, None]] = {}

    def bind(self, name: str) -> Binding | None:
        return self.bindings[name][0]

    @property
    def local_tensors(self) -> list[LocalTensor]:
        """The tensors that have been added, each with only the shards that have been."""
        return [replace(local, shards=list(shards)) for local, shards in self._shards.items()]

    def add(self, shards: Iterable[NamedShard], bindings: Iterable[Binding]) -> None:
        """Adds shards, and appends the bindings to any that their names have already."""
        bindings = list(bindings)
        for name in self._add_shards(shards):
            self.bindings.setdefault(name, []).extend(bindings)

    def add_whole(self, named: NamedShard, binding: Binding) -> None:
        """Adds a shard of a tensor that has one binding, however many shards it has."""
        (name,) = self._add_shards([named])
        self.bindings[name] = [binding]

    def _add_shards(self, shards: Iterable[NamedShard]) -> set[str]:
        names = set()
        for local, shard, _ in shards:
            self._shards.setdefault(local, {})[shard] = None
            names.add(str(shard.name))
        return names


def bind_peft(
    selection: AdapterSelection,
    includes: Callable[[ParsedName], bool],
    file: FileToLoad | None = None,
    is_saved_module: Callable[[str], bool] = lambda name: False,
) -> AdapterLayout:
    """Binds the adapter of a model that PEFT has wrapped.

    `includes` picks the base weights that go with the adapter. A load also gives `file`, and
    `is_saved_module` for the tensors that the file has as `modules_to_save`.
    """
    layout = AdapterLayout()
    for layer in selection.layers:
        if not (file and _bind_separate_experts(layout, layer, file)):
            _bind_peft_layer(layout, layer, file)
    # A copy was trained apart from the weight that its original is tied to, and must not change it.
    excluded = {local.identity for local, _, name in selection.base if not includes(name)}
    included = [
        named
        for named in selection.base
        if includes(named.name)
        and not (is_saved_module(named.name.base) and named.local.identity in excluded)
    ]
    for named in (*included, *selection.saved_modules):
        stored = named.name.stored
        name = file.tensor(stored.removeprefix(PEFT_PREFIX)) if file else stored
        layout.add_whole(named, Binding(Stored(name, named.shard.shape)))
    layout.saved_modules.update(named.name.owner for named in selection.saved_modules)
    return layout


def _bind_peft_layer(layout: AdapterLayout, layer: AdaptedLayer, file: FileToLoad | None) -> None:
    ((weight, b),), settings, stored_names = layer.b.items(), layer.settings, []
    for factor in (layer.a, b, *layer.magnitudes.values()):
        _, shard, name = factor[0]
        suffix = name.stored.removeprefix(PEFT_PREFIX + name.owner)
        stored_names.append(file.module(name.owner) + suffix if file else name.stored)
        layout.add(factor, [Binding(Stored(stored_names[-1], shard.shape))])
    rows = layer.a[0].shard.shape[0]
    if settings:
        name_in_config = weight if settings.parameter else layer.module
        rank = settings.scaling.rank
        target = AdapterTarget(name_in_config, bool(settings.parameter), rank, settings)
    else:
        stacked = layer.module.endswith(".experts")
        target = AdapterTarget(layer.module, False, None if stacked else rows, None)
    layout.targets[target._replace(dora=bool(layer.magnitudes))] = stored_names[0], rows


def _bind_separate_experts(layout: AdapterLayout, layer: AdaptedLayer, file: FileToLoad) -> bool:
    """Binds a stack's factors to a pair for each expert, and returns whether the file has those.

    PEFT doubles the rank for gate and up, and makes B block-diagonal. If the model has the file's
    own rank instead, gate and up have to share their A.
    """
    if TRANSPOSED_EXPERTS in layer.module or not file.gate_precedes_up(layer.module):
        return False
    (b,), (a_rows, width) = layer.b.values(), layer.a[0].shard.shape[:2]
    for parts in (parts for namings in EXPERT_STACKS.values() for parts in namings):
        sizes = file.sizes(file.module(f"{layer.module}.0.{parts[0]}"))
        if sizes and (sizes[0] * len(parts), sizes[2]) == (b[0].shard.shape[0], width):
            break
    else:
        return False
    height, rank, _ = sizes
    experts: list[list[str]] = []
    while file.sizes(file.module(f"{layer.module}.{len(experts)}.{parts[0]}")):
        experts.append([file.module(f"{layer.module}.{len(experts)}.{part}") for part in parts])
    pairs = [[stored_factors(module, (height, width), rank) for module in e] for e in experts]

    shares_a = a_rows == len(experts) * rank
    if shares_a:
        a_exprs = [concat([expert[at][0] for expert in pairs], 0) for at in range(len(parts))]
        b_exprs = [concat([part for _, part in expert], 0) for expert in pairs]
    else:
        a_exprs = [concat([a for expert in pairs for a, _ in expert], 0)]
        b_exprs = [_block_diagonal([part for _, part in expert]) for expert in pairs]
    layout.add(layer.a, map(Binding, a_exprs))
    layout.add(b, [Binding(stack(b_exprs, 2).flatten(1, 2))])
    for module in (module for expert in experts for module in expert):
        target = AdapterTarget(module.removeprefix(PEFT_PREFIX), False, rank, layer.settings)
        layout.targets[target] = f"{module}.lora_A.weight", rank
    return True


def _block_diagonal(blocks: list[Stored]) -> Expr:
    rows = ([b if other is b else Zeros(b.shape) for other in blocks] for b in blocks)
    return concat([concat(row, 1) for row in rows], 0)


def bind_megatron(
    selection: AdapterSelection,
    base: Catalog,
    is_saved_module: Callable[[str], bool],
    loaded: Catalog | None = None,
) -> AdapterLayout:
    """Binds the adapter of a Megatron model, whose base checkpoint is `base`.

    `is_saved_module` picks, by their Hugging Face names, the base weights that go with the adapter.
    A load gives the adapter's own catalog as `loaded`.
    """
    binder = _MegatronBinder(selection, base)
    weights = [binder.base_weights(layer) for layer in selection.layers]
    file: AdapterFile
    if loaded:
        file = FileToLoad(loaded, base.names, expert_count(base))
    else:
        file = FileToSave(base, (m for w in weights for _, found in w.values() for m in found))
    replaced = {named.name.base for named in selection.saved_modules}
    for named in selection.saved_modules:
        binder.add_saved_module(named, file)
    for named in selection.base:
        name = named.name.base
        if name not in replaced and any(map(is_saved_module, binder.stored_names(name))):
            binder.add_saved_module(named, file)
    binder.problems.raise_any()
    for layer, of_layer in zip(selection.layers, weights, strict=True):
        _bind_megatron_layer(binder.layout, layer, of_layer, file, loaded)
        if layer.magnitudes:
            binder.add_magnitudes(layer, of_layer, file)
    binder.problems.raise_any()
    return binder.layout


def expert_count(base: Catalog) -> int:
    """Returns the number of experts in a layer, which is 0 for a dense model."""
    architecture = architecture_of(base)
    with suppress(Error):
        return getattr(architecture.sizes, "experts", 0) if architecture else 0
    return 0


def is_tied(base: Catalog) -> bool:
    """Returns whether the checkpoint ties its head to its embedding."""
    architecture = architecture_of(base)
    return bool(architecture and architecture.tied)


class _MegatronBinder:
    """A `_MegatronBinder` binds base weights for an adapter, and collects what is wrong."""

    def __init__(self, selection: AdapterSelection, base: Catalog) -> None:
        self.layout, self.problems = AdapterLayout(), Problems()
        assert selection.megatron_layout is not None
        self._base_layout, self._tied = selection.megatron_layout, is_tied(base)

    def stored_names(self, name: str) -> list[str]:
        """Returns the Hugging Face names of the tensors that make up a base weight."""
        binding = self._base_layout.bind(name)
        return [source.name for source in binding.expr.sources()] if binding else [name]

    def base_weights(self, layer: AdaptedLayer) -> _BaseWeights:
        weights = {}
        for name, shape in layer.shapes.items():
            if binding := self._bind(name, shape):
                if matrices := matrices_of(binding.expr):
                    weights[name] = binding.expr, matrices
                else:
                    self.problems.add(_REARRANGED, name)
        return weights

    def add_magnitudes(self, layer: AdaptedLayer, weights: _BaseWeights, file: AdapterFile) -> None:
        """Binds DoRA's magnitudes, which have the rows of the base weights as B has."""
        rank = layer.a[0].shard.shape[0]
        if layer.scaled_bias:
            self.problems.add(_SCALED_BIAS, layer.module)
        for name, (expr, matrices) in weights.items():
            stored = {m: each for m in matrices if (each := file.factors(m, rank).magnitude)}
            if len(stored) < len(matrices) or layer.module.endswith(".router"):
                self.problems.add(_NO_PLACE_FOR_MAGNITUDE, layer.module)
            else:
                binding = Binding(RowsOf((expr.shape[0], 1), expr, stored))
                self.layout.add(layer.magnitudes[name], [binding])

    def add_saved_module(self, named: NamedShard, file: AdapterFile) -> None:
        """Binds a weight that the adapter has whole, as its base weight is but in `file`."""
        if ".experts." in named.name.base:
            self.problems.add(_SAVED_EXPERTS, named.name.base)
        elif binding := self._bind(named.name.base, named.shard.shape):
            expr = binding.expr
            in_file = Renamed(expr.shape, expr, file.tensor)
            self.layout.add_whole(named, binding._replace(expr=in_file))
            self.layout.saved_modules.update(s.name.rpartition(".")[0] for s in expr.sources())

    def _bind(self, name: str, shape: Shape) -> Binding | None:
        """Returns a base weight's binding, padded to `shape`, or records why there is none."""
        binding = self._base_layout.bind(name)
        if binding is None:
            if own_name := self._base_layout.own_name(name):
                return Binding(Stored(own_name, shape))
            self.problems.add(_UNMAPPED, name)
        elif binding.padded and self._tied:
            self.problems.add(TIED_EMBEDDING, name)
        elif (stored := binding.expr.shape) == shape:
            return binding
        elif binding.padded and stored[1:] == shape[1:] and stored[0] < shape[0]:
            return binding._replace(expr=binding.expr.padded(shape[0]))
        else:
            self.problems.add(_MISSHAPEN, f"{name} is {shape}, not {stored}")
        return None


def _bind_megatron_layer(
    layout: AdapterLayout,
    layer: AdaptedLayer,
    weights: _BaseWeights,
    file: AdapterFile,
    loaded: Catalog | None,
) -> None:
    a_shape = layer.a[0].shard.shape
    rank = a_shape[0]
    factors = {m: file.factors(m, rank) for _, matrices in weights.values() for m in matrices}
    # If the file adapts only some parts of a fused layer, the others get zeros for their B.
    present = {m: f for m, f in factors.items() if not loaded or _is_stored(f, loaded)} or factors
    b = {m: f.b if m in present else Zeros(f.b.shape) for m, f in factors.items()}
    a: dict[Matrix, list[Binding]] = {}
    for name, (expr, matrices) in weights.items():
        layout.add(layer.b[name], [Binding(RowsOf((expr.shape[0], rank), expr, b))])
        for matrix, row in matrices.items():
            stored = present[matrix].a if matrix in present else []
            a[matrix] = [Binding(ColumnsOf(a_shape, expr, matrix, row, each)) for each in stored]
    layout.add(layer.a, (binding for bindings in a.values() for binding in bindings))
    for pair in (pair for of_matrix in present.values() for pair in of_matrix.pairs):
        # transformers' routers are not linear layers, so PEFT adapts their parameter.
        if layer.module.endswith(".router"):
            pair = pair._replace(parameter="weight")
        target = AdapterTarget(
            pair.target, bool(pair.parameter), rank, layer.settings, bool(layer.magnitudes)
        )
        layout.targets[target] = f"{pair.module}.lora_A.weight", pair.experts * rank


def _is_stored(factors: MatrixFactors, loaded: Catalog) -> bool:
    sources = (source for expr in (*factors.a, factors.b) for source in expr.sources())
    return any(source.name in loaded.names for source in sources)
