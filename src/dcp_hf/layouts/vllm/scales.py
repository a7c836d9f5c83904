"""This module declares FP8 weights in vLLM's files.

The stored quantized data and scales are sharded and fused, but never computed again.
"""

from collections.abc import Iterator, Sequence

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.errors import Error
from dcp_hf.layouts.framework import ConversionSource, CopiedEntry
from dcp_hf.layouts.vllm.matrices import FusedMatrix, input_scales, matrices_of
from dcp_hf.pieces import Expr, Stored, concat
from dcp_hf.quant.weights import E4M3, Operand, grid_of

DEQUANTIZE = 'Give a dtype, such as "bfloat16", to dequantize the weights.'


class VllmFp8:
    """This class declares the entries of FP8 weights, for a source that stays quantized."""

    def __init__(self, source: ConversionSource) -> None:
        self._source, self._catalog, scheme = source, source.catalog, source.catalog.scheme
        if scheme.method != "fp8":
            raise Error(
                "The vllm layout keeps weights quantized only if config.json gives the method "
                f"'fp8', not {scheme.method!r}. {DEQUANTIZE}"
            )
        self._block_shape = scheme.block_shapes[0] if scheme.block_shapes else None
        self.static = scheme.settings.get("activation_scheme") == "static"

    def tensors(self, name: str, weight: Expr) -> Iterator[tuple[str, CopiedEntry]]:
        """Yields the entries of a weight's quantized data and of its module's scales."""
        matrices = matrices_of(weight)
        scales = [self._scale(name, matrix) for matrix in matrices]
        experts = weight.shape[:-2]
        yield name, CopiedEntry(weight, E4M3, as_stored=True)
        if self._block_shape:
            pairs = zip(matrices, scales, strict=True)
            grid = concat([self._block_scales(matrix, scale, weight) for matrix, scale in pairs], 0)
            grid = grid.unflatten(0, (*experts, -1))
            yield name + "_scale_inv", self._entry(grid, scales[0].name)
        else:
            shape = (*experts, -1) if experts and len(matrices) > experts[0] else (-1,)
            numbers = concat(
                [self._tensor_scale(*pair) for pair in zip(matrices, scales, strict=True)], 0
            )
            yield name + "_scale", self._entry(numbers.unflatten(0, shape), scales[0].name)
        if self.static:
            yield (
                name.removesuffix("weight") + "input_scale",
                self.vector(input_scales(name, matrices)),
            )

    def vector(self, names: Sequence[str]) -> CopiedEntry:
        """Returns the entry that joins stored tensors of one number each into a vector."""
        for name in names:
            if name not in self._catalog.extras or self._source.as_stored(name).shape not in (
                (),
                (1,),
            ):
                raise Error(f"The checkpoint must have one number as {name}. {DEQUANTIZE}")
        parts = [self._source.as_stored(name).expr.reshape([1]) for name in names]
        return self._entry(concat(parts, 0), names[0])

    def _entry(self, scales: Expr, first: str) -> CopiedEntry:
        """Returns the entry for scales. `first` names the stored one that decides its dtype."""
        dtype = self._catalog.stored.info(first).dtype
        if dtype not in (*FLOATS[:3], torch.float8_e8m0fnu):
            raise Error(f"vLLM cannot take the scales {first} as {dtype}. {DEQUANTIZE}")
        return CopiedEntry(scales, torch.float32 if dtype in FLOATS else dtype, as_stored=True)

    def _scale(self, name: str, matrix: FusedMatrix) -> Operand:
        """Returns a matrix's stored scale, and raises unless vLLM can take it."""
        weight = self._catalog.quantized(matrix.source.name)
        if not (weight and weight.is_fp8_pair and weight.qdata.info.dtype == E4M3):
            raise Error(
                f"vLLM needs all of {name} in E4M3, and {matrix.source.name} is not. {DEQUANTIZE}"
            )
        if not self._block_shape and grid_of(weight.shape, weight.scale.block_shape)[-2:] != (1, 1):
            raise Error(
                f"{weight.name} has several scales, but config.json gives no weight_block_size. "
                + DEQUANTIZE
            )
        return weight.scale

    def _block_scales(self, matrix: FusedMatrix, scale: Operand, weight: Expr) -> Expr:
        """Returns the scales of the blocks that a rank has of a matrix.

        Only the last rows of a fused matrix, and whole columns, may end in a part of a block.
        """
        assert self._block_shape is not None
        grid = matrix.within(Stored(scale.name, scale.info.shape).reshape(scale.shape))
        first_row = matrix.offset // weight.shape[-1] % weight.shape[-2]
        sides = zip(
            (matrix.rows, matrix.columns), self._block_shape, matrix.source.shape[-2:], strict=True
        )
        for dim, (span, side, length) in enumerate(sides):
            shifted = dim == 0 and first_row % side
            if shifted or span.start % side or (span.stop % side and span.stop != length):
                raise Error(
                    f"A rank's part of {matrix.source.name} would cut its FP8 blocks of "
                    f"{self._block_shape}, as it is {len(matrix.rows)} by {len(matrix.columns)}. "
                    f"Choose a smaller tp, or for experts an ep. Or: {DEQUANTIZE}"
                )
            grid = grid.narrow(dim, span.start // side, -(-len(span) // side))
        return grid

    @staticmethod
    def _tensor_scale(matrix: FusedMatrix, scale: Operand) -> Expr:
        """Returns the scale of a matrix that has only one, as a vector of one element."""
        numbers = (
            Stored(scale.name, scale.info.shape)
            .reshape(scale.shape)
            .flatten(0, len(scale.shape) - 1)
        )
        return numbers.narrow(
            0, matrix.within_stack[0] if matrix.within_stack and numbers.shape != (1,) else 0, 1
        )
