"""This module has the options that a MindSpeed model was built with, and its stages' layers."""

from bisect import bisect_left
from dataclasses import dataclass

from dcp_hf.errors import Error
from dcp_hf.layouts.options import MAX_SIZE, Options, option, size, stages

# This is many times the largest vocabulary.
_MAX_ROWS = 1 << 24


@dataclass(frozen=True)
class MindSpeedOptions(Options):
    """These options mirror the MindSpeed arguments that change a rank's tensors."""

    tp: int = size("tp")
    pp: int = size("pp")
    vpp: int = size("vpp")
    ep: int = size("ep")
    stage_layers: tuple[int, ...] = option((), "the number of layers on each pipeline stage")
    tower_layers: tuple[int, ...] = option((), "the number of vision layers on each stage")
    noop_layers: tuple[int, ...] = option((), "the slots, among all layers', that have no weights")
    dualpipe: bool = option(False, "place two virtual stages as the DualPipeV schedule does")
    moe_tp_extend_ep: bool | None = option(None, "spread whole experts over the TP ranks too")
    moe_grouped_gemm: bool = option(False, "join a rank's experts in weight1 and weight2")
    mla_mm_split: bool = option(False, "split latent attention's up-projections in two")
    mtp: bool = option(False, "keep the MTP layers")
    padded_vocab: int | None = option(None, "the embedding's rows, on all TP ranks together")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tp * self.pp * self.ep > MAX_SIZE:
            raise Error(f"tp * pp * ep must be at most {MAX_SIZE:,}: choose smaller sizes.")
        if self.padded_vocab is not None and not 1 <= self.padded_vocab <= _MAX_ROWS:
            raise Error(f"padded_vocab must be from 1 to {_MAX_ROWS:,}, not {self.padded_vocab}.")
        if self.vpp > 1 and (self.pp == 1 or self.stage_layers or self.tower_layers):
            raise Error("vpp needs a pp over 1, and goes with no stage_layers or tower_layers.")
        if self.dualpipe and self.vpp != 2:
            raise Error("DualPipeV has two virtual stages on each rank: give vpp=2.")

    def block(self, stage: int, chunk: int) -> int:
        """Returns the index, in the whole model, of a pipeline rank's virtual stage."""
        return 2 * self.pp - 1 - stage if self.dualpipe and chunk else chunk * self.pp + stage

    def blocks(self, layers: int) -> list[dict[int, int]]:
        """Returns each stage's layers by their local numbers, which skip the no-op slots."""
        slots, count = layers + len(self.noop_layers), self.pp * self.vpp
        empty = sorted(set(self.noop_layers).intersection(range(slots)))
        if len(empty) != len(self.noop_layers):
            raise Error(
                f"noop_layers must be distinct slots from 0 to {slots - 1}, since they count "
                f"besides the model's {layers} layers, not {list(self.noop_layers)}."
            )
        if slots % count and not self.stage_layers:
            raise Error(
                f"{slots} layers do not fill {count} stages evenly: give noop_layers or "
                "stage_layers, or choose another pp."
            )
        counts = self.stage_layers or [slots // count] * count
        return [
            {
                local: slot - bisect_left(empty, slot)
                for local, slot in enumerate(span)
                if slot not in empty
            }
            for span in stages(counts, count, slots, "stage_layers")
        ]
