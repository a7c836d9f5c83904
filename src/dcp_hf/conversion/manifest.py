"""The record that a conversion leaves beside its files, from which it can be undone or replaced."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from dcp_hf.catalog import TensorInfo, dtype_name
from dcp_hf.errors import Error
from dcp_hf.storage import folder
from dcp_hf.storage.files import parse_object
from dcp_hf.storage.header import DTYPES

NAME = folder.LAYOUT_MANIFEST
_VERSION = 1
_DTYPES = {dtype_name(dtype): dtype for dtype in DTYPES.values()}


class Manifest(NamedTuple):
    layout: str
    options: Mapping[str, Any]
    shard_size: int
    # Every file that the conversion wrote.
    files: list[str]
    # The Hugging Face checkpoint that they stand for.
    config: Mapping[str, Any]
    tensors: Mapping[str, TensorInfo]
    # Which side files are copies, as a save notes it. Early manifests lack it.
    notes: Mapping[str, Any] = MappingProxyType({})

    def encode(self) -> bytes:
        tensors = {
            n: f"{dtype_name(dtype)} {' '.join(map(str, shape))}"
            for n, (shape, dtype) in self.tensors.items()
        }
        fields = {**self._asdict(), "tensors": tensors, "notes": dict(self.notes)}
        return folder.encode_json({"version": _VERSION, **fields})

    @classmethod
    def decode(cls, content: bytes, where: str) -> "Manifest":
        found = parse_object(content, where)
        if found.get("version") != _VERSION:
            raise Error(f"{where} is damaged, or from a newer dcp-hf: upgrade, or convert again.")
        try:
            tensors = {name: _info(*text.split()) for name, text in found["tensors"].items()}
            if not found["files"]:
                raise ValueError
            return cls(
                str(found["layout"]),
                dict(found["options"]),
                int(found["shard_size"]),
                folder.names_inside(found["files"], Path(where)),
                dict(found["config"]),
                tensors,
                dict(found.get("notes", {})),
            )
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            raise Error(
                f"{where} is damaged: convert again, or name the layout and a source."
            ) from None


def _info(dtype: str, *shape: str) -> TensorInfo:
    return TensorInfo(tuple(map(int, shape)), _DTYPES[dtype])
