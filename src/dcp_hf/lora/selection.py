"""This module picks one adapter out of a state dict, and pairs its factors with base weights.

Megatron-Bridge and mcore-bridge both describe some of their B factors as if each rank held one
range of the whole layer's rows, when it holds a range of each part: of gate and of up, or of
DeltaNet's six projections. What counts is the forward pass, which adds the layer's output and B's
row by row. So B's rows are taken from the shards of the base weight, and so are those of DoRA's
magnitude, which is then treated as a B of one column.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error, Problems, listing
from dcp_hf.layouts.layout import Layout
from dcp_hf.layouts.megatron.layout import MegatronLayout
from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.layouts.megatron.rules import rule_for
from dcp_hf.lora.model_adapters import LayerSettings, ModelAdapters
from dcp_hf.lora.wrappers import ParsedName, parse_name
from dcp_hf.pieces import Shape, Window
from dcp_hf.state_dict.detect import MEGATRON_REMEDY, Detector, Group
from dcp_hf.state_dict.megatron import MegatronWeight
from dcp_hf.state_dict.values import Path, Resolved, is_megatron
from dcp_hf.tensors.local import LocalTensor, Shard

# A Megatron factory may have split the weight into named parts.
_WEIGHT = re.compile(r"(?P<module>.+)\.weight(?:\.\w+)?")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.experts\.)[0-9]+\.")
# These layers return their bias apart, so that Megatron-Bridge's DoRA does not scale it.
_BIAS_APART = (".linear_proj", ".linear_fc1", ".linear_fc2", ".out_proj")
_COPIED_GLU = re.compile(
    r"linear_fc1\.(?:original_module|modules_to_save\.[^.]+)\.(?:weight|bias)$"
)

_VARIANT = (
    "Only LoRA, rsLoRA and DoRA are supported. Load and save these with the library that made them:"
)
_ONE_FACTOR = "These layers have one LoRA factor without the other. Pass the whole state dict:"
_NO_MAGNITUDE = "These DoRA layers lack their magnitudes. Pass the whole state dict:"
_PARTIAL_NORMS = (
    "Megatron-Bridge's DoRA scales the output of these row-parallel layers by the norms of each "
    "rank's own columns, so the ranks compute different models. Leave them out of the adapter's "
    "targets, or run without tensor parallelism:"
)
_NO_BASE_WEIGHT = (
    "The sharding of a Megatron adapter is taken from its layer's own weight, which these lack. "
    "Pass the whole state dict, and put no adapter on a head that is tied to the embedding:"
)
_AFTER_NORM = (
    "These layers end in a norm, so their adapter's output is added after it, where no Hugging "
    "Face weight or factor could add it. Leave them out of the adapter's targets:"
)
_MISALIGNED = (
    "The rows of these factors are neither their base weight's nor a share of them. Check the "
    "adapter's sharded_state_dict:"
)
_UNSPLIT_GLU = (
    "Wrapped as modules_to_save, these layers no longer say that each rank has a part of gate and "
    "a part of up. Name the whole mlp in modules_to_save instead:"
)


class NamedShard(NamedTuple):
    """A `NamedShard` is one shard of a local tensor, with what its name says about it."""

    local: LocalTensor
    shard: Shard
    name: ParsedName

    def as_column(self) -> "NamedShard":
        """Returns a vector's shard as that of a matrix with one column."""
        windows = tuple(w._replace(start=(*w.start, 0)) for w in self.shard.windows)
        return self._replace(
            shard=self.shard._replace(shape=(*self.shard.shape, 1), windows=windows)
        )


@dataclass
class AdaptedLayer:
    """An `AdaptedLayer` holds this rank's shards of one layer's factors."""

    # The layer's name before it was wrapped.
    module: str
    # This is None if no model was given to say what they are.
    settings: LayerSettings | None
    a: list[NamedShard]
    # B's shards, by the base weight whose rows they have. Only Megatron splits a layer in several.
    b: dict[str, list[NamedShard]]
    # The shapes of those base weights, as far as the state dict has them.
    shapes: dict[str, Shape]
    # For DoRA, the magnitude's shards, by base weight as B's are.
    magnitudes: dict[str, list[NamedShard]] = field(default_factory=dict)
    # The name of the layer's bias, if DoRA scales that too.
    scaled_bias: str | None = None


@dataclass
class AdapterSelection:
    """An `AdapterSelection` is a state dict, sorted into one adapter and the base weights."""

    # The groups of the whole state dict, under the wrappers' names.
    groups: list[Group]
    # For a Megatron model, the layout that binds its base weights.
    megatron_layout: Layout | None
    adapter: str | None
    layers: list[AdaptedLayer] = field(default_factory=list)
    # The adapter's copies of the weights in `modules_to_save`.
    saved_modules: list[NamedShard] = field(default_factory=list)
    base: list[NamedShard] = field(default_factory=list)
    # The names of the adapters that were passed over.
    other_adapters: set[str] = field(default_factory=set)

    @property
    def megatron(self) -> bool:
        return self.megatron_layout is not None


def select_adapter(
    base: Catalog,
    items: Sequence[tuple[Path, object]],
    adapter: str | None,
    adapters: ModelAdapters,
    *,
    model: object,
    rename: Callable[[str], str] | None,
    rank_layout: bool = False,
) -> AdapterSelection:
    """Selects the adapter of that name or, given no name, the only one.

    `base` is the base checkpoint, which is consulted only for a Megatron model. `rank_layout` says
    that the caller's layout describes how plain tensors are sharded.
    """
    megatron = has_megatron(items)
    detector = Detector(base, model=model, rename=rename, layout=None if megatron else "plain")
    groups = detector.groups(items)
    shards, layout = named_shards(groups), None
    if megatron:
        check_glu_is_split(local for group in groups for local in group.local_tensors)
        shapes = {named.name.base: named.shard.shape for named in shards if not named.name.added}
        layout = MegatronLayout(base, megatron_settings(items, model), shapes)
    elif not rank_layout:
        _check_not_megatron(shards)

    selection = AdapterSelection(groups, layout, adapter or _only_adapter(shards))
    problems = Problems()
    factors = defaultdict[str, dict[str, list[NamedShard]]](lambda: {"A": [], "B": [], "M": []})
    for named in shards:
        name = named.name
        if name.kind == "base":
            selection.base.append(named)
            if megatron and name.base.endswith(".linear_in.weight"):
                problems.add(_VARIANT, f"{named.shard.name} (LinearAdapter)")
        elif not name.belongs_to(selection.adapter):
            selection.other_adapters.add(str(name.adapter))
        elif name.kind == "copy":
            selection.saved_modules.append(named)
        elif name.kind == "variant":
            problems.add(_VARIANT, f"{named.shard.name} ({name.variant})")
        else:
            factors[name.owner][name.kind].append(named)
    _add_layers(selection, factors, adapters.by_owner(selection.adapter, detector.rename), problems)
    problems.raise_any()
    return selection


def named_shards(groups: Iterable[Group]) -> list[NamedShard]:
    """Returns each shard of the groups once. mcore-bridge lists a head's copy twice."""
    local_tensors = (local for group in groups for local in group.local_tensors)
    distinct = {(local.identity, shard): local for local in local_tensors for shard in local.shards}
    return [
        NamedShard(local, shard, parse_name(shard.name))
        for (_, shard), local in distinct.items()
        if shard.name
    ]


def has_megatron(items: Iterable[tuple[Path, object]]) -> bool:
    """Returns whether any value of a state dict is Megatron's."""
    return any(is_megatron(value) for _, value in items)


def megatron_settings(
    items: Iterable[tuple[Path, object]], model: object
) -> MegatronSettings | None:
    """Returns the settings that a state dict's values carry, or else those of `model`."""
    of_model = None if model is None else MegatronSettings.of(model)
    for _, value in items:
        if isinstance(value, MegatronWeight):
            return value.model_settings.refreshed(value.model)
        if isinstance(value, Resolved) and value.model_settings:
            return value.model_settings
    return of_model


def check_glu_is_split(local_tensors: Iterable[LocalTensor]) -> None:
    """Raises if a wrapper has kept Megatron from describing a sharded GLU weight as gate and up.

    Megatron's MLP finds the weight that it splits by its key, which `modules_to_save` changes.
    """
    unsplit = [
        local.label
        for local in local_tensors
        if _COPIED_GLU.search(local.label)
        for shard in local.shards
        if sum(len(window.bounds[0]) for window in shard.windows) != shard.shape[0]
    ]
    if unsplit:
        raise Error(listing(_UNSPLIT_GLU, unsplit))


def _check_not_megatron(shards: Iterable[NamedShard]) -> None:
    """Refuses a Megatron model's plain `state_dict()`, which does not say how it is sharded."""
    linears = [
        str(shard.name)
        for _, shard, name in shards
        if ".linear_" in name.base and rule_for(name.base + ".weight" * name.added)
    ]
    if linears:
        raise Error(listing(MEGATRON_REMEDY, linears))


def _only_adapter(shards: Iterable[NamedShard]) -> str | None:
    names = sorted({named.name.adapter for named in shards if named.name.adapter})
    if len(names) > 1:
        raise Error(
            f"The model has the adapters {', '.join(names)}: say which to merge, as in "
            f"HFSavePlanner(model=model, adapter={names[0]!r}, merge_adapter=True)."
        )
    return names[0] if names else None


def _add_layers(
    selection: AdapterSelection,
    factors: Mapping[str, Mapping[str, list[NamedShard]]],
    settings_by_owner: Mapping[str, LayerSettings],
    problems: Problems,
) -> None:
    """Adds a layer to the selection for each pair of factors, or records why it cannot."""
    shapes = {named.name.base: named.shard.shape for named in selection.base}
    served = _layers_by_adapter_module(selection.base)
    for owner, pair in factors.items():
        a, b, m = pair["A"], pair["B"], pair["M"]
        if not (a and b):
            problems.add(_ONE_FACTOR, owner)
            continue
        module, settings = a[0].name.base, settings_by_owner.get(owner)
        if settings and settings.variant:
            problems.add(_VARIANT, f"{owner} ({settings.variant})")
        elif settings and settings.dora and not m:
            problems.add(_NO_MAGNITUDE, owner)
        elif not selection.megatron:
            weight = f"{module}.{(settings and settings.parameter) or 'weight'}"
            known = {weight: shapes[weight]} if weight in shapes else {}
            magnitudes = {weight: m} if m else {}
            selection.layers.append(
                AdaptedLayer(module, settings, a, {weight: b}, known, magnitudes)
            )
        elif module not in served:
            problems.add(_NO_BASE_WEIGHT, owner)
        elif f"{module}.post_layernorm.weight" in shapes:
            problems.add(_AFTER_NORM, owner)
        else:
            for name, base in served[module].items():
                aligned = _align_rows(b, base)
                magnitudes = _align_rows([each.as_column() for each in m], base) or {} if m else {}
                if not aligned or (m and not magnitudes):
                    problems.add(_MISALIGNED, owner)
                    continue
                known = {weight: shapes[weight] for weight in aligned}
                layer = AdaptedLayer(name, settings, a, aligned, known, magnitudes)
                selection.layers.append(layer)
                if m and any(map(_lacks_columns, base)):
                    problems.add(_PARTIAL_NORMS, owner)
                if m and f"{name}.bias" in shapes and not name.endswith(_BIAS_APART):
                    layer.scaled_bias = f"{name}.bias"


def _lacks_columns(weight: NamedShard) -> bool:
    return any(len(window.bounds[1]) < weight.shard.shape[1] for window in weight.shard.windows)


def _layers_by_adapter_module(base: list[NamedShard]) -> dict[str, dict[str, list[NamedShard]]]:
    """Returns the layers that an adapter on each module would serve, with their weights' shards.

    Megatron-Bridge gives a single adapter to all the experts that a rank has in a grouped layer.
    """
    layers: defaultdict[str, dict[str, list[NamedShard]]] = defaultdict(dict)
    for named in base:
        if match := _WEIGHT.fullmatch(named.name.base):
            layer = match["module"]
            for module in {layer, _EXPERT_NUMBER.sub("", layer)}:
                layers[module].setdefault(layer, []).append(named)
    return dict(layers)


def _align_rows(b: list[NamedShard], base: list[NamedShard]) -> dict[str, list[NamedShard]] | None:
    """Returns B's shards, restated as shards of tensors that have the rows of the base weights.

    It returns None if the rows do not correspond.
    """
    if any(len(named.shard.shape) != 2 for named in (*b, *base)):
        return None
    b_boxes, base_boxes = list(_in_memory_order(b)), list(_in_memory_order(base))
    outputs = sum(len(rows) for _, _, rows in base_boxes)
    if sum(len(rows) for _, _, rows in b_boxes) != outputs:
        # The ranks gather B's output, for a layer that gives each of them all of its rows.
        if any(named.shard.shape[0] != outputs for named in b):
            return None
        b_boxes = [(named, window, window.bounds[0]) for named, window, _ in b_boxes]

    aligned: dict[str, list[NamedShard]] = {weight.name.base: [] for weight, _, _ in base_boxes}
    for named, window, rows in b_boxes:
        placed = window.moved(0, rows.start - window.start[0])
        for weight, part, span in base_boxes:
            clipped = placed.clip(0, span.start, span.stop)
            if windows := tuple(w.moved(0, part.start[0] - span.start) for w in clipped):
                suffix = weight.name.base.rpartition(".weight")[2]
                stem = ".weight_magnitude" if named.name.kind == "M" else ".weight"
                name = str(named.shard.name).rpartition(stem)[0] + stem + suffix
                shape = (weight.shard.shape[0], named.shard.shape[1])
                shard = Shard(name, shape, windows, named.shard.slot)
                aligned[weight.name.base].append(named._replace(shard=shard))
    return aligned


def _in_memory_order(shards: list[NamedShard]) -> Iterator[tuple[NamedShard, Window, range]]:
    """Yields each box of the shards, with the rows of the local tensor that it fills."""
    boxes = [(named, window) for named in shards for window in named.shard.windows]
    start = 0
    for named, window in sorted(boxes, key=lambda box: (box[0].shard.slot, box[1].offset)):
        stop = start + len(window.bounds[0])
        yield named, window, range(start, stop)
        start = stop
