"""This module has the manifest, which describes a step's training state. See `docs/training.md`."""

import json
import re
import zlib
from dataclasses import asdict, dataclass, field
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.storage.files import parse_object

MANIFEST = "manifest.json"
VERSION = 1
# These two folders lie beside those of the moments, which are named as the optimizer names them.
MASTER, DTENSORS = "master", "dtensors"
FOLDER_NAME = re.compile(r"[A-Za-z]\w{0,63}", re.ASCII)

# The names of values that the caller has not named. Those of the caller's start with `VALUE`.
VALUE, SETTINGS, OWN_STATE = "value/", "settings/", "optimizer/"
RANDOM, EXTRA_STATE = "random", "extra_state"


def rank_file(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


@dataclass
class ParameterRecord:
    """A `ParameterRecord` is what an optimizer keeps for some tensors, besides their moments."""

    # This is equal for optimizers that can go on from each other's state.
    algorithm: str
    # The folders that hold the moments.
    moments: list[str]
    # Numbers such as `step`. One that the optimizer held in a tensor has its dtype in `dtypes`.
    scalars: dict[str, float]
    dtypes: dict[str, str]
    # The number of their parameter group in a torch optimizer.
    group: int | None = field(default=None, compare=False)
    names: list[str] = field(default_factory=list, compare=False)


@dataclass
class ValueRecord:
    """A `ValueRecord` says in which ranks' files a value is."""

    # For each rank, the rank whose file has its value, or None if it had none. There is a single
    # entry if all ranks had the same value.
    files: list[int | None]
    # Whether the value is right only for the layout that saved it.
    per_rank: bool


@dataclass
class Manifest:
    """A `Manifest` is the content of `manifest.json`."""

    step: int
    ranks: int
    # A digest of the shards that each rank's model held.
    layout: str
    # The LoRA adapter that the step holds in place of a whole model.
    adapter: str | None
    # Whether `master` has every floating-point weight, since the step's own are rounded.
    exact_weights: bool
    # The subfolders that hold tensors.
    folders: list[str]
    # The first row and the end of each tensor's `.extra_rows`.
    extra_rows: dict[str, list[int]]
    # Whether those rows began as zeros in a load, and not at random.
    padding_was_loaded: bool
    parameters: list[ParameterRecord]
    values: dict[str, ValueRecord]
    # The size and the CRC-32 of each rank's file, by its name.
    files: dict[str, list[int]]
    # Whether the weights beneath the adapter were those of the run's source.
    base_from_source: bool = False

    def encode(self) -> bytes:
        content = {"version": VERSION, **asdict(self)}
        return json.dumps(content | {"crc32": _checksum(content)}, indent=1).encode()

    @classmethod
    def parse(cls, text: bytes, label: str) -> "Manifest":
        content = parse_object(text, label)
        if isinstance(content.get("version"), int) and content["version"] > VERSION:
            raise Error(f"{label} is from a later dcp-hf: upgrade.")
        damaged = Error(f"{label} is damaged: it does not match its checksum.")
        if content.pop("crc32", None) != _checksum(content):
            raise damaged
        try:
            del content["version"]
            manifest = cls(**content)
            manifest.parameters = [ParameterRecord(**each) for each in content["parameters"]]
            manifest.values = {k: ValueRecord(**each) for k, each in content["values"].items()}
            if not all(map(FOLDER_NAME.fullmatch, manifest.folders)):
                raise damaged
        except (TypeError, KeyError, AttributeError):
            raise damaged from None
        return manifest


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
