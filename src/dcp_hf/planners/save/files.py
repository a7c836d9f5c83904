"""This module distributes the tensors over safetensors files, and gives each chunk its offset.

Where the store allows it, ranks write their chunks *in place* into preallocated files. Otherwise a
file is *assembled* by ranks that collect the others' chunks. So is a file with a tensor whose rows
are split between hosts, because on NFS two hosts must not write one page without synchronizing.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import attrgetter
from typing import NamedTuple

import torch

from dcp_hf.pieces import Shape, View, Window
from dcp_hf.planners.save.global_plan import GlobalSavePlan
from dcp_hf.storage.header import (
    MAX_DIMS,
    MAX_HEADER_BYTES,
    encode_header,
    header_bound,
    padded_size,
)
from dcp_hf.storage.stores.store import PartSizes
from dcp_hf.storage.wire import Table

# A rank gets files of its own if it has this much to put in them, or a quarter of an even share.
_OWN_FILE_BYTES = 64 << 20
# Files that must be assembled are made small enough to keep this many ranks busy.
_ASSEMBLERS = 64
# This is the most that a tensor adds to a header, apart from its name.
_LONGEST_ENTRY = header_bound("", (2**63,) * MAX_DIMS)
_NUMBER = re.compile(r"[0-9]{1,18}")
_first_element = attrgetter("view.offset")


class FileLimits(NamedTuple):
    """`FileLimits` describes the files that the destination can take."""

    # The most bytes that a file may take, with its header, unless a single tensor is larger.
    max_size: int
    # Whether ranks can write into a file in place.
    seeks: bool
    # The sizes of an upload's parts, if several ranks can each send a part of one file.
    part_sizes: PartSizes | None


class WriteChunk(NamedTuple):
    """A `WriteChunk` is what one rank supplies of one stored tensor, placed in a file."""

    # These three describe the whole tensor.
    name: str
    dtype: torch.dtype
    shape: Shape
    # The offset in the file of the whole tensor's first byte.
    position: int
    # These three are the fields of `RankChunk`.
    rank: int
    region: int | None
    view: View
    # If the chunk is only checksummed, for a tied-weight check, the model's name for its tensor.
    tied_origin: str = ""

    @property
    def numel(self) -> int:
        """The number of elements in the whole tensor."""
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        """The number of bytes in the chunk."""
        return self.view.numel * self.dtype.itemsize

    @property
    def reach(self) -> range:
        """The bytes of the file from the chunk's first to its last."""
        start, itemsize = self.position, self.dtype.itemsize
        return range(start + self.view.offset * itemsize, start + (self.view.last + 1) * itemsize)

    @property
    def strided(self) -> bool:
        """Whether the chunk has gaps, in which other chunks lie."""
        return self.view.last - self.view.offset >= self.view.numel

    def clip(self, window: Window, span: range) -> Iterator[Window]:
        """Yields the parts of a window onto this chunk that lie in those bytes of the file."""
        low, high = ((at - self.position) // self.dtype.itemsize for at in (span.start, span.stop))
        return window.clip(0, low, high)

    def packed(self, span: range) -> list[Window]:
        """Returns its parts in those bytes of the file, placed as if the chunk had no gaps."""
        return list(self.clip(Window.of(self.view), span))

    def staged(self, span: range) -> range:
        """Returns which of its bytes, counted without gaps, lie in those bytes of the file."""
        start, stop = (reach := self.reach).start, reach.stop
        if span.start <= start and stop <= span.stop:
            return range(self.size)
        if not self.strided:
            return range(max(start, span.start) - start, min(stop, span.stop) - start)
        itemsize = self.dtype.itemsize
        low, high = ((at - self.position) // itemsize for at in (span.start, span.stop))
        first, end = _count_below(self.view, low), _count_below(self.view, high)
        return range(first * itemsize, end * itemsize) or range(0)


def _count_below(view: View, address: int) -> int:
    """Returns how many of a merged view's addresses are lower than `address`."""
    reach = 0
    for size, stride in view.axes:
        # Reshapes and permutations nest their axes, so a span is one range of what is staged.
        assert stride > reach
        reach += (size - 1) * stride
    count, inner, rest = 0, view.numel, max(0, address - view.offset)
    for size, stride in reversed(view.axes):
        if rest >= size * stride:
            return count + inner
        inner //= size
        count, rest = count + rest // stride * inner, rest % stride
    return count + (rest > 0)


# This takes all fields as one tuple, and is twice as fast as the class's own constructor.
_write_chunk = partial(tuple.__new__, WriteChunk)


@dataclass
class ShardFile:
    """A `ShardFile` is one safetensors file of a save.

    Plans refer to it by its number and give it no name, so that the next save can reuse them.
    """

    header: bytes
    size: int
    tensors: list[str]
    # The chunks are in the order of their first bytes.
    chunks: list[WriteChunk]
    in_place: bool


def sweep(
    chunks: Sequence[WriteChunk], spans: Iterable[range]
) -> Iterator[tuple[range, list[WriteChunk]]]:
    """Yields each span of a file with the chunks that reach into it. Both must be in file order."""
    waiting, begun = [(chunk.reach, chunk) for chunk in reversed(chunks)], []
    for span in spans:
        while waiting and waiting[-1][0].start < span.stop:
            begun.append(waiting.pop())
        begun = [entry for entry in begun if entry[0].stop > span.start]
        yield span, [chunk for _, chunk in begun]


def plan_files(plan: GlobalSavePlan, hosts: Sequence[str], limits: FileLimits) -> list[ShardFile]:
    """Returns the files of a save. Tensors that a single rank writes are kept together."""
    sizes = {n: math.prod(shape) * dtype.itemsize for n, (shape, dtype) in plan.tensors.items()}
    if plan.single_file:
        in_place = limits.seeks and not any(_interleaved(plan, hosts, name) for name in sizes)
        return [_lay_out(plan, sorted(sizes, key=_natural_order), sizes, set(), in_place=in_place)]

    # These have the tensors that one rank writes alone, and those whose file must be assembled.
    writer_of, interleaved, own_bytes = dict[str, int](), set[str](), defaultdict[int, int](int)
    for name, (written, _, _) in plan.chunks.items():
        if len(written) == 1 or len({chunk.rank for chunk in written}) == 1:
            writer_of[name] = rank = written[0].rank
            own_bytes[rank] += sizes[name]
        elif _interleaved(plan, hosts, name):
            interleaved.add(name)
    # An empty tensor has no writer, and should not take a file to itself.
    busiest = max(own_bytes, key=own_bytes.__getitem__, default=0)
    if not all(sizes.values()):
        writer_of |= {name: busiest for name, size in sizes.items() if not size}
    enough = min(_OWN_FILE_BYTES, sum(sizes.values()) // (4 * len(hosts)))

    # The keys are the rank that writes the tensors alone, or -1, and whether they are assembled.
    groups: defaultdict[tuple[int, bool], list[str]] = defaultdict(list)
    for name in sizes:
        rank = writer_of.get(name, -1)
        owner = rank if own_bytes[rank] >= enough else -1
        groups[owner, name in interleaved or not limits.seeks].append(name)

    qdata = {encoding.weight.qdata.name for own in plan.encodings.values() for encoding in own}
    files: list[ShardFile] = []
    for (owner, assembled), members in sorted(groups.items()):
        members.sort(key=_natural_order)
        target_size = limits.max_size
        if assembled and owner < 0 and not limits.part_sizes:
            # One rank assembles a whole file, so more files spread the work.
            target_size = sum(sizes[name] for name in members) // min(len(hosts), _ASSEMBLERS)
        for names in _pack(plan, members, sizes, limits.max_size, target_size):
            files.append(_lay_out(plan, names, sizes, qdata, in_place=not assembled))
    return files


def _natural_order(name: str) -> str:
    """Returns a sort key that puts layer 2 before layer 10."""
    # A model has tens of thousands of names, but few that differ on each side of this word.
    layer, word, expert = name.partition(".experts.")
    return _with_padded_numbers(layer) + word + _with_padded_numbers(expert)


@lru_cache(maxsize=8192)
def _with_padded_numbers(text: str) -> str:
    """Gives all numbers one width, and makes them sort before any printable character."""
    return _NUMBER.sub(lambda number: f"\0{number[0]:0>18}", text)


def _interleaved(plan: GlobalSavePlan, hosts: Sequence[str], name: str) -> bool:
    """Returns whether the bytes that different hosts write of a tensor alternate in the file."""
    chunks = plan.chunks[name].written
    return (
        len(chunks) > 1
        and len({hosts[chunk.rank] for chunk in chunks}) > 1
        and any(chunk.view.last - chunk.view.offset >= chunk.view.numel for chunk in chunks)
    )


def _pack(
    plan: GlobalSavePlan, names: list[str], sizes: dict[str, int], max_size: int, target_size: int
) -> list[list[str]]:
    """Groups tensors into files that end once they have reached `target_size`.

    No file exceeds `max_size`, unless a single tensor does.
    """
    # In a large job, all that a rank writes usually fits into one file.
    data = sum(map(sizes.__getitem__, names))
    header = header_bound("".join(names), ()) + len(names) * _LONGEST_ENTRY
    if data <= target_size and _fits(header, data, max_size):
        return [names]

    files: list[list[str]] = []
    data = header = 0
    for name in names:
        entry = header_bound(name, plan.tensors[name].shape)
        if (
            not files
            or (data >= target_size and sizes[name])
            or not _fits(header + entry, data + sizes[name], max_size)
        ):
            files.append([])
            data = header = 0
        files[-1].append(name)
        data, header = data + sizes[name], header + entry
    return files


def _fits(header: int, data: int, max_size: int) -> bool:
    """Returns whether a file has room for header entries and tensors of so many bytes."""
    return padded_size(header, data) <= max_size and header <= MAX_HEADER_BYTES // 2


def _lay_out(
    plan: GlobalSavePlan,
    names: list[str],
    sizes: dict[str, int],
    qdata: set[str],
    *,
    in_place: bool,
) -> ShardFile:
    """Returns the file that holds these tensors. `qdata` names those that the save quantizes."""
    # The widest dtypes go first, so that every tensor is aligned to its element. Quantized data
    # goes before even those if that keeps the alignment, since its scales are found as it is made.
    early = {name for name in qdata.intersection(names) if sizes[name] % 8 == 0} if qdata else ()
    tensors = {name: plan.tensors[name] for name in names}
    if early or len({dtype for _, dtype in tensors.values()}) > 1:
        names = sorted(names, key=lambda n: (n not in early, -tensors[n].dtype.itemsize))
        tensors = {name: tensors[name] for name in names}
    header = encode_header(tensors, plan.header_metadata)
    position, chunks = len(header), Table[WriteChunk]()
    for name, (shape, dtype) in tensors.items():
        written = plan.chunks[name].written
        if len(written) > 1:
            written = sorted(written, key=_first_element)
        for rank, region, view in written:
            chunks.append(_write_chunk((name, dtype, shape, position, rank, region, view, "")))
        position += sizes[name]
    return ShardFile(header, position, names, chunks, in_place)
