"""One rank's side of a save: which parts of which stored tensors its memory can supply."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dcp_hf.catalog import TensorInfo
from dcp_hf.errors import Problems, listing
from dcp_hf.layouts.detect import Detector, Group, Path
from dcp_hf.layouts.layout import Binding, Layout
from dcp_hf.layouts.megatron.leaves import MegatronWeight
from dcp_hf.layouts.megatron.traits import Traits
from dcp_hf.layouts.resolved import Resolved, is_megatron
from dcp_hf.layouts.targets import Shard, Target
from dcp_hf.layouts.transformers.layout import unwrapped
from dcp_hf.pieces import Stored, View, Window
from dcp_hf.planners.blueprint import Blueprint, Recipe, Survey
from dcp_hf.planners.plan import matches

# What torch's and Megatron's optimizers call their state.
_OPTIMIZER = {"exp_avg", "exp_avg_sq", "momentum_buffer", "fp32_param", "param_groups"}
_NOT_WEIGHTS = (
    "A Hugging Face folder holds a model's weights and nothing else. Optimizer state, schedulers "
    "and counters belong in an ordinary DCP checkpoint beside it, as in dcp.save(training_state, "
    "checkpoint_id=other_folder). Leave these out:"
)
_UNMAPPED = (
    "No rule gives these a Hugging Face name in this family. Check that the source or config is "
    "this model's, or leave them out with HFSavePlanner(drop=[...]):"
)
_MISSHAPEN = (
    "Sizes differ from those that the source and config.json give. If the model was resized, say "
    'so, as in HFWriter(config={"vocab_size": ...}); rows that are only padding are trimmed by '
    "planner=HFSavePlanner():"
)
_TRIMMED = (
    "Rows beyond vocab_size are taken for padding, and not saved. If they are added tokens, pass "
    'HFWriter(config={"vocab_size": ...}):'
)
INCONSISTENT = (
    "These tensors are held in more than one shape or dtype. Give every rank the same model, and "
    "pass sharded weights as DTensors or through dcp_hf.megatron.state_dict:"
)


class Offer(NamedTuple):
    """The elements `view` of the stored tensor `name`, from the model's tensor `origin`."""

    name: str
    origin: str
    view: View
    # A duplicate, for use only if no rank holds the tensor itself.
    spare: bool = False


class Draw(NamedTuple):
    """Where an offer's values are. `window` is flat, and `shift` is added on the way out."""

    target: Target
    slot: int
    window: Window
    shift: float


class Inventory(NamedTuple):
    """What a rank tells the coordinator. The dtypes are the model's."""

    survey: Survey
    tensors: dict[str, TensorInfo]
    offers: list[Offer]
    dropped: list[str]


class Stocktaker:
    """Serves one save on one rank."""

    def __init__(self, recipe: Recipe, items: Sequence[tuple[Path, object]]) -> None:
        self._recipe = recipe
        self._blueprint = Blueprint(recipe, _survey(recipe, items))
        self._detector = Detector(
            self._blueprint, model=recipe.model, rename=recipe.rename, layout=recipe.layout
        )

    def take(self, items: Sequence[tuple[Path, object]]) -> tuple[Inventory, list[Draw]]:
        """This rank's offers, and a draw for each. Raises with every offender."""
        self._inventory = Inventory(self._blueprint.survey, {}, [], [])
        self._draws: list[Draw] = []
        self._problems, self._seen = Problems(), Counter[Offer]()
        for path, _ in items:
            if not _OPTIMIZER.isdisjoint(".".join(path).split(".")):
                self._problems.add(_NOT_WEIGHTS, ".".join(path))
        self._problems.raise_any()
        for group in self._detector.groups(items):
            self._add(group)
        self._problems.raise_any()
        return self._inventory, self._draws

    def _add(self, group: Group) -> None:
        for name in group.others:
            self._problems.add(_NOT_WEIGHTS, f"{name} (not a tensor)")
        for target in group.targets:
            for shard in target.shards:
                if shard.name and (binding := self._bind(group.layout, shard.name, shard)):
                    self._offer(target, shard, binding)

    def _bind(self, layout: Layout, name: str, shard: Shard) -> Binding | None:
        binding = layout.bind(name)
        if binding is None:
            if own := layout.own_name(name):
                return Binding(Stored(own, shard.shape))
            if not self._drops(name):
                self._problems.add(_UNMAPPED, name)
            return None
        expr = binding.expr
        if expr.shape == shard.shape:
            return binding
        grown = expr.shape[1:] == shard.shape[1:] and expr.shape[:1] < shard.shape[:1]
        if grown and binding.padded and (self._recipe.trim or layout.complete):
            if not layout.complete:
                warnings.warn(listing(_TRIMMED, [name]), stacklevel=1)
            return binding._replace(expr=expr.padded(shard.shape[0]))
        # No family says what the new config implies. The coordinator's review has the last word.
        if (
            isinstance(expr, Stored)
            and self._blueprint.amended
            and not self._blueprint.architecture
        ):
            return Binding(Stored(expr.name, shard.shape))
        if not all(self._drops(source.name) for source in expr.sources()):
            self._problems.add(_MISSHAPEN, f"{name} is {shard.shape}, not {expr.shape}")
        return None

    def _offer(self, target: Target, shard: Shard, binding: Binding) -> None:
        expr, dtype = binding.expr, target.tensor.dtype
        if not shard.windows:
            # An empty tensor has no pieces, and must be stored all the same.
            for stored in expr.sources():
                self._declare(stored, dtype)
        for source, window in (piece for each in shard.windows for piece in expr.pieces(each)):
            if source is None:
                continue
            flat = window.flat(source.shape)
            view = View(flat.start[0], tuple((axis.size, axis.step) for axis in flat.axes)).merged()
            for name, required in (
                (source.name, True),
                *self._blueprint.copies.get(source.name, ()),
            ):
                if self._declare(Stored(name, source.shape), dtype):
                    offer = Offer(name, str(shard.name), view, not required)
                    self._seen[offer] += 1
                    # Two values under one name are not known to be equal, as replicas are.
                    if (count := self._seen[offer]) > 1:
                        offer = offer._replace(origin=f"{shard.name} (value {count})")
                    self._inventory.offers.append(offer)
                    self._draws.append(Draw(target, shard.slot, flat, -binding.shift))

    def _declare(self, stored: Stored, dtype: torch.dtype) -> bool:
        if self._drops(stored.name):
            return False
        info = TensorInfo(stored.shape, dtype)
        if self._inventory.tensors.setdefault(stored.name, info) != info:
            self._problems.add(INCONSISTENT, stored.name)
        return True

    def _drops(self, name: str) -> bool:
        if dropped := matches(name, self._recipe.drop):
            self._inventory.dropped.append(name)
        return dropped


def _survey(recipe: Recipe, items: Sequence[tuple[Path, object]]) -> Survey:
    traits = [v.traits for _, v in items if isinstance(v, MegatronWeight | Resolved) and v.traits]
    traits += [] if recipe.model is None else [Traits.of(recipe.model)]
    tied = traits[0].tied if traits else None
    if recipe.layout == "megatron" or any(is_megatron(value) for _, value in items):
        return Survey(True, tied, [])
    rename = recipe.rename or str
    return Survey(False, None, [unwrapped(str(rename(path[-1]))) for path, _ in items])
