"""`dcp-hf verify`: what `inspect` finds, and every byte against the checksums of the save."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from dcp_hf.cli.findings import facts, noting, section
from dcp_hf.cli.inspection import inspect
from dcp_hf.engine.checksums import crc_of_spans
from dcp_hf.errors import Error
from dcp_hf.storage import checksums
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.checksums import FileSums
from dcp_hf.storage.files import File, StorePath

_MIXED = "one of the two is damaged or from another save; fetch both again."
_RESTORE = "Restore the file from another copy; if that does not help, the checksum file too."


@dataclass
class Verification:
    path: str
    # Whether checksums were recorded. None if damage keeps them from being read.
    checksums: bool | None = None
    # Tensors whose bytes match their checksums, and the names of those whose bytes do not.
    intact: int = 0
    damaged: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def verify(checkpoint: Checkpoint) -> Verification:
    """Raises only if there is nothing at the checkpoint's path. Damage goes into `problems`."""
    inspection = inspect(checkpoint)
    found, problems = Verification(inspection.path), dict.fromkeys(inspection.problems)
    with noting(problems):
        path = checkpoint.checksum_file
        sums = checksums.read(path, checkpoint.locate) if path else None
        found.checksums = sums is not None
        if sums is not None:
            for file, each in sums.items():
                with noting(problems):
                    _check_bytes(found, problems, checkpoint, file, each)
            problems |= dict.fromkeys(str(error) for error in _against_index(checkpoint, sums))
    found.damaged.sort()
    found.problems = list(problems)
    return found


def render(found: Verification) -> str:
    checked = {
        True: f"{found.intact:,} tensors intact, {len(found.damaged):,} damaged",
        False: "none recorded: only the structure was checked, not the tensors' bytes",
        None: "cannot be read: the tensors' bytes were not checked",
    }
    verdict = "No problems found." if found.checksums else "No problems found in the structure."
    lines = facts([("Path", found.path), ("Checksums", checked[found.checksums])])
    return "\n".join(lines + (section("Problems", found.problems) or ["", verdict]))


def _check_bytes(
    found: Verification,
    problems: dict[str, None],
    checkpoint: Checkpoint,
    file: StorePath,
    sums: FileSums,
) -> None:
    # Reading the header proves that the tensors follow it, and one another, to the file's end.
    chunks = sorted(checkpoint.header(file).items(), key=lambda entry: entry[1].position)
    sizes = [chunk.size for _, chunk in chunks]
    version = chunks[0][1].file if chunks else _version(file)
    header, *tensors = crc_of_spans(version, [version.size - sum(sizes), *sizes])
    actual = {name: crc for (name, _), crc in zip(chunks, tensors, strict=True)}

    causes = []
    if header != sums.header:
        causes.append(f"the header does not match its checksum. {_RESTORE}")
    for name, crc in actual.items():
        if name not in sums.tensors:
            causes.append(f"{name!r} is in the file, but not in the checksums: {_MIXED}")
        elif crc != sums.tensors[name]:
            causes.append(f"{name!r} does not match its checksum. {_RESTORE}")
            found.damaged.append(name)
        else:
            found.intact += 1
    for name in sorted(sums.tensors.keys() - actual.keys()):
        causes.append(f"{name!r} is in the checksums, but not in the file: {_MIXED}")
    problems |= dict.fromkeys(str(Error(f"{file}: {cause}")) for cause in causes)


def _version(file: StorePath) -> File:
    with file.open_ranges(1) as (_, version):
        return version


def _against_index(checkpoint: Checkpoint, sums: Mapping[StorePath, FileSums]) -> Iterator[Error]:
    """The files are compared with the checksums, so this settles the index against both."""
    index = checkpoint.roots[0]
    listed = {(file, name) for name, files in checkpoint.names.items() for file in files}
    summed = {(file, name) for file, each in sums.items() for name in each.tensors}
    for file, name in sorted(listed - summed):
        yield Error(f"{index} puts {name!r} in {file.name}, but the checksums do not: {_MIXED}")
    for file, name in sorted(summed - listed):
        yield Error(f"The checksums put {name!r} in {file.name}, but {index} does not: {_MIXED}")
