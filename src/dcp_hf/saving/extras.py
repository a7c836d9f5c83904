"""Settles the offers that a save takes only on evidence: extra rows, and MTP's duplicates.

The evidence lies in tokenizers and in the source's tensors, which planning does not read.
"""

from collections.abc import Set

from dcp_hf.engine.ties import distinct_mtp_tensors
from dcp_hf.names import matches
from dcp_hf.planners.save.local_plan import LocalSavePlan
from dcp_hf.planners.save.output import StateDictSummary
from dcp_hf.planners.save.vocabulary import LocalPlans
from dcp_hf.saving.source import SaveSource
from dcp_hf.storage.side_files.tokenizer import tokenizer_size
from dcp_hf.storage.stores.store import Store


def tokenizer_sizes(template: SaveSource, destination: Store | None = None) -> list[int]:
    """Returns the sizes of the source's tokenizer and of one that the destination holds."""
    sizes = [tokenizer_size(template.side_bytes)]
    if destination:
        with destination.explained():
            held = {name for name, entry in destination.list().items() if entry.size}
            sizes.append(tokenizer_size(lambda n: destination.read(n) if n in held else None))
    return sizes


def without_own_copies(template: SaveSource, local_plans: LocalPlans) -> LocalPlans:
    """Withdraws the live embedding and head from MTP layers that are carried with their own."""
    recipe = template.recipe
    if recipe.lora.alone or not recipe.source:
        return local_plans
    output = recipe.output(
        StateDictSummary.union([local_plan.summary for local_plan, _ in local_plans])
    )
    naming = output.mtp
    live = {name for layer in range(output.summary.mtp_layers) for name in naming.copies_in(layer)}
    copies = [
        name
        for found in output.copies.values()
        for name, required in found
        if not (required or name in live or matches(name, recipe.drop))
        if any(name in local_plan.tensors for local_plan, _ in local_plans)
    ]
    source = template.weights() if copies else None
    if source is None or not (own := distinct_mtp_tensors(source, naming, copies)):
        return local_plans
    return [(_withdrawn(local_plan, own), ranks) for local_plan, ranks in local_plans]


def _withdrawn(local_plan: LocalSavePlan, names: Set[str]) -> LocalSavePlan:
    gone = names - {offer.name for offer in local_plan.regions if not offer.spare}
    regions = [o._replace(part="omitted") if o.name in gone else o for o in local_plan.regions]
    return local_plan._replace(
        tensors={name: info for name, info in local_plan.tensors.items() if name not in gone},
        regions=regions,
        extra=[number for number in local_plan.extra if regions[number].name not in gone],
    )
