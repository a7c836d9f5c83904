"""This module decides which files of a folder are the checkpoint, as transformers does."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from dcp_hf.errors import Error, listing
from dcp_hf.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from dcp_hf.storage.files import StorePath, read_json
from dcp_hf.storage.header import check_count

CONFIG = "config.json"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# The name of a save's hidden folder starts with this.
WORKSPACE = ".dcp-hf-"
# A conversion to another layout has its own hidden folder, and a file that describes its output.
CONVERSION_WORKSPACE = ".converting-"
LAYOUT_MANIFEST = "dcp_hf_layout.json"
# This is the weight map of a folder in which a first save is under way. The file is never made.
UNFINISHED = {"save-not-finished": "save-not-finished.safetensors"}

MAX_CONFIG_BYTES = 20_000_000
# An index of 300,000 tensors takes about 30 MB.
MAX_INDEX_BYTES = 200_000_000
# This is Linux's limit. Past it, even asking whether a file exists raises.
_MAX_NAME_BYTES = 255

_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
# In a store without renames, a save writes each shard under such a name from the start.
_RANDOMLY_NAMED = re.compile(r"model-[0-9a-f]{8}-[0-9]+-of-[0-9]+\.safetensors")
_NUMBERED = re.compile(r"(?!shard-)(.*-)([0-9]{5})(-of-([0-9]{5})\.safetensors)")


class NoWeights(Error):
    """`NoWeights` means that a folder has no safetensors. It may have a config and a tokenizer."""


def encode_json(content: Mapping[str, Any]) -> bytes:
    """Encodes a config or an index as it is written to a file."""
    if not (content.get("weight_map") and list(content) == ["metadata", "weight_map"]):
        return (json.dumps(content, indent=2) + "\n").encode()
    # With `indent`, Python 3.11 encodes in Python code. These separators give the same text.
    files = json.dumps(content["weight_map"], separators=(",\n    ", ": "))[1:-1]
    head = json.dumps({"metadata": content["metadata"]}, indent=2).removesuffix("\n}")
    return f'{head},\n  "weight_map": {{\n    {files}\n  }}\n}}\n'.encode()


def limit_of(name: str) -> int:
    """Returns the largest size that is accepted for a config or an index of this name."""
    return MAX_CONFIG_BYTES if name == CONFIG else MAX_INDEX_BYTES


def read_config(folder: StorePath, name: str = CONFIG) -> dict[str, Any]:
    """Reads a JSON file in the folder. The result is empty if there is no such file."""
    path = folder / name
    return read_json(path, MAX_CONFIG_BYTES) if path.is_listed() else {}


def choose_files(folder: StorePath, config: Mapping[str, Any]) -> list[StorePath]:
    """Returns one index, or the safetensors files whose headers together list the tensors."""
    if (named := config.get("transformers_weights")) is not None:
        return [inside(folder, named, folder / CONFIG)]
    for name in (SINGLE, INDEX):
        if (folder / name).is_listed():
            return [folder / name]

    try:
        everything: list[StorePath] = sorted(folder.iterdir())
    except OSError as cause:
        raise Error(f"{folder} cannot be listed ({cause.strerror}): check the folder.") from None
    present = [path for path in everything if not path.name.startswith(".")]
    indexes = [path for path in present if path.name.endswith(".safetensors.index.json")]
    if len(indexes) == 1:
        return indexes
    files = [path for path in present if path.suffix == ".safetensors"]
    # Mistral's own format and a PEFT adapter may lie beside the model's shards.
    files = [f for f in files if not f.name.startswith(("consolidated", "adapter_"))] or files
    if files:
        if _is_uncommitted(files, {path.name for path in everything}):
            raise _unfinished(folder)
        _check_series(files)
        return files
    if any(path.suffix == ".distcp" for path in present):
        raise NoWeights(
            f"{folder} is a checkpoint in DCP's own format. Load it with dcp.load(state, "
            "checkpoint_id=...), or make a Hugging Face folder of it with dcp-hf convert."
        )
    if pickles := [path.name for path in present if path.suffix in _PICKLES]:
        raise NoWeights(
            f"{folder} has only pickled weights ({pickles[0]}), which are never opened because "
            "they can run code. If you trust them, convert them once: "
            "AutoModelForCausalLM.from_pretrained(folder).save_pretrained(new_folder)."
        )
    raise NoWeights(f"{folder} holds no .safetensors file: check the path.")


def read_index(
    path: StorePath, locate: Callable[[str, StorePath], StorePath] | None = None
) -> dict[str, StorePath]:
    """Returns each tensor's file, which lies beside the index unless `locate` says otherwise."""
    weight_map, files = read_weight_map(path, locate)
    return {tensor: files[name] for tensor, name in weight_map.items()}


def read_weight_map(
    path: StorePath, locate: Callable[[str, StorePath], StorePath] | None = None
) -> tuple[dict[str, str], dict[str, StorePath]]:
    """Returns the name of each tensor's file, and the file that each of those names stands for."""
    weight_map = read_json(path, MAX_INDEX_BYTES).get("weight_map")
    if weight_map == UNFINISHED:
        raise _unfinished(path.parent)
    if not isinstance(weight_map, dict) or not {*map(type, weight_map.values())} <= {str}:
        raise Error(f"{path} has no weight_map from tensor names to file names: fetch it again.")
    check_count(len(weight_map), path)
    files = {
        name: locate(name, path) if locate else inside(path.parent, name, path)
        for name in set(weight_map.values())
    }
    return weight_map, files


def check_present(index: StorePath, files: set[StorePath]) -> None:
    """Raises unless all the files that an index names are there."""
    index.pin_versions(files)
    if absent := sorted(relative(file, index.parent) for file in files if not _exists(file)):
        raise Error(listing(f"{index} names files that are not there. Fetch them:", absent))


def relative(file: StorePath, folder: StorePath) -> str:
    """Returns a file's name relative to a folder of the same store."""
    return os.path.relpath(str(file), str(folder))


def inside(folder: StorePath, name: object, named_by: StorePath) -> StorePath:
    """Returns the file in `folder` that `named_by` calls `name`, and refuses any outside it.

    Only the text is judged, because a Hub cache is made of symlinks that lead out of it.
    """
    if (
        not isinstance(name, str)
        or not name.isprintable()
        or PureWindowsPath(name).anchor
        or ".." in PureWindowsPath(name).parts
        or not PurePosixPath(name).parts
    ):
        raise Error(
            f"{named_by} names the file {name!r}, which is not inside its folder: "
            "do not trust this checkpoint."
        )
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise Error(
            f"{named_by} has a file name of over {_MAX_NAME_BYTES} bytes, {name[:40]}...: "
            "it is damaged; fetch it again."
        )
    return folder / name


def names_inside(names: object, named_by: object) -> list[str]:
    """Checks a list of file names from one of a save's own records, and returns it."""
    if not isinstance(names, list):
        raise Error(f"{named_by} is damaged: remove its folder.")
    if outside := [name for name in names if not is_relative_name(name)]:
        raise Error(
            f"{named_by} names the file {outside[0]!r}, which is not inside its folder: "
            "do not trust this checkpoint."
        )
    return [PurePosixPath(name).as_posix() for name in names]


def is_relative_name(name: object) -> bool:
    """Tells whether a file in a folder can have this name. It may hold any character."""
    if not isinstance(name, str) or name.startswith("/") or "\0" in name:
        return False
    try:
        parts = [os.fsencode(part) for part in PurePosixPath(name).parts]
    except UnicodeEncodeError:
        return False
    return bool(parts) and all(part != b".." and len(part) <= _MAX_NAME_BYTES for part in parts)


def _is_uncommitted(files: list[StorePath], names: set[str]) -> bool:
    """Tells whether weights without an index belong to a save that has not committed them."""
    if not any(name.startswith(WORKSPACE) for name in names):
        return False
    if [file.name for file in files] == [ADAPTER_WEIGHTS]:
        return ADAPTER_CONFIG not in names
    return all(_RANDOMLY_NAMED.fullmatch(file.name) for file in files)


def _unfinished(folder: StorePath) -> Error:
    return Error(
        f"{folder} holds no checkpoint yet: a save is under way there, or died before it "
        "finished. Wait for it, or use an earlier checkpoint."
    )


def _check_series(files: list[StorePath]) -> None:
    """Raises if a shard is gone. Without an index, only names like `-00001-of-00004` show that."""
    names = {file.name for file in files}
    series = {(m[1], m[3], int(m[4])) for name in names if (m := _NUMBERED.fullmatch(name))}
    for before, after, total in series:
        # Some publishers number from 0, and then the last number may be the total or one less.
        first = 0 if f"{before}00000{after}" in names else 1
        expected = (f"{before}{number:05}{after}" for number in range(first, first + total))
        if absent := [name for name in expected if name not in names]:
            heading = f"{files[0].parent} has no index, and lacks these shards. Fetch them:"
            raise Error(listing(heading, absent))


def _exists(path: StorePath) -> bool:
    # `Path.exists` raises if access is denied.
    return os.path.exists(path.local) if path.local else path.exists()  # noqa: PTH110
