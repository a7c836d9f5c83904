"""The settings while they are collected."""

from collections.abc import Mapping
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.families import Architecture
from dcp_hf.families.sizes import LayerTest


class Draft:
    def __init__(self, architecture: Architecture) -> None:
        self.family, self.sizes = architecture.family, architecture.sizes
        self.config = architecture.sizes.config
        if not self.sizes.layers:
            raise Error("config.json gives no layers: correct the file.")
        if not self.sizes.head_dim:
            raise Error("config.json gives more heads than its hidden_size: correct the file.")
        layers = range(self.sizes.layers)
        self.attention = [self.family.attention(self.sizes, layer) for layer in layers]
        self.roles = {role for roles in self.attention for role in roles}
        self.latent = "kv_down" in self.roles
        # For `TransformerConfig`; what megatron-core reads from one though it is no field of it;
        # and for `GPTModel`.
        self.fields: dict[str, Any] = {}
        self.attributes: dict[str, Any] = {}
        self.arguments: dict[str, Any] = {}
        # What stock megatron-core would compute differently: for any input, and only for some.
        self.gaps: list[str] = []
        self.limits: list[str] = []

    def by_layer(self, test: LayerTest) -> list[int]:
        return [int(test(self.sizes, layer)) for layer in range(self.sizes.layers)]

    def number(self, key: str, *within: Mapping[str, Any]) -> Any:
        """From the first of `within` that sets it, else from the config; None if none does."""
        for settings in (*within, self.config):
            if (value := settings.get(key)) is None:
                continue
            if type(value) not in (int, float) or not 0 <= value < 2**63:
                raise Error(
                    f"config.json sets {key} to {value!r}, but it must be a number from 0 to "
                    "2**63: correct the file."
                )
            return value
        return None
