"""This module checks that all ranks have opened the same version of a checkpoint's weights.

Ranks that share a file system see the same paths, sizes and modification times, which settles it.
Where those differ, each host may simply have a copy of its own. The ranks then compare a sample of
the bytes, and each makes sure that its path has not come to name other files since it opened it.
"""

import hashlib
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dcp_hf.errors import Error, listing
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.checksums import ChecksumFile
from dcp_hf.storage.files import reopened

# Two steps of a run differ nearly everywhere, so a few small reads tell them apart.
_SAMPLES, _SAMPLE_BYTES = 32, 256

_DIFFERENT = (
    "These ranks see other weights than the rest. If a link moved or the files were replaced as "
    "the ranks opened them, try again. Otherwise give all ranks the same path and revision:"
)


class Version(NamedTuple):
    """A `Version` is what one rank has opened. Only `sampled` sets the fields after the first two.

    Attributes:
        place: A digest that is equal on ranks that were given one path in one file system.
        signature: The checkpoint's `signature`.
        sample: A digest of a few bytes from across the weight files.
        sums: The checksum file's fingerprint, which depends on every byte.
        replaced: Whether the path has come to name other files since the rank opened it.
    """

    place: bytes
    signature: bytes
    sample: bytes | None = None
    sums: int | None = None
    replaced: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Version":
        """Describes the checkpoint without reading any of its weights."""
        place = ascii((_file_system(), checkpoint.given_path)).encode()
        return cls(hashlib.sha256(place).digest()[:8], checkpoint.signature)

    @classmethod
    def sampled(cls, checkpoint: Checkpoint) -> "Version":
        """Describes the checkpoint fully. Call it once all ranks have opened theirs."""
        if checkpoint.replaced():
            return cls.of(checkpoint)._replace(replaced=True)
        return cls.of(checkpoint)._replace(sample=_sample(checkpoint), sums=_sums(checkpoint))

    def contradicts(self, other: "Version") -> bool:
        """Tells whether the two are known to be different versions."""
        if self.signature == other.signature:
            return False
        pairs = ((self.sample, other.sample), (self.sums, other.sums))
        unequal = any(None not in pair and pair[0] != pair[1] for pair in pairs)
        return unequal or self.place == other.place or self.replaced or other.replaced


def check_same_version(first: Version, versions: Mapping[int, Version]) -> None:
    """Raises if a rank's version contradicts the coordinator's, or another's on its own host."""
    by_place = {version.place: version for version in reversed([first, *versions.values()])}
    if differing := [
        f"rank {number}"
        for number, version in versions.items()
        if version.contradicts(first) or version.contradicts(by_place[version.place])
    ]:
        raise Error(listing(_DIFFERENT, differing))


def _sample(checkpoint: Checkpoint) -> bytes:
    """Hashes bytes from evenly spaced places of the local files. Remote ones have their tags."""
    files = sorted(checkpoint.weight_files, key=lambda file: (file.path.name, file.size))
    local = [file for file in files if not file.path.is_remote]
    if checkpoint.source.revision or not local:
        return checkpoint.signature
    digest = hashlib.sha256()
    step = max(_SAMPLE_BYTES, sum(file.size for file in local) // _SAMPLES)
    position = step // 2
    for file in local:
        if positions := range(position, file.size, step):
            with reopened(file) as descriptor:
                for at in positions:
                    digest.update(os.pread(descriptor, _SAMPLE_BYTES, at))
        position += len(positions) * step - file.size
    return digest.digest()


def _sums(checkpoint: Checkpoint) -> int | None:
    """Returns the fingerprint of a local checkpoint's checksum file, if it has one."""
    with suppress(Error):
        if (path := checkpoint.checksum_file) and not path.is_remote:
            return ChecksumFile(path, checkpoint.locate).fingerprint
    return None


@cache
def _file_system() -> list[str]:
    """Names this process's view of paths. Containers may share a host name, but not mounts."""
    names = [socket.gethostname()]
    with suppress(OSError):
        names.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        names.append(str(Path("/proc/self/ns/mnt").readlink()))
    return names
