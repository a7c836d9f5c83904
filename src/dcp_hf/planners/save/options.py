"""This module describes what a save is asked to produce.

`SaveOptions` holds the caller's arguments. `OutputMetadata` is the checkpoint that they imply,
presented as a catalog, so that the layout rules which serve a load also serve a save.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from dcp_hf import model_config
from dcp_hf.catalog import FLOATS, Catalog, Listed, TensorInfo, commonest_float, dtype_name
from dcp_hf.config_overrides.fields import overridden
from dcp_hf.config_overrides.overrides import Overrides
from dcp_hf.errors import Error
from dcp_hf.families import Architecture, MtpNames, Place, registry
from dcp_hf.layouts.custom import Choice
from dcp_hf.layouts.live import RankLayout
from dcp_hf.layouts.megatron.agreement import config_for_model, config_from_settings
from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.layouts.transformers.classes import CandidateClasses
from dcp_hf.layouts.transformers.reference import ReferenceModel
from dcp_hf.layouts.transformers.settings import ModelConfig
from dcp_hf.planners.save.live_config import check_sync_config, with_model_settings
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.formats import FORMATS, check_scheme
from dcp_hf.quant.schemes import scheme_of, unquantized
from dcp_hf.quant.weights import BlockShape
from dcp_hf.state_dict.detect import Detector
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.folder import NoWeights
from dcp_hf.storage.options import parse_budget, parse_size


@dataclass(frozen=True)
class SaveOptions:
    """`SaveOptions` holds everything that the caller asks of one save, sync or conversion.

    The fields are the parsed arguments of `HFWriter` and `HFSavePlanner`, which document them. What
    follows from the source is worked out on first use, so a save that finds its plans in the cache
    does not read the source's index. An instance that has a `checkpoint` serves a single save.
    """

    # The source, of which nothing has been read yet.
    checkpoint: Checkpoint | None = None
    overrides: Overrides | None = None
    dtype: torch.dtype | None = None
    quantize: str | None = None
    # A conversion of a trainer's files has those as `checkpoint`, which can also read this one's
    # tensors. It is where they came from, and is set if its scheme is to be reproduced.
    scheme_checkpoint: Checkpoint | None = None

    # A Megatron model or its settings. Of a transformers model, only `live_config` is needed.
    model: object = None
    live_config: ModelConfig | None = None
    carry: Sequence[str] = ()
    drop: Sequence[str] = ()
    rename: Callable[[str], str] | None = None
    layout: Choice = None
    # Whether a stated vocab_size trims the rows of any model, and not only of one that pads them.
    trim_vocabulary: bool = False
    # Whether the result includes the model's config.json. An adapter's folder has none, and the
    # receiver of a sync was built from the source's config and gets no new one.
    writes_config: bool = True

    # The local and the global plan do not depend on these, so they are not part of the cache's key.
    max_shard_size: int = field(default=5 * 10**9, compare=False)
    overwrite: bool = field(default=False, compare=False)
    memory_budget: int = field(default=256 << 20, compare=False)
    progress: bool | None = field(default=None, compare=False)
    # Entries for the metadata of the index, which are committed together with the weights.
    metadata: Mapping[str, str] = field(default_factory=dict, compare=False)

    # The last result of `output`. The coordinator can often reuse the one that it made as a rank,
    # for which the model's class has already been found.
    _outputs: "list[OutputMetadata]" = field(
        default_factory=list, init=False, compare=False, repr=False
    )

    @cached_property
    def source(self) -> DequantizedCatalog | None:
        """The source's tensors, or None if there is no source or it has no safetensors weights."""
        if self.checkpoint is None:
            return None
        config = self.source_config
        try:
            _ = self.checkpoint.names
        except NoWeights:
            # Without a config either, it is not the folder that the caller meant.
            if not config:
                raise
            return None
        return DequantizedCatalog(self.checkpoint)

    @cached_property
    def scheme_source(self) -> DequantizedCatalog | None:
        """The checkpoint whose scheme `quantize="source"` reproduces."""
        if self.scheme_checkpoint is None:
            return self.source
        return DequantizedCatalog(self.scheme_checkpoint)

    @property
    def source_config(self) -> Mapping[str, Any]:
        return self.checkpoint.config if self.checkpoint else {}

    @cached_property
    def config(self) -> Mapping[str, Any]:
        """The source's config, with a transformers model's settings and the caller's overrides."""
        config = self.source_config
        if self.live_config:
            if not self.writes_config:
                check_sync_config(self.live_config, config, self.overrides)
            config = with_model_settings(self.live_config, config, self.overrides)
        if self.overrides:
            return self.overrides.apply(config)
        return {k: v for k, v in config.items() if k != "quantization_config" or v is not None}

    @property
    def experts_apart(self) -> bool:
        """Whether stacks of experts are to be stored as a matrix for each expert.

        compressed-tensors has no stacks. The `fp8` method has, and a sync sends them, but
        transformers ignores their scales wherever it dequantizes.
        """
        return self.writes_config if self.quantize == "fp8" else self.quantize in FORMATS

    @property
    def stated(self) -> Mapping[str, Any]:
        """The fields that the caller gave as `config=`, which a live model must not contradict."""
        return self.overrides.fields if self.overrides else {}

    @property
    def states_vocabulary(self) -> bool:
        """Whether the caller has set vocab_size, so that any rows beyond it are padding."""
        return self.overrides is not None and self.overrides.states("vocab_size")

    @property
    def quantized_as_plain(self) -> bool:
        """Whether nothing explains quantized data and scales, so that they are ordinary tensors."""
        asked = self.source or self.dtype or self.quantize
        return not (asked or (self.config and self.layout != "plain"))

    def output(self, summary: "StateDictSummary") -> "OutputMetadata":
        """Returns the checkpoint that these options imply for a state dict."""
        if not self._outputs or self._outputs[0].summary != summary:
            self._outputs[:] = [OutputMetadata(self, summary)]
        return self._outputs[0]


def parse_save_options(
    *,
    has_source: bool,
    config: object = None,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    max_shard_size: int | str = SaveOptions.max_shard_size,
    overwrite: bool = False,
    memory_budget: int | str = SaveOptions.memory_budget,
    progress: bool | None = None,
) -> SaveOptions:
    """Checks the arguments that `HFWriter`, `convert` and a sync share. It opens nothing."""
    overrides = None if config is None else Overrides.of(config)
    dtypes = {dtype_name(known): known for known in FLOATS}
    if dtype is not None and dtype not in FLOATS and dtype not in dtypes:
        raise Error(f"dtype must be one of {', '.join(dtypes)}, not {dtype!r}.")
    check_scheme(quantize)
    if quantize == "source" and not has_source:
        raise Error('quantize="source" reproduces the scheme of a source: give one.')
    if not (shard_size := parse_size(max_shard_size)):
        raise Error(f'max_shard_size must be a size, such as "5GB", not {max_shard_size!r}.')
    return SaveOptions(
        overrides=overrides,
        dtype=dtypes[dtype] if isinstance(dtype, str) else dtype,
        quantize=quantize,
        max_shard_size=shard_size,
        overwrite=overwrite,
        memory_budget=parse_budget(memory_budget),
        progress=progress,
    )


class StateDictSummary(NamedTuple):
    """A `StateDictSummary` is what a state dict shows before any of its names is mapped."""

    megatron: bool
    # Whether the Megatron model ties its head to its embedding, or None if that cannot be seen.
    tied: bool | None
    # The names of the weights, unless the model is Megatron's or torchtitan's.
    keys: list[str]
    # The number of multi-token prediction (MTP) layers that such a model has.
    mtp_layers: int = 0
    # The Megatron model's settings. Pipeline stages may each have their own.
    model_settings: tuple[MegatronSettings, ...] = ()
    # The coordinator sets this if added tokens use more rows than the config counts.
    vocab_size: int = 0
    torchtitan: bool = False

    @property
    def follows_family(self) -> bool:
        """Whether the layout is written in roles, so that no transformers class is asked."""
        return self.megatron or self.torchtitan

    @classmethod
    def union(cls, summaries: "Sequence[StateDictSummary]") -> "StateDictSummary":
        """Returns the summary of all ranks' state dicts together."""
        settings = chain.from_iterable(summary.model_settings for summary in summaries)
        return cls(
            any(summary.megatron for summary in summaries),
            next((summary.tied for summary in summaries if summary.tied is not None), None),
            list(dict.fromkeys(chain.from_iterable(summary.keys for summary in summaries))),
            max((summary.mtp_layers for summary in summaries), default=0),
            tuple(dict.fromkeys(settings)),
            max((summary.vocab_size for summary in summaries), default=0),
            any(summary.torchtitan for summary in summaries),
        )


class OutputMetadata(Catalog):
    """`OutputMetadata` is the catalog of the checkpoint that a save is to produce.

    It has the source's names or, without a source, those that `save_pretrained` would use. It is
    never quantized, because the coordinator decides that last.

    Attributes:
        amended: Whether the config differs from the source's, whose shapes may then be out of date.
    """

    def __init__(self, options: SaveOptions, summary: StateDictSummary) -> None:
        self.options, self.summary, self.experts_apart = options, summary, options.experts_apart
        has_source = options.source is not None
        self._config = _with_summary(unquantized(options.config), options, summary)
        changed = self._config != unquantized(options.source_config) or options.states_vocabulary
        self.amended = has_source and changed
        self.classes = CandidateClasses(self)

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
    def detector(self) -> Detector:
        """The detector that finds the layout of a state dict's values against this catalog."""
        options = self.options
        return Detector(self, model=options.model, rename=options.rename, layout=options.layout)

    @cached_property
    def architecture(self) -> Architecture | None:
        if (family := registry.find_for(self.config)) is None:
            return None
        return Architecture(family, self.config, self._basis, experts_apart=self.experts_apart)

    @cached_property
    def mtp(self) -> MtpNames:
        return self.architecture.mtp if self.architecture else MtpNames.guessed(self.config)

    @cached_property
    def new_mtp_duplicates(self) -> list[str]:
        """The names of the embedding and head in those MTP layers that the source lacks."""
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
    def block_shapes(self) -> list[BlockShape]:
        """The shapes of scale blocks that the caller's `quantization_config` states."""
        return scheme_of(Listed({}, self.options.config)).block_shapes

    @cached_property
    def source_dtype(self) -> torch.dtype | None:
        """The source's main dtype, taken from its tensors since config.json is often wrong."""
        if (source := self.options.source) is None:
            return None
        # Quantized weights are most of a model, and are all shown in one dtype.
        names = islice(source.quantized_weights, 1) if source.quantized_weights else source.names
        return commonest_float(map(source.info, names))

    @cached_property
    def reference(self) -> ReferenceModel | None:
        """The reference model of the transformers class that the state dict is from, if any."""
        return self._closest_class(self.classes)

    @cached_property
    def duplicates(self) -> dict[str, list[tuple[str, bool]]]:
        """The stored tensors that repeat a tensor, by its name, and whether they must equal it.

        A tied head must equal the embedding. An MTP layer may have an embedding of its own.
        """
        duplicates: dict[str, list[tuple[str, bool]]] = {}
        for name in dict.fromkeys((*self.names, *self.new_mtp_duplicates)):
            if original := self.mtp.original(name):
                duplicates.setdefault(original, []).append((name, False))
        if self.architecture and self.architecture.tied:
            embedding, head = map(self.architecture.name, ("embedding", "head"))
            if embedding in self.names and head in self.names:
                duplicates.setdefault(embedding, []).append((head, True))
        return duplicates

    @cached_property
    def _basis(self) -> Catalog:
        """The catalog that supplies the names and shapes."""
        if self.options.source:
            return self.options.source
        reference = self._closest_class(CandidateClasses(Listed({}, self.config)))
        return Listed(reference.saved() if reference else {}, self.config)

    def _closest_class(self, classes: CandidateClasses) -> ReferenceModel | None:
        layout = self.options.layout
        if self.summary.follows_family or layout == "plain" or isinstance(layout, RankLayout):
            return None
        return classes.closest(self.summary.keys)


def _with_summary(
    config: dict[str, Any], options: SaveOptions, summary: StateDictSummary
) -> dict[str, Any]:
    """Returns the config with the added tokens, and with a Megatron model's own settings."""
    from_scratch = summary.megatron and not (options.source or "model_type" in config)
    if from_scratch and options.writes_config and options.layout != "plain":
        new = config_from_settings(summary.model_settings)
        config = overridden(new, config) if new else config
    if config and summary.vocab_size:
        config = model_config.with_text(config, {"vocab_size": summary.vocab_size})
    family = registry.find_for(config) if summary.megatron else None
    if family is None:
        return config
    if options.writes_config:
        config = config_for_model(config, summary.model_settings, options.stated)
    described = Architecture(family, config, options.source or Listed({}, config))
    if summary.tied is not None and summary.tied != described.tied:
        if "tie_word_embeddings" in options.stated and "model_type" not in options.stated:
            raise Error(
                f"config sets tie_word_embeddings to {described.tied}, but the model has "
                f"share_embeddings_and_output_weights={summary.tied}: leave it out of config."
            )
        config = model_config.with_tie(config, summary.tied)
    first = described.name("mtp_projection", Place(layer=0, stack="mtp"))
    # Published configs do not always count MTP layers that are stored apart from the others.
    uncounted = not described.mtp.trailing and options.source and first in options.source.names
    if summary.mtp_layers > max(described.sizes.mtp_layers, bool(uncounted)):
        config = model_config.with_mtp_layers(
            config, summary.mtp_layers, trailing=described.mtp.trailing
        )
    return config
