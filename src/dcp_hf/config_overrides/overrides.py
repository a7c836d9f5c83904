"""This module parses the `config=` argument of a load or a save, and applies it to a config."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from dcp_hf import model_config
from dcp_hf.catalog import dtype_name
from dcp_hf.config_overrides.fields import overridden
from dcp_hf.config_overrides.rope import check_one_rope_theta
from dcp_hf.errors import Error


class Overrides(NamedTuple):
    """`Overrides` holds the fields of a `config=` argument as JSON values."""

    fields: dict[str, Any]
    # Whether the fields replace the source's config. A transformers config does, because it has
    # every field, and perhaps under a newer name than the source uses.
    whole: bool

    @classmethod
    def of(cls, config: Any) -> "Overrides":
        """Parses a dict, a transformers config or a PEFT config."""
        if hasattr(config, "to_json_string"):
            return cls(json.loads(config.to_json_string()), whole=True)
        if hasattr(config, "peft_type"):
            return cls(json.loads(json.dumps(config.to_dict(), default=_peft_json)), whole=False)
        if not isinstance(config, Mapping):
            raise Error(f"config must be a dict or a transformers config, not {config!r}.")
        return cls(json.loads(json.dumps(dict(config), default=_dtype_json)), whole=False)

    @property
    def of_adapter(self) -> bool:
        """Whether the fields are those of `adapter_config.json`."""
        return not {"peft_type", "lora_alpha"}.isdisjoint(self.fields)

    def states(self, field: str) -> bool:
        """Returns whether the caller named the field, and did not just pass a whole config."""
        chosen = not self.whole and "model_type" not in self.fields
        return chosen and any(field in level for level in model_config.levels(self.fields))

    def apply(self, source: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `source` with the fields in force, as transformers will read the result."""
        if self.whole:
            check_one_rope_theta(model_config.text_of(self.fields))
            config = {k: v for k, v in source.items() if k == "architectures"} | self.fields
        elif self.fields and not self.of_adapter:
            config = overridden(source, self.fields)
        else:
            config = {**source, **self.fields}
        if config.get("quantization_config") is None:
            config.pop("quantization_config", None)
        return config


def _peft_json(value: object) -> object:
    """Spells a value that JSON lacks as PEFT does when it writes `adapter_config.json`."""
    return sorted(value) if isinstance(value, set) else str(value)


def _dtype_json(value: object) -> str:
    if not isinstance(value, torch.dtype):
        raise Error(f"config holds {value!r}, which config.json cannot: give plain JSON values.")
    return dtype_name(value)
