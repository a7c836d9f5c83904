"""Reads and updates a model's `config.json`.

A text model keeps its settings at the top of the file. A multimodal model nests the language
model's settings under `text_config` or `llm_config`, and some nest that again under
`thinker_config`. Each of these nested objects is called a *level*. The functions here find the
right level, and those named `with_*` return a changed copy. `Sizes` reads and validates the numbers
that shape weights.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from dcp_hf.catalog import dtype_name
from dcp_hf.errors import Error

Config = Mapping[str, Any]

# The keys under which configs give the number of multi-token prediction (MTP) layers.
MTP_COUNT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")

_INNER_KEYS = ("thinker_config", "text_config", "llm_config")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_TIED = "tie_word_embeddings"
# Planning loops over these counts, so a damaged config must not make them huge. The limits are
# many times what the largest models have.
_LIMITS = {"layers": 2_000, "mtp_layers": 2_000, "tower_layers": 2_000, "experts": 100_000}


def inner_key(config: Config) -> str | None:
    """Returns the key of the next level down, or None if this level is the language model's."""
    return next((key for key in _INNER_KEYS if isinstance(config.get(key), dict)), None)


def levels(config: Config) -> list[Config]:
    """Returns the config's levels, from the whole model's down to the language model's."""
    key = inner_key(config)
    return [config, *(levels(config[key]) if key else ())]


def text_of(config: Config) -> Config:
    """Returns the level that holds the language model's settings."""
    return levels(config)[-1]


def ties(config: Config) -> list[bool]:
    """Returns `tie_word_embeddings` of each level that sets it, outermost first."""
    return [bool(level[_TIED]) for level in levels(config) if _TIED in level]


def with_text(config: Config, fields: Config) -> dict[str, Any]:
    """Sets the language model's `fields`, and any copy of them that an outer level keeps."""
    if (key := inner_key(config)) is None:
        return {**config, **fields}
    repeated = {name: value for name, value in fields.items() if name in config}
    return {**config, **repeated, key: with_text(config[key], fields)}


def with_tie(config: Config, tied: bool) -> dict[str, Any]:
    """Sets `tie_word_embeddings` at every level, since loaders differ in which one they read."""
    key = inner_key(config)
    return {**config, _TIED: tied, **({key: with_tie(config[key], tied)} if key else {})}


def with_dtype(config: Config, dtype: torch.dtype, *, top: bool = True) -> dict[str, Any]:
    """Sets the dtype under whichever key the config uses, and in each sub-config that has one."""
    keys = [key for key in _DTYPE_KEYS if config.get(key)] or (["dtype"] if top else [])
    sub_configs = {
        key: with_dtype(value, dtype, top=False)
        for key, value in config.items()
        if key.endswith("_config") and isinstance(value, dict)
    }
    return {**config, **sub_configs, **dict.fromkeys(keys, dtype_name(dtype))}


def with_mtp_layers(config: Config, count: int, *, trailing: bool = True) -> dict[str, Any]:
    """Sets the number of MTP layers under the keys that the config has for it.

    If it has none, a count above zero adds the key that is usual for layers which follow the
    decoder's own (`trailing`), or else for layers which are stored under `mtp.`.
    """
    keys = [key for key in MTP_COUNT_KEYS if key in text_of(config)]
    keys = keys or ([MTP_COUNT_KEYS[0 if trailing else -1]] if count else [])
    return with_text(config, dict.fromkeys(keys, count))


class Sizes:
    """A model's sizes as attributes, such as `sizes.heads`. Each is read when it is first used.

    Attributes:
        config: The language model's settings, with the family's defaults and constants applied.
        whole: The whole of `config.json`, as it is.
    """

    def __init__(
        self,
        readers: "Mapping[str, Size]",
        config: Config,
        whole: Config,
        spellings: Mapping[str, tuple[str, ...]] | None = None,
    ) -> None:
        self.config, self.whole = config, whole
        self._readers, self._spellings = readers, spellings or {}

    def __getattr__(self, name: str) -> int:
        if name not in self._readers:
            raise AttributeError(name)
        value = self._readers[name](self)
        if value > _LIMITS.get(name, value):
            raise Error(
                f"config.json gives {value:,} {name}, over the limit of {_LIMITS[name]:,}: "
                "restore the model's own config.json."
            )
        setattr(self, name, value)
        return value

    def replaced(self, sizes: Mapping[str, int]) -> "Sizes":
        """Returns a copy with other values for some sizes, and for those computed from them."""
        copy = Sizes(self._readers, self.config, self.whole, self._spellings)
        vars(copy).update(sizes)
        return copy

    def key_in_file(self, key: str) -> str:
        """Returns the key under which `config.json` has a setting, or would have it."""
        keys, text = self._spellings.get(key, (key,)), text_of(self.whole)
        return next((each for each in keys if each in text), keys[-1])

    def listed(self, key: str) -> list[Any] | None:
        """Returns the list that the config has under `key`, or None if it is not set."""
        value = self.config.get(key)
        if value is not None and not isinstance(value, list):
            raise Error(
                f"config.json sets {key} to {value!r}, but it must be a list: correct the file."
            )
        return value


# A function that computes one size from the config, or from other sizes.
Size = Callable[[Sizes], int]


def setting(
    *keys: str,
    default: Size | int | None = None,
    least: int = 1,
    within: str | None = None,
    nullable: bool = True,
) -> Size:
    """Declares a size that is read from `config.json`, for a family's `sizes`.

        sizes={"kv_heads": setting("n_kv_head", default=lambda s: s.heads)}

    Args:
        keys: The keys to try. The first that is set gives the size.
        default: The size if none is set, as a number or as a function of the other sizes. Without
            a default, such a config is an error.
        least: The smallest valid value.
        within: The sub-config to read, such as "vision_config". By default it is the language
            model's.
        nullable: Whether a key that is null counts as not set. Otherwise it is an error.
    """

    def read(sizes: Sizes) -> int:
        config = sizes.whole.get(within) if within else sizes.config
        config = config if isinstance(config, Mapping) else {}
        for key in keys:
            value = config.get(key)
            if type(value) is int and least <= value < 2**63:
                return value
            if value is not None or (key in config and not nullable):
                raise Error(
                    f"config.json sets {sizes.key_in_file(key)} to {value!r}, but it must be a "
                    f"whole number of at least {least}: correct the file."
                )
        if default is None:
            names = " or ".join(f"{within}.{k}" if within else sizes.key_in_file(k) for k in keys)
            raise Error(f"config.json does not set {names}: restore the model's own config.json.")
        return default if isinstance(default, int) else default(sizes)

    return read
