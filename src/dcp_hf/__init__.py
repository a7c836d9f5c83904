"""Hugging Face safetensors as a storage backend of `torch.distributed.checkpoint`.

    dcp.load(model.state_dict(), storage_reader=HFReader(path))
    dcp.load(dcp_hf.megatron.state_dict(model), storage_reader=HFReader(path))

Each rank works out its own shards from metadata and reads only those bytes.
"""

from dcp_hf import megatron
from dcp_hf.errors import Error
from dcp_hf.planners.load import HFLoadPlanner
from dcp_hf.storage.reader import HFReader
from dcp_hf.storage.report import Report

__all__ = ["Error", "HFLoadPlanner", "HFReader", "Report", "megatron"]
