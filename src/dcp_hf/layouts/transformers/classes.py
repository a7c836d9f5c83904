"""Works out which transformers class a state dict came from, given only its names.

Candidates are built on the meta device from the checkpoint's `config.json`. Only classes that ship
with transformers are considered: a checkpoint's own code is never imported. A transformers that is
broken or too old offers no candidates, just as one that is absent.
"""

import logging
import sys
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from dcp_hf.catalog import Catalog
from dcp_hf.layouts.transformers.building import (
    borrowed_by,
    build,
    classes_of,
    configs_of,
    is_imported,
)
from dcp_hf.layouts.transformers.reference import ReferenceModel
from dcp_hf.requirements import check_version, too_old, unusable

logger = logging.getLogger(__name__)

_WITHOUT = 'Or, for tensors that are just as they are stored, give the planner layout="plain".'


class Classes:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._twins: dict[type, ReferenceModel | None] = {}
        # Why the first candidate that could not be built was not.
        self.failure: str | None = None

    @cached_property
    def converts(self) -> bool:
        """Whether a transformers model in this process may read a stored name as something else."""
        if "transformers.modeling_utils" not in sys.modules or not self._candidates:
            return False
        return bool(self._transforms)

    def check_version(self, *, named_as_stored: bool) -> None:
        """Refuses tensors that may be a model's of a transformers too old to be followed.

        Such a model cannot exist unless its class has been imported. It needs no following if its
        names are the stored ones and transformers converts nothing.
        """
        if "transformers.modeling_utils" not in sys.modules or not too_old("transformers"):
            return
        if not any(map(is_imported, self._installed_kinds)):
            return
        # Before 5.0 there is no such module, and a load changed no tensor.
        mapping = sys.modules.get("transformers.conversion_mapping")
        if not named_as_stored or (
            mapping and any(map(mapping.get_checkpoint_conversion_mapping, self._installed_kinds))
        ):
            check_version("transformers", _WITHOUT)

    def changes_in_place(self, name: str, others: Container[str]) -> bool:
        """Tells whether transformers changes a stored tensor and calls it `name` or another's."""
        for transform in self._transforms:
            renamed, pattern = transform.rename_source_key(name)
            converted = hasattr(transform, "operations")
            if pattern and renamed in others and (converted or renamed != name):
                return True
        return False

    @cached_property
    def _transforms(self) -> list[Any]:
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        keys = (*self._kinds, *(cls.__name__ for cls in self._candidates))
        return [each for key in keys for each in get_checkpoint_conversion_mapping(key) or ()]

    @cached_property
    def likeliest(self) -> ReferenceModel | None:
        """The class to assume while no name is known: the first candidate that can be built."""
        return next(iter(self.twins_for([])), None)

    @cached_property
    def config(self) -> Any:
        """The config as transformers reads it, or None if it cannot."""
        try:
            return self._configs[0] if self._kinds else None
        except Exception:
            logger.debug("transformers cannot read config.json", exc_info=True)
            return None

    def twins(self) -> Iterator[ReferenceModel]:
        """Every candidate that can be built, the likeliest first."""
        return filter(None, map(self._reference, self._candidates))

    def is_whole(self, reference: ReferenceModel) -> bool:
        """Whether the class is built from the config itself, and not from one of its parts."""
        return reference.config_class is type(self._configs[0])

    def closest(self, names: Sequence[str]) -> ReferenceModel | None:
        """The class with just these tensors; else the one the config names, or the smallest."""
        return min(
            self.twins_for([[name] for name in names]),
            key=lambda t: (t.beyond(names) > 0, t.label not in self._saved_by, t.beyond(names)),
            default=None,
        )

    def twins_for(self, names: Sequence[Sequence[str]]) -> list[ReferenceModel]:
        """The classes that have the most of `names`, each given in all its spellings."""
        best: list[ReferenceModel] = []
        most = (0, False)
        for reference in self.twins():
            held = [own for each in names if (own := next(filter(reference.has, each), None))]
            if len(held) < most[0]:
                continue
            score = (len(held), not names or any(map(reference.sources, held)))
            # Only a part of a model other than the one that was saved leaves room for doubt.
            certain = reference.label in self._saved_by or len(names) in (0, len(reference.tensors))
            if certain and score == (len(names), True):
                return [reference]
            if score > most:
                best, most = [], score
            if score == most:
                best.append(reference)
        return best

    @cached_property
    def _saved_by(self) -> list[str]:
        saved = self._catalog.config.get("architectures")
        return list(map(str, saved)) if isinstance(saved, list) else []

    @cached_property
    def _kinds(self) -> list[str]:
        """The checkpoint's model type, then its parts'. Empty if transformers cannot help."""
        if "model_type" not in self._catalog.config or unusable("transformers"):
            return []
        return self._installed_kinds

    @cached_property
    def _installed_kinds(self) -> list[str]:
        """`_kinds`, whatever the version of transformers."""
        if "model_type" not in (config := self._catalog.config):
            return []
        try:
            from transformers import CONFIG_MAPPING
            from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        # transformers imports its parts lazily, so a broken installation may show only here.
        except Exception:
            logger.debug("transformers' auto classes cannot be imported", exc_info=True)
            return []

        root, *parts = _model_types(config)
        if root not in CONFIG_MAPPING:
            # A type that transformers lacks may still name one of its classes, as Kimi K2's does.
            known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
            root = next((kind for kind, name in known if name in self._saved_by), root)
        return list(dict.fromkeys((root, *parts))) if root in CONFIG_MAPPING else []

    @cached_property
    def _candidates(self) -> list[type]:
        """The class that saved the checkpoint, then the rest of its kind, then its parts' kinds."""
        own = (cls for kind in self._kinds for cls in classes_of(kind))
        classes = dict.fromkeys((*self._borrowed, *own))
        return sorted(classes, key=lambda cls: cls.__name__ not in self._saved_by)

    @cached_property
    def _borrowed(self) -> list[type]:
        """The classes that serve a type which has none of its own, as Llama's serve EXAONE."""
        root = self._kinds[:1]
        return borrowed_by(root[0]) if root and not classes_of(root[0]) else []

    @cached_property
    def _configs(self) -> list[Any]:
        return configs_of(self._kinds[0], self._catalog.config)

    def _reference(self, cls: Any) -> ReferenceModel | None:
        if cls not in self._twins:
            self._twins[cls] = None
            try:
                config = next((c for c in self._configs if type(c) is cls.config_class), None)
                if config is None and cls in self._borrowed:
                    config = self._configs[0]
                if config is not None:
                    model = build(cls, config, len(self._catalog.names))
                    self._twins[cls] = ReferenceModel(self._catalog, model)
            # Not every class of a module can be built from every config. One that cannot is not
            # the one that the caller holds, and the names that stay unexplained are reported.
            except Exception as cause:
                self.failure = self.failure or f"{cls.__name__}: {cause}"
                logger.debug("%s cannot be built from config.json", cls.__name__, exc_info=True)
        return self._twins[cls]


def _model_types(config: Mapping[str, Any]) -> Iterator[str]:
    """The config's own, then those nested in it."""
    if "model_type" in config:
        yield str(config["model_type"])
    for value in config.values():
        if isinstance(value, dict):
            yield from _model_types(value)
