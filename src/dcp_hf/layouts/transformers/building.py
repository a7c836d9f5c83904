"""Builds transformers models on the meta device from a `config.json` that nobody vouches for.

Building must not fetch or run anything, take unbounded time, or leave a trace in the process.
"""

import copy
import importlib.util
import logging
import re
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

# Settings that make transformers or timm fetch, open or run something, or that could stand in for
# such a setting. A `backbone` is looked up on the Hub unless it is timm's.
_ACTIVE_KEY = re.compile(
    "attn_implementation|experts_implementation|auto_map|attribute_map|quantization_config"
    "|use_pretrained_backbone|use_kernels|checkpoint_path|^pretrained|^__"
    # transformers would make it the whole process's default while it builds.
    "|^(?:torch_)?dtype$"
)
_TIMM_SOURCE = re.compile(r"(?:hf.hub|local.dir):", re.IGNORECASE)
# What makes a modeling file download a kernel as it is imported, or as its model is built.
_KERNEL_FETCH = re.compile(rb"get_kernel\(|load_kernel\(|kernels_fallback_ok")

# Settings that transformers loops over, or allocates by, even on the meta device.
_COUNT = re.compile(r"(?:layers?|depths?|blocks|stages|labels|^hidden_size|head_dim)$")
# Above any published model's labels or width, and still quick to count to.
_MAX_COUNT = 100_000
# A class may have heads that the checkpoint lacks, and may split each stored tensor.
_SPARE_PARAMETERS = 5_000
_PARAMETERS_PER_TENSOR = 4


def classes_of(model_type: str) -> list[type]:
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


def is_imported(model_type: str) -> bool:
    """Tells whether this process has imported the model classes of the type."""
    from transformers import CONFIG_MAPPING

    known = model_type in CONFIG_MAPPING
    return known and _modeling_module(CONFIG_MAPPING[model_type]) in sys.modules


def borrowed_by(model_type: str) -> list[type]:
    """Lists the classes of other types that transformers' auto classes build for this one."""
    from transformers.models.auto import modeling_auto

    borrowed: dict[type, None] = {}
    for key, names in vars(modeling_auto).items():
        if not (key.startswith("MODEL_") and key.endswith("_NAMES") and model_type in names):
            continue
        for lender in (kind for kind, name in names.items() if name == names[model_type]):
            if any(cls.__name__ == names[lender] for cls in classes_of(lender)):
                borrowed |= dict.fromkeys(classes_of(lender))
    return list(borrowed)


def configs_of(model_type: str, settings: Mapping[str, Any]) -> list[Any]:
    """transformers' config, then those nested in it."""
    from transformers import CONFIG_MAPPING

    with _quiet():
        configs = [
            CONFIG_MAPPING[model_type].from_dict(_inert({**settings, "model_type": model_type}))
        ]
    for config in configs:
        if _would_fetch(_modeling_module(type(config))):
            raise ValueError(f"a {type(config).model_type} model would download a kernel")
        parts = (getattr(config, key, None) for key in type(config).sub_configs)
        configs += [part for part in parts if hasattr(type(part), "sub_configs")]
    return configs


def build(cls: Any, config: Any, stored_tensors: int) -> Any:
    budget = _SPARE_PARAMETERS + _PARAMETERS_PER_TENSOR * stored_tensors
    # In an async save's thread, putting the generator back would rewind it under the training loop.
    alone = threading.current_thread() is threading.main_thread()
    unmoved = torch.random.fork_rng(devices=[], enabled=alone)
    with _quiet(), _at_most(budget), unmoved, torch.device("meta"):
        # Some classes edit the config that they are given.
        return cls._from_config(copy.deepcopy(config), attn_implementation="eager")


def _modeling_module(config_class: type) -> str:
    return config_class.__module__.replace(".configuration_", ".modeling_")


def _would_fetch(module: str) -> bool:
    """A caller who holds such a model has imported its module, and fetched the kernel, already."""
    spec = None if module in sys.modules else importlib.util.find_spec(module)
    return bool(spec and spec.origin and _KERNEL_FETCH.search(Path(spec.origin).read_bytes()))


def _inert(value: Any, key: str = "") -> Any:
    if isinstance(value, list):
        return [_inert(each, key) for each in value]
    if not isinstance(value, dict):
        if isinstance(value, int) and value > _MAX_COUNT and _COUNT.search(key):
            raise ValueError(f"{key} is {value}")
        if isinstance(value, str) and _TIMM_SOURCE.match(value):
            raise ValueError(f"{key} refers to {value}")
        return value
    # How transformers spells infinity and NaN in JSON.
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    timm = value.get("model_type") == "timm_backbone"
    return {
        name: _inert(each, name)
        for name, each in value.items()
        if not _ACTIVE_KEY.search(name) and (timm or name != "backbone")
    }


@contextmanager
def _at_most(parameters: int) -> Iterator[None]:
    """Stops a build whose layers or experts the files do not back, however they are counted."""
    made, builder = count(1), threading.get_ident()

    def tally(*_: object) -> None:
        # The hook is global, and other threads' models are not ours to limit.
        if threading.get_ident() == builder and next(made) > parameters:
            raise ValueError("it describes far more tensors than the checkpoint has")

    with register_module_parameter_registration_hook(tally):
        yield


@contextmanager
def _quiet() -> Iterator[None]:
    """What transformers says about a model that the caller never sees would only mislead."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
