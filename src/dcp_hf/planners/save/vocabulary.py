"""This module decides how many rows of the embedding and the head a save keeps.

A model may have more rows than `vocab_size`: padding, added tokens, or added tokens and then
padding. Each rank lists such *extra rows* as regions of their own, and they are left out unless the
coordinator finds that tokens use them. `vocab_size` then grows to match.

Training shows which rows are in use. Padding rows that start equal get equal gradients, and so stay
equal, while the row of a token that occurs in the data moves away from them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from dcp_hf import model_config
from dcp_hf.errors import Error
from dcp_hf.pieces import View, Window
from dcp_hf.planners.save.options import SaveOptions
from dcp_hf.planners.save.regions import LocalPlans, LocalSavePlan, Region

# Rows count as equal within this relative distance. It allows for a flip of bf16's last bit in
# every element, since kernels need not sum each row's gradient in the same order.
ROW_TOLERANCE = 2.0**-7


class ExtraRows(NamedTuple):
    """`ExtraRows` summarizes the values in one rank's extra rows of the stored tensor `name`."""

    name: str
    rows: range
    # The first of the rows at the end that all equal the last one.
    equal_from: int
    # A sample of the last row's values, which is empty if the row is zero.
    last: tuple[float, ...]
    # Whether any row is zero or repeats its neighbor exactly, which random rows never do.
    repeats: bool
    # The number of rows that this process has loaded from a checkpoint, or 0 if it loaded none.
    loaded: int
    # Whether padding rows get gradients. Those of an embedding that is not also the head do not.
    trained: bool


def rows_in_use(summaries: Iterable[ExtraRows]) -> int:
    """Returns how many rows the values show tokens to use, or 0 if no extra row is among them."""
    tensors = defaultdict[str, dict[int, ExtraRows]](dict)
    for summary in summaries:
        tensors[summary.name].setdefault(summary.rows.start, summary)
    by_tensor = ([parts[start] for start in sorted(parts)] for parts in tensors.values())
    return max(map(_rows_in_use_of_tensor, by_tensor), default=0)


def _rows_in_use_of_tensor(parts: Sequence[ExtraRows]) -> int:
    """Does the same for one tensor, whose `parts` are in the order of their rows."""
    final, loaded = parts[-1], max(part.loaded for part in parts)
    if not (loaded or any(part.repeats for part in parts)):
        return 0
    first, equal_from, total = parts[0].rows.start, final.rows.stop, final.rows.stop
    for part in reversed(parts):
        if part.rows.stop == equal_from and _close(part.last, final.last):
            equal_from = part.equal_from
    # A last row that has moved alone is a token's, unless it is the only one and gets gradients.
    alone = equal_from == total - 1 and (first < equal_from or (loaded and not final.trained))
    used = total if final.last and alone else equal_from
    return max(used, loaded) if max(used, loaded) > first else 0


def _close(one: Sequence[float], other: Sequence[float]) -> bool:
    return len(one) == len(other) and math.dist(one, other) <= ROW_TOLERANCE * math.hypot(*other)


def rows_to_keep(rows: int, in_use: int, tokenizer_sizes: Iterable[int]) -> int:
    """Returns how many of a padded model's `rows` the values and the tokenizers show to be used."""
    # A tokenizer with more tokens than the model has rows is another model's.
    return max([min(in_use, rows), *(size for size in tokenizer_sizes if size <= rows)])


def with_added_tokens(
    options: SaveOptions, local_plans: LocalPlans, in_use: int, tokenizer_sizes: Iterable[int]
) -> LocalPlans:
    """Returns the local plans with the extra rows that tokens use as part of their tensors.

    Args:
        local_plans: The plans, of which at least one has extra rows.
        in_use: The most rows that anything but a tokenizer shows to be used, as by `rows_in_use`.
        tokenizer_sizes: The size of each tokenizer that goes with the model.
    """
    stated, held_rows, unpadded = 0, dict[str, int](), False
    for plan, _ in local_plans:
        for number in plan.extra_rows:
            region = plan.regions[number]
            stated, *row_shape = plan.tensors[region.name].shape
            reached = region.view.last // math.prod(row_shape) + 1
            held_rows[region.name] = max(held_rows.get(region.name, 0), reached)
            unpadded |= region.kind == "added"
    fewest, most = min(held_rows.values()), max(held_rows.values())
    if options.states_vocabulary:
        if unpadded and not options.trim_vocabulary:
            raise Error(
                f"config sets vocab_size to {stated}, but the model has {most} rows: "
                "leave vocab_size out of config, or if the rest are only padding, have them "
                "trimmed by planner=HFSavePlanner()."
            )
        # Some published tokenizers have a token, such as for padding, that has never had a row.
        original = model_config.text_of(options.source_config).get("vocab_size")
        as_published = stated == original and in_use <= stated
        if not as_published and (tokens := rows_to_keep(fewest, 0, tokenizer_sizes)) > stated:
            raise Error(
                f"config sets vocab_size to {stated}, but the tokenizer has {tokens} tokens, "
                "whose rows would be lost: leave vocab_size out of config."
            )
        return local_plans
    kept = most if unpadded else rows_to_keep(fewest, in_use, tokenizer_sizes)
    if kept <= stated:
        return local_plans
    return [(_with_rows(plan, held_rows.keys(), kept), ranks) for plan, ranks in local_plans]


def _with_rows(plan: LocalSavePlan, names: Iterable[str], rows: int) -> LocalSavePlan:
    """Returns the plan with the named tensors grown to that many rows."""
    tensors, regions = dict(plan.tensors), list(plan.regions)
    for name in tensors.keys() & names:
        tensors[name] = tensors[name]._replace(shape=(rows, *tensors[name].shape[1:]))
    for number in plan.extra_rows:
        regions[number] = _kept(regions[number], math.prod(tensors[regions[number].name].shape))
    summary = plan.summary._replace(vocab_size=rows)
    return replace(plan, summary=summary, tensors=tensors, regions=regions)


def _kept(region: Region, numel: int) -> Region:
    """Returns an ordinary region for those extra rows that lie in a tensor of `numel` elements."""
    for (first,), axes, _ in Window.of(region.view).clip(0, 0, numel):
        view = View(first, tuple((axis.size, axis.step) for axis in axes)).merged()
        return region._replace(view=view, kind="")
    return region
