"""`dcp-hf diff`: compares two checkpoints' stored bytes, holding one tile of each at a time."""

import json
import math
from dataclasses import dataclass, field

from dcp_hf.catalog import dtype_name
from dcp_hf.cli.distance import Distance, distance
from dcp_hf.cli.findings import facts, noting, section
from dcp_hf.engine.buffers import SCAN_TILE_BYTES
from dcp_hf.engine.read import TensorReader
from dcp_hf.errors import printable
from dcp_hf.pieces import Shape, Stored
from dcp_hf.storage.checkpoint import Checkpoint


@dataclass
class Difference:
    shapes: tuple[Shape, Shape]
    dtypes: tuple[str, str]
    # Both are None if the shapes differ.
    differing_elements: int | None = None
    # "NaN" and "Infinity" are strings, since JSON has no such numbers.
    max_abs_diff: float | str | None = None


@dataclass
class Comparison:
    a: str
    b: str
    equal: int = 0
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    different: dict[str, Difference] = field(default_factory=dict)
    # What could not be read, and so was not compared.
    problems: list[str] = field(default_factory=list)

    @property
    def identical(self) -> bool:
        return not (self.only_in_a or self.only_in_b or self.different or self.problems)


def compare(a: Checkpoint, b: Checkpoint) -> Comparison:
    """Raises only if there is nothing at a checkpoint's path. Damage goes into `problems`."""
    found = Comparison(str(a.source.path), str(b.source.path))
    problems: dict[str, None] = {}
    names = []
    for checkpoint in (a, b):
        with noting(problems):
            names.append(set(checkpoint.names))
    if not problems:
        in_a, in_b = names
        found.only_in_a, found.only_in_b = sorted(in_a - in_b), sorted(in_b - in_a)
        for checkpoint in (a, b):
            checkpoint.expect(in_a & in_b)
        for name in sorted(in_a & in_b):
            with noting(problems):
                if difference := _difference(a, b, name):
                    found.different[name] = difference
                else:
                    found.equal += 1
    found.problems = list(problems)
    return found


def render(found: Comparison) -> str:
    lines = facts([("A", found.a), ("B", found.b), ("Equal", f"{found.equal:,} tensors")])
    lines += section("Only in A", list(map(printable, found.only_in_a)))
    lines += section("Only in B", list(map(printable, found.only_in_b)))
    different = [f"{printable(name)}: {_described(each)}" for name, each in found.different.items()]
    lines += section("Different", different)
    lines += section("Problems", found.problems)
    return "\n".join([*lines, "", "No differences found."] if found.identical else lines)


def _difference(a: Checkpoint, b: Checkpoint, name: str) -> Difference | None:
    first, second = a.info(name), b.info(name)
    found = Difference(
        (first.shape, second.shape), (dtype_name(first.dtype), dtype_name(second.dtype))
    )
    if first.shape == second.shape:
        found.differing_elements, largest = _distance(a, b, name)
        found.max_abs_diff = largest if math.isfinite(largest) else json.dumps(largest)
    return found if first != second or found.differing_elements else None


def _distance(a: Checkpoint, b: Checkpoint, name: str) -> Distance:
    stored = Stored(name, a.info(name).shape)
    elements = range(math.prod(stored.shape))
    length = SCAN_TILE_BYTES // max(side.info(name).dtype.itemsize for side in (a, b))
    first, second = (
        TensorReader(side, SCAN_TILE_BYTES).tiles(stored, side.info(name).dtype, elements, length)
        for side in (a, b)
    )
    return distance(zip(first, second, strict=True))


def _described(difference: Difference) -> str:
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
