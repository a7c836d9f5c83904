"""This module gathers the public names, which `dcp_hf` imports when the first is used."""

import dcp_hf.extend as extend
import dcp_hf.megatron as megatron
from dcp_hf.conversion.api import convert
from dcp_hf.dcp.load_planner import HFLoadPlanner
from dcp_hf.dcp.reader import HFReader
from dcp_hf.dcp.save_planner import HFSavePlanner
from dcp_hf.dcp.writer import HFWriter
from dcp_hf.engine.report import Report
from dcp_hf.errors import Error
from dcp_hf.layouts.live import rank_layout
from dcp_hf.sync.export import export_weights
from dcp_hf.sync.resharder import Resharder
from dcp_hf.training.checkpointer import Checkpointer

__all__ = [
    "Checkpointer",
    "Error",
    "HFLoadPlanner",
    "HFReader",
    "HFSavePlanner",
    "HFWriter",
    "Report",
    "Resharder",
    "convert",
    "export_weights",
    "extend",
    "megatron",
    "rank_layout",
]
