"""`HFWriter`'s `config`, `dtype` and `quantize` arguments, and how they apply to `config.json`."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from dcp_hf import model_config
from dcp_hf.catalog import FLOATS, dtype_name
from dcp_hf.config_overrides.fields import overridden
from dcp_hf.config_overrides.rope import check_one_rope_theta
from dcp_hf.errors import Error
from dcp_hf.lora.live import config_fields
from dcp_hf.quant.formats import FORMS


class Overrides(NamedTuple):
    fields: dict[str, Any]
    # A transformers config has every field, and perhaps under a newer name than the source's.
    whole: bool

    @classmethod
    def of(cls, config: Any) -> "Overrides":
        if hasattr(config, "to_json_string"):
            return cls(json.loads(config.to_json_string()), whole=True)
        if hasattr(config, "peft_type"):
            return cls(config_fields(config), whole=False)
        if config is not None and not isinstance(config, Mapping):
            raise Error(f"config must be a dict or a transformers config, not {config!r}.")
        return cls(json.loads(json.dumps(dict(config or {}), default=_as_json)), whole=False)

    @property
    def of_adapter(self) -> bool:
        """Whether the fields are those of `adapter_config.json`."""
        return not {"peft_type", "lora_alpha"}.isdisjoint(self.fields)

    def states(self, field: str) -> bool:
        """Whether the caller named the field, and did not just pass a model's whole config."""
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


def parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    names = {dtype_name(each): each for each in FLOATS}
    if dtype is not None and dtype not in FLOATS and dtype not in names:
        raise Error(f"dtype must be one of {', '.join(names)}, not {dtype!r}.")
    return names[dtype] if isinstance(dtype, str) else dtype


def check_quantize(quantize: str | None, source: object) -> None:
    if quantize not in (None, *FORMS, "source"):
        raise Error(f"quantize must be one of {', '.join(FORMS)} or source, not {quantize!r}.")
    if quantize == "source" and source is None:
        raise Error('quantize="source" reproduces the scheme of a source: give one.')


def _as_json(value: object) -> str:
    if not isinstance(value, torch.dtype):
        raise Error(f"config holds {value!r}, which config.json cannot: give plain JSON values.")
    return dtype_name(value)
