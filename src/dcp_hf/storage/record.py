"""The recovery record: what a save has left to do while a folder is between two checkpoints.

    {"version": 1, "publish": ["<file>", ...], "remove": ["<file>", ...]}

It counts only while the folder has no readable `config.json`. Before that the old checkpoint is
whole; after it the new one is, or somebody else has saved there since.
"""

import json
from typing import NamedTuple

from dcp_hf.errors import Error
from dcp_hf.storage import folder
from dcp_hf.storage.files import children, read_bytes
from dcp_hf.storage.remote.path import AnyPath

RECORD = "record.json"
VERSION = 1


class Record(NamedTuple):
    # From the workspace into the folder, in this order, and then `config.json` if there is one.
    publish: list[str]
    # The old weights.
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
    """Where the files are that an interrupted save has yet to move into `root`."""
    for workspace in children(root):
        path = workspace / RECORD
        if (
            workspace.name.startswith(folder.WORKSPACE)
            and path in children(workspace)
            and Record.parse(read_bytes(path, folder.MAX_INDEX_BYTES), path)
        ):
            return workspace / "files"
    return None
