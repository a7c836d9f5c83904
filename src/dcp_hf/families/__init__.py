"""The Hugging Face side: what each model family calls its tensors, and their shapes."""

from dcp_hf.catalog import Catalog
from dcp_hf.families.architecture import Architecture, Place
from dcp_hf.families.deepseek import DEEPSEEK_V3
from dcp_hf.families.family import Family, Sizes
from dcp_hf.families.llama import LLAMA, MISTRAL
from dcp_hf.families.qwen import QWEN2, QWEN3, QWEN3_MOE

__all__ = ["FAMILIES", "Architecture", "Family", "Place", "Sizes", "architecture_of"]

FAMILIES = {
    family.name: family for family in (LLAMA, MISTRAL, QWEN2, QWEN3, QWEN3_MOE, DEEPSEEK_V3)
}


def architecture_of(catalog: Catalog) -> Architecture | None:
    """None if the checkpoint has no `config.json`, or no family is declared for its type."""
    family = FAMILIES.get(str(catalog.config.get("model_type")))
    return Architecture(family, catalog.config, catalog.names) if family else None
