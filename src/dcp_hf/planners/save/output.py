"""The checkpoint that a save is to produce, as a catalog: the rules that load then also save."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from dcp_hf import model_config
from dcp_hf.catalog import Catalog, Listed, TensorInfo, commonest_float
from dcp_hf.errors import Error
from dcp_hf.families import Architecture, MtpNames, Place, registry
from dcp_hf.layouts.custom import Choice
from dcp_hf.layouts.live import RankLayout
from dcp_hf.layouts.megatron.layout import config_for_model
from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.layouts.transformers.classes import Classes
from dcp_hf.layouts.transformers.reference import ReferenceModel
from dcp_hf.lora.summary import LoraOptions
from dcp_hf.quant.decoded import Decoded
from dcp_hf.quant.schemes import scheme_of, unquantized
from dcp_hf.quant.weights import BlockShape


@dataclass(frozen=True)
class SaveOptions:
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
    _outputs: "list[OutputMetadata]" = field(
        default_factory=list, init=False, compare=False, repr=False
    )

    def output(self, summary: "StateDictSummary") -> "OutputMetadata":
        if not self._outputs or self._outputs[0].summary != summary:
            self._outputs[:] = [OutputMetadata(self, summary)]
        return self._outputs[0]

    @property
    def verbatim(self) -> bool:
        """Whether nothing says what codes and scales mean, so that they are ordinary tensors."""
        asked = self.source or self.dtype or self.quantize
        return not (asked or (self.config and self.layout != "plain"))


class StateDictSummary(NamedTuple):
    """What a state dict shows before any of its names is mapped."""

    megatron: bool
    # Whether the Megatron model ties its head; None where that cannot be seen.
    tied: bool | None
    # The names of the other tensors.
    keys: list[str]
    # How many the Megatron model has.
    mtp_layers: int = 0
    # The Megatron model's settings. Pipeline stages may each have their own.
    model_settings: tuple[MegatronSettings, ...] = ()
    # Set by the coordinator if tokens use more rows than the config counts.
    vocab_size: int = 0

    @classmethod
    def union(cls, surveys: "Sequence[StateDictSummary]") -> "StateDictSummary":
        return cls(
            any(summary.megatron for summary in surveys),
            next((summary.tied for summary in surveys if summary.tied is not None), None),
            list(dict.fromkeys(chain.from_iterable(summary.keys for summary in surveys))),
            max((summary.mtp_layers for summary in surveys), default=0),
            tuple(
                dict.fromkeys(chain.from_iterable(summary.model_settings for summary in surveys))
            ),
            max((summary.vocab_size for summary in surveys), default=0),
        )


class OutputMetadata(Catalog):
    """Has the source's names; without a source, those that `save_pretrained` would use.

    It is never quantized: that is decided last, by the coordinator.
    """

    def __init__(self, recipe: SaveOptions, summary: StateDictSummary) -> None:
        self.recipe, self.summary = recipe, summary
        self._config = _as_surveyed(unquantized(recipe.config), recipe, summary)
        # Whether the source no longer vouches for the shapes.
        stated = unquantized(recipe.source_config)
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
    def mtp(self) -> MtpNames:
        return self.architecture.mtp if self.architecture else MtpNames.guessed(self.config)

    @cached_property
    def new_copies(self) -> list[str]:
        """Of the embedding and head, for those of the model's MTP layers that the source lacks."""
        if (architecture := self.architecture) is None:
            return []
        return [
            name
            for layer in range(self.summary.mtp_layers)
            if architecture.name("mtp_projection", Place(layer=layer, stack="mtp"))
            not in self.names
            for name in self.mtp.copies_in(layer)
        ]

    @cached_property
    def cells(self) -> list[BlockShape]:
        """Those that the caller's `quantization_config` states."""
        return scheme_of(Listed({}, self.recipe.config)).cells

    @cached_property
    def source_dtype(self) -> torch.dtype | None:
        """By its tensors, since many a config.json states another."""
        if (source := self.recipe.source) is None:
            return None
        # Quantized weights are most of a model, and are all shown in one dtype.
        return commonest_float(
            map(source.info, islice(source.encoded, 1) if source.encoded else source.names)
        )

    @cached_property
    def reference(self) -> ReferenceModel | None:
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
        reference = self._twin_among(Classes(Listed({}, self.config)))
        return Listed(reference.saved() if reference else {}, self.config)

    def _twin_among(self, classes: Classes) -> ReferenceModel | None:
        layout = self.recipe.layout
        if self.summary.megatron or layout == "plain" or isinstance(layout, RankLayout):
            return None
        return classes.closest(self.summary.keys)


def _as_surveyed(
    config: dict[str, Any], recipe: SaveOptions, summary: StateDictSummary
) -> dict[str, Any]:
    """Returns the config with the added tokens, and the tie and MTP layers of a Megatron model."""
    if config and summary.vocab_size:
        config = model_config.with_text(config, {"vocab_size": summary.vocab_size})
    family = registry.find(config.get("model_type")) if summary.megatron else None
    if family is None:
        return config
    if recipe.writes_config and not recipe.lora.alone:
        config = config_for_model(config, summary.model_settings, recipe.stated)
    described = Architecture(family, config, recipe.source or Listed({}, config))
    if summary.tied is not None and summary.tied != described.tied:
        if "tie_word_embeddings" in recipe.stated and "model_type" not in recipe.stated:
            raise Error(
                f"config sets tie_word_embeddings to {described.tied}, but the model has "
                f"share_embeddings_and_output_weights={summary.tied}: leave it out of config."
            )
        config = model_config.with_tie(config, summary.tied)
    first = described.name("mtp_projection", Place(layer=0, stack="mtp"))
    # Where they lie apart, the published configs do not always count them.
    uncounted = not described.mtp.trailing and recipe.source and first in recipe.source.names
    if summary.mtp_layers > max(described.sizes.mtp_layers, bool(uncounted)):
        config = model_config.with_mtp_layers(
            config, summary.mtp_layers, trailing=described.mtp.trailing
        )
    return config
