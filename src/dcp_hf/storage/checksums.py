"""This module reads the file in which a save records checksums, in either of its versions.

Version 2 has the sums of blocks (`block_sums.py`), and is read in part unless it has been
reformatted. Version 1, which is no longer written, has the CRC-32 of each tensor:

    {"version": 1, "crc32": {"<file>": {"header": 123, "tensors": {"<name>": 456}}}}

In both, a header's sum is the CRC-32 of its file up to the first tensor. The index names the
checksum file in its metadata, so sums never outlive the weights that they describe: another tool's
index does not name them.
"""

import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping
from typing import Any, NamedTuple

import numpy as np

from dcp_hf.catalog import TensorInfo
from dcp_hf.errors import Error
from dcp_hf.storage import block_sums, folder
from dcp_hf.storage.block_sums import Place, Section
from dcp_hf.storage.blocks import WORD, terms_of
from dcp_hf.storage.files import (
    ReadRange,
    StorePath,
    changed,
    check_size,
    parse_object,
    refuse_lfs_pointer,
)
from dcp_hf.storage.header import Chunk, encode_header
from dcp_hf.storage.stores.store import REQUESTS
from dcp_hf.storage.threads import share_out

# Under this key, the index's metadata names the checksum file.
KEY = "dcp_hf_checksums"
# The first read has the front for 4,000 weight files, or all sections for a few gigabytes.
_FIRST_READ = 256 << 10
# This is enough for 300,000 weight files.
_MAX_FRONT_BYTES = 16 << 20
# Sections share a request to a store if they are this near, up to this length.
_MAX_GAP, _MAX_REQUEST = 1 << 20, 8 << 20
_REMEDY = (
    "If the checkpoint is damaged, restore it from another copy. If it was edited on purpose, "
    "delete its model*.checksums.json, or read it with HFReader(path, verify=False)."
)


class Crcs(NamedTuple):
    """`Crcs` holds the CRC-32 of a weight file's header, and of each tensor by name."""

    header: int
    tensors: dict[str, int]


# The checksums of one weight file, in version 1 or 2.
FileSums = Crcs | Section


class ChecksumFile:
    """A `ChecksumFile` gives the sums of each weight file, and reads them when first asked.

    Args:
        locate: Finds a weight file by its name.
        advice: Is added to the message of any error in reading the checksum file.

    Attributes:
        has_blocks: Whether the file has version 2.
        fingerprint: A CRC-32 that depends on every sum.
    """

    def __init__(
        self, path: StorePath, locate: Callable[[str, StorePath], StorePath], advice: str = ""
    ) -> None:
        self._path, self._advice, self._lock = path, advice, threading.Lock()
        self._sums: dict[StorePath, FileSums] = {}
        self._places: dict[StorePath, Place] = {}
        with path.open_ranges(_FIRST_READ) as (read, self._file):
            self._first = read(0, _FIRST_READ)
            refuse_lfs_pointer(path, self._first)
            self._size, content = self._file.size, {}
            if not self._first.startswith(block_sums.START):
                content = parse_object(text := self._read_all(read), str(path))
                if content.get("version") == 2:
                    self._undo_formatting(content)
            self.has_blocks = self._first.startswith(block_sums.START)
            if self.has_blocks:
                text = self._read_front(read)
        self.fingerprint = zlib.crc32(text)
        if self.has_blocks:
            self._places = {locate(file, path): at for file, at in self._parse_front(text).items()}
        else:
            self._sums = {locate(f, path): crcs for f, crcs in self._parse_crcs(content).items()}

    def of(self, file: StorePath) -> FileSums | None:
        """Returns the sums of a weight file, if it has any."""
        if file not in self._sums:
            self.fetch([file])
        return self._sums.get(file)

    def read_all(self) -> Mapping[StorePath, FileSums]:
        """Returns the sums of all weight files."""
        self.fetch(self._places)
        return {file: self._sums[file] for file in self._places or self._sums}

    def fetch(self, files: Iterable[StorePath]) -> None:
        """Reads the sums of these files, in few requests."""
        try:
            with self._lock:
                unread = {file for file in files if file in self._places} - self._sums.keys()
                if requests := self._requests(sorted(unread, key=self._places.__getitem__)):
                    threads = min(REQUESTS, len(requests)) if self._path.is_remote else 1
                    share_out(requests, self._read_sections, threads)
        except Error as cause:
            raise Error(f"{cause}{self._advice}") from None

    def _requests(self, files: list[StorePath]) -> list[list[StorePath]]:
        """Groups files, given in the order of their sections, by the reads that get those."""
        requests: list[list[StorePath]] = []
        start = end = 0
        for file in files:
            place = self._places[file]
            near = self._path.is_remote and place.start - end <= _MAX_GAP
            if not (requests and near and place.end - start <= _MAX_REQUEST):
                requests.append([])
                start = place.start
            requests[-1].append(file)
            end = place.end
        return requests

    def _read_sections(self, requests: Iterator[list[StorePath]]) -> None:
        for files in requests:
            start, end = self._places[files[0]].start, self._places[files[-1]].end
            check_size(f"A section of {self._path}", end - start, folder.MAX_INDEX_BYTES)
            text = self._first[start:end]
            if end > len(self._first):
                with self._path.open_ranges() as (read, version):
                    if version != self._file:
                        raise changed(self._path)
                    text += read(start + len(text), end)
            for file in files:
                place = self._places[file]
                try:
                    section = text[place.start - start : place.end - start]
                    self._sums[file] = block_sums.parse_section(section, place)
                except block_sums.MALFORMED:
                    raise self._damaged() from None

    def _read_front(self, read: ReadRange) -> bytes:
        while (at := self._first.find(block_sums.END_OF_FRONT)) < 0:
            if (known := len(self._first)) >= min(self._size, _MAX_FRONT_BYTES):
                raise self._damaged()
            if not (more := read(known, 4 * known)):
                raise changed(self._path)
            self._first += more
        return self._first[: at + len(block_sums.END_OF_FRONT)]

    def _read_all(self, read: ReadRange) -> bytes:
        check_size(self._path, self._file.size, folder.MAX_INDEX_BYTES)
        text, self._first = self._first, b""
        return text + read(len(text), self._file.size)

    def _undo_formatting(self, content: dict[str, Any]) -> None:
        """Takes the bytes that a save wrote in place of those that an editor has made of them."""
        try:
            self._first = block_sums.unformatted(content)
        except block_sums.MALFORMED:
            raise self._damaged() from None
        self._size = len(self._first)

    def _parse_front(self, front: bytes) -> dict[str, Place]:
        try:
            places = block_sums.parse_front(front)
        except block_sums.MALFORMED:
            raise self._damaged() from None
        if any(place.end >= self._size for place in places.values()):
            raise self._damaged()
        return places

    def _parse_crcs(self, content: dict[str, Any]) -> dict[str, Crcs]:
        if (version := content.get("version")) != 1:
            raise Error(
                f"{self._path} has version {version!r:.40}, and this dcp-hf reads versions 1 and "
                "2: upgrade it, or fetch the file again."
            )
        files = content.get("crc32")
        if not isinstance(files, dict) or not all(map(_well_formed, files.values())):
            raise self._damaged()
        return {file: Crcs(entry["header"], entry["tensors"]) for file, entry in files.items()}

    def _damaged(self) -> Error:
        return Error(f"{self._path} is damaged or has been edited: fetch it again.")


def names_in(sums: FileSums) -> KeysView[str]:
    """Returns the tensors that have sums."""
    return sums.tensors.keys() if isinstance(sums, Crcs) else sums.sums.numbers.keys()


def check_header(file: StorePath, header: Mapping[str, Chunk], sums: FileSums) -> None:
    """Raises if a tensor's dtype or shape has changed, which the sum of its bytes does not show.

    A file passes if another tool has merely written it again.
    """
    if altered(header, sums) if isinstance(sums, Section) else _crc_differs(file, header, sums):
        raise Error(
            f"{file}: the dtypes and shapes in the header do not match the checksum that was "
            f"saved with it.\n{_REMEDY}"
        )


def altered(header: Mapping[str, Chunk], section: Section) -> list[str]:
    """Returns the tensors whose shapes or dtypes are not those that were saved."""
    sums = section.sums
    infos = [kind.info for kind in sums.kinds]
    return [
        name
        for name, kind in zip(sums.names, sums.kind_numbers, strict=True)
        if (chunk := header.get(name)) and (chunk.shape, chunk.dtype) != infos[kind]
    ]


def _crc_differs(file: StorePath, header: Mapping[str, Chunk], sums: Crcs) -> bool:
    """Encodes the header anew, as a save would, and compares that or the stored one.

    A file that has gained or lost tensors is left to the sums of those that remain.
    """
    if header.keys() != sums.tensors.keys() or not header:
        return False
    tensors = {name: TensorInfo(header[name].shape, header[name].dtype) for name in sums.tensors}
    if zlib.crc32(encode_header(tensors)) == sums.header:
        return False
    # Whatever has rewritten the checksum file may have put its keys in another order.
    length = min(chunk.position for chunk in header.values())
    with file.open_ranges(length) as (read_range, _):
        return zlib.crc32(read_range(0, length)) != sums.header


def check_tensor(file: StorePath, name: str, content: bytearray, sums: FileSums) -> None:
    """Raises if a whole tensor's bytes do not match the sums that it has."""
    if name not in names_in(sums) or not content:
        return
    if isinstance(sums, Crcs):
        matches = zlib.crc32(content) == sums.tensors[name]
    else:
        grid = sums.sums.kind(name).grid
        found = np.zeros(grid.blocks, WORD)
        for term in terms_of(grid, 0, 0, np.frombuffer(content, np.uint8)[None]):
            term.add_to(found, grid)
        matches = np.array_equal(found, sums.sums.of(name))
    if not matches:
        raise damaged(file, name)


def damaged(file: object, name: str) -> Error:
    """Returns the error for a tensor whose bytes do not match their checksum."""
    return Error(f"{file}: {name!r} does not match the checksum that was saved with it.\n{_REMEDY}")


def _well_formed(entry: Any) -> bool:
    return (
        isinstance(entry, dict)
        and isinstance(tensors := entry.get("tensors"), dict)
        and {*map(type, tensors.values()), type(entry.get("header"))} == {int}
    )
