"""This module builds the `adapter_config.json` of a saved adapter.

Given that config, PEFT adapts the same layers as the saved model did, at the same scales.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error, listing
from dcp_hf.families import architecture_of
from dcp_hf.layouts.transformers.experts import moe_renamed
from dcp_hf.lora.binding import AdapterTarget
from dcp_hf.lora.config import AdapterConfig, Scaling
from dcp_hf.lora.peft_file import ExpertPart, InMemoryNames, canonical_name
from dcp_hf.state_dict.detect import suffixes

_NO_SCALING = (
    "Nothing tells these layers' scaling, which is never guessed. Pass HFSavePlanner(model=model, "
    "...); unless they are PEFT's stacks of experts, HFWriter(config=lora_config) does too:"
)
_CONTRADICTED = (
    "The config given to HFWriter is not the model's adapter's. Correct it, or leave it out:"
)
_NOT_ALL_DORA = (
    "PEFT's use_dora holds for a whole adapter, and these layers have no magnitude. Pass the whole "
    "state dict, give all layers one or none, or save with merge_adapter=True:"
)
_UNEVEN_EXPERTS = (
    "PEFT holds a layer's experts as stacks, each with one rank and scaling, and these have "
    "several. Adapt the experts alike, or save with merge_adapter=True:"
)
_INSIDE_SAVED_MODULE = (
    "PEFT puts no factors on a layer that is in modules_to_save. Leave these out of one of the "
    "two, or save with merge_adapter=True:"
)
# These fields are taken from the config that the writer was given, since no tensor shows them.
_PASSED_ON = ("task_type", "bias", "init_lora_weights", "base_model_name_or_path", "revision")
_GATE_UP_STACK = "experts.gate_up_proj"
_ESCAPED_MLP = re.compile(r"\bmlp(?=\\\.)")


def build_adapter_config(
    targets: Sequence[AdapterTarget],
    saved_modules: Collection[str],
    base: Catalog,
    *,
    base_name: str | None,
    of_model: Mapping[str, Any],
    given: Mapping[str, Any],
) -> dict[str, Any]:
    """Returns the fields of the config for all ranks' targets and `modules_to_save`.

    It starts from `of_model`, the model's own config, and derives one if that is empty. `given` is
    the config that the writer was given, and `base_name` is what to call the base checkpoint.
    """
    scalings, fields = _scalings(targets, given), dict(of_model)
    if not fields:
        scalings |= _stack_scalings(scalings)
        fields = _target_fields(targets, saved_modules, base) | _defaults(targets, scalings, base)
        # PEFT may add a pattern of its own for this stack, which must not be the first to match.
        gate_up = (scaling for name, scaling in scalings.items() if name.endswith(_GATE_UP_STACK))
        if stack := next(gate_up, None):
            rank, alpha, _ = stack.restated(stack.rank, rslora=fields["use_rslora"])
            fields["rank_pattern"] = {re.escape(_GATE_UP_STACK): rank}
            fields["alpha_pattern"] = {re.escape(_GATE_UP_STACK): alpha}
    if given.get("use_dora") or any(target.dora for target in targets):
        if plain := [target.name for target in targets if not target.dora]:
            raise Error(listing(_NOT_ALL_DORA, plain))
        fields["use_dora"] = True
    fields |= {key: given[key] for key in _PASSED_ON if given.get(key)}
    if base_name or "base_model_name_or_path" not in fields:
        fields["base_model_name_or_path"] = base_name
    fields |= {"peft_type": "LORA", "inference_mode": True}
    return dict(sorted(_with_patterns(fields, scalings).items()))


def _scalings(targets: Iterable[AdapterTarget], given: Mapping[str, Any]) -> dict[str, Scaling]:
    """Returns each target's scaling, on which the model and the given config must agree."""
    config = AdapterConfig(given, "The config given to HFWriter")
    scalings, unknown, contradicted = {}, [], []
    for name, _, rank, settings, _ in targets:
        stated = config.scaling(name, rank) if rank else None
        if (scaling := settings.scaling if settings else stated) is None:
            unknown.append(name)
        elif config.rank(name) in (None, rank) and (stated or scaling).agrees_with(scaling):
            scalings[name] = scaling
        else:
            contradicted.append(f"{name} has rank {rank} and the scaling {scaling}")
    if unknown:
        raise Error(listing(_NO_SCALING, unknown))
    if contradicted:
        raise Error(listing(_CONTRADICTED, contradicted))
    return scalings


def _stack_scalings(scalings: Mapping[str, Scaling]) -> dict[str, Scaling]:
    """Returns the scalings of the stacks into which PEFT loads separate experts.

    In such a stack, the ranks of gate and of up are added.
    """
    stacks, uneven = dict[str, Scaling](), []
    for name, scaling in scalings.items():
        if part := ExpertPart.of(name):
            joined = scaling.restated(part.parts * scaling.rank, rslora=scaling.rslora)
            if stacks.setdefault(part.stack_name, joined) != joined:
                uneven.append(part.experts)
    if uneven:
        raise Error(listing(_UNEVEN_EXPERTS, uneven))
    return stacks


def _target_fields(
    targets: Sequence[AdapterTarget], saved_modules: Collection[str], base: Catalog
) -> dict[str, Any]:
    """Returns the fields that select the adapted and the saved modules, and no others.

    Separate experts are named both ways: as modules, and as the stacks of transformers 5.
    """
    modules = {target.name for target in targets if not target.is_parameter}
    parameters = {target.name for target in targets if target.is_parameter} | _stacks_of(modules)
    in_memory = InMemoryNames(base)
    saved = tuple(f"{in_memory(module)}." for module in saved_modules)
    if inside := [n for n in modules | parameters if f"{in_memory(n)}.".startswith(saved)]:
        raise Error(listing(_INSIDE_SAVED_MODULE, sorted(inside)))
    names = _names_that_peft_sees(base)
    all_modules = {name.rpartition(".")[0] for name in names}
    all_tensors = {*names, *_stacks_of(all_modules)}
    adapted = set(map(in_memory, parameters))
    # PEFT takes a module's name for that of any router, stack or part of one that ends the same.
    lookalikes = {n.removesuffix(".weight") for n in all_tensors if in_memory(n) not in adapted}
    lookalikes |= {
        f"{name.removesuffix('gate_up_proj')}{part}"
        for name in lookalikes
        if name.endswith(_GATE_UP_STACK)
        for part in ("gate_proj", "up_proj")
    }
    shortest = partial(_shortest_suffixes, in_memory)
    return {
        "target_modules": shortest(modules, all_modules | lookalikes),
        "target_parameters": shortest(parameters, all_tensors, min_parts=3) or None,
        "modules_to_save": shortest(saved_modules, all_modules) or None,
    }


def _stacks_of(modules: Iterable[str]) -> set[str]:
    return {part.stack_name for module in modules if (part := ExpertPart.of(module))}


def _names_that_peft_sees(base: Catalog) -> Collection[str]:
    """Returns the base checkpoint's tensors that will be loaded, or none if not all are known."""
    if (architecture := architecture_of(base)) is None:
        return base.names
    if not (base.names or architecture.family.towers):
        return {stored.name for stored in architecture.expected_tensors()}
    return [name for name in base.names if architecture.optional_part(name) != "MTP"]


def _shortest_suffixes(
    in_memory: InMemoryNames, chosen: Collection[str], known: Collection[str], min_parts: int = 1
) -> list[str]:
    """Returns the shortest suffixes of the chosen names that no other known name has.

    Each name is taken both as on disk and as in memory, which often end the same.
    """
    ours = {*chosen, *map(in_memory, chosen)}
    others = (form for n in known if in_memory(n) not in ours for form in (n, in_memory(n)))
    taken, shortest = {suffix for name in others for suffix in suffixes(name)}, set()
    for name in ours:
        candidates = suffixes(name)[::-1][min_parts - 1 :] if known else []
        free = (suffix for suffix in candidates if suffix not in taken and not suffix[0].isdigit())
        shortest.add(next(free, name))
    return sorted(shortest)


def _defaults(
    targets: Sequence[AdapterTarget], scalings: Mapping[str, Scaling], base: Catalog
) -> dict[str, Any]:
    """Returns the fields that apply to all layers, with the scaling that most of them have."""
    counts = Counter(scalings[target.name] for target in targets if target.name in scalings)
    if not counts:
        raise Error("The adapter has no LoRA factors, and PEFT needs some: save it merged.")
    ((usual, _),) = counts.most_common(1)
    dropouts = {target.settings.dropout for target in targets if target.settings}
    # PEFT refuses dropout on a parameter.
    only_modules = not any(target.is_parameter or ExpertPart.of(target.name) for target in targets)
    causal = "ForCausalLM" in str(base.config.get("architectures"))
    return {
        "r": usual.rank,
        "lora_alpha": usual.alpha,
        "use_rslora": usual.rslora,
        "lora_dropout": dropouts.pop() if only_modules and len(dropouts) == 1 else 0.0,
        "bias": "none",
        "task_type": "CAUSAL_LM" if causal else None,
    }


def _with_patterns(fields: dict[str, Any], scalings: Mapping[str, Scaling]) -> dict[str, Any]:
    """Returns the fields with a pattern for each layer whose rank or scale they would get wrong."""
    fields = {"rank_pattern": {}, "alpha_pattern": {}} | fields
    config = AdapterConfig(fields)
    # A pattern also matches every longer name that ends so, and those then get their own. The first
    # pattern that matches counts, so each new one goes to the front.
    by_pattern = {_pattern_for(name): name for name in scalings}
    for pattern in sorted(by_pattern, key=len):
        name = by_pattern[pattern]
        scaling = scalings[name].restated(scalings[name].rank, rslora=config.rslora)
        stated = config.scaling(name, scaling.rank)
        if config.rank(name) == scaling.rank and stated and stated.agrees_with(scaling):
            continue
        for key, value in (("rank_pattern", scaling.rank), ("alpha_pattern", scaling.alpha)):
            fields[key] = {pattern: value} | {p: v for p, v in fields[key].items() if p != pattern}
        config = AdapterConfig(fields)
    return fields


def _pattern_for(target: str) -> str:
    """Returns a pattern that matches the target on disk and in memory, and in every expert."""
    pattern = re.escape(canonical_name(target))
    pattern = re.sub(r"(?<=experts\\\.)[0-9]+", r"\\d+", pattern)
    if moe_renamed(target) == target:
        return pattern
    return _ESCAPED_MLP.sub("(mlp|block_sparse_moe)", pattern)
