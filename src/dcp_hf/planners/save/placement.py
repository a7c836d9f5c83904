"""Lays the tensors out in files. Pure: no I/O and no process group.

Where the store allows it, ranks write their strips *in place* into preallocated files. Otherwise
files are assembled. That is also the way for a tensor whose rows are split between hosts, since on
NFS two hosts must not write one page unsynchronised.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from dcp_hf.planners.save.chunks import ShardFile, WriteChunk
from dcp_hf.planners.save.global_plan import GlobalSavePlan
from dcp_hf.storage.header import MAX_HEADER_BYTES, encode_header, header_bound, padded_size

# A rank gets files of its own if it has this much to put in them, or a quarter of an even share.
_OWN_BYTES = 64 << 20
# Files to assemble are made small enough to keep this many ranks busy.
_ASSEMBLERS = 64
_first = attrgetter("view.offset")
_NUMBER = re.compile(r"([0-9]{1,18})")


def place(
    contents: GlobalSavePlan,
    hosts: Sequence[str],
    *,
    limit: int,
    seeks: bool,
    parts: bool,
) -> list[ShardFile]:
    """`limit` counts the header too.

    `parts` says whether several ranks can each assemble a part of one file.
    """
    sizes = {n: math.prod(shape) * dtype.itemsize for n, (shape, dtype) in contents.tensors.items()}
    writers = {
        name: {share.rank for share in each.written} for name, each in contents.shares.items()
    }
    own: Counter[int] = Counter()
    for name, ranks in writers.items():
        if len(ranks) == 1:
            own[min(ranks)] += sizes[name]
    enough = min(_OWN_BYTES, sum(sizes.values()) // (4 * len(hosts)))

    # By the rank that has them whole, if one has, and by whether they must be assembled.
    groups: defaultdict[tuple[int, bool], list[str]] = defaultdict(list)
    for name in sorted(sizes, key=_natural):
        # An empty tensor has no writer, and should not take a file to itself.
        ranks = writers[name] or {max(own, key=own.__getitem__, default=0)}
        owner = min(ranks) if len(ranks) == 1 and own[min(ranks)] >= enough else -1
        groups[owner, _interleaved(contents, hosts, name) or not seeks].append(name)

    packed: list[tuple[list[str], bool]] = []
    for (owner, assembled), members in sorted(groups.items()):
        share = sum(sizes[name] for name in members) // min(len(hosts), _ASSEMBLERS)
        enough = share if assembled and owner < 0 and not parts else limit
        packed += ((each, assembled) for each in _pack(contents, members, sizes, limit, enough))
    qdata = {each.weight.qdata.name for of_rank in contents.encodings.values() for each in of_rank}
    return [
        _lay_out(contents, members, sizes, qdata, in_place=not assembled)
        for members, assembled in packed
    ]


def place_in_one(contents: GlobalSavePlan, hosts: Sequence[str], *, seeks: bool) -> ShardFile:
    """For a format that has no shards."""
    sizes = {n: math.prod(shape) * dtype.itemsize for n, (shape, dtype) in contents.tensors.items()}
    in_place = seeks and not any(_interleaved(contents, hosts, name) for name in sizes)
    return _lay_out(contents, sorted(sizes, key=_natural), sizes, set(), in_place=in_place)


def _interleaved(contents: GlobalSavePlan, hosts: Sequence[str], name: str) -> bool:
    shares = contents.shares[name].written
    return (
        len(shares) > 1
        and len({hosts[share.rank] for share in shares}) > 1
        and any(share.view.last - share.view.offset >= share.view.numel for share in shares)
    )


def _pack(
    contents: GlobalSavePlan, names: list[str], sizes: dict[str, int], limit: int, enough: int
) -> list[list[str]]:
    """Files that stay within `limit`, unless a single tensor does not, and end at `enough`."""
    files: list[list[str]] = []
    data = header = 0
    for name in names:
        entry = header_bound(name, contents.tensors[name].shape)
        if (
            not files
            or (data >= enough and sizes[name])
            or padded_size(header + entry, data + sizes[name]) > limit
            or header + entry > MAX_HEADER_BYTES // 2
        ):
            files.append([])
            data = header = 0
        files[-1].append(name)
        data, header = data + sizes[name], header + entry
    return files


def _lay_out(
    contents: GlobalSavePlan,
    names: list[str],
    sizes: dict[str, int],
    qdata: set[str],
    *,
    in_place: bool,
) -> ShardFile:
    # The widest first, so that every tensor is aligned to its element. Codes that keep any
    # alignment go before those, since the scales are found as the codes are made.
    early = {name for name in names if name in qdata and sizes[name] % 8 == 0}
    names = sorted(names, key=lambda n: (n not in early, -contents.tensors[n].dtype.itemsize))
    header = encode_header({name: contents.tensors[name] for name in names})
    position, chunks = len(header), list[WriteChunk]()
    for name in names:
        shape, dtype = contents.tensors[name]
        numel, shares = math.prod(shape), sorted(contents.shares[name].written, key=_first)
        chunks += [WriteChunk(name, dtype, numel, position, *share) for share in shares]
        position += sizes[name]
    return ShardFile(header, position, names, chunks, in_place)


def _natural(name: str) -> list[str | int]:
    parts: list[Any] = _NUMBER.split(name)
    parts[1::2] = map(int, parts[1::2])
    return parts
