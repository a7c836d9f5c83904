"""This module finds the stored matrices in a fused weight. In FP8, each has its own scales."""

from collections.abc import Container
from typing import NamedTuple

from dcp_hf.families import Architecture, Place
from dcp_hf.pieces import Expr, Stored, Window, contiguous_strides


class FusedMatrix(NamedTuple):
    """A `FusedMatrix` is a box of a stored matrix that fills whole rows of a fused weight.

    It starts at the element `offset` of that weight.
    """

    source: Stored
    # If the source is a stack of experts, this is the matrix's index in it.
    within_stack: tuple[int, ...]
    rows: range
    columns: range
    offset: int

    def within(self, tensor: Expr) -> Expr:
        """Returns this matrix's part of a tensor that is stacked as its source is."""
        return tensor.select(0, self.within_stack[0]) if self.within_stack else tensor

    def beside(self, suffix: str) -> str:
        """Returns the name of another tensor of the source's module."""
        return f"{self.source.name.removesuffix('.weight')}.{suffix}"


def matrices_of(weight: Expr) -> list[FusedMatrix]:
    """Returns the matrices that a fused weight consists of, in the order of vLLM's scales."""
    (whole,) = Window.box([0] * len(weight.shape), weight.shape, contiguous_strides(weight.shape))
    matrices = []
    for source, window in weight.pieces(whole):
        if source:
            *index, rows, columns = window.bounds
            matrices.append(
                FusedMatrix(source, tuple(s.start for s in index), rows, columns, window.offset)
            )
    return sorted(matrices, key=lambda matrix: matrix.offset)


def input_scales(name: str, matrices: list[FusedMatrix]) -> list[str]:
    """Returns the name of the stored tensor behind each element of the weight's `input_scale`.

    An expert's gate and up see the same input, for which vLLM keeps one scale.
    """
    return [matrix.beside("input_scale") for matrix in matrices[:: 1 + name.endswith("w13_weight")]]


def cache_scale(
    architecture: Architecture, layer: int, kind: str, stored: Container[str]
) -> str | None:
    """Returns the stored name of a layer's scale for "q", "k", "v" or "prob", if it has one."""
    module = architecture.name("o", Place(layer=layer)).rsplit(".", 2)[0]
    spellings = [f"{kind}_scale", f"{kind}_proj.{kind}_scale", f"{kind}_proj.output_scale"]
    spellings += [f"attn.{kind}_scale"]
    return next((name for suffix in spellings if (name := f"{module}.{suffix}") in stored), None)
