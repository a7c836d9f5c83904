"""The files of a source that go with any weights: the tokenizer, custom code, the model's parts."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from dcp_hf.errors import Error, listing
from dcp_hf.names import matches
from dcp_hf.storage.files import StorePath, parse_object, refuse_lfs_pointer
from dcp_hf.storage.folder import read_config
from dcp_hf.storage.record import pending_changes
from dcp_hf.storage.side_files import kinds as kinds
from dcp_hf.storage.side_files.links import stays_inside
from dcp_hf.storage.side_files.subfolders import Subfolders
from dcp_hf.storage.side_files.weight_copies import Weights, size_of

_BLOCK_BYTES = 8 << 20
# Git LFS specifies that a pointer is smaller than this.
_POINTER_BYTES = 1024
# Links between subfolders may form a loop.
_MAX_DEPTH = 8
# Files that need not be opened to see that they hold no weights.
_TEXT = (
    *("*.json", "*.txt", "*.md", "*.py", "*.jinja", "*.yaml", "*.model", "*.png", "*.jpg"),
    *("LICENSE*", "NOTICE*"),
)
# What is asked for by name where a folder cannot be listed.
_USUAL = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja"),
    *("generation_config.json", "preprocessor_config.json", "processor_config.json", "LICENSE"),
    *("chat_template.json", "video_preprocessor_config.json", "spiece.model", "tekken.json"),
    "sentencepiece.bpe.model",
)

_COPY = "hold weights of this model"
_POINTER = "are Git LFS pointers"
_LINK = "are links that lead out of it"
_UNRELATED = "are folders that neither its configs nor its code name"


class SideFile(NamedTuple):
    """A file to put beside the weights."""

    # Relative to the folder, with `/` between its parts.
    name: str
    size: int
    content: bytes | StorePath

    @classmethod
    def of(cls, name: str, content: bytes) -> "SideFile":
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
        return b"".join(self.blocks())


def side_files(folder: StorePath) -> list[SideFile]:
    """Lists the side files of a source, and warns of those that are left out unexpectedly.

    Raises:
        Error: If a file that loaders need is a Git LFS pointer, or a link that leaves the folder.
    """
    search = _Search(folder)
    found = list(search.top())
    for cause, names in search.left_out.items():
        heading = f"These files of {folder} {cause}, and are not copied:"
        warnings.warn(listing(heading, names), stacklevel=1)
    return found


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
    def __init__(self, root: StorePath) -> None:
        self._root, config = root, {}
        with suppress(Error):
            config = read_config(root)
        # If a save died there as it swapped the files, they count as it would have left them.
        self._pending = {} if config else pending_changes(root)
        self._weights = Weights(root, config)
        self._subfolders = Subfolders(root, config, self._weights)
        self.left_out: defaultdict[str, list[str]] = defaultdict(list)

    def top(self) -> Iterator[SideFile]:
        for path in self._entries():
            if not path.is_dir():
                yield from self._file(path.name, path)
            elif self._subfolders.is_checkpoint(path):
                continue
            elif wanted := self._subfolders.wanted(path):
                yield from self._folder(path.name, path, wanted)
            elif path.children():
                self.left_out[_UNRELATED].append(path.name)
        for name, waiting in self._pending.items():
            if waiting and not kinds.is_never_copied(name):
                yield SideFile(name, size_of(waiting), waiting)

    def _entries(self) -> list[StorePath]:
        root = self._root
        if not root.can_list():
            usual = [root / name for name in (*_USUAL, kinds.MODULES)]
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
            return [path for name in _USUAL if (path := root / name).exists()]
        return sorted(root.iterdir())

    def _folder(self, name: str, path: StorePath, wanted: tuple[str, ...]) -> Iterator[SideFile]:
        if self._leaves(name, path, needed=wanted == ("*",)) or name.count("/") > _MAX_DEPTH:
            return
        for child in path.children():
            inner = f"{name}/{child.name}"
            if not child.is_dir():
                if matches(child.name, wanted):
                    yield from self._file(inner, child)
            elif not self._subfolders.is_checkpoint(child):
                yield from self._folder(inner, child, wanted)

    def _file(self, name: str, path: StorePath) -> Iterator[SideFile]:
        if kinds.is_never_copied(name) or name in self._pending:
            return
        needed = kinds.is_read_by_loaders(name)
        # A tensor file at the top may be a copy of the weights that was never fetched.
        needed &= "/" in name or not matches(name, kinds.TENSOR_FILES)
        if self._leaves(name, path, needed=needed):
            return
        if path.local and not path.local.is_file():
            if not path.exists():
                raise Error(f"{path} is a broken link: restore its target, or remove it.")
            return
        file = SideFile(name, size_of(path), path)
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
        # A subfolder has been judged as a whole.
        doubtful = file.size and "/" not in name and not matches(name, _TEXT)
        if not (doubtful and self._weights.repeated_in(path, file.size)):
            yield file
        elif path not in self._weights.files:
            self.left_out[_COPY].append(name)

    def _leaves(self, name: str, path: StorePath, *, needed: bool) -> bool:
        """Whether the path is a link that must not be followed."""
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
