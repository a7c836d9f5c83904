"""The Hugging Face side: what each model family calls its tensors, and their shapes."""

from dcp_hf.catalog import Catalog
from dcp_hf.families import registry
from dcp_hf.families.architecture import Architecture, Place
from dcp_hf.families.family import Family
from dcp_hf.families.mtp import MtpNames
from dcp_hf.model_config import Sizes

__all__ = [
    "Architecture",
    "Family",
    "MtpNames",
    "Place",
    "Sizes",
    "architecture_of",
    "require_architecture",
]


def architecture_of(catalog: Catalog) -> Architecture | None:
    """None if the checkpoint has no `config.json`, or no family is declared for its type."""
    family = registry.find(catalog.config.get("model_type"))
    return Architecture(family, catalog.config, catalog) if family else None


def require_architecture(catalog: Catalog) -> Architecture:
    """Returns the checkpoint's architecture. Raises if no family is declared for its type."""
    return Architecture(registry.family(catalog.config.get("model_type")), catalog.config, catalog)
