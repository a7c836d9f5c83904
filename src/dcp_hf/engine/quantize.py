"""Makes a rank's codes and scales as they are asked for, a tile at a time."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import product

import torch

from dcp_hf.engine.buffers import allocate
from dcp_hf.engine.carried import SourceReader
from dcp_hf.pieces import Box, Stored, Window, unflattened
from dcp_hf.planners.save.encodings import Encoding, Note, noted
from dcp_hf.quant.encoding import Form, amax_of, packed, qdata_for, scales_for, stored_scales
from dcp_hf.quant.tiles import cut, under
from dcp_hf.quant.weights import (
    Operand,
    Quantized,
    blocks_under,
    clamped,
    covered_by,
    overlap,
    part_of,
)
from dcp_hf.storage.commit.workspace import Workspace
from dcp_hf.storage.stores.store import Store
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors, local_view

# By the weight's name: numbers that other ranks have noted, by the box that they are of.
_Noted = defaultdict[str, dict[Box, torch.Tensor]]


class Encoder:
    """Holds `limit` values at a time in each thread, unless a cell has more.

    Scales are wanted twice, for the codes and for themselves. Up to `remembered` are kept.
    """

    def __init__(
        self,
        encodings: Sequence[Encoding],
        copies: Sequence[Copy],
        tensors: LocalTensors,
        source: Callable[[], SourceReader],
        limit: int,
        remembered: int,
    ) -> None:
        self._encodings, self._limit = encodings, limit
        self._copies, self._tensors, self._source = copies, tensors, source
        self.stored = {o.name: (e, o) for e in encodings for o in e.weight.operands.values()}
        self._peaks: _Noted = defaultdict(dict)
        self._halves: _Noted = defaultdict(dict)
        self._scales: dict[tuple[str, Box], torch.Tensor] = {}
        self._room, self._lock = remembered, threading.Lock()

    def exchange(self, store: Store, workspace: Workspace, rank: int) -> int:
        """Stages this rank's notes before it waits for the others'. Returns their size."""
        own = [(each, note) for each in self._encodings for note in each.notes.own]
        own.sort(key=lambda pair: pair[0].position(pair[1]))
        size = sum(note.step for _, note in own)
        if not own:
            return 0
        workspace.put_staged(
            store,
            workspace.notes(rank),
            size,
            lambda: (b for each in own for b in self._note(*each)),
        )
        workspace.announce(store, rank, "noted")
        wanted: defaultdict[int, list[tuple[Encoding, Note]]] = defaultdict(list)
        for each in self._encodings:
            for note in each.notes.others:
                wanted[note.rank].append((each, note))
        workspace.wait_for(store, wanted, "noted")
        store.each(lambda peer: self._read(store, workspace, peer, wanted[peer]), wanted)
        return size

    def band(self, name: str) -> int:
        """The elements of a stored tensor that go with one row of cells."""
        encoding, operand = self.stored[name]
        weight, major = encoding.weight, int(operand.transposed)
        rows = clamped(weight.scale.block_shape, weight.shape)[major] // operand.span[major]
        return max(1, rows) * operand.shape[-1]

    def take(self, name: str, window: Window) -> torch.Tensor:
        """The elements under a flat window onto a stored tensor."""
        encoding, operand = self.stored[name]
        weight, taken = encoding.weight, None
        span = clamped(operand.span, weight.shape)
        limit = max(1, self._limit // math.prod(span))
        block_shape = [max(1, a // b) for a, b in zip(weight.scale.block_shape, span, strict=True)]
        block_shape = block_shape[::-1] if operand.transposed else block_shape
        for whole in unflattened(window.packed(), operand.shape):
            for part in cut(whole, limit, 0, (block_shape[0], block_shape[1])):
                made = self._made(encoding, operand, part.bounds)
                taken = made.new_empty(window.numel) if taken is None else taken
                local_view(taken, part).copy_(under(made, part.bounds[-2:], part))
        assert taken is not None
        return taken.view([axis.size for axis in window.axes])

    def _made(self, encoding: Encoding, operand: Operand, stored: Box) -> torch.Tensor:
        """A box of one stored matrix."""
        weight, form = encoding.weight, _form(encoding.weight)
        turned = (*stored[:-2], stored[-1], stored[-2]) if operand.transposed else stored
        box = covered_by(turned, operand.span, weight.shape)
        scales, values = self._scaled(encoding, box)
        if operand is weight.scale:
            made = stored_scales(weight.name, scales, form.scale)
        else:
            values = self._gathered(encoding, box) if values is None else values
            made = qdata_for(values, box[-2:], scales.to(values.device), form)
            made = packed(made, operand.packing.dim) if operand.packing else made
        made = made.cpu().view(operand.info.dtype)
        return made.T if operand.transposed else made

    def _scaled(self, encoding: Encoding, box: Box) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The scales under a box, and its values if those had to be fetched."""
        weight, form = encoding.weight, _form(encoding.weight)
        cells = blocks_under(box, form.block_shape)
        known = self._known(weight, cells)
        if known is not None and known.all():
            return known, None
        around = covered_by(cells, form.block_shape, weight.shape)
        values = self._gathered(encoding, around)
        peaks = amax_of(values, form.block_shape)
        for part, theirs in _overlaps(self._peaks[weight.name], cells):
            ours = part_of(peaks, cells[-2:], part)
            ours.copy_(torch.maximum(ours, theirs.to(ours.device)))
        scales = scales_for(weight.name, peaks, form)
        if known is not None:
            with self._lock:
                known.copy_(scales)
        return scales, part_of(values, around[-2:], box[-2:])

    def _known(self, weight: Quantized, cells: Box) -> torch.Tensor | None:
        """Memory for the scales of these cells, with zeros for those that have not been made."""
        whole = blocks_under(tuple(map(range, weight.shape[-2:])), weight.scale.block_shape)
        key, size = (weight.name, cells[:-2]), math.prod(map(len, whole))
        with self._lock:
            if key not in self._scales:
                # The first are kept, since the oldest would go just before they were wanted.
                if size > self._room:
                    return None
                self._room -= size
                self._scales[key] = torch.zeros(*map(len, whole), dtype=torch.float32, device="cpu")
            return part_of(self._scales[key], whole, cells[-2:])

    def _own_values(self, encoding: Encoding, box: Box) -> torch.Tensor:
        """Returns a box of one of a weight's matrices in fp32, with zeros where others have it."""
        weight = encoding.weight
        if encoding.regions is None:
            return self._source().read_box(Stored(weight.name, weight.shape), box)
        copies = [self._copies[region] for region in encoding.regions]
        parts = [
            (copy, part)
            for copy in copies
            for window in unflattened(copy.window, weight.shape)
            for part in window.within(box)
        ]
        device = self._tensors[copies[0].tensor].tensor.device
        values = allocate([len(span) for span in box[-2:]], torch.float32, device)
        if sum(part.numel for _, part in parts) < values.numel():
            values.zero_()
        for copy, part in parts:
            out = under(values, box[-2:], part).copy_(self._tensors.read(copy, part))
            if copy.shift:
                out.add_(copy.shift)
        return values

    def _gathered(self, encoding: Encoding, box: Box) -> torch.Tensor:
        values = self._own_values(encoding, box)
        for part, theirs in _overlaps(self._halves[encoding.weight.name], box):
            part_of(values, box[-2:], part).copy_(theirs)
        return values

    @torch.inference_mode()
    def _note(self, encoding: Encoding, note: Note) -> Iterator[memoryview]:
        weight, block_shape = encoding.weight, encoding.weight.scale.block_shape
        cells, halves = noted(weight, note.box)
        step = max(1, self._limit // math.prod(clamped(block_shape, weight.shape)))
        for tile in _in_order(cells, step):
            values = self._own_values(encoding, covered_by(tile, block_shape, weight.shape))
            yield amax_of(values, block_shape).cpu().contiguous().numpy().data.cast("B")
        for tile in _in_order(halves, self._limit) if halves else ():
            yield self._own_values(encoding, tile).cpu().numpy().data.cast("B")

    @torch.inference_mode()
    def _read(
        self, store: Store, workspace: Workspace, peer: int, notes: list[tuple[Encoding, Note]]
    ) -> None:
        start = min(each.position(note) for each, note in notes)
        end = max(each.position(note) + note.step for each, note in notes)
        content = bytearray(workspace.fetch(store, workspace.notes(peer), start, end))
        numbers = torch.frombuffer(content, dtype=torch.float32)
        for each, note in notes:
            weight, at = each.weight, (each.position(note) - start) // 4
            for found, box in zip(
                (self._peaks, self._halves), noted(weight, note.box), strict=True
            ):
                if box:
                    shape = list(map(len, box))
                    theirs = numbers[at : (at := at + math.prod(shape))].view(shape).clone()
                    with self._lock:
                        earlier = found[weight.name].get(box, theirs)
                        found[weight.name][box] = torch.maximum(earlier, theirs)


def _form(weight: Quantized) -> Form:
    form = Form.of(weight)
    assert form is not None
    return form


def _overlaps(held: dict[Box, torch.Tensor], box: Box) -> Iterator[tuple[Box, torch.Tensor]]:
    """What there is of a box of one matrix, as parts of that matrix."""
    for whole, numbers in held.items():
        if part := overlap(whole, box):
            yield part[-2:], part_of(numbers, whole, part).flatten(0, -2)


def _in_order(box: Box, limit: int) -> Iterator[Box]:
    """Parts of one matrix each, of at most `limit` elements, that follow one another in the box."""
    *stack, rows, columns = box
    height, width = max(1, limit // len(columns)), min(limit, len(columns))
    starts = product(*stack, range(0, len(rows), height), range(0, len(columns), width))
    for *index, row, column in starts:
        matrix = (range(at, at + 1) for at in index)
        yield (*matrix, rows[row : row + height], columns[column : column + width])
