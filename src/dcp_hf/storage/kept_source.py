"""This module keeps a reader's checkpoint the same source for every save of a run.

A run loads a checkpoint and names that reader as the source of its saves. Hours later a link or a
Hub branch has moved on, or the folder has been pruned. So a load records which version it read, and
the first save keeps the config, the names, the headers and the side files in memory. Only tensors
that are carried still need the files.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dcp_hf.errors import Error, listing
from dcp_hf.pieces import Window
from dcp_hf.quant.schemes import SIDE_FILES
from dcp_hf.storage.checkpoint import Checkpoint, ConfigOverrides, StoredWindow
from dcp_hf.storage.files import File, LocalPath, StorePath, parse_object
from dcp_hf.storage.folder import NoWeights
from dcp_hf.storage.header import parse_header, read_header_text
from dcp_hf.storage.locations import Location, expand_user, is_url, locate
from dcp_hf.storage.pinning import concurrently
from dcp_hf.storage.side_files.search import SideFile

# Side files take at most this much memory. It is several times the largest tokenizer.
MAX_SIDE_BYTES = 128 << 20
# A path can only come back to a folder that a recent save has written.
_DESTINATIONS = 64

_Path = str | os.PathLike[str]
# A function that opens a path at a revision, with the reader's other arguments.
_Opener = Callable[[_Path, str | None], Checkpoint]


class _LoadedVersion(NamedTuple):
    """A `_LoadedVersion` is the version that a load read.

    Attributes:
        path: The folder after any links, the URL or the Hub id.
        commit: For a model on the Hub, its commit.
    """

    path: _Path
    commit: str | None
    signature: bytes
    config: Mapping[str, Any]

    @classmethod
    def of(cls, checkpoint: Checkpoint, given: _Path) -> "_LoadedVersion":
        opened, commit, repo = checkpoint.source
        path = opened.local.absolute() if opened.local and not repo else given
        return cls(path, commit or None, _signature(checkpoint), checkpoint.stored_config)


@dataclass
class _KeptMetadata:
    """A `_KeptMetadata` is all that a save reads of its source, apart from the tensors.

    Fields that `Checkpoint` has too mean the same here. Remote paths are kept only as labels.

    Attributes:
        names: The files of each tensor, or None for a source that has no weights.
        headers: Each file's size and header, whose text is parsed only if it is asked for.
        texts: The side files that planning has read on this rank.
        carries: Whether tensors may be copied from these files. They may not if the files only
            resemble the loaded ones.
        saves: The folders of the saves that have copied the side files.
        integers: The values of the small integer tensors that planning has read.
        zeros: Whether each small tensor that planning has asked about is all zero.
    """

    source: Location
    folder: LocalPath
    remote: bool
    cache_key: object
    flat: bool
    version: str
    signature: bytes
    config: Mapping[str, Any]
    names: Mapping[str, Sequence[LocalPath]] | None
    headers: dict[StorePath, tuple[int, bytes]]
    texts: dict[str, bytes | None]
    carries: bool = True
    side_files: dict[str, SideFile] | None = None
    saves: Sequence[str] = ()
    integers: dict[str, tuple[int, ...]] = field(default_factory=dict)
    zeros: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "_KeptMetadata":
        names, version, flat = None, "", True
        try:
            # Most tensors share a tuple of files. They go by identity, as a path is slow to hash.
            distinct = {id(files): files for files in checkpoint.names.values()}
            labels = {key: tuple(map(_as_label, files)) for key, files in distinct.items()}
            names = {name: labels[id(files)] for name, files in checkpoint.names.items()}
            version, flat = checkpoint.version, checkpoint.flat
        except NoWeights:
            if not checkpoint.stored_config:
                raise
        headers: dict[StorePath, tuple[int, bytes]] = {}

        def keep_header(path: StorePath) -> None:
            # A damaged file is reported if a save needs it.
            with suppress(Error):
                file, text = read_header_text(path)
                headers[_as_label(path)] = file.size, text

        if names:
            concurrently(partial(keep_header, file.path) for file in checkpoint.weight_files)
        texts = {}
        for name in SIDE_FILES if names and _may_be_quantized(names) else ():
            with suppress(Error):
                texts[name] = checkpoint.side_bytes(name)
        return cls(
            Location(_as_label(checkpoint.source.path)),
            _as_label(checkpoint.folder),
            checkpoint.folder.is_remote,
            checkpoint.cache_key,
            flat,
            version,
            _signature(checkpoint),
            checkpoint.stored_config,
            names,
            headers,
            texts,
        )


class KeptSource(Checkpoint):
    """A `KeptSource` is a save's source that is served from memory.

    Args:
        live: The checkpoint's files, or None if they have been removed or replaced.
    """

    def __init__(
        self, kept: _KeptMetadata, live: Checkpoint | None, overrides: Sequence[ConfigOverrides]
    ) -> None:
        super().__init__(kept.folder, overrides=overrides)
        self._kept, self._live = kept, live
        self._listed: dict[str, SideFile] | None = None
        self.source, self.folder, self.cache_key = kept.source, kept.folder, kept.cache_key
        self.stored_config, self._pending = kept.config, None
        if live:
            live.adopt_config(kept.config)

    @property
    def version(self) -> str:
        return self._kept.version

    @property
    def flat(self) -> bool:
        return self._kept.flat

    @property
    def pretrained_name(self) -> str | None:
        return None if self._kept.remote else super().pretrained_name

    @property
    def names(self) -> Mapping[str, Sequence[StorePath]]:
        if self._kept.names is None:
            raise NoWeights(f"{self.folder} holds no .safetensors file: check the path.")
        return self._kept.names

    def tensor_source(self, names: Sequence[str] = ()) -> Checkpoint:
        if self._live and self._kept.carries:
            return self._live
        if names:
            heading = (
                f"{self.folder} has been removed or replaced since this reader opened it, and the "
                "save has to copy these tensors from it. Give as the source a checkpoint that "
                "still has them, or leave them out with HFSavePlanner(drop=[...]):"
            )
            raise Error(listing(heading, names))
        return self

    def locate_window(self, name: str, window: Window) -> Iterable[StoredWindow]:
        return self.tensor_source([name]).locate_window(name, window)

    def integers(self, name: str) -> tuple[int, ...]:
        if name not in self._kept.integers:
            self._kept.integers[name] = self._require_live().integers(name)
        return self._kept.integers[name]

    def all_zero(self, names: Sequence[str]) -> set[str]:
        known = self._kept.zeros
        if unknown := [name for name in names if name not in known]:
            zero = self._require_live().all_zero(unknown)
            known.update({name: name in zero for name in unknown})
        return {name for name in names if known[name]}

    def side_config(self, file: str) -> Mapping[str, Any]:
        text = self.side_bytes(file)
        return {} if text is None else parse_object(text, str(self.folder / file))

    def side_bytes(self, file: str) -> bytes | None:
        kept, text = self._kept, None
        if self._live:
            text = self._live.side_bytes(file)
        if copied := (kept.side_files or {}).get(file):
            return text or copied.read()
        if text:
            kept.texts[file] = text
        return kept.texts.get(file)

    def side_files(self) -> list[SideFile]:
        """Lists the side files as they are now, with any that pruning has already taken."""
        kept = self._kept
        if self._listed is None and kept.side_files is None:
            self._listed = _in_memory(self._require_live().side_files(), {})
        elif self._listed is None and self._live:
            with suppress(Error, OSError):
                self._listed = _in_memory(self._live.side_files(), kept.side_files or {})
        if self._listed is None:
            return list(map(self._recovered, (kept.side_files or {}).values()))
        kept.side_files = {
            name: file
            if isinstance(file.content, bytes)
            else file._replace(content=_as_label(file.content))
            for name, file in self._listed.items()
        }
        return list(self._listed.values())

    def keep_side_files(self) -> None:
        """Reads the side files if that is still to do. A save reports what is wrong with them."""
        if self._kept.side_files is None:
            with suppress(Error, OSError):
                self.side_files()

    def _recovered(self, file: SideFile) -> SideFile:
        """Finds a file that was too large to keep, in the source or in an earlier save."""
        if isinstance(file.content, bytes):
            return file
        copies = (LocalPath(folder, file.name) for folder in reversed(self._kept.saves))
        for path in (file.content, *copies):
            version = None if path.is_remote else path.current_version()
            if version and version.size == file.size:
                return file._replace(content=path)
        raise Error(
            f"{file.content} has been removed, and was too large to keep in memory: give as the "
            "source a checkpoint that still has it."
        )

    def _require_live(self) -> Checkpoint:
        if self._live is None:
            raise Error(
                f"{self.folder} has been removed or replaced, and this reader has not kept all "
                "that the save needs of it: give as the source a checkpoint that still exists."
            )
        return self._live

    def _read_header(self, file: StorePath, names: list[str] | None = None) -> None:
        try:
            if file in self._kept.headers:
                size, text = self._kept.headers[file]
                self._headers[file] = parse_header(File(file, size), text)
            else:
                live = self._require_live()
                path = next(f.path for f in live.weight_files if _as_label(f.path) == file)
                self._headers[file] = live.header(path)
        except Error as error:
            self._headers[file] = error


class SourceHistory:
    """A `SourceHistory` is what one reader has loaded, and where saves from it have gone.

    It is pickled too.
    """

    def __init__(self) -> None:
        # These are the folders of the saves that have the reader as their source.
        self.destinations: deque[str] = deque(maxlen=_DESTINATIONS)
        self._given: tuple[_Path, str | None] | None = None
        # A local path is kept as a Path too, which is not taken for a Hub id once it is gone.
        self._local: Path | None = None
        self._loaded: _LoadedVersion | None = None
        self._kept: _KeptMetadata | None = None

    @property
    def loaded_folder(self) -> str | None:
        """The local folder that was loaded, wherever a link to it may lead by now."""
        path = self._loaded and self._loaded.path
        return str(path) if isinstance(path, Path) else None

    def record_destination(self, path: _Path) -> None:
        """Records that a save with this reader as its source goes to `path`."""
        text = os.fspath(path)
        text = text.rstrip("/") if is_url(text) else str(expand_user(text).absolute())
        if text not in self.destinations:
            self.destinations.append(text)

    def record_load(self, checkpoint: Checkpoint, path: _Path, revision: str | None) -> None:
        """Records the version that the reader has just loaded."""
        self._given, self._kept = (path, revision), None
        self._loaded = _LoadedVersion.of(checkpoint, path)
        self._record_local_path(checkpoint, path)

    def open(self, opener: _Opener, path: _Path, revision: str | None) -> Checkpoint:
        """Returns the version that was loaded. Without a load, it is what the path now names."""
        if self._given != (path, revision):
            self._given, self._loaded, self._kept, self._local = (path, revision), None, None, None
        loaded, kept = self._loaded, self._kept
        if loaded and loaded.commit:
            return opener(path, loaded.commit)
        current = opener(self._local or path, revision)
        if not (loaded or kept):
            return self._adopt(current, path)
        with suppress(Error):
            if unchanged := self._unchanged(opener(loaded.path, None) if loaded else current):
                return unchanged
        with suppress(Error):
            if not loaded or self._has_saved_to(current, path):
                return self._adopt(current, path)
            if not kept and current.stored_config == loaded.config:
                return self._serve(replace(_KeptMetadata.of(current), carries=False), current)
        if kept:
            return KeptSource(kept, None, current.overrides)
        raise Error(
            f"{current.given_path} has been removed or replaced since this reader loaded it: give "
            "as the source the path of a checkpoint with the same config and tokenizer."
        )

    def _unchanged(self, live: Checkpoint) -> Checkpoint | None:
        """Serves from `live` if it still has the weight files that were kept or loaded."""
        loaded, kept = self._loaded, self._kept
        if kept and kept.cache_key is not None and live.cache_key == kept.cache_key:
            return self._serve(kept, live)
        if kept and _signature(live) == kept.signature:
            config = kept.config if loaded else live.stored_config or kept.config
            return self._serve(replace(kept, cache_key=live.cache_key, config=config), live)
        if not loaded or _signature(live) != loaded.signature:
            return None
        if live.interrupted:
            return live
        return self._serve(replace(_KeptMetadata.of(live), config=loaded.config), live)

    def _adopt(self, current: Checkpoint, path: _Path) -> Checkpoint:
        """Makes what the path names now the source from here on."""
        self._record_local_path(current, path)
        # A commit does not change, and the files of an interrupted save are about to move.
        if current.source.repo:
            self._loaded = _LoadedVersion.of(current, path)
        if current.source.repo or current.interrupted:
            return current
        old, new = self._kept, _KeptMetadata.of(current)
        if old and ((old.names and not new.names) or (old.config and not new.config)):
            # The folder is being pruned.
            return KeptSource(old, None, current.overrides)
        self._loaded = self._loaded and _LoadedVersion.of(current, path)
        return self._serve(new, current)

    def _serve(self, kept: _KeptMetadata, live: Checkpoint) -> Checkpoint:
        """Keeps this metadata for later saves, and returns a source that uses it."""
        self._kept, kept.saves = kept, self.destinations
        return KeptSource(kept, live, live.overrides)

    def _record_local_path(self, checkpoint: Checkpoint, path: _Path) -> None:
        local = not (is_url(os.fspath(path)) or checkpoint.source.repo)
        self._local = Path(checkpoint.given_path) if local else None

    def _has_saved_to(self, checkpoint: Checkpoint, path: _Path) -> bool:
        """Tells whether one of the run's own saves has taken the place of what was loaded."""
        if checkpoint.folder.local is None:
            return os.fspath(path).rstrip("/") in self.destinations
        for destination in self.destinations:
            with suppress(Error, OSError):
                folder = (
                    locate(destination).path.local
                    if destination.startswith("file:")
                    else Path(destination)
                )
                if folder and checkpoint.folder.local.samefile(folder):
                    return True
        return False


def _signature(checkpoint: Checkpoint) -> bytes:
    """Returns the checkpoint's signature, which is empty if it has no weights."""
    try:
        return checkpoint.signature
    except NoWeights:
        return b""


def _as_label(path: StorePath) -> LocalPath:
    """Returns a path that holds no connection, and so can be kept and pickled."""
    return path.local.absolute() if path.local else LocalPath(str(path))


def _may_be_quantized(names: Mapping[str, object]) -> bool:
    """Tells whether the names suggest a quantization scheme that is described in a side file."""
    suffixes = tuple(suffix for _, suffix in SIDE_FILES.values())
    return any(name.endswith(suffixes) for name in names)


def _in_memory(files: Sequence[SideFile], earlier: Mapping[str, SideFile]) -> dict[str, SideFile]:
    """Reads the smallest files up to the limit. Larger ones are still copied from the folder."""
    read_earlier = {name: file for name, file in earlier.items() if isinstance(file.content, bytes)}
    by_name, room = read_earlier | {file.name: file for file in files}, MAX_SIDE_BYTES
    for file in sorted(by_name.values(), key=lambda file: file.size):
        if (room := room - file.size) >= 0:
            by_name[file.name] = file._replace(content=file.read())
    return by_name
