"""Recognizes a copy of a model's weights under any file name, without unpickling anything.

safetensors and `torch.save` both put the tensors' names at the front of the file, as plain text.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.storage import folder
from dcp_hf.storage.files import StorePath
from dcp_hf.storage.header import read_header
from dcp_hf.storage.side_files.kinds import is_never_copied

_FRONT_BYTES = 256 << 10
# These are the first bytes of a zip, which `torch.save` writes, a bare pickle, GGUF, gzip and zstd.
_MAGIC = (b"PK\x03\x04", b"\x80", b"GGUF", b"\x1f\x8b", b"\x28\xb5\x2f\xfd")
# The name of a tensor, as it appears among a file's bytes.
_NAME = re.compile(rb"(?<![\w.])[\w.]{1,200}\.(?:weight|bias)")
# The part of a tensor's name from its layer number on.
_FROM_LAYER = re.compile(r"\.[0-9]+\..*")
# A copy is no smaller than bf16 weights quantized to 4 bits, and no larger than they are with
# Adam's state in fp32.
_SMALLEST, _LARGEST = 1 / 4, 16
# From this size, a file as large as the model counts as a copy even if it shows no names.
_LARGE_BYTES = 200_000_000


class Weights:
    """The weights in a source folder, which are opened only if a file has to be compared."""

    def __init__(self, root: StorePath, config: Mapping[str, Any]) -> None:
        self._root, self._config = root, config

    @cached_property
    def files(self) -> set[StorePath]:
        """The files that hold the weights."""
        return set(self._tensors.values())

    def repeated_in(self, path: StorePath, size: int) -> bool:
        """Whether the file holds these weights, an earlier state of them, or their optimizer."""
        if path.suffix == ".safetensors" and path in self.files:
            return True
        with path.open_ranges(_FRONT_BYTES) as (read, _):
            front = read(0, _FRONT_BYTES)
        if not (front.startswith(_MAGIC) or front[8:10] == b'{"' or front[257:262] == b"ustar"):
            return False
        if b"exp_avg_sq" in front:
            return True
        names = {name.decode() for name in _NAME.findall(front)}
        endings = set(map(_without_prefix, names))
        if 2 * len(endings & self._name_endings) > len(endings):
            return True
        # The file may have another framework's names, or be an archive. Then its size decides.
        suspect = size > _LARGE_BYTES or len(list(filter(_FROM_LAYER.search, names))) > 4
        return suspect and _SMALLEST * self._total_size <= size <= _LARGEST * self._total_size

    @cached_property
    def _tensors(self) -> dict[str, StorePath]:
        """The file of each tensor. It is empty if the source has no readable weights."""
        with suppress(Error):
            files = folder.choose_files(self._root, self._config)
            if files[0].name.endswith(".index.json"):
                return folder.read_index(files[0])
            if (self._root / folder.LAYOUT_MANIFEST).is_listed():
                # A conversion has no index to tell its own files from side files.
                files = [file for file in files if is_never_copied(file.name)]
            return {name: file for file in files for name in read_header(file)}
        return {}

    @cached_property
    def _name_endings(self) -> set[str]:
        return set(map(_without_prefix, self._tensors))

    @cached_property
    def _total_size(self) -> int:
        with suppress(Error, OSError):
            return sum(file.size for file in self.files)
        return 0


def _without_prefix(name: str) -> str:
    """Returns the end of a tensor's name, which wrappers such as DDP and `torch.compile` keep."""
    layer = _FROM_LAYER.search(name)
    return layer[0] if layer else ".".join(name.split(".")[-2:])
