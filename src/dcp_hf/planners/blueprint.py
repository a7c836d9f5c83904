"""The checkpoint that a save is to produce, as a catalog: the rules that load then also save."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from dcp_hf.catalog import Catalog, Listed, TensorInfo
from dcp_hf.errors import Error
from dcp_hf.families import Architecture, Place, mtp, nesting, registry
from dcp_hf.layouts.custom import Choice
from dcp_hf.layouts.live import RankLayout
from dcp_hf.layouts.megatron.layout import as_computed
from dcp_hf.layouts.megatron.traits import Traits
from dcp_hf.layouts.transformers.classes import Classes
from dcp_hf.layouts.transformers.twin import Twin
from dcp_hf.planners.dtypes import commonest_float
from dcp_hf.planners.lora.summary import LoraOptions
from dcp_hf.quant.decoded import Decoded
from dcp_hf.quant.schemes import scheme_of, unquantised
from dcp_hf.quant.weights import Cell


@dataclass(frozen=True)
class Recipe:
    """What the caller asks of a save, through the writer and the planner."""

    # The source's tensors. None if there is no source, or if it has no safetensors weights.
    source: Decoded | None
    source_config: Mapping[str, Any]
    config: Mapping[str, Any]
    dtype: torch.dtype | None = None
    quantize: str | None = None
    model: object = None
    carry: Sequence[str] = ()
    drop: Sequence[str] = ()
    rename: Callable[[str], str] | None = None
    layout: Choice = None
    # Whether `states_vocabulary` counts for any model, and not only for those that pad by design.
    trim: bool = False
    # Whether the caller has set vocab_size, so that any rows beyond it are padding.
    states_vocabulary: bool = False
    lora: LoraOptions = field(default_factory=LoraOptions)
    # The fields that the caller gave as `config`, which a live model must not contradict.
    stated: Mapping[str, Any] = field(default_factory=dict)
    # False in a sync, whose receiver was built from the source's config and gets no new one.
    writes_config: bool = True

    # The coordinator's is often the one that it made as a rank, with a model class found.
    _blueprints: "list[Blueprint]" = field(
        default_factory=list, init=False, compare=False, repr=False
    )

    def blueprint(self, survey: "Survey") -> "Blueprint":
        if not self._blueprints or self._blueprints[0].survey != survey:
            self._blueprints[:] = [Blueprint(self, survey)]
        return self._blueprints[0]

    @property
    def verbatim(self) -> bool:
        """Whether nothing says what codes and scales mean, so that they are ordinary tensors."""
        asked = self.source or self.dtype or self.quantize
        return not (asked or (self.config and self.layout != "plain"))


class Survey(NamedTuple):
    """What a state dict shows before any of its names is mapped."""

    megatron: bool
    # Whether the Megatron model ties its head; None where that cannot be seen.
    tied: bool | None
    # The names of the other tensors.
    keys: list[str]
    # How many the Megatron model has.
    mtp_layers: int = 0
    # The Megatron model's settings. Pipeline stages may each have their own.
    traits: tuple[Traits, ...] = ()
    # Set by the coordinator if tokens use more rows than the config counts.
    vocab_size: int = 0

    @classmethod
    def union(cls, surveys: "Sequence[Survey]") -> "Survey":
        return cls(
            any(survey.megatron for survey in surveys),
            next((survey.tied for survey in surveys if survey.tied is not None), None),
            list(dict.fromkeys(chain.from_iterable(survey.keys for survey in surveys))),
            max((survey.mtp_layers for survey in surveys), default=0),
            tuple(dict.fromkeys(chain.from_iterable(survey.traits for survey in surveys))),
            max((survey.vocab_size for survey in surveys), default=0),
        )


class Blueprint(Catalog):
    """Has the source's names; without a source, those that `save_pretrained` would use.

    It is never quantised: that is decided last, by the coordinator.
    """

    def __init__(self, recipe: Recipe, survey: Survey) -> None:
        self.recipe, self.survey = recipe, survey
        self._config = _as_surveyed(unquantised(recipe.config), recipe, survey)
        # Whether the source no longer vouches for the shapes.
        stated = unquantised(recipe.source_config)
        changed = self._config != stated or recipe.states_vocabulary
        self.amended = recipe.source is not None and changed
        self.classes = Classes(self)

    @property
    def names(self) -> Mapping[str, object]:
        return self._basis.names

    @property
    def config(self) -> Mapping[str, Any]:
        return self._config

    def info(self, name: str) -> TensorInfo:
        shape, dtype = self._basis.info(name)
        implied = self.architecture.shape_of(name) if self.amended and self.architecture else None
        return TensorInfo(implied or shape, dtype)

    def shape_is_recorded(self, name: str) -> bool:
        return True

    @cached_property
    def architecture(self) -> Architecture | None:
        family = registry.find(self.config.get("model_type"))
        return Architecture(family, self.config, self._basis) if family else None

    @cached_property
    def mtp(self) -> mtp.Naming:
        return self.architecture.mtp if self.architecture else mtp.Naming.guessed(self.config)

    @cached_property
    def new_copies(self) -> list[str]:
        """Of the embedding and head, for those of the model's MTP layers that the source lacks."""
        if (architecture := self.architecture) is None:
            return []
        return [
            name
            for layer in range(self.survey.mtp_layers)
            if architecture.name("mtp_projection", Place(layer=layer, stack="mtp"))
            not in self.names
            for name in self.mtp.copies_in(layer)
        ]

    @cached_property
    def cells(self) -> list[Cell]:
        """Those that the caller's `quantization_config` states."""
        return scheme_of(Listed({}, self.recipe.config)).cells

    @cached_property
    def source_dtype(self) -> torch.dtype | None:
        """By its tensors, since many a config.json states another."""
        if (source := self.recipe.source) is None:
            return None
        # Quantised weights are most of a model, and are all shown in one dtype.
        return commonest_float(
            map(source.info, islice(source.encoded, 1) if source.encoded else source.names)
        )

    @cached_property
    def twin(self) -> Twin | None:
        """The transformers class that the state dict is of, if it is of any."""
        return self._twin_among(self.classes)

    @cached_property
    def copies(self) -> dict[str, list[tuple[str, bool]]]:
        """The tensors that repeat each tensor, and whether they must: a tied head must."""
        found: dict[str, list[tuple[str, bool]]] = {}
        for name in dict.fromkeys((*self.names, *self.new_copies)):
            if original := self.mtp.original(name):
                found.setdefault(original, []).append((name, False))
        if self.architecture and self.architecture.tied:
            embedding, head = (self.architecture.name(r) for r in ("embedding", "head"))
            if embedding in self.names and head in self.names:
                found.setdefault(embedding, []).append((head, True))
        return found

    @cached_property
    def _basis(self) -> Catalog:
        if self.recipe.source:
            return self.recipe.source
        twin = self._twin_among(Classes(Listed({}, self.config)))
        return Listed(twin.saved() if twin else {}, self.config)

    def _twin_among(self, classes: Classes) -> Twin | None:
        layout = self.recipe.layout
        if self.survey.megatron or layout == "plain" or isinstance(layout, RankLayout):
            return None
        return classes.closest(self.survey.keys)


def _as_surveyed(config: dict[str, Any], recipe: Recipe, survey: Survey) -> dict[str, Any]:
    """Returns the config with the added tokens, and the tie and MTP layers of a Megatron model."""
    if config and survey.vocab_size:
        config = nesting.with_text(config, {"vocab_size": survey.vocab_size})
    family = registry.find(config.get("model_type")) if survey.megatron else None
    if family is None:
        return config
    if recipe.writes_config and not recipe.lora.alone:
        config = as_computed(config, survey.traits, recipe.stated)
    described = Architecture(family, config, recipe.source or Listed({}, config))
    if survey.tied is not None and survey.tied != described.tied:
        if "tie_word_embeddings" in recipe.stated and "model_type" not in recipe.stated:
            raise Error(
                f"config sets tie_word_embeddings to {described.tied}, but the model has "
                f"share_embeddings_and_output_weights={survey.tied}: leave it out of config."
            )
        config = nesting.with_tie(config, survey.tied)
    first = described.name("mtp_projection", Place(layer=0, stack="mtp"))
    # Where they lie apart, the published configs do not always count them.
    uncounted = not described.mtp.trailing and recipe.source and first in recipe.source.names
    if survey.mtp_layers > max(described.sizes.mtp_layers, bool(uncounted)):
        config = mtp.with_count(config, survey.mtp_layers, trailing=described.mtp.trailing)
    return config
