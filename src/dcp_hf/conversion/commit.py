"""Makes a conversion the folder's content, so that wherever it dies no loader finds a mix.

Other stacks fix their files' names and have no index. What each has is a *gate*: a small file
without which its loader fails. The gate goes first and comes last. The `megatron` layout has a
second one for ms-swift, which reads the same tensors through another folder.

.converting-<id>/
  files/        the new files, where they can be renamed later. Elsewhere they are written in place.
  planned.json  the names of those that are written in place, so that they can be taken back
  record.json   once all are whole: what is left to do. The next conversion finishes it.
  marks/, removed/  as in the workspace of a save
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from dcp_hf.conversion import manifest
from dcp_hf.conversion.manifest import Manifest
from dcp_hf.errors import Error, listing
from dcp_hf.layouts.megatron.torch_dist.files import SWIFT_COMMIT_MARKER, TRACKER
from dcp_hf.names import matches
from dcp_hf.storage import folder
from dcp_hf.storage.commit.leftovers import read_object
from dcp_hf.storage.commit.side_changes import COPIED, Amend, Replaced, SidePlanner, checksum
from dcp_hf.storage.commit.takeover import new_workspace, overtaken, take_over, workspaces_in
from dcp_hf.storage.commit.workspace import Workspace
from dcp_hf.storage.commit.write_once import check_nothing_to_remove, tidy_up
from dcp_hf.storage.folder import CONFIG, encode_json, names_inside
from dcp_hf.storage.record import RECORD
from dcp_hf.storage.side_files import kinds
from dcp_hf.storage.side_files.search import SideFile
from dcp_hf.storage.stores.store import Blocks, Entry, Needs, Store

WORKSPACE = folder.CONVERSION_WORKSPACE
_PLANNED = "planned.json"
# The key in the manifest's notes for the CRC-32 of config.json as it was written.
_CONFIG_SUM = "config_crc32"
# Without a tracker, Megatron would start from random weights. On this one it fails.
_VOID, _VOID_TRACKER = ".tracker", b"A conversion is replacing this checkpoint.\n"
_WEIGHTS = (
    "*.safetensors",
    "*.index.json",
    "*.distcp",
    "*.ckpt",
    "*.bin",
    "*.pt",
    "iter_*",
    "release",
)


class Commit:
    """For the first rank.

    Args:
        record: Its `files` are the layout's own, with the gate last.
        documents: The content of those among them that hold no tensors.
    """

    def __init__(
        self,
        store: Store,
        record: Manifest,
        documents: Mapping[str, bytes],
        side_files: Iterable[SideFile],
        amend: Amend,
        *,
        overwrite: bool,
    ) -> None:
        self._store, self._record, self._documents = store, record, documents
        side_files = [file for file in side_files if file.name not in record.files]
        self._offered, self._overwrite = {file.name for file in side_files}, overwrite
        if not workspaces_in(before := store.list(), WORKSPACE):
            self._check_replaceable(before)

        with (
            new_workspace(store, WORKSPACE, several_hosts=False) as self.workspace,
            store.preflight(self.workspace.name, Needs(reads=True, multipart=True)),
        ):
            tops = {name.partition("/")[0] for name in (*record.files, manifest.NAME)}
            check_nothing_to_remove(store, self.workspace, tops & before.keys())
            others = take_over(store, self.workspace, WORKSPACE, before)
            for other in others if self.workspace.abilities.deletes else ():
                _clear(store, other, self.workspace)
            self._before = store.list()
            self._old = old = self._check_replaceable(self._before)
            # Under its final name, a file could replace that of a later conversion.
            if not self.workspace.use_renames(store) and old:
                raise Error(
                    f"{store.label} holds a checkpoint, and cannot rename files, so it cannot be "
                    "replaced safely: name a new folder."
                )
            replaced = Replaced(old.config, old.notes) if old else None
            self._sides = SidePlanner(store, side_files, replaced, amend)
            self._plan(self._sides.survey(self._before))
            # Where nothing can be replaced, the list is written only once.
            self._declare([] if self.workspace.abilities.deletes else sorted(self._offered))

    def finish(self, sizes: Mapping[str, int]) -> None:
        """The tensors' files are durable, and have `sizes`."""
        store, workspace, (*layout, gate) = self._store, self.workspace, self._record.files
        self._check_sizes(sizes)
        # The caller may have put files there meanwhile.
        if (present := self._sides.survey(store.list())) != self._present:
            self._plan(present)
        write, stale, notes = self._changes
        added = [file.name for file in write if file.name not in present]
        if workspace.abilities.deletes:
            self._declare(added)
        if CONFIG in self._documents:
            notes[_CONFIG_SUM] = checksum([self._documents[CONFIG]])
        copies = [name for name in notes[COPIED] if name not in stale]
        record = self._record._replace(files=[*layout, *copies, manifest.NAME, gate], notes=notes)
        documents = {**self._documents, manifest.NAME: record.encode()}
        small = [SideFile.of(name, text) for name, text in documents.items() if name != gate]

        def put(file: SideFile) -> None:
            # A layout's small files, such as Megatron's tracker, replace any that are there.
            fresh = file.name in (*added, manifest.NAME, gate)
            write_file(store, workspace, file.name, file.size, file.blocks, fresh=fresh)

        store.each(put, [*small, *write])
        self._check_alone()
        put(SideFile.of(gate, documents[gate]))
        if workspace.abilities.renames:
            store.sync(workspace.file(""))
            publish = [*layout, *(file.name for file in write), manifest.NAME, gate]
            remove = [*stale, *_layout_files(self._old)]
            store.put(
                f"{workspace.name}/{RECORD}", encode_json({"publish": publish, "remove": remove})
            )
            store.sync(workspace.name)
            try:
                _swap(store, workspace.name, workspace, publish, remove)
            finally:
                workspace.check(store)
        elif store.read(manifest.NAME) != documents[manifest.NAME]:
            # A later conversion has written an equal gate, so the conditional write went through.
            raise overtaken(store)
        tidy_up(store, workspace, lambda: store.remove_folder(workspace.name))

    def abort(self) -> None:
        """What cannot be taken back now is left to the next conversion."""
        store, workspace = self._store, self.workspace
        with suppress(OSError, Error):
            if not workspace.revoked(store):
                _clear(store, workspace.name, workspace)
            elif RECORD not in store.list(workspace.name):
                # With a record, the conversion that has taken over may be finishing this one.
                store.remove_folder(workspace.name)
            if not workspace.abilities.renames and manifest.NAME in store.list():
                # What this one has written since another took over does not belong with that.
                theirs = {*self._manifest().files, *self._before}
                store.each(store.remove, set(self._record.files) - theirs)

    def _check_replaceable(self, present: Mapping[str, Entry]) -> Manifest | None:
        """Returns the manifest of the conversion that the folder holds."""
        store, gate = self._store, self._record.files[-1]
        old = self._manifest() if manifest.NAME in present else None
        ours = {PurePosixPath(name).parts[0] for name in (old.files if old else ())}
        unknown = present.keys() - ours - self._offered
        subfolders = {name.partition("/")[0] for name in self._record.files if "/" in name}
        if others := [n for n in unknown if n in (gate, *subfolders) or matches(n, _WEIGHTS)]:
            heading = f"{store.label} holds files that no conversion wrote. Name a new folder:"
            raise Error(listing(heading, sorted(others)))
        if old and not self._overwrite:
            remedy = "Name a new folder, or pass overwrite=True"
            raise Error(listing(f"{store.label} holds a checkpoint. {remedy}:", old.files))
        if old and CONFIG in present and _CONFIG_SUM in old.notes:
            content = store.read(CONFIG)
            if checksum([content]) != old.notes[_CONFIG_SUM] and content != self._documents.get(
                CONFIG
            ):
                raise Error(
                    f"{store.label}/{CONFIG} has been edited since it was converted, and the edit "
                    "would be lost: move the file away, or name a new folder."
                )
        return old

    def _check_alone(self) -> None:
        """A save in Hugging Face's layout makes the same check for conversions."""
        entries = self._store.list()
        saves = {*workspaces_in(entries, folder.WORKSPACE), *(entries.keys() & {folder.INDEX})}
        if saves - self._before.keys():
            raise overtaken(self._store)

    def _plan(self, present: dict[str, Entry]) -> None:
        self._present, self._changes = present, self._sides.plan(present, self._record.config)
        written = {file.name for file in self._changes[0]}
        check_nothing_to_remove(self._store, self.workspace, written & present.keys())

    def _declare(self, side_files: Sequence[str]) -> None:
        store, workspace = self._store, self.workspace
        if not workspace.abilities.renames:
            names = [*side_files, manifest.NAME, *self._record.files]
            new = [name for name in names if name not in self._before]
            workspace.check(store)
            store.put(f"{workspace.name}/{_PLANNED}", encode_json({"files": new}))

    def _manifest(self) -> Manifest:
        where = f"{self._store.label}/{manifest.NAME}"
        return Manifest.decode(self._store.read(manifest.NAME), where)

    def _check_sizes(self, sizes: Mapping[str, int]) -> None:
        store, workspace = self._store, self.workspace
        workspace.check(store)
        paths = {name: workspace.shard(name).rpartition("/") for name in sizes}
        listed = {parent: store.list(parent) for parent in {path[0] for path in paths.values()}}
        found = {name: listed[parent].get(base) for name, (parent, _, base) in paths.items()}
        if wrong := [
            name for name, entry in found.items() if not entry or entry.size != sizes[name]
        ]:
            heading = (
                f"These files did not arrive whole in {store.label}. Give all ranks one path, on "
                "storage that they share, and run one conversion at a time there:"
            )
            raise Error(listing(heading, wrong))


def write_file(
    store: Store, workspace: Workspace, name: str, size: int, blocks: Blocks, *, fresh: bool = True
) -> None:
    """Writes one of a conversion's files, unless the conversion has been stopped.

    Under its final name, the file must not replace that of a later conversion to the folder. So the
    write is conditional if it can be, and otherwise its last block waits for one more check.
    """

    def checked() -> Iterator[bytes | memoryview]:
        left = size
        for block in blocks():
            if (left := left - len(block)) <= 0:
                workspace.check(store)
            workspace.check_now_and_then(store)
            yield block

    if not store.conditional_writes:
        # Here an old file is gone as soon as the new one is opened.
        workspace.check(store)
    try:
        (store.create if fresh else store.stream)(workspace.shard(name), size, checked)
    except FileExistsError:
        raise overtaken(store) from None


def _layout_files(old: Manifest | None) -> list[str]:
    """The files of a conversion other than its side files, with the gate last."""
    if old is None:
        return []
    if isinstance(copies := old.notes.get(COPIED), dict):
        return [name for name in old.files if name not in copies]
    # Without notes, nothing shows whether a side file has been edited, so they all stay.
    patterns = (*kinds.TENSOR_FILES, *kinds.BOOKKEEPING, *kinds.TOP_BOOKKEEPING)
    own = [name for name in old.files[:-1] if matches(name, (*patterns, "release/*"))]
    return [*own, old.files[-1]]


def _is_open(store: Store, gate: str) -> bool:
    return bool(store.entry(gate)) and (gate != TRACKER or store.read(gate) != _VOID_TRACKER)


def _clear(store: Store, name: str, actor: Workspace) -> None:
    """Finishes a conversion whose files are all whole, and takes back any other."""
    where, held = Path(name), store.list(name)
    if record := RECORD in held and read_object(store, f"{name}/{RECORD}"):
        publish, remove = (names_inside(record.get(key), where) for key in ("publish", "remove"))
        _swap(store, name, actor, publish, remove)
    elif planned := _PLANNED in held and read_object(store, f"{name}/{_PLANNED}"):
        names = names_inside(planned.get("files"), where)
        if names and not store.entry(names[-1]):
            store.abort_uploads(set(names).__contains__)
            actor.remove(store, names)
    store.remove_folder(name)


def _swap(store: Store, name: str, actor: Workspace, publish: list[str], remove: list[str]) -> None:
    """Each list ends with its gate. It can be run again after a crash at any point."""
    files = f"{name}/files"
    if not publish or not store.entry(f"{files}/{publish[-1]}"):
        return
    # A conversion that was stopped may have written its record after its files were removed.
    if _is_open(store, publish[-1]) and not all(store.entry(f"{files}/{f}") for f in publish):
        return
    gates = {*remove[-1:], publish[-1]}
    second_gate = SWIFT_COMMIT_MARKER in publish and store.entry(f"{files}/{SWIFT_COMMIT_MARKER}")
    # If it is to be published and no longer staged, the one in place is already the new one.
    if second_gate or (SWIFT_COMMIT_MARKER in remove and SWIFT_COMMIT_MARKER not in publish):
        gates.add(SWIFT_COMMIT_MARKER)
    if TRACKER in gates and store.entry(TRACKER):
        store.put(actor.file(_VOID), _VOID_TRACKER)
        actor.check(store)
        store.rename(actor.file(_VOID), TRACKER)
    actor.remove(store, gates - {TRACKER})
    store.sync()
    for file in (file for file in publish[:-1] if file != SWIFT_COMMIT_MARKER):
        with suppress(FileNotFoundError):
            store.rename(f"{files}/{file}", file)
    actor.remove(store, set(remove).difference(publish))
    store.each(store.sync, {file.rpartition("/")[0] for file in publish})
    if second_gate:
        store.rename(f"{files}/{SWIFT_COMMIT_MARKER}", SWIFT_COMMIT_MARKER)
        store.sync(SWIFT_COMMIT_MARKER.rpartition("/")[0])
    store.rename(f"{files}/{publish[-1]}", publish[-1])
    store.sync()
