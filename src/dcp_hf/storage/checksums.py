"""This module defines the file in which a save records the CRC-32 of every header and tensor.

    {"version": 1, "crc32": {"<file>": {"header": 123, "tensors": {"<name>": 456}}}}

A header's sum covers the file up to its first tensor. The index names this file in its metadata,
so sums never outlive the weights that they describe: another tool's index does not name them.
"""

import json
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dcp_hf.catalog import TensorInfo
from dcp_hf.errors import Error
from dcp_hf.storage import folder
from dcp_hf.storage.files import StorePath, read_json
from dcp_hf.storage.header import Chunk, encode_header

VERSION = 1
# Under this key, the index's metadata names the checksum file.
KEY = "dcp_hf_checksums"
_REMEDY = (
    "If the checkpoint is damaged, restore it from another copy. If it was edited on purpose, "
    "delete its model*.checksums.json, or read it with HFReader(path, verify=False)."
)


class FileSums(NamedTuple):
    """A `FileSums` holds the CRC-32 of a weight file's header, and of each tensor by name."""

    header: int
    tensors: dict[str, int]


def encode(files: Mapping[str, FileSums], provenance: Mapping[str, object]) -> bytes:
    """Returns the content of the checksum file. `provenance` has further top-level keys."""
    sums = {file: file_sums._asdict() for file, file_sums in files.items()}
    return json.dumps(
        {"version": VERSION, "crc32": sums, **provenance}, separators=(",", ":")
    ).encode()


def read(
    path: StorePath, locate: Callable[[str, StorePath], StorePath]
) -> dict[StorePath, FileSums]:
    """Reads the sums of each weight file, which `locate` finds by its name."""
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
        locate(file, path): FileSums(entry["header"], entry["tensors"])
        for file, entry in files.items()
    }


def check_header(file: StorePath, header: Mapping[str, Chunk], sums: FileSums) -> None:
    """Raises if a tensor's dtype or shape has changed, which the sum of its bytes does not show.

    The header is encoded anew, as a save would, so that a file passes if another tool has merely
    written it again. One that has gained or lost tensors is left to the sums of those that remain.
    """
    if header.keys() != sums.tensors.keys() or not header:
        return
    tensors = {name: TensorInfo(header[name].shape, header[name].dtype) for name in sums.tensors}
    if zlib.crc32(encode_header(tensors)) == sums.header:
        return
    # Whatever has rewritten the checksum file may have put its keys in another order.
    length = min(chunk.position for chunk in header.values())
    with file.open_ranges(length) as (read_range, _):
        if zlib.crc32(read_range(0, length)) != sums.header:
            raise Error(
                f"{file}: the dtypes and shapes in the header do not match the checksum that was "
                f"saved with it.\n{_REMEDY}"
            )


def damaged(file: object, name: str) -> Error:
    """Returns the error for a tensor whose bytes do not match their checksum."""
    return Error(f"{file}: {name!r} does not match the checksum that was saved with it.\n{_REMEDY}")


def _well_formed(entry: Any) -> bool:
    return (
        isinstance(entry, dict)
        and isinstance(tensors := entry.get("tensors"), dict)
        and {*map(type, tensors.values()), type(entry.get("header"))} == {int}
    )
