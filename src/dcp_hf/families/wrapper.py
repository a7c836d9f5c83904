"""This module declares multimodal models whose language model can be of any family."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from dcp_hf.families.building_blocks import multimodal
from dcp_hf.families.family import Family


@dataclass(frozen=True)
class Wrapper(Family):
    """A `Wrapper` is a family whose language model is the one that its nested config names.

    Its own fields describe it around its usual language model. Make one with `wrapper`.

    Args:
        texts: The usual language model, and any others that take the place of built-in families.
        changes: The arguments of each `derive` that led from the language model to this family.
        declared: The wrapper as it was declared, if this is one around another language model.
    """

    texts: tuple[Family, ...] = ()
    changes: tuple[Mapping[str, Any], ...] = ()
    declared: "Wrapper | None" = field(default=None, repr=False)

    def derive(self, name: str, stem: str, **changes: Any) -> "Wrapper":
        derived = _as_wrapper(super().derive(name, stem, **changes), self.texts)
        return replace(derived, changes=(*self.changes, changes))

    def around(self, text: Family) -> "Wrapper":
        """Returns this family with `text` as its language model."""
        if text is self.texts[0]:
            return self
        result = _as_wrapper(text, (text,))
        for changes in self.changes:
            result = result.derive(self.name, self.stem, **changes)
        return replace(result, declared=self)


def wrapper(
    text: Family, name: str, stem: str, *modules: str, also: tuple[Family, ...] = (), **changes: Any
) -> Family:
    """Derives a multimodal family whose language model follows the nested `model_type`.

    Use it where transformers builds the language model with `AutoModel`, and `multimodal` where
    the class is fixed.

        LLAVA = wrapper(LLAMA, "llava", "Llava", "vision_tower", "multi_modal_projector")

    Args:
        text: The language model of a config that names none.
        name: The outer `model_type`.
        stem: The start of the model's class names in transformers.
        modules: The towers.
        also: Families for nested types that have no registered family.
        changes: Further fields of `Family`, which apply whatever the language model is.
    """
    return multimodal(_as_wrapper(text, (text, *also)), name, stem, *modules, **changes)


def _as_wrapper(family: Family, texts: tuple[Family, ...]) -> Wrapper:
    return Wrapper(**{f.name: getattr(family, f.name) for f in fields(Family)}, texts=texts)
