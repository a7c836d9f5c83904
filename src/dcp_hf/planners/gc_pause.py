"""This module keeps Python's cycle collector out of planning."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses the cycle collector.

    A plan has up to millions of tuples and no cycles, and searching them would double its time.
    """
    # Only a call that finds it running may touch it, or two threads could leave it off for good.
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
