"""A strip: what one rank has of one stored tensor, placed in a file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from dcp_hf.pieces import View, Window


class WriteChunk(NamedTuple):
    """`view` of the tensor `name`, which has `numel` elements and starts at byte `position`."""

    name: str
    dtype: torch.dtype
    numel: int
    position: int
    rank: int
    # The number of the rank's offer; None for what is encoded, or carried over from the source.
    offer: int | None
    view: View
    # Set if the strip is only summed: the model's tensor that it comes from.
    witness: str = ""

    @property
    def size(self) -> int:
        return self.view.numel * self.dtype.itemsize

    @property
    def reach(self) -> range:
        """From its first byte in the file to its last."""
        start, itemsize = self.position, self.dtype.itemsize
        return range(start + self.view.offset * itemsize, start + (self.view.last + 1) * itemsize)

    @property
    def strided(self) -> bool:
        return self.view.last - self.view.offset >= self.view.numel

    def clip(self, window: Window, span: range) -> Iterator[Window]:
        """The parts of a window of this strip that lie in those bytes of the file."""
        low, high = ((at - self.position) // self.dtype.itemsize for at in (span.start, span.stop))
        return window.clip(0, low, high)

    def packed(self, span: range) -> list[Window]:
        """Its parts in those bytes, placed as they lie when the strip is staged without gaps."""
        return list(self.clip(Window.of(self.view), span))

    def staged(self, span: range) -> range:
        """Which of its bytes, counted without gaps, lie in those of the file."""
        if not self.strided:
            start, stop = (reach := self.reach).start, reach.stop
            return range(max(start, span.start) - start, min(stop, span.stop) - start)
        windows, itemsize = self.packed(span), self.dtype.itemsize
        if not windows:
            return range(0)
        first, stop = windows[0].offset, windows[-1].local.last + 1
        # Reshapes and permutations nest their axes, so a span is one range of what is staged.
        assert stop - first == sum(window.numel for window in windows)
        return range(first * itemsize, stop * itemsize)


@dataclass
class ShardFile:
    header: bytes
    size: int
    tensors: list[str]
    # In the order of their first bytes.
    chunks: list[WriteChunk]
    in_place: bool


def sweep(
    chunks: Sequence[WriteChunk], spans: Iterable[range]
) -> Iterator[tuple[range, list[WriteChunk]]]:
    """Each span of a file, with the strips that reach into it. Both come in the file's order."""
    waiting, begun = [(strip.reach, strip) for strip in reversed(chunks)], []
    for span in spans:
        while waiting and waiting[-1][0].start < span.stop:
            begun.append(waiting.pop())
        begun = [each for each in begun if each[0].stop > span.start]
        yield span, [strip for _, strip in begun]
