"""This module has the parallel sizes of the job that `dcp-hf plan` simulates."""

from dataclasses import dataclass, fields

from dcp_hf.errors import Error
from dcp_hf.layouts.options import MAX_SIZE, Options, option, size


@dataclass(frozen=True)
class ParallelSizes(Options):
    """A `ParallelSizes` describes a Megatron job, or with `fsdp` a transformers model under FSDP2.

    Each field is an option of `dcp-hf plan`.
    """

    tp: int = size("tp")
    pp: int = size("pp")
    vpp: int = size("vpp")
    ep: int = size("ep")
    etp: int | None = option(None, "tensor-parallel size within an expert (tp)")
    dp: int | None = option(None, "data-parallel size, with any context parallelism (the least)")
    stage_layers: tuple[int, ...] = option((), "the layers on each stage, virtual ones included")
    mtp_layers: int = option(0, "the number of multi-token prediction layers (0)")
    fsdp: int | None = option(None, "plan a transformers model that FSDP2 shards over N ranks")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fsdp is None:
            return
        if not 1 <= self.fsdp <= MAX_SIZE:
            raise Error(f"fsdp must be from 1 to {MAX_SIZE:,}, not {self.fsdp}.")
        for field in fields(self):
            if field.name not in ("fsdp", "dp") and getattr(self, field.name) != field.default:
                raise Error(f"fsdp combines only with dp: leave out {field.name}.")
