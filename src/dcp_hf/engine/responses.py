"""This module runs a load's jobs on threads, and serves their reads from the jobs' requests.

`requests.py` plans those. A thread has at most one response open, and takes from it only what the
batch in hand needs. So a request of any length costs no more memory than a short one.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import TypeVar

from dcp_hf.engine.requests import Job, Range
from dcp_hf.storage.files import Receive, Sink
from dcp_hf.storage.threads import share_out

_Batch = TypeVar("_Batch")


class Responses(threading.local):
    """A `Responses` has, for each thread, the responses to the requests of its present job."""

    def __init__(self) -> None:
        self._streamed: deque[Range] = deque()
        self._to_hold: list[Range] = []
        self._held: list[tuple[Range, memoryview]] = []
        self._response = ExitStack()
        # This is what the open response has yet to deliver, with the function that takes it.
        self._open: tuple[Range, Receive] | None = None

    def share_out(
        self, jobs: Iterable[Job[_Batch]], work: Callable[[Iterator[_Batch]], object], threads: int
    ) -> None:
        """Works like `threads.share_out` on the jobs' batches, but gives a thread whole jobs."""
        stop = threading.Event()

        def run(taken: Iterator[Job[_Batch]]) -> None:
            with closing(self._batches(taken, stop)) as batches:
                work(batches)

        share_out(jobs, run, threads, stop)

    def read(self, wanted: Range, sink: Sink) -> list[Range]:
        """Passes pieces that include `wanted` to `sink`, and returns the requests that it made."""
        made, self._to_hold = self._to_hold, []
        # These come first, so that a thread never needs a second connection.
        self._held += ((request, _fetch_whole(request)) for request in made)
        for request, content in self._held:
            if _includes(request, wanted):
                offset = wanted.start - request.start
                sink(wanted.start, content[offset : offset + wanted.size])
                return made

        if not (self._open and _includes(self._open[0], wanted)):
            self._close()
            if not (self._streamed and _includes(self._streamed[0], wanted)):
                wanted.file.path.fetch(wanted.start, wanted.end, sink)
                return [*made, wanted]
            made.append(request := self._streamed.popleft())
            response = request.file.path.open_response(request.start, request.end)
            self._open = request, self._response.enter_context(response)
        rest, receive = self._open
        receive(wanted.end, sink)
        self._open = rest._replace(start=wanted.end), receive
        if wanted.end == rest.end:
            self._close()
        return made

    def _batches(
        self, jobs: Iterable[Job[_Batch]], stop: threading.Event
    ) -> Generator[_Batch, None, None]:
        """Yields the batches of the calling thread's jobs, until `stop` is set."""
        try:
            for job in jobs:
                self._expect(job)
                for batch in job.batches:
                    if stop.is_set():
                        return
                    yield batch
        finally:
            self._expect(Job(()))

    def _expect(self, job: Job[_Batch]) -> None:
        self._close()
        self._streamed, self._to_hold, self._held = deque(job.streamed), list(job.held), []

    def _close(self) -> None:
        if self._open:
            self._open = None
            self._response.close()


def _includes(outer: Range, inner: Range) -> bool:
    return outer.file is inner.file and outer.start <= inner.start and inner.end <= outer.end


def _fetch_whole(request: Range) -> memoryview:
    content = memoryview(bytearray(request.size))

    def keep(position: int, piece: memoryview) -> None:
        content[position - request.start :][: len(piece)] = piece

    request.file.path.fetch(request.start, request.end, keep)
    return content
