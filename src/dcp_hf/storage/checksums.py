"""The side file in which a save records the CRC-32 of every header and tensor.

    {"version": 1, "crc32": {"<file>": {"header": 123, "tensors": {"<name>": 456}}}}

A header's sum covers the file up to its first tensor. The index names this file in its metadata,
so sums never outlive the weights that they describe: another tool's index does not name them.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from dcp_hf.errors import Error
from dcp_hf.storage import folder
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.files import read_json
from dcp_hf.storage.remote.path import AnyPath

VERSION = 1
# The key in the index's metadata.
KEY = "dcp_hf_checksums"


class FileSums(NamedTuple):
    header: int
    tensors: dict[str, int]


def encode(files: Mapping[str, FileSums], notes: Mapping[str, object]) -> bytes:
    sums = {file: each._asdict() for file, each in files.items()}
    return json.dumps({"version": VERSION, "crc32": sums, **notes}, separators=(",", ":")).encode()


def recorded(checkpoint: Checkpoint) -> dict[AnyPath, FileSums] | None:
    """The sums of each file; None for a checkpoint that was saved without any."""
    index = checkpoint.roots[0]
    if not index.name.endswith(".index.json"):
        return None
    metadata = read_json(index, folder.MAX_INDEX_BYTES).get("metadata")
    if not isinstance(metadata, dict) or KEY not in metadata:
        return None
    path = checkpoint.locate(metadata[KEY], index)
    content = read_json(path, folder.MAX_INDEX_BYTES)
    if content.get("version") != VERSION:
        raise Error(
            f"{path} has version {content.get('version')!r}, and this dcp-hf reads version "
            f"{VERSION}: upgrade it, or fetch the file again."
        )
    files = content.get("crc32")
    if not isinstance(files, dict) or not all(map(_well_formed, files.values())):
        raise Error(f"{path} is damaged: fetch it again.")
    return {
        checkpoint.locate(file, path): FileSums(each["header"], each["tensors"])
        for file, each in files.items()
    }


def _well_formed(entry: Any) -> bool:
    return (
        isinstance(entry, dict)
        and isinstance(tensors := entry.get("tensors"), dict)
        and all(type(value) is int for value in (entry.get("header"), *tensors.values()))
    )
