"""This module reads the settings that a config gives layer by layer."""

from collections.abc import Mapping
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.families.family import LayerTest
from dcp_hf.model_config import Config, Sizes, setting

FULL, SLIDING = "full_attention", "sliding_attention"
_SIZES = {
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
}


def section(config: Config, key: str) -> Config:
    """Returns the object that the config has under `key`, which is empty if it is not set."""
    value: Any = config.get(key)
    if value is not None and not isinstance(value, Mapping):
        raise Error(
            f"config.json sets {key} to {value!r}, but it must be an object: correct the file."
        )
    return value or {}


def stated_sizes(sizes: Sizes, layer: int) -> dict[str, int] | None:
    """Returns a layer's own sizes from `per_layer_config`, or None if the config lacks that.

    transformers writes it in place of the keys with which published files give those sizes.
    """
    if "per_layer_config" not in sizes.config:
        return None
    layers = section(sizes.config, "per_layer_config")
    # The numbers are padded with zeros to one length.
    key = next((key for key in layers if str(key).lstrip("0") == str(layer).lstrip("0")), "")
    own = Sizes({}, section(layers, key), {})
    return {size: setting(key)(own) for size, key in _SIZES.items() if key in own.config}


def flagged(key: str, otherwise: LayerTest) -> LayerTest:
    """Returns a test of whether the config's list `key` of zeros and ones has a one for a layer."""

    def test(sizes: Sizes, layer: int) -> bool:
        flags = sizes.listed(key) or ()
        return bool(flags[layer]) if layer < len(flags) else otherwise(sizes, layer)

    return test
