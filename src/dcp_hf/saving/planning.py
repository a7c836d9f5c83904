"""This module has the planning steps that a save, a sync and `dcp-hf plan` share.

They wrap `planners/save/` with what it leaves out: the choice of LoRA's planning, and the reads of
tokenizers and of the source's tensors on which some regions depend.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import fields, replace
from typing import NamedTuple

from dcp_hf.engine.exchange import ExchangePlan
from dcp_hf.engine.ties import distinct_mtp_tensors
from dcp_hf.errors import Error, listing
from dcp_hf.families import registry
from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.lora.merge import Merge
from dcp_hf.lora.options import LoraSaveOptions
from dcp_hf.lora.save import (
    needs_unwrapping,
    plan_global_adapter_save,
    plan_local_adapter_save,
    plan_local_merged_save,
    plan_merge_exchange,
)
from dcp_hf.lora.wrappers import may_be_wrapped
from dcp_hf.names import matches
from dcp_hf.planners.save.config import shared_fields
from dcp_hf.planners.save.global_plan import GlobalSavePlan, plan_global_save
from dcp_hf.planners.save.local_plan import plan_local_save
from dcp_hf.planners.save.options import SaveOptions, StateDictSummary
from dcp_hf.planners.save.regions import LocalPlans, LocalSavePlan
from dcp_hf.planners.save.vocabulary import with_added_tokens
from dcp_hf.planners.save.write_plan import WritePlan
from dcp_hf.state_dict.signature import Items
from dcp_hf.storage.commit.marks import Roster, State, bits_of
from dcp_hf.storage.side_files.tokenizer import tokenizer_size
from dcp_hf.storage.stores.store import Store
from dcp_hf.storage.wire import unpacked
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors

_DISAGREEING = (
    "These ranks have another source, config, dtype, quantize, drop or adapter than rank {}. Give "
    "all ranks the same:"
)


class PlannedRank(NamedTuple):
    """A `PlannedRank` is a rank's local plan, together with what stays on the rank."""

    plan: LocalSavePlan
    # For each of the plan's regions, where its elements are among `tensors`.
    copies: list[Copy]
    tensors: LocalTensors
    # This is set if the tensors are those of a model with LoRA layers, merged or unwrapped.
    merge: Merge | None = None


def plan_local(options: SaveOptions, items: Items) -> PlannedRank:
    """Plans this rank's part in a save of a model, or of its adapter."""
    if options.overrides and options.overrides.of_adapter:
        raise Error(
            "config is a LoRA adapter's, but a model is being saved: leave it out, or pass "
            "HFSavePlanner(adapter=NAME) without merge_adapter."
        )
    if isinstance(options, LoraSaveOptions):
        if options.merge:
            return PlannedRank(*plan_local_merged_save(options, items))
        return PlannedRank(*plan_local_adapter_save(options, items))
    if may_be_wrapped(".".join(path) for path, _ in items) and needs_unwrapping(options, items):
        return PlannedRank(*plan_local_merged_save(options, items))
    return PlannedRank(*plan_local_save(options, items))


def plan_global(
    options: SaveOptions, local_plans: LocalPlans, hosts: Sequence[str]
) -> GlobalSavePlan:
    """Plans the contents of the new checkpoint, from the result of `settle_regions`."""
    if isinstance(options, LoraSaveOptions) and not options.merge:
        return plan_global_adapter_save(options, local_plans, hosts)
    return plan_global_save(options, local_plans, hosts)


def plan_factors(
    options: SaveOptions, local_plans: LocalPlans, world_size: int
) -> list[ExchangePlan]:
    """Returns each rank's part in the exchange of LoRA factors, or [] unless there is a merge."""
    if isinstance(options, LoraSaveOptions) and options.merge:
        return plan_merge_exchange(options, local_plans, world_size)
    return []


def group_replicas(packed_plans: Iterable[bytes]) -> LocalPlans:
    """Unpacks the local plans of all ranks. The equal plans of replicas are unpacked once."""
    replicas: defaultdict[bytes, list[int]] = defaultdict(list)
    for rank, packed_plan in enumerate(packed_plans):
        replicas[packed_plan].append(rank)
    return [(unpacked(packed_plan), ranks) for packed_plan, ranks in replicas.items()]


def settle_regions(
    options: SaveOptions, local_plans: LocalPlans, rows_in_use: int, tokenizers: Iterable[int]
) -> LocalPlans:
    """Decides on the regions that are saved only on evidence: MTP's duplicates, and extra rows.

    `rows_in_use` and `tokenizers` are the evidence for the rows; see `with_added_tokens`.
    """
    if options.source and not saves_adapter(options):
        local_plans = _without_own_mtp_tensors(options, local_plans)
    if any(plan.extra_rows for plan, _ in local_plans):
        local_plans = with_added_tokens(options, local_plans, rows_in_use, tokenizers)
    return local_plans


def tokenizer_sizes(options: SaveOptions, destination: Store | None = None) -> list[int]:
    """Returns the sizes of the source's tokenizer and of one that the destination holds."""
    sizes = [tokenizer_size(options.checkpoint.side_bytes) if options.checkpoint else 0]
    if destination:
        with destination.translating_errors():
            names = {name for name, entry in destination.list().items() if entry.size}
            sizes.append(tokenizer_size(lambda n: destination.read(n) if n in names else None))
    return sizes


def _without_own_mtp_tensors(options: SaveOptions, local_plans: LocalPlans) -> LocalPlans:
    """Withdraws the model's embedding and head from MTP layers that are carried with their own."""
    output = options.output(StateDictSummary.union([plan.summary for plan, _ in local_plans]))
    layers = range(output.summary.mtp_layers)
    live = {name for layer in layers for name in output.mtp.copies_in(layer)}
    candidates = [
        name
        for duplicates in output.duplicates.values()
        for name, required in duplicates
        if not (required or name in live or matches(name, options.drop))
        if any(name in plan.tensors for plan, _ in local_plans)
    ]
    if not (candidates and options.checkpoint):
        return local_plans
    source = options.checkpoint.tensor_source()
    catalog = options.source if source is options.checkpoint else None
    own = distinct_mtp_tensors(source, output.mtp, candidates, catalog)
    return [(_without_fallbacks(plan, own), ranks) for plan, ranks in local_plans]


def _without_fallbacks(plan: LocalSavePlan, names: Set[str]) -> LocalSavePlan:
    """Returns the plan without those of the named tensors that it has only as duplicates."""
    if not names:
        return plan
    gone = names - {region.name for region in plan.regions if not region.fallback}
    # The regions stay in the list, because the rank knows them by their numbers.
    regions = [r._replace(kind="omitted") if r.name in gone else r for r in plan.regions]
    return replace(
        plan,
        tensors={name: info for name, info in plan.tensors.items() if name not in gone},
        regions=regions,
        extra_rows=[number for number in plan.extra_rows if regions[number].name not in gone],
    )


def roster_of(writes: Sequence[WritePlan], factors: Sequence[ExchangePlan] = ()) -> Roster:
    """Returns which ranks will stage data for others. `factors` is from `plan_factors`."""
    states: dict[State, list[int]] = {
        "factors": [rank for rank, plan in enumerate(factors) if plan.sent],
        "norms": [rank for rank, plan in enumerate(factors) if plan.then and plan.then.sent],
        "amax": [r for r, plan in enumerate(writes) if any(e.shares for e in plan.encodings)],
        "done": [rank for rank, plan in enumerate(writes) if plan.staged],
    }
    if not any(states.values()):
        return Roster(len(writes))
    states["begun"] = [rank for ranks in states.values() for rank in ranks]
    return Roster(len(writes), {state: bits_of(ranks) for state, ranks in states.items()})


def saves_adapter(options: SaveOptions) -> bool:
    """Returns whether the result is to be an adapter by itself, and not a model."""
    return isinstance(options, LoraSaveOptions) and not options.merge


def options_digest(options: SaveOptions) -> bytes:
    """Returns a digest of what all ranks must share: the options, and the source's version."""
    checkpoint, source = options.checkpoint, options.source
    version = checkpoint and source and (checkpoint.version, len(source.names))
    shared = [shared_fields(options.config), str(options.dtype), options.quantize, options.drop]
    lora = options.shared if isinstance(options, LoraSaveOptions) else None
    return hashlib.sha256(json.dumps([*shared, version, lora], sort_keys=True).encode()).digest()


def check_same_options(digests: Mapping[int, bytes]) -> None:
    """Raises unless the `options_digest` of every rank is the same."""
    first = min(digests)
    if others := [f"rank {rank}" for rank, digest in digests.items() if digest != digests[first]]:
        raise Error(listing(_DISAGREEING.format(first), others))


def cache_key(options: SaveOptions) -> bytes | None:
    """Returns a digest of the options and the source, without reading the source's index.

    It returns None if a change could go unnoticed, so that no plan may be cached. A function among
    the options counts only as being there.
    """
    checkpoint = options.checkpoint
    if isinstance(options, LoraSaveOptions) or (checkpoint and checkpoint.cache_key is None):
        return None
    values = {
        field.name: getattr(options, field.name) for field in fields(options) if field.compare
    }
    values["checkpoint"] = checkpoint and (checkpoint.cache_key, checkpoint.config)
    values["model"] = None if options.model is None else MegatronSettings.of(options.model)
    settings = [callable(value) or value for value in values.values()]
    return hashlib.sha256(
        ascii((settings, sorted(registry.REGISTRATIONS.items()))).encode()
    ).digest()


def key_covers_source(options: SaveOptions) -> bool:
    """Returns whether a `cache_key` that is not None covers every file that planning has read."""
    return not (options.checkpoint and options.source) or options.checkpoint.flat
