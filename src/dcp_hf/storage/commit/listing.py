"""This module finds out which checkpoint a destination folder already holds."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from dcp_hf.errors import Error, listing
from dcp_hf.names import ADAPTER_CONFIG, matches
from dcp_hf.storage import checksums
from dcp_hf.storage.commit.workspace import workspaces_in
from dcp_hf.storage.folder import CONFIG, CONVERSION_WORKSPACE, INDEX, LAYOUT_MANIFEST, SINGLE
from dcp_hf.storage.record import RECORD
from dcp_hf.storage.side_files.search import RANK_FILES
from dcp_hf.storage.stores.store import Entry, Store

# The files that some loader would take for the model. An adapter or a separate head is not one.
_SHARD = re.compile(
    r"(?:model|(?:model(?:-[0-9a-f]+)?|consolidated|shard-[0-9]+-model)-[0-9]+-of-[0-9]+)"
    r"\.safetensors|pytorch_model(?:-[0-9]+-of-[0-9]+)?\.bin"
    r"|consolidated(?:\.[0-9]+)?\.(?:pth?|safetensors)"
)
_INDEX_OR_CHECKSUMS = re.compile(
    r"(?:(?:model|consolidated)\.safetensors|pytorch_model\.bin)\.index\.json"
    r"|model(?:-[0-9a-f]+)?\.checksums\.json"
)


class FolderListing(NamedTuple):
    """A `FolderListing` is the top of a folder at one moment, and the model among its files."""

    entries: dict[str, Entry]
    # The content of config.json. It is empty if that file is absent or unreadable.
    config: dict[str, Any]
    # The files that hold the model's weights.
    shards: list[str]
    # The shards with their indexes and checksums, in the order in which to remove them.
    model_files: list[str]
    # The files that the index names, whether they are there or not.
    indexed: set[str]
    # The checksum file, if the index names one that is there.
    checksums: str | None

    @classmethod
    def of(cls, store: Store) -> "FolderListing":
        """Lists a folder, and reads its index and its config."""
        entries = store.list()
        files = {name for name, entry in entries.items() if entry.size is not None}
        index, config = store.each(
            lambda name: (name in files and read_object(store, name)) or {}, (INDEX, CONFIG)
        )
        weight_map, metadata = index.get("weight_map"), index.get("metadata")
        indexed = set(map(str, weight_map.values())) if isinstance(weight_map, dict) else set()
        named = indexed | {str(config.get("transformers_weights"))}
        sums = str(metadata.get(checksums.KEY)) if isinstance(metadata, dict) else ""
        indexed.add(sums)
        shards = [n for n in files if _SHARD.fullmatch(n) or (n in named and ".safetensors" in n)]
        # Loaders prefer model.safetensors to an index, so removing it reveals the new weights.
        shards.sort(key=lambda name: (name != SINGLE, name))
        model_files = shards + sorted(filter(_INDEX_OR_CHECKSUMS.fullmatch, files))
        return cls(entries, config, shards, model_files, indexed, sums if sums in files else None)


def read_object(store: Store, name: str, *span: int) -> dict[str, Any] | None:
    """Returns the JSON object in a file, or None if the file is absent, cut short or not one."""
    with suppress(FileNotFoundError, ValueError, RecursionError):
        if isinstance(parsed := json.loads(store.read(name, *span)), dict):
            return parsed
    return None


def check_no_adapter(store: Store, entries: Mapping[str, Entry]) -> None:
    """Raises if the folder holds an adapter. It is never removed, as it may be the only copy."""
    if ADAPTER_CONFIG in entries:
        raise Error(
            f"{store.label} holds {ADAPTER_CONFIG}, so loaders would add that adapter to the "
            "new weights: move the adapter's files away, or name another folder."
        )


def check_no_other_layout(store: Store, entries: Mapping[str, Entry]) -> None:
    """Raises if the folder holds another framework's files, which are never removed either."""
    names = [name for name in entries if matches(name, RANK_FILES)]
    if LAYOUT_MANIFEST in entries:
        names.append(LAYOUT_MANIFEST)
    names += (n for n in workspaces_in(entries, CONVERSION_WORKSPACE) if RECORD in store.list(n))
    if names:
        heading = (
            f"{store.label} holds a checkpoint in another framework's layout, which its loader "
            "would serve in place of the new weights. Remove these, or name a new folder:"
        )
        raise Error(listing(heading, sorted(names)))
