"""This module plans the saves that a model with adapters can have.

An adapter by itself has its own local and global planning, which give the tensors and the config of
PEFT's folder. A merged model is planned like any other, from local tensors that add the adapter
as they are read, and needs only an exchange of factors besides.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from dcp_hf.catalog import FLOATS, Catalog
from dcp_hf.engine.exchange import ExchangePlan
from dcp_hf.errors import Error, listing
from dcp_hf.families import architecture_of
from dcp_hf.layouts.live import RankLayout
from dcp_hf.layouts.transformers.layout import VOCABULARY
from dcp_hf.lora.base_checks import check_adapter_save
from dcp_hf.lora.binding import (
    TIED_EMBEDDING,
    AdapterLayout,
    AdapterTarget,
    bind_megatron,
    bind_peft,
    expert_count,
    is_tied,
)
from dcp_hf.lora.config import AdapterConfig
from dcp_hf.lora.config_builder import build_adapter_config
from dcp_hf.lora.merge import Merge, merged_model
from dcp_hf.lora.merge_plan import FactorBoxes, plan_factor_exchange
from dcp_hf.lora.model_adapters import ModelAdapters
from dcp_hf.lora.options import LoraSaveOptions
from dcp_hf.lora.peft_file import PER_TOKEN, ExpertPart
from dcp_hf.lora.selection import AdapterSelection, has_megatron, megatron_settings, select_adapter
from dcp_hf.lora.wrappers import ParsedName, parse_if_wrapped
from dcp_hf.planners.save.global_plan import GlobalSavePlan
from dcp_hf.planners.save.local_plan import plan_local_save
from dcp_hf.planners.save.options import OutputMetadata, SaveOptions, StateDictSummary
from dcp_hf.planners.save.regions import LocalPlans, LocalSavePlan, RegionCollector
from dcp_hf.planners.save.replicas import ReplicaMap
from dcp_hf.state_dict.signature import Items
from dcp_hf.state_dict.values import Path, Resolved
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensor, LocalTensors

_CONFIG_LABEL = "The adapter's config"
_VOCABULARY_MODULES = ("embed_tokens", "lm_head")
_MEGATRON_LAYER = re.compile(r"\bdecoder\.layers\.([0-9]+)\.")
_IN_A_LAYER = re.compile(r"\.[0-9]+\.")

_NO_CHOICE = (
    "The model has a LoRA adapter, which a model's folder cannot hold. Pass HFSavePlanner(model="
    "model, adapter=NAME) to save it alone, or merge_adapter=True to add it to the weights; for "
    'the state dict as it is, layout="plain"; for the base weights alone, leave these out:'
)
_PARTIAL_MODEL = (
    "The ranks have only part of the model, so the adapter would lack the rest. Pass every rank's "
    "whole state dict, with all virtual-pipeline chunks and without no_dist=True. No rank has:"
)
_LOST_TOKENS = (
    "The model has added tokens, whose rows of these factors would be lost. Pass "
    'HFWriter(source=HFReader(base, config={{"vocab_size": {}}})):'
)


@dataclass(frozen=True, kw_only=True)
class LoraLocalPlan(LocalSavePlan):
    """A `LoraLocalPlan` is a rank's local plan, with what the rank has of the adapter."""

    megatron: bool
    # The modules of which the adapter has a whole copy.
    saved_modules: list[str]
    other_adapters: list[str]
    # For an adapter by itself: its targets, and the numbers of all of the rank's Megatron layers.
    targets: list[AdapterTarget] = field(default_factory=list)
    layers: list[int] = field(default_factory=list)
    # For a merge: the parts of the factors that the rank has and lacks.
    factors: FactorBoxes = field(default_factory=lambda: FactorBoxes({}, {}))
    # The same for the base weights whose rows DoRA takes the norms of.
    norms: FactorBoxes = field(default_factory=lambda: FactorBoxes({}, {}))


def plan_local_adapter_save(
    options: LoraSaveOptions, items: Items
) -> tuple[LocalSavePlan, list[Copy], LocalTensors]:
    """Plans a rank's part in a save of an adapter by itself, in place of `plan_local_save`."""
    base, selection = _select(options, items, options.adapter, options.adapters)
    config = AdapterConfig({**options.own_config, **options.given_config}, _CONFIG_LABEL)
    init = options.given_config.get("init_lora_weights")
    check_adapter_save(options.adapters, options.adapter or "", init, megatron=selection.megatron)
    if not selection.megatron:
        layout = _bind_as_peft_saves(options, selection, config)
    elif config.fields.get("bias", "none") != "none":
        raise Error(
            "The adapter trains biases, which are not exported from Megatron: save with "
            "merge_adapter=True, or name their layers in modules_to_save."
        )
    else:
        # The model's own config names Megatron's modules, and those have their copies already.
        given = AdapterConfig(options.given_config, _CONFIG_LABEL)
        layout = bind_megatron(selection, base, given.saves)

    collector = RegionCollector(base)
    for local in layout.local_tensors:
        for shard in local.shards:
            for binding in layout.bindings[str(shard.name)]:
                collector.add_shard(local, shard, binding, local.tensor.dtype)
    collector.problems.raise_any()
    matches = (_MEGATRON_LAYER.search(named.name.base) for named in selection.base)
    plan = LoraLocalPlan(
        **vars(collector.plan),
        megatron=selection.megatron,
        saved_modules=sorted(layout.saved_modules),
        other_adapters=sorted(selection.other_adapters),
        targets=[
            target for target, (a, _) in layout.targets.items() if a in collector.plan.tensors
        ],
        layers=sorted({int(match[1]) for match in matches if match}),
    )
    return plan, collector.copies, collector.tensors


def plan_global_adapter_save(
    options: LoraSaveOptions, local_plans: LocalPlans, hosts: Sequence[str]
) -> GlobalSavePlan:
    """Plans the tensors and the config of an adapter's folder, and who writes what."""
    plans = [plan for plan, _ in local_plans if isinstance(plan, LoraLocalPlan)]
    _check_adapter_exists(options.adapter, plans)
    base, replicas = OutputMetadata(options, plans[0].summary), ReplicaMap(local_plans)
    megatron = any(plan.megatron for plan in plans)
    if megatron and (absent := list(_absent_parts(base, plans))):
        raise Error(listing(_PARTIAL_MODEL, absent))
    rows = max(plan.summary.vocab_size for plan in plans)
    per_token = filter(PER_TOKEN.search, replicas.tensors)
    if short := [name for name in per_token if replicas.tensors[name].shape[0] < rows]:
        raise Error(listing(_LOST_TOKENS.format(rows), short))

    tensors = {
        name: info._replace(dtype=options.dtype) if options.dtype and info.dtype in FLOATS else info
        for name, info in replicas.tensors.items()
    }
    chunks = replicas.choose_writers({n: info.dtype.itemsize for n, info in tensors.items()}, hosts)
    config = build_adapter_config(
        list(dict.fromkeys(target for plan in plans for target in plan.targets)),
        {module for plan in plans for module in plan.saved_modules},
        base,
        base_name=options.checkpoint.pretrained_name if options.checkpoint else None,
        # A Megatron model's own config names Megatron's modules, which PEFT would not find.
        of_model={} if megatron else options.own_config,
        given=options.given_config,
    )
    return GlobalSavePlan(
        tensors=tensors,
        chunks=chunks,
        config=config,
        carried=[],
        dropped=sorted({name for plan in plans for name in plan.dropped}),
        encodings={},
        quantized_like_source=False,
        single_file=True,
        header_metadata=options.metadata,
    )


def needs_unwrapping(options: SaveOptions, items: Items) -> bool:
    """Returns whether a save that names no adapter has to take wrappers off the weights' names.

    It raises if the state dict has more than base weights, which would be lost.
    """
    wrapped = {key: name for path, _ in items if (name := parse_if_wrapped(key := ".".join(path)))}
    if not wrapped:
        return False
    # The names are kept if the source has such names too, or if the caller asks for that.
    source_is_wrapped = options.source and any(map(parse_if_wrapped, options.source.names))
    if source_is_wrapped or options.layout == "plain":
        return False
    if added := [key for key, name in wrapped.items() if name.kind != "base"]:
        raise Error(listing(_NO_CHOICE, added))
    return True


def plan_local_merged_save(
    options: SaveOptions, items: Items
) -> tuple[LocalSavePlan, list[Copy], LocalTensors, Merge]:
    """Plans a rank's part in a save of the unwrapped model, with any adapter merged into it."""
    lora = options if isinstance(options, LoraSaveOptions) else LoraSaveOptions()
    base, selection = _select(options, items, lora.adapter, lora.adapters)
    if (layout := selection.megatron_layout) and is_tied(base):
        names = (named.name.base for named in selection.saved_modules)
        if tied := [name for name in names if (binding := layout.bind(name)) and binding.padded]:
            raise Error(listing(TIED_EMBEDDING, tied))
    if (fields := lora.adapters.configs.get(selection.adapter or "")) is not None:
        # This refuses the variants of LoRA that only the config shows.
        AdapterConfig(fields, _CONFIG_LABEL)

    merge, local_tensors = merged_model(selection)
    by_name: defaultdict[str, list[LocalTensor]] = defaultdict(list)
    for local in local_tensors:
        by_name[str(local.shards[0].name)].append(local)
    settings = next(iter(base.summary.model_settings), None)
    unwrapped: list[tuple[Path, object]] = [
        ((name,), Resolved(tensors, selection.megatron, settings))
        for name, tensors in by_name.items()
    ]
    unwrapped += (((name,), object()) for group in selection.groups for name in group.others)
    # The selection has applied `rename` already.
    renamed = replace(options, rename=None) if options.rename else options
    of_model, copies, tensors = plan_local_save(renamed, unwrapped)
    plan = LoraLocalPlan(
        **vars(of_model),
        megatron=selection.megatron,
        saved_modules=sorted({named.name.owner for named in selection.saved_modules}),
        other_adapters=sorted(selection.other_adapters),
        factors=merge.boxes,
        norms=merge.norm_boxes,
    )
    return plan, copies, tensors, merge


def plan_merge_exchange(
    options: LoraSaveOptions, local_plans: LocalPlans, world_size: int
) -> list[ExchangePlan]:
    """Returns the factors, and then DoRA's norms, that each rank sends and receives for a merge."""
    replicas = [(plan, ranks) for plan, ranks in local_plans if isinstance(plan, LoraLocalPlan)]
    _check_adapter_exists(options.adapter, [plan for plan, _ in replicas])
    plans = plan_factor_exchange([(plan.factors, ranks) for plan, ranks in replicas], world_size)
    if any(plan.norms.wanted for plan, _ in replicas):
        norms = plan_factor_exchange([(plan.norms, ranks) for plan, ranks in replicas], world_size)
        return [replace(plan, then=then) for plan, then in zip(plans, norms, strict=True)]
    return plans


def _select(
    options: SaveOptions, items: Items, adapter: str | None, adapters: ModelAdapters
) -> tuple[OutputMetadata, AdapterSelection]:
    """Returns the base checkpoint as the options describe it, and the state dict's adapter."""
    settings = megatron_settings(items, options.model)
    tied, known = (settings.tied, (settings,)) if settings else (None, ())
    base = OutputMetadata(options, StateDictSummary(True, tied, [], model_settings=known))
    selection = select_adapter(
        base,
        items,
        adapter,
        adapters,
        model=options.model if has_megatron(items) else None,
        rename=options.rename,
        rank_layout=isinstance(options.layout, RankLayout),
    )
    return base, selection


def _bind_as_peft_saves(
    options: LoraSaveOptions, selection: AdapterSelection, config: AdapterConfig
) -> AdapterLayout:
    """Binds the factors, and the base weights that PEFT's own save would put beside them."""
    adapted = {layer.module for layer in selection.layers}
    replaced = {named.name.base for named in selection.saved_modules}
    bias, resized = config.fields.get("bias"), _resized_tensors(options, selection)

    def includes(name: ParsedName) -> bool:
        module, _, parameter = name.base.rpartition(".")
        if name.base in replaced:
            return False
        if parameter == "bias" and (bias == "all" or (bias == "lora_only" and module in adapted)):
            return True
        adapted_vocabulary = module in adapted and module.rpartition(".")[2] in _VOCABULARY_MODULES
        return adapted_vocabulary or name.base in resized or config.saves(name.base)

    layout = bind_peft(selection, includes)
    # PEFT's `get_peft_model_state_dict` takes the wrappers off the names of saved modules.
    saved = (name.base for _, _, name in selection.base if config.saves(name.base))
    layout.saved_modules.update(name.rpartition(".")[0] for name in saved if name not in replaced)
    return layout


def _resized_tensors(options: LoraSaveOptions, selection: AdapterSelection) -> set[str]:
    """Returns the tensors with a row for each token, if the base checkpoint has other rows."""
    known: set[tuple[int, ...]] = set()
    if source := options.source:
        known = {source.info(name).shape[:1] for name in filter(VOCABULARY.search, source.names)}
    if not known and (stated := options.base_vocab_size()):
        known = {(stated,)}
    rows = {name.base: shard.shape[:1] for _, shard, name in selection.base}
    new = {size for name, size in rows.items() if known and VOCABULARY.search(name)} - known
    return {name for name, size in rows.items() if size in new and not _IN_A_LAYER.search(name)}


def _check_adapter_exists(adapter: str | None, plans: Sequence[LoraLocalPlan]) -> None:
    if any(plan.targets or plan.saved_modules or plan.factors.held for plan in plans):
        return
    others = sorted({name for plan in plans for name in plan.other_adapters})
    remedy = f"name one of {others}" if others else "pass the wrapped model's whole state dict"
    named = f" {adapter!r}" if adapter else ""
    raise Error(f"No rank's state dict has a LoRA adapter{named}: {remedy}.")


def _absent_parts(base: Catalog, plans: Sequence[LoraLocalPlan]) -> Iterator[str]:
    """Yields the layers and experts of a Megatron model that no rank has.

    An adapter may leave out any layer, so its own coverage cannot show that a rank is missing.
    """
    architecture = architecture_of(base)
    held = {layer for plan in plans for layer in plan.layers}
    layers = range(architecture.sizes.layers if architecture else 0)
    yield from (f"layer {layer}" for layer in layers if layer not in held)
    experts = defaultdict[tuple[str, str], set[int]](set)
    for target in (target for plan in plans for target in plan.targets):
        if part := ExpertPart.of(target.name):
            experts[part.experts, target.name.rpartition(".")[2]].add(part.number)
    for (module, layer), numbers in experts.items():
        yield from (f"{module}.{n}.{layer}" for n in range(expert_count(base)) if n not in numbers)
