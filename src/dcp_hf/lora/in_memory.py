"""What transformers calls a checkpoint's modules once it has loaded them, as PEFT then does too."""

import re
from functools import cached_property

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error
from dcp_hf.families import architecture_of
from dcp_hf.layouts.transformers.classes import Classes
from dcp_hf.layouts.transformers.experts import moe_renamed
from dcp_hf.requirements import unusable

_OUTER = re.compile(r"^(?:base_model\.|thinker\.|model\.|language_model\.)*")


class InMemory:
    """Asks transformers, for a multimodal family that it renames."""

    def __init__(self, base: Catalog) -> None:
        self._base = base

    def __call__(self, name: str) -> str:
        """For a module or a tensor."""
        return moe_renamed(self.moved(name))

    def moved(self, name: str) -> str:
        """With the outer prefixes changed, and no more."""
        return self._names.get(bare(name), name)

    @cached_property
    def _names(self) -> dict[str, str]:
        architecture = architecture_of(self._base)
        if not (architecture and architecture.family.irregular and architecture.family.towers):
            return {}
        if problem := unusable("transformers"):
            raise Error(
                f"PEFT names a {architecture.family.name} model's layers as transformers does in "
                f"memory, and not as on disk. {problem} Or save with merge_adapter=True."
            )
        classes = Classes(self._base)
        if not ((reference := classes.likeliest) and classes.is_whole(reference)):
            return {}
        names = {s[0]: name for name in reference.tensors if len(s := reference.sources(name)) == 1}
        found = {bare(stored): name for stored, name in names.items()}
        # A tied head has the embedding's source, which the embedding's own name takes back.
        found |= {bare(name): name for name in reference.tensors}
        return {
            key.rpartition(".")[0]: name.rpartition(".")[0] for key, name in found.items()
        } | found


def bare(name: str) -> str:
    """Without anything that transformers changes as it loads."""
    return _OUTER.sub("", moe_renamed(name))
