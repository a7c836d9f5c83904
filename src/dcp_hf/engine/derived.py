"""This module has the checkpoints that are views of other files."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from dcp_hf.catalog import Catalog, TensorInfo
from dcp_hf.engine.buffers import CACHE_LINE
from dcp_hf.engine.read import TensorReader, flat_copies
from dcp_hf.pieces import Expr, Stored, Window
from dcp_hf.storage.checkpoint import Checkpoint, StoredWindow
from dcp_hf.storage.checksums import FileSums
from dcp_hf.storage.files import LocalPath, StorePath
from dcp_hf.storage.header import Chunk
from dcp_hf.storage.side_files.search import SideFile
from dcp_hf.tensors.local import LocalTensors


class DerivedCheckpoint(Checkpoint):
    """A `DerivedCheckpoint` lies where `files` do, and has the side files of `sides`.

    A subclass says where its tensors are. Unless it has a key, plans made from it are not cached.
    """

    def __init__(self, files: Checkpoint, sides: Checkpoint, config: Mapping[str, Any]) -> None:
        super().__init__("")
        self.source, self.config, self._sides = files.source, config, sides

    @cached_property
    def cache_key(self) -> object:
        return None

    @property
    def interrupted(self) -> bool:
        return False

    def side_folder(self) -> StorePath:
        return self._sides.side_folder()

    def side_config(self, file: str) -> Mapping[str, Any]:
        return self._sides.side_config(file)

    def side_bytes(self, file: str) -> bytes | None:
        return self._sides.side_bytes(file)


class Changed(NamedTuple):
    """A `Changed` is a tensor with new values, which lie at `position` in a temporary file."""

    position: int
    info: TensorInfo

    @classmethod
    def appended(cls, file: BinaryIO, tensor: torch.Tensor) -> "Changed":
        """Writes a tensor to the end of the file."""
        file.write(bytes(-file.tell() % CACHE_LINE))
        position = file.tell()
        file.write(bytes_of(tensor).numpy().data)
        return cls(position, TensorInfo(tuple(tensor.shape), tensor.dtype))


class Edits(NamedTuple):
    """`Edits` list the tensors that are made from those of another checkpoint."""

    # The temporary file of the changed tensors, if there can be any.
    path: Path | None
    # Each of the others is all or a part of one of that checkpoint's.
    tensors: dict[str, Expr | Changed]


class EditedCheckpoint(DerivedCheckpoint):
    """An `EditedCheckpoint` is `base` with tensors left out, renamed, narrowed or changed."""

    def __init__(self, base: Checkpoint, edits: Edits, config: Mapping[str, Any]) -> None:
        super().__init__(base, base, config)
        self._unedited, self._changed_path = base, LocalPath(edits.path) if edits.path else None
        self.stored_config, self.signature = base.stored_config, base.signature
        self.weight_files, self.sums = base.weight_files, base.sums
        self.names = dict.fromkeys(edits.tensors, ())
        tensors = edits.tensors.items()
        self._exprs = {name: expr for name, expr in tensors if isinstance(expr, Expr)}
        self._old_names = {name: expr.names()[0] for name, expr in self._exprs.items()}
        self._changed: dict[str, Chunk] = {}
        if self._changed_path:
            with self._changed_path.open_ranges() as (_, file):
                changed = ((name, at) for name, at in tensors if isinstance(at, Changed))
                self._changed = {name: Chunk(file, at.position, *at.info) for name, at in changed}

    @property
    def version(self) -> str:
        return self._unedited.version

    @property
    def as_summed(self) -> Checkpoint:
        return self._unedited.as_summed

    def replaced(self) -> bool:
        return self._unedited.replaced()

    def adapted(self) -> Catalog:
        return self._unedited.adapted()

    def side_files(self) -> list[SideFile]:
        return self._unedited.side_files()

    def prefetch_headers(self, names: Iterable[str]) -> None:
        self._unedited.prefetch_headers(filter(None, map(self._old_names.get, names)))

    def prefetch_sums(self, names: Iterable[str]) -> None:
        self._unedited.prefetch_sums(filter(None, map(self._old_names.get, names)))

    def header(self, file: StorePath) -> Mapping[str, Chunk]:
        return self._changed if file == self._changed_path else self._unedited.header(file)

    def sums_of(self, file: StorePath) -> FileSums | None:
        return None if file == self._changed_path else self._unedited.sums_of(file)

    def info(self, name: str) -> TensorInfo:
        if chunk := self._changed.get(name):
            return TensorInfo(chunk.shape, chunk.dtype)
        return TensorInfo(self._exprs[name].shape, self._unedited.info(self._old_names[name]).dtype)

    def chunks(self, name: str) -> list[Chunk]:
        """Returns the chunks that hold any part of a tensor. `locate_window` says which part."""
        if chunk := self._changed.get(name):
            return [chunk]
        return self._unedited.chunks(self._old_names[name])

    def transposed(self, name: str) -> bool:
        return name in self._exprs and self._unedited.transposed(self._old_names[name])

    def locate_window(self, name: str, window: Window) -> Iterator[StoredWindow]:
        if name in self._changed:
            yield from super().locate_window(name, window)
            return
        for _, part in self._exprs[name].pieces(window):
            yield from self._unedited.locate_window(self._old_names[name], part)

    def integers(self, name: str) -> tuple[int, ...]:
        if name in self._changed:
            return super().integers(name)
        return self._unedited.integers(self._old_names[name])

    def all_zero(self, names: Sequence[str]) -> set[str]:
        old = {self._old_names[name]: name for name in names if name in self._exprs}
        changed = super().all_zero([name for name in names if name in self._changed])
        return changed | {old[name] for name in self._unedited.all_zero(list(old))}


def temporary_file(owner: object) -> "tuple[Path, weakref.finalize[Any, Any]]":
    """Returns a path for changed tensors, and a function that removes it before `owner` goes."""
    folder = tempfile.mkdtemp(prefix="dcp-hf-converter-")
    remove = weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    return Path(folder, "changed"), remove


def read_whole(checkpoint: Checkpoint, name: str, budget: int) -> torch.Tensor:
    """Returns one stored tensor, checked against the checkpoint's checksums if it has any."""
    shape, dtype = checkpoint.info(name)
    tensor, reader = torch.empty(shape, dtype=dtype, device="cpu"), TensorReader(checkpoint, budget)
    copies = flat_copies(Stored(name, shape), range(tensor.numel()), None)
    reader.start_verifying(copies, [name])
    reader.fill(copies, LocalTensors.wrapping(tensor.view(-1)))
    reader.finish_verifying()
    return tensor


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor's elements in order, as bytes on the host."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
