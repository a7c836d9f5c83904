"""Decides which side files a save writes and removes, so that none of the caller's own is lost.

A save notes the CRC-32 of what it copies. Only a file that still matches such a note is ever
replaced or removed. Any other is the caller's, such as a tokenizer with added tokens or a model
card, and so is every file of a checkpoint that another tool saved.
"""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import reduce
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from dcp_hf import model_config
from dcp_hf.errors import Error, listing
from dcp_hf.names import matches
from dcp_hf.quant.schemes import SIDE_FILES
from dcp_hf.saving.folder_config import NOTE
from dcp_hf.storage.commit.leftovers import read_object
from dcp_hf.storage.folder import CONFIG, is_relative_name
from dcp_hf.storage.side_files import kinds as kinds
from dcp_hf.storage.side_files import tokenizer_fit
from dcp_hf.storage.side_files.search import SideFile
from dcp_hf.storage.stores.store import Entry, Store

# The keys of the notes. For each file, the sums that show it to be a copy; and the sums of the
# tokenizers of the sources that have been saved beside the folder's present tokenizer.
COPIED, TOKENIZERS = "copied", "source_tokenizers"
# Files are read once, into memory, until they add up to this. The others are streamed.
_HELD_BYTES = 64 << 20

Amend = Callable[[bytes], bytes]


class Replaced(NamedTuple):
    """The checkpoint that a folder holds before the save."""

    config: Mapping[str, Any]
    # What the save that wrote it noted. Empty if another tool did.
    notes: Mapping[str, Any]


class SideChanges(NamedTuple):
    write: list[SideFile]
    remove: list[str]
    notes: dict[str, Any]


class SidePlanner:
    """Compares the side files of a source with those of the destination.

    Args:
        amend: Applies the save's changes to the content of a `generation_config.json`.
    """

    def __init__(
        self, store: Store, offered: Iterable[SideFile], replaced: Replaced | None, amend: Amend
    ) -> None:
        self._store, self._replaced, self._amend = store, replaced, amend
        notes = replaced.notes if replaced else {}
        noted = notes.get(COPIED)
        self._noted = {
            name: sums
            for name, sums in (noted.items() if isinstance(noted, dict) else ())
            if is_relative_name(name) and isinstance(sums, list) and name != CONFIG
        }
        self._foreign = replaced is not None and not isinstance(noted, dict)
        seen = notes.get(TOKENIZERS)
        self._tokenizers = seen if isinstance(seen, list) else None
        self._offered = {file.name: file for file in _storable(store, offered)}
        self._unamended: dict[str, int] = {}
        if file := self._offered.get(kinds.GENERATION_CONFIG):
            self._unamended[file.name] = checksum([content := file.read()])
            self._offered[file.name] = SideFile.of(file.name, amend(content))
        self._sums = {name: checksum(file.blocks()) for name, file in self._offered.items()}

    def survey(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        """Lists what bears on the side files, given the top of the destination."""
        named = {name.partition("/")[0] for name in (*self._offered, *self._noted)}
        named |= {*SIDE_FILES, CONFIG, kinds.GENERATION_CONFIG, kinds.TEMPLATE_FOLDER}
        found = {n: entry for n, entry in entries.items() if n in named or kinds.is_tokenizer(n)}
        folders = [name for name, entry in found.items() if entry.size is None]
        for folder in folders:
            inner = {f"{folder}/{name}": entry for name, entry in self._store.list(folder).items()}
            found |= inner
            folders += (name for name, entry in inner.items() if entry.size is None)
        return found

    def plan(self, present: Mapping[str, Entry], config: Mapping[str, Any]) -> SideChanges:
        """Works out the changes, given the result of `survey` and the new model's config."""
        found = self._checksums(present)
        copies = {name for name, crc in found.items() if self._is_copy(name, crc)}
        # A file that equals the source's is left alone too, but does not stand in the way.
        own = {n for n, crc in found.items() if n not in copies and crc != self._sums.get(n, -1)}
        own -= {name for name in own if name.rpartition("/")[2].startswith(".")}
        kept = own | self._sets_with(own, found.keys())
        kept |= {name for name in self._offered if _is_obstructed(name, present)}

        wanted = {name: crc for name, crc in self._sums.items() if name not in kept}
        write = [name for name, crc in wanted.items() if found.get(name) != crc]
        stale = copies - self._offered.keys() - kept
        old, notes = self._replaced or Replaced({}, {})
        other_model = _is_another_model(old, config)
        # The caller may have saved the new model's config and tokenizer over the old one's.
        own_tokenizer = found.keys() - copies >= {"tokenizer.json", kinds.TOKENIZER_CONFIG}
        if own_tokenizer and (other_model or _is_another_model(notes.get(NOTE), config)):
            copied_tokenizer = filter(kinds.is_tokenizer, copies)
            stale |= {name for name in copied_tokenizer if found[name] != self._sums.get(name)}
        if not self._offered and not other_model:
            # Without a source, the tokenizer that is there stays. Quantization settings would make
            # loaders misread the new weights.
            stale &= SIDE_FILES.keys()
        tokenizers = self._check_kept(own, kept, found, config, other_model=other_model)

        # The old sum counts too, in case this save dies before it has replaced the file.
        copied = {name: [found[name]] for name in copies}
        for name in write:
            copied[name] = [*copied.get(name, ()), wanted[name]]
        files = [self._offered[name] for name in sorted(write)]
        if found.get(name := kinds.GENERATION_CONFIG) and name not in {*wanted, *stale}:
            # One that is kept gets the fields that the caller has changed, and keeps the others.
            content = self._store.read(name)
            if (amended := self._amend(content)) != content:
                files.append(SideFile.of(name, amended))
                copied.get(name, []).append(checksum([amended]))
        return SideChanges(
            files,
            sorted(stale),
            {COPIED: dict(sorted(copied.items())), TOKENIZERS: tokenizers},
        )

    def _checksums(self, present: Mapping[str, Entry]) -> dict[str, int | None]:
        """The sum of each file. It is None for one that nothing is compared with."""
        compared = {*self._offered, *self._noted, *SIDE_FILES, kinds.GENERATION_CONFIG}
        files = {n: e.size for n, e in present.items() if e.size is not None and n != CONFIG}
        found: dict[str, int | None] = dict.fromkeys(files)

        def add(name: str) -> None:
            try:
                found[name] = checksum(self._store.blocks(name, files[name]))
            except FileNotFoundError:
                del found[name]
            except IsADirectoryError:
                pass

        self._store.each(add, compared & files.keys())
        return found

    def _is_copy(self, name: str, crc: int | None) -> bool:
        if crc is None or not self._replaced:
            return False
        if crc in self._noted.get(name, ()):
            return True
        # These describe the old weights and nothing else.
        if name == kinds.GENERATION_CONFIG and crc != self._sums.get(name):
            return self._foreign and _only_repeats(self._store, self._replaced.config)
        return self._foreign and name in SIDE_FILES

    def _sets_with(self, own: set[str], found: Collection[str]) -> set[str]:
        """The files that only make sense together with one of the caller's."""
        names = {*self._offered, *found}
        tokenizer = set(filter(kinds.is_tokenizer, names))
        templates = {name for name in tokenizer if matches(name, kinds.TEMPLATES)}
        vocabulary = _vocabulary(tokenizer)
        kept = templates if own & templates else set()
        if own & (tokenizer - templates):
            kept = tokenizer
            if vocabulary.isdisjoint(found):
                # Settings alone are no tokenizer, and can only be meant for the source's.
                settings = read_object(self._store, kinds.TOKENIZER_CONFIG) or {}
                has_template = own & templates or "chat_template" in settings
                kept = tokenizer - vocabulary - (set() if has_template else templates)
        parts = {n.partition("/")[0] for n in own if "/" in n and kinds.is_read_by_loaders(n)}
        return kept | {name for name in names if "/" in name and name.partition("/")[0] in parts}

    def _check_kept(
        self,
        own: set[str],
        kept: set[str],
        found: Mapping[str, int | None],
        config: Mapping[str, Any],
        *,
        other_model: bool,
    ) -> list[int]:
        """Refuses files that are for other weights. Returns the note `TOKENIZERS`."""
        offered, held = _vocabulary(self._offered), _vocabulary(found)
        digest = crc32(ascii([(name, self._sums[name]) for name in sorted(offered)]).encode())
        stays = held & kept or not offered
        tokenizers = list(dict.fromkeys([*(self._tokenizers or ()), digest])) if stays else [digest]
        self._check_rows(own, config)
        if described := sorted(own & SIDE_FILES.keys() & self._offered.keys()):
            raise Error(
                f"{self._store.label}/{described[0]} does not describe how the new weights are "
                "quantized, and dcp-hf did not copy it there: remove it, or name a new folder."
            )
        used = sorted(filter(kinds.is_read_by_loaders, own - SIDE_FILES.keys()))
        if not (self._replaced and used):
            return tokenizers
        fits = None
        if offered & held & kept and (other_model or not self._accepted(digest, config)):
            differing = [name for name in offered & held if found[name] != self._sums[name]]
            fits = not differing or tokenizer_fit.extends(
                differing, self._store.read, lambda name: self._offered[name].read()
            )
        wrong = [
            name
            for name in used
            if (not fits if kinds.is_tokenizer(name) and fits is not None else other_model)
        ]
        if wrong:
            heading = (
                f"{self._store.label} holds another model, and these files of it would be loaded "
                "with the new weights. dcp-hf did not copy them there, so it does not replace "
                "them. Remove them, or the old weights if they are meant for the new, or name a "
                "new folder:"
            )
            raise Error(listing(heading, wrong))
        differing = [n for n in used if n in self._offered and found[n] != self._unamended.get(n)]
        if self._foreign and differing:
            heading = (
                f"These files in {self._store.label} differ from the source's, and are kept. To "
                "have the source's, remove them and save again:"
            )
            warnings.warn(listing(heading, differing), stacklevel=1)
        return tokenizers

    def _accepted(self, digest: int, config: Mapping[str, Any]) -> bool:
        """Whether an earlier save has already put the folder's tokenizer beside this model."""
        if self._tokenizers is not None:
            return digest in self._tokenizers
        old = model_config.text_of(self._replaced.config if self._replaced else {})
        return not self._foreign and old.get("vocab_size") == _vocab_size(config)

    def _check_rows(self, own: set[str], config: Mapping[str, Any]) -> None:
        """Some published tokenizers exceed their model, so only tokens added since then count."""
        name, rows = "tokenizer.json", _vocab_size(config)
        if name not in own or name not in self._offered or not isinstance(rows, int):
            return
        needed = tokenizer_fit.rows_needed(self._store.read(name))
        if needed > max(rows, tokenizer_fit.rows_needed(self._offered[name].read())):
            raise Error(
                f"{self._store.label}/{name} has {needed:,} tokens, but the model would be saved "
                f'with a vocab_size of {rows:,}. Pass config={{"vocab_size": {needed}}} if the '
                "model has rows for them, and else remove that tokenizer or name a new folder."
            )


def checksum(blocks: Iterable[bytes]) -> int:
    return reduce(lambda crc, block: int(crc32(block, crc)), blocks, 0)


def _storable(store: Store, offered: Iterable[SideFile]) -> list[SideFile]:
    """The files that the store has names for, with the smallest read into memory."""
    files, unnamed, room = [], [], _HELD_BYTES
    for file in sorted(offered, key=lambda file: file.size):
        if not store.accepts(file.name):
            unnamed.append(file.name)
        elif (room := room - file.size) >= 0:
            files.append(SideFile.of(file.name, file.read()))
        else:
            files.append(file)
    if unnamed:
        heading = f"{store.label} cannot hold files of these names, so they are not copied:"
        warnings.warn(listing(heading, unnamed), stacklevel=1)
    return files


def _is_obstructed(name: str, present: Mapping[str, Entry]) -> bool:
    """Whether a folder has the file's name, or a file or a link has that of one of its folders."""
    parts = name.split("/")
    above = (present.get("/".join(parts[:end])) for end in range(1, len(parts)))
    return (name in present and present[name].size is None) or any(
        entry and entry.size is not None for entry in above
    )


def _vocabulary(names: Iterable[str]) -> set[str]:
    return {name for name in names if "/" not in name and matches(name, kinds.VOCABULARY)}


def _vocab_size(config: Mapping[str, Any]) -> object:
    return model_config.text_of(config).get("vocab_size")


def _is_another_model(before: object, config: Mapping[str, Any]) -> bool:
    old = model_config.text_of(before if isinstance(before, Mapping) else {})
    new = model_config.text_of(config)
    return any(k in old and k in new and old[k] != new[k] for k in ("model_type", "hidden_size"))


def _only_repeats(store: Store, config: Mapping[str, Any]) -> bool:
    """Whether `generation_config.json` is one that transformers derived from `config`."""
    fields = read_object(store, kinds.GENERATION_CONFIG) or {}
    stated = {**model_config.text_of(config), **config}
    defaults = {"output_attentions": False, "output_hidden_states": False, "use_cache": True}
    rest = fields.keys() - {"_from_model_config", "transformers_version"}
    return bool(fields.get("_from_model_config")) and all(
        fields[key] == stated.get(key, defaults.get(key)) for key in rest
    )
