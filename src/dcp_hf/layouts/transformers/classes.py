"""This module finds the transformers class that a state dict came from, given only its names.

Candidates are built on the meta device from the checkpoint's `config.json`, which is not trusted.
Building must not fetch or run anything, take unbounded time, or leave a trace in the process. Only
classes that ship with transformers are considered, and a checkpoint's own code is never imported. A
transformers that is broken or too old offers no candidates, just like one that is absent.
"""

import copy
import importlib.util
import logging
import re
import sys
import threading
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from dcp_hf.catalog import Catalog
from dcp_hf.layouts.transformers.reference import ReferenceModel
from dcp_hf.requirements import check_version, too_old, unusable

logger = logging.getLogger(__name__)

_PLAIN_REMEDY = 'Or, for tensors that are just as they are stored, give the planner layout="plain".'

# These settings make transformers or timm fetch, open or run something, or could replace such a
# setting. A `backbone` is looked up on the Hub unless it is timm's.
_UNSAFE_KEY = re.compile(
    "attn_implementation|experts_implementation|auto_map|attribute_map|quantization_config"
    "|use_pretrained_backbone|use_kernels|checkpoint_path|^pretrained|^__"
    # transformers would make it the whole process's default while it builds.
    "|^(?:torch_)?dtype$"
)
_TIMM_SOURCE = re.compile(r"(?:hf.hub|local.dir):", re.IGNORECASE)
# These calls make a modeling file download a kernel when it is imported or its model is built.
_KERNEL_FETCH = re.compile(rb"get_kernel\(|load_kernel\(|kernels_fallback_ok")

# transformers loops over these settings, or allocates by them, even on the meta device.
_COUNT = re.compile(r"(?:layers?|depths?|blocks|stages|labels|^hidden_size|head_dim)$")
# This is above any published model's number of labels or width, and still quick to count to.
_MAX_COUNT = 100_000
# A class may have heads that the checkpoint lacks, and may split each stored tensor.
_SPARE_PARAMETERS = 5_000
_PARAMETERS_PER_TENSOR = 4


class CandidateClasses:
    """This class lists the transformers classes that may fit a checkpoint, and builds them on
    demand.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._references: dict[type, ReferenceModel | None] = {}
        # This is the error of the first candidate that could not be built.
        self.failure: str | None = None

    @cached_property
    def converts(self) -> bool:
        """Whether a transformers model in this process may read a stored name as something else."""
        if "transformers.modeling_utils" not in sys.modules or not self._candidates:
            return False
        return bool(self._transforms)

    def check_version(self, *, named_as_stored: bool) -> None:
        """Raises if the tensors may come from a model of a transformers that is too old.

        Such a model cannot exist unless its class has been imported. The version does not matter if
        the names are the stored ones and transformers converts nothing.
        """
        if "transformers.modeling_utils" not in sys.modules or not too_old("transformers"):
            return
        if not any(map(_is_imported, self._installed_types)):
            return
        # Before 5.0 there is no such module, and a load changed no tensor.
        mapping = sys.modules.get("transformers.conversion_mapping")
        if not named_as_stored or (
            mapping and any(map(mapping.get_checkpoint_conversion_mapping, self._installed_types))
        ):
            check_version("transformers", _PLAIN_REMEDY)

    def changes_in_place(self, name: str, others: Container[str]) -> bool:
        """Returns whether transformers changes the stored tensor `name` into one of `others`."""
        for transform in self._transforms:
            renamed, pattern = transform.rename_source_key(name)
            converted = hasattr(transform, "operations")
            if pattern and renamed in others and (converted or renamed != name):
                return True
        return False

    @cached_property
    def _transforms(self) -> list[Any]:
        """The renamings and conversions that transformers declares for any of the candidates."""
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        keys = (*self._model_types, *(cls.__name__ for cls in self._candidates))
        return [
            transform for key in keys for transform in get_checkpoint_conversion_mapping(key) or ()
        ]

    @cached_property
    def likeliest(self) -> ReferenceModel | None:
        """The class to assume while no name is known, which is the first that can be built."""
        return next(iter(self.best_matches([])), None)

    @cached_property
    def config(self) -> Any:
        """The config as transformers reads it, or None if it cannot."""
        try:
            return self._configs[0] if self._model_types else None
        except Exception:
            logger.debug("transformers cannot read config.json", exc_info=True)
            return None

    def references(self) -> Iterator[ReferenceModel]:
        """Yields a reference model of each candidate that can be built, the likeliest first."""
        return filter(None, map(self._reference, self._candidates))

    def is_whole(self, reference: ReferenceModel) -> bool:
        """Returns whether the model is built from the whole config, and not from a sub-config."""
        return reference.config_class is type(self._configs[0])

    def closest(self, names: Sequence[str]) -> ReferenceModel | None:
        """Returns the class with just these tensors, else the config's class, else the smallest."""
        return min(
            self.best_matches([[name] for name in names]),
            key=lambda r: (
                r.count_extra(names) > 0,
                r.label not in self._architectures,
                r.count_extra(names),
            ),
            default=None,
        )

    def best_matches(self, names: Sequence[Sequence[str]]) -> list[ReferenceModel]:
        """Returns the classes that have the most of `names`, each given in all its spellings."""
        best: list[ReferenceModel] = []
        best_score = (0, False)
        for reference in self.references():
            matched = [
                name
                for spellings in names
                if (name := next(filter(reference.has, spellings), None))
            ]
            if len(matched) < best_score[0]:
                continue
            score = (len(matched), not names or any(map(reference.sources, matched)))
            # Only a part of a model other than the one that was saved leaves room for doubt.
            certain = reference.label in self._architectures or len(names) in (
                0,
                len(reference.tensors),
            )
            if certain and score == (len(names), True):
                return [reference]
            if score > best_score:
                best, best_score = [], score
            if score == best_score:
                best.append(reference)
        return best

    @cached_property
    def _architectures(self) -> list[str]:
        """The class names that the config lists under `architectures`."""
        saved = self._catalog.config.get("architectures")
        return list(map(str, saved)) if isinstance(saved, list) else []

    @cached_property
    def _model_types(self) -> list[str]:
        """The checkpoint's model type and its sub-configs' types, if transformers is usable."""
        if "model_type" not in self._catalog.config or unusable("transformers"):
            return []
        return self._installed_types

    @cached_property
    def _installed_types(self) -> list[str]:
        """The same model types, even if the installed transformers is too old."""
        if "model_type" not in (config := self._catalog.config):
            return []
        try:
            from transformers import CONFIG_MAPPING
            from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        # transformers imports its parts lazily, so a broken installation may show only here.
        except Exception:
            logger.debug("transformers' auto classes cannot be imported", exc_info=True)
            return []

        root, *parts = _types_in(config)
        if root not in CONFIG_MAPPING:
            # A type that transformers lacks may still name one of its classes, as Kimi K2's does.
            known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
            root = next((kind for kind, name in known if name in self._architectures), root)
        return list(dict.fromkeys((root, *parts))) if root in CONFIG_MAPPING else []

    @cached_property
    def _candidates(self) -> list[type]:
        """The class that saved the checkpoint, the others of its type, then its sub-configs'."""
        own = (cls for kind in self._model_types for cls in _classes_of(kind))
        classes = dict.fromkeys((*self._borrowed, *own))
        return sorted(classes, key=lambda cls: cls.__name__ not in self._architectures)

    @cached_property
    def _borrowed(self) -> list[type]:
        """The classes that serve a type which has none of its own, as Llama's serve EXAONE."""
        root = self._model_types[:1]
        return _borrowed_by(root[0]) if root and not _classes_of(root[0]) else []

    @cached_property
    def _configs(self) -> list[Any]:
        return configs_of(self._model_types[0], self._catalog.config)

    def _reference(self, cls: Any) -> ReferenceModel | None:
        """Returns the reference model of a class, or None if it cannot be built."""
        if cls not in self._references:
            self._references[cls] = None
            try:
                config = next((c for c in self._configs if type(c) is cls.config_class), None)
                if config is None and cls in self._borrowed:
                    config = self._configs[0]
                if config is not None:
                    model = _build(cls, config, len(self._catalog.names))
                    self._references[cls] = ReferenceModel(self._catalog, model)
            # Not every class of a module can be built from every config. One that cannot is not
            # the one that the caller holds, and the names that stay unexplained are reported.
            except Exception as cause:
                self.failure = self.failure or f"{cls.__name__}: {cause}"
                logger.debug("%s cannot be built from config.json", cls.__name__, exc_info=True)
        return self._references[cls]


def _types_in(config: Mapping[str, Any]) -> Iterator[str]:
    """Yields the config's own model type, and then those of the configs nested in it."""
    if "model_type" in config:
        yield str(config["model_type"])
    for value in config.values():
        if isinstance(value, dict):
            yield from _types_in(value)


def _classes_of(model_type: str) -> list[type]:
    """Returns the model classes that transformers defines for a model type."""
    try:
        from transformers import CONFIG_MAPPING, PreTrainedModel

        name = _modeling_module(CONFIG_MAPPING[model_type])
        members = {} if _would_fetch(name) else vars(importlib.import_module(name))
    # The type may be unknown, or its module may need a package that is absent or broken.
    except Exception:
        return []
    return [
        cls
        for cls in members.values()
        if isinstance(cls, type)
        and issubclass(cls, PreTrainedModel)
        and cls.__module__ == name
        and "PreTrained" not in cls.__name__
    ]


def _is_imported(model_type: str) -> bool:
    """Returns whether this process has imported the model classes of the type."""
    from transformers import CONFIG_MAPPING

    known = model_type in CONFIG_MAPPING
    return known and _modeling_module(CONFIG_MAPPING[model_type]) in sys.modules


def _borrowed_by(model_type: str) -> list[type]:
    """Returns the classes of other types that transformers' auto classes build for this one."""
    from transformers.models.auto import modeling_auto

    borrowed: dict[type, None] = {}
    for key, names in vars(modeling_auto).items():
        if not (key.startswith("MODEL_") and key.endswith("_NAMES") and model_type in names):
            continue
        for other in (
            other_type for other_type, name in names.items() if name == names[model_type]
        ):
            if any(cls.__name__ == names[other] for cls in _classes_of(other)):
                borrowed |= dict.fromkeys(_classes_of(other))
    return list(borrowed)


def configs_of(model_type: str, settings: Mapping[str, Any]) -> list[Any]:
    """Returns transformers' config object for the settings, followed by those nested in it."""
    from transformers import CONFIG_MAPPING

    with _quiet():
        configs = [
            CONFIG_MAPPING[model_type].from_dict(_sanitized({**settings, "model_type": model_type}))
        ]
    for config in configs:
        if _would_fetch(_modeling_module(type(config))):
            raise ValueError(f"a {type(config).model_type} model would download a kernel")
        parts = (getattr(config, key, None) for key in type(config).sub_configs)
        configs += [part for part in parts if hasattr(type(part), "sub_configs")]
    return configs


def _build(cls: Any, config: Any, stored_tensors: int) -> Any:
    """Builds a model on the meta device, with no effect on the process's random generator."""
    budget = _SPARE_PARAMETERS + _PARAMETERS_PER_TENSOR * stored_tensors
    # In an async save's thread, putting the generator back would rewind it under the training loop.
    in_main_thread = threading.current_thread() is threading.main_thread()
    same_rng = torch.random.fork_rng(devices=[], enabled=in_main_thread)
    with _quiet(), _limit_parameters(budget), same_rng, torch.device("meta"), _NoInit():
        # Some classes edit the config that they are given.
        return cls._from_config(copy.deepcopy(config), attn_implementation="eager")


class _NoInit(TorchFunctionMode):
    """`_NoInit` skips, in this thread, the random start of a linear layer on the meta device.

    That sets no value there, and takes a third of a build's time.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensor = kwargs.get("tensor") if func is torch.nn.init.kaiming_uniform_ else None
        return tensor if tensor is not None and tensor.is_meta else func(*args, **kwargs)


def _modeling_module(config_class: type) -> str:
    return config_class.__module__.replace(".configuration_", ".modeling_")


def _would_fetch(module: str) -> bool:
    """Returns whether importing a modeling module, or building its model, downloads a kernel.

    A module that is imported already does not count, since its user has fetched the kernel.
    """
    spec = None if module in sys.modules else importlib.util.find_spec(module)
    return bool(spec and spec.origin and _KERNEL_FETCH.search(Path(spec.origin).read_bytes()))


def _sanitized(value: Any, key: str = "") -> Any:
    """Returns the settings without those that fetch or run anything, and refuses huge counts."""
    if isinstance(value, list):
        return [_sanitized(item, key) for item in value]
    if not isinstance(value, dict):
        if isinstance(value, int) and value > _MAX_COUNT and _COUNT.search(key):
            raise ValueError(f"{key} is {value}")
        if isinstance(value, str) and _TIMM_SOURCE.match(value):
            raise ValueError(f"{key} refers to {value}")
        return value
    # This is how transformers writes infinity and NaN in JSON.
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    timm = value.get("model_type") == "timm_backbone"
    return {
        name: _sanitized(item, name)
        for name, item in value.items()
        if not _UNSAFE_KEY.search(name) and (timm or name != "backbone")
    }


@contextmanager
def _limit_parameters(parameters: int) -> Iterator[None]:
    """Stops a build that makes more parameters than the checkpoint could account for."""
    made, builder = count(1), threading.get_ident()

    def tally(*_: object) -> None:
        # The hook is global, and other threads' models are not ours to limit.
        if threading.get_ident() == builder and next(made) > parameters:
            raise ValueError("it describes far more tensors than the checkpoint has")

    with register_module_parameter_registration_hook(tally):
        yield


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences transformers, whose remarks on a model that the caller never sees would mislead."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
