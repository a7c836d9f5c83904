"""Megatron's rules, applied to one checkpoint."""

from collections.abc import Iterator, Set

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error, listing
from dcp_hf.families import FAMILIES, Place, architecture_of
from dcp_hf.layouts.layout import Binding, PlainLayout
from dcp_hf.layouts.megatron.rules import rule_for
from dcp_hf.layouts.megatron.traits import Traits
from dcp_hf.pieces import Expr

_EMBEDDING = "embedding.word_embeddings.weight"
_FINAL_NORM = "decoder.final_layernorm.weight"
_HEAD = "output_layer.weight"
_GPT_MODULES = ("embedding.", "decoder.", "mtp.", "output_layer.")


class MegatronLayout(PlainLayout):
    """Without `traits`, the model is taken to follow `config.json`.

    A name that no rule covers, such as an added head's, is looked up as it is.
    """

    complete = True

    def __init__(self, catalog: Catalog, traits: Traits | None) -> None:
        super().__init__(catalog)
        architecture = architecture_of(catalog)
        if architecture is None:
            found = catalog.config.get("model_type")
            raise Error(
                f"config.json gives the model_type {found!r}, but Megatron models are mapped "
                f"only for {', '.join(FAMILIES)}."
                if found
                else "A Megatron model needs the checkpoint's config.json, with its model_type and "
                "head counts: put it beside the weights, or give HFWriter a source or a config."
            )
        self._architecture, self._traits = architecture, traits
        contradictions = [
            f"{field} is {value}, but config.json gives {expected}"
            for field, size, value in (traits.sizes if traits else ())
            if (expected := getattr(architecture.sizes, size, "none")) != value
        ]
        if contradictions:
            heading = "The model contradicts the checkpoint. Build it with the checkpoint's sizes:"
            raise Error(listing(heading, contradictions))

    def bind(self, name: str) -> Binding | None:
        architecture, found = self._architecture, rule_for(name)
        if found is None:
            return super().bind(name)
        rule, place = found
        if not all(role in architecture.family.roles for role in rule.roles):
            return None
        try:
            parts = [architecture.tensor(role, place) for role in rule.roles]
            expr = rule.arrange(architecture.sizes, *parts)
        except (ValueError, AttributeError) as misfit:
            raise Error(
                f"{name} does not fit the {architecture.family.name} model that config.json "
                f"describes ({misfit}): build the model with the checkpoint's sizes."
            ) from None
        # What follows the last layer (MTP) has a layer's names, but is not one.
        beyond = place.layer is not None and place.layer >= architecture.sizes.layers
        if beyond and any(source.name in self.catalog.names for source in expr.sources()):
            raise Error(
                f"The model has a layer {place.layer}, but config.json gives "
                f"{architecture.sizes.layers} layers: build it with the checkpoint's sizes."
            )
        centred = self._traits and self._traits.zero_centred_norms
        shift = -1.0 if centred and rule.norm and place.param == "weight" else 0.0
        return Binding(expr, shift, rule.padded)

    def own_name(self, name: str) -> str | None:
        return None if name.startswith(_GPT_MODULES) else name

    def optional(self, name: str) -> bool:
        return self._architecture.optional(name)

    def ties(self, names: Set[str]) -> Iterator[tuple[str, Expr, Expr]]:
        # A last stage with no head of its own computes logits with the embedding.
        architecture = self._architecture
        if architecture.tied and {_EMBEDDING, _FINAL_NORM} <= names and _HEAD not in names:
            embedding, head = (architecture.tensor(role, Place()) for role in ("embedding", "head"))
            yield _EMBEDDING, embedding, head

    def abandoned(self, names: Set[str], used: Set[str]) -> Iterator[str]:
        # Every rank of a stage holds a share of all its layers' tensors, experts apart.
        architecture = self._architecture
        places = [found[1] for name in names if (found := rule_for(name))]
        held = {place.layer for place in places if place.layer is not None}
        last_stage = _FINAL_NORM in names
        layers = self._traits.layers if self._traits else None
        if layers is None and last_stage and held:
            layers = max(held) + 1
        for name in self.catalog.names:
            if name in used:
                continue
            layer = architecture.layer_of(name)
            if layer is None:
                if last_stage and name == architecture.name("head", Place()):
                    yield name
            elif (layers is not None and layer >= layers) or (
                layer in held and ".experts." not in name
            ):
                yield name
