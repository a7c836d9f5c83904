"""This module decides which side files a save writes and removes, so that the user loses none.

A save records the CRC-32 of what it copies. Only a file that still matches that checksum is ever
replaced or removed. Any other is the user's, such as a tokenizer with added tokens or a model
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
from dcp_hf.storage.commit.listing import read_object
from dcp_hf.storage.folder import CONFIG, is_relative_name
from dcp_hf.storage.side_files import tokenizer
from dcp_hf.storage.side_files.search import (
    GENERATION_CONFIG,
    TEMPLATE_FOLDER,
    TEMPLATES,
    TOKENIZER_CONFIG,
    VOCABULARY,
    SideFile,
    is_read_by_loaders,
    is_tokenizer,
)
from dcp_hf.storage.stores.store import Entry, Store

# The provenance tells the next save where a checkpoint's small files came from. A save keeps it in
# its checksum file, and a conversion in its manifest.
# This key gives, for each side file, the checksums that show it to be a copy.
COPIED_KEY = "copied"
# This key has the config that the save would have written by itself, without the user's edits.
CONFIG_KEY = "config"
# This key has a checksum of each source tokenizer that the folder's tokenizer was accepted for.
_TOKENIZERS_KEY = "source_tokenizers"
# Files are read once, into memory, until they add up to this. The others are streamed.
_IN_MEMORY_BYTES = 64 << 20

Amend = Callable[[bytes], bytes]


class OldCheckpoint(NamedTuple):
    """An `OldCheckpoint` is the checkpoint that a folder holds before the save."""

    config: Mapping[str, Any]
    # The provenance that its save recorded. It is empty if another tool wrote the checkpoint.
    provenance: Mapping[str, Any]


class SideChanges(NamedTuple):
    """A `SideChanges` has the side files that a save writes and removes, and their provenance."""

    write: list[SideFile]
    remove: list[str]
    provenance: dict[str, Any]


class SideFilePlanner:
    """A `SideFilePlanner` compares the side files of a source with those of the destination.

    Args:
        source_files: The side files of the source.
        old: The checkpoint that is replaced, if there is one.
        amend: Applies the save's changes to the content of a `generation_config.json`.
    """

    def __init__(
        self,
        store: Store,
        source_files: Iterable[SideFile],
        old: OldCheckpoint | None,
        amend: Amend,
    ) -> None:
        self._store, self._old, self._amend = store, old, amend
        provenance = old.provenance if old else {}
        recorded = provenance.get(COPIED_KEY)
        # The checksums by which the old checkpoint's copies are recognized.
        self._recorded = {
            name: sums
            for name, sums in (recorded.items() if isinstance(recorded, dict) else ())
            if is_relative_name(name) and isinstance(sums, list) and name != CONFIG
        }
        self._by_other_tool = old is not None and not isinstance(recorded, dict)
        seen = provenance.get(_TOKENIZERS_KEY)
        self._tokenizers = seen if isinstance(seen, list) else None
        self._source_files = {file.name: file for file in _storable(store, source_files)}
        # The checksum of the source's generation config, from before `amend`.
        self._unamended_sums: dict[str, int] = {}
        if file := self._source_files.get(GENERATION_CONFIG):
            self._unamended_sums[file.name] = checksum([content := file.read()])
            self._source_files[file.name] = SideFile.of(file.name, amend(content))
        self._source_sums = {
            name: checksum(file.blocks()) for name, file in self._source_files.items()
        }

    def list_relevant(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        """Returns the destination's entries that `plan` depends on, given a listing of its top."""
        named = {name.partition("/")[0] for name in (*self._source_files, *self._recorded)}
        named |= {*SIDE_FILES, CONFIG, GENERATION_CONFIG, TEMPLATE_FOLDER}
        relevant = {n: e for n, e in entries.items() if n in named or is_tokenizer(n)}
        folders = [name for name, entry in relevant.items() if entry.size is None]
        for folder in folders:
            inner = {f"{folder}/{name}": entry for name, entry in self._store.list(folder).items()}
            relevant |= inner
            folders += (name for name, entry in inner.items() if entry.size is None)
        return relevant

    def plan(self, present: Mapping[str, Entry], config: Mapping[str, Any]) -> SideChanges:
        """Works out the changes, given the result of `list_relevant` and the new config."""
        sums = self._checksums(present)
        copies = {name for name, crc in sums.items() if self._is_copy(name, crc)}
        # A file that equals the source's is left alone too, but does not stand in the way.
        user_files = {
            n for n, crc in sums.items() if n not in copies and crc != self._source_sums.get(n, -1)
        }
        user_files -= {name for name in user_files if name.rpartition("/")[2].startswith(".")}
        kept = user_files | self._belonging_with(user_files, sums.keys())
        kept |= {name for name in self._source_files if _is_obstructed(name, present)}

        wanted = {name: crc for name, crc in self._source_sums.items() if name not in kept}
        write = [name for name, crc in wanted.items() if sums.get(name) != crc]
        stale = copies - self._source_files.keys() - kept
        old, provenance = self._old or OldCheckpoint({}, {})
        other_model = _is_another_model(old, config)
        # The user may have saved the new model's config and tokenizer over the old one's.
        has_tokenizer = sums.keys() - copies >= {"tokenizer.json", TOKENIZER_CONFIG}
        if has_tokenizer and (other_model or _is_another_model(provenance.get(CONFIG_KEY), config)):
            copied_tokenizer = filter(is_tokenizer, copies)
            stale |= {
                name for name in copied_tokenizer if sums[name] != self._source_sums.get(name)
            }
        if not self._source_files and not other_model:
            # Without a source, the tokenizer that is there stays. Quantization settings would make
            # loaders misread the new weights.
            stale &= SIDE_FILES.keys()
        tokenizers = self._check_kept(user_files, kept, sums, config, other_model=other_model)

        # The old checksum counts too, in case this save dies before it has replaced the file.
        copied = {name: [sums[name]] for name in copies}
        for name in write:
            copied[name] = [*copied.get(name, ()), wanted[name]]
        files = [self._source_files[name] for name in sorted(write)]
        if sums.get(name := GENERATION_CONFIG) and name not in {*wanted, *stale}:
            # One that is kept gets the fields that the save changes, and keeps the others.
            content = self._store.read(name)
            if (amended := self._amend(content)) != content:
                files.append(SideFile.of(name, amended))
                copied.get(name, []).append(checksum([amended]))
        return SideChanges(
            files,
            sorted(stale),
            {COPIED_KEY: dict(sorted(copied.items())), _TOKENIZERS_KEY: tokenizers},
        )

    def _checksums(self, present: Mapping[str, Entry]) -> dict[str, int | None]:
        """Returns the checksum of each file, or None for a file that nothing is compared with."""
        compared = {*self._source_files, *self._recorded, *SIDE_FILES, GENERATION_CONFIG}
        files = {n: e.size for n, e in present.items() if e.size is not None and n != CONFIG}
        sums: dict[str, int | None] = dict.fromkeys(files)

        def add(name: str) -> None:
            try:
                sums[name] = checksum(self._store.blocks(name, files[name]))
            except FileNotFoundError:
                del sums[name]
            except IsADirectoryError:
                pass

        self._store.each(add, compared & files.keys())
        return sums

    def _is_copy(self, name: str, crc: int | None) -> bool:
        """Returns whether the folder's file came with the old weights, and so may be replaced."""
        if crc is None or not self._old:
            return False
        if crc in self._recorded.get(name, ()):
            return True
        # Even from another tool, these two kinds describe the old weights and nothing else.
        if name == GENERATION_CONFIG and crc != self._source_sums.get(name):
            return self._by_other_tool and _is_derived_generation_config(
                self._store, self._old.config
            )
        return self._by_other_tool and name in SIDE_FILES

    def _belonging_with(self, user_files: set[str], present: Collection[str]) -> set[str]:
        """Returns the files that only make sense together with one of the user's."""
        names = {*self._source_files, *present}
        tokenizer_files = set(filter(is_tokenizer, names))
        templates = {name for name in tokenizer_files if matches(name, TEMPLATES)}
        vocabulary = _vocabulary(tokenizer_files)
        kept = templates if user_files & templates else set()
        if user_files & (tokenizer_files - templates):
            kept = tokenizer_files
            if vocabulary.isdisjoint(present):
                # Settings alone are no tokenizer, and can only be meant for the source's.
                settings = read_object(self._store, TOKENIZER_CONFIG) or {}
                has_template = user_files & templates or "chat_template" in settings
                kept = tokenizer_files - vocabulary - (set() if has_template else templates)
        # A subfolder with a part of the model is kept or replaced as a whole.
        used = (name for name in user_files if "/" in name and is_read_by_loaders(name))
        parts = {name.partition("/")[0] for name in used}
        return kept | {name for name in names if "/" in name and name.partition("/")[0] in parts}

    def _check_kept(
        self,
        user_files: set[str],
        kept: set[str],
        sums: Mapping[str, int | None],
        config: Mapping[str, Any],
        *,
        other_model: bool,
    ) -> list[int]:
        """Refuses kept files that are meant for other weights. Returns the tokenizers' checksums.

        Args:
            user_files: The files that are neither copies nor equal to the source's.
            kept: Those files, and all others that are left alone because of them.
            sums: The checksum of each file in the destination.
            other_model: Whether the old checkpoint is of a different model.
        """
        in_source, in_folder = _vocabulary(self._source_files), _vocabulary(sums)
        digest = crc32(ascii([(n, self._source_sums[n]) for n in sorted(in_source)]).encode())
        stays = in_folder & kept or not in_source
        tokenizers = list(dict.fromkeys([*(self._tokenizers or ()), digest])) if stays else [digest]
        self._check_vocab_size(user_files, config)
        if described := sorted(user_files & SIDE_FILES.keys() & self._source_files.keys()):
            raise Error(
                f"{self._store.label}/{described[0]} does not describe how the new weights are "
                "quantized, and dcp-hf did not copy it there: remove it, or name a new folder."
            )
        used = sorted(filter(is_read_by_loaders, user_files - SIDE_FILES.keys()))
        if not (self._old and used):
            return tokenizers
        # Whether the user's tokenizer fits the new weights, or None if that has not been tested.
        fits = None
        in_both = in_source & in_folder
        if in_both & kept and (other_model or not self._accepted(digest, config)):
            differing = [name for name in in_both if sums[name] != self._source_sums[name]]
            fits = not differing or tokenizer.extends(
                differing, self._store.read, lambda name: self._source_files[name].read()
            )
        wrong = [
            name
            for name in used
            if (not fits if is_tokenizer(name) and fits is not None else other_model)
        ]
        if wrong:
            heading = (
                f"{self._store.label} holds another model, and these files of it would be loaded "
                "with the new weights. dcp-hf did not copy them there, so it does not replace "
                "them. Remove them, or the old weights if they are meant for the new, or name a "
                "new folder:"
            )
            raise Error(listing(heading, wrong))
        differing = [
            n for n in used if n in self._source_files and sums[n] != self._unamended_sums.get(n)
        ]
        if self._by_other_tool and differing:
            heading = (
                f"These files in {self._store.label} differ from the source's, and are kept. To "
                "have the source's, remove them and save again:"
            )
            warnings.warn(listing(heading, differing), stacklevel=1)
        return tokenizers

    def _accepted(self, digest: int, config: Mapping[str, Any]) -> bool:
        """Returns whether an earlier save has put the folder's tokenizer beside this model."""
        if self._tokenizers is not None:
            return digest in self._tokenizers
        old = model_config.text_of(self._old.config if self._old else {})
        return not self._by_other_tool and old.get("vocab_size") == _vocab_size(config)

    def _check_vocab_size(self, user_files: set[str], config: Mapping[str, Any]) -> None:
        """Refuses a tokenizer of the user's that has more tokens than the model has rows.

        Some published tokenizers exceed their model, so only tokens beyond the source's count.
        """
        name, rows = "tokenizer.json", _vocab_size(config)
        if name not in user_files or name not in self._source_files or not isinstance(rows, int):
            return
        needed = tokenizer.rows_needed(self._store.read(name))
        if needed > max(rows, tokenizer.rows_needed(self._source_files[name].read())):
            raise Error(
                f"{self._store.label}/{name} has {needed:,} tokens, but the model would be saved "
                f'with a vocab_size of {rows:,}. Pass config={{"vocab_size": {needed}}} if the '
                "model has rows for them, and else remove that tokenizer or name a new folder."
            )


def checksum(blocks: Iterable[bytes]) -> int:
    """Returns the CRC-32 of a file's content."""
    return reduce(lambda crc, block: int(crc32(block, crc)), blocks, 0)


def _storable(store: Store, source_files: Iterable[SideFile]) -> list[SideFile]:
    """Returns the files whose names the store accepts, with the smallest read into memory."""
    files, unnamed, room = [], [], _IN_MEMORY_BYTES
    for file in sorted(source_files, key=lambda file: file.size):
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
    """Returns whether a folder has the file's name, or a file or link has that of its folder."""
    parts = name.split("/")
    above = (present.get("/".join(parts[:end])) for end in range(1, len(parts)))
    return (name in present and present[name].size is None) or any(
        entry and entry.size is not None for entry in above
    )


def _vocabulary(names: Iterable[str]) -> set[str]:
    return {name for name in names if "/" not in name and matches(name, VOCABULARY)}


def _vocab_size(config: Mapping[str, Any]) -> object:
    return model_config.text_of(config).get("vocab_size")


def _is_another_model(before: object, config: Mapping[str, Any]) -> bool:
    """Returns whether `before` is the config of a different model, and not of another fine-tune."""
    old = model_config.text_of(before if isinstance(before, Mapping) else {})
    new = model_config.text_of(config)
    return any(k in old and k in new and old[k] != new[k] for k in ("model_type", "hidden_size"))


def _is_derived_generation_config(store: Store, config: Mapping[str, Any]) -> bool:
    """Returns whether `generation_config.json` is one that transformers derived from `config`."""
    fields = read_object(store, GENERATION_CONFIG) or {}
    stated = {**model_config.text_of(config), **config}
    defaults = {"output_attentions": False, "output_hidden_states": False, "use_cache": True}
    rest = fields.keys() - {"_from_model_config", "transformers_version"}
    return bool(fields.get("_from_model_config")) and all(
        fields[key] == stated.get(key, defaults.get(key)) for key in rest
    )
