"""dcp-hf makes Hugging Face safetensors a storage backend of `torch.distributed.checkpoint`.

    dcp.load(model.state_dict(), storage_reader=HFReader(path))
    dcp.load(dcp_hf.megatron.state_dict(model), storage_reader=HFReader(path))
    dcp.save(dcp_hf.megatron.state_dict(model), storage_writer=HFWriter(out, source=path))

Each rank works out its own shards from metadata and moves only those bytes.
CONTRIBUTING.md has a map of the source, and follows one tensor through a load and a save.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from dcp_hf.requirements import check_version

__version__ = "0.1.0"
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

# The imports wait until a name is used, so that `dcp-hf --help` does not wait seconds for torch.
if TYPE_CHECKING:
    from dcp_hf._api import (
        Checkpointer,
        Error,
        HFLoadPlanner,
        HFReader,
        HFSavePlanner,
        HFWriter,
        Report,
        Resharder,
        convert,
        export_weights,
        extend,
        megatron,
        rank_layout,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        check_version("torch")
        api = import_module("dcp_hf._api")
        globals().update({each: getattr(api, each) for each in __all__})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
