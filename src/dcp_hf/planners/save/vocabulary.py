"""Decides how many rows of the embedding and the head a save keeps.

A model may have more rows than `vocab_size`: padding, added tokens, or added tokens and then
padding. Each rank offers such *extra rows* apart from the rest, and they are left out unless the
coordinator finds that tokens use them. `vocab_size` then grows to match.

Training shows which rows are in use. Padding rows that start equal get equal gradients, and so stay
equal, while the row of a token that occurs in the data moves away from them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dcp_hf import model_config
from dcp_hf.errors import Error
from dcp_hf.pieces import View, Window
from dcp_hf.planners.save.local_plan import LocalSavePlan, Region
from dcp_hf.planners.save.output import SaveOptions

# Rows count as equal within this relative distance. It allows for a flip of bf16's last bit in
# every element, since kernels need not sum each row's gradient in the same order.
ROW_TOLERANCE = 2.0**-7

LocalPlans = Sequence[tuple[LocalSavePlan, Sequence[int]]]


class ExtraRows(NamedTuple):
    """A summary of the values in one rank's extra rows of the stored tensor `name`."""

    name: str
    rows: range
    # The first of the rows at the end that all equal the last one.
    equal_from: int
    # A sample of the last row's values, or none if the row is zero.
    last: tuple[float, ...]
    # Whether any row is zero or repeats its neighbor exactly, which random rows never do.
    repeats: bool
    # How many rows of the tensor this process loaded from a checkpoint; 0 if it loaded none.
    loaded: int
    # Whether padding rows get gradients. Those of an embedding that is not also the head do not.
    trained: bool


def rows_in_use(summaries: Iterable[ExtraRows]) -> int:
    """Returns how many rows the values show to be tokens'; 0 if they show none beyond the usual."""
    tensors = defaultdict[str, dict[int, ExtraRows]](dict)
    for summary in summaries:
        tensors[summary.name].setdefault(summary.rows.start, summary)
    by_tensor = ([parts[start] for start in sorted(parts)] for parts in tensors.values())
    return max(map(_rows_in_use, by_tensor), default=0)


def _rows_in_use(parts: Sequence[ExtraRows]) -> int:
    final, loaded = parts[-1], max(part.loaded for part in parts)
    if not (loaded or any(part.repeats for part in parts)):
        return 0
    first, equal_from, total = parts[0].rows.start, final.rows.stop, final.rows.stop
    for part in reversed(parts):
        if part.rows.stop == equal_from and _alike(part.last, final.last):
            equal_from = part.equal_from
    # A last row that has moved alone is a token's, unless it is the only one and gets gradients.
    alone = equal_from == total - 1 and (first < equal_from or (loaded and not final.trained))
    used = total if final.last and alone else equal_from
    return max(used, loaded) if max(used, loaded) > first else 0


def _alike(one: Sequence[float], other: Sequence[float]) -> bool:
    return len(one) == len(other) and math.dist(one, other) <= ROW_TOLERANCE * math.hypot(*other)


def rows_to_keep(rows: int, in_use: int, tokenizers: Iterable[int]) -> int:
    """Returns how many of a padded model's `rows` the evidence shows to be tokens'."""
    # A tokenizer with more tokens than the model has rows is another model's.
    return max([min(in_use, rows), *(size for size in tokenizers if size <= rows)])


def with_added_tokens(
    recipe: SaveOptions, local_plans: LocalPlans, in_use: int, tokenizers: Iterable[int]
) -> LocalPlans:
    """Returns the inventories with the extra rows that tokens use as part of their tensors.

    `in_use` is the most rows that anything else shows to be tokens', such as `rows_in_use`.
    `tokenizers` has the size of each tokenizer that goes with the model.
    """
    stated, held, unpadded = 0, dict[str, int](), False
    for local_plan, _ in local_plans:
        for number in local_plan.extra:
            offer = local_plan.regions[number]
            rows, *others = local_plan.tensors[offer.name].shape
            reached = offer.view.last // math.prod(others) + 1
            stated, held[offer.name] = rows, max(held.get(offer.name, 0), reached)
            unpadded |= offer.part == "added"
    if not held:
        return local_plans
    most = min(held.values())
    if recipe.states_vocabulary:
        if unpadded and not recipe.trim:
            raise Error(
                f"config sets vocab_size to {stated}, but the model has {max(held.values())} rows: "
                "leave vocab_size out of config, or if the rest are only padding, have them "
                "trimmed by planner=HFSavePlanner()."
            )
        # Some published tokenizers have a token, such as for padding, that has never had a row.
        original = model_config.text_of(recipe.source_config).get("vocab_size")
        as_published = stated == original and in_use <= stated
        if not as_published and (tokens := rows_to_keep(most, 0, tokenizers)) > stated:
            raise Error(
                f"config sets vocab_size to {stated}, but the tokenizer has {tokens} tokens, "
                "whose rows would be lost: leave vocab_size out of config."
            )
        return local_plans
    kept = max(held.values()) if unpadded else rows_to_keep(most, in_use, tokenizers)
    if kept <= stated:
        return local_plans
    return [(_grown(local_plan, held.keys(), kept), ranks) for local_plan, ranks in local_plans]


def _grown(local_plan: LocalSavePlan, names: Iterable[str], rows: int) -> LocalSavePlan:
    tensors, regions = dict(local_plan.tensors), list(local_plan.regions)
    for name in tensors.keys() & names:
        tensors[name] = tensors[name]._replace(shape=(rows, *tensors[name].shape[1:]))
    for number in local_plan.extra:
        regions[number] = _kept(regions[number], math.prod(tensors[regions[number].name].shape))
    summary = local_plan.summary._replace(vocab_size=rows)
    return local_plan._replace(summary=summary, tensors=tensors, regions=regions)


def _kept(offer: Region, numel: int) -> Region:
    """Returns an ordinary offer for those of its rows that lie in a tensor of `numel` elements."""
    for (first,), axes, _ in Window.of(offer.view).clip(0, 0, numel):
        view = View(first, tuple((axis.size, axis.step) for axis in axes)).merged()
        return offer._replace(view=view, part="")
    return offer
