"""Where `config.json` keeps the language model's settings: at the top, or further down."""

from collections.abc import Mapping
from typing import Any

import torch

from dcp_hf.catalog import dtype_name

Config = Mapping[str, Any]

_INNER = ("thinker_config", "text_config")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_TIED = "tie_word_embeddings"


def levels(config: Config) -> list[Config]:
    """From the whole model's settings down to the language model's."""
    key = inner_key(config)
    return [config, *(levels(config[key]) if key else ())]


def text_of(config: Config) -> Config:
    return levels(config)[-1]


def with_text(config: Config, fields: Config) -> dict[str, Any]:
    """Sets the language model's `fields`, and any copy of them that an outer level keeps."""
    if (key := inner_key(config)) is None:
        return {**config, **fields}
    repeated = {name: value for name, value in fields.items() if name in config}
    return {**config, **repeated, key: with_text(config[key], fields)}


def ties(config: Config) -> list[bool]:
    """What each level says of the head's tie, outermost first."""
    return [bool(level[_TIED]) for level in levels(config) if _TIED in level]


def with_tie(config: Config, tied: bool) -> dict[str, Any]:
    """At every level, since loaders differ in which they read."""
    key = inner_key(config)
    return {**config, _TIED: tied, **({key: with_tie(config[key], tied)} if key else {})}


def with_dtype(config: Config, dtype: torch.dtype, *, top: bool = True) -> dict[str, Any]:
    """Under whichever spelling the config uses, in its parts' configs too."""
    keys = [key for key in _DTYPE_KEYS if config.get(key)] or (["dtype"] if top else [])
    parts = {
        key: with_dtype(part, dtype, top=False)
        for key, part in config.items()
        if key.endswith("_config") and isinstance(part, dict)
    }
    return {**config, **parts, **dict.fromkeys(keys, dtype_name(dtype))}


def inner_key(config: Config) -> str | None:
    """The key of the next level down, if the language model's settings are not at this one."""
    return next((key for key in _INNER if isinstance(config.get(key), dict)), None)
