"""This module asks transformers, if it is installed, about the config class of a model type."""

from typing import Any


def names(model_type: object) -> set[str]:
    """Returns the fields that the class and its sub-configs declare, and their aliases."""
    return {
        # A class keeps the value of a property under its name with an underscore.
        name.lstrip("_")
        for cls in _classes(model_type)
        for name in (*getattr(cls, "__dataclass_fields__", ()), *cls.attribute_map)
    }


def aliases(model_type: object) -> list[tuple[str, ...]]:
    """Returns the groups of names that the class reads as one field."""
    groups: dict[str, list[str]] = {}
    for cls in _classes(model_type)[:1]:
        for alias, name in cls.attribute_map.items():
            groups.setdefault(name, [name]).append(alias)
    return list(map(tuple, groups.values()))


def _classes(model_type: object) -> list[Any]:
    """Returns the config class and those of its sub-configs, or nothing if they are unknown."""
    if not isinstance(model_type, str):
        return []
    try:
        from transformers import CONFIG_MAPPING

        cls = CONFIG_MAPPING[model_type]
        parts = cls.sub_configs.values()
    # transformers may be absent, broken or too old for `sub_configs`, or may not know the type.
    except Exception:
        return []
    return [cls, *(part for part in parts if hasattr(part, "attribute_map"))]
