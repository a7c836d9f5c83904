"""What object stores have in common: atomic, conditional writes, and files made of parts."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from dcp_hf.storage.faults import Interrupted
from dcp_hf.storage.stores.generic import FsspecStore
from dcp_hf.storage.stores.store import Abilities, Blocks
from dcp_hf.storage.stores.store import Needs as Needs
from dcp_hf.storage.stores.store import PartSizes as PartSizes
from dcp_hf.storage.threads import share_out
from dcp_hf.storage.urls import Remote

_Result = TypeVar("_Result")

# S3's limits. GCS has none, but a smaller part would cost it more in requests than it saves.
MIN_PART = 5 << 20
# Larger parts upload no faster, and a connection carries about 85 MB/s.
_BEST_PART = 16 << 20
_MAX_IN_FLIGHT = 16
# Clients notice silence only once a body is sent, so an upload also has a deadline. It allows for
# the client's own retries, and for a link as slow as this.
GRACE_SECONDS = 90
_SLOWEST_BYTES_PER_SECOND = 100_000


def part_sizes(budget: int) -> PartSizes:
    return PartSizes(MIN_PART, max(MIN_PART, min(_BEST_PART, budget // 32)))


class ObjectStore(FsspecStore):
    """Any rank may send a part of an upload that another has begun."""

    concurrency = 32
    conditional_writes = True
    part_sizes: PartSizes

    def __init__(self, remote: Remote, budget: int) -> None:
        super().__init__(remote)
        uniform = bool(getattr(self._filesystem, "fixed_upload_size", False))
        self.part_sizes = part_sizes(budget)._replace(uniform=uniform)
        # A part is held again as what was staged for it, and twice by the client.
        self.in_flight = max(1, min(_MAX_IN_FLIGHT, budget // (4 * self.part_sizes.best)))

    @abstractmethod
    def _swap(self, name: str, content: bytes, version: str | None) -> str: ...

    def _upload_in_parts(
        self, name: str, pieces: Iterable[bytearray], finish: Callable[[str, Sequence[str]], None]
    ) -> None:
        """Uploads a file from this rank alone, and aborts the upload if anything fails.

        `finish` is given the upload and its receipts, and joins the parts.
        """
        upload, receipts = self.begin_upload(name, ""), {}

        def send(parts: Iterator[tuple[int, bytearray]]) -> None:
            for number, data in parts:
                receipts[number] = self.put_part(name, upload, number, data)

        try:
            share_out(enumerate(pieces, 1), send, self.in_flight)
            finish(upload, [receipts[number] for number in sorted(receipts)])
        except BaseException:
            with suppress(OSError):
                self.abort(name, upload)
            raise

    def _sending(self, call: Callable[[], _Result]) -> _Result:
        """As `retrying`, and starts over if the call has run past its deadline."""

        def attempt() -> _Result:
            try:
                return call()
            except TimeoutError:
                raise Interrupted("the request has stalled") from None

        return self._remote.retrying(attempt)

    def probe(self, folder: str, *, several_hosts: bool) -> Abilities:
        return Abilities(replaces=True)

    def create(self, name: str, size: int, blocks: Blocks) -> None:
        if size > self.part_sizes.best:
            self.stream(name, size, blocks)
        else:
            self.swap(name, b"".join(regrouped(blocks(), self.part_sizes.best)), None)

    def swap(self, name: str, content: bytes, version: str | None) -> str | None:
        try:
            return self._swap(name, content, version)
        except (FileExistsError, FileNotFoundError):
            # If only the answer was lost, the retry has failed against the first try's write.
            entry = self.entry(name)
            if entry and self.read(name) == content:
                return entry.version
            if entry or version:
                raise FileExistsError(name) from None
            raise


def deadline(size: int = _BEST_PART) -> float:
    return GRACE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND


def regrouped(blocks: Iterable[bytes | memoryview], size: int) -> Iterator[bytearray]:
    """The same bytes in pieces of `size`, and then the rest."""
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
