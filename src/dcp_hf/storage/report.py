"""What one rank did."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Report:
    """`reader.report` after a load. Names are the checkpoint's, sorted.

    Attributes:
        bytes_needed: The stored size of this rank's shards.
        bytes_moved: Tensor bytes read from files, with the short gaps that were read through.
        bytes_staged: The part of `bytes_needed` that passed through a buffer on its way.
        requests: Read calls for tensor bytes.
        seconds: From the start of the load to this rank's last byte.
        missing: Tensors that were allowed to be absent, and kept their values.
        unused: Tensors that no rank loaded; None if not every rank took part.
        carried: Tensors copied from another checkpoint. A load carries none.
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
