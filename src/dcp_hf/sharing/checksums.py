"""This module completes the checksums of a shared load, whose ranks have each read some slabs."""

from functools import partial

from dcp_hf.collectives.ranks import Ranks
from dcp_hf.engine.checksums import PartialSums, Verifier, combine_partial_sums


def verify_together(ranks: Ranks, verifier: Verifier, bytes_read: int, budget: int) -> set[str]:
    """Returns the tensors that the group leaves unverified, or raises on all ranks if one is bad.

    Blocks that lie across two slabs are checked by adding their readers' terms. If the group needs
    only a part of some block, one rank reads the rest.
    """
    own = ranks.run_step(partial(_open_sums, verifier))
    verifier.resume(ranks.plan_on_coordinator(0, own, _hand_back))
    unverified = ranks.run_step(partial(verifier.finish, bytes_read, budget))
    return ranks.plan_on_coordinator(0, unverified, lambda each: [set().union(*each)] * len(each))


def _open_sums(verifier: Verifier) -> PartialSums:
    """Checks the blocks that this rank has read whole, and returns the sums that need others'."""
    begun = verifier.unfinished()
    return {name: begun[name] for name in combine_partial_sums([begun])}


def _hand_back(ranks: list[PartialSums]) -> list[PartialSums]:
    """Combines the ranks' sums, and gives each that is still open to the first rank that had it."""
    left, results = set(combine_partial_sums(ranks)), []
    for sums in ranks:
        results.append({name: sums[name] for name in left & sums.keys()})
        left -= sums.keys()
    return results
