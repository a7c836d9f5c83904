"""The recovery record: what a save has left to do while a folder is between two checkpoints.

    {"version": 1, "publish": ["<file>", ...], "remove": ["<file>", ...]}

It counts only while the folder has no readable `config.json`. Before that the old checkpoint is
whole; after it the new one is, or somebody else has saved there since. An adapter's record has
another file name, and counts while there is no readable `adapter_config.json`.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from dcp_hf.errors import Error
from dcp_hf.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from dcp_hf.storage import folder
from dcp_hf.storage.files import children, read_bytes
from dcp_hf.storage.remote.path import AnyPath

RECORD = "record.json"
ADAPTER_RECORD = "adapter-record.json"
# For each kind of record, the config that is voided first and written last.
CONFIGS = {RECORD: folder.CONFIG, ADAPTER_RECORD: ADAPTER_CONFIG}
VERSION = 1


class Record(NamedTuple):
    # From the workspace into the folder, in this order, and then the config if there is one.
    publish: list[str]
    # The old weights, and side files that went with them.
    remove: list[str]

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, **self._asdict()}).encode()

    @classmethod
    def parse(cls, content: bytes, path: AnyPath) -> "Record | None":
        """None if the save died as it wrote the record."""
        try:
            fields = json.loads(content)
        except (ValueError, RecursionError):
            return None
        if not isinstance(fields, dict) or fields.get("version") != VERSION:
            raise Error(f"{path} is from a later dcp-hf, whose save was cut short: upgrade.")
        return cls(*(folder.names_inside(fields.get(key), path) for key in cls._fields))


def pending_files(root: AnyPath) -> AnyPath | None:
    """Where the files are that an interrupted save has yet to move into `root`.

    The caller has found no readable `config.json` there.
    """
    return next((files for files, _ in _records(root)), None)


def pending_root(files: AnyPath) -> str:
    """The file that names the tensors of the save whose `pending_files` these are."""
    return ADAPTER_WEIGHTS if folder.listed(files.parent / ADAPTER_RECORD) else folder.INDEX


def pending_changes(root: AnyPath) -> dict[str, AnyPath | None]:
    """The files that such a save has yet to move, and with None those that it would remove."""
    for files, record in _records(root):
        waiting = {name: files / name for name in record.publish if folder.listed(files / name)}
        return {**dict.fromkeys(record.remove), **waiting}
    return {}


def _records(root: AnyPath) -> Iterator[tuple[AnyPath, Record]]:
    for workspace in children(root):
        for path in children(workspace) if workspace.name.startswith(folder.WORKSPACE) else ():
            if path.name not in CONFIGS or (path.name == ADAPTER_RECORD and _has_adapter(root)):
                continue
            if record := Record.parse(read_bytes(path, folder.MAX_INDEX_BYTES), path):
                yield workspace / "files", record


def _has_adapter(root: AnyPath) -> bool:
    with suppress(Error):
        return bool(folder.read_config(root, ADAPTER_CONFIG))
    return False
