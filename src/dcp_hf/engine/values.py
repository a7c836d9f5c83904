"""Where a rank's values come from as they are saved: the model's memory, or the source."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.engine.read import TensorReader
from dcp_hf.engine.tiling import read_tiles
from dcp_hf.engine.verifying import PartialSums, Verifier
from dcp_hf.pieces import Box, Stored, Window, unflattened
from dcp_hf.planners.save.chunks import WriteChunk
from dcp_hf.planners.save.encodings import Encoding
from dcp_hf.quant.decoded import Decoded
from dcp_hf.quant.decoding import scale_values
from dcp_hf.quant.encoding import check_exponents, stored_scales
from dcp_hf.quant.tiles import under
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.options import world_size
from dcp_hf.storage.versions import Version
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors


class SourceReads(NamedTuple):
    """What a rank that has read tensors from the source tells the coordinator about them."""

    version: Version
    sums: PartialSums


class Values:
    """`budget` is for each thread's reads of the source."""

    def __init__(
        self, copies: Sequence[Copy], tensors: LocalTensors, source: Checkpoint | None, budget: int
    ) -> None:
        self.copies, self._tensors, self._budget = copies, tensors, budget
        self._source = (source, Decoded(source)) if source else None
        self._lock, self._verifier, self._has_read = threading.Lock(), Verifier(), False
        # The last elements that were read of a tensor that the source has transposed.
        self._band = "", range(0), torch.empty(0, device="cpu")

    def of(self, strip: WriteChunk, window: Window) -> tuple[torch.Tensor, float, bool]:
        """The values, what is to be added to them, and whether they have been dequantized."""
        if strip.offer is None:
            assert self._source is not None
            source, decoded = self._source
            decodes = strip.dtype in FLOATS and strip.name in decoded.encoded
            dtype = strip.dtype if decodes else source.info(strip.name).dtype
            start, stop = window.start[0], window.last(0) + 1
            if not source.transposed(strip.name):
                return self._read(strip.name, dtype, range(start, stop), decodes), 0.0, decodes
            with self._lock:
                name, held, values = self._band
                if name != strip.name or start not in held or stop > held.stop:
                    most = max(stop, start + self._budget // (2 * dtype.itemsize))
                    held = range(start, min(most, strip.numel))
                    values = self._read(strip.name, dtype, held, decodes)
                    self._band = strip.name, held, values
            return values[start - held.start : stop - held.start], 0.0, decodes
        copy = self.copies[strip.offer]
        values = self._tensors.read(copy, window)
        if copy.scales:
            scales = scale_values(values)
            if copy.scales.exponents:
                check_exponents(strip.name, scales)
            values = stored_scales(strip.name, scales, strip.dtype)
        return values, copy.shift, self._tensors[copy.tensor].computed

    def within(self, encoding: Encoding, box: Box) -> torch.Tensor:
        """A box of one of a weight's matrices, in new fp32 memory. Zero where others have it."""
        weight, shape = encoding.weight, tuple(map(len, box))
        if encoding.regions is None:
            assert self._source is not None
            source, decoded = self._source
            values = torch.empty(shape, dtype=torch.float32, device="cpu")
            (window,) = Window.box([span.start for span in box], shape, values.stride())
            (piece,) = Stored(weight.name, weight.shape).pieces(window)
            self._transfer(source).fill(
                [Copy(*piece).decoding(decoded)], LocalTensors.wrapping(values)
            )
            return values.view(shape[-2:])
        copies = [self.copies[offer] for offer in encoding.regions]
        parts = [
            (copy, part)
            for copy in copies
            for window in unflattened(copy.window, weight.shape)
            for part in window.within(box)
        ]
        values = torch.empty(
            shape[-2:], dtype=torch.float32, device=self._tensors[copies[0].tensor].tensor.device
        )
        if sum(part.numel for _, part in parts) < values.numel():
            values.zero_()
        for copy, part in parts:
            out = under(values, box[-2:], part).copy_(self._tensors.read(copy, part))
            if copy.shift:
                out.add_(copy.shift)
        return values

    def source_reads(self) -> SourceReads | None:
        """Describes the reads of the source so far. Returns None if there have been none."""
        if not (self._source and self._has_read):
            return None
        describe = Version.sampled if world_size() > 1 else Version.of
        return SourceReads(describe(self._source[0]), self._verifier.unfinished())

    def _transfer(self, source: Checkpoint) -> TensorReader:
        self._has_read = True
        return TensorReader(source, self._budget, verifier=self._verifier)

    def _read(self, name: str, dtype: torch.dtype, elements: range, decodes: bool) -> torch.Tensor:
        assert self._source is not None
        source, decoded = self._source
        stored = Stored(name, (decoded if decodes else source).info(name).shape)
        transfer, through = self._transfer(source), decoded if decodes else None
        return next(read_tiles(transfer, stored, dtype, elements, len(elements), through))
