"""The Hugging Face side: what each model family calls its tensors, and their shapes."""

from dcp_hf.catalog import Catalog
from dcp_hf.families import registry
from dcp_hf.families.architecture import Architecture, Place
from dcp_hf.families.family import Family
from dcp_hf.families.sizes import Sizes

__all__ = ["Architecture", "Family", "Place", "Sizes", "architecture_of"]


def architecture_of(catalog: Catalog) -> Architecture | None:
    """None if the checkpoint has no `config.json`, or no family is declared for its type."""
    family = registry.find(catalog.config.get("model_type"))
    return Architecture(family, catalog.config, catalog) if family else None
