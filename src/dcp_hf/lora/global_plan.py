"""The coordinator's side of saving an adapter: its tensors, who writes them, and its config."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from dcp_hf.catalog import FLOATS, Catalog
from dcp_hf.errors import Error, listing
from dcp_hf.families import architecture_of
from dcp_hf.lora.describing import describe
from dcp_hf.lora.for_megatron import expert_count
from dcp_hf.lora.peft_file import BY_TOKEN, Part
from dcp_hf.lora.summary import LoraOptions, Summary, check_found, summaries_in
from dcp_hf.planners.save.global_plan import GlobalSavePlan
from dcp_hf.planners.save.options import OutputMetadata, SaveOptions
from dcp_hf.planners.save.regions import LocalPlans
from dcp_hf.planners.save.replicas import ReplicaMap

_PARTIAL = (
    "The ranks have only part of the model, so the adapter would lack the rest. Pass every rank's "
    "whole state dict, with all virtual-pipeline chunks and without no_dist=True. No rank has:"
)
_SHORT = (
    "The model has added tokens, whose rows of these factors would be lost. Pass "
    'HFWriter(source=HFReader(base, config={{"vocab_size": {}}})):'
)


def plan_adapter_save(
    options: SaveOptions,
    lora: LoraOptions,
    local_plans: LocalPlans,
    hosts: Sequence[str],
) -> GlobalSavePlan:
    summaries = [summary for summary, _ in summaries_in(local_plans)]
    check_found(lora.adapter, summaries)
    base, stock = OutputMetadata(options, local_plans[0][0].summary), ReplicaMap(local_plans)
    if any(each.megatron for each in summaries) and (absent := list(_absent(base, summaries))):
        raise Error(listing(_PARTIAL, absent))
    rows = max(each.summary.vocab_size for each, _ in local_plans)
    by_token = (name for name in stock.tensors if BY_TOKEN.search(name))
    if short := [name for name in by_token if stock.tensors[name].shape[0] < rows]:
        raise Error(listing(_SHORT.format(rows), short))
    tensors = {
        name: info._replace(dtype=options.dtype) if options.dtype and info.dtype in FLOATS else info
        for name, info in stock.tensors.items()
    }
    return GlobalSavePlan(
        tensors=tensors,
        chunks=stock.choose_writers({n: info.dtype.itemsize for n, info in tensors.items()}, hosts),
        config=describe(lora, summaries, base),
        carried=[],
        dropped=sorted({name for each, _ in local_plans for name in each.dropped}),
        encodings={},
        quantized_like_source=False,
        single_file=True,
    )


def _absent(base: Catalog, summaries: Sequence[Summary]) -> Iterator[str]:
    """An adapter may leave out any layer, so coverage cannot show that a rank is missing."""
    architecture, experts = architecture_of(base), defaultdict[str, set[int]](set)
    held = {layer for each in summaries for layer in each.layers}
    layers = range(architecture.sizes.layers if architecture else 0)
    yield from (f"layer {layer}" for layer in layers if layer not in held)
    for entry in (entry for each in summaries for entry in each.entries):
        if part := Part.of(entry.target):
            experts[f"{part.experts}.{{}}.{entry.target.rpartition('.')[2]}"].add(part.number)
    for name, numbers in experts.items():
        yield from (name.format(n) for n in range(expert_count(base)) if n not in numbers)
