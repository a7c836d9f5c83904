"""Asks transformers, if it is installed, about the config class of a model type."""

from typing import Any


def names(model_type: object) -> set[str]:
    """The fields that the class and those of its parts declare, and their other names."""
    return {
        # A class keeps the value of a property under its name with an underscore.
        name.lstrip("_")
        for kind in _classes(model_type)
        for name in (*getattr(kind, "__dataclass_fields__", ()), *kind.attribute_map)
    }


def aliases(model_type: object) -> list[tuple[str, ...]]:
    """The groups of names that the class reads as one field."""
    groups: dict[str, list[str]] = {}
    for kind in _classes(model_type)[:1]:
        for alias, name in kind.attribute_map.items():
            groups.setdefault(name, [name]).append(alias)
    return list(map(tuple, groups.values()))


def _classes(model_type: object) -> list[Any]:
    if not isinstance(model_type, str):
        return []
    try:
        from transformers import CONFIG_MAPPING

        kind = CONFIG_MAPPING[model_type]
        parts = kind.sub_configs.values()
    # transformers may be absent, broken or too old for `sub_configs`, or may not know the type.
    except Exception:
        return []
    return [kind, *(part for part in parts if hasattr(part, "attribute_map"))]
