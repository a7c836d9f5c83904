"""This module fills a rank's tensors from the stored bytes that reach it, a round at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import torch

from dcp_hf.engine.casts import WIDEN_THE_MODEL, cast_into
from dcp_hf.pieces import Box
from dcp_hf.quant.tiles import window_view
from dcp_hf.sharing.decoding import Held, HeldCopy, dequantize_held
from dcp_hf.sharing.needs import contains
from dcp_hf.sharing.reading import stored_views
from dcp_hf.sharing.rounds import Placed
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensor, local_view, writable

# A copy, with the stored elements that it takes.
_Supplied = tuple[Copy, Held]


class Filler:
    """A `Filler` runs the parts of a rank's copies for which the bytes have come.

    A staged tensor keeps its staging buffers from its first part to its last. It cannot be written
    back in between, since that may quantize it.
    """

    def __init__(self, tensors: Sequence[LocalTensor], copies: Iterable[Copy], budget: int) -> None:
        self._tensors, self._budget = tensors, budget
        self._staging: dict[int, list[torch.Tensor]] = {}
        # These are the elements that each staged tensor still lacks.
        self._lacking = Counter[int]()
        self._padding: defaultdict[int, list[Copy]] = defaultdict(list)
        for copy in copies:
            if copy.stored is None:
                self._padding[copy.tensor].append(copy)
            elif tensors[copy.tensor].staged:
                self._lacking[copy.tensor] += copy.window.numel

    @property
    def padding(self) -> list[Copy]:
        """The copies of zeros that are still to be run."""
        return [copy for copies in self._padding.values() for copy in copies]

    def fill(self, arrived: Iterable[tuple[Box, Placed, torch.Tensor]]) -> None:
        """Takes what has come of each needed box, from the buffer that is given with it."""
        plain, staged = list[_Supplied](), defaultdict[int, list[_Supplied]](list)
        for need, placed, buffer in arrived:
            held = dict(zip(placed.source.stored, stored_views(placed, buffer), strict=True))
            whole = contains(placed.box, need)
            for copy in placed.source.copies[need]:
                group = staged[copy.tensor] if self._tensors[copy.tensor].staged else plain
                if whole:
                    group.append((copy, held))
                else:
                    group += (
                        (copy._replace(window=w), held) for w in copy.window.within(placed.box)
                    )
        self._run(plain)
        for number, parts in staged.items():
            if parts:
                self._fill_staged(number, parts)

    def _fill_staged(self, number: int, parts: list[_Supplied]) -> None:
        local = self._tensors[number]
        if number not in self._staging:
            with writable(local.tensor):
                self._staging[number] = local.read()
                for copy in self._padding.pop(number, ()):
                    local_view(self._staging[number][copy.slot], copy.window).zero_()
        self._run(parts)
        self._lacking[number] -= sum(copy.window.numel for copy, _ in parts)
        if not self._lacking[number]:
            with writable(local.tensor):
                local.write(self._staging.pop(number))

    @torch.inference_mode()
    def _run(self, parts: Iterable[_Supplied]) -> None:
        quantized = []
        for copy, held in parts:
            local = self._tensors[copy.tensor]
            tensor = self._staging[copy.tensor][copy.slot] if local.staged else local.tensor
            if copy.weight:
                quantized.append(HeldCopy(copy, tensor, held))
                continue
            ((name, (values, box)),) = held.items()
            values, out = window_view(values, box, copy.window), local_view(tensor, copy.window)
            cast_into(name, values, out, copy.shift, WIDEN_THE_MODEL)
        dequantize_held(quantized, self._budget)
