"""This module defines `Report`, which tells the caller what one rank has done."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Report:
    """A `Report` describes one rank's load or save. It is `reader.report` or `writer.report`.

    Tensors are listed by their Hugging Face names, in sorted order.

    Attributes:
        bytes_needed: The stored size of this rank's shards, or of those that it had to save.
        bytes_moved: The tensor bytes that were written or read. Reads include the short gaps that
            were read through, and the rest of the checksums' blocks at the edges of a shard.
        bytes_received: The bytes that other ranks sent to this one, in a load with `share=`.
        bytes_staged: The part of `bytes_needed` that passed through a buffer as it was loaded, or
            through the store as it was saved.
        requests: The number of read or write calls for tensor bytes.
        seconds: The time from the start of the call to this rank's last byte.
        missing: The tensors that were allowed to be absent from a load, and kept their values.
        unused: After a load, the tensors that no rank loaded, or None if not every rank took part.
            After a save, the tensors that it dropped.
        carried: The tensors that a save copied from its source.
        inexact: The tensors that went through a step which may round.
        unverified: After a load, the stored tensors of which this rank took bytes that no checksum
            was checked for. Without checksums these are all that it uses. It is None otherwise.
    """

    bytes_needed: int
    bytes_moved: int
    bytes_received: int = 0
    bytes_staged: int
    requests: int
    seconds: float
    missing: list[str]
    unused: list[str] | None
    inexact: list[str]
    carried: list[str] = field(default_factory=list)
    unverified: list[str] | None = None
