"""This module has the transaction that writes a checkpoint in another framework's layout.

Other frameworks fix the names of their files and have no index. Each layout declares its commit
markers, which are withdrawn first and published last. The workspace looks like this:

    .converting-<id>/
      files/        the new files, where they can be renamed. Elsewhere they are written in place.
      planned.json  the names of the files that are written in place, so that they can be removed
      beside.json   the same for side files, which are decided on only at the end
      record.json   the recovery record, which is written once all files are whole
      marks/, removed/  as in the workspace of a save

Recovery differs from that of a save, because no reader follows this record. It counts for as long
as the commit marker is staged, so the next conversion finishes it even if the old marker is still
in place. For the same reason a conversion publishes its own files by carrying out its record.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from dcp_hf.conversion import manifest
from dcp_hf.conversion.manifest import Manifest
from dcp_hf.errors import Error, listing
from dcp_hf.layouts.registry import FRAMEWORKS
from dcp_hf.names import matches
from dcp_hf.storage import folder
from dcp_hf.storage.commit.listing import read_object
from dcp_hf.storage.commit.recovery import read_file_list
from dcp_hf.storage.commit.side_changes import (
    COPIED_KEY,
    Amend,
    OldCheckpoint,
    SideFilePlanner,
    checksum,
)
from dcp_hf.storage.commit.transaction import Transaction, overtaken
from dcp_hf.storage.commit.workspace import CREATED_SIDE_FILES, Workspace, workspaces_in
from dcp_hf.storage.folder import CONFIG, CONVERSION_WORKSPACE, encode_json, names_inside
from dcp_hf.storage.record import RECORD
from dcp_hf.storage.side_files.search import BOOKKEEPING, TENSOR_FILES, TOP_BOOKKEEPING, SideFile
from dcp_hf.storage.stores.store import Blocks, Entry, Needs, Store

_PLANNED = "planned.json"
# The name under which a marker's placeholder is staged.
_PLACEHOLDER = ".tracker"
# The key in the manifest's provenance for the CRC-32 of config.json as it was written.
_CONFIG_SUM = "config_crc32"
# The files and folders that hold a checkpoint of some framework.
_WEIGHTS = (
    *("*.safetensors", "*.index.json", "*.distcp", "*.ckpt", "*.bin", "*.pt"),
    *("iter_*", "release"),
)

# These cover all layouts, since the old checkpoint or a dead conversion may be in any of them.
_EXTRA_MARKERS = {name for layout in FRAMEWORKS.values() for name in layout.extra_markers}
_PLACEHOLDERS = {
    layout.commit_marker: layout.marker_placeholder
    for layout in FRAMEWORKS.values()
    if layout.marker_placeholder
}


class ConversionTransaction(Transaction):
    """A `ConversionTransaction` makes a conversion the content of a folder.

    Args:
        new: The manifest to write. Its `files` are the layout's own, with the commit marker last.
        documents: The content of those among them that hold no tensors.
        amend: Applies the conversion's changes to the content of a `generation_config.json`.
    """

    _workspace_prefix = CONVERSION_WORKSPACE

    def __init__(
        self,
        store: Store,
        new: Manifest,
        documents: Mapping[str, bytes],
        side_files: Iterable[SideFile],
        amend: Amend,
        *,
        overwrite: bool,
    ) -> None:
        super().__init__(store, overwrite=overwrite, several_hosts=False)
        self._new, self._documents = new, documents
        side_files = [file for file in side_files if file.name not in new.files]
        self._side_names = {file.name for file in side_files}
        if not workspaces_in(before := store.list(), CONVERSION_WORKSPACE):
            self._check_replaceable(before)

        needs = Needs(reads=True, multipart=True)
        with self._claiming(), store.preflight(self.workspace.name, needs):
            top_level = {name.partition("/")[0] for name in (*new.files, manifest.NAME)}
            self._check_removable(top_level & before.keys())
            others = self._stop_other_writers(before)
            for name in others if self.workspace.abilities.deletes else ():
                self._recover(name)
            self._before = store.list()
            self._old = old = self._check_replaceable(self._before)
            # Under its final name, a file could replace that of a later conversion.
            if not self.workspace.use_renames(store) and old:
                raise Error(
                    f"{store.label} holds a checkpoint, and cannot rename files, so it cannot be "
                    "replaced safely: name a new folder."
                )
            replaced = OldCheckpoint(old.config, old.provenance) if old else None
            self._side_planner = SideFilePlanner(store, side_files, replaced, amend)
            self._plan(self._side_planner.list_relevant(self._before))
            self._declare_new(_PLANNED, [manifest.NAME, *new.files])

    def publish(self, sizes: Mapping[str, int]) -> None:
        """Commits the conversion, once the files with its tensors are durable.

        Args:
            sizes: The size that each of those files must have.
        """
        store, workspace, (*layout_files, marker) = self._store, self.workspace, self._new.files
        with self._committing():
            workspace.check(store)
            self._check_sizes(
                sizes,
                "Give all ranks one path, on storage that they share, and run one conversion at a "
                "time there",
            )
            # The user may have put files into the folder meanwhile.
            if (present := self._side_planner.list_relevant(store.list())) != self._present:
                self._plan(present)
            encoded = self._write_small_files()
            if workspace.abilities.renames:
                store.sync(workspace.file(""))
                side_files = (file.name for file in self._side_changes.write)
                publish = [*layout_files, *side_files, manifest.NAME, marker]
                remove = [*self._side_changes.remove, *_layout_files(self._old)]
                self._write_durably(RECORD, encode_json({"publish": publish, "remove": remove}))
                try:
                    self._carry_out(workspace.name, publish, remove)
                finally:
                    workspace.check(store)
            elif store.read(manifest.NAME) != encoded:
                # A later conversion has written an equal marker, so the conditional write passed.
                raise overtaken(store)

    def _roll_back(self) -> None:
        store, workspace = self._store, self.workspace
        if not workspace.revoked(store):
            self._recover(workspace.name)
        elif RECORD not in store.list(workspace.name):
            # With a record, the conversion that has taken over may be finishing this one.
            store.remove_folder(workspace.name)
        if not workspace.abilities.renames and manifest.NAME in store.list():
            # Files that were written after another conversion took over do not belong with it.
            theirs = {*self._read_manifest().files, *self._before}
            store.each(store.remove, set(self._new.files) - theirs)

    def _check_replaceable(self, entries: Mapping[str, Entry]) -> Manifest | None:
        """Raises unless the folder may be written. Returns the manifest of a conversion in it."""
        store, marker = self._store, self._new.files[-1]
        old = self._read_manifest() if manifest.NAME in entries else None
        converted = {PurePosixPath(name).parts[0] for name in (old.files if old else ())}
        unknown = entries.keys() - converted - self._side_names
        subfolders = {name.partition("/")[0] for name in self._new.files if "/" in name}
        if foreign := [n for n in unknown if n in (marker, *subfolders) or matches(n, _WEIGHTS)]:
            heading = f"{store.label} holds files that no conversion wrote. Name a new folder:"
            raise Error(listing(heading, sorted(foreign)))
        self._check_overwrite("a checkpoint", old.files if old else [])
        if old and CONFIG in entries and _CONFIG_SUM in old.provenance:
            content = store.read(CONFIG)
            edited = checksum([content]) != old.provenance[_CONFIG_SUM]
            if edited and content != self._documents.get(CONFIG):
                raise Error(
                    f"{store.label}/{CONFIG} has been edited since it was converted, and the edit "
                    "would be lost: move the file away, or name a new folder."
                )
        return old

    def _read_manifest(self) -> Manifest:
        where = f"{self._store.label}/{manifest.NAME}"
        return Manifest.decode(self._store.read(manifest.NAME), where)

    def _plan(self, present: dict[str, Entry]) -> None:
        """Decides on the side files, given those that the folder has."""
        self._present = present
        self._side_changes = self._side_planner.plan(present, self._new.config)
        self._check_removable({file.name for file in self._side_changes.write} & present.keys())

    def _declare_new(self, file_list: str, names: Sequence[str]) -> None:
        """Declares the files that will be written in place.

        A list is never rewritten, since some mounts would have to remove the old one first.
        """
        if not self.workspace.abilities.renames:
            self.workspace.check(self._store)
            self._declare(file_list, (name for name in names if name not in self._before))

    def _write_small_files(self) -> bytes:
        """Writes the documents and side files, with the marker last. Returns the manifest."""
        store, workspace, (*layout_files, marker) = self._store, self.workspace, self._new.files
        side_files, stale, provenance = self._side_changes
        added = [file.name for file in side_files if file.name not in self._present]
        self._declare_new(CREATED_SIDE_FILES, added)
        if CONFIG in self._documents:
            provenance[_CONFIG_SUM] = checksum([self._documents[CONFIG]])
        copies = [name for name in provenance[COPIED_KEY] if name not in stale]
        files = [*layout_files, *copies, manifest.NAME, marker]
        encoded = self._new._replace(files=files, provenance=provenance).encode()
        documents = {**self._documents, manifest.NAME: encoded}

        def write(file: SideFile) -> None:
            # A layout's other documents, such as Megatron's tracker, replace any that are there.
            new = file.name in (*added, manifest.NAME, marker)
            write_file(store, workspace, file.name, file.size, file.blocks, exclusive=new)

        others = [SideFile.of(name, text) for name, text in documents.items() if name != marker]
        store.each(write, [*others, *side_files])
        self._check_no_save()
        write(SideFile.of(marker, documents[marker]))
        return encoded

    def _check_no_save(self) -> None:
        """Raises if a save has begun in the folder. A save makes the same check for conversions."""
        entries = self._store.list()
        saves = {*workspaces_in(entries, folder.WORKSPACE), *(entries.keys() & {folder.INDEX})}
        if saves - self._before.keys():
            raise overtaken(self._store)

    def _recover(self, name: str) -> None:
        """Finishes the conversion in the workspace `name` if it has a record, or rolls it back."""
        store, entries = self._store, self._store.list(name)
        if record := RECORD in entries and read_object(store, f"{name}/{RECORD}"):
            publish, remove = (
                names_inside(record.get(k), Path(name)) for k in ("publish", "remove")
            )
            self._carry_out(name, publish, remove)
        elif _PLANNED in entries:
            planned = read_file_list(store, f"{name}/{_PLANNED}")
            # The commit marker is the last file. A mount may show it before it has any content.
            if planned and not (store.entry(planned[-1]) or Entry(0)).size:
                if CREATED_SIDE_FILES in entries:
                    planned = [*read_file_list(store, f"{name}/{CREATED_SIDE_FILES}"), *planned]
                store.abort_uploads(set(planned).__contains__)
                self.workspace.remove(store, planned)
        store.remove_folder(name)

    def _carry_out(self, name: str, publish: list[str], remove: list[str]) -> None:
        """Carries out the record of the workspace `name`. It can be repeated after any crash.

        Args:
            publish: The new files, with their commit marker last.
            remove: The old files, with their commit marker last.
        """
        store, staged = self._store, f"{name}/files"
        if not publish or not store.entry(f"{staged}/{publish[-1]}"):
            return
        *files, marker = publish
        # A conversion that was stopped may have written its record after its files were removed.
        if self._is_in_force(marker) and not all(store.entry(f"{staged}/{f}") for f in publish):
            return
        # If an extra marker is no longer staged, the one in place is already the new one.
        extra = [f for f in files if f in _EXTRA_MARKERS and store.entry(f"{staged}/{f}")]
        obsolete = set(remove).difference(publish)
        markers = {marker, *extra, *remove[-1:], *(obsolete & _EXTRA_MARKERS)}
        for old_marker in markers & _PLACEHOLDERS.keys():
            self._put_placeholder(old_marker)
        self._withdraw(markers - _PLACEHOLDERS.keys())

        for file in files:
            if file not in _EXTRA_MARKERS:
                with suppress(FileNotFoundError):
                    store.rename(f"{staged}/{file}", file)
        self.workspace.remove(store, obsolete)
        store.each(store.sync, {file.rpartition("/")[0] for file in publish})
        for new_marker in (*extra, marker):
            store.rename(f"{staged}/{new_marker}", new_marker)
            store.sync(new_marker.rpartition("/")[0])

    def _is_in_force(self, marker: str) -> bool:
        """Returns whether the folder has this commit marker, and not just its placeholder."""
        if not self._store.entry(marker):
            return False
        return marker not in _PLACEHOLDERS or self._store.read(marker) != _PLACEHOLDERS[marker]

    def _put_placeholder(self, marker: str) -> None:
        """Withdraws a commit marker whose mere absence would not make its loader fail."""
        store, staged = self._store, self.workspace.file(_PLACEHOLDER)
        if store.entry(marker):
            store.put(staged, _PLACEHOLDERS[marker])
            self.workspace.check(store)
            store.rename(staged, marker)


def write_file(
    store: Store,
    workspace: Workspace,
    name: str,
    size: int,
    blocks: Blocks,
    *,
    exclusive: bool = True,
) -> None:
    """Writes one of a conversion's files, on any rank, unless the conversion has been stopped.

    Under its final name, the file must not replace that of a later conversion to the folder. So the
    write is conditional if it can be, and otherwise its last block waits for one more check.

    Args:
        exclusive: Whether to fail if the store can tell that the file is there already.
    """

    def checked() -> Iterator[bytes | memoryview]:
        left = size
        for block in blocks():
            if (left := left - len(block)) <= 0:
                workspace.check(store)
            workspace.check_periodically(store)
            yield block

    if not store.conditional_writes:
        # In such a store, an old file is gone as soon as the new one is opened.
        workspace.check(store)
    try:
        (store.create if exclusive else store.stream)(workspace.shard(name), size, checked)
    except FileExistsError:
        raise overtaken(store) from None


def _layout_files(old: Manifest | None) -> list[str]:
    """Returns the files of a conversion other than its side files, with the commit marker last."""
    if old is None:
        return []
    if isinstance(copies := old.provenance.get(COPIED_KEY), dict):
        return [name for name in old.files if name not in copies]
    # Without provenance, nothing shows whether a side file has been edited, so they all stay.
    patterns = (*TENSOR_FILES, *BOOKKEEPING, *TOP_BOOKKEEPING, "release/*")
    return [*(name for name in old.files[:-1] if matches(name, patterns)), old.files[-1]]
