"""This module has the recovery record, which says what an interrupted save has left to do.

    {"version": 1, "publish": ["<file>", ...], "remove": ["<file>", ...]}

It counts only while the folder has no readable `config.json`. Before that the old checkpoint is
whole; after it the new one is, or somebody else has saved there since. An adapter's record has
another file name, and counts while there is no readable `adapter_config.json`.

This module has the format, and lets a reader see the folder as the save would have left it.
`commit/recovery.py` carries the record out.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from dcp_hf.errors import Error
from dcp_hf.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from dcp_hf.storage import folder
from dcp_hf.storage.files import StorePath

RECORD = "record.json"
ADAPTER_RECORD = "adapter-record.json"
# Each kind of record has a commit marker, which is withdrawn first and published last.
MARKER_BY_RECORD = {RECORD: folder.CONFIG, ADAPTER_RECORD: ADAPTER_CONFIG}
VERSION = 1


class Record(NamedTuple):
    """A `Record` lists the changes that turn the old checkpoint into the new one."""

    # The files to move from the workspace into the folder, in this order. The config follows them.
    publish: list[str]
    # The files to remove: the old weights, and the side files that went with them.
    remove: list[str]

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, **self._asdict()}).encode()

    @classmethod
    def parse(cls, content: bytes, path: object) -> "Record | None":
        """Returns the record in a file, or None if the save died while it wrote the file."""
        try:
            fields = json.loads(content)
        except (ValueError, RecursionError):
            return None
        if not isinstance(fields, dict) or fields.get("version") != VERSION:
            raise Error(f"{path} is from a later dcp-hf, whose save was cut short: upgrade.")
        return cls(*(folder.names_inside(fields.get(key), path) for key in cls._fields))


def pending_files(root: StorePath) -> StorePath | None:
    """Returns the folder with the files that an interrupted save has yet to move into `root`.

    The caller must have found no readable `config.json` in `root`.
    """
    return next((files for files, _ in _records(root)), None)


def pending_root(files: StorePath) -> str:
    """Returns the name of the file that lists a save's tensors, given its `pending_files`."""
    return ADAPTER_WEIGHTS if (files.parent / ADAPTER_RECORD).is_listed() else folder.INDEX


def pending_changes(root: StorePath) -> dict[str, StorePath | None]:
    """Returns each file that an interrupted save has yet to publish, or None if it is to go."""
    for files, record in _records(root):
        waiting = {name: files / name for name in record.publish if (files / name).is_listed()}
        return {**dict.fromkeys(record.remove), **waiting}
    return {}


def _records(root: StorePath) -> Iterator[tuple[StorePath, Record]]:
    """Yields the folder of staged files and the record of each save that has one in force."""
    for workspace in root.children():
        for path in workspace.children() if workspace.name.startswith(folder.WORKSPACE) else ():
            counts = path.name == RECORD or (path.name == ADAPTER_RECORD and not _has_adapter(root))
            if counts and (record := Record.parse(path.read_all(folder.MAX_INDEX_BYTES), path)):
                yield workspace / "files", record


def _has_adapter(root: StorePath) -> bool:
    with suppress(Error):
        return bool(folder.read_config(root, ADAPTER_CONFIG))
    return False
