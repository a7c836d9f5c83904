"""This module applies the table of torchtitan's modules to one checkpoint."""

import re
from collections.abc import Iterable, Mapping, Sequence

import torch

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error
from dcp_hf.families import require_architecture
from dcp_hf.layouts.layout import Binding, PlainLayout
from dcp_hf.layouts.torchtitan.rules import ADJACENT_PAIRS, EXPERT_BIAS, is_distinctive, rule_for
from dcp_hf.layouts.transformers.layout import unwrapped
from dcp_hf.model_config import Config, setting
from dcp_hf.pieces import Expr, Shape, Stored

TOWER = "vision_encoder."
_TOWER_MODULES = {
    "layers.": "blocks.",
    "patch_embed.": "patch_embed.proj.",
    "pos_embed": "pos_embed.weight",
    "merger.": "merger.",
}
_TOWER_QKV = re.compile(r"(?<=\.attn\.)w([qkv])(?=\.)")
_PATCH = (("in_channels", 3), ("temporal_patch_size", 2), ("patch_size", 16), ("patch_size", 16))


def is_torchtitan(choice: object, config: Config, names: Iterable[str]) -> bool:
    """Tells whether a state dict is torchtitan's, by the caller's `layout` or else by its names."""
    if isinstance(choice, str):
        return choice == "torchtitan"
    return _has_model_for(config) and any(map(is_distinctive, names))


def _has_model_for(config: Config) -> bool:
    return str(config.get("model_type")) in ADJACENT_PAIRS


class TorchtitanLayout(PlainLayout):
    """A `TorchtitanLayout` maps the names of a torchtitan model to a checkpoint's tensors.

    The model is taken to have the heads that `config.json` gives, which its shapes cannot show. A
    name that no rule covers, such as that of an added head, is looked up as it is.

    Args:
        catalog: The checkpoint.
        shapes: The shapes of the model's whole tensors, which a vision tower needs.
    """

    complete = True

    def __init__(self, catalog: Catalog, shapes: Mapping[str, Shape] | None = None) -> None:
        super().__init__(catalog)
        if not (model_type := catalog.config.get("model_type")):
            raise Error(
                "A torchtitan model needs the checkpoint's config.json, with its model_type and "
                "head counts: put it beside the weights, or give HFWriter a source or a config."
            )
        if not _has_model_for(catalog.config):
            raise Error(
                f"torchtitan has no model for the model_type {model_type!r}, so the order of its "
                f"rows is unknown. The layout serves {', '.join(ADJACENT_PAIRS)}. For another, "
                "pass a function as the layout: see docs/families.md."
            )
        self._architecture, self._shapes = require_architecture(catalog), shapes or {}

    def bind(self, name: str) -> Binding | None:
        if (rule := rule_for(name)) is None:
            if stored := self._tower_name(name):
                return Binding(self._tower_tensor(name, stored))
            return super().bind(unwrapped(name))
        architecture, place = self._architecture, rule.place
        # The MTP layers that follow the last layer are named like layers, but are not such.
        if place.stack == "decoder" and (place.layer or 0) >= architecture.sizes.layers:
            raise Error(
                f"The model has a layer {place.layer}, but config.json gives "
                f"{architecture.sizes.layers} layers: build it with the checkpoint's sizes."
            )
        try:
            return Binding(rule.arrange(architecture, place))
        except KeyError:
            return None
        except (ValueError, AttributeError) as cause:
            raise Error(
                f"{name} does not fit the {architecture.family.name} model that config.json "
                f"describes ({cause}): build the model with the checkpoint's sizes."
            ) from None

    def sources(self, name: str) -> list[str]:
        """Returns the stored tensors that a name stands for. It needs no shape."""
        if stored := self._tower_name(name):
            return [stored]
        binding = self.bind(name)
        return binding.expr.names() if binding else []

    def own_name(self, name: str) -> str | None:
        name = unwrapped(name)
        return None if name.startswith(("layers.", "mtp_layers.", TOWER)) else name

    def optional(self, name: str) -> bool:
        return self._architecture.optional(name)

    def unused_of_partly_loaded(self, unused: Sequence[str]) -> list[str]:
        return self._architecture.unused_of_partly_loaded(unused)

    def rebuilt(self, name: str) -> torch.Tensor | None:
        # torchtitan can balance any router with a bias, which is zero in a family without one.
        is_bias = name.endswith(EXPERT_BIAS)
        return torch.zeros(self._architecture.count_experts()) if is_bias else None

    def _tower_name(self, name: str) -> str | None:
        """Returns the checkpoint's name for a tensor, if it is in Qwen3.5's vision tower."""
        name = unwrapped(name)
        if not (name.startswith(TOWER) and "visual" in self._architecture.family.towers):
            return None
        inner = _TOWER_QKV.sub("qkv", name.removeprefix(TOWER))
        if (module := next(filter(inner.startswith, _TOWER_MODULES), None)) is None:
            return None
        inner = _TOWER_MODULES[module] + inner.removeprefix(module)
        candidates = [prefix + inner for prefix in self._architecture.tower_prefixes("visual")]
        return next((each for each in candidates if each in self.catalog.names), candidates[-1])

    def _tower_tensor(self, name: str, stored: str) -> Expr:
        """Returns a tower's tensor. It has no role, so the model gives its shape."""
        rows, *columns = shape = self._shapes[name]
        if part := _TOWER_QKV.search(name):
            return Stored(stored, (3 * rows, *columns)).narrow(0, "qkv".index(part[1]) * rows, rows)
        if stored.endswith("patch_embed.proj.weight"):
            # torchtitan has a linear layer where transformers has a convolution.
            sizes = (setting(key, default=size, within="vision_config") for key, size in _PATCH)
            kernel = [size(self._architecture.sizes) for size in sizes]
            return Stored(stored, (rows, *kernel)).flatten(1, len(kernel))
        return Stored(stored, shape)
