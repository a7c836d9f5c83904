"""This module makes a rank's `LocalSavePlan` from its state dict."""

import re
from collections.abc import Container, Iterator

import torch

from dcp_hf.layouts.layout import Binding
from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.layouts.megatron.rules import rule_for
from dcp_hf.layouts.torchtitan.layout import is_torchtitan
from dcp_hf.layouts.torchtitan.rules import count_mtp_layers
from dcp_hf.layouts.transformers.layout import unwrapped
from dcp_hf.names import OPTIMIZER_STATE, matches
from dcp_hf.pieces import Expr
from dcp_hf.planners.quantized.local_save import add_quantized
from dcp_hf.planners.save.options import SaveOptions, StateDictSummary
from dcp_hf.planners.save.regions import PADDING, LocalSavePlan, RegionCollector
from dcp_hf.quant.schemes import weights_among
from dcp_hf.quant.weights import FP8
from dcp_hf.state_dict.detect import Group, renamed
from dcp_hf.state_dict.megatron import MegatronWeight
from dcp_hf.state_dict.signature import Items
from dcp_hf.state_dict.values import Resolved, is_megatron
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors
from dcp_hf.tensors.pytorch import from_torch

_NOT_WEIGHTS = (
    "A Hugging Face folder holds a model's weights and nothing else. Optimizer state, schedulers, "
    "counters and random states are saved with it by dcp_hf.Checkpointer. Leave these out, or if "
    'they are weights after all, pass HFSavePlanner(layout="plain"):'
)
# These are the names that trainers give the rest of theirs, at the top of a state dict.
TRAINING_STATE = re.compile(
    r"((global|current|train|num|n)_)?(step|iter|iteration|epoch)s?"
    r"|(\w+_)?(rng|random_state|generator_state|seed)(_\w+)?"
    r"|(lr_)?schedulers?|lr|learning_rate|(grad_)?scaler|(best_)?loss(_scale)?"
    r"|optim(izer)?s?(_state)?|data_?loader|train(er|ing)?_state|consumed_\w+"
)


def plan_local_save(
    options: SaveOptions, items: Items
) -> tuple[LocalSavePlan, list[Copy], LocalTensors]:
    """Plans one rank's part in a save from its flattened state dict, or raises with every offender.

    It returns the plan for the coordinator, a copy for each of the plan's regions, and the tensors
    that those copies refer to.
    """
    collector = RegionCollector(options.output(summarize(options, items)))
    _check_only_weights(collector, items)
    for group in collector.output.detector.groups(items):
        _add_group(collector, group)
    collector.problems.raise_any()
    return collector.plan, collector.copies, collector.tensors


def summarize(options: SaveOptions, items: Items) -> StateDictSummary:
    """Returns what a flattened state dict shows before any of its names is mapped."""
    by_model = {id(v.model_settings): v for _, v in items if isinstance(v, MegatronWeight)}
    settings = [weight.model_settings.refreshed(weight.model) for weight in by_model.values()]
    settings += [v.model_settings for _, v in items if isinstance(v, Resolved) and v.model_settings]
    settings += [] if options.model is None else [MegatronSettings.of(options.model)]
    if options.layout != "megatron" and not any(is_megatron(value) for _, value in items):
        keys = [unwrapped(renamed(options.rename, path[-1])) for path, _ in items]
        if is_torchtitan(options.layout, options.config, keys):
            return StateDictSummary(False, None, [], count_mtp_layers(keys), torchtitan=True)
        return StateDictSummary(False, None, weights_among(keys))
    if not settings:
        places = (rule[1] for path, _ in items if (rule := rule_for(path[-1])))
        mtp_layers = max((1 + (p.layer or 0) for p in places if p.stack == "mtp"), default=0)
        return StateDictSummary(True, None, [], mtp_layers)
    # Every value of one model has the same object, so most repeats go without being hashed.
    distinct = tuple(dict.fromkeys({id(known): known for known in settings}.values()))
    return StateDictSummary(True, settings[0].tied, [], settings[0].mtp_layers, distinct)


def _add_group(collector: RegionCollector, group: Group) -> None:
    """Adds the regions of the values that share one layout."""
    for name in group.others:
        collector.problems.add(_NOT_WEIGHTS, f"{name} (not a tensor)")
    source, layout, local_tensors = collector.options.source, group.layout, group.local_tensors
    if (source and (source.quantized_weights or source.extras)) or any(
        local.tensor.dtype in FP8 or local.quantized() for local in local_tensors
    ):
        local_tensors = add_quantized(collector, layout, local_tensors)
    for local in local_tensors:
        for shard in local.shards:
            if shard.name and (binding := collector.bind(layout, shard.name, shard)):
                collector.add_shard(local, shard, binding, local.tensor.dtype)
                if padding := layout.discarded_rows(shard.name, binding):
                    _add_zeros(collector, padding, local.tensor.dtype)


def _add_zeros(collector: RegionCollector, rows: Expr, dtype: torch.dtype) -> None:
    """Offers zeros for stored rows that no tensor of the model holds."""
    zeros = torch.zeros(rows.shape, dtype=dtype, device="cpu")
    (local,) = from_torch(PADDING, zeros)
    collector.add_shard(local, local.shards[0], Binding(rows), dtype)


def _check_only_weights(collector: RegionCollector, items: Items) -> None:
    """Raises if the state dict holds training state that the caller has not asked to drop."""
    options, output = collector.options, collector.output
    names = (".".join(path) for path, _ in items)
    offenders = [name for name in names if not OPTIMIZER_STATE.isdisjoint(name.split("."))]
    if options.layout != "plain":
        plain = [(path, value) for path, value in items if not is_megatron(value)]
        named = [((*path[:-1], renamed(options.rename, path[-1])), value) for path, value in plain]
        offenders += _training_state(named, items, output.names)
    for name in offenders:
        if not (matches(name, options.drop) or matches(name.rpartition(".")[2], options.drop)):
            collector.problems.add(_NOT_WEIGHTS, name)
    collector.problems.raise_any()


def _training_state(plain: Items, items: Items, stored: Container[str]) -> Iterator[str]:
    """Yields the keys that look like training state, by their names, dtypes and nesting.

    A weight has a module's path in its name, unless it belongs to the model's top module. Integers
    and scalars without such a path are not weights if they lie outside the model's own dict.
    """
    model_dicts = {path[:-1] for path, _ in items if "." in path[-1]}
    for path, value in plain:
        *outer, key = path
        name = ".".join(path)
        # A module may have any name, but an optimizer names its state after the weights.
        is_weight = key.endswith((".weight", ".bias")) and "optim" not in name
        if is_weight or key in stored or name in stored or not (known := _dtype_and_ndim(value)):
            continue
        dtype, ndim = known
        outside_model = "." not in key and bool(model_dicts) and path[:-1] not in model_dicts
        atop_model = "." not in key and path[:-1] in model_dicts and bool(stored)
        # Within a module, such a name may be a parameter's, as a quantizer's learned step is.
        top, *inner = key.split(".")
        words = [*outer, top, *(inner if stored and not dtype.is_floating_point else ())]
        if (
            any(map(TRAINING_STATE.fullmatch, words))
            or (outside_model and not ndim)
            or ((outside_model or atop_model) and not dtype.is_floating_point)
        ):
            yield name


def _dtype_and_ndim(value: object) -> tuple[torch.dtype, int] | None:
    """Returns a tensor's dtype and number of dimensions, or None for any other value."""
    if isinstance(value, Resolved):
        local = next((local for local in value.local_tensors if local.shards), None)
        return (local.tensor.dtype, len(local.shards[0].shape)) if local else None
    return (value.dtype, value.dim()) if isinstance(value, torch.Tensor) else None
