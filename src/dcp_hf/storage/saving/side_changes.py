"""Decides which side files a save writes and removes, so that none of the caller's own is lost.

A save notes the CRC-32 of what it copies, beside its checksums. The next one takes a file that does
not match for the caller's: a tokenizer with added tokens, or a model card.
"""

import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from dcp_hf.quant.schemes import SIDE_FILES
from dcp_hf.storage.saving.leftovers import Holdings, read_object
from dcp_hf.storage.stores.store import Store

# The key in the checksum file.
COPIED = "copied"
# Left beside another tokenizer, any of these would change it.
_TOKENIZER = {
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja"),
}


class SideChanges(NamedTuple):
    write: dict[str, bytes]
    remove: list[str]
    # For each file, the sums that show it to be ours: the old one too, should this save die.
    copied: dict[str, list[int]]


def side_changes(store: Store, old: Holdings, offered: Iterable[tuple[str, bytes]]) -> SideChanges:
    new = dict(offered)
    noted = (read_object(store, old.checksums) or {}).get(COPIED) if old.checksums else None
    noted = noted if isinstance(noted, dict) else None
    # Weights that another tool saved bring their side files, and those go with them.
    foreign = bool(old.shards) and noted is None
    stale = set(noted or ()) | (_TOKENIZER if foreign and _TOKENIZER & new.keys() else set())
    # Loaders would take the new weights to be quantised as the old ones were.
    settings = set(SIDE_FILES)
    names = [name for name in {*new, *stale, *settings} if name.partition("/")[0] in old.entries]

    def checksum(name: str) -> int | None:
        with suppress(FileNotFoundError, IsADirectoryError):
            return zlib.crc32(store.read(name)) if ".." not in name.split("/") else None
        return None

    present = {
        n: c for n, c in zip(names, store.each(checksum, names), strict=True) if c is not None
    }
    ours = {n for n, crc in present.items() if foreign or crc in _sums((noted or {}).get(n))}
    sums = {n: zlib.crc32(content) for n, content in new.items() if n in ours or n not in present}
    return SideChanges(
        {name: new[name] for name, crc in sums.items() if present.get(name) != crc},
        sorted((ours if new else ours & settings) - new.keys()),
        {n: sorted({s[n] for s in (sums, present) if n in s}) for n in sorted({*sums, *ours})},
    )


def _sums(noted: object) -> list[object]:
    return noted if isinstance(noted, list) else []
