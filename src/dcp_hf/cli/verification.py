"""This module is `dcp-hf verify`, which adds to `inspect` a check of every byte's checksum."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from dcp_hf.cli.findings import collect_errors, labeled_lines, section
from dcp_hf.cli.inspection import inspect
from dcp_hf.engine.checksums import Verifier
from dcp_hf.engine.crc import crc_of_spans
from dcp_hf.errors import Error
from dcp_hf.storage.block_sums import Section
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.checksums import ChecksumFile, Crcs, FileSums, altered, names_in
from dcp_hf.storage.files import File, StorePath
from dcp_hf.storage.header import Chunk

_MIXED = "one of the two is damaged or from another save; fetch both again."
_RESTORE = "Restore the file from another copy; if that does not help, the checksum file too."


@dataclass
class Verification:
    """A `Verification` is the result of `verify`. Its fields are the keys of the JSON."""

    path: str
    # This says whether checksums were recorded. It is None if damage keeps them from being read.
    checksums: bool | None = None
    # These count the tensors whose bytes match their checksums, and name the others.
    intact: int = 0
    damaged: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def verify(checkpoint: Checkpoint) -> Verification:
    """Returns the problems in a checkpoint's structure, and in its bytes if it has checksums.

    It raises only if there is nothing at the checkpoint's path. Damage goes into `problems`.
    """
    inspection = inspect(checkpoint)
    result, problems = Verification(inspection.path), dict.fromkeys(inspection.problems)
    with collect_errors(problems):
        path = checkpoint.checksum_file
        sums = ChecksumFile(path, checkpoint.locate).read_all() if path else None
        result.checksums = sums is not None
        if sums is not None:
            for file, file_sums in sums.items():
                with collect_errors(problems):
                    _check_bytes(result, problems, checkpoint, file, file_sums)
            problems |= dict.fromkeys(str(error) for error in _against_index(checkpoint, sums))
    result.damaged.sort()
    result.problems = list(problems)
    return result


def render(result: Verification) -> str:
    """Returns the result as text."""
    checked = {
        True: f"{result.intact:,} tensors intact, {len(result.damaged):,} damaged",
        False: "none recorded: only the structure was checked, not the tensors' bytes",
        None: "cannot be read: the tensors' bytes were not checked",
    }
    verdict = "No problems found." if result.checksums else "No problems found in the structure."
    lines = labeled_lines([("Path", result.path), ("Checksums", checked[result.checksums])])
    return "\n".join(lines + (section("Problems", result.problems) or ["", verdict]))


def _check_bytes(
    result: Verification,
    problems: dict[str, None],
    checkpoint: Checkpoint,
    file: StorePath,
    sums: FileSums,
) -> None:
    """Reads one file, and compares its header and each of its tensors with their checksums."""
    # Reading the header proves that the tensors follow it, and one another, to the file's end.
    chunks = sorted(checkpoint.header(file).items(), key=lambda entry: entry[1].position)
    sizes = [chunk.size for _, chunk in chunks]
    version = chunks[0][1].file if chunks else _version(file)
    if isinstance(sums, Crcs):
        header, *crcs = crc_of_spans(version, [version.size - sum(sizes), *sizes])
        pairs = zip(chunks, crcs, strict=True)
        damaged = {name for (name, _), crc in pairs if crc != sums.tensors.get(name)}
    else:
        (header,) = crc_of_spans(version, [version.size - sum(sizes)])
        damaged = _damaged_blocks(version, dict(chunks), sums)
    summed = names_in(sums)

    causes = []
    if header != sums.header:
        causes.append(f"the header does not match its checksum. {_RESTORE}")
    for name, _ in chunks:
        if name not in summed:
            causes.append(f"{name!r} is in the file, but not in the checksums: {_MIXED}")
        elif name in damaged:
            causes.append(f"{name!r} does not match its checksum. {_RESTORE}")
            result.damaged.append(name)
        else:
            result.intact += 1
    for name in sorted(summed - checkpoint.header(file).keys()):
        causes.append(f"{name!r} is in the checksums, but not in the file: {_MIXED}")
    problems |= dict.fromkeys(str(Error(f"{file}: {cause}")) for cause in causes)


def _damaged_blocks(file: File, header: Mapping[str, Chunk], sums: Section) -> set[str]:
    """Returns the tensors of a file that do not match the sums of their blocks."""
    damaged = set(changed := altered(header, sums))
    verifier = Verifier(lambda _: (header, sums), set(changed), damaged.add)
    verifier.scan(file, file.size - sum(chunk.size for chunk in header.values()))
    return damaged


def _version(file: StorePath) -> File:
    """Returns the pinned version of a file that has no tensors to give it."""
    with file.open_ranges(1) as (_, version):
        return version


def _against_index(checkpoint: Checkpoint, sums: Mapping[StorePath, FileSums]) -> Iterator[Error]:
    """Yields an error for each tensor that the index and the checksums put in different files.

    The files have been compared with the checksums, so this checks the index against both.
    """
    index = checkpoint.roots[0]
    listed = {(file, name) for name, files in checkpoint.names.items() for file in files}
    summed = {(file, name) for file, file_sums in sums.items() for name in names_in(file_sums)}
    for file, name in sorted(listed - summed):
        yield Error(f"{index} puts {name!r} in {file.name}, but the checksums do not: {_MIXED}")
    for file, name in sorted(summed - listed):
        yield Error(f"The checksums put {name!r} in {file.name}, but {index} does not: {_MIXED}")
