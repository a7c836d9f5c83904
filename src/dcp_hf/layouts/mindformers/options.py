"""This module has the options of MindFormers' layout."""

from dataclasses import dataclass

from dcp_hf.layouts.options import Options, option

GROUPED, UNGROUPED, INFERENCE = VARIANTS = ("grouped", "ungrouped", "inference")
CKPT = "checkpoints.ckpt"


@dataclass(frozen=True)
class MindFormersOptions(Options):
    """These options choose one of MindFormers' arrangements of the tensors, and a file format."""

    variant: str = option(GROUPED, "grouped (the default) or ungrouped training, or inference")
    ckpt: bool = option(False, f"write one {CKPT} in place of safetensors")
