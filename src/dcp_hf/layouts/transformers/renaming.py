"""This module applies transformers' renaming rules to all of a checkpoint's names.

Nearly all names of an MoE model are experts', and differ only in the expert's number. If no rule
can tell one number from another, the rules see only the first and last expert with each count of
digits, and the others go where those two go. Otherwise they see every name.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

# A group is the stored tensors of one conversion, by the pattern that they have matched, if any.
Group = dict[str | None, list[str]]

_EXPERTS = ".experts."
# transformers' patterns take quadratic time, and its sort fails on digits that are not ASCII.
_MAX_NAME = 512
_PRINTABLE = bytes(range(0x20, 0x7F))
# A pattern may tell numbers apart if it has a digit that does not end a word as that of `w1` does,
# or if it refers back to what it has matched. `experts\.0\.` and `[0-3]` do, and `\d+` does not.
_SELECTS_NUMBER = re.compile(r"(?<![A-Za-z_0-9])[0-9]|\\[A-Za-z][0-9]|\[[^\]]*[0-9]|\(\?P=")
# A target like this makes a number the end of a word, which a later pattern may select.
_JOINS_NUMBER = re.compile(r"\w\\1")


def conversion_groups(
    names: Collection[str],
    renamings: Sequence[Any],
    converters: Sequence[Any],
    prefix: str,
    tensors: Mapping[str, object],
) -> dict[str, Group]:
    """Returns the stored tensors of each conversion, by the model's name for its first output.

    `prefix` is the model's `base_model_prefix`, and `tensors` is its state dict.
    """
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    of_part = cache(dot_natural_key)

    def order(name: str) -> list[Any]:
        return [*map(of_part, name.split("."))]

    def rename(stored: str) -> tuple[str, str | None]:
        name, pattern = rename_source_key(stored, renamings, converters, prefix, tensors)
        return (stored, None) if name not in tensors and stored in tensors else (name, pattern)

    # Each module of experts has its names, and their endings. Any other name is on its own.
    modules: defaultdict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for stored in _plausible(names):
        module, separator, ending = stored.partition(_EXPERTS)
        members, endings = modules[module + separator]
        members.append(stored)
        endings.append(ending)

    repeats = all(map(_ignores_numbers, (*renamings, *converters)))

    def common(first: str, last: str) -> tuple[str, str | None] | None:
        """Returns the renaming of a whole series, if both its ends go into one model tensor."""
        if not repeats or first == last:
            return None
        found = rename(first)
        return found if found[0] in tensors and found == rename(last) else None

    arrange = cache(lambda endings: _arranged(endings, order))
    groups: defaultdict[str, Group] = defaultdict(dict)
    # Experts are stacked in this order, and some renamings depend on the names before.
    for module in sorted(modules, key=order):
        members, endings = modules[module]
        places, ends = arrange(tuple(endings))
        shared = [common(members[first], members[last]) for first, last in ends]
        # A series with a shared renaming goes into one list, which is looked up once.
        lists: list[list[str] | None] = [None] * len(ends)
        for at, series in places:
            if (own := lists[series]) is None:
                name, pattern = shared[series] or rename(members[at])
                own = groups[name].setdefault(pattern, [])
                lists[series] = own if shared[series] else None
            own.append(members[at])
    return {name: group for name, group in groups.items() if name in tensors}


def _plausible(names: Collection[str]) -> Iterable[str]:
    """Leaves out the names that are empty, overlong or not printable ASCII."""
    text = "".join(names)
    printable = text.isascii() and not text.encode().translate(None, _PRINTABLE)
    if printable and max(map(len, names), default=0) <= _MAX_NAME:
        return filter(None, names)
    return (n for n in names if 0 < len(n) <= _MAX_NAME and n.isascii() and n.isprintable())


def _arranged(
    endings: Sequence[str], order: Callable[[str], Any]
) -> tuple[list[tuple[int, int]], list[list[int]]]:
    """Sorts a module's names, given by what follows `experts.`, and divides them into series.

    The names of a series differ only in the expert's number, and not in its count of digits.

    Returns:
        Each name's index and series, in order, and the first and last index of each series.
    """
    numbers: dict[tuple[int, str], int] = {}
    places, ends = [], list[list[int]]()
    for at in sorted(range(len(endings)), key=lambda at: order(endings[at])):
        expert, dot, rest = endings[at].partition(".")
        key = (len(expert), dot + rest) if expert.isdigit() else (0, endings[at])
        if (series := numbers.setdefault(key, len(ends))) == len(ends):
            ends.append([at, at])
        ends[series][1] = at
        places.append((at, series))
    return places, ends


def _ignores_numbers(transform: Any) -> bool:
    """Returns whether a rule is a plain pattern that matches one expert's number as any other."""
    from transformers.core_model_loading import WeightTransform

    # A subclass that renames by its own code may compute with a number, or keep state.
    if type(transform).rename_source_key is not WeightTransform.rename_source_key:
        return False
    patterns = [*transform.source_patterns, getattr(transform, "scope_prefix", None) or ""]
    return not (
        any(_SELECTS_NUMBER.search(pattern.replace("[0-9]", r"\d")) for pattern in patterns)
        or any(map(_JOINS_NUMBER.search, transform.target_patterns))
    )
