"""This module plans the files of a `torch_dist` checkpoint, in a folder for Megatron-LM's `--load`.

Megatron's loader reads a whole chunk to take any part of it. So each layer's and each expert's
tensor is a chunk of its own, and a large tensor is several. The loader pads the vocabulary itself.

Megatron-LM and Megatron-Bridge start from a `release`, for which they load no optimizer. ms-swift
takes only a numbered iteration, and requires recorded `args`. Megatron-LM would compare those with
flags that a conversion cannot know, such as the tokenizer's. So ms-swift gets a subfolder with a
tracker and an iteration of its own, whose `.metadata` points to the tensors in `release`.
"""

import argparse
import io
import math
import pickle
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from dcp_hf.catalog import TensorInfo, dtype_name
from dcp_hf.errors import Error
from dcp_hf.layouts.framework import (
    ConversionSource,
    CopiedEntry,
    FileEntries,
    Framework,
    FrameworkFile,
    json_document,
)
from dcp_hf.layouts.megatron.layout import MegatronLayout
from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.layouts.megatron.torch_dist.keys import (
    ShardedKey,
    ShardedKeys,
    mtp_layers_in,
    stock_row_order,
)
from dcp_hf.layouts.megatron.torch_dist.options import (
    CENTRED,
    PLAIN,
    RECORD,
    DistOptions,
)
from dcp_hf.pieces import Shape
from dcp_hf.storage.distcp.skeleton import STORAGES, TensorPlaceholder, archive_of, frame_of

TRACKER, RELEASE = "latest_checkpointed_iteration.txt", "release"
COMMON, BACKENDS, RUN_CONFIG = "common.pt", "metadata.json", "run_config.yaml"
SWIFT = "ms-swift"
_SWIFT_ITERATION = f"{SWIFT}/iter_0000000"
# ms-swift fails without this file, as the other trainers do without the one in `release`.
SWIFT_COMMIT_MARKER = f"{_SWIFT_ITERATION}/{BACKENDS}"
# The trainers read these sizes only to decide on optimizer and random state, and there is none.
_SAVED_SIZES = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1}
# Megatron-Bridge requires these. They describe no model, so no trainer can build one from them.
_RUN_CONFIG = {
    "model": _SAVED_SIZES,
    "checkpoint": {"save_optim": False, "save_rng": False, "fully_parallel_save": False},
}
# A loading rank holds one chunk at a time, and reads up to one too many at each end of its rows.
_CHUNK_BYTES = 32 << 20
# Below 2.0, Megatron-LM would reorder the rows of `linear_qkv` after loading them.
STATE = {"checkpoint_version": 3.0, "iteration": 0}
# This is an empty `_extra_state`. It is stored once, at the start of the first file, for all keys.
_NO_STATE = archive_of([None])


class _Chunk(NamedTuple):
    """A `_Chunk` is some rows of one tensor, stored together as a `torch.save` archive."""

    key: ShardedKey
    tensor_shape: Shape
    first_row: int
    rows: int
    dtype: torch.dtype

    @property
    def label(self) -> str:
        return f"{self.key.name}[{self.first_row}:]"

    @property
    def shape(self) -> Shape:
        return (*(1 for _ in self.key.axes), self.rows, *self.tensor_shape[1:])

    @property
    def framing(self) -> tuple[bytes, bytes]:
        return _framing(TensorInfo(self.shape, self.dtype))

    @property
    def length(self) -> int:
        """The number of bytes that the chunk takes in its file."""
        return math.prod(self.shape) * self.dtype.itemsize + sum(map(len, self.framing))


class TorchDist(Framework):
    """A `TorchDist` describes the output of `convert(to="megatron")`."""

    name, options_class = "megatron", DistOptions
    # The tracker cannot be the marker: without it, Megatron-LM silently starts from random weights.
    commit_marker = f"{RELEASE}/{BACKENDS}"
    extra_markers = (SWIFT_COMMIT_MARKER,)

    def __init__(self, source: ConversionSource, options: DistOptions) -> None:
        super().__init__(source, options)
        self._mtp_layers = mtp_layers_in(source.architecture, source.catalog.names)
        self._keys = ShardedKeys(source.architecture, options, self._mtp_layers)
        self._keys.check_stock()
        as_stored = CENTRED if source.family.centred("attention_norm") else PLAIN
        self._norms = options.norms or as_stored
        model_settings = MegatronSettings(
            layers=source.sizes.layers,
            mtp_layers=self._mtp_layers,
            zero_centered_norms=self._norms == CENTRED,
            row_order=stock_row_order(source.family, options.indexer_rope),
        )
        self._layout = MegatronLayout(source.catalog, model_settings)

    def files(self) -> Sequence[FrameworkFile]:
        return [
            FrameworkFile(
                f"{RELEASE}/{name}",
                partial(self._tensors, chunks),
                partial(_frame, preamble, chunks),
            )
            for name, preamble, chunks in self._files
        ]

    def documents(self) -> dict[str, bytes]:
        common = {
            **STATE,
            # Megatron-LM hands this to `sharded_state_dict`.
            "content_metadata": {
                "non_homogeneous_layers": self._keys.numbered,
                "singleton_local_shards": False,
            },
            RECORD: {"norms": self._norms, "indexer_rope": self.options.indexer_rope},
        }
        backends = {
            "sharded_backend": "torch_dist",
            "sharded_backend_version": 1,
            "common_backend": "torch",
            "common_backend_version": 1,
        }
        arguments = argparse.Namespace(**_SAVED_SIZES, no_save_optim=True, no_save_rng=True)
        return {
            TRACKER: RELEASE.encode(),
            f"{RELEASE}/.metadata": _pickled(self._metadata()),
            f"{RELEASE}/{COMMON}": archive_of(common),
            # JSON is also YAML.
            f"{RELEASE}/{RUN_CONFIG}": json_document(_RUN_CONFIG),
            f"{SWIFT}/{TRACKER}": b"0",
            f"{_SWIFT_ITERATION}/.metadata": _pickled(self._metadata(f"../../{RELEASE}/")),
            f"{_SWIFT_ITERATION}/{COMMON}": archive_of(common | {"args": arguments}),
            SWIFT_COMMIT_MARKER: json_document(backends),
            self.commit_marker: json_document(backends),
        }

    def omits(self, name: str) -> bool:
        part = self.source.architecture.optional_part(name)
        return part is not None and not (part == "MTP" and self._mtp_layers)

    @cached_property
    def _files(self) -> list[tuple[str, bytes, list[_Chunk]]]:
        """Each `.distcp` file's name, the bytes that it starts with, and its chunks."""
        groups: list[list[_Chunk]] = [[]]
        size = len(_NO_STATE)
        for chunk in self._chunks():
            if groups[-1] and size + chunk.length > self.source.shard_size:
                groups.append([])
                size = 0
            groups[-1].append(chunk)
            size += chunk.length
        return [(f"__{n}_0.distcp", b"" if n else _NO_STATE, each) for n, each in enumerate(groups)]

    def _chunks(self) -> Iterator[_Chunk]:
        """Cuts every tensor into chunks of whole rows."""
        tensors: list[tuple[ShardedKey, Shape]] = []
        dtypes: dict[str, torch.dtype] = {}
        tables = self.source.architecture.routing_tables()
        for key in (key for key in self._keys if not key.is_object):
            entry = self._entry(key.name)
            tensors.append((key, entry.shape))
            # A key has one dtype for all the tensors that it fuses and stacks.
            for stored in entry.expr.sources():
                if stored.name in tables:
                    dtype = torch.int64
                elif (dtype := self.source.entry(stored).dtype) not in STORAGES:
                    raise Error(
                        f"{stored.name} is {dtype_name(dtype)}, and has no scales in a known "
                        "format: fetch the checkpoint again."
                    )
                # In 16 bits, subtracting one from a norm cannot always be undone.
                dtype = torch.float32 if entry.shift and not self.source.dtype else dtype
                dtypes[key.key] = torch.promote_types(dtype, dtypes.get(key.key, dtype))
        max_bytes = min(_CHUNK_BYTES, self.source.shard_size)
        for key, shape in tensors:
            dtype = dtypes[key.key]
            rows = max(1, max_bytes // (math.prod(shape[1:]) * dtype.itemsize))
            for first in range(0, shape[0], rows):
                yield _Chunk(key, shape, first, min(rows, shape[0] - first), dtype)

    def _entry(self, name: str) -> CopiedEntry:
        if (binding := self._layout.bind(name)) is None:
            raise Error(
                f"The {self.source.family.name} family lacks a role that Megatron's {name} holds: "
                "declare it."
            )
        return self.source.entry(binding.expr, shift=binding.shift)

    def _tensors(self, chunks: Sequence[_Chunk]) -> FileEntries:
        tensors = {}
        for chunk in chunks:
            expr, _, shift, _ = self._entry(chunk.key.name)
            tensors[chunk.label] = CopiedEntry(
                expr.narrow(0, chunk.first_row, chunk.rows), chunk.dtype, shift
            )
        return tensors

    def _metadata(self, prefix: str = "") -> dcp.Metadata:
        """Returns DCP's metadata for a folder from which `prefix` leads to the tensors' files."""
        described: dict[str, Any] = {}
        places = {}
        files = [(prefix + name, preamble, chunks) for name, preamble, chunks in self._files]
        for unique in (key.unique for key in self._keys if key.is_object):
            described[unique] = dcp.BytesStorageMetadata()
            places[dcp.MetadataIndex(unique)] = _StorageInfo(files[0][0], 0, len(_NO_STATE))
        for file, preamble, chunks in files:
            position = len(preamble)
            for chunk in chunks:
                key, _, index, axes = chunk.key
                if key not in described:
                    properties, size = (
                        dcp.TensorProperties(chunk.dtype),
                        (*axes, *chunk.tensor_shape),
                    )
                    described[key] = dcp.TensorStorageMetadata(properties, torch.Size(size), [])
                boxes = described[key].chunks
                start = torch.Size((*index, chunk.first_row, *(0 for _ in chunk.tensor_shape[1:])))
                place = _StorageInfo(file, position, chunk.length)
                places[dcp.MetadataIndex(key, start, len(boxes))] = place
                boxes.append(dcp.ChunkStorageMetadata(start, torch.Size(chunk.shape)))
                position += chunk.length
        return dcp.Metadata(described, {}, places)


class _PortablePickler(pickle.Pickler):
    """This pickler omits the sixth tensor property of torch 2.16, which older releases refuse."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not dcp.TensorProperties:
            return NotImplemented
        reduced: Any = value.__reduce_ex__(4)
        return *reduced[:2], reduced[2][:5]


def _pickled(metadata: dcp.Metadata) -> bytes:
    _PortablePickler(file := io.BytesIO(), 4).dump(metadata)
    return file.getvalue()


def _frame(
    preamble: bytes, chunks: Sequence[_Chunk], _: Mapping[str, TensorInfo]
) -> Iterator[bytes | str]:
    """Yields a file's bytes in order, with a chunk's label in place of its tensor data."""
    yield preamble
    for chunk in chunks:
        head, tail = chunk.framing
        yield from (head, chunk.label, tail)


@lru_cache(maxsize=1024)
def _framing(info: TensorInfo) -> tuple[bytes, bytes]:
    """Returns the bytes that `torch.save` writes before and after the data of a single tensor."""
    *head, tail = (
        part for part in frame_of(TensorPlaceholder("", info)) if isinstance(part, bytes)
    )
    return b"".join(head), tail
