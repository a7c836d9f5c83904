"""Tells a whole model from a part of one, by the stored tensors that it uses.

Any few tensors may be loaded, and so may one pipeline stage. A model that runs from its embedding
to its last norm or head, and still leaves stored tensors of its layers unused, computes something
else than the checkpoint does.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set

# A stack is a list of layers, such as `model.layers`.
_IN_LAYER = re.compile(r"(?P<stack>.*?)\.(?P<layer>[0-9]{1,9})\.(?P<rest>.*)")
_EXPERT = re.compile(r"(?<=experts\.)[0-9]+")
_EMBEDDING = re.compile(r"embed(?!_out)|(?:^|\.)(?:wte|wpe|shared)\.")
_HEAD = re.compile(
    r"(?:^|\.)(?:\w*head|score|classifier|cls|pooler|embed_out|output|proj_out|qa_outputs)\."
)
# A layer of another architecture still has most modules in common, and a selection has few.
_LEAST_SHARE = 2 / 3


def left_out(stored: Iterable[str], used: Set[str], *, whole_layers: bool) -> Iterator[str]:
    """Yields the tensors of `stored` that belong to the model which uses `used`, and are unused.

    `whole_layers` says that the model is known to have no more of a layer than it uses.
    """
    embeds = any(map(_EMBEDDING.search, used))
    if not (embeds or whole_layers):
        return
    stacks = defaultdict[str, defaultdict[int, list[str]]](lambda: defaultdict(list))
    outside = []
    for name in stored:
        if match := _IN_LAYER.match(name):
            stacks[match["stack"]][int(match["layer"])].append(name)
        else:
            outside.append(name)
    has_head = any(name in used for name in outside if _HEAD.search(name))
    # Under expert parallelism a rank has some of a layer's experts.
    begun = {_EXPERT.sub("", name) for name in used}
    for stack, layers in stacks.items():
        held = sorted(layer for layer, names in layers.items() if not used.isdisjoint(names))
        own = [name for layer in held for name in layers[layer]]
        ends = _ends(stack, outside)
        finished = _share(ends, used) == 1 if ends else has_head
        whole = (
            embeds
            and held == sorted(layers)[: len(held)]
            and (finished or (has_head and len(held) == len(layers)))
            and _share(own, used) > _LEAST_SHARE
        )
        if whole:
            biases = (name for name in outside if _lacks_bias(name, used))
            own = [*ends, *biases, *(name for names in layers.values() for name in names)]
        if whole or whole_layers:
            yield from (name for name in own if _EXPERT.sub("", name) not in begun)


def _lacks_bias(name: str, used: Set[str]) -> bool:
    return name.endswith(".bias") and f"{_module(name)}.weight" in used


def _ends(stack: str, outside: list[str]) -> list[str]:
    """Lists the tensors of the modules beside a stack that are neither embeddings nor heads."""
    parent = _module(stack)
    beside = (name for name in outside if _module(name) and _module(_module(name)) == parent)
    return [name for name in beside if not (_EMBEDDING.search(name) or _HEAD.search(name))]


def _share(names: list[str], used: Set[str]) -> float:
    """Computes the share of these tensors' modules that is used, counting all experts as one."""
    modules = {name: _EXPERT.sub("", _module(name)) for name in names}
    begun = {module for name, module in modules.items() if name in used}
    return len(begun) / max(len(set(modules.values())), 1)


def _module(name: str) -> str:
    return name.rpartition(".")[0]
