"""This module finds tensors' bytes, or an object's pickle, in a zip archive of `torch.save`."""

import io
import math
import re
import struct
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from dcp_hf.errors import Error
from dcp_hf.pieces import Shape, contiguous_strides
from dcp_hf.storage.distcp.metadata import ByteRange, DcpChunk, counts, items_of
from dcp_hf.storage.distcp.pickles import MALFORMED, Record, damaged, unpickled
from dcp_hf.storage.distcp.skeleton import STORAGES
from dcp_hf.storage.files import File, StorePath
from dcp_hf.storage.header import Chunk, check_count
from dcp_hf.storage.stores.store import REQUESTS
from dcp_hf.storage.threads import share_out

# All but a tensor's bytes lie within this much of either end of its archive.
_END_BYTES = 2048
# This limits an archive's directory and its pickle. Megatron's arguments take some 50 kB.
_MAX_READ = 64 << 20
_REBUILD, _PARAMETER = "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_parameter"
_DTYPES = {f"torch.{name}": dtype for dtype, name in STORAGES.items()}
# Some models have buffers of these types. Bytes are left out, since they are quantized weights.
_WITH_INTEGERS = _DTYPES | {
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.BoolStorage": torch.bool,
}
_Dtypes = Mapping[str, torch.dtype]
_MODEL = re.compile(r"model[0-9]*")
_UNREADABLE = (*MALFORMED, zipfile.BadZipFile, struct.error, NotImplementedError)


class ArchivedTensor(NamedTuple):
    """An `ArchivedTensor` has its elements at `strides` from the element `offset` of `storage`."""

    storage: Chunk
    shape: Shape
    strides: Shape
    offset: int


class _ParsedArchive(NamedTuple):
    """A `_ParsedArchive` has an archive's tensor, and its bytes up to that tensor's storage."""

    front: bytes
    tensor: ArchivedTensor


def locate(boxes: Sequence[DcpChunk], *, integers: bool = False) -> list[ArchivedTensor]:
    """Finds each chunk's elements in its file. They must be floats, unless `integers` is set.

    From a remote store, one archive of each kind is read, and the others are taken to be like it.
    That is not done if the tensor is a view, whose place in its storage differs from chunk to
    chunk.
    """
    kinds: defaultdict[object, list[int]] = defaultdict(list)
    for number, box in enumerate(boxes):
        kinds[box.kind].append(number)
    parsed: dict[int, _ParsedArchive] = {}
    dtypes = _WITH_INTEGERS if integers else _DTYPES

    def work(taken: Iterator[list[int]]) -> None:
        for first, *others in taken:
            sample = parsed[first] = _parse(boxes[first], dtypes)
            shape = boxes[first].shape
            whole = sample.tensor.storage.shape == (math.prod(shape),)
            plain = whole and sample.tensor.strides == contiguous_strides(shape)
            for number in others:
                box = boxes[number]
                alike = (remote and plain) or _starts_with(box.byte_range, sample.front)
                parsed[number] = sample if alike else _parse(box, dtypes)

    remote = any(box.byte_range.file.path.is_remote for box in boxes)
    share_out(kinds.values(), work, max(1, min(REQUESTS if remote else 4, len(kinds))))
    located = []
    for number, (*_, (file, position, _)) in enumerate(boxes):
        front, tensor = parsed[number]
        storage = Chunk(file, position + len(front), tensor.storage.shape, tensor.storage.dtype)
        located.append(tensor._replace(storage=storage))
    return located


def locate_models(
    path: StorePath, name_of: Callable[[str], str | None]
) -> tuple[dict[tuple[str, str], ArchivedTensor], object]:
    """Returns the tensors in one rank's state by model and new name, and the job's arguments."""
    with path.open_ranges(1) as (_, file):
        byte_range, tensors = ByteRange(file, 0, file.size), dict[tuple[str, str], ArchivedTensor]()
    with _archive(byte_range, "a model's state dict") as archive:
        # The arguments and the optimizer may name anything. No name is ever looked up.
        state = items_of(unpickled(archive.content("data.pkl"), lambda _: True, path))
        for model, entries in state.items():
            chosen = type(model) is str and _MODEL.fullmatch(model)
            for key, tensor in items_of(entries).items() if chosen else ():
                if tensor is not None and (name := name_of(key)):
                    check_count(len(tensors), path)
                    tensors[model, name] = _located(archive, tensor, key, file)
    return tensors, state.get("args")


def read_object(byte_range: ByteRange, allowed: Callable[[str], bool]) -> Any:
    """Returns the content of an archive that holds an object other than a tensor."""
    with _archive(byte_range, "the common state") as archive:
        return unpickled(archive.content("data.pkl"), allowed, byte_range.file.path)


def _starts_with(byte_range: ByteRange, front: bytes) -> bool:
    with byte_range.file.path.open_ranges() as (read, _):
        return read(byte_range.position, byte_range.position + len(front)) == front


def _parse(box: DcpChunk, dtypes: _Dtypes) -> _ParsedArchive:
    """Opens a chunk's archive, and checks that it holds a tensor of that shape."""
    file = box.byte_range.file
    with _archive(box.byte_range, box.key) as archive:
        pickled = unpickled(archive.content("data.pkl"), _describes_tensors, file.path)
        tensor = _located(archive, pickled, box.key, file, dtypes)
        if tensor.shape != box.shape:
            raise ValueError("not this chunk")
        return _ParsedArchive(archive.view.part(0, tensor.storage.position), tensor)


def _located(
    archive: "_Archive", tensor: Any, key: str, file: File, dtypes: _Dtypes = _DTYPES
) -> ArchivedTensor:
    """Finds a pickled tensor's storage, whose position counts from the start of the archive."""
    if type(tensor) is Record and tensor.name == _PARAMETER:
        tensor = tensor.arguments[0]
    if (
        type(tensor) is not Record
        or tensor.name != _REBUILD
        or tensor.arguments[0].arguments[1].text not in dtypes
    ):
        raise Error(f"{key} in {file.path} is no plain float tensor: save it unquantized.")
    storage, offset, shape, strides, *_ = tensor.arguments
    _, kind, record, _, count = storage.arguments
    (offset, count), shape, strides = counts((offset, count)), counts(shape), counts(strides)
    (start, size), dtype = archive.span("data/" + record), dtypes[kind.text]
    # torch gives any stride to an axis of one element.
    plain = zip(shape, strides, contiguous_strides(shape), strict=True)
    strides = tuple(stride if length > 1 else usual for length, stride, usual in plain)
    if (
        size != count * dtype.itemsize
        or offset + _reach(shape, strides) > count
        or ("byteorder" in archive.records and archive.content("byteorder") != b"little")
    ):
        raise ValueError("not this tensor")
    return ArchivedTensor(Chunk(file, start, (count,), dtype), shape, strides, offset)


def _describes_tensors(name: str) -> bool:
    module, _, last = name.rpartition(".")
    return name == "collections.OrderedDict" or (
        module in ("torch", "torch._utils", "torch.storage")
        and (last.startswith(("_rebuild_", "float8_")) or last.endswith("Storage"))
    )


def _reach(shape: Shape, strides: Shape) -> int:
    """Returns the elements from a view's first to its last. Raises if the view overlaps itself."""
    reach = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride < reach:
            raise ValueError("overlapping")
        reach += (length - 1) * stride
    return reach


class _RangeFile(io.RawIOBase):
    """A `_RangeFile` presents a byte range as a file for `zipfile`.

    Its two ends are read only once.
    """

    def __init__(self, read: Callable[[int, int], bytes], byte_range: ByteRange) -> None:
        self._source, self._position, self.length = read, byte_range.position, byte_range.length
        self._at, tail = 0, max(0, self.length - _END_BYTES)
        self._ends = {
            start: self._read(start, min(self.length, start + _END_BYTES)) for start in {0, tail}
        }

    def part(self, start: int, end: int) -> bytes:
        if not 0 <= start <= end <= min(self.length, start + _MAX_READ):
            raise ValueError("outside the archive")
        for first, content in self._ends.items():
            if first <= start and end <= first + len(content):
                return content[start - first : end - first]
        return self._read(start, end)

    def _read(self, start: int, end: int) -> bytes:
        return self._source(self._position + start, self._position + end)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self.length)[whence]
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        start = self._at
        self._at = self.length if size is None or size < 0 else min(self.length, start + size)
        return self.part(start, self._at)


class _Archive:
    """An `_Archive` gives the uncompressed records of a zip archive."""

    def __init__(self, view: _RangeFile, directory: zipfile.ZipFile) -> None:
        self.view = view
        self.records = {info.filename.partition("/")[2]: info for info in directory.infolist()}

    def span(self, name: str) -> tuple[int, int]:
        """Returns where a record's bytes start, and their number."""
        record = self.records[name]
        at, size = record.header_offset, record.file_size
        mark, *lengths = struct.unpack("<4s22x2H", self.view.part(at, at + 30))
        start = at + 30 + sum(lengths)
        stored = record.compress_type == zipfile.ZIP_STORED
        if mark != b"PK\3\4" or not stored or start + size > self.view.length:
            raise ValueError("not a plain record")
        return start, size

    def content(self, name: str) -> bytes:
        start, size = self.span(name)
        return self.view.part(start, start + size)


@contextmanager
def _archive(byte_range: ByteRange, holding: str) -> Iterator[_Archive]:
    """Opens an archive. `holding` says in errors what it should have held."""
    with ExitStack() as stack:
        read, _ = stack.enter_context(byte_range.file.path.open_ranges())
        try:
            view = _RangeFile(read, byte_range)
            yield _Archive(view, stack.enter_context(zipfile.ZipFile(view)))
        except _UNREADABLE:
            cause = f"the bytes from {byte_range.position:,} do not hold {holding}"
            raise damaged(byte_range.file.path, cause) from None
