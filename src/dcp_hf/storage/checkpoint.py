"""A checkpoint, on disk or remote. Files are opened only when something in them is asked for."""

import hashlib
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from dcp_hf.catalog import Catalog, TensorInfo
from dcp_hf.errors import Error, listing
from dcp_hf.names import ADAPTER_CONFIG
from dcp_hf.pieces import Window
from dcp_hf.saving.settings import Overrides
from dcp_hf.storage import checksums, folder, outages
from dcp_hf.storage.adapted import base_of
from dcp_hf.storage.blocks import Block, blocks_of
from dcp_hf.storage.credentials import scrub
from dcp_hf.storage.files import (
    File,
    changed,
    current_version,
    front_of,
    is_lfs_pointer,
    parse_object,
    read_bytes,
)
from dcp_hf.storage.folder import NoWeights
from dcp_hf.storage.header import Chunk, check_count, expected_header, read_header
from dcp_hf.storage.hub_ids import name_in_repo
from dcp_hf.storage.per_rank import assemble
from dcp_hf.storage.record import pending_files, pending_root
from dcp_hf.storage.remote.origin import REQUESTS, concurrently
from dcp_hf.storage.remote.path import AnyPath, RemotePath
from dcp_hf.storage.side_files.hub import fetch_side_files, uncached_file
from dcp_hf.storage.side_files.search import SideFile, side_files
from dcp_hf.storage.source import Source, locate
from dcp_hf.storage.urls import is_url

_PLANNED_FROM = (".safetensors", ".json")
# Several times the largest tokenizer.
_MAX_SIDE_BYTES = 200_000_000


class Checkpoint(Catalog):
    def __init__(
        self,
        path: str | os.PathLike[str],
        revision: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        base: "Checkpoint | None" = None,
        *,
        overrides: Sequence[Overrides] = (),
        verify: bool = False,
    ) -> None:
        outages.resume_waiting()
        self._path, self._revision, self._options = path, revision, storage_options
        self._base, self.overrides = base, tuple(overrides)
        self._verify, self._missed, self._adopted = verify, False, False
        # The weight files as they were when the names were read. No other version is opened.
        self._pinned: dict[AnyPath, File] | None = None
        self._crcs: dict[AnyPath, Mapping[str, int]] = {}
        self._headers: dict[AnyPath, dict[str, Chunk] | Error] = {}
        self._tensors: dict[str, tuple[TensorInfo, list[Chunk]]] = {}

    @cached_property
    def source(self) -> Source:
        return locate(self._path, self._revision, self._options)

    @property
    def version(self) -> str:
        """Differs between ranks that see different files, as far as that can be told."""
        if self.source.revision or not isinstance(self.folder, RemotePath):
            return self.source.revision
        config = (self._pending or self.folder) / folder.CONFIG
        files = {*self.roots, *self._contents, *([config] if self.stored_config else [])}
        return self.folder.origin.fingerprint(f.key for f in files if isinstance(f, RemotePath))

    @property
    def given_path(self) -> str:
        """The path before any link is followed, or a URL without its credentials."""
        text = os.fspath(self._path) or str(self.source.path)
        if is_url(text):
            return scrub(text)
        return str(Path(os.path.expanduser(text)).absolute())  # noqa: PTH111  (as in `locate`)

    @cached_property
    def weight_files(self) -> Sequence[File]:
        """The files that hold the tensors. Remote ones may be given without their sizes."""
        names = self.names
        if self._pinned is not None:
            return list(self._pinned.values())
        return list({id(c.file): c.file for name in names for c in self.chunks(name)}.values())

    @cached_property
    def signature(self) -> bytes:
        """A digest of where the weight files are, and of their sizes and times, or their tags."""
        described = self.source.revision or sorted(
            (str(path.absolute()), f"{size} {modified}")
            if isinstance(path, Path)
            else (path.key, path.origin.fingerprint([path.key]))
            for path, size, modified in self.weight_files
        )
        return hashlib.sha256(ascii(described).encode()).digest()[:16]

    def replaced(self) -> bool:
        """Tells whether a local path has come to name other files than those that were opened."""
        if self.source.repo or not isinstance(self.source.path, Path):
            return False
        try:
            # As a Path, a name that is gone is not taken for a Hub id.
            given = self._path if is_url(os.fspath(self._path)) else Path(self.given_path)
            moved = str(locate(given).path) != str(self.source.path.absolute())
        except Error:
            return True
        local = ((f.path, f) for f in self.weight_files if isinstance(f.path, Path))
        return moved or any(current_version(path) != file for path, file in local)

    @cached_property
    def stamp(self) -> object:
        """Changes whenever a file does that lies in the folder itself. None if nothing would."""
        if isinstance(self.folder, RemotePath):
            if self.source.revision:
                return str(self.source.path), self.source.revision
            entries = sorted((self.folder.origin.listing(self.folder.key) or {}).items())
            versions = [(name, e.version) for name, e in entries if name.endswith(_PLANNED_FROM)]
            tagged = versions and all(version and version.tag for _, version in versions)
            return (str(self.source.path), versions) if tagged else None
        try:
            found = {
                f.name: f.stat() for f in self.folder.iterdir() if f.name.endswith(_PLANNED_FROM)
            }
        except OSError:
            return None
        files = sorted((n, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in found.items())
        return str(self.folder.absolute() / self.source.path.name), files

    @property
    def flat(self) -> bool:
        """Whether `stamp` covers all the weights' files."""
        files = (*self.roots, *{id(each): each[0] for each in self.names.values()}.values())
        return all(f.parent == self.folder and f.name.endswith(_PLANNED_FROM) for f in files)

    @property
    def interrupted(self) -> bool:
        """Whether it is read through the recovery record of a save."""
        return self._pending is not None

    @property
    def pretrained_name(self) -> str | None:
        """The name by which `from_pretrained` would find the checkpoint. A URL has none."""
        local = str(self.folder.absolute()) if isinstance(self.folder, Path) else None
        _, commit, repo = self.source
        return repo if repo and not name_in_repo(self.folder, repo, commit) else local

    def carrier(self, names: Sequence[str] = ()) -> "Checkpoint":
        """Returns the checkpoint to copy tensors from. Raises if it no longer has `names`."""
        # A save to the source's own folder first finishes one that died there, and moves files.
        return self.reopened() if self.interrupted else self

    def reopened(self) -> "Checkpoint":
        """The same place as it is now, but a Hub id at the same commit."""
        alike = partial(Checkpoint, overrides=self.overrides, verify=self._verify)
        if isinstance(self.source.path, RemotePath):
            return self if self.source.repo else alike(self._path, None, self._options)
        return alike(self.source.path)

    @cached_property
    def folder(self) -> AnyPath:
        path = self.source.path
        return path if path.is_dir() else path.parent

    @cached_property
    def stored_config(self) -> Mapping[str, Any]:
        """The checkpoint's own `config.json`, whatever the caller overrides."""
        return folder.read_config(self._pending or self.folder)

    def adopt_config(self, config: Mapping[str, Any]) -> None:
        """Takes the config that these weights had when they were loaded, whatever is there now."""
        self.stored_config, self._adopted = config, True

    @cached_property
    def config(self) -> Mapping[str, Any]:
        """The config with the caller's overrides. An adapter passes those on to its base model."""
        if self.overrides and not self.stored_config and self.side_config(ADAPTER_CONFIG):
            return self.stored_config
        return self.overridden(self.stored_config)

    def overridden(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """The result of applying the caller's overrides to `config`."""
        for overrides in self.overrides:
            config = overrides.apply(config)
        return config

    @cached_property
    def _pending(self) -> AnyPath | None:
        """Where the rest of the files are, if a save died as it replaced the checkpoint."""
        with suppress(Error):
            if folder.read_config(self.folder) or not self.source.path.is_dir():
                return None
        return pending_files(self.folder)

    @cached_property
    def roots(self) -> list[AnyPath]:
        """The index, or else the safetensors files, from which the names come."""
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
    def names(self) -> Mapping[str, Sequence[AnyPath]]:
        """The files that hold each tensor: one, unless DCP wrote a file per rank."""
        if self.roots[0].name.endswith(".index.json"):
            index = folder.read_index(self.roots[0], self.locate)
            # By identity, since a path is slow to hash.
            files = {id(file): (file,) for file in index.values()}
            self._pin({file for (file,) in files.values()})
            return {name: files[id(file)] for name, file in index.items()}

        self._pin(set(self.roots))
        self._fetch_headers(self.roots)
        holders: dict[str, list[AnyPath]] = {}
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

    def _pin(self, paths: set[AnyPath]) -> None:
        """Notes the version of each weight file. Raises `NoWeights` if none has been fetched."""
        root, indexed = self.roots[0], self.roots[0].name.endswith(".index.json")
        found = {
            p: current_version(p) if isinstance(p, Path) else File(p, 0) for p in sorted(paths)
        }
        if indexed and (isinstance(root, RemotePath) or not all(found.values())):
            try:
                folder.check_present(root, paths)
            except Error as absent:
                # Trainers keep such folders, with an index, for the config and the tokenizer.
                none = not self._pending and not any(map(folder.listed, paths))
                raise (NoWeights(str(absent)) if none else absent) from None
        self._pinned = {path: file for path, file in found.items() if file}
        if found and all(file and is_lfs_pointer(file) for file in found.values()):
            raise NoWeights(
                f"{min(paths)} is a Git LFS pointer, not the file itself: run `git lfs pull`."
            )
        # The config may have been read before the weights were replaced.
        local = isinstance(self.folder, Path) and not (self._pending or self._adopted)
        if local and self.stored_config != folder.read_config(self.folder):
            raise changed(self.folder / folder.CONFIG)

    def locate(self, name: object, named_by: AnyPath) -> AnyPath:
        """The file that one of the checkpoint's own files calls `name`."""
        if self._pending and (waiting := folder.inside(self._pending, name, named_by)).exists():
            return waiting
        # An index that config.json names may lie in a subfolder, beside its shards.
        return folder.inside(self.folder if self._pending else named_by.parent, name, named_by)

    def info(self, name: str) -> TensorInfo:
        return self._tensor(name)[0]

    def expect(self, names: Iterable[str]) -> None:
        if isinstance(self.folder, RemotePath):
            self._fetch_headers({file for name in names for file in self.names.get(name, ())})

    def shape_is_recorded(self, name: str) -> bool:
        return all(chunk.start is None for chunk in self.chunks(name))

    def side_config(self, file: str) -> Mapping[str, Any]:
        if isinstance(self.folder, RemotePath):
            self.folder.origin.optional.add(file)
        waiting = self._pending and folder.read_config(self._pending, file)
        return waiting or folder.read_config(self.folder, file)

    def side_bytes(self, file: str) -> bytes | None:
        """Reads one side file at the top of the folder. Returns None if there is no such file."""
        waiting = self._pending and folder.listed(self._pending / file) and self._pending
        path, source = (waiting or self.folder) / file, self.source
        if isinstance(path, RemotePath):
            path.origin.optional.add(path.key)
        elif source.repo and not path.exists():
            with suppress(Error):
                remote = uncached_file(path, source.repo, source.revision, self._options)
                return read_bytes(remote, _MAX_SIDE_BYTES) if remote else None
        return read_bytes(path, _MAX_SIDE_BYTES) if path.exists() else None

    def integers(self, name: str) -> tuple[int, ...]:
        return tuple(self._values(name, self.chunks(name)[0]).tolist())

    def all_zero(self, names: Sequence[str]) -> set[str]:
        zero = set[str]()

        def check(name: str) -> None:
            parts = (self._values(name, chunk) for chunk in self.chunks(name) if chunk.size)
            if not any(part.bool().any() for part in parts):
                zero.add(name)

        self.expect(names)
        concurrently(partial(check, name) for name in names)
        return zero

    def _values(self, name: str, chunk: Chunk) -> torch.Tensor:
        """Reads a small tensor whole, flattened."""
        with front_of(chunk.file.path, 0) as (read, file):
            if file != chunk.file:
                raise changed(file.path)
            content = bytearray(read(chunk.position, chunk.position + chunk.size))
        if self._crcs_in(file.path).get(name) not in (None, zlib.crc32(content)):
            raise checksums.damaged(file.path, name)
        return torch.frombuffer(content, dtype=chunk.dtype)

    def adapted(self) -> Catalog:
        base = self._base
        if base and self.overrides:
            overrides = (*base.overrides, *self.overrides)
            base = Checkpoint(base._path, base._revision, base._options, overrides=overrides)
        return base_of(self, base, partial(Checkpoint, overrides=self.overrides))

    def chunks(self, name: str) -> list[Chunk]:
        return self._tensor(name)[1]

    def transposed(self, name: str) -> bool:
        """Whether the files have its rows as columns, so that any few cost as much as all."""
        return False

    def blocks(
        self, name: str, window: Window, tensor: torch.Tensor, shift: float
    ) -> Iterator[Block]:
        """The reads that bring a window of a stored tensor into `tensor`."""
        chunks = self.chunks(name)
        if self.sums:
            chunks = [c._replace(crc32=self._crcs_in(c.file.path).get(name)) for c in chunks]
        return blocks_of(name, chunks, window, tensor, shift)

    @cached_property
    def checksum_file(self) -> AnyPath | None:
        """The file of checksums that the index names, which may not have been copied along."""
        return self._checksum_file_of(self.roots[0])

    def _checksum_file_of(self, index: AnyPath) -> AnyPath | None:
        if not index.name.endswith(".index.json"):
            return None
        text = read_bytes(index, folder.MAX_INDEX_BYTES)
        # Most indexes name none, and need not be parsed again.
        if checksums.KEY.encode() not in text:
            return None
        metadata = parse_object(text, str(index)).get("metadata")
        if not isinstance(metadata, dict) or checksums.KEY not in metadata:
            return None
        return self.locate(metadata[checksums.KEY], index)

    @cached_property
    def sums(self) -> Mapping[AnyPath, checksums.FileSums]:
        """The checksums that reads are verified against, by file. There may be none."""
        try:
            path = self.checksum_file if self._verify else None
            # One shard that is read by itself is still covered by its folder's checksums.
            given = self.source.path
            alone = self._verify and isinstance(given, Path) and given.suffix == ".safetensors"
            if alone and (index := self.folder / folder.INDEX).exists():
                path = self._checksum_file_of(index)
            if isinstance(path, RemotePath):
                path.origin.optional.add(path.key)
            return checksums.read(path, self.locate) if path and path.exists() else {}
        except Error as cause:
            raise Error(
                f"{cause}\nTo do without checksums, use HFReader(path, verify=False)."
            ) from None

    def _crcs_in(self, file: AnyPath) -> Mapping[str, int]:
        if (crcs := self._crcs.get(file)) is None:
            if recorded := self.sums.get(file):
                checksums.check_header(file, self.header(file), recorded)
            crcs = self._crcs[file] = recorded.tensors if recorded else {}
        return crcs

    def side_files(self) -> list[SideFile]:
        """Lists the files that a save copies."""
        # A lone file's neighbors have to do with it only if a config.json says so.
        related = self.stored_config or self.source.path.is_dir()
        return side_files(self.side_folder()) if related else []

    def side_folder(self) -> AnyPath:
        """Where the tokenizer and the other side files are. From the Hub, it may fetch them."""
        source = self.source
        if source.repo and isinstance(self.folder, Path):
            fetch_side_files(self.folder, source.repo, source.revision, self._options)
        return self.reopened().folder

    def header(self, file: AnyPath) -> dict[str, Chunk]:
        if file not in self._headers:
            if not isinstance(file, RemotePath):
                self._read_header(file)
            elif self._missed:
                # DCP's default planner names one tensor at a time, and each round trip would wait
                # for the last. Whoever comes unannounced to a second file probably wants more.
                unread = sorted(self._contents.keys() - self._headers.keys() | {file})
                at = unread.index(file)
                self._fetch_headers([*unread[at:], *unread[:at]][:REQUESTS])
            else:
                self._missed = True
                self._fetch_headers([file])
        if isinstance(header := self._headers[file], Error):
            raise Error(str(header))
        return header

    @cached_property
    def _contents(self) -> Mapping[AnyPath, list[str]]:
        """The names that the index puts in each file; empty if there is no index."""
        contents: dict[AnyPath, list[str]] = {}
        if self.roots[0].name.endswith(".index.json"):
            for name, (file,) in self.names.items():
                contents.setdefault(file, []).append(name)
        return contents

    def _fetch_headers(self, files: Iterable[AnyPath]) -> None:
        unread = (f for f in files if isinstance(f, RemotePath) and f not in self._headers)
        concurrently(partial(self._read_header, f, self._contents.get(f)) for f in unread)

    def _read_header(self, file: AnyPath, names: list[str] | None = None) -> None:
        try:
            header = read_header(file, expected_header(names)) if names else read_header(file)
            pinned = (self._pinned or {}).get(file) if isinstance(file, Path) else None
            if pinned and any(chunk.file != pinned for chunk in islice(header.values(), 1)):
                raise changed(file)
            self._headers[file] = header
        except Error as error:
            self._headers[file] = error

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
