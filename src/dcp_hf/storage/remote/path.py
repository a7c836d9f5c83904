"""A remote file or folder, with those of `Path`'s methods that choosing files needs."""

from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from dcp_hf.storage.remote.origin import Origin


@dataclass(frozen=True, order=True, repr=False)
class RemotePath:
    origin: Origin = field(compare=False)
    # Relative to the origin's folder.
    key: str = ""

    def __str__(self) -> str:
        return self.origin.url(self.key)

    __repr__ = __str__

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(self.origin, PurePosixPath(self.key, name).as_posix())

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.origin, self.key.rpartition("/")[0])

    @property
    def size(self) -> int:
        return self.origin.version(self.key).size

    def exists(self) -> bool:
        """Whether it is a file."""
        return self.origin.exists(self.key)

    def is_dir(self) -> bool:
        entry = (self.origin.listing(self.parent.key) or {}).get(self.name)
        return not self.key or bool(entry and entry.is_folder)

    def iterdir(self) -> "list[RemotePath]":
        """Nothing where the store cannot be listed."""
        return [self / name for name in self.origin.listing(self.key) or ()]


AnyPath = Path | RemotePath
