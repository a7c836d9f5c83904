"""A rank's values on their way out: cut into tiles, brought to the host, cast and summed."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import torch

from dcp_hf.layouts.targets import Target, local_view, wait_for_devices
from dcp_hf.pieces import Stored, Window
from dcp_hf.planners.dtypes import Cast, cast_between
from dcp_hf.planners.offers import Draw
from dcp_hf.storage.casts import convert
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.saving import sums
from dcp_hf.storage.saving.strips import Strip
from dcp_hf.storage.saving.tiles import Tile
from dcp_hf.storage.tiling import read_tiles
from dcp_hf.storage.transfer import Transfer

# Small enough to be in the CPU's cache still when it is written, after it has been summed.
_TILE_BYTES = 4 << 20
# The kernel takes one write to a file at a time, so more would only queue.
_THREADS = min(4, os.cpu_count() or 1)
# A thread's tile, its spread for the sum, its mapped pages, and a cast's temporaries.
_BUFFERS = 8


class Outflow:
    """`advance` is told, under a lock, of the size of each tile that is taken for writing."""

    def __init__(self, draws: Sequence[Draw], source: Checkpoint | None, budget: int) -> None:
        self.threads = max(1, min(_THREADS, budget // (_BUFFERS << 20)))
        self.tile_bytes = min(_TILE_BYTES, budget // (_BUFFERS * self.threads)) // 8 * 8
        self.bytes_needed = self.bytes_moved = self.bytes_staged = self.requests = 0
        self.inexact: set[str] = set()
        # By tile, so that one which is taken again for another try counts once.
        self._terms: dict[tuple[str, str, int], int] = {}
        self.advance: Callable[[int], object] = lambda size: None
        self._draws, self._source, self._budget = draws, source, budget // (2 * self.threads)
        self._lock, self._thread = threading.Lock(), threading.local()
        # An expert's tensors are neighbours in a file, and come from two parameters.
        self._copies = lru_cache(maxsize=2)(_split)
        # The optimizer's kernels may still be queued, on any stream.
        self._pinned = wait_for_devices(draw.target.tensor for draw in draws)

    @property
    def terms(self) -> dict[tuple[str, str], int]:
        """Of the sums, by tensor and witness."""
        terms: defaultdict[tuple[str, str], int] = defaultdict(int)
        for (name, witness, _), term in self._terms.items():
            terms[name, witness] ^= term
        return terms

    def windows(self, strip: Strip, span: range | None = None) -> Iterator[Window]:
        """One for each of the strip's tiles, or of those in `span` of its file."""
        if strip.offer is None:
            (whole,) = Window.box([0], [strip.numel], [1])
        else:
            whole = self._draws[strip.offer].window
        for window in strip.clip(whole, span) if span else [whole]:
            yield from window.split(self.tile_bytes // strip.dtype.itemsize)

    @torch.inference_mode()
    def take(self, strip: Strip, window: Window) -> Tile:
        """The tile lasts until this thread takes the next."""
        values, shift = self._values(strip, window)
        rounded = bool(shift) or cast_between(values.dtype, strip.dtype) is Cast.ROUNDED
        if not (values.is_cpu and values.is_contiguous()) or values.dtype != strip.dtype or shift:
            values = self._packed(strip, values, shift)
        data = values.as_strided([values.numel()], [1]).view(torch.uint8).numpy()
        tile = Tile(window, strip.dtype.itemsize, data)
        term = sums.term(tile, strip.numel * tile.itemsize)
        with self._lock:
            key = (strip.name, strip.witness, window.start[0])
            if not strip.witness and key not in self._terms:
                self.inexact.update([strip.name] * rounded)
                self.bytes_needed += len(data)
                self.advance(len(data))
            self._terms[key] = term
        return tile

    def count(self, size: int, requests: int = 1, *, staged: bool = False) -> None:
        with self._lock:
            self.bytes_moved += size
            self.bytes_staged += size * staged
            self.requests += requests

    def _values(self, strip: Strip, window: Window) -> tuple[torch.Tensor, float]:
        if strip.offer is None:
            assert self._source is not None
            shape, dtype = self._source.info(strip.name)
            elements = range(window.start[0], window.last(0) + 1)
            transfer, stored = Transfer(self._source, self._budget), Stored(strip.name, shape)
            return next(read_tiles(transfer, stored, dtype, elements, len(elements))), 0.0
        target, slot, _, shift = self._draws[strip.offer]
        if target.staging is None:
            return local_view(target.tensor, window), shift
        with self._lock:
            return local_view(self._copies(target)[slot], window), shift

    def _packed(self, strip: Strip, values: torch.Tensor, shift: float) -> torch.Tensor:
        if not hasattr(self._thread, "buffer"):
            self._thread.buffer = torch.empty(
                self.tile_bytes, dtype=torch.uint8, device="cpu", pin_memory=self._pinned
            )
        size = values.numel() * strip.dtype.itemsize
        packed: torch.Tensor = self._thread.buffer[:size].view(strip.dtype).view(values.shape)
        remedy = "save with a wider dtype"
        if values.is_cpu:
            convert(strip.name, values, packed, shift, remedy)
            return packed
        # The device reorders and casts, so that the stored bytes cross the bus in one piece.
        near = torch.empty(values.shape, dtype=strip.dtype, device=values.device)
        convert(strip.name, values, near, shift, remedy)
        return packed.copy_(near)


def _split(target: Target) -> list[torch.Tensor]:
    assert target.staging is not None
    return target.staging.split()
