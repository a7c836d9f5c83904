"""Where `config.json` keeps the language model's settings: at the top, or further down."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from dcp_hf.catalog import dtype_name
from dcp_hf.errors import Error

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


# The counts that get walked through, at many times what the largest models have.
_LIMITS = {"layers": 2_000, "mtp_layers": 2_000, "tower_layers": 2_000, "experts": 100_000}


class Sizes:
    """A family's sizes as attributes, each read when first used.

    `config` has the language model's settings, with the family's defaults. `whole` is the file.
    """

    def __init__(
        self, fields: "Mapping[str, Size]", config: Mapping[str, Any], whole: Mapping[str, Any]
    ) -> None:
        self.config, self.whole = config, whole
        self._fields = fields

    def __getattr__(self, name: str) -> int:
        if name not in self._fields:
            raise AttributeError(name)
        value = self._fields[name](self)
        if value > _LIMITS.get(name, value):
            raise Error(
                f"config.json gives {value:,} {name}, over the limit of {_LIMITS[name]:,}: "
                "restore the model's own config.json."
            )
        setattr(self, name, value)
        return value

    def listed(self, key: str) -> list[Any] | None:
        value = self.config.get(key)
        if value is not None and not isinstance(value, list):
            raise Error(
                f"config.json sets {key} to {value!r}, but it must be a list: correct the file."
            )
        return value


Size = Callable[[Sizes], int]


def setting(
    *keys: str, default: Size | int | None = None, least: int = 1, within: str | None = None
) -> Size:
    """The size that `config.json` holds under the first of `keys` that is set.

    `within` names a part other than the language model, such as "vision_config".
    """

    def read(sizes: Sizes) -> int:
        config = sizes.whole.get(within) if within else sizes.config
        for key in keys:
            value = config.get(key) if isinstance(config, Mapping) else None
            if type(value) is int and least <= value < 2**63:
                return value
            if value is not None:
                raise Error(
                    f"config.json sets {key} to {value!r}, but it must be a whole number of at "
                    f"least {least}: correct the file."
                )
        if default is None:
            key = f"{within}.{keys[0]}" if within else keys[0]
            raise Error(f"config.json does not set {key}: restore the model's own config.json.")
        return default if isinstance(default, int) else default(sizes)

    return read


# What config.json calls their number.
MTP_COUNT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def with_mtp_layers(config: Config, count: int, *, trailing: bool = True) -> dict[str, Any]:
    """Under the keys that the config has. A count of none adds no key."""
    keys = [key for key in MTP_COUNT_KEYS if key in text_of(config)]
    keys = keys or ([MTP_COUNT_KEYS[0 if trailing else -1]] if count else [])
    return with_text(config, dict.fromkeys(keys, count))
