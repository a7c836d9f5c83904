"""Goes through a rank's state dict for a save."""

from collections.abc import Sequence

from dcp_hf.layouts.detect import Detector, Group, Path
from dcp_hf.layouts.megatron.leaves import MegatronWeight
from dcp_hf.layouts.megatron.rules import rule_for
from dcp_hf.layouts.megatron.traits import Traits
from dcp_hf.layouts.pairs import pairs_in
from dcp_hf.layouts.renaming import renamed
from dcp_hf.layouts.resolved import Resolved, is_megatron
from dcp_hf.layouts.targets import Target
from dcp_hf.layouts.transformers.layout import unwrapped
from dcp_hf.planners.as_stored import as_stored
from dcp_hf.planners.blueprint import Recipe, Survey
from dcp_hf.planners.coded_offers import offer_engine, offer_pair, offer_stored
from dcp_hf.planners.globs import matches
from dcp_hf.planners.non_weights import NOT_WEIGHTS, optimizer_state, training_state
from dcp_hf.planners.offers import Draw, Inventory, Ledger
from dcp_hf.quant.schemes import weights_among


class Stocktaker:
    """Serves one save on one rank."""

    def __init__(self, recipe: Recipe, items: Sequence[tuple[Path, object]]) -> None:
        self._blueprint = recipe.blueprint(_survey(recipe, items))
        self._detector = Detector(
            self._blueprint, model=recipe.model, rename=recipe.rename, layout=recipe.layout
        )

    def take(self, items: Sequence[tuple[Path, object]]) -> tuple[Inventory, list[Draw]]:
        """This rank's offers, and a draw for each. Raises with every offender."""
        ledger = Ledger(self._blueprint)
        recipe, stored = self._blueprint.recipe, self._blueprint.names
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
        return ledger.inventory, ledger.draws


def _add(ledger: Ledger, group: Group) -> None:
    for name in group.others:
        ledger.problems.add(NOT_WEIGHTS, f"{name} (not a tensor)")
    recipe, layout, taken = ledger.recipe, group.layout, set[Target]()
    if not recipe.verbatim:
        for pair in pairs_in(group.targets, ledger.blueprint.names):
            if offer_pair(ledger, layout, pair):
                taken.update(pair.codes, pair.scales)
    targets = [target for target in group.targets if target not in taken]
    stored = as_stored(recipe.source, layout, targets, (), ledger.problems) if recipe.source else {}
    for target in targets:
        for shard in target.shards:
            if shard.name in stored:
                offer_stored(ledger, target, shard, *stored[shard.name])
            elif shard.name and (binding := ledger.bind(layout, shard.name, shard)):
                ledger.offer(target, shard, binding, target.tensor.dtype)
                offer_engine(ledger, target, shard, binding)


def _survey(recipe: Recipe, items: Sequence[tuple[Path, object]]) -> Survey:
    weights = {id(v.traits): v for _, v in items if isinstance(v, MegatronWeight)}
    traits = [each.traits.refreshed(each.model) for each in weights.values()]
    traits += [v.traits for _, v in items if isinstance(v, Resolved) and v.traits]
    traits += [] if recipe.model is None else [Traits.of(recipe.model)]
    tied = traits[0].tied if traits else None
    if recipe.layout == "megatron" or any(is_megatron(value) for _, value in items):
        places = (found[1] for path, _ in items if (found := rule_for(path[-1])))
        held = max((1 + (p.layer or 0) for p in places if p.stack == "mtp"), default=0)
        # By identity first, since every value of one model has the same object.
        distinct = tuple(dict.fromkeys({id(each): each for each in traits}.values()))
        return Survey(True, tied, [], traits[0].mtp_layers if traits else held, distinct)
    keys = [unwrapped(renamed(recipe.rename, path[-1])) for path, _ in items]
    return Survey(False, None, weights_among(keys))
