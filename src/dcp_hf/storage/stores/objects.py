"""This module has what S3, GCS and Azure share: conditional writes, and files made of parts."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from typing import TypeVar

from dcp_hf.errors import Error
from dcp_hf.storage.faults import Interrupted
from dcp_hf.storage.stores.connection import Connection
from dcp_hf.storage.stores.generic import FsspecStore
from dcp_hf.storage.stores.store import REQUESTS, Abilities, Blocks, Needs, PartSizes
from dcp_hf.storage.threads import share_out, thread_pool

_Result = TypeVar("_Result")

# This is S3's limit. GCS has none, but a smaller part would cost more in requests than it saves.
MIN_PART = 5 << 20
# Larger parts upload no faster, and a connection carries about 85 MB/s.
_BEST_PART = 16 << 20
_MAX_IN_FLIGHT = 16
# Clients notice silence only once a body is sent, so an upload also has a deadline. It allows for
# the client's own retries, and for a link as slow as this.
GRACE_SECONDS = 90
_SLOWEST_BYTES_PER_SECOND = 100_000


def part_sizes(budget: int) -> PartSizes:
    """Returns the sizes of parts for a save with this memory budget."""
    return PartSizes(MIN_PART, max(MIN_PART, min(_BEST_PART, budget // 32)))


class ObjectStore(FsspecStore):
    """An `ObjectStore` lets any rank send a part of an upload that another has begun."""

    lists_versions = True
    conditional_writes = True
    concurrency = REQUESTS
    part_sizes: PartSizes

    def __init__(self, connection: Connection, budget: int | None = None) -> None:
        super().__init__(connection, budget)
        uniform = bool(getattr(self._filesystem, "fixed_upload_size", False))
        self.part_sizes = part_sizes(budget or 0)._replace(uniform=uniform)
        # Besides its own buffer, a part takes memory as staged chunks, and twice in the client.
        self.in_flight = max(1, min(_MAX_IN_FLIGHT, (budget or 0) // (4 * self.part_sizes.best)))

    def probe(self, folder: str, *, several_hosts: bool) -> Abilities:
        return Abilities(replaces=True)

    @contextmanager
    def preflight(self, scratch: str, needs: Needs) -> Iterator[None]:
        tests = self._preflight_tests(scratch, needs)
        with thread_pool(1) as pool:
            outcome = pool.submit(self.together, *tests)
            # Where requests are not to overlap, the tests come first.
            if self.concurrency == 1:
                outcome.exception()
            yield
        # A later save may have removed the workspace, which this one will notice by itself.
        with suppress(FileNotFoundError):
            outcome.result()

    def create(self, name: str, size: int, blocks: Blocks) -> None:
        if size > self.part_sizes.best:
            self.stream(name, size, blocks)
        else:
            self.swap(name, b"".join(regrouped(blocks(), self.part_sizes.best)), None)

    def swap(self, name: str, content: bytes, version: str | None) -> str | None:
        try:
            return self._swap(name, content, version)
        except (FileExistsError, FileNotFoundError):
            # If only the response was lost, the retry has failed against the first try's write.
            entry = self.entry(name)
            if entry and self.read(name) == content:
                return entry.version
            if entry or version:
                raise FileExistsError(name) from None
            raise

    @abstractmethod
    def _swap(self, name: str, content: bytes, version: str | None) -> str:
        """Sends the conditional write that `swap` describes, and returns the new version."""

    def _preflight_tests(self, scratch: str, needs: Needs) -> Sequence[Callable[[], None]]:
        """Returns the tests that `preflight` runs. Each raises `Error` if a need is not met."""
        return ()

    def _permission_tests(
        self, scratch: str, *, read: str | None, delete: str | None
    ) -> Sequence[Callable[[], None]]:
        """Returns tests that each try one permission on an empty object in `scratch`.

        Args:
            read: What the store calls the permission to read, or None if it is not needed.
            delete: The same for the permission to delete.
        """

        def test(verb: str, use: Callable[[str], object], permission: str) -> None:
            self.put(name := f"{scratch}/may-{verb}", b"")
            try:
                with suppress(FileNotFoundError):
                    use(name)
            except PermissionError as cause:
                raise Error(
                    f"{self.label} may be written, but this save must also {verb} there "
                    f"({cause.strerror}): allow {permission}."
                ) from None

        uses = (("read", self.read, read), ("delete", self.remove, delete))
        return [
            partial(test, verb, use, permission) for verb, use, permission in uses if permission
        ]

    def _upload_in_parts(
        self, name: str, pieces: Iterable[bytearray], finish: Callable[[str, Sequence[str]], None]
    ) -> None:
        """Uploads a file from this rank alone, and aborts the upload if anything fails.

        `finish` is given the upload and its receipts, and joins the parts.
        """
        upload, receipts = self.begin_upload(name, ""), {}

        def send(parts: Iterator[tuple[int, bytearray]]) -> None:
            for number, data in parts:
                receipts[number] = self.put_part(name, upload, number, BytesIO(data))

        try:
            share_out(enumerate(pieces, 1), send, self.in_flight)
            finish(upload, [receipts[number] for number in sorted(receipts)])
        except BaseException:
            with suppress(OSError):
                self.abort(name, upload)
            raise

    def _sending(self, call: Callable[[], _Result]) -> _Result:
        """Calls `call` as `retrying` does, and also repeats it if it runs past its deadline."""

        def attempt() -> _Result:
            try:
                return call()
            except TimeoutError:
                raise Interrupted("the request has stalled") from None

        return self.retrying(attempt)


def deadline(size: int = _BEST_PART) -> float:
    """Returns the seconds after which a request that uploads `size` bytes counts as stalled."""
    return GRACE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND


def regrouped(blocks: Iterable[bytes | memoryview], size: int) -> Iterator[bytearray]:
    """Yields the same bytes in pieces of `size`. The last piece may be shorter."""
    piece = bytearray()
    for block in blocks:
        rest = memoryview(block)
        while len(piece) + len(rest) >= size:
            taken = size - len(piece)
            piece += rest[:taken]
            yield piece
            piece, rest = bytearray(), rest[taken:]
        piece += rest
    if piece:
        yield piece
