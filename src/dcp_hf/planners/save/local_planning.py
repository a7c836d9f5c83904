"""Goes through a rank's state dict for a save."""

from collections.abc import Sequence

from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.layouts.megatron.rules import rule_for
from dcp_hf.layouts.transformers.layout import unwrapped
from dcp_hf.names import matches
from dcp_hf.planners.as_stored import as_stored
from dcp_hf.planners.save.local_plan import LocalPlanBuilder, LocalSavePlan
from dcp_hf.planners.save.non_weights import NOT_WEIGHTS, optimizer_state, training_state
from dcp_hf.planners.save.output import SaveOptions, StateDictSummary
from dcp_hf.planners.save.quantized_local import offer_engine, offer_pair, offer_stored
from dcp_hf.quant.schemes import weights_among
from dcp_hf.state_dict.detect import Detector, Group, renamed
from dcp_hf.state_dict.megatron import MegatronWeight
from dcp_hf.state_dict.values import Path, Resolved, is_megatron
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.fp8_pairs import pairs_in
from dcp_hf.tensors.local import LocalTensor, LocalTensors


class Stocktaker:
    """Serves one save on one rank."""

    def __init__(self, recipe: SaveOptions, items: Sequence[tuple[Path, object]]) -> None:
        self._output = recipe.output(_survey(recipe, items))
        self._detector = Detector(
            self._output, model=recipe.model, rename=recipe.rename, layout=recipe.layout
        )

    def take(
        self, items: Sequence[tuple[Path, object]]
    ) -> tuple[LocalSavePlan, list[Copy], LocalTensors]:
        """This rank's offers, and a copy for each. Raises with every offender."""
        ledger = LocalPlanBuilder(self._output)
        recipe, stored = self._output.recipe, self._output.names
        plain = [(path, value) for path, value in items if not is_megatron(value)]
        named = [((*path[:-1], self._detector.rename(path[-1])), value) for path, value in plain]
        state = () if recipe.layout == "plain" else training_state(named, items, stored)
        for name in (*optimizer_state(items), *state):
            if not any(matches(each, recipe.drop) for each in (name, name.rpartition(".")[2])):
                ledger.problems.add(NOT_WEIGHTS, name)
        ledger.problems.raise_any()
        for group in self._detector.groups(items):
            _add(ledger, group)
        ledger.problems.raise_any()
        return ledger.local_plan, ledger.copies, ledger.tensors


def _add(ledger: LocalPlanBuilder, group: Group) -> None:
    for name in group.others:
        ledger.problems.add(NOT_WEIGHTS, f"{name} (not a tensor)")
    recipe, layout, taken = ledger.recipe, group.layout, set[LocalTensor]()
    if not recipe.verbatim:
        for pair in pairs_in(group.local_tensors, ledger.output.names):
            if offer_pair(ledger, layout, pair):
                taken.update(pair.qdata, pair.scales)
    local_tensors = [local for local in group.local_tensors if local not in taken]
    stored = (
        as_stored(recipe.source, layout, local_tensors, (), ledger.problems)
        if recipe.source
        else {}
    )
    for local in local_tensors:
        for shard in local.shards:
            if shard.name in stored:
                offer_stored(ledger, local, shard, *stored[shard.name])
            elif shard.name and (binding := ledger.bind(layout, shard.name, shard)):
                ledger.offer(local, shard, binding, local.tensor.dtype)
                offer_engine(ledger, local, shard, binding)


def _survey(recipe: SaveOptions, items: Sequence[tuple[Path, object]]) -> StateDictSummary:
    weights = {id(v.model_settings): v for _, v in items if isinstance(v, MegatronWeight)}
    model_settings = [each.model_settings.refreshed(each.model) for each in weights.values()]
    model_settings += [
        v.model_settings for _, v in items if isinstance(v, Resolved) and v.model_settings
    ]
    model_settings += [] if recipe.model is None else [MegatronSettings.of(recipe.model)]
    tied = model_settings[0].tied if model_settings else None
    if recipe.layout == "megatron" or any(is_megatron(value) for _, value in items):
        places = (found[1] for path, _ in items if (found := rule_for(path[-1])))
        held = max((1 + (p.layer or 0) for p in places if p.stack == "mtp"), default=0)
        # By identity first, since every value of one model has the same object.
        distinct = tuple(dict.fromkeys({id(each): each for each in model_settings}.values()))
        return StateDictSummary(
            True, tied, [], model_settings[0].mtp_layers if model_settings else held, distinct
        )
    keys = [unwrapped(renamed(recipe.rename, path[-1])) for path, _ in items]
    return StateDictSummary(False, None, weights_among(keys))
