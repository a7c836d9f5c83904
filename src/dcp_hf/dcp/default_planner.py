"""This module gets a load past DCP's default planner, through public hooks only.

DCP calls, in this order (`tests/dcp/test_dcp_protocol.py` fails if that changes):

    reader.read_metadata          gives a lazy mapping over the checkpoint's tensors
    planner.set_up_planner        a planner that inspects the checkpoint here sees the truth
    reader.set_up_storage_reader  swaps in a mapping that has an entry for every name
    planner.create_local_plan     so the default planner, which stops at the first name that is
                                  absent or of another shape, gets through
    reader.prepare_local_plan     sees this rank's names, and sends a bitmap of the tensors used
    reader.prepare_global_plan    merges the bitmaps
    reader.read_data              sees the planner, and through it the values: plans and reads
"""

from collections import UserList
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, cast

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlanner, ReadItem

from dcp_hf.catalog import Catalog, TensorInfo
from dcp_hf.errors import Error
from dcp_hf.planners.gc_pause import gc_paused
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.state_dict.values import Path
from dcp_hf.storage import wire

# If a planner overrides none of these hooks, the reader plans directly from its state dict.
_PLANNING = (
    "create_local_plan",
    "create_global_plan",
    "finish_plan",
    "resolve_tensor",
    "commit_tensor",
    "lookup_tensor",
    "transform_tensor",
)
_ZERO = torch.Size([0])


class _StoredTensors(Mapping[str, STORAGE_TYPES]):
    """`_StoredTensors` is DCP's metadata for each stored tensor. It reads headers when asked."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def __getitem__(self, name: str) -> STORAGE_TYPES:
        return described(self._catalog.info(name))

    def __contains__(self, name: object) -> bool:
        return name in self._catalog.names

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalog.names)

    def __len__(self) -> int:
        return len(self._catalog.names)


class PermissiveTensors(_StoredTensors):
    """`PermissiveTensors` has an entry for every name.

    The entry is a placeholder, which has no shape to check, unless `keeps_name` says that the
    model's tensor is the stored one of that name.
    """

    def __init__(self, catalog: DequantizedCatalog, keeps_name: Callable[[str], bool]) -> None:
        super().__init__(catalog.stored)
        self._decoded, self._keeps_name = catalog, keeps_name
        # These were asked for, but have no elements, so no read item will name them.
        self.empty: list[str] = []

    def __getitem__(self, name: str) -> STORAGE_TYPES:
        try:
            info = self._info(name)
        except Error:  # A damaged file is reported later, together with all the others.
            info = None
        if info and 0 in info.shape:
            self.empty.append(name)
        return described(info) if info else BytesStorageMetadata()

    def _info(self, name: str) -> TensorInfo | None:
        decoded = self._decoded
        # A model may hold a quantized weight's values or its data, and scales of another shape.
        if name not in decoded.names or name in decoded.quantized_weights:
            return None
        # The first call builds a reference model, and renames every stored tensor.
        with gc_paused():
            if not self._keeps_name(name):
                return None
        info = decoded.info(name)
        return None if decoded.unsupported_reason and not info.dtype.is_floating_point else info

    def __contains__(self, name: object) -> bool:
        return True


def described(info: TensorInfo) -> TensorStorageMetadata:
    """Returns DCP's metadata for a tensor that is stored as one chunk."""
    whole = ChunkStorageMetadata(torch.Size([0] * len(info.shape)), torch.Size(info.shape))
    return TensorStorageMetadata(TensorProperties(info.dtype), torch.Size(info.shape), [whole])


def stored_metadata(catalog: DequantizedCatalog) -> Metadata:
    """Returns DCP's metadata for the tensors as they are stored."""
    tensors = cast("dict[str, STORAGE_TYPES]", _StoredTensors(catalog.stored))
    return Metadata(tensors, storage_data=catalog)


def make_permissive(metadata: Metadata, keeps_name: Callable[[str], bool]) -> PermissiveTensors:
    """Gives the metadata an entry for every name, and returns the new mapping."""
    permissive = PermissiveTensors(metadata.storage_data, keeps_name)
    metadata.state_dict_metadata = cast("dict[str, STORAGE_TYPES]", permissive)
    return permissive


def default_items(planner: LoadPlanner) -> list[tuple[Path, object]] | None:
    """Returns the state dict of a planner that behaves as the default one, or else None."""
    if not isinstance(planner, DefaultLoadPlanner) or any(
        getattr(getattr(planner, hook), "__func__", None) is not getattr(DefaultLoadPlanner, hook)
        for hook in _PLANNING
    ):
        return None
    items = []
    for name, value in planner.state_dict.items():
        path = tuple(map(str, planner.mappings.get(name, ())))
        # A subclass may have renamed the flattened keys.
        items.append((path if ".".join(path) == name else (name,), value))
    return items


class _Packed(UserList[ReadItem]):
    """`_Packed` read items are pickled compressed, and unpacked only if a planner looks."""

    def __init__(self, items: Any = None, packed: bytes = b"") -> None:
        self._packed = packed
        if not packed:
            super().__init__(items)

    @cached_property
    def data(self) -> list[ReadItem]:  # type: ignore[override]
        return [_placeholder(i) if isinstance(i, str) else i for i in wire.unpacked(self._packed)]

    def __reduce__(self) -> tuple[Any, ...]:
        if "data" not in vars(self):
            return _Packed, (None, self._packed)
        return _Packed, (None, wire.packed(list(map(_shortened, self.data))))


def _placeholder(name: str) -> ReadItem:
    """Returns the item that DCP's default planner makes for a placeholder."""
    index = MetadataIndex(name)
    return ReadItem(LoadItemType.BYTE_IO, index, _ZERO, index, _ZERO, _ZERO)


def _shortened(item: ReadItem) -> ReadItem | str:
    """Returns just the name if `_placeholder` gives the item back. A name pickles far faster."""
    if type(item) is not ReadItem or item.type is not LoadItemType.BYTE_IO:
        return item
    ours, theirs = item.dest_index, item.storage_index
    bare = (ours.offset, ours.index, theirs.offset, theirs.index) == (None,) * 4
    empty = item.dest_offsets == item.storage_offsets == item.lengths == _ZERO
    return ours.fqn if bare and empty and ours.fqn == theirs.fqn else item


def compact_items(items: list[ReadItem]) -> list[ReadItem]:
    """Returns the items in a form that pickles compactly, since DCP gathers all ranks' plans."""
    return cast("list[ReadItem]", _Packed(items)) if items else items
