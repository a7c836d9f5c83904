"""Walks a source folder for its side files: the tokenizer, custom code, and the model's parts."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from dcp_hf.errors import Error, listing
from dcp_hf.names import matches
from dcp_hf.storage.files import StorePath, parse_object, refuse_lfs_pointer
from dcp_hf.storage.folder import read_config
from dcp_hf.storage.record import pending_changes
from dcp_hf.storage.side_files import kinds
from dcp_hf.storage.side_files.links import stays_inside
from dcp_hf.storage.side_files.subfolders import Subfolders
from dcp_hf.storage.side_files.weight_copies import Weights

_BLOCK_BYTES = 8 << 20
# Git LFS specifies that a pointer is smaller than this.
_POINTER_BYTES = 1024
# Links between subfolders may form a loop.
_MAX_DEPTH = 8
# These files need not be opened to see that they hold no weights.
_NEVER_WEIGHTS = (
    *("*.json", "*.txt", "*.md", "*.py", "*.jinja", "*.yaml", "*.model", "*.png", "*.jpg"),
    *("LICENSE*", "NOTICE*"),
)
# These files are asked for by name where a folder cannot be listed.
_USUAL_NAMES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja"),
    *("generation_config.json", "preprocessor_config.json", "processor_config.json", "LICENSE"),
    *("chat_template.json", "video_preprocessor_config.json", "spiece.model", "tekken.json"),
    "sentencepiece.bpe.model",
)

# The reasons for which a file is left out, as they appear in the warning.
_COPY = "hold weights of this model"
_POINTER = "are Git LFS pointers"
_LINK = "are links that lead out of it"
_UNRELATED = "are folders that neither its configs nor its code name"


class SideFile(NamedTuple):
    """A file to put beside the weights."""

    # The name is relative to the folder, with `/` between its parts.
    name: str
    size: int
    # The content itself, or the path that it is read from.
    content: bytes | StorePath

    @classmethod
    def of(cls, name: str, content: bytes) -> "SideFile":
        """Returns a side file whose content is in memory."""
        return cls(name, len(content), content)

    def blocks(self) -> Iterator[bytes]:
        """Reads the content a block at a time."""
        if isinstance(self.content, bytes):
            yield self.content
            return
        with self.content.open_ranges() as (read, file):
            for start in range(0, self.size, _BLOCK_BYTES):
                block = read(start, end := min(self.size, start + _BLOCK_BYTES))
                if file.size != self.size or len(block) != end - start:
                    raise Error(f"{self.content} changed while it was being copied: save again.")
                yield block

    def read(self) -> bytes:
        """Returns the whole content."""
        return b"".join(self.blocks())


def side_files(folder: StorePath) -> list[SideFile]:
    """Lists the side files of a source, and warns of those that are left out unexpectedly.

    Raises:
        Error: If a file that loaders need is a Git LFS pointer, or a link that leaves the folder.
    """
    search = _Search(folder)
    files = list(search.walk())
    for cause, names in search.left_out.items():
        heading = f"These files of {folder} {cause}, and are not copied:"
        warnings.warn(listing(heading, names), stacklevel=1)
    return files


def without_repeated_special_tokens(files: list[SideFile]) -> list[SideFile]:
    """Leaves out a `special_tokens_map.json` that loaders ignore beside the source's settings.

    `tokenizer.save_pretrained` in transformers 5 neither writes nor removes that file, and writes
    settings beside which it is read. A copy would thus undo a new end or padding token.
    """
    named = {file.name: file for file in files}
    with suppress(KeyError, Error):
        pair = named[kinds.SPECIAL_TOKENS], named[kinds.TOKENIZER_CONFIG]
        tokens, settings = (parse_object(file.read(), file.name) for file in pair)
        if settings.keys() >= {"added_tokens_decoder", *tokens}:
            return [file for file in files if file.name != kinds.SPECIAL_TOKENS]
    return files


class _Search:
    """One walk through a source folder.

    Attributes:
        left_out: The files that the user may have expected to be copied, by the reason why not.
    """

    def __init__(self, root: StorePath) -> None:
        self._root, self._config = root, {}
        with suppress(Error):
            self._config = read_config(root)
        # If a save died there while it swapped files, they count as it would have left them.
        self._pending = {} if self._config else pending_changes(root)
        self.left_out: defaultdict[str, list[str]] = defaultdict(list)

    @cached_property
    def _weights(self) -> Weights:
        return Weights(self._root, self._config)

    @cached_property
    def _subfolders(self) -> Subfolders:
        return Subfolders(self._root, self._config, self._weights)

    def walk(self) -> Iterator[SideFile]:
        """Yields every side file of the source."""
        for path in self._top_entries():
            if not path.is_dir():
                yield from self._consider_file(path.name, path)
            elif self._subfolders.is_checkpoint(path):
                continue
            elif wanted := self._subfolders.wanted(path):
                yield from self._walk_subfolder(path.name, path, wanted)
            elif path.children():
                self.left_out[_UNRELATED].append(path.name)
        for name, waiting in self._pending.items():
            if waiting and not kinds.is_never_copied(name):
                yield SideFile(name, waiting.size, waiting)

    def _top_entries(self) -> list[StorePath]:
        """Lists the top of the source, or else finds the files that have the usual names."""
        root = self._root
        if not root.can_list():
            usual = [root / name for name in (*_USUAL_NAMES, kinds.MODULES)]
            for path in usual:
                path.mark_optional()
            root.pin_versions(usual)
            if (root / kinds.MODULES).exists():
                raise Error(
                    f"{root} cannot be listed, so the subfolders that its {kinds.MODULES} names "
                    "cannot be copied: download it, and give that folder as the source."
                )
            warnings.warn(
                f"{root} cannot be listed, so only side files with the usual names are copied.",
                stacklevel=1,
            )
            return [path for name in _USUAL_NAMES if (path := root / name).exists()]
        return sorted(root.iterdir())

    def _walk_subfolder(
        self, name: str, path: StorePath, wanted: tuple[str, ...]
    ) -> Iterator[SideFile]:
        """Yields the side files in a subfolder whose names match the globs in `wanted`."""
        if self._leads_outside(name, path, needed=wanted == ("*",)) or name.count("/") > _MAX_DEPTH:
            return
        for child in path.children():
            inner = f"{name}/{child.name}"
            if not child.is_dir():
                if matches(child.name, wanted):
                    yield from self._consider_file(inner, child)
            elif not self._subfolders.is_checkpoint(child):
                yield from self._walk_subfolder(inner, child, wanted)

    def _consider_file(self, name: str, path: StorePath) -> Iterator[SideFile]:
        """Yields the file if it is to be copied. Raises if loaders need it and it cannot be."""
        if kinds.is_never_copied(name) or name in self._pending:
            return
        needed = kinds.is_read_by_loaders(name)
        # A tensor file at the top may be a copy of the weights that was never fetched.
        needed &= "/" in name or not matches(name, kinds.TENSOR_FILES)
        if self._leads_outside(name, path, needed=needed):
            return
        if path.local and not path.local.is_file():
            if not path.exists():
                raise Error(f"{path} is a broken link: restore its target, or remove it.")
            return
        file = SideFile(name, path.size, path)
        # Only a clone has pointers, and a request for each small file would slow a remote source.
        if file.size < _POINTER_BYTES and (needed or not path.is_remote):
            file = SideFile.of(name, content := file.read())
            try:
                refuse_lfs_pointer(path, content)
            except Error:
                if needed:
                    raise
                self.left_out[_POINTER].append(name)
                return
        # Only files at the top are compared with the weights. A subfolder is judged as a whole.
        doubtful = file.size and "/" not in name and not matches(name, _NEVER_WEIGHTS)
        if not (doubtful and self._weights.repeated_in(path, file.size)):
            yield file
        elif path not in self._weights.files:
            self.left_out[_COPY].append(name)

    def _leads_outside(self, name: str, path: StorePath, *, needed: bool) -> bool:
        """Whether the path is a link that must not be followed. Raises if it is also `needed`."""
        root = self._root
        if not (path.local and root.local and path.local.is_symlink()):
            return False
        if stays_inside(path.local, root.local):
            return False
        if needed:
            raise Error(
                f"{path} is a link that leads out of {root}, so it is not copied, and the saved "
                "model needs it: replace the link with a copy of its target."
            )
        self.left_out[_LINK].append(name)
        return True
