"""Picks one adapter out of a state dict, and pairs each B with the rows of its base weight.

Both bridges describe some of their B factors as if each rank held one range of the whole layer's
rows, where it holds a range of each part: of gate and of up, or of DeltaNet's six projections. The
forward pass decides, in which a layer's output and B's are added row by row. So B's rows are taken
from the base weight's shards.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error, Problems, listing
from dcp_hf.layouts.layout import Layout
from dcp_hf.layouts.megatron.layout import MegatronLayout
from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.layouts.megatron.rules import rule_for
from dcp_hf.lora.live import Live, Settings
from dcp_hf.lora.names import Name, parse
from dcp_hf.lora.unwrapping import check_described
from dcp_hf.pieces import Shape, Window
from dcp_hf.state_dict.detect import MEGATRON_REMEDY, Detector, Group
from dcp_hf.state_dict.megatron import MegatronWeight
from dcp_hf.state_dict.values import Path, Resolved, is_megatron
from dcp_hf.tensors.local import LocalTensor, Shard

# A factory may have split the weight into named parts.
_WEIGHT = re.compile(r"(?P<module>.+)\.weight(?:\.\w+)?")
_EXPERT = re.compile(r"(?<=\.experts\.experts\.)[0-9]+\.")

_VARIANT = (
    "Only plain LoRA and rsLoRA are supported. Load and save these with the library that made them:"
)
_HALF = "These layers have one LoRA factor without the other. Pass the whole state dict:"
_BASELESS = (
    "How a Megatron adapter is sharded is told by its layer's own weight, which these lack. Pass "
    "the whole state dict, and put no adapter on a head that is tied to the embedding:"
)
_AFTER_NORM = (
    "These layers end in a norm, so their adapter's output is added after it, where no Hugging "
    "Face weight or factor could add it. Leave them out of the adapter's targets:"
)
_MISALIGNED = (
    "The rows of these factors are neither their base weight's nor a share of them. Check the "
    "adapter's sharded_state_dict:"
)


class Held(NamedTuple):
    local: LocalTensor
    shard: Shard
    name: Name


@dataclass
class Adapted:
    """One layer's factors on this rank."""

    # The layer's name before it was wrapped.
    module: str
    settings: Settings | None
    a: list[Held]
    # By the base weight in whose rows they are. Only Megatron splits a layer into several.
    b: dict[str, list[Held]]
    # Of those base weights, as far as the state dict has them.
    shapes: dict[str, Shape]


@dataclass
class Selection:
    """`groups` are the whole state dict's, under the wrappers' names."""

    groups: list[Group]
    # For a Megatron model, what binds its base weights.
    rules: Layout | None
    adapter: str | None
    layers: list[Adapted] = field(default_factory=list)
    copies: list[Held] = field(default_factory=list)
    base: list[Held] = field(default_factory=list)
    # The names of the adapters that were passed over.
    others: set[str] = field(default_factory=set)

    @property
    def megatron(self) -> bool:
        return self.rules is not None


def traits_in(items: Iterable[tuple[Path, object]], model: object) -> MegatronSettings | None:
    known = (
        v.model_settings.refreshed(v.model) if isinstance(v, MegatronWeight) else v.model_settings
        for _, v in items
        if isinstance(v, MegatronWeight | Resolved) and v.model_settings
    )
    return next(known, None if model is None else MegatronSettings.of(model))


def has_megatron(items: Iterable[tuple[Path, object]]) -> bool:
    return any(is_megatron(value) for _, value in items)


def select(
    base: Catalog,
    items: Sequence[tuple[Path, object]],
    adapter: str | None,
    live: Live,
    *,
    model: object,
    rename: Callable[[str], str] | None,
    rank_layout: bool = False,
) -> Selection:
    """Without a name, takes the only adapter. Only a Megatron model's names need `base`.

    `rank_layout` says that the caller's layout tells how plain tensors are sharded.
    """
    megatron = has_megatron(items)
    detector = Detector(base, model=model, rename=rename, layout=None if megatron else "plain")
    groups = detector.groups(items)
    local_tensors = [local for group in groups for local in group.local_tensors]
    # mcore-bridge lists a head's copy twice.
    distinct = {(t.identity, shard): t for t in local_tensors for shard in t.shards}
    held = [Held(t, shard, parse(shard.name)) for (_, shard), t in distinct.items() if shard.name]
    rules = None
    if megatron:
        check_described(local_tensors)
        shapes = {each.name.base: each.shard.shape for each in held if not each.name.added}
        rules = MegatronLayout(base, traits_in(items, model), shapes)
    elif not rank_layout and (
        local := [str(h.shard.name) for h in held if ".linear_" in h.name.base and _ruled(h)]
    ):
        raise Error(listing(MEGATRON_REMEDY, local))

    found, problems = Selection(groups, rules, adapter or _only_adapter(held)), Problems()
    pairs: defaultdict[str, dict[str, list[Held]]] = defaultdict(lambda: {"A": [], "B": []})
    for each in held:
        if each.name.kind == "base":
            found.base.append(each)
            if megatron and each.name.base.endswith(".linear_in.weight"):
                problems.add(_VARIANT, f"{each.shard.name} (LinearAdapter)")
        elif not each.name.belongs_to(found.adapter):
            found.others.add(str(each.name.adapter))
        elif each.name.kind == "copy":
            found.copies.append(each)
        elif each.name.kind == "variant":
            problems.add(_VARIANT, f"{each.shard.name} ({each.name.owner})")
        else:
            pairs[each.name.owner][each.name.kind].append(each)
    _pair_up(found, pairs, live.finder(found.adapter, detector.rename), problems)
    problems.raise_any()
    return found


def _ruled(held: Held) -> bool:
    return bool(rule_for(held.name.base + ".weight" * held.name.added))


def _only_adapter(held: Iterable[Held]) -> str | None:
    names = sorted({each.name.adapter for each in held if each.name.adapter})
    if len(names) > 1:
        raise Error(
            f"The model has the adapters {', '.join(names)}: say which to merge, as in "
            f"HFSavePlanner(model=model, adapter={names[0]!r}, merge_adapter=True)."
        )
    return names[0] if names else None


def _pair_up(
    found: Selection,
    pairs: dict[str, dict[str, list[Held]]],
    settings_of: Callable[[Name], Settings | None],
    problems: Problems,
) -> None:
    shapes, layers = {each.name.base: each.shard.shape for each in found.base}, _layers(found.base)
    for owner, pair in pairs.items():
        a, b = pair["A"], pair["B"]
        if not (a and b):
            problems.add(_HALF, owner)
            continue
        module, settings = a[0].name.base, settings_of(a[0].name)
        if settings and settings.variant:
            problems.add(_VARIANT, f"{owner} ({settings.variant})")
        elif not found.megatron:
            weight = f"{module}.{(settings and settings.parameter) or 'weight'}"
            known = {weight: shapes[weight]} if weight in shapes else {}
            found.layers.append(Adapted(module, settings, a, {weight: b}, known))
        elif module not in layers:
            problems.add(_BASELESS, owner)
        elif f"{module}.post_layernorm.weight" in shapes:
            problems.add(_AFTER_NORM, owner)
        else:
            for name, base in layers[module].items():
                if rows := _aligned(b, base):
                    known = {weight: shapes[weight] for weight in rows}
                    found.layers.append(Adapted(name, settings, a, rows, known))
                else:
                    problems.add(_MISALIGNED, owner)


def _layers(base: list[Held]) -> dict[str, dict[str, list[Held]]]:
    """By an adapter's module, the layers that it serves, each with its weight's shards.

    Megatron-Bridge gives all the experts that a rank has in one grouped layer a single adapter.
    """
    layers: defaultdict[str, defaultdict[str, list[Held]]] = defaultdict(lambda: defaultdict(list))
    for each in base:
        if match := _WEIGHT.fullmatch(each.name.base):
            module = match["module"]
            for key in {module, _EXPERT.sub("", module)}:
                layers[key][module].append(each)
    return {key: dict(each) for key, each in layers.items()}


def _aligned(b: list[Held], base: list[Held]) -> dict[str, list[Held]] | None:
    """B's shards, as shards of tensors that have the rows of the base weights."""
    if any(len(each.shard.shape) != 2 for each in (*b, *base)):
        return None
    own, theirs = list(_in_memory_order(b)), list(_in_memory_order(base))
    outputs = sum(len(rows) for _, _, rows in theirs)
    if sum(len(rows) for _, _, rows in own) != outputs:
        # The ranks gather B's output, for a layer that gives each of them all its rows.
        if any(each.shard.shape[0] != outputs for each in b):
            return None
        own = [(each, window, window.bounds[0]) for each, window, _ in own]

    aligned: dict[str, list[Held]] = {weight.name.base: [] for weight, _, _ in theirs}
    for each, window, rows in own:
        placed = window.moved(0, rows.start - window.start[0])
        for weight, part, span in theirs:
            clipped = placed.clip(0, span.start, span.stop)
            if windows := tuple(w.moved(0, part.start[0] - span.start) for w in clipped):
                suffix = weight.name.base.rpartition(".weight")[2]
                name = str(each.shard.name).rpartition(".weight")[0] + ".weight" + suffix
                shape = (weight.shard.shape[0], each.shard.shape[1])
                shard = Shard(name, shape, windows, each.shard.slot)
                aligned[weight.name.base].append(each._replace(shard=shard))
    return aligned


def _in_memory_order(held: list[Held]) -> Iterator[tuple[Held, Window, range]]:
    """Each box, with the rows of the local tensor that it fills."""
    boxes = [(each, window) for each in held for window in each.shard.windows]
    first = 0
    for each, window in sorted(boxes, key=lambda box: (box[0].shard.slot, box[1].offset)):
        yield each, window, range(first, first := first + len(window.bounds[0]))
