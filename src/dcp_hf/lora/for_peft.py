"""Binds the adapter of a model that PEFT has wrapped, whose tensors are the file's own."""

from collections.abc import Callable

from dcp_hf.layouts.layout import Binding
from dcp_hf.lora.factors import Adapted, Selection
from dcp_hf.lora.layout import AdapterLayout, Entry
from dcp_hf.lora.names import PREFIX, Name
from dcp_hf.lora.peft_file import STACKS, TURNED, OldFile, factors
from dcp_hf.pieces import Expr, Stored, Zeros, concat, stack


def bind_peft(
    selection: Selection,
    included: Callable[[Name], bool],
    file: OldFile | None = None,
    is_copy: Callable[[str], bool] = lambda name: False,
) -> AdapterLayout:
    """`included` picks the base weights that go with the adapter.

    A load gives `file`, and `is_copy` for the tensors that the file has as `modules_to_save`.
    """
    layout = AdapterLayout()
    for layer in selection.layers:
        if not (file and _bind_experts(layout, layer, file)):
            _bind_layer(layout, layer, file)
    # A copy was trained apart from the weight that its original is tied to, and must not change it.
    left = {each.local.identity for each in selection.base if not included(each.name)}
    beside = [
        each
        for each in selection.base
        if included(each.name) and not (is_copy(each.name.base) and each.local.identity in left)
    ]
    for each in (*beside, *selection.copies):
        name = file.tensor(each.name.stored.removeprefix(PREFIX)) if file else each.name.stored
        layout.add_whole(each, Binding(Stored(name, each.shard.shape)))
    layout.copies.update(each.name.owner for each in selection.copies)
    return layout


def _bind_layer(layout: AdapterLayout, layer: Adapted, file: OldFile | None) -> None:
    ((weight, b),), settings, names = layer.b.items(), layer.settings, []
    for held in (layer.a, b):
        _, shard, name = held[0]
        own = name.stored.removeprefix(PREFIX + name.owner)
        names.append(file.module(name.owner) + own if file else name.stored)
        layout.add(held, [Binding(Stored(names[-1], shard.shape))])
    rank = None if layer.module.endswith(".experts") else layer.a[0].shard.shape[0]
    parameter = bool(settings and settings.parameter)
    target = weight if parameter else layer.module
    entry = Entry(target, parameter, settings.scaling.rank if settings else rank, settings)
    layout.entries[entry] = names[0], layer.a[0].shard.shape[0]


def _bind_experts(layout: AdapterLayout, layer: Adapted, file: OldFile) -> bool:
    """Fills a stack's factors from a file that has a pair for each expert, if it is such a file.

    PEFT doubles the rank for gate and up, and makes B block-diagonal. With the file's own rank,
    they have to share their A.
    """
    if TURNED in layer.module or not file.in_halves(layer.module):
        return False
    (b,), (ranks, width) = layer.b.values(), layer.a[0].shard.shape[:2]
    for parts in (parts for spellings in STACKS.values() for parts in spellings):
        first = file.shape(file.module(f"{layer.module}.0.{parts[0]}"))
        if first and (first[0] * len(parts), first[2]) == (b[0].shard.shape[0], width):
            break
    else:
        return False
    (height, rank, _), modules = first, list[list[str]]()
    while file.shape(file.module(f"{layer.module}.{len(modules)}.{parts[0]}")):
        modules.append([file.module(f"{layer.module}.{len(modules)}.{part}") for part in parts])
    pairs = [[factors(module, (height, width), rank) for module in each] for each in modules]

    separate = ranks != len(modules) * rank
    if separate:
        a_exprs = [concat([a for expert in pairs for a, _ in expert], 0)]
    else:
        a_exprs = [concat([expert[at][0] for expert in pairs], 0) for at in range(len(parts))]
    layout.add(layer.a, map(Binding, a_exprs))
    joined = [_joined([b for _, b in expert], separate=separate) for expert in pairs]
    layout.add(b, [Binding(stack(joined, 2).flatten(1, 2))])
    for module in (module for each in modules for module in each):
        entry = Entry(module.removeprefix(PREFIX), False, rank, layer.settings)
        layout.entries[entry] = f"{module}.lora_A.weight", rank
    return True


def _joined(parts: list[Stored], *, separate: bool) -> Expr:
    if not separate:
        return concat(parts, 0)
    rows = ([b if other is b else Zeros(b.shape) for other in parts] for b in parts)
    return concat([concat(row, 1) for row in rows], 0)
