"""Towers that a Megatron model keeps as transformers' own modules, whole on each rank."""

import re
from collections.abc import Container

from dcp_hf.families import Architecture


class Towers:
    def __init__(self, architecture: Architecture, names: Container[str]) -> None:
        self._architecture, self._names = architecture, names
        self._modules = {module: module for module in architecture.family.towers}
        if "visual" in self._modules:
            self._modules["vision_model"] = "visual"  # As Megatron-Bridge calls Qwen3-VL's.
        modules = "|".join(map(re.escape, self._modules)) or "(?!)"
        # mcore-bridge gathers them all under `visual`.
        self._pattern = re.compile(rf"(?:thinker\.)?(?:visual\.)?({modules})\.(.+)")

    def stored_name(self, name: str) -> str | None:
        """What the checkpoint calls a tower's tensor, or would. None if it is no tower's."""
        if not (match := self._pattern.fullmatch(name)):
            return None
        prefixes = self._architecture.tower_prefixes(self._modules[match[1]])
        spellings = [prefix + match[2] for prefix in prefixes]
        return next((each for each in spellings if each in self._names), spellings[-1])
