"""This module checks what a rank reads against the checksums that a save has recorded.

A reading thread gives each batch to the `Verifier` while it is still in the CPU's cache. A tensor
that has been read whole is checked at once. For the others there is a *partial sum*: of blocks
(`partial_blocks.py`), or in a folder of version 1 of a CRC (`crc.py`). After a load, `finish` reads
the rest of the blocks that the rank has begun, and checks those. The ranks of a conversion pass on
their `PartialSums` instead, and one of them combines those.
"""

import ctypes
import math
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from zlib_ng.zlib_ng import crc32

from dcp_hf.engine.buffers import allocate
from dcp_hf.engine.crc import PartialCrc
from dcp_hf.engine.partial_blocks import Gap, PartialBlocks
from dcp_hf.engine.scatter import Rows, ScatterReader
from dcp_hf.pieces import Window
from dcp_hf.storage.block_sums import Section
from dcp_hf.storage.blocks import GATHERED_BYTES, sums_of_small
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.checksums import Crcs, FileSums, damaged
from dcp_hf.storage.files import File
from dcp_hf.storage.header import Chunk
from dcp_hf.storage.threads import share_out
from dcp_hf.tensors.copy import Copy

# To complete blocks, a load may read this fraction of what it needs, or this much if that is more.
_EXTRA_FRACTION, _EXTRA_BYTES = 1 / 8, 128 << 20
# A read counts as at least this long, from a disk and from a remote store.
_LEAST_READ, _LEAST_REQUEST = 4 << 10, 256 << 10
# Each thread's buffer for those reads is within these bounds, and has all of an ordinary block.
_MIN_BUFFER_BYTES, _MAX_BUFFER_BYTES = 64 << 10, 2 << 20
# A disk or a store needs several reads in flight, however few cores there are.
_THREADS = 16
# This gives a scan of a whole file eight threads.
_SCAN_BUDGET = 64 << 20

# An odd number with well-mixed bits, which turns a position into its weight in `weighted_sum`.
_MIXER = 0x2545F4914F6CDD1D
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# The keys are the tensors' names. One checkpoint's are all of one type.
PartialSums = dict[str, PartialBlocks | PartialCrc]


class _Contents(NamedTuple):
    """`_Contents` lists the tensors of one file that have bytes, in the order of those."""

    file: File
    names: list[str]
    starts: list[int]
    # The last tensor ends with the file.
    ends: list[int]
    sums: FileSums | None


class Verifier:
    """A `Verifier` checks what one rank reads against the saved checksums, on any thread.

    Bytes that are read again are checked only the first time.

    Args:
        contents: Gives a weight file's tensors and their sums.
        skipped: The tensors to ignore.
        on_damage: If given, it is called with the name of each damaged tensor, and nothing raises.

    Attributes:
        unchecked: The tensors that were read, but were skipped or have no sums.
        bytes_moved, requests: What `finish` has read.
    """

    def __init__(
        self,
        contents: Callable[[File], tuple[Mapping[str, Chunk], FileSums | None]],
        skipped: Container[str] = (),
        on_damage: Callable[[str], object] | None = None,
    ) -> None:
        self.unchecked: set[str] = set()
        self.bytes_moved = self.requests = 0
        self._read_contents, self._skipped, self._on_damage = contents, skipped, on_damage
        self._contents: dict[File, _Contents] = {}
        self._checked: set[str] = set()
        self._begun: PartialSums = {}
        # The file of each tensor that has been begun, and its first byte there.
        self._places: dict[str, tuple[File, int]] = {}
        self._lock = threading.Lock()

    @classmethod
    def of(cls, checkpoint: Checkpoint, copies: Iterable[Copy] = ()) -> "Verifier | None":
        """Returns a verifier, or None if the checkpoint has no sums or is not to be verified.

        If it has only CRCs, the verifier skips the tensors of which `copies` read only a part.
        """
        if not checkpoint.sums:
            return None
        return cls(
            lambda file: (checkpoint.header(file.path), checkpoint.sums_of(file.path)),
            () if checkpoint.sums.has_blocks else _read_in_part(copies),
        )

    def add(self, file: File, reads: Iterable[Rows]) -> None:
        """Checksums rows that have been read from a file, and checks each tensor they complete."""
        contents = self._contents.get(file) or self._list(file)
        _, names, starts, ends, sums = contents
        # The small tensors that were read whole are checked together, by their kinds.
        small: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        blocks = sums.sums if isinstance(sums, Section) else None
        is_small = [kind.grid.is_small for kind in blocks.kinds] if blocks else []
        for at, position, address, length, number, step, stride in _by_tensor(reads, starts, ends):
            name, is_whole = names[at], length == ends[at] - starts[at]
            if name in self._checked:
                continue
            if name in self._skipped:
                self.unchecked.add(name)
                continue
            if blocks and (own := blocks.numbers.get(name)) is not None:
                if is_whole and is_small[kind := blocks.kind_numbers[own]]:
                    small[kind].append((own, address))
                    continue
            elif not isinstance(sums, Crcs) or name not in sums.tensors:
                self.unchecked.add(name)
                continue
            elif is_whole:
                found = crc32(Rows(position, address, length).memory()[0])
                self._conclude(file, name, intact=found == sums.tensors[name])
                continue
            self._add_part(contents, at, Rows(position, address, length, number, step, stride))
        for kind, tensors in small.items():
            self._check_small(contents, kind, tensors)

    def unfinished(self) -> PartialSums:
        """Returns the partial sums of the tensors whose parts have not made up the whole."""
        return dict(self._begun)

    def resume(self, sums: PartialSums) -> None:
        """Leaves `finish` only these of the unfinished tensors, with other ranks' parts added."""
        self._begun = sums

    def finish(self, bytes_needed: int, budget: int) -> set[str]:
        """Reads what it takes to check the tensors that were read in part, and checks them.

        The tensors that take the least go first, until the allowance for a load of `bytes_needed`
        is spent. It returns the tensors of which some bytes were read but not checked.
        """
        allowance = max(_EXTRA_BYTES, _EXTRA_FRACTION * bytes_needed)
        costs = []
        for name, begun in list(self._begun.items()):
            if isinstance(begun, PartialBlocks):
                remote = self._places[name][0].path.is_remote
                costs.append((*begun.gaps(_LEAST_REQUEST if remote else _LEAST_READ), name))
            elif begun.summed >= begun.size:
                # All of it may have been read, but in parts that overlap. It is read again.
                costs.append((0, (Gap(0, begun.size, 1, 0),), name))
                del self._begun[name]
        wanted, unverified = [], set()
        for cost, gaps, name in sorted(costs, key=lambda entry: entry[0]):
            if (allowance := allowance - cost) >= 0:
                wanted += [(*self._places[name], gap) for gap in gaps]
            else:
                unverified.add(name)
        self._read_gaps(wanted, budget)
        for name, begun in list(self._begun.items()):
            if (intact := begun.check()) is None:
                unverified.add(name)
            elif not intact:
                self._conclude(self._places[name][0], name, intact=False)
        return unverified | self.unchecked

    def scan(self, file: File, start: int) -> None:
        """Reads a file from its first tensor, which is at `start`, only to check it."""
        if start < file.size:
            self._read_gaps([(file, start, Gap(0, file.size - start, 1, 0))], _SCAN_BUDGET)

    def _list(self, file: File) -> _Contents:
        header, sums = self._read_contents(file)
        # An empty tensor comes before the one that has its position, and is dropped.
        by_start = {chunk.position: name for name, chunk in header.items() if 0 not in chunk.shape}
        starts = sorted(by_start)
        names = [by_start[start] for start in starts]
        contents = _Contents(file, names, starts, [*starts[1:], file.size], sums)
        return self._contents.setdefault(file, contents)

    def _add_part(self, contents: _Contents, at: int, rows: Rows) -> None:
        file, names, starts, ends, sums = contents
        name, start, size = names[at], starts[at], ends[at] - starts[at]
        with self._lock:
            if name in self._checked:
                return
            if (begun := self._begun.get(name)) is None:
                if isinstance(sums, Section):
                    grid = sums.sums.kind(name).grid
                    begun = PartialBlocks(str(file.path), grid, sums.sums.of(name))
                else:
                    assert sums is not None
                    begun = PartialCrc(str(file.path), size, sums.tensors[name])
                self._begun[name], self._places[name] = begun, (file, start)
        begun.add(rows.position - start, rows.step, rows.memory(), self._lock)
        if begun.summed == size:
            with self._lock:
                if name in self._begun and (intact := begun.check()) is not None:
                    self._conclude(file, name, intact=intact)

    def _check_small(self, contents: _Contents, kind: int, tensors: list[tuple[int, int]]) -> None:
        """Checks whole tensors of one kind, given by their numbers in the sums and by address."""
        assert isinstance(contents.sums, Section)
        sums = contents.sums.sums
        grid = sums.kinds[kind].grid
        together = GATHERED_BYTES // grid.size
        for first in range(0, len(tensors), together):
            numbers, addresses = zip(*tensors[first : first + together], strict=True)
            data = b"".join([ctypes.string_at(address, grid.size) for address in addresses])
            found = sums_of_small(grid, np.frombuffer(data, np.uint8).reshape(-1, grid.size))
            places = np.add.outer([sums.starts[n] for n in numbers], np.arange(grid.blocks))
            for wrong in np.flatnonzero((found != sums.values[places]).any(1)):
                self._conclude(contents.file, sums.names[numbers[wrong]], intact=False)
            names = [sums.names[number] for number in numbers]
            with self._lock:
                self._checked.update(names)
                for name in self._begun.keys() & names if self._begun else ():
                    del self._begun[name]

    def _conclude(self, file: File, name: str, *, intact: bool) -> None:
        if not intact:
            if self._on_damage is None:
                raise damaged(file.path, name)
            self._on_damage(name)
        self._checked.add(name)
        self._begun.pop(name, None)

    def _read_gaps(self, gaps: list[tuple[File, int, Gap]], budget: int) -> None:
        """Reads parts of tensors, each given with its file and its tensor's first byte."""
        if not gaps:
            return
        gaps.sort(key=lambda entry: (id(entry[0]), entry[1], entry[2]))
        # A store's client may hold two more copies of a response.
        limit = max(_MIN_BUFFER_BYTES, min(_MAX_BUFFER_BYTES, budget // 4))
        reads = sum(-(-gap.span // limit) for _, _, gap in gaps)
        threads = max(1, min(_THREADS, reads, budget // (4 * limit)))
        parts = ((file, start, part) for file, start, gap in gaps for part in gap.split(limit))
        share_out(parts, partial(self._read_parts, limit), threads)

    def _read_parts(self, limit: int, parts: Iterator[tuple[File, int, Gap]]) -> None:
        buffer = allocate(limit)
        with ScatterReader() as files:
            for file, start, (offset, length, number, step) in parts:
                reads = [Rows(start + offset, buffer.data_ptr(), length, number, step, length)]
                files.read(file, reads)
                self.add(file, reads)
        with self._lock:
            self.bytes_moved += files.bytes_moved
            self.requests += files.requests


def combine_partial_sums(ranks: Iterable[PartialSums]) -> list[str]:
    """Checks what the ranks' parts make up, and returns the tensors that this leaves unverified.

    Each tensor's parts are added into the first rank's that has any.
    """
    combined: dict[str, Any] = {}
    for partial_sums in ranks:
        for name, part in partial_sums.items():
            if (whole := combined.setdefault(name, part)) is not part:
                whole.merge(part)
    verdicts = {name: whole.check() for name, whole in combined.items()}
    for name, intact in verdicts.items():
        if intact is False:
            raise damaged(combined[name].file, name)
    return [name for name, intact in verdicts.items() if intact is None]


def _by_tensor(
    reads: Iterable[Rows], starts: Sequence[int], ends: Sequence[int]
) -> Iterator[tuple[int, int, int, int, int, int, int]]:
    """Cuts reads where tensors end. Yields a tensor's number, and then the fields of `Rows`."""
    for position, address, length, number, step, stride in reads:
        if number > 1 and step == length == stride:
            length, number = length * number, 1
        while number and length:
            at = bisect_right(starts, position) - 1
            if (room := ends[at] - position - length) >= 0:
                taken = min(number, room // step + 1) if number > 1 and step else number
                yield at, position, address, length, taken, step, stride
            else:
                taken, done = 1, 0
                while done < length:
                    part = min(length - done, ends[at] - position - done)
                    yield at, position + done, address + done, part, 1, 0, 0
                    at, done = at + 1, done + part
            position, address = position + taken * step, address + taken * stride
            number -= taken


def _read_in_part(copies: Iterable[Copy]) -> set[str]:
    """Returns the stored tensors of which these copies read only a part."""
    unread: dict[str, int] = {}
    for copy in copies:
        if stored := copy.stored:
            name = copy.weight.qdata.name if copy.weight else stored.name
            unread[name] = unread.get(name, math.prod(stored.shape)) - copy.window.numel
    return {name for name, count in unread.items() if count > 0}


def as_integers(values: torch.Tensor) -> torch.Tensor:
    """Returns a view of the values' bits as integers, of the same width if there are such."""
    return values.view(_INTEGERS.get(values.element_size(), values.dtype))


def weighted_sum(values: torch.Tensor, window: Window) -> int:
    """Returns a checksum of the values under a flat window, computed on the values' own device.

    Each element's bits are weighted by its position in the stored tensor. So the sums of a tensor's
    shards add up to the same number, modulo 2**64, however it is sharded. A weight sync compares
    tied weights by this, since a CRC would need them on the host.
    """
    weights = torch.tensor(window.start[0] + 1, device=values.device)
    for size, _, step, _ in window.axes:
        weights = weights[..., None] + step * torch.arange(size, device=values.device)
    weights *= _MIXER
    weights ^= weights >> 29
    return int(weights.bitwise_or_(1).mul_(as_integers(values)).sum())
