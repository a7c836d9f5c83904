"""What one rank did."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Report:
    """`reader.report` after a load, or `writer.report` after a save. Names are HF's, sorted.

    Attributes:
        bytes_needed: The stored size of this rank's shards, or of those that it had to save.
        bytes_moved: Tensor bytes read, with the short gaps that were read through; or written.
        bytes_staged: The part of `bytes_needed` that passed through a buffer as it was loaded, or
            through the store as it was saved.
        requests: Read or write calls for tensor bytes.
        seconds: From the start of the call to this rank's last byte.
        missing: Tensors that were allowed to be absent from a load, and kept their values.
        unused: Tensors that no rank loaded, or None if not every rank took part; or those that a
            save dropped.
        carried: Tensors that a save copied from its source.
        inexact: Tensors that went through a step which may round.
    """

    bytes_needed: int
    bytes_moved: int
    bytes_staged: int
    requests: int
    seconds: float
    missing: list[str]
    unused: list[str] | None
    inexact: list[str]
    carried: list[str] = field(default_factory=list)
