"""This module lets a check of a device's values wait, so that the host need not wait for them.

Code that checks values reduces them to a few numbers, and passes those to `check_later`. Within
`DeferredChecks.collecting`, the numbers stay on the device and are read back many at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from dcp_hf.errors import Error

# Each number takes a block of the device's allocator, which is 512 bytes on CUDA.
_MAX_PENDING = 1024

_collecting: "ContextVar[DeferredChecks | None]" = ContextVar("deferred_checks", default=None)


class DeferredChecks:
    """`DeferredChecks` holds checks whose numbers are computed on one stream of a device."""

    def __init__(self) -> None:
        self._pending: list[tuple[Callable[..., object], tuple[torch.Tensor, ...]]] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Defers this thread's checks. Whoever enters it has to call `run` in the end."""
        token = _collecting.set(self)
        try:
            yield
        finally:
            _collecting.reset(token)

    def add(self, check: Callable[..., object], numbers: tuple[torch.Tensor, ...]) -> None:
        """Defers a check, and runs all that are pending if they have become too many."""
        self._pending.append((check, numbers))
        if len(self._pending) >= _MAX_PENDING:
            self.run()

    def run(self) -> None:
        """Runs the pending checks, with one read-back for each dtype. Their stream is current."""
        pending, self._pending = self._pending, []
        by_kind: defaultdict[object, list[torch.Tensor]] = defaultdict(list)
        for _, numbers in pending:
            for number in numbers:
                by_kind[number.device, number.dtype].append(number)
        read = {kind: iter(torch.stack(same).tolist()) for kind, same in by_kind.items()}
        for check, numbers in pending:
            check(*(next(read[number.device, number.dtype]) for number in numbers))


def check_later(check: Callable[..., object], *numbers: torch.Tensor) -> None:
    """Calls `check` with the Python values of 0-d tensors: at once, unless checks are deferred."""
    if numbers[0].is_cpu or (deferred := _collecting.get()) is None:
        check(*(number.item() for number in numbers))
    else:
        deferred.add(check, numbers)


def require(holds: torch.Tensor, message: str) -> None:
    """Raises an `Error` unless all of `holds` are true: at once, unless checks are deferred."""

    def check(held: bool) -> None:
        if not held:
            raise Error(message)

    check_later(check, holds.all())
