"""Shares work out among threads."""

import ctypes
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

from dcp_hf.storage import outages

_Job = TypeVar("_Job")
# Unlike torch.set_num_threads, it concerns only the thread that calls it. torch has loaded OpenMP
# into the process, if it uses it.
_set_openmp_threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", int)


@contextmanager
def thread_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Gives a pool that is joined on exit. After Ctrl-C, its threads do not wait out an outage."""
    with ThreadPoolExecutor(threads, "dcp-hf") as pool:
        try:
            yield pool
        except KeyboardInterrupt:
            outages.stop_waiting()
            raise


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

    with thread_pool(threads) as pool:
        try:
            running = [pool.submit(run) for _ in range(threads - 1)]
            run()
            for helper in running:
                helper.result()
        finally:
            # Ctrl-C may also come while the threads are being started.
            stop.set()


@contextmanager
def one_core() -> Iterator[None]:
    """Keeps this thread's torch operations from taking the cores of the threads beside it."""
    threads = torch.get_num_threads()
    _set_openmp_threads(1)
    try:
        yield
    finally:
        _set_openmp_threads(threads)
