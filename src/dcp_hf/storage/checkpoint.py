"""This module reads a checkpoint's config, its tensors' names, and where their bytes are.

Files are opened only when something in them is asked for, so a rank reads only the headers that it
needs. The weight files are pinned when the names are read, and no other version is used after that.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from dcp_hf.catalog import Catalog, TensorInfo
from dcp_hf.errors import Error, listing
from dcp_hf.names import ADAPTER_CONFIG
from dcp_hf.pieces import Window
from dcp_hf.storage import checksums, folder
from dcp_hf.storage.adapted import base_of
from dcp_hf.storage.credentials import scrub
from dcp_hf.storage.files import File, StorePath, changed, is_lfs_pointer, parse_object
from dcp_hf.storage.folder import NoWeights
from dcp_hf.storage.header import Chunk, check_count, expected_header, read_header
from dcp_hf.storage.hub_ids import name_in_repo
from dcp_hf.storage.locations import Location, expand_user, is_url, locate
from dcp_hf.storage.per_rank import assemble
from dcp_hf.storage.pinning import concurrently
from dcp_hf.storage.record import pending_files, pending_root
from dcp_hf.storage.side_files.hub import fetch_side_files, uncached_file
from dcp_hf.storage.side_files.search import SideFile, side_files
from dcp_hf.storage.stores.store import REQUESTS

# A plan depends only on files with these suffixes.
_PLANNED_FROM = (".safetensors", ".json")
# This is several times the size of the largest tokenizer.
_MAX_SIDE_BYTES = 200_000_000
_UNVERIFIED = "\nTo do without checksums, use HFReader(path, verify=False)."


class ConfigOverrides(Protocol):
    """A `ConfigOverrides` holds the caller's changes to `config.json`.

    What they mean to a model is not known here.
    """

    @property
    def fields(self) -> Mapping[str, Any]:
        """The fields that the caller has given."""

    @property
    def whole(self) -> bool:
        """Whether the fields are a model's whole config."""

    def apply(self, config: Mapping[str, Any], /) -> Mapping[str, Any]:
        """Returns the config with the changes."""


class StoredWindow(NamedTuple):
    """A `StoredWindow` is a window onto the tensor that some chunks of the files make up.

    Attributes:
        shift: A constant that the files have added to each value, as some do to a norm's weight.
    """

    chunks: Sequence[Chunk]
    window: Window
    shift: float = 0.0


class Checkpoint(Catalog):
    """A `Checkpoint` is the checkpoint at a path, a URL or a Hub id. Making one does no I/O.

    Args:
        base: For a LoRA adapter, its base model, if the caller has named it.
        overrides: Changes to the config, which are applied in this order.
        verify: Whether reads are compared with the checkpoint's checksums, if it has any.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        revision: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        base: "Checkpoint | None" = None,
        *,
        overrides: Sequence[ConfigOverrides] = (),
        verify: bool = False,
    ) -> None:
        self._path, self._revision, self._options = path, revision, storage_options
        self._base, self.overrides, self._verify = base, tuple(overrides), verify
        self._has_adopted_config = self._has_missed_header = False
        # These are the weight files as they were when the names were read.
        self._pinned: dict[StorePath, File] | None = None
        self._file_sums: dict[StorePath, checksums.FileSums | None] = {}
        self._headers: dict[StorePath, Mapping[str, Chunk] | Error] = {}
        self._tensors: dict[str, tuple[TensorInfo, list[Chunk]]] = {}

    # Where the checkpoint is

    @cached_property
    def source(self) -> Location:
        """What the caller's path has turned out to name."""
        return locate(self._path, self._revision, self._options)

    @cached_property
    def folder(self) -> StorePath:
        path = self.source.path
        return path if path.is_dir() else path.parent

    @property
    def given_path(self) -> str:
        """The path before any link is followed, or a URL without its credentials."""
        text = os.fspath(self._path) or str(self.source.path)
        return scrub(text) if is_url(text) else str(expand_user(text).absolute())

    @property
    def pretrained_name(self) -> str | None:
        """The name by which `from_pretrained` would find the checkpoint. A URL has none."""
        _, commit, repo = self.source
        if repo and not name_in_repo(self.folder, repo, commit):
            return repo
        return None if self.folder.is_remote else self.folder.key

    @property
    def interrupted(self) -> bool:
        """Whether the checkpoint is read through the recovery record of a save that died."""
        return self._pending is not None

    @cached_property
    def _pending(self) -> StorePath | None:
        """The folder with the rest of the files, if a save died as it replaced the checkpoint."""
        with suppress(Error):
            if folder.read_config(self.folder) or not self.source.path.is_dir():
                return None
        return pending_files(self.folder)

    def locate(self, name: object, named_by: StorePath) -> StorePath:
        """Returns the file that one of the checkpoint's own files calls `name`."""
        if self._pending and (waiting := folder.inside(self._pending, name, named_by)).exists():
            return waiting
        # An index that config.json names may lie in a subfolder, beside its shards.
        return folder.inside(self.folder if self._pending else named_by.parent, name, named_by)

    def reopened(self) -> "Checkpoint":
        """Returns the same place as it is now. A Hub id stays at the same commit."""
        reopen = partial(Checkpoint, overrides=self.overrides, verify=self._verify)
        if local := self.source.path.local:
            return reopen(local)
        return self if self.source.repo else reopen(self._path, None, self._options)

    def tensor_source(self, names: Sequence[str] = ()) -> "Checkpoint":
        """Returns the checkpoint that a save copies tensors from. Raises if `names` are gone."""
        # A save to the source's own folder first finishes one that died there, and moves files.
        return self.reopened() if self.interrupted else self

    # Which version it is

    @property
    def version(self) -> str:
        """A value that differs between ranks that see different remote files or Hub commits."""
        if self.source.revision or not self.folder.is_remote:
            return self.source.revision
        config = (self._pending or self.folder) / folder.CONFIG
        files = {*self.roots, *self._indexed_names, *([config] if self.stored_config else [])}
        return self.folder.fingerprint(files)

    @cached_property
    def signature(self) -> bytes:
        """A digest of where the weight files are, and of their sizes and times or their tags."""
        described = self.source.revision or sorted(
            (path.key, path.fingerprint([path]) if path.is_remote else f"{size} {modified}")
            for path, size, modified in self.weight_files
        )
        return hashlib.sha256(ascii(described).encode()).digest()[:16]

    @cached_property
    def cache_key(self) -> object:
        """A value that changes with any file at the top of the folder, or None if none would."""
        path, commit, _ = self.source
        files = commit if commit and path.is_remote else self.folder.cache_key(_PLANNED_FROM)
        return None if files is None else (str(path) if path.is_remote else path.key, files)

    @property
    def flat(self) -> bool:
        """Whether all weight files are at the top of the folder, where `cache_key` covers them."""
        files = (*self.roots, *{id(files): files[0] for files in self.names.values()}.values())
        return all(f.parent == self.folder and f.name.endswith(_PLANNED_FROM) for f in files)

    def replaced(self) -> bool:
        """Tells whether a local path has come to name other files than those that were opened."""
        if self.source.repo or self.source.path.is_remote:
            return False
        try:
            # As a Path, a name that is gone is not taken for a Hub id.
            given = self._path if is_url(self._path) else Path(self.given_path)
            moved = locate(given).path.key != self.source.path.key
        except Error:
            return True
        local = (file for file in self.weight_files if not file.path.is_remote)
        return moved or any(file.path.current_version() != file for file in local)

    # The config and the side files

    @cached_property
    def stored_config(self) -> Mapping[str, Any]:
        """The checkpoint's own `config.json`, whatever the caller overrides."""
        return folder.read_config(self._pending or self.folder)

    def adopt_config(self, config: Mapping[str, Any]) -> None:
        """Takes the config that these weights had when they were loaded, whatever is there now."""
        self.stored_config, self._has_adopted_config = config, True

    @cached_property
    def config(self) -> Mapping[str, Any]:
        """The config with the caller's overrides. An adapter passes those on to its base model."""
        if self.overrides and not self.stored_config and self.side_config(ADAPTER_CONFIG):
            return self.stored_config
        return self.overridden(self.stored_config)

    def overridden(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """Applies the caller's overrides to `config`."""
        for overrides in self.overrides:
            config = overrides.apply(config)
        return config

    def adapted(self) -> Catalog:
        base = self._base
        if base and self.overrides:
            overrides = (*base.overrides, *self.overrides)
            base = Checkpoint(base._path, base._revision, base._options, overrides=overrides)
        return base_of(self, base, partial(Checkpoint, overrides=self.overrides))

    def side_config(self, file: str) -> Mapping[str, Any]:
        (self.folder / file).mark_optional()
        waiting = self._pending and folder.read_config(self._pending, file)
        return waiting or folder.read_config(self.folder, file)

    def side_bytes(self, file: str) -> bytes | None:
        """Reads one side file at the top of the folder. Returns None if there is no such file."""
        waiting = self._pending and (self._pending / file).is_listed() and self._pending
        path, (_, commit, repo) = (waiting or self.folder) / file, self.source
        path.mark_optional()
        if repo and path.local and not path.exists():
            with suppress(Error):
                remote = uncached_file(path.local, repo, commit, self._options)
                return remote.read_all(_MAX_SIDE_BYTES) if remote else None
        return path.read_all(_MAX_SIDE_BYTES) if path.exists() else None

    def side_files(self) -> list[SideFile]:
        """Lists the files that a save copies."""
        # A lone file's neighbors belong to it only if a config.json says so.
        related = self.stored_config or self.source.path.is_dir()
        return side_files(self.side_folder()) if related else []

    def side_folder(self) -> StorePath:
        """Returns the folder of the side files. For a cached Hub model, it downloads them."""
        _, commit, repo = self.source
        if repo and self.folder.local:
            fetch_side_files(self.folder.local, repo, commit, self._options)
        return self.reopened().folder

    # The tensors' names and files

    @cached_property
    def roots(self) -> list[StorePath]:
        """The files from which the names come: the index, or else the safetensors files."""
        path = self.source.path
        if self._pending:
            return [self.locate(pending_root(self._pending), path)]
        try:
            return folder.choose_files(path, self.stored_config) if path.is_dir() else [path]
        except NoWeights:
            if not self.source.repo:
                raise
        raise NoWeights(
            f"{self.source.repo} has no safetensors weights, or none in the cache if the Hub is "
            "out of reach. Pickled ones (.bin) are never opened. If you trust them, convert them "
            "once: from_pretrained(name).save_pretrained(folder)."
        )

    @cached_property
    def names(self) -> Mapping[str, Sequence[StorePath]]:
        """The files that hold each tensor. There is one, unless DCP wrote a file per rank."""
        if _is_index(self.roots[0]):
            index, files = folder.read_weight_map(self.roots[0], self.locate)
            self._pin(set(files.values()))
            # A file's tensors share one tuple. Paths are slow to hash, so callers go by identity.
            alone = {name: (file,) for name, file in files.items()}
            # A copy has room for all names, and so is filled faster than a new dict.
            indexed: dict[str, Any] = index.copy()
            indexed.update(zip(index, map(alone.__getitem__, index.values()), strict=True))
            return indexed

        self._pin(set(self.roots))
        self._fetch_headers(self.roots)
        if len(self.roots) == 1:
            return dict.fromkeys(self.header(self.roots[0]), tuple(self.roots))
        holders: dict[str, list[StorePath]] = {}
        for file in self.roots:
            for name in self.header(file):
                holders.setdefault(name, []).append(file)
            check_count(len(holders), self.folder)
        repeated = [
            f"{name} is in {files[0].name} and {files[1].name}"
            for name, files in holders.items()
            if len(files) > 1 and any(self.header(file)[name].start is None for file in files)
        ]
        if repeated:
            heading = f"{self.folder} has no index to choose between files. Remove the stale ones:"
            raise Error(listing(heading, repeated))
        return holders

    @cached_property
    def _indexed_names(self) -> Mapping[StorePath, list[str]]:
        """The names that the index puts in each file. It is empty if there is no index."""
        names: dict[StorePath, list[str]] = {}
        if _is_index(self.roots[0]):
            for name, (file,) in self.names.items():
                names.setdefault(file, []).append(name)
        return names

    @cached_property
    def weight_files(self) -> Sequence[File]:
        """The files that hold the tensors. Remote ones may be given without their sizes."""
        names = self.names
        if self._pinned is not None:
            return list(self._pinned.values())
        return list({id(c.file): c.file for name in names for c in self.chunks(name)}.values())

    def _pin(self, paths: set[StorePath]) -> None:
        """Records the version of each weight file. Raises `NoWeights` if none has been fetched."""
        root, versions = self.roots[0], {path: path.current_version() for path in sorted(paths)}
        if _is_index(root) and (root.is_remote or not all(versions.values())):
            try:
                folder.check_present(root, paths)
            except Error as absent:
                # Trainers keep such folders, with an index, for the config and the tokenizer.
                has_none = not self._pending and not any(path.is_listed() for path in paths)
                raise (NoWeights(str(absent)) if has_none else absent) from None
        self._pinned = {path: file for path, file in versions.items() if file}
        if versions and all(file and is_lfs_pointer(file) for file in versions.values()):
            raise NoWeights(
                f"{min(paths)} is a Git LFS pointer, not the file itself: run `git lfs pull`."
            )
        # A local config may have been read before the weights were replaced.
        rereads = not (self.folder.is_remote or self._pending or self._has_adopted_config)
        if rereads and self.stored_config != folder.read_config(self.folder):
            raise changed(self.folder / folder.CONFIG)

    # Headers

    def prefetch_headers(self, names: Iterable[str]) -> None:
        if self.folder.is_remote:
            self._fetch_headers({file for name in names for file in self.names.get(name, ())})

    def header(self, file: StorePath) -> Mapping[str, Chunk]:
        """Returns the tensors in one weight file, and reads its header if that is still to do."""
        if (header := self._headers.get(file)) is None:
            if not file.is_remote:
                self._read_header(file)
            elif self._has_missed_header:
                # DCP's default planner names one tensor at a time, and each round trip would wait
                # for the last. A caller that reaches a second file without `prefetch_headers`
                # probably wants more of them.
                unread = sorted(self._indexed_names.keys() - self._headers.keys() | {file})
                at = unread.index(file)
                self._fetch_headers([*unread[at:], *unread[:at]][:REQUESTS])
            else:
                self._has_missed_header = True
                self._fetch_headers([file])
            header = self._headers[file]
        if isinstance(header, Error):
            raise Error(str(header))
        return header

    def _fetch_headers(self, files: Iterable[StorePath]) -> None:
        """Reads the headers of the remote ones among these files concurrently."""
        if unread := [file for file in files if file.is_remote and file not in self._headers]:
            concurrently(partial(self._read_header, f, self._indexed_names.get(f)) for f in unread)

    def _read_header(self, file: StorePath, names: list[str] | None = None) -> None:
        """Keeps a file's header, or the error to raise if it is used. `names` hint at its size."""
        try:
            header = read_header(file, expected_header(names)) if names else read_header(file)
            pinned = None if file.is_remote else (self._pinned or {}).get(file)
            if pinned and any(chunk.file != pinned for chunk in islice(header.values(), 1)):
                raise changed(file)
            self._headers[file] = header
        except Error as error:
            self._headers[file] = error

    # Tensors

    def info(self, name: str) -> TensorInfo:
        return self._tensor(name)[0]

    def chunks(self, name: str) -> list[Chunk]:
        """Returns the byte ranges that hold a tensor."""
        return self._tensor(name)[1]

    def shape_is_recorded(self, name: str) -> bool:
        return all(chunk.start is None for chunk in self.chunks(name))

    def transposed(self, name: str) -> bool:
        """Tells whether a tensor's rows are stored as columns, so a few cost as much as all."""
        return False

    def locate_window(self, name: str, window: Window) -> Iterable[StoredWindow]:
        """Returns where a window of a tensor is stored."""
        return (StoredWindow(self.chunks(name), window),)

    def integers(self, name: str) -> tuple[int, ...]:
        return tuple(self._values(name, self.chunks(name)[0]).tolist())

    def all_zero(self, names: Sequence[str]) -> set[str]:
        zero = set[str]()

        def check(name: str) -> None:
            parts = (self._values(name, chunk) for chunk in self.chunks(name) if chunk.size)
            if not any(part.bool().any() for part in parts):
                zero.add(name)

        self.prefetch_headers(names)
        concurrently(partial(check, name) for name in names)
        return zero

    def _values(self, name: str, chunk: Chunk) -> torch.Tensor:
        """Reads a small tensor whole, and returns it flattened."""
        with chunk.file.path.open_ranges() as (read, file):
            if file != chunk.file:
                raise changed(file.path)
            content = bytearray(read(chunk.position, chunk.position + chunk.size))
        if sums := self.sums_of(file.path):
            checksums.check_tensor(file.path, name, content, sums)
        return torch.frombuffer(content, dtype=chunk.dtype)

    def _tensor(self, name: str) -> tuple[TensorInfo, list[Chunk]]:
        if name not in self._tensors:
            chunks = []
            for file in self.names[name]:
                if (chunk := self.header(file).get(name)) is None:
                    raise Error(
                        f"{file} does not hold {name!r}, though the index says so: the two are "
                        "from different saves; fetch both again."
                    )
                chunks.append(chunk)
            if chunks[0].start is None:
                self._tensors[name] = TensorInfo(chunks[0].shape, chunks[0].dtype), chunks
            else:
                self._tensors[name] = assemble(self.folder, name, chunks)
        return self._tensors[name]

    # Checksums

    @cached_property
    def checksum_file(self) -> StorePath | None:
        """The file of checksums that the index names, which may not have been copied along."""
        return self._checksum_file_of(self.roots[0])

    def _checksum_file_of(self, index: StorePath) -> StorePath | None:
        if not _is_index(index):
            return None
        text = index.read_all(folder.MAX_INDEX_BYTES)
        # Most indexes name none, and need not be parsed again.
        if checksums.KEY.encode() not in text:
            return None
        metadata = parse_object(text, str(index)).get("metadata")
        if not isinstance(metadata, dict) or checksums.KEY not in metadata:
            return None
        return self.locate(metadata[checksums.KEY], index)

    @cached_property
    def sums(self) -> checksums.ChecksumFile | None:
        """The checksums that reads are verified against, if there are any."""
        if not self._verify:
            return None
        try:
            path, given = self.checksum_file, self.source.path
            # One local shard that is read by itself is still covered by its folder's checksums.
            is_one_shard = given.suffix == ".safetensors" and not given.is_remote
            if is_one_shard and (index := self.folder / folder.INDEX).exists():
                path = self._checksum_file_of(index)
            if path is None:
                return None
            path.mark_optional()
            return checksums.ChecksumFile(path, self.locate, _UNVERIFIED) if path.exists() else None
        except Error as cause:
            raise Error(f"{cause}{_UNVERIFIED}") from None

    @property
    def as_summed(self) -> "Checkpoint":
        """The checkpoint whose tensors have the names and shapes that the checksums are for."""
        return self

    def prefetch_sums(self, names: Iterable[str]) -> None:
        """Reads the checksums of the files that hold these tensors, and checks their headers."""
        if self.sums:
            holders = {id(files): files for files in map(self.names.get, names) if files}
            files = sorted({file for files in holders.values() for file in files})
            self.sums.fetch(files)
            for file in files:
                self.sums_of(file)

    def sums_of(self, file: StorePath) -> checksums.FileSums | None:
        """Returns the checksums of a file's tensors, once its header has passed its own."""
        if file not in self._file_sums:
            if recorded := self.sums.of(file) if self.sums else None:
                checksums.check_header(file, self.header(file), recorded)
            self._file_sums[file] = recorded
        return self._file_sums[file]


def _is_index(path: StorePath) -> bool:
    return path.name.endswith(".index.json")
