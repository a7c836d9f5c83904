"""Megatron's rules, applied to one checkpoint."""

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from dcp_hf.catalog import Catalog, Listed
from dcp_hf.errors import Error, listing
from dcp_hf.families import Architecture, Place, architecture_of, registry
from dcp_hf.layouts.layout import Binding, PlainLayout
from dcp_hf.layouts.megatron.arrangements import RoleTensors, RowOrder
from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.layouts.megatron.rules import EMBEDDING, FINAL_NORM, HEAD, Rule, rule_for, within_model
from dcp_hf.layouts.megatron.settings import comparison
from dcp_hf.layouts.megatron.towers import Towers
from dcp_hf.pieces import Expr, Shape, Stored

_OWN_MODULES = ("embedding.", "decoder.", "mtp.", "output_layer.", "vision_model.decoder.")
# Habits change the order of a tensor's rows, and never where they come from.
_ANY_HABITS = RowOrder(False, False, (True, True))


class MegatronLayout(PlainLayout):
    """Without `traits`, the model is taken to follow `config.json`.

    A name that no rule covers, such as an added head's, is looked up as it is. `shapes` are those
    of the model's whole tensors, by which a classifier is told from a language-model head.
    """

    complete = True

    def __init__(
        self,
        catalog: Catalog,
        model_settings: MegatronSettings | None,
        shapes: Mapping[str, Shape] | None = None,
    ) -> None:
        super().__init__(catalog)
        if not catalog.config.get("model_type"):
            raise Error(
                "A Megatron model needs the checkpoint's config.json, with its model_type and "
                "head counts: put it beside the weights, or give HFWriter a source or a config."
            )
        family = registry.family(catalog.config["model_type"])
        self._architecture = Architecture(family, catalog.config, catalog)
        self._model_settings, self._shapes = model_settings, shapes or {}
        self._towers = Towers(self._architecture, catalog.names)
        if model_settings and (
            contradictions := list(_contradictions(self._architecture, model_settings))
        ):
            heading = "The model contradicts the checkpoint. Build it with the checkpoint's sizes:"
            raise Error(listing(heading, contradictions))
        if model_settings and model_settings.compute:
            comparison.check(catalog.config, model_settings.compute)

    def bind(self, name: str) -> Binding | None:
        found = self._rule_for(name)
        if found is None:
            stored = self._towers.stored_name(name)
            if within_model(name).startswith(_OWN_MODULES):
                stored = None
            if stored and stored not in self.catalog.names and name in self._shapes:
                return Binding(Stored(stored, self._shapes[name]))
            return super().bind(stored or name)
        rule, place = found
        if self._classifies(name):
            return Binding(self._score(name, place))
        expr = self._arranged(
            name,
            rule,
            place,
            self._model_settings.row_order if self._model_settings else RowOrder(),
        )
        if expr is None:
            return None
        # What follows the last layer (MTP) has a layer's names, but is not one.
        layers = self._architecture.sizes.layers
        beyond = place.stack == "decoder" and place.layer is not None and place.layer >= layers
        if beyond and any(source.name in self.catalog.names for source in expr.sources()):
            raise Error(
                f"The model has a layer {place.layer}, but config.json gives {layers} layers: "
                "build it with the checkpoint's sizes."
            )
        shift = self._shift(rule.norm) if rule.norm and place.param == "weight" else 0.0
        return Binding(expr, shift, rule.padded)

    def sources(self, name: str) -> list[str]:
        """The stored tensors that a name may stand for, whatever the model's traits and shapes."""
        if (found := self._rule_for(name)) is None:
            return list(filter(None, [self._towers.stored_name(name)]))
        expr = self._arranged(name, *found, _ANY_HABITS)
        names = [source.name for source in expr.sources()] if expr else []
        is_head = within_model(name).startswith("output_layer.")
        return names + [self._architecture.name("score", found[1])] * is_head

    def own_name(self, name: str) -> str | None:
        unmapped = within_model(name).startswith(_OWN_MODULES) or self._rule_for(name)
        return None if unmapped else self._towers.stored_name(name) or name

    def optional(self, name: str) -> bool:
        return self._architecture.optional(name)

    def unfinished(self, unused: Sequence[str]) -> list[str]:
        part_of, left = self._architecture.optional_part, set(unused)
        parts = {name: part for name in unused if (part := part_of(name)) not in (None, name)}
        begun = {part_of(name) for name in self.catalog.names if name not in left} if parts else ()
        return [name for name, part in parts.items() if part in begun]

    def ties(self, names: Set[str]) -> Iterator[tuple[str, Expr, Expr]]:
        # A last stage with no head of its own computes logits with the embedding.
        architecture, own = self._architecture, {within_model(name): name for name in names}
        if architecture.tied and {EMBEDDING, FINAL_NORM} <= own.keys() and HEAD not in own:
            yield own[EMBEDDING], architecture.tensor("embedding"), architecture.tensor("head")

    def abandoned(self, names: Set[str], used: Set[str]) -> Iterator[str]:
        # Every rank of a stage holds a share of all its layers' tensors, experts apart.
        architecture = self._architecture
        places = [found[1] for name in names if (found := rule_for(name))]
        held = {(place.stack, place.layer) for place in places}
        if self._model_settings and self._model_settings.hybrid:
            # Its stages may part between a layer's attention and its MLP.
            mlps = (found[1] for n in names if ".mlp." in n and (found := rule_for(n)))
            mixers = (found[1] for n in names if "self_attention." in n and (found := rule_for(n)))
            held = {(p.stack, p.layer) for p in mlps} & {(p.stack, p.layer) for p in mixers}
        last_stage = FINAL_NORM in map(within_model, names)
        layers = self._model_settings.layers if self._model_settings else None
        numbers = [layer for stack, layer in held if stack == "decoder" and layer is not None]
        if layers is None and last_stage and numbers:
            layers = max(numbers) + 1
        heads = (architecture.name("head"), architecture.name("score")) if last_stage else ()
        for name in self.catalog.names:
            if name in used:
                continue
            place = architecture.place_of(name)
            if place is None or place.layer is None:
                if name in heads:
                    yield name
            elif (place.stack == "decoder" and layers is not None and place.layer >= layers) or (
                (place.stack, place.layer) in held and ".experts." not in name
            ):
                yield name

    def _rule_for(self, name: str) -> tuple[Rule, Place] | None:
        """Where a tower has no roles, it can only be transformers' own."""
        found = rule_for(name)
        built = "tower_patches" in self._architecture.family.roles
        return None if found and found[1].stack == "tower" and not built else found

    def _arranged(self, name: str, rule: Rule, place: Place, row_order: RowOrder) -> Expr | None:
        """None if the family lacks one of the rule's roles."""
        try:
            return rule.arrange(RoleTensors(self._architecture, place, row_order))
        except KeyError:
            return None
        except (ValueError, AttributeError) as misfit:
            raise Error(
                f"{name} does not fit the {self._architecture.family.name} model that config.json "
                f"describes ({misfit}): build the model with the checkpoint's sizes."
            ) from None

    def _shift(self, role: str) -> float:
        stored = self._architecture.family.centred(role)
        if stored and self._model_settings is None:
            raise Error(
                "This family's norms are zero-centred, and a raw state dict does not show whether "
                "the model's are. Pass HFLoadPlanner(model=model) or HFSavePlanner(model=model)."
            )
        live = self._model_settings.centres(role) if self._model_settings else False
        if stored and live is None:
            raise Error(
                "This family's norms are zero-centred, and the model's are of a class that does "
                "not say whether it computes with 1 + weight: give it a zero_centered_gamma."
            )
        return float(stored - bool(live))

    def _classifies(self, name: str) -> bool:
        """A language-model head has a row for each token at least."""
        is_head = within_model(name).startswith("output_layer.") and self._shapes.get(name)
        return bool(is_head and is_head[0] < self._architecture.sizes.vocab)

    def _score(self, name: str, place: Place) -> Expr:
        stored = self._architecture.name("score", place)
        known = stored in self.catalog.names
        return Stored(stored, self.catalog.info(stored).shape if known else self._shapes[name])


def config_for_model(
    config: Mapping[str, Any], models: Sequence[MegatronSettings], stated: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the config with the settings that the model's stages compute with.

    Raises if config.json cannot express them, or if the caller's `stated` fields contradict them.
    """
    architecture = architecture_of(Listed({}, config))
    # Other sizes mean another model, which `MegatronLayout` reports in better words.
    if architecture is None or any(any(_contradictions(architecture, each)) for each in models):
        return dict(config)
    settings = dict.fromkeys(each.compute for each in models if each.compute)
    return comparison.describe_model(config, list(settings), stated)


def _contradictions(architecture: Architecture, model_settings: MegatronSettings) -> Iterator[str]:
    sizes = architecture.sizes
    for field, size, value in model_settings.sizes:
        if (expected := getattr(sizes, size, "none")) != value:
            yield f"{field} is {value}, but config.json gives {expected}"
    if model_settings.rotary_interleaved not in (None, wanted := bool(sizes.rope_interleaved)):
        yield f"rotary_interleaved is {not wanted}, but this family's weights need {wanted}"
    if model_settings.mtp_layers > 1 and not architecture.mtp.trailing:
        count = model_settings.mtp_layers
        yield f"mtp_num_layers is {count}, but the files have one MTP projection"
