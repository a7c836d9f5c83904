"""Hugging Face safetensors as a storage backend of `torch.distributed.checkpoint`.

    dcp.load(model.state_dict(), storage_reader=HFReader(path))
    dcp.load(dcp_hf.megatron.state_dict(model), storage_reader=HFReader(path))
    dcp.save(dcp_hf.megatron.state_dict(model), storage_writer=HFWriter(out, source=path))

Each rank works out its own shards from metadata and moves only those bytes.
"""

from dcp_hf import extend, megatron
from dcp_hf.conversion.api import convert
from dcp_hf.errors import Error
from dcp_hf.layouts.live import rank_layout
from dcp_hf.planners.load import HFLoadPlanner
from dcp_hf.planners.save import HFSavePlanner
from dcp_hf.storage.reader import HFReader
from dcp_hf.storage.report import Report
from dcp_hf.storage.writer import HFWriter
from dcp_hf.sync.export import export_weights
from dcp_hf.sync.resharder import Resharder

__all__ = [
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
