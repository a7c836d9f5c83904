"""This module reads what a model's LoRA layers know and their state dict does not.

That is chiefly each layer's scaling, without which factors cannot be checked, described or merged.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from dcp_hf.config_overrides.overrides import Overrides
from dcp_hf.engine.snapshots import Snapshot
from dcp_hf.errors import Error
from dcp_hf.layouts.megatron.model import chunks_of
from dcp_hf.layouts.transformers.live import stages_of
from dcp_hf.lora.config import Scaling
from dcp_hf.lora.wrappers import (
    has_adapted_layers,
    is_bridge_adapter,
    is_peft,
    is_peft_layer,
    parse_if_wrapped,
    parse_name,
)
from dcp_hf.state_dict.megatron import MegatronWeight, weights_of


class LayerSettings(NamedTuple):
    """`LayerSettings` describes one adapter on one layer."""

    scaling: Scaling
    dropout: float = 0.0
    # This is set if the layer computes something other than LoRA or DoRA.
    variant: str = ""
    # Whether the base weight has an adapter added to it at present.
    merged: bool = False
    # This is set if the layer adapts one parameter of its module, such as a stack of experts.
    parameter: str = ""
    # Whether the base weight is [in, out].
    transposed: bool = False
    # Whether each row of the adapted weight is scaled to the length that a magnitude gives it.
    dora: bool = False


class ModelAdapters(NamedTuple):
    """`ModelAdapters` describes all adapters of a model.

    It holds no reference to the model, so it can go to the thread or process of an async save.
    """

    # Each layer's settings, by the state-dict name of its factor A (for Megatron, the global name).
    settings: Mapping[str, LayerSettings] = {}
    # The fields of PEFT's config, by the adapter's name.
    configs: Mapping[str, Mapping[str, Any]] = {}

    @classmethod
    def of(cls, model: object) -> "ModelAdapters":
        """Describes the adapters of a planner's `model`, which may also be None or a config."""
        if not is_peft(model):
            return cls.among(weights_of(model).values()) if has_adapted_layers(model) else cls()
        chunks = chunks_of(stages_of(model))
        by_name = {
            f"{path}.{factor}": settings
            for chunk in chunks
            for path, module in chunk.named_modules(remove_duplicate=False)
            for factor, _, settings in _adapters_on(module)
        }
        return cls(by_name, _peft_configs(chunks))

    @classmethod
    def among(cls, values: Iterable[object]) -> "ModelAdapters":
        """Describes the adapters that a state dict's values lead to.

        The values of `dcp_hf.megatron.state_dict` know their model, and an async save's snapshots
        of them carry this description. No other value leads to anything.
        """
        factors = []
        for value in values:
            if isinstance(value, Snapshot):
                return value.adapters if isinstance(value.adapters, cls) else cls()
            if isinstance(value, MegatronWeight):
                name = parse_if_wrapped(value.global_name)
                if name and name.kind == "A":
                    factors.append(value)
        models = {id(factor.model): factor.model for factor in factors}.values()
        chunks = [chunk for model in models for chunk in chunks_of(model)]
        by_holder = {
            id(holder): settings
            for chunk in chunks
            for module in chunk.modules()
            for _, holder, settings in _adapters_on(module)
        }
        by_name = {
            factor.global_name: settings
            for factor in factors
            if (settings := by_holder.get(id(factor.entries[0].owner.module)))
        }
        return cls(by_name, _peft_configs(chunks))

    def __or__(self, other: "ModelAdapters") -> "ModelAdapters":
        return ModelAdapters({**self.settings, **other.settings}, {**self.configs, **other.configs})

    def by_owner(
        self, adapter: str | None, rename: Callable[[str], str]
    ) -> dict[str, LayerSettings]:
        """Returns one adapter's settings, by the name of the module that holds the factors.

        A factor's own name would not do, since a state dict may leave the adapter's name out of it.
        """
        parsed = ((parse_name(rename(name)), each) for name, each in self.settings.items())
        return {name.owner: settings for name, settings in parsed if name.belongs_to(adapter)}


def _peft_configs(chunks: list[torch.nn.Module]) -> dict[str, Mapping[str, Any]]:
    """Returns the fields of each adapter's config, as PEFT would write them."""
    found = (vars(module).get("peft_config") for chunk in chunks for module in chunk.modules())
    configs: dict[str, Any] = next(filter(None, found), {})
    for name, config in configs.items():
        if (kind := getattr(config.peft_type, "value", config.peft_type)) != "LORA":
            raise Error(
                f"The model's {kind} adapter {name!r} is not supported: dcp-hf has only LoRA and "
                "DoRA. Load the base weights before wrapping the model, and save it with PEFT."
            )
    return {name: Overrides.of(config).fields for name, config in configs.items()}


def _adapters_on(module: Any) -> Iterator[tuple[str, object, LayerSettings]]:
    """Yields each adapter's name for A within the module, the holder of A, and the settings."""
    if is_peft_layer(module):
        for name, holder in module.lora_A.items():
            yield f"lora_A.{name}.weight", holder, _peft_settings(module, name)
        for name in getattr(module, "lora_embedding_A", ()):
            settings = _peft_settings(module, name)._replace(transposed=True)
            yield f"lora_embedding_A.{name}", module.lora_embedding_A, settings
    elif is_bridge_adapter(module):
        yield "linear_in.weight", module.linear_in, _bridge_settings(module)


def _peft_settings(layer: Any, adapter: str) -> LayerSettings:
    variant = getattr(layer, "lora_variant", {}).get(adapter)
    kind = type(variant).__name__ if variant else ""
    dora = kind.startswith("Dora")
    parameter = vars(layer).get("parameter_name", "")
    transposed = getattr(layer, "fan_in_fan_out", False)
    if parameter and layer.get_param().dim() == 3:
        transposed = getattr(layer.get_base_layer(), "is_transposed", False)
    return LayerSettings(
        Scaling.from_scale(layer.scaling[adapter], layer.r[adapter], layer.lora_alpha[adapter]),
        dropout=getattr(layer.lora_dropout[adapter], "p", 0.0),
        variant="" if dora else kind,
        merged=bool(getattr(layer, "merged_adapters", ())),
        parameter=parameter,
        transposed=bool(transposed),
        dora=dora,
    )


def _bridge_settings(adapter: Any) -> LayerSettings:
    activation = getattr(adapter, "activation", torch.nn.Identity())
    linear = isinstance(activation, torch.nn.Identity)
    return LayerSettings(
        Scaling(adapter.dim, adapter.alpha),
        dropout=getattr(getattr(adapter, "dropout", None), "p", 0.0),
        variant="" if linear else f"{type(activation).__name__} between the factors",
        dora=hasattr(adapter, "weight_magnitude"),
    )
