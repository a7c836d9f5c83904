"""What a rank tells the coordinator of a save, worked out anew only if something has changed."""

from typing import Any, NamedTuple

from dcp_hf.layouts import custom
from dcp_hf.layouts.lora.merging import Merging
from dcp_hf.layouts.outline import Items, Outline
from dcp_hf.planners.collector import uncollected
from dcp_hf.planners.lora.stock import AdapterStock, MergedStock, stocktaker_for
from dcp_hf.planners.offers import Draw, Inventory
from dcp_hf.planners.stocktaking import Stocktaker
from dcp_hf.storage.options import world_size
from dcp_hf.storage.saving.recent import Recent
from dcp_hf.storage.saving.samples import Samples, keys_of, take_samples
from dcp_hf.storage.saving.template import Template
from dcp_hf.storage.wire import packed


class Bid(NamedTuple):
    host: str
    page: int
    # Of the options that all ranks must share.
    digest: bytes
    # Compressed, since the coordinator receives one from every rank. Replicas' are equal.
    inventory: bytes
    samples: Samples = Samples()
    # Equal for ranks that see the same local folders, which containers on one host need not.
    view: tuple[str, ...] = ()


class Taken(NamedTuple):
    digest: bytes
    inventory: Inventory
    packed: bytes
    draws: list[Draw]


# With each draw as its target's place in the outline and its other fields, and its replicas' key.
TAKEN = Recent[tuple[Taken, list[tuple[int, Any]], list[int]]]()


class Bidder:
    """Serves one save on one rank."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._stocktaker: Stocktaker | AdapterStock | MergedStock | None = None
        # Empty if this is the only rank, and so has no replicas.
        self._keys: list[int] = []

    @property
    def merging(self) -> Merging | None:
        return self._stocktaker.merging if isinstance(self._stocktaker, MergedStock) else None

    @uncollected()
    def take(self, items: Items) -> Taken:
        template, options = self._template, self._template.options
        # Nothing shows whether a function still gives the same answers.
        functions = options.get("rename"), custom.resolve(options.get("layout"))
        settled = template.fingerprint and not any(map(callable, functions))
        outline = Outline(items, options.get("model")) if settled else None
        key = outline and (template.fingerprint, world_size(), outline.form)
        if outline and (kept := TAKEN.find(key)):
            taken, draws, self._keys = kept
            return taken._replace(draws=[Draw(outline.leaves[at], *rest) for at, rest in draws])

        self._stocktaker = self._stocktaker or stocktaker_for(template.recipe, items)
        inventory, found = self._stocktaker.take(items)
        self._keys = keys_of(inventory) if world_size() > 1 else []
        taken = Taken(template.digest, inventory, packed(inventory), found)
        if outline and template.fully_stamped and isinstance(self._stocktaker, Stocktaker):
            places = outline.places(draw.target for draw in found)
            if places is not None:
                draws = [(at, draw[1:]) for at, draw in zip(places, found, strict=True)]
                TAKEN.keep(key, (taken._replace(draws=[]), draws, self._keys))
        return taken

    def samples(self, inventory: Inventory, draws: list[Draw]) -> Samples:
        """Samples the values of what `take` last gave. Unlike a plan, samples are never kept."""
        return take_samples(inventory, self._keys, draws, self.merging)
