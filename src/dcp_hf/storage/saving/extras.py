"""Settles the offers that a save takes only on evidence: extra rows, and MTP's duplicates.

The evidence lies in tokenizers and in the source's tensors, which planning does not read.
"""

from collections.abc import Set

from dcp_hf.planners.blueprint import Survey
from dcp_hf.planners.globs import matches
from dcp_hf.planners.offers import Inventory
from dcp_hf.planners.vocabulary import Inventories
from dcp_hf.storage.mtp_copies import own_copies
from dcp_hf.storage.saving.template import Template
from dcp_hf.storage.stores.store import Store
from dcp_hf.storage.tokenizer import tokenizer_size


def tokenizer_sizes(template: Template, destination: Store | None = None) -> list[int]:
    """Returns the sizes of the source's tokenizer and of one that the destination holds."""
    sizes = [tokenizer_size(template.side_bytes)]
    if destination:
        with destination.explained():
            held = {name for name, entry in destination.list().items() if entry.size}
            sizes.append(tokenizer_size(lambda n: destination.read(n) if n in held else None))
    return sizes


def without_own_copies(template: Template, inventories: Inventories) -> Inventories:
    """Withdraws the live embedding and head from MTP layers that are carried with their own."""
    recipe = template.recipe
    if recipe.lora.alone or not recipe.source:
        return inventories
    blueprint = recipe.blueprint(Survey.union([inventory.survey for inventory, _ in inventories]))
    naming = blueprint.mtp
    live = {
        name for layer in range(blueprint.survey.mtp_layers) for name in naming.copies_in(layer)
    }
    copies = [
        name
        for found in blueprint.copies.values()
        for name, required in found
        if not (required or name in live or matches(name, recipe.drop))
        if any(name in inventory.tensors for inventory, _ in inventories)
    ]
    source = template.weights() if copies else None
    if source is None or not (own := own_copies(source, naming, copies)):
        return inventories
    return [(_withdrawn(inventory, own), ranks) for inventory, ranks in inventories]


def _withdrawn(inventory: Inventory, names: Set[str]) -> Inventory:
    gone = names - {offer.name for offer in inventory.offers if not offer.spare}
    offers = [o._replace(part="omitted") if o.name in gone else o for o in inventory.offers]
    return inventory._replace(
        tensors={name: info for name, info in inventory.tensors.items() if name not in gone},
        offers=offers,
        extra=[number for number in inventory.extra if offers[number].name not in gone],
    )
