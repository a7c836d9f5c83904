"""This module finds the stored names of the towers in a multimodal Megatron model."""

import re
from collections.abc import Container

from dcp_hf.families import Architecture

# Megatron-Bridge has its own names for some towers.
_BRIDGE_TOWERS = {
    "vision_model": "visual",
    "audio_model": "audio_tower",
    "vision": "vision_tower",
    "image_insert_embedding.align_projector": "multi_modal_projector",
}


class TowerNames:
    """A `TowerNames` names the tensors of towers that Megatron keeps as transformers' modules."""

    def __init__(self, architecture: Architecture, names: Container[str]) -> None:
        self._architecture, self._names = architecture, names
        self._modules = {module: module for module in architecture.family.towers}
        self._modules |= {own: m for own, m in _BRIDGE_TOWERS.items() if m in self._modules}
        modules = "|".join(map(re.escape, self._modules)) or "(?!)"
        # mcore-bridge gathers all towers under `visual`.
        self._pattern = re.compile(rf"(?:thinker\.)?(?:visual\.)?({modules})\.(.+)")

    def stored_name(self, name: str) -> str | None:
        """Returns the name that the checkpoint has or would have for it, if it is a tower's."""
        if not (match := self._pattern.fullmatch(name)):
            return None
        module, renamed = self._modules[match[1]], match[2]
        for pattern, replacement in self._architecture.family.towers[module].renames:
            renamed = re.sub(pattern, replacement, renamed)
        prefixes = self._architecture.tower_prefixes(module)
        candidates = [prefix + within for within in (match[2], renamed) for prefix in prefixes]
        return next((stored for stored in candidates if stored in self._names), candidates[-1])
