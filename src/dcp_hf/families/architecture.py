"""This module applies a family to one checkpoint: from a role to a name and shape, and back."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property

from dcp_hf import model_config
from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error
from dcp_hf.families import registry
from dcp_hf.families.family import EXPERT_MLP, Family, Prefixes, RoleKind, Weight
from dcp_hf.families.mtp import MTP_PREFIX, MtpNames
from dcp_hf.families.places import NameParser, Place
from dcp_hf.model_config import Config, Sizes
from dcp_hf.pieces import Expr, Shape, Stored, concat

# Planning loops over every expert of every layer, so a damaged config must not make them countless.
_MAX_EXPERTS = 500_000

# The place of a weight that belongs to no layer, such as the embedding.
_OUTSIDE_LAYERS = Place()


class Architecture:
    """An `Architecture` is a family together with one checkpoint's config and tensor names.

    Shapes come from `config`. Where the family can store a role in several ways, the names in
    `catalog` decide between them. If it has none, the family's first way is taken, but with
    `experts_apart` no stack of experts that loaders would also find as separate matrices.

    Attributes:
        sizes: The model's sizes, such as `sizes.heads`.
        tied: Whether the head shares its weight with the embedding.
    """

    def __init__(
        self, family: Family, config: Config, catalog: Catalog, *, experts_apart: bool = False
    ) -> None:
        self.family, self._catalog, self._names = family, catalog, catalog.names
        self._experts_apart = experts_apart and not self._names
        settings = family.settings(model_config.text_of(config))
        self.sizes = Sizes(family.sizes, settings, config, family.spellings)
        self._prefixes = self._choose_prefixes()._asdict()
        stated = model_config.ties(config) or [bool(settings.get("tie_word_embeddings"))]
        headless = bool(self._names) and self.name("head") not in self._names
        # transformers adds an outer default of true to a config whose text model has its own head.
        outer = all(stated) if self._names else stated[0]
        self.tied = any(stated) if family.tied_by_text or headless else outer
        self._parser = NameParser(family, self.sizes, self._prefixes)
        self._sizes_by_layer: dict[int, Sizes] = {}
        self._known_parts: dict[tuple[str, Place], dict[str, Stored]] = {}

    # From a role to its stored tensor.

    def name(self, role: str, place: Place = _OUTSIDE_LAYERS) -> str:
        """Returns the name of the stored tensor that holds a role, or the first part of it."""
        return self._stored_as(role, place)[1]

    def tensor(self, role: str, place: Place = _OUTSIDE_LAYERS) -> Expr:
        """Returns the role's tensor as [out, in], wherever and however this checkpoint keeps it."""
        weight, name = self._stored_as(role, place)
        if self.tied and name not in self._names and place.param == "weight":
            if role == "head":
                return self.tensor("embedding")
            if role == "embedding" and self.name("head") in self._names:
                return self.tensor("head")
        tensor: Expr = Stored(name, self._shape(weight, place))
        if weight.parts:
            tensor = concat(list(self._parts(weight, place).values()), 0)
        if weight.stacked:
            tensor = tensor.select(0, place.expert or 0)
        if place.param == "weight" and self._is_transposed(weight, place):
            tensor = tensor.transpose(0, 1)
        try:
            return weight.take(self.sizes_at(place), tensor) if weight.take else tensor
        except ValueError as cause:
            raise Error(
                f"The sizes in config.json do not divide {name} into its parts ({cause}): "
                "restore the model's own config.json."
            ) from None

    def unstacked_name(self, role: str, place: Place) -> str | None:
        """Returns the name under which one expert of a stack could be stored instead, if any."""
        unstacked = self._unstacked(role, place, *self._stored_as(role, place))
        return unstacked[1] if unstacked else None

    def sizes_at(self, place: Place) -> Sizes:
        """Returns the sizes of one layer, which in most families are the model's."""
        if not self.family.layer_sizes or (layer := self._parser.layer_number(place)) is None:
            return self.sizes
        if layer not in self._sizes_by_layer:
            own = self.family.layer_sizes(self.sizes, layer)
            self._sizes_by_layer[layer] = self.sizes.replaced(own)
        return self._sizes_by_layer[layer]

    def borrowed(self, place: Place) -> tuple[str, ...]:
        """Returns the roles that a layer lacks because it reuses another tensor's result."""
        if not self.family.borrowed or (layer := self._parser.layer_number(place)) is None:
            return ()
        return self.family.borrowed(self.sizes, layer)

    @property
    def prefixes(self) -> Prefixes:
        """The prefixes under which this checkpoint has its language model."""
        return Prefixes(**self._prefixes)

    def tower_prefixes(self, module: str) -> tuple[str, ...]:
        """Returns the prefixes under which this checkpoint may store a tower's tensors."""
        templates = self.family.towers[module].prefixes
        return tuple(template.format(**self._prefixes) for template in templates)

    @cached_property
    def mtp(self) -> MtpNames:
        head = self.name("embedding" if self.tied else "head")
        names = MtpNames(self.sizes.layers, self._prefixes["base"], head, self._parser.mtp_trails)
        embedding = self.name("embedding").removeprefix(names.base)
        names = names._replace(
            embedding=embedding, top=self._prefixes["top"], copied=self.family.mtp_copies
        )
        if "mtp_head" not in (roles := self.family.roles):
            return names
        embedding, head = (
            roles[role].name.format(block="", param="weight") if role in roles else ""
            for role in ("mtp_embedding", "mtp_head")
        )
        return names._replace(embedding_copy=embedding, head_copy=head)

    @property
    def mtp_span(self) -> int:
        """The number of stored layers that make up one MTP layer."""
        return self.sizes.mtp_span if "mtp_span" in self.family.sizes else 1

    # From a stored tensor's name to what the family knows about it.

    def place_of(self, name: str) -> Place | None:
        """Returns the layer that a stored tensor belongs to, or None if it is in no layer."""
        return self._parser.place_of(name)

    def shape_of(self, name: str) -> Shape | None:
        """Returns the shape that the config implies for a stored tensor, if it has a role."""
        if (found := self._parser.role_of(name)) is None:
            return None
        _, weight, param = found
        place = (self.place_of(name) or Place())._replace(param=param)
        shape = self._shape(weight, place)
        if not weight.parts:
            return shape
        return part.shape if (part := self._parts(weight, place).get(name)) else (0, *shape[1:])

    def kind_of(self, name: str) -> RoleKind | None:
        """Returns how a quantizing save treats a stored tensor, if the family says so."""
        if found := self._parser.role_of(name):
            return self.family.kinds.get(found[0])
        in_tower = any(name.startswith(self.tower_prefixes(each)) for each in self.family.towers)
        return "other" if in_tower else None

    def optional(self, name: str) -> bool:
        """Tells whether a complete model may leave this tensor unread."""
        return self.optional_part(name) is not None

    def optional_part(self, name: str) -> str | None:
        """Returns the optional part that a tensor belongs to, or None if it is required.

        A part is "MTP", a tower's module, or the tensor itself. A model has all of a part or none.
        """
        if any(fnmatchcase(name, glob) for glob in self.family.optional):
            return name
        if (place := self.place_of(name)) and place.stack == "mtp":
            return name if self.mtp.original(name) else "MTP"
        # Published files may have keys and values for a layer that reuses another layer's.
        borrowed = self.borrowed(place) if place else ()
        if "k" in borrowed and (found := self._parser.role_of(name)) and found[0] in borrowed:
            return name
        if not self._parser.mtp_trails and name.startswith(MTP_PREFIX):
            return "MTP"
        if self.tied and name == self.name("head"):
            return name
        modules = self.family.towers
        return next((m for m in modules if name.startswith(self.tower_prefixes(m))), None)

    def unused_of_partly_loaded(self, unused: Sequence[str]) -> list[str]:
        """Returns those of `unused` that belong to an optional part which is otherwise used."""
        part_of, left = self.optional_part, set(unused)
        parts = {name: part for name in unused if (part := part_of(name)) not in (None, name)}
        begun = {part_of(name) for name in self._names if name not in left} if parts else ()
        return [name for name, part in parts.items() if part in begun]

    def name_in_memory(self, name: str) -> str:
        """Gives a multimodal model's stored name the prefix that transformers uses in memory."""
        family, base = self.family, self._prefixes["base"]
        nested = (p for p in family.prefixes if p.base.endswith("model.language_model."))
        if not family.towers or (prefixes := next(nested, None)) is None:
            return name
        for module, tower in family.towers.items():
            if stored := next(filter(name.startswith, self.tower_prefixes(module)), None):
                return tower.prefixes[-1].format(**prefixes._asdict()) + name[len(stored) :]
        return prefixes.base + name[len(base) :] if name.startswith(base) else name

    # What a complete checkpoint has.

    def count_experts(self) -> int:
        """Returns the number of experts in an MoE layer, or 0 if the model has no such layer."""
        sizes = self.sizes
        routed = any(self.family.routed(sizes, layer) for layer in range(sizes.layers))
        experts = sizes.experts if routed else 0
        if (sizes.layers + sizes.mtp_layers) * experts > _MAX_EXPERTS:
            raise Error(
                f"config.json gives over {_MAX_EXPERTS:,} experts in all: restore the model's own "
                "config.json."
            )
        return experts

    def routing_tables(self) -> list[str]:
        """Returns the names of the tables of each token's experts.

        Checkpoints have them in int64, though Megatron holds them in int32.
        """
        family, sizes = self.family, self.sizes
        layers = range(sizes.layers if "router_table" in family.roles else 0)
        return [
            self.name("router_table", Place(layer=n)) for n in layers if family.hashed(sizes, n)
        ]

    def expected_tensors(self) -> Iterator[Stored]:
        """Yields the language model's tensors according to the config, a fused one repeatedly."""
        family, sizes = self.family, self.sizes
        generators = ("ForCausalLM", "ForConditionalGeneration", family.generator)
        generates = any(name and name in self._class_names for name in generators)
        heads = ["head"] if generates else ["score"] if self._parser.is_classifier else []
        for role in ("embedding", "final_norm", *heads, *family.beside_layers(sizes)):
            yield from self.tensor(role).sources()
        if "ForTokenClassification" in self._class_names:
            yield from self.tensor("score", Place("bias")).sources()
        biased = family.biased(sizes)
        for layer in range(sizes.layers):
            for role, expert in self._roles_in(layer):
                for param in ("weight", "bias") if role in biased else ("weight",):
                    yield from self.tensor(role, Place(param, layer, expert)).sources()

    def implies(self, name: str) -> bool:
        """Tells whether the config gives the head, or the tensor's layer, a role of this name."""
        place, found = self.place_of(name), self._parser.role_of(name)
        layer = self._parser.layer_number(place) if place else None
        if found is None or layer is None:
            return name == self.name("head") and not self.tied
        role, _, param = found
        has_param = param == "weight" or role in self.family.biased(self.sizes)
        return has_param and role in self.family.layer_roles(self.sizes, layer)

    def missing_names(self) -> Iterator[str]:
        """Yields the names that the config implies and the checkpoint lacks."""
        expected = (stored.name for stored in self.expected_tensors())
        yield from (name for name in expected if name not in self._names)
        yield from self.missing_towers()

    def missing_towers(self) -> Iterator[str]:
        """Yields a glob for each tower that the config implies and the checkpoint lacks."""
        for module, tower in self.family.towers.items():
            prefixes = self.tower_prefixes(module)
            expected = not tower.switch or self.sizes.whole.get(tower.switch, True)
            if (
                tower.required
                and expected
                and not any(name.startswith(prefixes) for name in self._names)
            ):
                yield prefixes[-1] + "*"

    def _roles_in(self, layer: int) -> Iterator[tuple[str, int | None]]:
        """Yields each role of a layer, with the expert's number if it is an expert's."""
        roles = self.family.layer_roles(self.sizes, layer)
        of_experts = [role for role in roles if role.endswith(EXPERT_MLP)]
        yield from ((role, None) for role in roles if role not in of_experts)
        for expert in range(self.sizes.experts if of_experts else 0):
            yield from ((role, expert) for role in of_experts)

    @cached_property
    def _class_names(self) -> str:
        return str(self.sizes.whole.get("architectures"))

    def _choose_prefixes(self) -> Prefixes:
        """Returns the prefixes under which the checkpoint has its embedding or its final norm."""
        candidates = self.family.prefixes
        for role in ("embedding", "final_norm"):
            template = self.family.roles[role].name
            for prefixes in candidates:
                if template.format(**prefixes._asdict(), param="weight") in self._names:
                    return self._with_stored_layers(prefixes)
        return next((each for each in candidates if each.key in self.sizes.whole), candidates[0])

    def _with_stored_layers(self, first: Prefixes) -> Prefixes:
        """Returns `first`, or prefixes with its base whose name for the layers the tensors have."""
        for other in self.family.prefixes:
            if other.base == first.base and other.layers != first.layers:
                start = f"{other.base}{other.layers}."
                if any(name.startswith(start) for name in self._names):
                    return other
        return first

    def _stored_as(self, role: str, place: Place) -> tuple[Weight, str]:
        """Returns the alternative that this checkpoint uses for a role, and the tensor's name."""
        preferred = self.family.roles[role]
        name = self._format((place.stack == "mtp" and preferred.in_mtp) or preferred.name, place)
        if preferred.otherwise and name not in self._names:
            for weight in preferred.otherwise.alternatives():
                if (other := self._format(weight.name, place)) in self._names:
                    return weight, other
            if self._experts_apart and preferred.stacked:
                return self._unstacked(role, place, preferred, name) or (preferred, name)
        return preferred, name

    def _unstacked(
        self, role: str, place: Place, stack: Weight, name: str
    ) -> tuple[Weight, str] | None:
        """Returns the alternative in which loaders would find one expert of a stack, and its name.

        transformers does not make a transposed stack from separate experts, and other loaders
        would not find them in another module than the stack's.
        """
        for weight in () if stack.transposed else self.family.roles[role].alternatives():
            other = self._format(weight.name, place)
            if not weight.stacked and other.startswith(name.rpartition(".")[0]):
                return weight, other
        return None

    def _shape(self, weight: Weight, place: Place) -> Shape:
        shape = weight.shape(self.sizes_at(place))
        if place.param == "bias":
            shape = shape[:1]
        elif self._is_transposed(weight, place):
            shape = shape[::-1]
        return (self.sizes.experts, *shape) if weight.stacked else shape

    def _parts(self, weight: Weight, place: Place) -> dict[str, Stored]:
        """Returns the stored parts of a weight by their names, in the order of their rows."""
        if weight.parts and (weight.name, place) not in self._known_parts:
            rows, *columns = self._shape(weight, place)
            each = -(-rows // weight.parts(self.sizes))
            parts = (
                Stored(self._format(weight.name, place, n), (min(each, rows - first), *columns))
                for n, first in enumerate(range(0, rows, each))
            )
            self._known_parts[weight.name, place] = {part.name: part for part in parts}
        return self._known_parts[weight.name, place]

    def _is_transposed(self, weight: Weight, place: Place) -> bool:
        # A square tensor does not show its orientation. But a layer's tensors all have the same
        # one, and they cannot all be square, so the first that is not square decides.
        for other in self._weights_in_either_orientation if weight.either else ():
            name, (rows, columns) = self._format(other.name, place), other.shape(self.sizes)
            if rows != columns and name in self._names:
                return self._catalog.info(name).shape[-2:] != (rows, columns)
        return weight.transposed

    @cached_property
    def _weights_in_either_orientation(self) -> list[Weight]:
        declared = self.family.roles.values()
        return [weight for first in declared for weight in first.alternatives() if weight.either]

    def _format(self, template: str, place: Place, part: int = 0) -> str:
        """Fills in the placeholders of a `Weight`'s name."""
        param, layer, expert, stack = place
        fields = {**self._prefixes, "layer": layer, "part": part}
        if stack == "mtp":
            block = self.family.mtp_block.format(**fields, beyond=self.sizes.layers + (layer or 0))
        else:
            block = f"{self._prefixes['base']}{self._prefixes['layers']}.{layer}."
        if "{previous}" in template:
            fields["previous"] = (layer or 0) - 1
        elif "{second_pool}" in template:
            fields["second_pool"] = self.sizes.experts + (expert or 0)
        suffix = "_bias" if param == "bias" else ""
        name = template.format(**fields, block=block, expert=expert, param=param, _bias=suffix)
        # A template without a placeholder for the bias must not give the weight's name for it.
        return name if "bias" in name or not suffix else f"{name}.bias"


def architecture_of(catalog: Catalog) -> Architecture | None:
    """Returns the checkpoint's architecture, or None if it has no config or no known family."""
    if (family := registry.find_for(catalog.config)) is None:
        return None
    return Architecture(family, catalog.config, catalog, experts_apart=catalog.experts_apart)
