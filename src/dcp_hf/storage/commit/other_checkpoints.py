"""Refuses a folder that holds something which loaders would serve in place of a new model.

These files are never removed, even with `overwrite=True`: they may be the only copy.
"""

from collections.abc import Mapping

from dcp_hf.errors import Error, listing
from dcp_hf.names import ADAPTER_CONFIG, matches
from dcp_hf.storage.commit.takeover import workspaces_in
from dcp_hf.storage.folder import CONVERSION_WORKSPACE, LAYOUT_MANIFEST
from dcp_hf.storage.record import RECORD
from dcp_hf.storage.side_files.kinds import RANK_FILES
from dcp_hf.storage.stores.store import Entry, Store


def check_no_adapter(store: Store, entries: Mapping[str, Entry]) -> None:
    if ADAPTER_CONFIG in entries:
        raise Error(
            f"{store.label} holds {ADAPTER_CONFIG}, so loaders would add that adapter to the "
            "new weights: move the adapter's files away, or name another folder."
        )


def check_no_other_layout(store: Store, entries: Mapping[str, Entry]) -> None:
    found = [name for name in entries if matches(name, RANK_FILES)]
    if LAYOUT_MANIFEST in entries:
        found.append(LAYOUT_MANIFEST)
    found += (n for n in workspaces_in(entries, CONVERSION_WORKSPACE) if RECORD in store.list(n))
    if found:
        heading = (
            f"{store.label} holds a checkpoint in another framework's layout, which its loader "
            "would serve in place of the new weights. Remove these, or name a new folder:"
        )
        raise Error(listing(heading, sorted(found)))
