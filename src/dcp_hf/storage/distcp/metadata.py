"""This module reads DCP's `.metadata`: each tensor's chunks, and the byte range of each chunk."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from dcp_hf.catalog import TensorInfo
from dcp_hf.errors import Error
from dcp_hf.pieces import Shape
from dcp_hf.storage import folder
from dcp_hf.storage.distcp.pickles import MALFORMED, Record, damaged, unpickled
from dcp_hf.storage.files import File, StorePath, refuse_lfs_pointer
from dcp_hf.storage.header import MAX_DIMS, check_count

NAME = ".metadata"
# A million chunks, with the plans that Megatron keeps beside them, take about 500 MB.
MAX_BYTES = 1_000_000_000

_DCP = "torch.distributed.checkpoint."
_OBJECT = "BytesStorageMetadata"
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_NAMES = {
    *(
        f"{_DCP}metadata.{name}"
        for name in (
            *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties"),
            *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
            "_MEM_FORMAT_ENCODING",
        )
    ),
    *(f"{_DCP}filesystem.{name}" for name in ("_StorageInfo", "_StoragePrefix")),
    *(
        f"{_DCP}planner.{name}"
        for name in (
            *("SavePlan", "WriteItem", "WriteItemType", "TensorWriteData", "BytesIOWriteData"),
        )
    ),
    *(
        f"torch.distributed._shard.sharded_tensor.metadata.{name}"
        for name in ("TensorProperties", "MEM_FORMAT_ENCODING")
    ),
    *(
        f"megatron.core.dist_checkpointing.strategies.torch.{name}"
        for name in ("MCoreMetadata", "MCoreSavePlan")
    ),
    *(
        f"{module}.{name}"
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "PurePosixPath")
    ),
    *("torch.Size", "torch.serialization._get_layout", "collections.OrderedDict"),
    *("numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"),
    "multistorageclient.pathlib.MultiStoragePath",
    *_DTYPES,
}
_MAX_KEY = 1000
_NUMBER = re.compile(r"[0-9]+")


class ByteRange(NamedTuple):
    """A `ByteRange` is the part of a file that `torch.save` wrote for one chunk or object."""

    file: File
    position: int
    length: int


class DcpChunk(NamedTuple):
    """A `DcpChunk` is the box of `shape` at `start` in the tensor `key`, whose shape is `whole`."""

    key: str
    whole: Shape
    start: Shape
    shape: Shape
    byte_range: ByteRange

    @property
    def kind(self) -> object:
        """A value that is equal for the chunks that one module saves in any layer or rank."""
        return _NUMBER.sub("", self.key), self.shape, self.byte_range.length


class Metadata(NamedTuple):
    """A `Metadata` has the chunks of a checkpoint's tensors, and its other objects' byte ranges."""

    boxes: list[DcpChunk]
    objects: dict[str, ByteRange]


def is_expected(name: str) -> bool:
    """Tells whether DCP or Megatron is known to put this global in `.metadata`."""
    return name in _NAMES


class MetadataFile:
    """A `MetadataFile` is the parsed `.metadata` of the checkpoint in a folder."""

    def __init__(self, place: StorePath) -> None:
        self._path = path = place / NAME
        content = path.read_all(MAX_BYTES)
        refuse_lfs_pointer(path, content)
        parsed = unpickled(content, is_expected, path)
        with self._checked():
            self._described = items_of(parsed.state["state_dict_metadata"])
            self._byte_ranges = _ByteRanges(path, items_of(parsed.state["storage_data"]))

    def tensors(self) -> dict[str, TensorInfo]:
        """Returns the shape and dtype of every tensor, by its key. It opens no other file."""
        tensors: dict[str, TensorInfo] = {}
        with self._checked():
            for key, entry in self._described.items():
                if _key(key) and not entry.name.endswith(_OBJECT):
                    check_count(len(tensors), self._path)
                    dtype = _DTYPES[entry.state["properties"].state[0].text]
                    shape = _size(entry.state["size"])
                    counts([math.prod(filter(None, shape)) * dtype.itemsize])
                    tensors[key] = TensorInfo(shape, dtype)
        return tensors

    def read(self, tensors: Callable[[str], bool], objects: Callable[[str], bool]) -> Metadata:
        """Reads the chosen tensors and objects. Files that hold none of them need not be there."""
        metadata = Metadata([], {})
        with self._checked():
            for key, entry in self._described.items():
                if _key(key) and entry.name.endswith(_OBJECT):
                    if objects(key):
                        metadata.objects[key] = self._byte_ranges.of(key, ())
                elif tensors(key):
                    check_count(len(metadata.boxes) + len(entry.state["chunks"]), self._path)
                    metadata.boxes.extend(self._chunks(key, entry))
        return metadata

    def _chunks(self, key: str, entry: Record) -> Iterator[DcpChunk]:
        whole = _size(entry.state["size"])
        for chunk in entry.state["chunks"]:
            start, shape = _size(chunk.state["offsets"]), _size(chunk.state["sizes"])
            if 0 in shape:
                continue
            if any(a + b > c for a, b, c in zip(start, shape, whole, strict=True)):
                raise damaged(self._path, f"a chunk of {key} lies outside it")
            yield DcpChunk(key, whole, start, shape, self._byte_ranges.of(key, start))

    @contextmanager
    def _checked(self) -> Iterator[None]:
        """Turns the failures of reading an unexpected structure into an `Error`."""
        try:
            yield
        except MALFORMED:
            raise damaged(self._path, "it does not describe a checkpoint") from None


class _ByteRanges:
    """A `_ByteRanges` gives each chunk's byte range, and checks a file's size on first use."""

    def __init__(self, path: StorePath, places: dict[Any, Any]) -> None:
        self._path = path
        self._places: dict[tuple[str, Shape], dict[str, Any]] = {}
        self._ends: dict[str, int] = {}
        self._files: dict[str, File] = {}
        for index, info in places.items():
            start, state = index.state.get("offset"), info.state
            self._places[_key(index.state["fqn"]), () if start is None else _size(start)] = state
            name, end = _key(state["relative_path"]), sum(counts(_span(state)))
            self._ends[name] = max(end, self._ends.get(name, 0))
        for name in self._ends:
            folder.inside(path.parent, name, path)

    def of(self, key: str, start: Shape) -> ByteRange:
        state = self._places[key, start]
        if state.get("transform_descriptors"):
            raise Error(f"{self._path} says that {key} is compressed or encrypted: save it plain.")
        if (name := state["relative_path"]) not in self._files:
            self._files[name] = self._file(self._path.parent / name, self._ends[name])
        return ByteRange(self._files[name], *_span(state))

    def _file(self, path: StorePath, size: int) -> File:
        if not path.is_listed():
            raise Error(f"{self._path} names {path}, which is not there: fetch it.")
        with path.open_ranges() as (_, file):
            pass
        if file.size != size:
            cause = "it was cut short" if file.size < size else "the two are from different saves"
            raise Error(
                f"{path} has {file.size:,} bytes, but {NAME} gives it {size:,}: {cause}. "
                "Fetch it again."
            )
        return file


def counts(values: Any) -> Shape:
    """Returns a few whole numbers that can be sizes. Raises `ValueError` for anything else."""
    if type(values) not in (tuple, list) or len(values) > MAX_DIMS:
        raise ValueError("not a shape")
    if not all(type(value) is int and 0 <= value < 1 << 62 for value in values):
        raise ValueError("not a shape")
    return tuple(values)


def _span(state: dict[str, Any]) -> tuple[int, int]:
    return state["offset"], state["length"]


def _size(value: Any) -> Shape:
    return counts(value.arguments[0] if type(value) is Record else value)


def _key(value: Any) -> str:
    if type(value) is not str or not 0 < len(value) <= _MAX_KEY:
        raise ValueError("not a name")
    return value


def items_of(value: Any) -> dict[Any, Any]:
    """Returns the items of a pickled dict, or of an instance of a subclass of dict."""
    items: dict[Any, Any] = value.items or {} if type(value) is Record else value
    return items
