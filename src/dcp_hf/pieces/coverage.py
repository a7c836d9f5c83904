"""This module proves that strided views tile another view, without visiting their elements.

A view is the polynomial with one term x^address per element:

    x^offset * product over its axes of (1 - x^(count * stride)) / (1 - x^stride)

Views tile a whole exactly when their polynomials add up to its polynomial. Multiplying through by
the denominators leaves a few terms per view, which either cancel or do not.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class View(NamedTuple):
    """A `View` is a strided set of addresses in a buffer, counted in elements.

    Each of `axes` is a pair `(count, stride)`. The addresses are `offset + sum(index * stride)`,
    with one index below each count. Columns 2 and 3 of a contiguous 3 x 8 matrix are `View(2, ((3,
    8), (2, 1)))`.
    """

    offset: int
    axes: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, shape: Iterable[int], strides: Iterable[int], offset: int = 0) -> "View":
        """Returns the view of a tensor with this shape, strides and storage offset."""
        return cls(offset, tuple(zip(shape, strides, strict=True)))

    def merged(self) -> "View":
        """Returns the same addresses over the fewest axes, with the innermost axis first."""
        axes: list[tuple[int, int]] = []
        for count, stride in sorted(self.axes, key=lambda axis: axis[1]):
            if axes and axes[-1][0] * axes[-1][1] == stride:
                axes[-1] = (axes[-1][0] * count, axes[-1][1])
            elif count != 1:
                axes.append((count, stride))
        return View(self.offset, tuple(axes))

    @property
    def numel(self) -> int:
        axes = self.axes
        return axes[0][0] if len(axes) == 1 else math.prod(count for count, _ in axes)

    @property
    def last(self) -> int:
        """The highest address in the view."""
        last = self.offset
        for count, stride in self.axes:
            last += (count - 1) * stride
        return last

    @property
    def empty(self) -> bool:
        return any(count == 0 for count, _ in self.axes)


def covers_once(parts: Iterable[View], whole: View) -> bool:
    """Returns whether `parts` hold every address of `whole` exactly once, and no other address."""
    signed = [(view.merged(), 1) for view in parts if not view.empty]
    if not whole.empty:
        signed.append((whole.merged(), -1))
    # A stride of zero repeats an address.
    if any(stride == 0 for view, _ in signed for _, stride in view.axes):
        return False
    # The usual case is a single part that equals the whole.
    if len(signed) == 2 and signed[0][0] == signed[1][0]:
        return signed[0][1] != signed[1][1]

    denominator: Counter[int] = Counter()
    for axes in {view.axes for view, _ in signed}:
        denominator |= Counter(stride for _, stride in axes)

    numerators: dict[tuple[tuple[int, int], ...], dict[int, int]] = {}
    total: defaultdict[int, int] = defaultdict(int)
    for (offset, axes), sign in signed:
        if axes not in numerators:
            others = denominator - Counter(stride for _, stride in axes)
            numerators[axes] = _expand([*(n * stride for n, stride in axes), *others.elements()])
        for power, coefficient in numerators[axes].items():
            total[offset + power] += sign * coefficient
    return not any(total.values())


def _expand(powers: Iterable[int]) -> dict[int, int]:
    """Returns the coefficients, by exponent, of the product of all `1 - x^power`."""
    terms = Counter({0: 1})
    for power in powers:
        terms.subtract({exponent + power: value for exponent, value in terms.items()})
    return terms
