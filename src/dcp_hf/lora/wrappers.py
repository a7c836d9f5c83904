"""This module recognizes what PEFT, mcore-bridge and Megatron-Bridge add to a model that they wrap.

They change the names of its tensors in these ways:

    base_model.model.<module>.base_layer.weight   the base weight; or <module>.to_wrap.weight
    <module>.lora_A.<adapter>.weight              a factor; or <module>.adapter.linear_in.weight
    <module>.lora_magnitude_vector.<adapter>.weight   DoRA's; or <module>.adapter.weight_magnitude
    <module>.original_module.weight               a weight that an adapter replaces
    <module>.modules_to_save.<adapter>.weight     the adapter's copy of that weight

The names in PEFT's file have the prefix `base_model.model.`, and do not have the adapter's name.
The wrappers' modules are recognized by their attributes, so that none of the libraries is imported.
"""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch

from dcp_hf.layouts.megatron.model import chunks_of
from dcp_hf.layouts.transformers.layout import unwrapped
from dcp_hf.layouts.transformers.live import is_megatron_model, modules_in
from dcp_hf.state_dict.values import Path

PEFT_PREFIX = "base_model.model."
MAGNITUDE = "lora_magnitude_vector"

# A "copy" is in `modules_to_save`. "M" is DoRA's magnitude, which has a value for each output. A
# "variant" belongs to a method other than LoRA and DoRA.
# "unused" is one adapter's factor inside another adapter's copy, which is part of neither.
Kind = Literal["base", "copy", "A", "B", "M", "variant", "unused"]

# Most names contain none of these, and need no closer look.
_ANY_WRAPPER = re.compile(
    r"base_model\.model\.|\.(?:base_layer|to_wrap|adapter|token_adapter)\.|\.(?:lora|ia3)_"
    r"|original_module\.|modules_to_save\."
)
_PREFIX = re.compile(r"(?<![^.])base_model\.model\.")
# Megatron's key maps turn `input_layernorm.` into `linear_qkv.layer_norm_`, with no dot.
_WRAPPED_LAYER = re.compile(r"(?<=[._])(?:base_layer|to_wrap|original_module|token_adapter)\.")
_COPY = re.compile(r"(?P<module>.*[._])modules_to_save\.(?P<adapter>[^.]+)\.(?P<rest>.+)")
# A grouped layer numbers its weights, and a Megatron factory may split one into named parts.
_WEIGHT = r"weight[0-9]*(?:\.\w+)?"
_FACTORS = [
    re.compile(r"(?P<module>.+)\." + pattern)
    for pattern in (
        r"(?P<attribute>lora_(?P<kind>A|B))\.(?:(?P<adapter>[^.]+)\.)?" + _WEIGHT,
        r"(?P<attribute>lora_embedding_(?P<kind>A|B))(?:\.(?P<adapter>[^.]+))?",
        r"adapter\.linear_(?P<kind>in|out)\." + _WEIGHT,
    )
]
_MAGNITUDE = re.compile(
    rf"(?P<module>.+)\.(?:{MAGNITUDE}(?:(?:\.(?P<adapter>[^.]+))?\.weight)?"
    r"|adapter\.weight_magnitude(?:\.\w+)?)"
)
_VARIANTS = {
    re.compile(r".+\." + pattern): variant
    for pattern, variant in {
        r"ia3_l(?:\.(?P<adapter>[^.]+))?": "IA3",
        r"lora_[AB]\.(?:(?P<adapter>[^.]+)\.)?bias": "lora_bias",
        r"lora_E(?:\.(?P<adapter>[^.]+))?": "AdaLoRA",
        r"trainable_tokens_\w+(?:\.(?P<adapter>[^.]+))?": "trainable_token_indices",
        r"adapter\.adapter_\w+\.linear_(?:in|out)\.weight": "CanonicalLoRA",
    }.items()
}


def may_be_wrapped(names: Iterable[str]) -> bool:
    """Returns whether a wrapper may have changed any of the names. A False is certain."""
    return bool(_ANY_WRAPPER.search("\n".join(names)))


def may_have_adapter(
    items: Iterable[tuple[Path, object]], model: object = None, rename: object = None
) -> bool:
    """Returns whether a state dict or its model may have an adapter. A False is certain.

    A load that gets a False needs nothing else from this package.
    """
    names = []
    for path, value in items:
        names.append(".".join(path))
        if not isinstance(value, torch.Tensor):
            # Megatron's values have names of their own, beside their keys.
            names += (str(getattr(value, each, "")) for each in ("key", "global_name"))
    # What a function makes of the names is not known before they are resolved.
    if rename is not None or may_be_wrapped(names):
        return True
    return model is not None and (is_peft(model) or has_adapted_layers(model))


class ParsedName(NamedTuple):
    """A `ParsedName` says what one tensor of a wrapped model is."""

    kind: Kind
    # The tensor's name before the model was wrapped. For a factor or a magnitude, the module's.
    base: str
    # The tensor's name in PEFT's file.
    stored: str
    # This is None for a base weight, and with Megatron-Bridge, whose adapters have no names.
    adapter: str | None = None
    # For a factor, a magnitude or a copy, the name of the module that holds it.
    owner: str = ""
    # For a variant, what messages call it.
    variant: str = ""

    @property
    def added(self) -> bool:
        """Whether the model had nothing like this tensor before it was wrapped."""
        return self.kind not in ("base", "copy")

    def belongs_to(self, adapter: str | None) -> bool:
        """Returns whether the tensor is part of the adapter of that name."""
        return self.kind not in ("base", "unused") and self.adapter in (None, adapter)


def parse_name(name: str) -> ParsedName:
    """Returns what the tensor of that name is. Any name without a wrapper is a base weight's."""
    name = _PREFIX.sub("", unwrapped(name), count=1)
    if copy := _COPY.fullmatch(name):
        base = _WRAPPED_LAYER.sub("", copy["module"] + copy["rest"])
        stored = PEFT_PREFIX + base
        if not (inner := parse_name(base)).added:
            return ParsedName("copy", base, stored, copy["adapter"], copy["module"][:-1])
        if inner.adapter != copy["adapter"]:
            return ParsedName("unused", base, stored, inner.adapter)
        variant = "a factor inside modules_to_save"
        return ParsedName("variant", base, stored, inner.adapter, variant=variant)
    for pattern in _FACTORS:
        if match := pattern.fullmatch(name):
            groups, module = match.groupdict(), match["module"]
            kind: Kind = "A" if groups["kind"] in ("A", "in") else "B"
            attribute = groups.get("attribute", f"lora_{kind}")
            suffix = "" if "embedding" in attribute else ".weight"
            stored = f"{PEFT_PREFIX}{module}.{attribute}{suffix}"
            base = _WRAPPED_LAYER.sub("", module + ".")[:-1]
            return ParsedName(kind, base, stored, groups.get("adapter"), module)
    if match := _MAGNITUDE.fullmatch(name):
        module = match["module"]
        stored, base = f"{PEFT_PREFIX}{module}.{MAGNITUDE}", _WRAPPED_LAYER.sub("", module + ".")
        return ParsedName("M", base[:-1], stored, match["adapter"], module)
    for pattern, variant in _VARIANTS.items():
        if match := pattern.fullmatch(name):
            adapter = match.groupdict().get("adapter")
            return ParsedName("variant", name, PEFT_PREFIX + name, adapter, variant=variant)
    return ParsedName("base", _WRAPPED_LAYER.sub("", name), PEFT_PREFIX + name)


def parse_if_wrapped(name: str) -> ParsedName | None:
    """Returns what the tensor of that name is, or None if no wrapper has changed the name."""
    if not _ANY_WRAPPER.search(name):
        return None
    parsed = parse_name(name)
    return None if (parsed.kind, parsed.base) == ("base", unwrapped(name)) else parsed


def is_peft(model: object) -> bool:
    """Returns whether PEFT has wrapped the model, and the model is not one of Megatron's."""
    modules = [] if model is None or is_megatron_model(model) else modules_in(model)
    # A pipeline stage may have the config and none of the adapted layers.
    return any(is_peft_layer(module) or "peft_config" in vars(module) for module in modules)


def has_adapted_layers(model: object) -> bool:
    """Returns whether any chunk of a Megatron model has a layer with an adapter."""
    modules = (module for chunk in chunks_of(model) for module in chunk.modules())
    return any(is_peft_layer(module) or is_bridge_adapter(module) for module in modules)


def is_peft_layer(module: torch.nn.Module) -> bool:
    """Returns whether the module is a LoRA layer of PEFT's, or of mcore-bridge's subclass."""
    # Wrappers pass attribute look-ups on to what they wrap, so `hasattr` would not do.
    return "lora_A" in module._modules and isinstance(vars(module).get("scaling"), dict)


def is_bridge_adapter(module: torch.nn.Module) -> bool:
    """Returns whether the module is the one in which Megatron-Bridge holds a pair of factors."""
    return {"linear_in", "linear_out"} <= module._modules.keys() and hasattr(module, "alpha")
