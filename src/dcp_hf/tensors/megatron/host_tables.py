"""This module makes a local tensor of the n-gram table that mcore-bridge keeps in host memory.

By default its Qwen4 has each tensor-parallel rank's rows in a plain attribute, which no state dict
includes. The module refuses to run until it is told that they have been filled.
"""

from dataclasses import dataclass
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.pieces import Window
from dcp_hf.tensors.local import LocalTensor, Shard
from dcp_hf.tensors.megatron.owners import Owner

# The module has this buffer too, whose key gives the table's.
_NEIGHBOR = "layer_multipliers"
_TABLE, _IS_FILLED = "host_table", "_host_table_loaded"


def host_table_beside(key: str, owner: Owner) -> tuple[str, Owner] | None:
    """Returns the key and the owner of a host table, if this entry is its module's first buffer."""
    if owner.attribute != _NEIGHBOR or not hasattr(owner.module, _TABLE):
        return None
    return key.removesuffix(_NEIGHBOR) + "ngram_embedding.weight", Owner(owner.module, _TABLE)


def check_filled(key: str, owner: Owner) -> None:
    """Raises if the owner's host table has never been given values."""
    if not getattr(owner.module, _IS_FILLED):
        raise Error(f"{key} is in host memory and has no values yet: load the model first.")


@dataclass(frozen=True, eq=False, kw_only=True)
class HostTable(LocalTensor):
    """A `HostTable` is one rank's rows of the table, which `module` holds."""

    module: Any

    @classmethod
    def of(cls, key: str, module: Any) -> "HostTable":
        rows = getattr(module, _TABLE)
        windows = Window.box((module.vocab_start, 0), tuple(rows.shape), rows.stride(), 0)
        shard = Shard(key, (module.padded_vocab_size, rows.shape[1]), windows)
        return cls(key, rows, [shard], rows, module=module)

    def flush(self) -> None:
        setattr(self.module, _IS_FILLED, True)
