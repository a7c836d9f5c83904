"""What a save is asked to do about adapters, and what each rank tells the coordinator of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dcp_hf.errors import Error
from dcp_hf.lora.layout import Entry
from dcp_hf.lora.live import Live
from dcp_hf.lora.merging import Needs
from dcp_hf.planners.save.regions import LocalPlans, LocalSavePlan


class LoraOptions(NamedTuple):
    adapter: str | None = None
    merge: bool = False
    live: Live = Live()
    # The fields of the adapter's config that the writer was given.
    given: Mapping[str, Any] = {}
    # What the adapter's config is to call its base checkpoint.
    base: str | None = None
    # That checkpoint's vocab_size, if it is known although the save has no source.
    base_rows: int | None = None

    @property
    def alone(self) -> bool:
        """Whether the folder is to hold an adapter, and not a model."""
        return self.adapter is not None and not self.merge


class Summary(NamedTuple):
    megatron: bool
    entries: list[Entry]
    # The modules of which the adapter has a whole copy.
    copies: list[str]
    # The names of the model's other adapters.
    others: list[str]
    # The numbers of the Megatron layers that the rank has, adapted or not.
    layers: list[int]
    needs: Needs = Needs({}, {})


@dataclass(frozen=True)
class LoraLocalPlan(LocalSavePlan):
    """A `LoraLocalPlan` is a rank's local plan, with a summary of its adapter."""

    lora: Summary = field(kw_only=True)


def summaries_in(local_plans: LocalPlans) -> list[tuple[Summary, Sequence[int]]]:
    """Returns each distinct summary with the ranks that have it."""
    return [(plan.lora, ranks) for plan, ranks in local_plans if isinstance(plan, LoraLocalPlan)]


def check_alone(**options: object) -> None:
    """Refuses options that have no meaning in a load or a save of an adapter by itself."""
    if given := [name for name, value in options.items() if value]:
        raise Error(f"An adapter by itself is in PEFT's format: leave out {' and '.join(given)}.")


def check_found(adapter: str | None, summaries: Iterable[Summary]) -> None:
    summaries = list(summaries)
    if any(each.entries or each.copies or each.needs.held for each in summaries):
        return
    others = sorted({name for each in summaries for name in each.others})
    remedy = f"name one of {others}" if others else "pass the wrapped model's whole state dict"
    named = f" {adapter!r}" if adapter else ""
    raise Error(f"No rank's state dict has a LoRA adapter{named}: {remedy}.")
