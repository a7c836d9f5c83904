"""This module decides which files of a source folder are side files, and reads them.

A file is judged by its name where that is enough, and otherwise by its first bytes (`_Weights`). A
subfolder is judged as a whole (`_Subfolders`): it is a part of the model, or else a checkpoint, a
log or unrelated data.
"""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from dcp_hf import model_config
from dcp_hf.errors import Error, listing
from dcp_hf.names import matches
from dcp_hf.quant.schemes import SIDE_FILES
from dcp_hf.storage import folder
from dcp_hf.storage.files import StorePath, parse_object, refuse_lfs_pointer
from dcp_hf.storage.header import read_header
from dcp_hf.storage.record import pending_changes
from dcp_hf.storage.side_files.links import stays_inside

GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_MODULES = "modules.json"
TEMPLATE_FOLDER = "additional_chat_templates"

# A tokenizer has three parts: its vocabulary, its settings and its chat templates.
VOCABULARY = (
    *("tokenizer.json", "tokenizer.[0-9]*.json", "tokenizer.model*", "*.tokenizer", "tekken.json"),
    *("vocab.*", "vocab-*.json", "*_vocab.json", "merges.txt", "bpe.codes", "dict.txt"),
    *("*.tiktoken", "tiktoken.model", "spiece.model", "sentencepiece*.model", "spm*.model"),
    "*.spm",
)
_TOKENIZER_SETTINGS = (TOKENIZER_CONFIG, _SPECIAL_TOKENS, "added_tokens.json")
TEMPLATES = ("chat_template.*", f"{TEMPLATE_FOLDER}/*")
# These other files at the top of a folder change what the loaded model computes.
_READ_BY_LOADERS = (_MODULES, "*config*.json", "*.py")

# These files describe a checkpoint's quantization, and are wrong beside any other weights.
QUANTIZATION_FILES = {*SIDE_FILES, "recipe.yaml", "quant_log.csv"}
# These formats hold tensors, which may or may not be the model's weights.
TENSOR_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.npz")
# These are weights split by rank, which an inference engine serves whatever else the folder holds.
RANK_FILES = (
    *("model-rank-*-part-*.safetensors", "model-pp-*-tp-*-part-*.safetensors"),
    *("rank[0-9]*.safetensors", "ms-model-*.safetensors", "param_name_map.json"),
)
# These formats hold the model exported for another runtime.
EXPORTS = tuple(
    f"*.{suffix}"
    for suffix in (
        *("distcp", "gguf", "h5", "msgpack", "ot", "onnx", "onnx_data", "onnx.data", "tflite"),
        *("mlmodel", "nemo", "engine", "llamafile", "pdparams", "keras"),
    )
)
# Tools give these names to tensor files with a model's weights.
_WEIGHT_STEMS = (
    *("model.*", "model-*", "model_layer_*", "ms-model*", "consolidated*", "shard-*"),
    *("*pytorch_model*", "adapter_model*", "openvino_model*", "ggml-*"),
    *("rank[0-9]*", "mp_rank_*", "dcp_hf_*", "weights.*", "checkpoint*", "ckpt*"),
    *("last.*", "latest.*", "best*", "final.*", "epoch*", "step*"),
)
# Tools give these names to tensor files with a trainer's state.
_TRAINER_STEMS = (
    *("*optim*", "*scheduler*", "scaler*", "rng*", "random_states*", "training_args*", "common.*"),
    *("*_state.*", "*_states.*", "*state_dict*", "sampler*", "dataloader*"),
)
# These files describe the source's weights or its training run, and not the new weights.
BOOKKEEPING = (
    *("*.index.json", "*.checksums.json", "*.chk", "*.md5", "*.sha256", "*.sha256sum", "*.sig"),
    *("SHA256SUMS*", "MD5SUMS*", "md5sum*", "sha256sum*", "checksums*", ".*"),
    *("trainer_state.json", "events.out.tfevents.*", "dcp_hf_layout.json", "latest_*.txt"),
    *("*.safetensors.*", "*.bin.*", "*.incomplete"),
)
# So do these, but only at the top of the folder. In a subfolder they describe a part of the model.
TOP_BOOKKEEPING = (
    *("config.json", "adapter_config.json", "params.json", "metadata.json"),
    *("param_name_map.json", "quant_cfg.json"),
)
# These subfolders hold checkpoints, logs or exports, whatever their content.
_OTHER_FOLDERS = (
    *(".*", "__pycache__", "original", "onnx", "openvino", "coreml", "metal", "gguf", "release"),
    *("checkpoint*", "ckpt*", "global_step*", "step[-_0-9]*", "epoch[-_0-9]*", "iter_*"),
    *("runs", "logs", "wandb", "tensorboard", "mlruns", "lightning_logs", "training_state*"),
)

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

# Any of these files shows that a folder is a checkpoint of a training run, or a conversion.
_CHECKPOINT_FILES = (
    *("trainer_state.json", "optimizer*.pt", "optimizer*.bin", "training_args.bin", ".metadata"),
    *("*.distcp", "*.gguf", "mp_rank_*", "latest_*.txt", "dcp_hf_layout.json", "consolidated*"),
    *(f"{folder.WORKSPACE}*", *RANK_FILES),
)
# Only the configs and the code that loaders read are searched for names of subfolders. A run's own
# `train_config.json` or `train.py` may name its data, which must not be published with the model.
_CONFIGS = (folder.CONFIG, TOKENIZER_CONFIG, "*processor_config.json")
_CODE = ("modeling*.py", "configuration*.py", "*processing*.py", "tokenization*.py")
# Any of these files shows that a folder is a part of the model.
_PART_FILES = (*_CONFIGS, "__init__.py")
# These are copied from a folder that only the README names.
_MEDIA = ("*.png", "*.jpg", "*.jpeg", "*.gif", "*.svg", "*.webp", "*.pdf", "*.mp4", "*.wav")

# How much of a file is read to see whether it holds weights.
_FRONT_BYTES = 256 << 10
# These are the first bytes of a zip, which `torch.save` writes, a bare pickle, GGUF, gzip and zstd.
_MAGIC = (b"PK\x03\x04", b"\x80", b"GGUF", b"\x1f\x8b", b"\x28\xb5\x2f\xfd")
# The name of a tensor, as it appears among a file's bytes.
_TENSOR_NAME = re.compile(rb"(?<![\w.])[\w.]{1,200}\.(?:weight|bias)")
# The part of a tensor's name from its layer number on.
_FROM_LAYER = re.compile(r"\.[0-9]+\..*")
# A copy is no smaller than bf16 weights quantized to 4 bits, and no larger than they are with
# Adam's state in fp32.
_SMALLEST_COPY, _LARGEST_COPY = 1 / 4, 16
# From this size, a file as large as the model counts as a copy even if it shows no names.
_LARGE_BYTES = 200_000_000


def is_tokenizer(name: str) -> bool:
    """Returns whether the file belongs to the folder's tokenizer.

    That of a subfolder is another.
    """
    return matches(name, TEMPLATES) or (
        "/" not in name and matches(name, (*VOCABULARY, *_TOKENIZER_SETTINGS))
    )


def is_read_by_loaders(name: str) -> bool:
    """Returns whether the model may behave differently without the file, unlike with a license."""
    last = name.rpartition("/")[2]
    return is_tokenizer(name) or matches(last, (*_READ_BY_LOADERS, *VOCABULARY, *TENSOR_FILES))


def is_never_copied(name: str) -> bool:
    """Returns whether the name alone shows that the file describes or repeats the weights."""
    subfolder, _, last = name.rpartition("/")
    if matches(last, TENSOR_FILES):
        return matches(last, (".*", *_TRAINER_STEMS, *(() if subfolder else _WEIGHT_STEMS)))
    if subfolder:
        # A part of the model needs its own index, and may be in any format.
        return matches(last, BOOKKEEPING) and not last.endswith(".index.json")
    return matches(last, (*EXPORTS, *BOOKKEEPING, *TOP_BOOKKEEPING))


class SideFile(NamedTuple):
    """A `SideFile` is a file to put beside the weights."""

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


def side_files(root: StorePath) -> list[SideFile]:
    """Lists the side files of a source, and warns of those that are left out unexpectedly.

    Raises:
        Error: If a file that loaders need is a Git LFS pointer, or a link that leaves the folder.
    """
    search = _Search(root)
    files = list(search.walk())
    for cause, names in search.left_out.items():
        heading = f"These files of {root} {cause}, and are not copied:"
        warnings.warn(listing(heading, names), stacklevel=1)
    return files


def without_repeated_special_tokens(files: list[SideFile]) -> list[SideFile]:
    """Leaves out a `special_tokens_map.json` that loaders ignore beside the source's settings.

    `tokenizer.save_pretrained` in transformers 5 neither writes nor removes that file, and writes
    settings beside which it is read. A copy would thus undo a new end or padding token.
    """
    named = {file.name: file for file in files}
    with suppress(KeyError, Error):
        pair = named[_SPECIAL_TOKENS], named[TOKENIZER_CONFIG]
        tokens, settings = (parse_object(file.read(), file.name) for file in pair)
        if settings.keys() >= {"added_tokens_decoder", *tokens}:
            return [file for file in files if file.name != _SPECIAL_TOKENS]
    return files


class _Weights:
    """A `_Weights` opens the weights in a source folder, but only if a file has to be compared.

    A copy of them is recognized under any file name, and without unpickling anything: safetensors
    and `torch.save` both put the tensors' names at the front of the file, as plain text.
    """

    def __init__(self, root: StorePath, config: Mapping[str, Any]) -> None:
        self._root, self._config = root, config

    @cached_property
    def files(self) -> set[StorePath]:
        """The files that hold the weights."""
        return set(self._tensors.values())

    def repeated_in(self, path: StorePath, size: int) -> bool:
        """Returns whether the file holds these weights, an earlier state, or their optimizer."""
        if path.suffix == ".safetensors" and path in self.files:
            return True
        with path.open_ranges(_FRONT_BYTES) as (read, _):
            front = read(0, _FRONT_BYTES)
        if not (front.startswith(_MAGIC) or front[8:10] == b'{"' or front[257:262] == b"ustar"):
            return False
        if b"exp_avg_sq" in front:
            return True
        names = {name.decode() for name in _TENSOR_NAME.findall(front)}
        endings = set(map(_without_prefix, names))
        if 2 * len(endings & self._name_endings) > len(endings):
            return True
        # The file may have another framework's names, or be an archive. Then its size decides.
        suspect = size > _LARGE_BYTES or len(list(filter(_FROM_LAYER.search, names))) > 4
        return (
            suspect
            and _SMALLEST_COPY * self._total_size <= size <= _LARGEST_COPY * self._total_size
        )

    @cached_property
    def _tensors(self) -> dict[str, StorePath]:
        """The file of each tensor. It is empty if the source has no readable weights."""
        with suppress(Error):
            files = folder.choose_files(self._root, self._config)
            if files[0].name.endswith(".index.json"):
                return folder.read_index(files[0])
            if (self._root / folder.LAYOUT_MANIFEST).is_listed():
                # A conversion has no index to tell its own files from side files.
                files = [file for file in files if is_never_copied(file.name)]
            return {name: file for file in files for name in read_header(file)}
        return {}

    @cached_property
    def _name_endings(self) -> set[str]:
        return set(map(_without_prefix, self._tensors))

    @cached_property
    def _total_size(self) -> int:
        with suppress(Error, OSError):
            return sum(file.size for file in self.files)
        return 0


def _without_prefix(name: str) -> str:
    """Returns the end of a tensor's name, which wrappers such as DDP and `torch.compile` keep."""
    layer = _FROM_LAYER.search(name)
    return layer[0] if layer else ".".join(name.split(".")[-2:])


class _Subfolders:
    """A `_Subfolders` judges a source's subfolders, and reads its files only on demand."""

    def __init__(self, root: StorePath, config: Mapping[str, Any], weights: _Weights) -> None:
        self._root, self._config, self._weights = root, config, weights

    def is_checkpoint(self, path: StorePath) -> bool:
        """Returns whether the subfolder holds other weights of this model, or a run's records."""
        name = folder.relative(path, self._root)
        if any(module == name or module.startswith(f"{name}/") for module in self._modules):
            return False
        if matches(path.name, _OTHER_FOLDERS):
            return True
        files = {file.name: file for file in path.children() if not file.is_dir()}
        if any(matches(file.name, _CHECKPOINT_FILES) for file in path.children()):
            return True
        if "adapter_config.json" in files:
            # Phi-4-multimodal loads its own adapters. Any other was trained on the old weights.
            return not self._named_by_model(name) and not self._config.get(name.replace("-", "_"))
        with suppress(Error):
            if kind := folder.read_config(path).get("model_type"):
                return any(level.get("model_type") == kind for level in self._levels)
        tensors = (file for name, file in files.items() if matches(name, TENSOR_FILES))
        with suppress(Error, OSError):
            return any(self._weights.repeated_in(file, file.size) for file in tensors)
        return False

    def wanted(self, path: StorePath) -> tuple[str, ...]:
        """Returns globs for the files to copy from a subfolder at the top of the source."""
        name = path.name
        if (
            name == TEMPLATE_FOLDER
            or any(module.partition("/")[0] == name for module in self._modules)
            or any(matches(file.name, _PART_FILES) for file in path.children())
            or self._named_by_model(name)
        ):
            return ("*",)
        shown = re.search(rf"(?<![\w/.-])(\./)?{re.escape(name)}/", self._text("README.md"))
        return _MEDIA if shown else ()

    @property
    def _levels(self) -> list[Mapping[str, Any]]:
        return model_config.levels(self._config)

    def _named_by_model(self, name: str) -> bool:
        """Returns whether a config names the subfolder, or the model's code opens or imports it."""
        name = re.escape(name)
        as_value = rf'(?<!_name_or_path)":\s*"(\./)?{name}["/.]'
        in_code = rf"""["'](\./)?{name}/|\b(from|import) \.?{name}\b"""
        return bool(re.search(as_value, self._config_text) or re.search(in_code, self._code_text))

    @cached_property
    def _modules(self) -> list[str]:
        """The folders of a sentence-transformers model's modules."""
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            modules = json.loads(self._text(_MODULES))
            return [PurePosixPath(module["path"]).as_posix() for module in modules]
        return []

    @cached_property
    def _config_text(self) -> str:
        return self._text(*_CONFIGS)

    @cached_property
    def _code_text(self) -> str:
        return self._text("*.py") if '"auto_map"' in self._config_text else self._text(*_CODE)

    def _text(self, *globs: str) -> str:
        """Returns the joined text of the matching files at the top of the source."""
        texts = []
        for file in self._root.children():
            if matches(file.name, globs):
                with suppress(Error):
                    texts.append(file.read_all(folder.MAX_CONFIG_BYTES).decode(errors="replace"))
        return "\n".join(texts)


class _Search:
    """A `_Search` is one walk through a source folder.

    Attributes:
        left_out: The files that the user may have expected to be copied, by the reason why not.
    """

    def __init__(self, root: StorePath) -> None:
        self._root, self._config = root, {}
        with suppress(Error):
            self._config = folder.read_config(root)
        # If a save died there while it swapped files, they count as it would have left them.
        self._pending = {} if self._config else pending_changes(root)
        self.left_out: defaultdict[str, list[str]] = defaultdict(list)

    @cached_property
    def _weights(self) -> _Weights:
        return _Weights(self._root, self._config)

    @cached_property
    def _subfolders(self) -> _Subfolders:
        return _Subfolders(self._root, self._config, self._weights)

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
            if waiting and not is_never_copied(name):
                yield SideFile(name, waiting.size, waiting)

    def _top_entries(self) -> list[StorePath]:
        """Lists the top of the source, or else finds the files that have the usual names."""
        root = self._root
        if not root.can_list():
            usual = [root / name for name in (*_USUAL_NAMES, _MODULES)]
            for path in usual:
                path.mark_optional()
            root.pin_versions(usual)
            if (root / _MODULES).exists():
                raise Error(
                    f"{root} cannot be listed, so the subfolders that its {_MODULES} names "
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
        if is_never_copied(name) or name in self._pending:
            return
        needed = is_read_by_loaders(name)
        # A tensor file at the top may be a copy of the weights that was never fetched.
        needed &= "/" in name or not matches(name, TENSOR_FILES)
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
        maybe_weights = file.size and "/" not in name and not matches(name, _NEVER_WEIGHTS)
        if not (maybe_weights and self._weights.repeated_in(path, file.size)):
            yield file
        elif path not in self._weights.files:
            self.left_out[_COPY].append(name)

    def _leads_outside(self, name: str, path: StorePath, *, needed: bool) -> bool:
        """Returns whether the path is a link that must not be followed.

        Raises if it is also `needed`.
        """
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
