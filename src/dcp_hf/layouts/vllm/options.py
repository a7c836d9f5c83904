"""This module has the options of vLLM's layout."""

from dataclasses import dataclass

from dcp_hf.errors import Error
from dcp_hf.layouts.options import Options, option, size


@dataclass(frozen=True)
class VllmOptions(Options):
    """These options say how vLLM divides a model among its ranks."""

    tp: int = size("tp")
    pp: int = size("pp")
    ep: int = size("ep")
    stage_layers: tuple[int, ...] = option((), "the number of layers on each pipeline stage")
    whole_tower: bool = option(False, "give each rank the whole vision tower")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ep not in (1, ranks := self.tp * self.replicas):
            raise Error(
                f"vLLM spreads whole experts over all ranks of a stage or over none, so ep must be "
                f"{ranks} or 1, not {self.ep}."
            )

    @property
    def replicas(self) -> int:
        """The data-parallel size. vLLM's files do not tell such ranks apart."""
        return 1
