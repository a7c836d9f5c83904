"""What PEFT, mcore-bridge and Megatron-Bridge make of a tensor's name when they wrap a model.

    base_model.model.<module>.base_layer.weight   the base weight; or <module>.to_wrap.weight
    <module>.lora_A.<adapter>.weight              a factor; or <module>.adapter.linear_in.weight
    <module>.original_module.weight               a weight that an adapter replaces
    <module>.modules_to_save.<adapter>.weight     the adapter's copy of it

PEFT's file has the first prefix and no adapter's name.
"""

import re
from typing import Literal, NamedTuple

from dcp_hf.layouts.transformers.layout import unwrapped

PREFIX = "base_model.model."

# "idle" is for one adapter's factor inside another's copy, which is no part of either.
Kind = Literal["base", "copy", "A", "B", "variant", "idle"]

# Most names have none of these, and need no closer look.
_MARKED = re.compile(
    r"base_model\.model\.|\.(?:base_layer|to_wrap|adapter|token_adapter)\.|\.lora_"
    r"|original_module\.|modules_to_save\."
)
_PREFIX = re.compile(r"(?<![^.])base_model\.model\.")
# Megatron's key maps turn `input_layernorm.` into `linear_qkv.layer_norm_`, with no dot.
_WRAPPER = re.compile(r"(?<=[._])(?:base_layer|to_wrap|original_module|token_adapter)\.")
_COPY = re.compile(r"(?P<module>.*[._])modules_to_save\.(?P<adapter>[^.]+)\.(?P<rest>.+)")
# A grouped layer numbers its weights, and a factory may split one into named parts.
_WEIGHT = r"weight[0-9]*(?:\.\w+)?"
_FACTORS = [
    re.compile(r"(?P<module>.+)\." + pattern)
    for pattern in (
        r"(?P<own>lora_(?P<kind>A|B))\.(?:(?P<adapter>[^.]+)\.)?" + _WEIGHT,
        r"(?P<own>lora_embedding_(?P<kind>A|B))(?:\.(?P<adapter>[^.]+))?",
        r"adapter\.linear_(?P<kind>in|out)\." + _WEIGHT,
    )
]
_VARIANTS = {
    re.compile(r".+\." + pattern): label
    for pattern, label in {
        r"lora_magnitude_vector(?:\.(?P<adapter>[^.]+)\.weight|\.weight)?": "DoRA",
        r"adapter\.weight_magnitude": "DoRA",
        r"lora_[AB]\.(?:(?P<adapter>[^.]+)\.)?bias": "lora_bias",
        r"lora_E(?:\.(?P<adapter>[^.]+))?": "AdaLoRA",
        r"trainable_tokens_\w+(?:\.(?P<adapter>[^.]+))?": "trainable_token_indices",
        r"adapter\.adapter_\w+\.linear_(?:in|out)\.weight": "CanonicalLoRA",
    }.items()
}


class Name(NamedTuple):
    kind: Kind
    # In the model before it was wrapped: the tensor's name, or for a factor its module's.
    base: str
    # In PEFT's file.
    stored: str
    # None for a base weight, and where adapters have no names.
    adapter: str | None = None
    # For a factor or a copy, the module that holds it. For a variant, what that is called.
    owner: str = ""

    @property
    def added(self) -> bool:
        """Whether the model had nothing like it before it was wrapped."""
        return self.kind not in ("base", "copy")

    def belongs_to(self, adapter: str | None) -> bool:
        return self.kind not in ("base", "idle") and self.adapter in (None, adapter)


def parse(name: str) -> Name:
    name = _PREFIX.sub("", unwrapped(name), count=1)
    if copy := _COPY.fullmatch(name):
        base = _WRAPPER.sub("", copy["module"] + copy["rest"])
        if (inner := parse(base)).added:
            idle = inner.adapter != copy["adapter"]
            label = "a factor inside modules_to_save"
            return Name("idle" if idle else "variant", base, PREFIX + base, inner.adapter, label)
        return Name("copy", base, PREFIX + base, copy["adapter"], copy["module"][:-1])
    for pattern in _FACTORS:
        if match := pattern.fullmatch(name):
            found, module = match.groupdict(), match["module"]
            kind: Kind = "A" if found["kind"] in ("A", "in") else "B"
            own = found.get("own", f"lora_{kind}")
            stored = f"{PREFIX}{module}.{own}" + ("" if "embedding" in own else ".weight")
            base = _WRAPPER.sub("", module + ".")[:-1]
            return Name(kind, base, stored, found.get("adapter"), module)
    for pattern, label in _VARIANTS.items():
        if match := pattern.fullmatch(name):
            return Name("variant", name, PREFIX + name, match.groupdict().get("adapter"), label)
    return Name("base", _WRAPPER.sub("", name), PREFIX + name)


def marked(name: str) -> Name | None:
    """None for a name that no wrapper has touched."""
    found = parse(name) if _MARKED.search(name) else None
    return None if found is None or (found.kind, found.base) == ("base", unwrapped(name)) else found
