"""This module tells a whole model from a part of one, by the stored tensors that it uses.

Any few tensors may be loaded, and so may one pipeline stage. A model that runs from its embedding
to its last norm or head, and still leaves stored tensors of its layers unused, computes something
other than what the checkpoint does.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set

# This matches a tensor in a list of layers, such as `model.layers`.
_IN_LAYER = re.compile(r"(?P<list>.*?)\.(?P<layer>[0-9]{1,9})\.(?P<rest>.*)")
_EXPERT = re.compile(r"(?<=experts\.)[0-9]+")
_EMBEDDING = re.compile(r"embed(?!_out)|(?:^|\.)(?:wte|wpe|shared)\.")
_HEAD = re.compile(
    r"(?:^|\.)(?:\w*head|score|classifier|cls|pooler|embed_out|output|proj_out|qa_outputs)\."
)
# A layer of another architecture still has most modules in common, whereas a few chosen tensors do
# not.
_MIN_USED_FRACTION = 2 / 3


def unused_but_required(
    stored: Iterable[str], used: Set[str], *, whole_layers: bool
) -> Iterator[str]:
    """Yields the tensors of `stored` that belong to the model which uses `used`, and are unused.

    `whole_layers` says that the model is known to have no more of a layer than it uses.
    """
    embeds = any(map(_EMBEDDING.search, used))
    if not (embeds or whole_layers):
        return
    layer_lists = defaultdict[str, defaultdict[int, list[str]]](lambda: defaultdict(list))
    outside = []
    for name in stored:
        if match := _IN_LAYER.match(name):
            layer_lists[match["list"]][int(match["layer"])].append(name)
        else:
            outside.append(name)
    has_head = any(name in used for name in outside if _HEAD.search(name))
    # Under expert parallelism a rank has some of a layer's experts.
    used_by_any_expert = {_EXPERT.sub("", name) for name in used}
    for list_name, layers in layer_lists.items():
        used_layers = sorted(layer for layer, names in layers.items() if not used.isdisjoint(names))
        expected = [name for layer in used_layers for name in layers[layer]]
        beside = _beside_layers(list_name, outside)
        finished = _used_fraction(beside, used) == 1 if beside else has_head
        whole = (
            embeds
            and used_layers == sorted(layers)[: len(used_layers)]
            and (finished or (has_head and len(used_layers) == len(layers)))
            and _used_fraction(expected, used) > _MIN_USED_FRACTION
        )
        if whole:
            biases = (name for name in outside if _lacks_bias(name, used))
            expected = [*beside, *biases, *(name for names in layers.values() for name in names)]
        if whole or whole_layers:
            yield from (
                name for name in expected if _EXPERT.sub("", name) not in used_by_any_expert
            )


def _lacks_bias(name: str, used: Set[str]) -> bool:
    """Returns whether `name` is the bias of a module whose weight is used."""
    return name.endswith(".bias") and f"{_module(name)}.weight" in used


def _beside_layers(list_name: str, outside: list[str]) -> list[str]:
    """Returns the tensors beside a list of layers, such as a norm, but no embedding or head."""
    parent = _module(list_name)
    beside = (name for name in outside if _module(name) and _module(_module(name)) == parent)
    return [name for name in beside if not (_EMBEDDING.search(name) or _HEAD.search(name))]


def _used_fraction(names: list[str], used: Set[str]) -> float:
    """Returns the fraction of these tensors' modules that is used, counting all experts as one."""
    modules = {name: _EXPERT.sub("", _module(name)) for name in names}
    used_modules = {module for name, module in modules.items() if name in used}
    return len(used_modules) / max(len(set(modules.values())), 1)


def _module(name: str) -> str:
    return name.rpartition(".")[0]
