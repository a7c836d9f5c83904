"""Tells the subfolders that are part of a model from checkpoints, logs and unrelated data."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from dcp_hf import model_config
from dcp_hf.errors import Error
from dcp_hf.names import matches
from dcp_hf.storage import folder
from dcp_hf.storage.files import StorePath
from dcp_hf.storage.side_files import kinds
from dcp_hf.storage.side_files.weight_copies import Weights

# Any of these files shows that a folder is a checkpoint of a training run, or a conversion.
_CHECKPOINT_FILES = (
    *("trainer_state.json", "optimizer*.pt", "optimizer*.bin", "training_args.bin", ".metadata"),
    *("*.distcp", "*.gguf", "mp_rank_*", "latest_*.txt", "dcp_hf_layout.json", "consolidated*"),
    *(f"{folder.WORKSPACE}*", *kinds.RANK_FILES),
)
# Only the configs and the code that loaders read are searched for names of subfolders. A run's own
# `train_config.json` or `train.py` may name its data, which must not be published with the model.
_CONFIGS = (folder.CONFIG, kinds.TOKENIZER_CONFIG, "*processor_config.json")
_CODE = ("modeling*.py", "configuration*.py", "*processing*.py", "tokenization*.py")
# Any of these files shows that a folder is a part of the model.
_PART_FILES = (*_CONFIGS, "__init__.py")
# These are copied from a folder that only the README names.
_MEDIA = ("*.png", "*.jpg", "*.jpeg", "*.gif", "*.svg", "*.webp", "*.pdf", "*.mp4", "*.wav")


class Subfolders:
    """The subfolders of one source. The source's files are read only when they are needed."""

    def __init__(self, root: StorePath, config: Mapping[str, Any], weights: Weights) -> None:
        self._root, self._config, self._weights = root, config, weights

    def is_checkpoint(self, path: StorePath) -> bool:
        """Whether the subfolder holds other weights of this model, or a run's records."""
        name = folder.relative(path, self._root)
        if any(module == name or module.startswith(f"{name}/") for module in self._modules):
            return False
        if matches(path.name, kinds.OTHER_FOLDERS):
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
        tensors = (file for name, file in files.items() if matches(name, kinds.TENSOR_FILES))
        with suppress(Error, OSError):
            return any(self._weights.repeated_in(file, file.size) for file in tensors)
        return False

    def wanted(self, path: StorePath) -> tuple[str, ...]:
        """Returns globs for the files to copy from a subfolder at the top of the source."""
        name = path.name
        if (
            name == kinds.TEMPLATE_FOLDER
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
        """Whether a config names the subfolder, or the model's code opens or imports it."""
        name = re.escape(name)
        as_value = rf'(?<!_name_or_path)":\s*"(\./)?{name}["/.]'
        in_code = rf"""["'](\./)?{name}/|\b(from|import) \.?{name}\b"""
        return bool(re.search(as_value, self._config_text) or re.search(in_code, self._code_text))

    @cached_property
    def _modules(self) -> list[str]:
        """The folders of a sentence-transformers model's modules."""
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            modules = json.loads(self._text(kinds.MODULES))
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
