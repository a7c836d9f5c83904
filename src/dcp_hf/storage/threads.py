"""Shares work out among threads."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Job = TypeVar("_Job")


def share_out(jobs: Iterable[_Job], work: Callable[[Iterator[_Job]], object], threads: int) -> None:
    """Each thread, the caller's too, runs `work` on the jobs it gets. A failure stops them all."""
    pending, lock, stop = iter(jobs), threading.Lock(), threading.Event()

    def take() -> _Job | None:
        with lock:
            return None if stop.is_set() else next(pending, None)

    def run() -> None:
        try:
            work(iter(take, None))
        except BaseException:
            stop.set()
            raise

    with ThreadPoolExecutor(threads, "dcp-hf") as pool:
        running = [pool.submit(run) for _ in range(threads - 1)]
        run()
        for helper in running:
            helper.result()
