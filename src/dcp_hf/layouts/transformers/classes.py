"""Works out which transformers class a state dict came from, given only its names.

Candidates are built on the meta device from the checkpoint's `config.json`. Only classes that ship
with transformers are considered: a checkpoint's own code is never imported.
"""

import importlib
import importlib.util
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from dcp_hf.catalog import Catalog
from dcp_hf.layouts.transformers.twin import Twin

logger = logging.getLogger(__name__)

# Settings that make transformers fetch or run something. None bears on a parameter's name.
_ACTIVE_SETTINGS = (
    "attn_implementation",
    "experts_implementation",
    "auto_map",
    "quantization_config",
    "use_pretrained_backbone",
    "use_kernels",
)


class Classes:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._models: dict[type, Any] = {}
        self._twins: dict[type, Twin] = {}

    @cached_property
    def converts(self) -> bool:
        """Whether a transformers model in this process may read a stored name as something else."""
        if "transformers.modeling_utils" not in sys.modules or not self._usable:
            return False
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        kinds = [str(part.get("model_type")) for part in _parts(self._catalog.config)]
        classes = [cls.__name__ for kind in kinds for cls in _classes_of(kind)]
        return any(get_checkpoint_conversion_mapping(key) for key in (*kinds, *classes))

    def twin_for(self, names: Sequence[Sequence[str]]) -> Twin | None:
        """The twin of the class that has the most of `names`, each given in all its spellings."""
        best, most = None, -1
        for cls in self._candidates if self._usable else ():
            if (model := self._model(cls)) is not None:
                held = model.state_dict().keys()
                count = sum(not held.isdisjoint(spellings) for spellings in names)
                if count > most:
                    best, most = cls, count
                if count == len(names):
                    break
        if best is not None and best not in self._twins:
            self._twins[best] = Twin(self._catalog, self._models[best])
        return self._twins[best] if best else None

    @cached_property
    def _usable(self) -> bool:
        config, tensors = self._catalog.config, len(self._catalog.names)
        if "model_type" not in config or importlib.util.find_spec("transformers") is None:
            return False
        # Building takes time for each layer, so the files must back the depth that is claimed.
        depths = (
            value
            for part in _parts(config)
            for key, value in part.items()
            if key.endswith(("layers", "n_layer", "depth")) and isinstance(value, int)
        )
        return max(depths, default=0) <= max(tensors, 1000) and bool(
            importlib.util.find_spec("transformers.conversion_mapping")
        )

    @cached_property
    def _candidates(self) -> list[type]:
        """The class that saved the checkpoint, then the rest of its kind, then its parts' kinds."""
        config = self._catalog.config
        kinds = dict.fromkeys(str(part.get("model_type")) for part in _parts(config))
        classes = dict.fromkeys(cls for kind in kinds for cls in _classes_of(kind))
        saved = config.get("architectures")
        saved = saved if isinstance(saved, list) else []
        return sorted(classes, key=lambda cls: cls.__name__ not in saved)

    @cached_property
    def _configs(self) -> list[Any]:
        from transformers import CONFIG_MAPPING

        settings = _inert(self._catalog.config)
        configs = [CONFIG_MAPPING[settings["model_type"]].from_dict(settings)]
        for config in configs:
            parts = (getattr(config, key, None) for key in config.sub_configs)
            configs += [part for part in parts if hasattr(part, "sub_configs")]
        return configs

    def _model(self, cls: Any) -> Any:
        if cls not in self._models:
            self._models[cls] = None
            try:
                for config in self._configs:
                    if type(config) is cls.config_class:
                        with torch.random.fork_rng(devices=[]), torch.device("meta"):
                            self._models[cls] = cls._from_config(
                                config, attn_implementation="eager"
                            )
                        break
            # Not every class of a module can be built from every config. One that cannot is not
            # the one that the caller holds, and the names that stay unexplained are reported.
            except Exception:
                logger.debug("%s cannot be built from config.json", cls.__name__, exc_info=True)
        return self._models[cls]


def _classes_of(model_type: str) -> list[type]:
    from transformers import CONFIG_MAPPING, PreTrainedModel

    if model_type not in CONFIG_MAPPING:
        return []
    try:
        config_module = CONFIG_MAPPING[model_type].__module__
        module = importlib.import_module(config_module.replace(".configuration_", ".modeling_"))
    except ImportError:
        return []
    return [
        cls
        for cls in vars(module).values()
        if isinstance(cls, type)
        and issubclass(cls, PreTrainedModel)
        and cls.__module__ == module.__name__
        and "PreTrained" not in cls.__name__
    ]


def _parts(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The config and those nested in it."""
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and ("model_type" in value or key.endswith("_config")):
            yield from _parts(value)


def _inert(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _inert(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not any(setting in key for setting in _ACTIVE_SETTINGS)
    }
