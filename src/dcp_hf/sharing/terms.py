"""This module checks, within DCP's own collectives, that the ranks of a load can share reads.

A rank that entered a collective of the shared load alone would wait forever, so this comes first.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

from dcp_hf.collectives import groups
from dcp_hf.errors import Error
from dcp_hf.storage.checkpoint import Checkpoint


class Terms(NamedTuple):
    """`Terms` are what one rank asks of a shared load.

    Attributes:
        group: A digest that tells the process group from others.
        size: The number of ranks in that group.
        signature, path: The checkpoint's `signature`, and a digest of the path to it.
        verifies: Whether the checkpoint has checksums, and the rank is to check them.
    """

    group: bytes
    size: int
    signature: bytes
    path: bytes
    verifies: bool
    budget: int

    @classmethod
    def of(cls, group: "dist.ProcessGroup", checkpoint: Checkpoint, budget: int) -> "Terms":
        name = _digest((group.group_name, dist.get_process_group_ranks(group)))
        path = _digest(checkpoint.given_path)
        return cls(name, group.size(), checkpoint.signature, path, bool(checkpoint.sums), budget)


def check_share(share: object) -> None:
    """Raises unless `share` is a flag or a process group that this rank is in."""
    if share is None or isinstance(share, str):
        raise Error(f"share must be True, False or a process group, not {share!r}.")
    if not isinstance(share, bool):
        groups.resolve(share, "share")  # type: ignore[arg-type]


def sharing_group(share: "bool | dist.ProcessGroup") -> "dist.ProcessGroup | None":
    """Returns the group that `share=` means, or None if this rank is to read by itself."""
    if share is False:
        return None
    group = groups.resolve(None if share is True else share, "share")
    return group if group and group.size() > 1 else None


def agree(ranks: Sequence[Terms | None]) -> list[int]:
    """Returns each rank's budget, which is the least in its group, or 0 if it does not share.

    It raises if the ranks of some group cannot share.
    """
    by_group: defaultdict[bytes, list[Terms]] = defaultdict(list)
    for terms in filter(None, ranks):
        by_group[terms.group].append(terms)
    for members in by_group.values():
        if len(members) != members[0].size:
            raise Error(
                f"share= names a group of {members[0].size} ranks, but only {len(members)} of this "
                "load's ranks have asked to share in it. Pass the same share= on all of them. If "
                "dcp.load has a process_group, pass that one; with no_dist, leave out share=."
            )
        # Each host may have a copy of its own, which `check_same_version` compares by samples.
        if len({each.signature for each in members}) > 1 < len({each.path for each in members}):
            raise Error(
                "Ranks that share their reads have opened different checkpoints. Give them all "
                "the same path, or give share= a group for each checkpoint."
            )
        if len({each.verifies for each in members}) > 1:
            raise Error(
                "Only some of the ranks that share their reads would verify checksums. Give them "
                "all the same verify=, and each host's copy of the checkpoint its checksum file."
            )
    budgets = {group: min(each.budget for each in members) for group, members in by_group.items()}
    return [budgets[terms.group] if terms else 0 for terms in ranks]


def _digest(value: object) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()[:8]
