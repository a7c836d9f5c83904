"""The matrices that a fused weight consists of. In FP8, each brings its own scales."""

from collections.abc import Container
from typing import NamedTuple

from dcp_hf.families import Architecture, Place
from dcp_hf.pieces import Expr, Stored, Window, contiguous_strides


class FusedMatrix(NamedTuple):
    """A box of a stored matrix. It starts at `offset` of the fused weight, and fills its rows."""

    source: Stored
    # Which of the source's matrices, if it is a stack.
    within_stack: tuple[int, ...]
    rows: range
    columns: range
    offset: int

    def within(self, tensor: Expr) -> Expr:
        """The one of a stack's matrices that this is."""
        return tensor.select(0, self.within_stack[0]) if self.within_stack else tensor

    def beside(self, suffix: str) -> str:
        """The name of another tensor of its module."""
        return f"{self.source.name.removesuffix('.weight')}.{suffix}"


def matrices_of(weight: Expr) -> list[FusedMatrix]:
    """In the order of vLLM's scales."""
    (whole,) = Window.box([0] * len(weight.shape), weight.shape, contiguous_strides(weight.shape))
    found = []
    for source, window in weight.pieces(whole):
        if source:
            *index, rows, columns = window.bounds
            found.append(
                FusedMatrix(source, tuple(s.start for s in index), rows, columns, window.offset)
            )
    return sorted(found, key=lambda matrix: matrix.offset)


def input_scales(name: str, matrices: list[FusedMatrix]) -> list[str]:
    """The stored tensor behind each element of the weight's `input_scale`.

    An expert's gate and up see the same input, for which vLLM keeps one scale.
    """
    return [each.beside("input_scale") for each in matrices[:: 1 + name.endswith("w13_weight")]]


def cache_scale(
    architecture: Architecture, layer: int, kind: str, stored: Container[str]
) -> str | None:
    """What the checkpoint calls a layer's scale for "q", "k", "v" or "prob", if it has one."""
    module = architecture.name("o", Place(layer=layer)).rsplit(".", 2)[0]
    spellings = [f"{kind}_scale", f"{kind}_proj.{kind}_scale", f"{kind}_proj.output_scale"]
    spellings += [f"attn.{kind}_scale"]
    return next((name for each in spellings if (name := f"{module}.{each}") in stored), None)
