"""This module is `dcp-hf diff`, which compares two checkpoints' stored tensors.

It holds one tile of each checkpoint at a time.
"""

import json
import math
from dataclasses import dataclass, field

from dcp_hf.catalog import dtype_name
from dcp_hf.cli.distance import Distance, distance
from dcp_hf.cli.findings import collect_errors, labeled_lines, section
from dcp_hf.engine.buffers import SCAN_TILE_BYTES
from dcp_hf.engine.read import TensorReader
from dcp_hf.errors import printable
from dcp_hf.pieces import Shape, Stored
from dcp_hf.storage.checkpoint import Checkpoint


@dataclass
class TensorDifference:
    """A `TensorDifference` says how a tensor differs between checkpoints A and B."""

    shapes: tuple[Shape, Shape]
    dtypes: tuple[str, str]
    # Both are None if the shapes differ.
    differing_elements: int | None = None
    # "NaN" and "Infinity" are strings, since JSON has no such numbers.
    max_abs_diff: float | str | None = None


@dataclass
class Comparison:
    """A `Comparison` is the result of `compare`. Its fields are the keys of the JSON."""

    a: str
    b: str
    equal: int = 0
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    different: dict[str, TensorDifference] = field(default_factory=dict)
    # These errors name what could not be read, and so was not compared.
    problems: list[str] = field(default_factory=list)

    @property
    def identical(self) -> bool:
        return not (self.only_in_a or self.only_in_b or self.different or self.problems)


def compare(a: Checkpoint, b: Checkpoint) -> Comparison:
    """Returns how the tensors of two checkpoints differ.

    It raises only if there is nothing at a checkpoint's path. Damage goes into `problems`.
    """
    result = Comparison(str(a.source.path), str(b.source.path))
    problems: dict[str, None] = {}
    names = []
    for checkpoint in (a, b):
        with collect_errors(problems):
            names.append(set(checkpoint.names))
    if not problems:
        in_a, in_b = names
        result.only_in_a, result.only_in_b = sorted(in_a - in_b), sorted(in_b - in_a)
        for checkpoint in (a, b):
            checkpoint.prefetch_headers(in_a & in_b)
        for name in sorted(in_a & in_b):
            with collect_errors(problems):
                if difference := _difference(a, b, name):
                    result.different[name] = difference
                else:
                    result.equal += 1
    result.problems = list(problems)
    return result


def render(result: Comparison) -> str:
    """Returns the result as text."""
    lines = labeled_lines(
        [("A", result.a), ("B", result.b), ("Equal", f"{result.equal:,} tensors")]
    )
    lines += section("Only in A", list(map(printable, result.only_in_a)))
    lines += section("Only in B", list(map(printable, result.only_in_b)))
    different = [f"{printable(name)}: {_describe(how)}" for name, how in result.different.items()]
    lines += section("Different", different)
    lines += section("Problems", result.problems)
    return "\n".join([*lines, "", "No differences found."] if result.identical else lines)


def _difference(a: Checkpoint, b: Checkpoint, name: str) -> TensorDifference | None:
    """Returns how one tensor differs, or None if its shape, dtype and bytes are equal."""
    first, second = a.info(name), b.info(name)
    result = TensorDifference(
        (first.shape, second.shape), (dtype_name(first.dtype), dtype_name(second.dtype))
    )
    if first.shape == second.shape:
        result.differing_elements, largest = _distance(a, b, name)
        result.max_abs_diff = largest if math.isfinite(largest) else json.dumps(largest)
    return result if first != second or result.differing_elements else None


def _distance(a: Checkpoint, b: Checkpoint, name: str) -> Distance:
    """Compares the values of a tensor that has the same shape in both checkpoints."""
    stored = Stored(name, a.info(name).shape)
    elements = range(math.prod(stored.shape))
    length = SCAN_TILE_BYTES // max(side.info(name).dtype.itemsize for side in (a, b))
    first, second = (
        TensorReader(side, SCAN_TILE_BYTES).tiles(stored, side.info(name).dtype, elements, length)
        for side in (a, b)
    )
    return distance(zip(first, second, strict=True))


def _describe(difference: TensorDifference) -> str:
    pairs = (("shape", difference.shapes), ("dtype", difference.dtypes))
    parts = [f"{label} {a} in A, {b} in B" for label, (a, b) in pairs if a != b]
    count, largest = difference.differing_elements, difference.max_abs_diff
    if count:
        shown = f"{largest:.6g}" if isinstance(largest, float) else largest
        total = math.prod(difference.shapes[0])
        parts.append(f"{count:,} of {total:,} elements differ, largest difference {shown}")
    elif count == 0:
        parts.append("the values are equal")
    return "; ".join(parts)
