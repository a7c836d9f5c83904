"""This module runs work on several threads, in a way that a failure or Ctrl-C can stop."""

import ctypes
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

from dcp_hf.storage import outages

_Job = TypeVar("_Job")
# Unlike torch.set_num_threads, this affects only the calling thread. If torch uses OpenMP, it has
# already loaded it into the process. If not, this does nothing.
_set_openmp_threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", int)


@contextmanager
def thread_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Yields a pool that is joined on exit. After Ctrl-C, its threads stop waiting on outages."""
    with ThreadPoolExecutor(threads, "dcp-hf") as pool:
        try:
            yield pool
        except KeyboardInterrupt:
            outages.stop_waiting()
            raise


def share_out(
    jobs: Iterable[_Job],
    work: Callable[[Iterator[_Job]], object],
    threads: int,
    stop: threading.Event | None = None,
) -> None:
    """Calls `work` once on each of `threads` threads, of which the caller's is one.

    Each call is given an iterator that takes the next job that no other thread has taken, so it can
    keep a buffer from one job to the next. After a failure or Ctrl-C, no thread is given another
    job, and `stop` is set, so that `work` can leave a long job unfinished.
    """
    pending, lock, stop = iter(jobs), threading.Lock(), stop or threading.Event()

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
            for future in running:
                future.result()
        finally:
            # Ctrl-C may also come while the threads are being started.
            stop.set()


@contextmanager
def one_core() -> Iterator[None]:
    """Limits this thread's torch operations to one core, which leaves the rest to the others."""
    threads = torch.get_num_threads()
    _set_openmp_threads(1)
    try:
        yield
    finally:
        _set_openmp_threads(threads)
