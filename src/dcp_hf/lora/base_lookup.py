"""Looks up the checkpoint that a PEFT model was built from, for a save that has no source."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dcp_hf import model_config
from dcp_hf.errors import Error
from dcp_hf.lora.summary import LoraOptions
from dcp_hf.storage.files import LocalPath
from dcp_hf.storage.folder import CONFIG, read_config


def base_vocab_size(lora: LoraOptions, given: Mapping[str, Any]) -> int | None:
    """Returns the base's `vocab_size`, if it is a local folder or is in the Hub's cache."""
    fields = {**lora.live.configs.get(lora.adapter or "", {}), **given}
    if not isinstance(name := fields.get("base_model_name_or_path"), str) or not name:
        return None
    with suppress(Error, ImportError, OSError, ValueError):
        if not (folder := LocalPath(name)).is_dir():
            from huggingface_hub import try_to_load_from_cache

            cached = try_to_load_from_cache(name, CONFIG, revision=fields.get("revision"))
            if not isinstance(cached, str):
                return None
            folder = LocalPath(cached).parent
        size = model_config.text_of(read_config(folder)).get("vocab_size")
        return size if isinstance(size, int) else None
    return None
