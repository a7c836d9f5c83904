"""This module applies the table of Megatron's modules to one checkpoint and one model."""

import re
from collections.abc import Iterator, Mapping, Sequence, Set

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error
from dcp_hf.families import Place, require_architecture
from dcp_hf.layouts.layout import Binding, PlainLayout
from dcp_hf.layouts.megatron.agreement import check_agreement
from dcp_hf.layouts.megatron.arrangements import RoleTensors, RowOrder
from dcp_hf.layouts.megatron.experts import ExpertBindings
from dcp_hf.layouts.megatron.layer_kinds import numbered_among_all
from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.layouts.megatron.modules.rule import Rule
from dcp_hf.layouts.megatron.rules import EMBEDDING, FINAL_NORMS, HEAD, rule_for, within_model
from dcp_hf.layouts.megatron.towers import TowerNames
from dcp_hf.pieces import Expr, Shape, Stored

_MEGATRON_MODULES = ("embedding.", "decoder.", "mtp.", "output_layer.", "vision_model.decoder.")
_QKV = re.compile(r"\.([qkv])_proj\.")
# The order of a tensor's rows never changes which stored tensors they come from.
_ANY_ROW_ORDER = RowOrder(False, False, (True, True))


class MegatronLayout(PlainLayout):
    """A `MegatronLayout` maps the global names of a Megatron model to a checkpoint's tensors.

    A name that no rule covers, such as that of an added head, is looked up as it is.

    Args:
        catalog: The checkpoint.
        model_settings: The model's settings. Without them it is assumed to follow `config.json`.
        shapes: The shapes of the model's whole tensors. They tell a classification head from a
            language-model head.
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
        self._architecture = require_architecture(catalog)
        self._model_settings, self._shapes = model_settings, shapes or {}
        self._row_order = model_settings.row_order if model_settings else RowOrder()
        self._towers = TowerNames(self._architecture, catalog.names)
        self._experts = ExpertBindings(catalog.names)
        if model_settings:
            check_agreement(self._architecture, catalog.config, model_settings)

    def bind(self, name: str) -> Binding | None:
        if repeated := self._experts.binding(name):
            return repeated
        if (found := self._rule_for(name)) is None:
            return self._bind_without_rule(name)
        rule, place = found
        if self._is_classification_head(name):
            return Binding(self._classification_head(name, place))
        if (expr := self._arrange(name, rule, place, self._row_order)) is None:
            return None
        # The MTP layers that follow the last layer are named like layers, but are not such.
        layers = self._architecture.sizes.layers
        beyond = place.stack == "decoder" and place.layer is not None and place.layer >= layers
        if beyond and any(source.name in self.catalog.names for source in expr.sources()):
            raise Error(
                f"The model has a layer {place.layer}, but config.json gives {layers} layers: "
                "build it with the checkpoint's sizes."
            )
        shift = self._norm_shift(rule.roles[0]) if rule.is_norm and place.param == "weight" else 0.0
        self._experts.record(name, binding := Binding(expr, shift, rule.padded))
        return binding

    def sources(self, name: str) -> list[str]:
        """Returns the stored tensors that a name may stand for, whatever the model's settings."""
        if repeated := self._experts.sources(name):
            return repeated
        if (found := self._rule_for(name)) is None:
            return list(filter(None, [self._towers.stored_name(name)]))
        rule, place = found
        expr = self._arrange(name, rule, place, _ANY_ROW_ORDER)
        if expr and place.layer is not None and place.layer < self._architecture.sizes.layers:
            # No row order or shift applies to an expert, so this is what `bind` would give.
            self._experts.record(name, Binding(expr))
        names = expr.names() if expr else []
        is_head = within_model(name).startswith("output_layer.")
        return names + [self._architecture.name("score", place)] * is_head

    def own_name(self, name: str) -> str | None:
        is_megatrons = within_model(name).startswith(_MEGATRON_MODULES) or self._rule_for(name)
        return None if is_megatrons else self._towers.stored_name(name) or name

    def optional(self, name: str) -> bool:
        return self._architecture.optional(name)

    def unused_of_partly_loaded(self, unused: Sequence[str]) -> list[str]:
        return self._architecture.unused_of_partly_loaded(unused)

    def ties(self, names: Set[str]) -> Iterator[tuple[str, Expr, Expr]]:
        # A last stage that has no head of its own computes logits with the embedding.
        if not (architecture := self._architecture).tied:
            return
        full_names = {within_model(name): name for name in names}
        if EMBEDDING in full_names and HEAD not in full_names and _has_final_norm(names):
            embedding, head = architecture.tensor("embedding"), architecture.tensor("head")
            yield full_names[EMBEDDING], embedding, head

    def unused_by_all_ranks(self, names: Set[str], used: Set[str]) -> Iterator[str]:
        # Every rank of a stage has a share of all the tensors of its layers, except for experts.
        architecture, own_layers = self._architecture, _layers_of(names)
        if self._model_settings and self._model_settings.hybrid:
            # A stage of such a model may end between a layer's attention and its MLP.
            own_layers = _layers_of({name for name in names if ".mlp." in name})
            own_layers &= _layers_of({name for name in names if "self_attention." in name})
        last_stage = _has_final_norm(names)
        layers = self._model_settings.layers if self._model_settings else None
        numbers = [n for stack, n in own_layers if stack == "decoder" and n is not None]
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
                (place.stack, place.layer) in own_layers and ".experts." not in name
            ):
                yield name

    def _rule_for(self, name: str) -> tuple[Rule, Place] | None:
        """Returns the rule for a name, unless that rule is meant for other families.

        The tensor is then the caller's own, or is in a tower that is transformers' own module.
        """
        if "self_attention_" in name:
            name = numbered_among_all(name, self._architecture)
        if (found := rule_for(name, roles := self._architecture.family.roles)) is None:
            return None
        rule, place = found
        if place.stack == "tower":
            return found if "tower_patches" in roles else None
        if all(role in roles for role in rule.required):
            return found
        is_megatrons = within_model(name).startswith(_MEGATRON_MODULES)
        return found if is_megatrons and not rule.only_with else None

    def _bind_without_rule(self, name: str) -> Binding | None:
        is_megatrons = within_model(name).startswith(_MEGATRON_MODULES)
        stored = None if is_megatrons else self._towers.stored_name(name)
        if stored and "qkv" in stored and name in self._shapes and (part := _QKV.search(name)):
            rows, *others = self._shapes[name]
            fused = Stored(stored, (3 * rows, *others))
            return Binding(fused.narrow(0, "qkv".index(part[1]) * rows, rows))
        if stored and stored not in self.catalog.names and name in self._shapes:
            return Binding(Stored(stored, self._shapes[name]))
        return super().bind(stored or name)

    def _arrange(self, name: str, rule: Rule, place: Place, row_order: RowOrder) -> Expr | None:
        """Returns the rule's tensor, or None if the family lacks one of its roles."""
        try:
            return rule.arrange(RoleTensors(self._architecture, place, row_order), rule.roles)
        except KeyError:
            return None
        except (ValueError, AttributeError) as cause:
            raise Error(
                f"{name} does not fit the {self._architecture.family.name} model that config.json "
                f"describes ({cause}): build the model with the checkpoint's sizes."
            ) from None

    def _norm_shift(self, role: str) -> float:
        """Returns what to add to a stored norm, where only one side is zero-centered."""
        on_disk = self._architecture.family.centred(role)
        if on_disk and self._model_settings is None:
            raise Error(
                "This family's norms are zero-centred, and a raw state dict does not show whether "
                "the model's are. Pass HFLoadPlanner(model=model) or HFSavePlanner(model=model)."
            )
        in_model = self._model_settings.is_zero_centered(role) if self._model_settings else False
        if on_disk and in_model is None:
            raise Error(
                "This family's norms are zero-centred, and the model's are of a class that does "
                "not say whether it computes with 1 + weight: give it a zero_centered_gamma."
            )
        return float(on_disk - bool(in_model))

    def _is_classification_head(self, name: str) -> bool:
        # A language-model head has at least one row for each token.
        shape = within_model(name).startswith("output_layer.") and self._shapes.get(name)
        return bool(shape and shape[0] < self._architecture.sizes.vocab)

    def _classification_head(self, name: str, place: Place) -> Expr:
        stored = self._architecture.name("score", place)
        exists = stored in self.catalog.names
        return Stored(stored, self.catalog.info(stored).shape if exists else self._shapes[name])


def _has_final_norm(names: Set[str]) -> bool:
    return not FINAL_NORMS.isdisjoint(map(within_model, names))


def _layers_of(names: Set[str]) -> set[tuple[str, int | None]]:
    """Returns the stack and the number of each layer that has one of these names."""
    places = (found[1] for name in names if (found := rule_for(name)))
    return {(place.stack, place.layer) for place in places}
