"""This module tells a model's keys in a DCP checkpoint from those of the rest of a training run.

DCP joins the keys of nested dicts with dots, so a weight is saved under a *prefix* that depends on
the trainer, such as `model.` or `state_dict.model.`. The prefix is found from the names that the
source's model is known to have. A tensor that may be a weight is never left out unasked.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from dcp_hf.catalog import TensorInfo
from dcp_hf.conversion.dcp.options import DcpOptions
from dcp_hf.errors import Error, listing
from dcp_hf.lora.wrappers import parse_name
from dcp_hf.names import matches
from dcp_hf.planners.save.local_plan import TRAINING_STATE
from dcp_hf.state_dict.detect import suffixes

# Whatever an optimizer is called, torch keeps its tensors under these two keys.
_OPTIMIZER = re.compile(r"(?:^|\.)(?:state|param_groups)\.")

_ADAPTER = (
    "The checkpoint holds a LoRA adapter, which would be lost. Load it into its model with "
    "dcp.load, and save that with HFSavePlanner(merge_adapter=True) or HFSavePlanner(adapter=...). "
    "For the base weights alone, name these in skip_keys:"
)
_SEVERAL = "The checkpoint holds more than one such model. Choose one, by giving as key_prefix:"
_NO_MODEL = (
    "No key{} names a weight of the source's model. Give as source the Hugging Face checkpoint "
    "that the run started from. The keys are:"
)
_BESIDE = (
    "These may be weights, but are not part of the model, and would be lost. To leave them out, "
    "name them in skip_keys{}:"
)
_TWICE = "These keys stand for the same tensor. Name all but one of them in skip_keys:"


class ModelKeys(NamedTuple):
    """`ModelKeys` is the division of a checkpoint's tensors into the model's and the others."""

    # The checkpoint's key for each name in the model's own state dict.
    by_name: dict[str, str]
    # The other keys, apart from an optimizer's, which are too many to be worth listing.
    left_out: list[str]


def model_keys(
    tensors: Mapping[str, TensorInfo], is_known: Callable[[str], bool], options: DcpOptions
) -> ModelKeys:
    """Finds the model among a checkpoint's tensors. `is_known` recognizes names of its weights."""
    kept = [key for key in tensors if not matches(key, options.skip_keys)]
    # Wrappers such as torch.compile and PEFT add parts to a name, also in its middle.
    parsed = {key: parse_name(key) for key in kept}
    names = {key: each.base for key, each in parsed.items()}
    given = options.key_prefix
    if given:
        given = parse_name(given.removesuffix(".") + ".").base
    adapter = [
        key
        for key, each in parsed.items()
        if each.kind != "base" and each.base.startswith(given or "") and not _OPTIMIZER.search(key)
    ]
    if adapter:
        raise Error(listing(_ADAPTER, adapter))

    models = _models(names.values(), is_known, given)
    if not models:
        under = f" under {given!r}" if given else ""
        raise Error(listing(_NO_MODEL.format(under), tensors))
    if given is None and len(models) > 1:
        raise Error(listing(_SEVERAL, map(repr, models)))
    prefix, weights = next(iter(models.items()))
    modules = {name.partition(".")[0] for name in weights}

    by_name: dict[str, str] = {}
    beside = []
    for key, name in names.items():
        inner = name.removeprefix(prefix)
        # Without a prefix, as in torchtitan, the model's modules lie among the rest of the state.
        inside = name.startswith(prefix) and inner.partition(".")[0] in modules
        if not inside and _is_training_state(name, tensors[key], prefix):
            continue
        if inside or (prefix and name.startswith(prefix)):
            if (other := by_name.setdefault(inner, key)) != key:
                raise Error(listing(_TWICE, [other, key]))
        elif given is None:
            beside.append(key)
    if beside:
        raise Error(
            listing(_BESIDE.format(f", or pass key_prefix={prefix!r}" * bool(prefix)), beside)
        )
    optimizers = set(filter(_OPTIMIZER.search, kept))
    return ModelKeys(by_name, sorted(tensors.keys() - by_name.values() - optimizers))


def _models(
    names: Collection[str], is_known: Callable[[str], bool], given: str | None
) -> dict[str, set[str]]:
    """Returns the known names under the prefix that has the most, and under any that repeats it."""
    if given is None:
        longest = ((name, next(filter(is_known, suffixes(name)), None)) for name in names)
        prefixes = {name.removesuffix(known) for name, known in longest if known}
    else:
        prefixes = {given}
    under = {
        prefix: set(filter(is_known, (n[len(prefix) :] for n in names if n.startswith(prefix))))
        for prefix in sorted(prefixes)
    }
    most = max(under.values(), key=len, default=set())
    return {prefix: known for prefix, known in under.items() if 2 * len(known & most) > len(most)}


def _is_training_state(name: str, info: TensorInfo, prefix: str) -> bool:
    """Returns whether a tensor that lies in none of the model's modules is sure to be no weight."""
    # Under the model's prefix, a scalar or an integer may be a parameter or a buffer of its own.
    under = bool(prefix) and name.startswith(prefix)
    if _OPTIMIZER.search(name) or not (under or (info.shape and info.dtype.is_floating_point)):
        return True
    is_weight = name.endswith((".weight", ".bias"))
    return not is_weight and any(map(TRAINING_STATE.fullmatch, name.split(".")))
