"""What a model's LoRA layers know that their state dict does not. They are known by attributes."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from dcp_hf.engine.snapshots import Snapshot
from dcp_hf.layouts.megatron.model import chunks_of
from dcp_hf.layouts.transformers.live import is_megatron_model, modules_in, stages_of
from dcp_hf.lora.config import Scaling
from dcp_hf.lora.names import Name, marked, parse
from dcp_hf.state_dict.megatron import MegatronWeight, leaves_of


class Settings(NamedTuple):
    """One adapter's, on one layer."""

    scaling: Scaling
    dropout: float = 0.0
    # Set if the layer computes something other than `scale * B @ A`.
    variant: str = ""
    # Whether the base weight has an adapter added to it at present.
    merged: bool = False
    # Set if the layer adapts this parameter of its module, as for a stack of experts.
    parameter: str = ""
    # Whether the base weight is [in, out].
    transposed: bool = False


class Live(NamedTuple):
    """Holds nothing of the model, and so can go with an async save."""

    # By the state-dict name of the factor A; for Megatron, its global name.
    settings: Mapping[str, Settings] = {}
    # PEFT's, by adapter.
    configs: Mapping[str, Mapping[str, Any]] = {}

    @classmethod
    def of(cls, model: object) -> "Live":
        """From a planner's `model`, which may be None or a config."""
        if not is_peft(model):
            if not (chunks := chunks_of(model)):
                return cls()
            adapted = any(any(_adapters(module)) for c in chunks for module in c.modules())
            return cls.among(leaves_of(model).values()) if adapted else cls()
        chunks = chunks_of(stages_of(model))
        settings = {
            f"{path}.{factor}": each
            for chunk in chunks
            for path, module in chunk.named_modules(remove_duplicate=False)
            for factor, _, each in _adapters(module)
        }
        return cls(settings, _configs(chunks))

    @classmethod
    def among(cls, values: Iterable[object]) -> "Live":
        """From the values of `dcp_hf.megatron.state_dict`, which know their model, or copies."""
        values = list(values)
        if copied := next((v for v in values if isinstance(v, Snapshot)), None):
            live: Live = copied.adapters
            return live
        leaves = [
            value
            for value in values
            if isinstance(value, MegatronWeight)
            and (name := marked(value.global_name))
            and name.kind == "A"
        ]
        models = {id(leaf.model): leaf.model for leaf in leaves}.values()
        chunks = [chunk for model in models for chunk in chunks_of(model)]
        modules = (module for chunk in chunks for module in chunk.modules())
        by_holder = {id(holder): each for m in modules for _, holder, each in _adapters(m)}
        found = ((v.global_name, by_holder.get(id(v.holdings[0].owner.module))) for v in leaves)
        return cls({name: each for name, each in found if each}, _configs(chunks))

    def __or__(self, other: "Live") -> "Live":
        return Live({**self.settings, **other.settings}, {**self.configs, **other.configs})

    def finder(
        self, adapter: str | None, rename: Callable[[str], str]
    ) -> Callable[[Name], Settings | None]:
        """Looks up by the name of A, in which a state dict may have left out the adapter's."""
        names = ((parse(rename(name)), each) for name, each in self.settings.items())
        found = {name.owner: each for name, each in names if name.belongs_to(adapter)}
        return lambda name: found.get(name.owner)


def is_peft(model: object) -> bool:
    """Whether it is a model with PEFT's layers, other than Megatron's."""
    modules = [] if is_megatron_model(model) else modules_in(model)
    # A pipeline stage may have none of the adapted layers.
    return any(_is_peft_layer(each) or "peft_config" in vars(each) for each in modules)


def config_fields(config: Any) -> dict[str, Any]:
    """A `LoraConfig` as PEFT would write it."""

    def plain(value: object) -> object:
        return sorted(value) if isinstance(value, set) else str(value)

    return dict(json.loads(json.dumps(config.to_dict(), default=plain)))


def _configs(chunks: list[torch.nn.Module]) -> dict[str, dict[str, Any]]:
    held = (vars(module).get("peft_config") for chunk in chunks for module in chunk.modules())
    return {name: config_fields(each) for name, each in next(filter(None, held), {}).items()}


def _is_peft_layer(module: torch.nn.Module) -> bool:
    # Wrappers pass attribute look-ups on to what they wrap.
    return "lora_A" in module._modules and isinstance(vars(module).get("scaling"), dict)


def _adapters(module: Any) -> Iterator[tuple[str, object, Settings]]:
    """Each with the name of its A within the module, and the module that holds A."""
    if _is_peft_layer(module):
        for name, holder in module.lora_A.items():
            yield f"lora_A.{name}.weight", holder, _peft(module, name)
        for name in getattr(module, "lora_embedding_A", ()):
            settings = _peft(module, name)._replace(transposed=True)
            yield f"lora_embedding_A.{name}", module.lora_embedding_A, settings
    elif {"linear_in", "linear_out"} <= module._modules.keys() and hasattr(module, "alpha"):
        activation = getattr(module, "activation", torch.nn.Identity())
        linear = isinstance(activation, torch.nn.Identity)
        variant = "" if linear else f"{type(activation).__name__} between the factors"
        dropout = getattr(getattr(module, "dropout", None), "p", 0.0)
        settings = Settings(Scaling(module.dim, module.alpha), dropout, variant)
        yield "linear_in.weight", module.linear_in, settings


def _peft(layer: Any, name: str) -> Settings:
    variant = getattr(layer, "lora_variant", {}).get(name)
    parameter = vars(layer).get("parameter_name", "")
    transposed = getattr(layer, "fan_in_fan_out", False)
    if parameter and layer.get_param().dim() == 3:
        transposed = getattr(layer.get_base_layer(), "is_transposed", False)
    return Settings(
        Scaling.giving(layer.scaling[name], layer.r[name], layer.lora_alpha[name]),
        getattr(layer.lora_dropout[name], "p", 0.0),
        type(variant).__name__ if variant else "",
        bool(getattr(layer, "merged_adapters", ())),
        parameter,
        bool(transposed),
    )
