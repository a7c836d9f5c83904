"""This module defines the manifest, a file by which a conversion can be reversed or replaced."""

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
    """A `Manifest` is the content of `dcp_hf_layout.json`, with one field for each key."""

    layout: str
    options: Mapping[str, Any]
    shard_size: int
    # Every file that the conversion wrote, with the commit marker last.
    files: list[str]
    # The config and the tensors of the Hugging Face checkpoint that the files stand for.
    config: Mapping[str, Any]
    tensors: Mapping[str, TensorInfo]
    # This says which side files are copies. Its key is "notes", and early manifests lack it.
    provenance: Mapping[str, Any] = MappingProxyType({})

    def encode(self) -> bytes:
        tensors = {
            name: f"{dtype_name(dtype)} {' '.join(map(str, shape))}"
            for name, (shape, dtype) in self.tensors.items()
        }
        fields = {**self._asdict(), "tensors": tensors, "notes": dict(self.provenance)}
        del fields["provenance"]
        return folder.encode_json({"version": _VERSION, **fields})

    @classmethod
    def decode(cls, content: bytes, where: str) -> "Manifest":
        """Parses and checks a manifest. `where` names its file in errors."""
        fields = parse_object(content, where)
        if fields.get("version") != _VERSION:
            raise Error(f"{where} is damaged, or from a newer dcp-hf: upgrade, or convert again.")
        try:
            tensors = {n: _tensor_info(*text.split()) for n, text in fields["tensors"].items()}
            if not fields["files"]:
                raise ValueError
            return cls(
                str(fields["layout"]),
                dict(fields["options"]),
                int(fields["shard_size"]),
                folder.names_inside(fields["files"], Path(where)),
                dict(fields["config"]),
                tensors,
                dict(fields.get("notes", {})),
            )
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            raise Error(
                f"{where} is damaged: convert again, or name the layout and a source."
            ) from None


def _tensor_info(dtype: str, *shape: str) -> TensorInfo:
    return TensorInfo(tuple(map(int, shape)), _DTYPES[dtype])
