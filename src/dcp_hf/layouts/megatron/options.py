"""This module has the parallel sizes of the Megatron job that `dcp-hf plan` simulates."""

from dataclasses import dataclass

from dcp_hf.layouts.options import Options, option, size


@dataclass(frozen=True)
class ParallelSizes(Options):
    """A `ParallelSizes` describes a Megatron job. Each field is an option of `dcp-hf plan`."""

    tp: int = size("tp")
    pp: int = size("pp")
    ep: int = size("ep")
    etp: int | None = option(None, "tensor-parallel size within an expert (tp)")
    dp: int | None = option(None, "data-parallel size, with any context parallelism (the least)")
    stage_layers: tuple[int, ...] = option((), "the number of layers on each pipeline stage")
