"""A rank's values on their way out: cut into tiles, brought to the host, cast and summed."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch

from dcp_hf.catalog import Cast, cast_between
from dcp_hf.engine import sums
from dcp_hf.engine.casts import convert
from dcp_hf.engine.quantize import Encoder
from dcp_hf.engine.tiles import Tile
from dcp_hf.engine.values import SourceReads, Values
from dcp_hf.pieces import Window
from dcp_hf.planners.save.chunks import WriteChunk
from dcp_hf.planners.save.encodings import Encoding
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors, wait_for_devices

# Small enough to be in the CPU's cache still when it is written, after it has been summed.
_TILE_BYTES = 4 << 20
# The kernel takes one write to a file at a time, so more would only queue.
_THREADS = min(4, os.cpu_count() or 1)
# A thread's tile, its spread for the sum, its mapped pages, and a cast's temporaries.
_BUFFERS = 8


class TensorWriter:
    """`advance` is told, under a lock, of the size of each tile that is taken for writing."""

    def __init__(
        self,
        copies: Sequence[Copy],
        tensors: LocalTensors,
        encodings: Sequence[Encoding],
        source: Checkpoint | None,
        budget: int,
    ) -> None:
        self.threads = max(1, min(_THREADS, budget // (_BUFFERS << 20)))
        self.tile_bytes = min(_TILE_BYTES, budget // (_BUFFERS * self.threads)) // 8 * 8
        self.bytes_needed = self.bytes_moved = self.bytes_staged = self.requests = 0
        self.inexact = {encoding.weight.name for encoding in encodings}
        # By tile, so that one which is taken again for another try counts once.
        self._terms: dict[tuple[str, str, int], int] = {}
        self.advance: Callable[[int], object] = lambda size: None
        self._values = Values(copies, tensors, source, budget // (2 * self.threads))
        # Encoding allocates some 16 bytes an element, and a scale that is kept takes 4.
        self.encoder = Encoder(encodings, self._values, self.tile_bytes // 4, budget // 32)
        self._lock, self._thread = threading.Lock(), threading.local()
        # The optimizer's kernels may still be queued, on any stream.
        self._pinned = wait_for_devices(local.tensor for local in tensors)

    @property
    def terms(self) -> dict[tuple[str, str], int]:
        """Of the sums, by tensor and witness."""
        terms: defaultdict[tuple[str, str], int] = defaultdict(int)
        for (name, witness, _), term in self._terms.items():
            terms[name, witness] ^= term
        return terms

    def source_reads(self) -> SourceReads | None:
        """Describes what this rank has read from the source, if anything."""
        return self._values.source_reads()

    def windows(self, strip: WriteChunk, span: range | None = None) -> Iterator[Window]:
        """One for each of the strip's tiles, or of those in `span` of its file."""
        drawn = strip.offer is not None and self._values.copies[strip.offer]
        whole = drawn.window if drawn else Window.of(strip.view)
        limit = self.tile_bytes // strip.dtype.itemsize
        band = self.encoder.band(strip.name) if strip.name in self.encoder.stored else None
        # Replicas may each have a stretch of the copy to write.
        reach = strip.reach
        span = range(max(span.start, reach.start), min(span.stop, reach.stop)) if span else reach
        for window in strip.clip(whole, span):
            if band is None or band > limit:
                yield from window.split(limit)
                continue
            # A tile that ended within a row of cells would have the next one read it again.
            step = limit // band * band
            for start in range(window.start[0] // step * step, window.last(0) + 1, step):
                yield from window.clip(0, start, start + step)

    @torch.inference_mode()
    def take(self, strip: WriteChunk, window: Window) -> Tile:
        """The tile lasts until this thread takes the next."""
        if strip.name in self.encoder.stored:
            values, shift, rounded = self.encoder.take(strip.name, window), 0.0, False
        else:
            values, shift, rounded = self._values.of(strip, window)
        rounded |= bool(shift) or cast_between(values.dtype, strip.dtype) is Cast.ROUNDED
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

    def _packed(self, strip: WriteChunk, values: torch.Tensor, shift: float) -> torch.Tensor:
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
