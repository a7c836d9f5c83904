"""Makes a conversion the folder's content, so that wherever it dies no loader finds a mix.

Other stacks fix their files' names and have no index. What each has is a *gate*: a small file
without which its loader fails. The gate goes first and comes last.

.converting-<id>/
  files/        the new files, where they can be renamed later. Elsewhere they are written in place.
  planned.json  the names of those that are written in place, so that they can be taken back
  record.json   once all are whole: what is left to do. The next conversion finishes it.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from uuid import uuid4

from dcp_hf.conversion import manifest
from dcp_hf.conversion.manifest import Manifest
from dcp_hf.errors import Error, listing
from dcp_hf.planners.globs import matches
from dcp_hf.storage.folder import encode_json, names_inside
from dcp_hf.storage.saving.leftovers import read_object
from dcp_hf.storage.stores.store import Store

WORKSPACE = ".converting-"
_PLANNED, _RECORD = "planned.json", "record.json"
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


class Workspace(NamedTuple):
    name: str
    renames: bool

    def file(self, name: str) -> str:
        return f"{self.name}/files/{name}" if self.renames else name


class Commit:
    """For the first rank. `names` are those of all the new files, the gate last."""

    def __init__(self, store: Store, names: Sequence[str], *, overwrite: bool) -> None:
        self._store, self._names = store, list(names)
        for dead in (name for name in store.list() if name.startswith(WORKSPACE)):
            _clear(store, dead)
        present = store.list()
        self._old = self._converted() if manifest.NAME in present else []
        # A tokenizer or a licence that is there already may be replaced. Weights may not.
        ours, gate = {PurePosixPath(name).parts[0] for name in self._old}, names[-1]
        if others := [n for n in present.keys() - ours if n == gate or matches(n, _WEIGHTS)]:
            heading = f"{store.label} holds files that no conversion wrote. Name a new folder:"
            raise Error(listing(heading, sorted(others)))
        if self._old and not overwrite:
            remedy = "Name a new folder, or pass overwrite=True"
            raise Error(listing(f"{store.label} holds a checkpoint. {remedy}:", self._old))

        name = WORKSPACE + uuid4().hex[:16]
        self.workspace = Workspace(name, store.probe(name, several_hosts=False).renames)
        if not self.workspace.renames:
            if self._old:
                store.remove_folder(name)
                raise Error(
                    f"{store.label} holds a checkpoint, and cannot rename files, so it cannot be "
                    "replaced safely: name a new folder."
                )
            new = [name for name in names if name not in present]
            store.put(f"{name}/{_PLANNED}", encode_json({"files": new}))

    def finish(self, sizes: Mapping[str, int], documents: Mapping[str, bytes]) -> None:
        """The tensors' files are durable, and have `sizes`. `documents` are the others."""
        store, workspace, gate = self._store, self.workspace, self._names[-1]
        store.each(lambda n: store.put(workspace.file(n), documents[n]), documents.keys() - {gate})
        self._check(sizes)
        store.put(workspace.file(gate), documents[gate])
        if workspace.renames:
            store.sync(workspace.file(""))
            record = {"publish": self._names, "remove": self._old}
            store.put(f"{workspace.name}/{_RECORD}", encode_json(record))
            store.sync(workspace.name)
        _clear(store, workspace.name)

    def abort(self) -> None:
        """What cannot be taken back now is left to the next conversion."""
        with suppress(OSError, Error):
            _clear(self._store, self.workspace.name)

    def _converted(self) -> list[str]:
        where = f"{self._store.label}/{manifest.NAME}"
        return Manifest.decode(self._store.read(manifest.NAME), where).files

    def _check(self, sizes: Mapping[str, int]) -> None:
        store, workspace = self._store, self.workspace
        paths = {name: workspace.file(name).rpartition("/") for name in sizes}
        listed = {folder: store.list(folder) for folder in {path[0] for path in paths.values()}}
        found = {name: listed[folder].get(base) for name, (folder, _, base) in paths.items()}
        wrong = [name for name, entry in found.items() if not entry or entry.size != sizes[name]]
        if wrong or not store.list(workspace.name):
            heading = (
                f"These files did not arrive whole in {store.label}. Give all ranks one path, on "
                "storage that they share, and run one conversion at a time there:"
            )
            raise Error(listing(heading, wrong or sizes))


def _clear(store: Store, workspace: str) -> None:
    """Finishes a conversion whose files are all whole, and takes back any other."""
    where, held = Path(workspace), store.list(workspace)
    if record := _RECORD in held and read_object(store, f"{workspace}/{_RECORD}"):
        publish, remove = (names_inside(record.get(key), where) for key in ("publish", "remove"))
        _swap(store, Workspace(workspace, True), publish, remove)
    elif planned := _PLANNED in held and read_object(store, f"{workspace}/{_PLANNED}"):
        names = names_inside(planned.get("files"), where)
        if names and not _exists(store, names[-1]):
            store.abort_uploads(set(names).__contains__)
            store.each(store.remove, names)
    store.remove_folder(workspace)


def _swap(store: Store, workspace: Workspace, publish: list[str], remove: list[str]) -> None:
    """Each list ends with its gate. It can be run again after a crash at any point."""
    if not publish or not _exists(store, workspace.file(publish[-1])):
        return
    for gate in {*remove[-1:], publish[-1]}:
        store.remove(gate)
    store.sync()
    for name in publish[:-1]:
        with suppress(FileNotFoundError):
            store.rename(workspace.file(name), name)
    store.each(store.remove, set(remove).difference(publish))
    store.each(store.sync, {name.rpartition("/")[0] for name in publish})
    store.rename(workspace.file(publish[-1]), publish[-1])
    store.sync()


def _exists(store: Store, name: str) -> bool:
    folder, _, base = name.rpartition("/")
    return base in store.list(folder)
