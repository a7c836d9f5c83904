"""Writes the `adapter_config.json` with which PEFT adapts the same layers, at the same scales."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error, listing
from dcp_hf.families import architecture_of
from dcp_hf.layouts.transformers.experts import moe_renamed
from dcp_hf.lora.config import AdapterConfig, Scaling
from dcp_hf.lora.in_memory import InMemory, bare
from dcp_hf.lora.layout import Entry
from dcp_hf.lora.peft_file import Part
from dcp_hf.lora.summary import LoraOptions, Summary
from dcp_hf.state_dict.detect import suffixes

_UNSCALED = (
    "Nothing tells these layers' scaling, which is never guessed. Pass HFSavePlanner(model=model, "
    "...); unless they are PEFT's stacks of experts, HFWriter(config=lora_config) does too:"
)
_CONTRADICTED = (
    "The config given to HFWriter is not the model's adapter's. Correct it, or leave it out:"
)
_UNEVEN = (
    "PEFT holds a layer's experts as stacks, each with one rank and scaling, and these have "
    "several. Adapt the experts alike, or save with merge_adapter=True:"
)
_INSIDE = (
    "PEFT puts no factors on a layer that is in modules_to_save. Leave these out of one of the "
    "two, or save with merge_adapter=True:"
)
# What a given config says that the tensors cannot.
_PASSED_ON = ("task_type", "bias", "init_lora_weights", "base_model_name_or_path", "revision")
_FUSED = "experts.gate_up_proj"
_BLOCK = re.compile(r"\bmlp(?=\\\.)")


def describe(options: LoraOptions, summaries: Sequence[Summary], base: Catalog) -> dict[str, Any]:
    entries = list(dict.fromkeys(entry for each in summaries for entry in each.entries))
    copies = {module for each in summaries for module in each.copies}
    megatron = any(each.megatron for each in summaries)
    scalings = _scalings(entries, options.given)
    # A Megatron model's own config names Megatron's modules.
    fields = {} if megatron else dict(options.live.configs.get(options.adapter or "", {}))
    if not fields:
        scalings |= _stacks(scalings)
        fields = _target_modules(entries, copies, base) | _defaults(entries, scalings, base)
        # PEFT may add a pattern of its own for this stack, which must not be the first to match.
        if stack := next((each for name, each in scalings.items() if name.endswith(_FUSED)), None):
            rank, alpha, _ = stack.restated(stack.rank, rslora=fields["use_rslora"])
            fields["rank_pattern"] = {re.escape(_FUSED): rank}
            fields["alpha_pattern"] = {re.escape(_FUSED): alpha}
    fields |= {key: options.given[key] for key in _PASSED_ON if options.given.get(key)}
    if options.base or "base_model_name_or_path" not in fields:
        fields["base_model_name_or_path"] = options.base
    fields |= {"peft_type": "LORA", "inference_mode": True}
    return dict(sorted(_with_patterns(fields, scalings).items()))


def _scalings(entries: Iterable[Entry], given: Mapping[str, Any]) -> dict[str, Scaling]:
    """By target."""
    config = AdapterConfig(given, "The config given to HFWriter")
    found, unscaled, contradicted = {}, [], []
    for target, _, rank, settings in entries:
        stated = config.scaling(target, rank) if rank else None
        if (scaling := settings.scaling if settings else stated) is None:
            unscaled.append(target)
        elif config.rank(target) not in (None, rank) or not (stated or scaling).agrees_with(
            scaling
        ):
            contradicted.append(f"{target} has rank {rank} and the scaling {scaling}")
        else:
            found[target] = scaling
    if unscaled or contradicted:
        raise Error(listing(*(_UNSCALED, unscaled) if unscaled else (_CONTRADICTED, contradicted)))
    return found


def _stacks(scalings: Mapping[str, Scaling]) -> dict[str, Scaling]:
    """PEFT loads separate experts into stacks, in which gate's and up's ranks are added."""
    stacks, uneven = dict[str, Scaling](), []
    for target, scaling in scalings.items():
        if part := Part.of(target):
            joined = scaling.restated(part.parts * scaling.rank, rslora=scaling.rslora)
            if stacks.setdefault(f"{part.experts}.{part.stack}", joined) != joined:
                uneven.append(part.experts)
    if uneven:
        raise Error(listing(_UNEVEN, uneven))
    return stacks


def _target_modules(
    entries: Sequence[Entry], copies: Collection[str], base: Catalog
) -> dict[str, Any]:
    """Separate experts are named both ways: as modules, and as the stacks of transformers 5."""
    modules = {entry.target for entry in entries if not entry.parameter}
    parameters = {entry.target for entry in entries if entry.parameter}
    parameters |= {f"{part.experts}.{part.stack}" for m in modules if (part := Part.of(m))}
    in_memory = InMemory(base)
    within = tuple(f"{in_memory(module)}." for module in copies)
    if inside := [t for t in modules | parameters if f"{in_memory(t)}.".startswith(within)]:
        raise Error(listing(_INSIDE, sorted(inside)))
    names = _loaded(base)
    known = {name.rpartition(".")[0] for name in names}
    tensors = {*names, *(f"{p.experts}.{p.stack}" for m in known if (p := Part.of(m)))}
    held = set(map(in_memory, parameters))
    # PEFT takes a module's name for that of any router, stack or part of one that ends the same.
    others = {name.removesuffix(".weight") for name in tensors if in_memory(name) not in held}
    others |= {
        f"{name.removesuffix('gate_up_proj')}{part}"
        for name in others
        if name.endswith(_FUSED)
        for part in ("gate_proj", "up_proj")
    }
    shortened = partial(_shortened, in_memory)
    return {
        "target_modules": shortened(modules, known | others),
        "target_parameters": shortened(parameters, tensors, 3) or None,
        "modules_to_save": shortened(copies, known) or None,
    }


def _loaded(base: Catalog) -> Collection[str]:
    """The base checkpoint's tensors that PEFT will see; none if they cannot all be told."""
    if (architecture := architecture_of(base)) is None:
        return base.names
    if not (base.names or architecture.family.towers):
        return {stored.name for stored in architecture.expected_tensors()}
    return [name for name in base.names if architecture.optional_part(name) != "MTP"]


def _shortened(
    in_memory: InMemory, chosen: Collection[str], known: Collection[str], least: int = 1
) -> list[str]:
    """The shortest endings, of `least` parts or more, that no other known name has.

    Each name is given as on disk and as in memory, which often end the same.
    """
    ours = {*chosen, *map(in_memory, chosen)}
    spellings = (each for n in known if in_memory(n) not in ours for each in (n, in_memory(n)))
    taken, found = {ending for each in spellings for ending in suffixes(each)}, set()
    for name in ours:
        endings = suffixes(name)[::-1][least - 1 :] if known else []
        free = (each for each in endings if each not in taken and not each[0].isdigit())
        found.add(next(free, name))
    return sorted(found)


def _defaults(
    entries: Sequence[Entry], scalings: Mapping[str, Scaling], base: Catalog
) -> dict[str, Any]:
    counts = Counter(scalings[entry.target] for entry in entries if entry.target in scalings)
    if not counts:
        raise Error("The adapter has no LoRA factors, and PEFT needs some: save it merged.")
    ((usual, _),) = counts.most_common(1)
    dropouts = {entry.settings.dropout for entry in entries if entry.settings}
    # PEFT refuses dropout on a parameter.
    plain = not any(entry.parameter or Part.of(entry.target) for entry in entries)
    causal = "ForCausalLM" in str(base.config.get("architectures"))
    return {
        "r": usual.rank,
        "lora_alpha": usual.alpha,
        "use_rslora": usual.rslora,
        "lora_dropout": dropouts.pop() if plain and len(dropouts) == 1 else 0.0,
        "bias": "none",
        "task_type": "CAUSAL_LM" if causal else None,
    }


def _with_patterns(fields: dict[str, Any], scalings: Mapping[str, Scaling]) -> dict[str, Any]:
    """Adds a pattern for each layer that the config gets wrong. The first that matches counts."""
    fields = {"rank_pattern": {}, "alpha_pattern": {}} | fields
    config = AdapterConfig(fields)
    # A pattern also matches every longer name that ends so, and those then get their own.
    alike = {_pattern(target): target for target in scalings}
    for pattern, target in sorted(alike.items(), key=lambda each: len(each[0])):
        scaling = scalings[target].restated(scalings[target].rank, rslora=config.rslora)
        stated = config.scaling(target, scaling.rank)
        if config.rank(target) == scaling.rank and stated and stated.agrees_with(scaling):
            continue
        for key, value in (("rank_pattern", scaling.rank), ("alpha_pattern", scaling.alpha)):
            fields[key] = {pattern: value} | {p: v for p, v in fields[key].items() if p != pattern}
        config = AdapterConfig(fields)
    return fields


def _pattern(target: str) -> str:
    pattern = re.escape(bare(target))
    pattern = re.sub(r"(?<=experts\\\.)[0-9]+", r"\\d+", pattern)
    return (
        pattern if moe_renamed(target) == target else _BLOCK.sub("(mlp|block_sparse_moe)", pattern)
    )
