"""Loads base weights into a model that has adapters: its names are read as before it had them."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property

from dcp_hf.errors import Error, listing
from dcp_hf.lora.bases import check_base_load, check_factors
from dcp_hf.lora.live import Live
from dcp_hf.lora.loaded import was_filled
from dcp_hf.lora.names import PREFIX, marked
from dcp_hf.names import ADAPTER_CONFIG
from dcp_hf.state_dict.detect import Detector, Group
from dcp_hf.state_dict.values import Path, is_megatron
from dcp_hf.tensors.local import LocalTensor

_COPIED_GLU = re.compile(
    r"linear_fc1\.(?:original_module|modules_to_save\.[^.]+)\.(?:weight|bias)$"
)
_UNSPLIT = (
    "Wrapped as modules_to_save, these layers no longer say that each rank has a part of gate and "
    "a part of up. Name the whole mlp in modules_to_save instead:"
)


class UnwrappingDetector(Detector):
    """Leaves LoRA factors as they are, and whatever else a load of the adapter has filled.

    Until then, a copy in `modules_to_save` gets its original's values.
    """

    def groups(self, items: Iterable[tuple[Path, object]], live: Live | None = None) -> list[Group]:
        """`live` describes the adapters of the planner's `model`, if it has been given one."""
        items = list(items)
        kept = [(path, value) for path, value in items if self._base(".".join(path))]
        if live and live.settings and self._is_adapter:
            raise Error(
                "The checkpoint is a LoRA adapter: pass HFLoadPlanner(model=model, adapter="
                f"{next(iter(live.configs), 'default')!r})."
            )
        if (len(kept) < len(items) or (live and live.settings)) and not self._wrapped:
            live = (live or Live()) | Live.among(value for _, value in items)
            check_base_load(live, kept)
            check_factors(items, has_model=bool(live.settings))
        groups = super().groups(kept)
        for group in groups if len(kept) < len(items) else ():
            group.kept.update(filter(was_filled, group.local_tensors))
        if any(is_megatron(value) for _, value in kept):
            check_described(local for group in groups for local in group.local_tensors)
        return groups

    def guess_used(self, flattened: Sequence[str]) -> set[str]:
        return super().guess_used([base for name in flattened if (base := self._base(name))])

    def rename(self, name: str) -> str:
        renamed = super().rename(name)
        return self._base(renamed) or renamed

    def _base(self, name: str) -> str | None:
        if (found := marked(name)) is None:
            return name
        if found.added and self._is_adapter and found.stored != name[-len(found.stored) :]:
            raise Error(
                f"The checkpoint is a LoRA adapter, and the model has {name}: pass "
                f"planner=HFLoadPlanner(model=model, adapter={found.adapter or 'default'!r})."
            )
        if self._wrapped:
            return name
        return None if found.added else found.base

    @cached_property
    def _wrapped(self) -> bool:
        """Whether the checkpoint itself has the wrappers' names, which then mean themselves."""
        return any(map(marked, self.catalog.names))

    @cached_property
    def _is_adapter(self) -> bool:
        prefixed = all(name.startswith(PREFIX) for name in self.catalog.names)
        return prefixed and bool(self.catalog.side_config(ADAPTER_CONFIG))


def check_described(local_tensors: Iterable[LocalTensor]) -> None:
    """Megatron's MLP finds the weight that it splits by its key, which a wrapper changes."""
    unsplit = [
        local.label
        for local in local_tensors
        if _COPIED_GLU.search(local.label)
        for shard in local.shards
        if sum(len(window.bounds[0]) for window in shard.windows) != shard.shape[0]
    ]
    if unsplit:
        raise Error(listing(_UNSPLIT, unsplit))
