"""What a rank tells the coordinator of a save, worked out anew only if something has changed."""

from typing import NamedTuple

from dcp_hf.engine.samples import Samples, keys_of, take_samples
from dcp_hf.layouts import custom
from dcp_hf.lora.local_plan import AdapterStock, MergedStock, stocktaker_for
from dcp_hf.lora.merging import Merging
from dcp_hf.planners.gc_pause import gc_paused
from dcp_hf.planners.save.local_plan import LocalSavePlan
from dcp_hf.planners.save.local_planning import Stocktaker
from dcp_hf.saving.cache import Recent
from dcp_hf.saving.source import SaveSource
from dcp_hf.state_dict.signature import Items, Signature
from dcp_hf.storage.options import world_size
from dcp_hf.storage.wire import packed
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors


class Bid(NamedTuple):
    host: str
    page: int
    # Of the options that all ranks must share.
    digest: bytes
    # Compressed, since the coordinator receives one from every rank. Replicas' are equal.
    local_plan: bytes
    samples: Samples = Samples()
    # Equal for ranks that see the same local folders, which containers on one host need not.
    view: tuple[str, ...] = ()


class Taken(NamedTuple):
    digest: bytes
    local_plan: LocalSavePlan
    packed: bytes
    copies: list[Copy]


# With the place of each of its tensors in the state dict's signature, and its replicas' keys.
TAKEN = Recent[tuple[Taken, list[int], list[int]]]()


class Bidder:
    """Serves one save on one rank."""

    def __init__(self, template: SaveSource) -> None:
        self._template = template
        self._stocktaker: Stocktaker | AdapterStock | MergedStock | None = None
        # Empty if this is the only rank, and so has no replicas.
        self._keys: list[int] = []

    @property
    def merging(self) -> Merging | None:
        return self._stocktaker.merging if isinstance(self._stocktaker, MergedStock) else None

    @gc_paused()
    def take(self, items: Items) -> tuple[Taken, LocalTensors]:
        template, options = self._template, self._template.options
        # Nothing shows whether a function still gives the same answers.
        functions = options.get("rename"), custom.resolve(options.get("layout"))
        settled = template.fingerprint and not any(map(callable, functions))
        outline = Signature(items, options.get("model")) if settled else None
        key = outline and (template.fingerprint, world_size(), outline.form)
        if outline and (kept := TAKEN.find(key)):
            taken, kept_places, self._keys = kept
            return taken, outline.tensors_at(kept_places)

        self._stocktaker = self._stocktaker or stocktaker_for(template.recipe, items)
        local_plan, copies, tensors = self._stocktaker.take(items)
        self._keys = keys_of(local_plan) if world_size() > 1 else []
        taken = Taken(template.digest, local_plan, packed(local_plan), copies)
        reusable = template.fully_stamped and isinstance(self._stocktaker, Stocktaker)
        if outline and reusable and (places := outline.places(tensors)) is not None:
            TAKEN.keep(key, (taken, places, self._keys))
        return taken, tensors

    def samples(
        self, local_plan: LocalSavePlan, copies: list[Copy], tensors: LocalTensors
    ) -> Samples:
        """Samples the values of what `take` last gave. Unlike a plan, samples are never kept."""
        factors = self.merging.local_factors() if self.merging else ()
        return take_samples(local_plan, self._keys, copies, tensors, factors)
