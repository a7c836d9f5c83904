"""One rank's side of a save: which parts of which stored tensors its memory can supply."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import torch

from dcp_hf.catalog import FLOATS, TensorInfo, dtype_name
from dcp_hf.errors import Problems, listing
from dcp_hf.layouts.detect import Detector, Group, Path
from dcp_hf.layouts.layout import Binding, Layout
from dcp_hf.layouts.megatron.leaves import MegatronWeight
from dcp_hf.layouts.megatron.traits import Traits
from dcp_hf.layouts.pairs import Pair, engine_cells, pairs_in
from dcp_hf.layouts.resolved import Resolved, is_megatron
from dcp_hf.layouts.targets import Shard, Target
from dcp_hf.layouts.transformers.layout import unwrapped
from dcp_hf.pieces import Stored, View, Window
from dcp_hf.planners.as_stored import as_stored
from dcp_hf.planners.blueprint import Blueprint, Recipe, Survey
from dcp_hf.planners.fp8_fills import likeliest_cells
from dcp_hf.planners.fp8_offers import dequantising, outgoing, scale_windows
from dcp_hf.planners.plan import matches
from dcp_hf.quant.encoding import Form
from dcp_hf.quant.schemes import weight_of
from dcp_hf.quant.weights import BLOCK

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


Part = Literal["", "codes", "scale", "stored"]


class Offer(NamedTuple):
    """The elements `view` of the stored tensor `name`, from the model's tensor `origin`."""

    name: str
    origin: str
    view: View
    # A duplicate, for use only if no rank holds the tensor itself.
    spare: bool = False
    # Set if `view` is not of the values: it is of their FP8 codes or scales, or else of one of the
    # source's own codes and scales, which `name` then is.
    part: Part = ""


class Draw(NamedTuple):
    """Where an offer's values are. `window` is flat, and `shift` is added on the way out."""

    target: Target
    slot: int
    window: Window
    shift: float
    # For FP8 scales, the form in which they are saved.
    scales: Form | None = None


class Inventory(NamedTuple):
    """What a rank tells the coordinator. The dtypes are the model's."""

    survey: Survey
    tensors: dict[str, TensorInfo]
    offers: list[Offer]
    dropped: list[str]
    # The weights that it holds quantised, with the form in which their codes would be saved; None
    # for one that it holds as the source's own tensors, which are in `stored`.
    coded: dict[str, Form | None]
    stored: dict[str, TensorInfo]
    # The weights that it holds as codes and scales of any kind, and that so have no dtype.
    paired: list[str]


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
        self._inventory = Inventory(self._blueprint.survey, {}, [], [], {}, {}, [])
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
        recipe, layout, taken = self._recipe, group.layout, set[Target]()
        # With nothing to say what they should become, codes and scales are tensors like any other.
        asked = recipe.source or recipe.dtype or recipe.quantize
        paired = asked or (recipe.config and recipe.layout != "plain")
        for pair in pairs_in(group.targets, self._blueprint.names) if paired else ():
            if self._add_pair(layout, pair):
                taken.update(pair.codes, pair.scales)
        targets = [target for target in group.targets if target not in taken]
        stored = (
            as_stored(recipe.source, layout, targets, (), self._problems) if recipe.source else {}
        )
        for target in targets:
            for shard in target.shards:
                if shard.name in stored:
                    self._add_verbatim(target, shard, *stored[shard.name])
                elif shard.name and (binding := self._bind(layout, shard.name, shard)):
                    self._offer(target, shard, binding, target.tensor.dtype)
                    self._add_engine(target, shard, binding)

    def _add_pair(self, layout: Layout, pair: Pair) -> bool:
        """False if the scales are no grid over the weight."""
        source, whole = self._recipe.source, pair.codes[0].shards[0]
        if (binding := self._bind(layout, pair.name, whole)) is None:
            return True
        first = next(binding.expr.sources())
        if (cell := pair.cell(likeliest_cells(source, first) if source else ())) is None:
            return False
        for stored in binding.expr.sources():
            self._declare_paired(stored)
        for target in dequantising(pair, cell):
            self._offer(target, target.shards[0], binding, torch.bfloat16)
        held = Form(cell, pair.codes[0].tensor.dtype, pair.scales[0].tensor.dtype, exponents=True)
        codes = [(target, target.shards[0]) for target in pair.codes]
        scales = [(each.tensor, each.cell_windows(cell, pair.shape)) for each in pair.held_scales]
        self._offer_coded(pair.name, binding, held, codes, scales)
        return True

    def _add_engine(self, target: Target, shard: Shard, binding: Binding) -> None:
        if scaled := target.staging and target.staging.scaled:
            held = Form(BLOCK, scaled.codes.dtype, scaled.scales.dtype, scaled.makes_exponents)
            codes = [(Target(target.label, scaled.codes, []), shard)]
            scales = [(scaled.scales, engine_cells(target, shard) or [])]
            self._offer_coded(str(shard.name), binding, held, codes, scales)

    def _offer_coded(
        self,
        origin: str,
        binding: Binding,
        held: Form,
        codes: list[tuple[Target, Shard]],
        scales: Sequence[tuple[torch.Tensor, Iterable[Window]]],
    ) -> None:
        """The coordinator takes these offers if all ranks' together make up both tensors."""
        expr, forms = binding.expr, {}
        for stored in expr.sources():
            declared = stored.name in self._inventory.tensors
            if declared and (form := outgoing(self._recipe, stored, held)):
                forms[stored.name] = self._inventory.coded[stored.name] = form
        if binding.shift:
            return
        for target, shard in codes:
            for source, window in (piece for each in shard.windows for piece in expr.pieces(each)):
                if source and source.name in forms:
                    draw = Draw(target, 0, window.flat(source.shape), 0.0)
                    self._post(source.name, origin, draw, part="codes")
        for tensor, windows in scales:
            for source, flat in scale_windows(expr, windows, forms):
                draw = Draw(Target(origin, tensor, []), 0, flat, 0.0, forms[source.name])
                self._post(source.name, origin, draw, part="scale")

    def _add_verbatim(self, target: Target, shard: Shard, name: str, weight: str | None) -> None:
        source = self._recipe.source
        assert source is not None
        if weight and not self._declare_paired(Stored(weight, source.info(weight).shape)):
            return
        (shape, dtype), held = source.stored.info(name), target.tensor.dtype
        if shard.shape != shape or (held != dtype and not {held, dtype} <= set(FLOATS)):
            found = f"{dtype_name(held)} of {shard.shape}, not {dtype_name(dtype)} of {shape}"
            self._problems.add(_MISSHAPEN, f"{shard.name} is {found}")
            return
        self._inventory.coded.update({weight: None} if weight else {})
        self._inventory.stored[name] = TensorInfo(shape, held)
        for window in shard.windows:
            draw = Draw(target, shard.slot, window.flat(shape), 0.0)
            self._post(name, str(shard.name), draw, part="stored")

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

    def _offer(self, target: Target, shard: Shard, binding: Binding, dtype: torch.dtype) -> None:
        expr = binding.expr
        if not shard.windows:
            # An empty tensor has no pieces, and must be stored all the same.
            for stored in expr.sources():
                self._declare(stored, dtype)
        for source, window in (piece for each in shard.windows for piece in expr.pieces(each)):
            if source is None:
                continue
            draw = Draw(target, shard.slot, window.flat(source.shape), -binding.shift)
            for name, required in (
                (source.name, True),
                *self._blueprint.copies.get(source.name, ()),
            ):
                if self._declare(Stored(name, source.shape), dtype):
                    self._post(name, str(shard.name), draw, spare=not required)

    def _post(
        self, name: str, origin: str, draw: Draw, *, spare: bool = False, part: Part = ""
    ) -> None:
        flat = draw.window
        view = View(flat.start[0], tuple((axis.size, axis.step) for axis in flat.axes)).merged()
        offer = Offer(name, origin, view, spare, part)
        self._seen[offer] += 1
        # Two values under one name are not known to be equal, as replicas are.
        if (count := self._seen[offer]) > 1:
            offer = offer._replace(origin=f"{origin} (value {count})")
        self._inventory.offers.append(offer)
        self._draws.append(draw)

    def _declare(self, stored: Stored, dtype: torch.dtype) -> bool:
        if self._drops(stored.name):
            return False
        info = TensorInfo(stored.shape, dtype)
        if self._inventory.tensors.setdefault(stored.name, info) != info:
            self._problems.add(INCONSISTENT, stored.name)
        return True

    def _declare_paired(self, stored: Stored) -> bool:
        if declared := self._declare(stored, torch.bfloat16):
            self._inventory.paired.append(stored.name)
        return declared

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
    keys = [unwrapped(str(rename(path[-1]))) for path, _ in items]
    # Codes and scales stand for their weight. In any other dict, such a name is a tensor's own.
    known, coded = set(keys), recipe.source and recipe.source.encoded
    weights = (
        weight if coded or weight in known else key for key in keys for weight in [weight_of(key)]
    )
    return Survey(False, None, list(dict.fromkeys(weights)))
