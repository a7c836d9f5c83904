"""This module finds the stored tensors that no rank uses. It is a load's only global step."""

import hashlib
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import NamedTuple

import numpy as np

from dcp_hf.errors import Error, listing
from dcp_hf.names import matches
from dcp_hf.planners.load.plan import LocalLoadPlan


class Usage(NamedTuple):
    """A `Usage` has one bit for each stored tensor, and a digest of the tensors' names."""

    digest: bytes
    bits: bytes

    @classmethod
    def of(cls, names: Iterable[str], used: Set[str], version: str) -> "Usage":
        """Returns the usage in which the bits of `used` are set."""
        ordered = list(names)
        text = "\0".join([version, *ordered]).encode(errors="surrogatepass")
        flags = np.fromiter(map(used.__contains__, ordered), bool, len(ordered))
        return cls(hashlib.sha256(text).digest(), zlib.compress(np.packbits(flags).tobytes(), 1))

    @classmethod
    def union(cls, usages: "Sequence[Usage]") -> "Usage":
        """Merges the ranks' usages, and raises if they do not all see the same checkpoint."""
        if odd := [f"rank {rank}" for rank, u in enumerate(usages) if u.digest != usages[0].digest]:
            heading = (
                "These ranks see a different checkpoint from rank 0's. If it changed as they "
                "opened it, load again. Otherwise give all ranks the same path and revision, or "
                "load separately with no_dist=True:"
            )
            raise Error(listing(heading, odd))
        distinct = [np.frombuffer(zlib.decompress(b), np.uint8) for b in {u.bits for u in usages}]
        return cls(usages[0].digest, zlib.compress(np.bitwise_or.reduce(distinct).tobytes(), 1))

    def unused(self, names: Iterable[str]) -> list[str]:
        """Returns those of the checkpoint's `names` whose bits are not set."""
        flags = np.unpackbits(np.frombuffer(zlib.decompress(self.bits), np.uint8)).tolist()
        return [name for name, used in zip(names, flags, strict=False) if not used]


def judge_unused(
    plan: LocalLoadPlan, unused: Sequence[str] | None, allowed: Sequence[str], *, warn: bool
) -> None:
    """Raises if a whole model leaves tensors unused, and warns if a part of a model does.

    `unused` is None if not every rank took part. This rank then judges what it can by itself.
    """
    layouts = [part.layout for part in plan.parts]
    if lost := [name for name in _left_out(plan, unused) if not matches(name, allowed)]:
        heading = (
            "The checkpoint has tensors of the model's layers that no rank uses, so the model "
            "would compute something else. Build it with the checkpoint's class and config; or if "
            "that is meant, name them in HFLoadPlanner(allow_unused=[...]):"
        )
        raise Error(listing(heading, lost))
    # With several models in one dict, one's use of a tensor must not excuse another.
    if unused is None or len(layouts) > 1:
        abandoned = (
            n for layout, held, used in plan.parts for n in layout.unused_by_all_ranks(held, used)
        )
        unused = [*(unused or ()), *abandoned]
    complete = any(layout.complete for layout in layouts)
    if not (complete or warn):
        return
    unfinished = {name for layout in layouts for name in layout.unused_of_partly_loaded(unused)}
    offenders = [
        name
        for name in unused
        if not matches(name, allowed)
        and (name in unfinished or not any(layout.optional(name) for layout in layouts))
    ]
    if offenders and complete:
        heading = (
            "The checkpoint has tensors that no rank uses. Check the model's layers, biases and "
            "ties, and pass every virtual-pipeline chunk; or name them in "
            "HFLoadPlanner(allow_unused=[...]):"
        )
        raise Error(listing(heading, offenders))
    if offenders:
        heading = (
            "The checkpoint has tensors that no rank loads. If that is meant, name them in "
            "HFLoadPlanner(allow_unused=[...]):"
        )
        warnings.warn(listing(heading, offenders), stacklevel=1)


def _left_out(plan: LocalLoadPlan, unused: Sequence[str] | None) -> Iterator[str]:
    """Yields the unused tensors without which a model would compute something else.

    It judges all ranks' tensors together where they are known, and else each model by itself.
    """
    for layout, _, used in (part for part in plan.parts if not part.layout.complete):
        if unused is not None:
            rest = [name for name in unused if name not in used]
            yield from layout.unused_but_required(rest, whole_layers=plan.whole_layers)
        if unused is None or len(plan.parts) > 1:
            rest = [name for name in plan.stored if name not in used]
            yield from layout.unused_but_required(
                rest, whole_layers=plan.whole_layers and unused is None
            )
