"""Chooses the weights that `quantize=` quantizes, and the modules that the config lists as left.

A tensor that has a role in the model's family is judged by the kind of that role. Any other tensor
is judged by its name, following what the models' own quantized releases do. Where no family
describes the whole model, transformers is also asked which modules are plain linear layers.
"""

import re
import warnings
from collections.abc import Iterable, Mapping, Set
from functools import cached_property
from typing import Any

from dcp_hf import model_config
from dcp_hf.catalog import FLOATS, TensorInfo
from dcp_hf.errors import Error, listing
from dcp_hf.families import Architecture
from dcp_hf.families.family import RoleKind
from dcp_hf.layouts.transformers.quantizers import Quantizers, Replaceable, fp8_settings
from dcp_hf.layouts.transformers.reference import ReferenceModel
from dcp_hf.planners.save.options import OutputMetadata
from dcp_hf.quant import formats
from dcp_hf.quant.encoding import QuantFormat

# These are linear layers that models' own FP8 releases do not quantize. Inference engines build
# most of them without a scale, so they would take quantized data for plain values.
_UNSCALED_MODULES = "|".join(
    [
        # Routers, and the gates of shared experts.
        r"(?:\w+_)?router(?:\.\w+)?|gate(?:\.wg)?|shared_expert_gate",
        # The projection at the start of a multi-token prediction layer.
        r"eh_proj|mtp\.fc\w*|mtp_linear_proj\.[0-9]+|mtp_layers\.[0-9]+\.input_proj",
        # The decay, step and gates of linear attention, which have few outputs or a low rank.
        r"in_proj_(?:a|b|ba)|(?:[fg]_)?[ab]_proj|self_attn\.g_proj",
        # Mamba's step and state, whose weights its kernels read directly.
        r"dt_proj|x_proj",
        # The layers that weight an indexer's heads, compress keys, or mix residual streams.
        r"weights_proj|compressor\.\w+|\w*hyper_connection\w*\.\w+|\w+_res_proj",
    ]
)
# Releases also leave embeddings, heads, adapters, and towers with their projectors. The first
# words count anywhere in a name, the second as the weight's own module, the third as any parent.
_OTHER_WORDS = r"embed|norm|conv|lora|router|vision|visual|audio|projector|merger|resampler"
_OTHER_MODULES = r"\w*head|\w+_gate|wte|wpe|shared|score|classifier|output|output_layer|qa_outputs"
_OTHER_PARENTS = r"(?:lm|v|value)_head|vit|vit_\w+|vpm|apm|mlp1|aligner|connector|image_\w+|altup"

_UNSCALED = re.compile(rf"(?:^|\.)(?:{_UNSCALED_MODULES})\.weight$")
_OTHER = re.compile(
    rf"{_OTHER_WORDS}|(?:^|\.)(?:(?:{_OTHER_MODULES})\.weight$|(?:{_OTHER_PARENTS})\.)"
)
_EXPERT = re.compile(r"(.*\.experts)\.[0-9]+\.")
# transformers holds Llama 4's stacks transposed, and its FP8 layers cannot take them that way.
_LLAMA4_STACK = re.compile(r"\.feed_forward\.experts\.(?:gate_up|down)_proj$")
# DeepSeek's releases quantize this layer although its last block is partial, and engines are built
# for those. With that many rows, transformers fails where it dequantizes, and does not misread it.
_LATENT, _LATENT_ROWS = ".kv_a_proj_with_mqa.weight", 576
_UNLOADABLE = (
    "transformers cannot load a quantized {}, since it splits fused weights as it loads them. "
    "Leave out quantize."
)
_LOST_UNDER_FP8 = (
    "transformers takes these tensors of an FP8 checkpoint for scales, and would load the model "
    'without them. Choose quantize="fp8-channel":'
)
_DROPPED_BESIDE_PACKED = (
    "transformers 5.27 fails to load a packed checkpoint in which it has to join or rearrange "
    'unquantized weights. HFReader reads it. For transformers, choose quantize="fp8":'
)
_MISFIT_EXPERTS = (
    "transformers' FP8 layers cannot take the place of these experts, which are most of the "
    'model. Choose quantize="fp8-channel" if each expert is stored apart, or leave it out:'
)
_UNSUPPORTED_STACKS = (
    "The format has no place for these stacks of experts, which are most of the model, and they "
    'cannot be stored one by one. Stacks take "fp8", or "mxfp4" if they are gpt-oss\'s, and Llama '
    "4's take neither:"
)
_LEFT_STACKS = (
    "These stacks of experts stay unquantized, since transformers 5.27 would ignore their scales "
    "on a CPU. They are quantized if the source has them in FP8:"
)
_MISREAD_BLOCKS = (
    "These weights end in a partial block. transformers 5.27 reads them on a GPU with FP8, but not "
    'where it has to dequantize. For that, choose quantize="fp8-channel":'
)
_MISREAD_STACKS = (
    "Where it has to dequantize, as on a CPU, transformers 5.27 ignores the scales of stacked "
    "experts. It reads them on a GPU, and so does HFReader:"
)


class QuantizationSelector:
    """Decides which of a checkpoint's `tensors` are saved in one quantized format."""

    def __init__(
        self, output: OutputMetadata, tensors: Mapping[str, TensorInfo], format: QuantFormat
    ) -> None:
        self._output, self._tensors, self._format = output, tensors, format

    def choose(self, already_quantized: Set[str]) -> list[str]:
        """Returns the weights to quantize, including those that the model holds quantized."""
        chosen = self.storable(
            name for name in self._tensors if name in already_quantized or self.is_quantizable(name)
        )
        if unsupported := sorted(self._stacks.difference(chosen, self._left_stacks)):
            raise Error(listing(_UNSUPPORTED_STACKS, unsupported))
        if not chosen:
            needs = " with inputs in multiples of 32" * self._format.power_of_two
            raise Error(f"quantize finds no weight of a linear layer{needs}: leave it out.")
        if self._output.options.writes_config:
            self._check_loadable(set(chosen))
            if self._is_fp8_method and self._output.config.get("model_type"):
                self._warn_of_misreading(set(chosen) - already_quantized)
        if left := sorted(self._left_stacks - set(chosen)):
            warnings.warn(listing(_LEFT_STACKS, left), stacklevel=1)
        return chosen

    def is_quantizable(self, name: str) -> bool:
        """Tells whether loaders accept the tensor quantized, provided that the format stores it."""
        shape, dtype = self._tensors[name]
        if dtype not in FLOATS or 0 in shape or _LLAMA4_STACK.search(name):
            return False
        if _kind_of(name, self._output.architecture) != "linear":
            return False
        if f"{name}_bias" in self._tensors:
            return self._format == formats.MXFP4_STACKS
        left = self._left_by_transformers, self._left_for_partial_blocks, self._left_stacks
        if any(name in names for names in left):
            return False
        return not self._is_left_by_source(name)

    def storable(self, names: Iterable[str]) -> list[str]:
        """Returns those of `names` that the format can store.

        A loader treats a layer's experts as one module, so it gets all of them or none.
        """
        fitting = [n for n in names if formats.can_hold(n, self._tensors[n].shape, self._format)]
        left = set(modules_of(self._tensors, self._tensors.keys() - set(fitting)))
        return [name for name in fitting if not (m := _EXPERT.match(name)) or m[1] not in left]

    def excluded_modules(self, chosen: Set[str]) -> list[str]:
        """Returns the modules that are not quantized, by their stored names and transformers'.

        A tied head is among them, although it is not stored.
        """
        modules = {*modules_of(self._tensors, self._tensors.keys() - chosen)}
        modules |= set() if "lm_head.weight" in chosen else {"lm_head"}
        left = [n for n, (stored, _) in self._replaceable.items() if chosen.isdisjoint(stored)]
        modules.update(left)
        if self._quantizers and self._is_fp8_method:
            modules.update(*map(self._quantizers.as_exclusions, left))
        if self._reference is None and (architecture := self._output.architecture):
            modules |= set(map(architecture.name_in_memory, modules))
        return sorted(modules)

    def with_loader_settings(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the model's config, with the settings that only its quantized layers read."""
        added = fp8_settings(model_config.text_of(config)) if self._is_fp8_method else {}
        return model_config.with_text(config, added) if added else config

    def _check_loadable(self, chosen: Set[str]) -> None:
        """Refuses a checkpoint that transformers would fail to load, or load as another model.

        A packed checkpoint that fails there only gets a warning, since inference engines take it.
        """
        if not (self._reference and (quantizers := self._quantizers)):
            return
        if quantizers.splits_weights():
            raise Error(_UNLOADABLE.format(self._reference.label))
        if not self._format.is_fp8 and self._format != formats.MXFP4_STACKS:
            plain = (
                name for name in self._reference.converted - chosen if name.endswith(".weight")
            )
            if dropped := sorted(plain):
                warnings.warn(listing(_DROPPED_BESIDE_PACKED, dropped), stacklevel=1)
        if not self._is_fp8_method:
            return
        if lost := quantizers.lost_under_fp8():
            raise Error(listing(_LOST_UNDER_FP8, lost))
        misfits = quantizers.misfit_fp8_experts()
        if misfit := [n for n in misfits if not chosen.isdisjoint(self._replaceable[n].stored)]:
            raise Error(listing(_MISFIT_EXPERTS, misfit))

    def _warn_of_misreading(self, encoded: Set[str]) -> None:
        """Warns of what transformers cannot dequantize, unless the source has it so already."""
        if partial := sorted(self._partial & encoded):
            warnings.warn(listing(_MISREAD_BLOCKS, partial), stacklevel=1)
        if misread := sorted(n for n in self._stacks & encoded if not self._is_so_in_source(n)):
            warnings.warn(listing(_MISREAD_STACKS, misread), stacklevel=1)

    @cached_property
    def _is_fp8_method(self) -> bool:
        return bool(formats.settings_for(self._format, [])["quant_method"] == "fp8")

    @cached_property
    def _stacks(self) -> set[str]:
        return {name for name, info in self._tensors.items() if formats.is_stack(name, info.shape)}

    @cached_property
    def _left_stacks(self) -> Set[str]:
        """The stacks of experts that are left, since transformers would ignore their scales.

        They are quantized if the source or the model's own releases have them in FP8, and in the
        sync of a model that has a family, since its receiver is an inference engine.
        """
        output, architecture = self._output, self._output.architecture
        known = architecture and (
            architecture.family.fp8_stacks or not output.options.writes_config
        )
        if not (self._stacks and self._is_fp8_method):
            return set()
        if self._source_has_same_qdata:
            return set(filter(self._is_left_by_source, self._stacks))
        if known or not (output.reference or output.classes.likeliest):
            return set()
        # A family's stacks that the format cannot hold at all are refused instead.
        unfit = (n for n in self._stacks if f"{n}_bias" in self._tensors or _LLAMA4_STACK.search(n))
        return self._stacks.difference(unfit if architecture else ())

    @cached_property
    def _partial(self) -> set[str]:
        """The weights that would end in a partial block, and do not in the source."""
        shapes = {info.shape for info in self._tensors.values() if len(info.shape) > 1}
        odd = {each for each in shapes if formats.has_partial_block(each, self._format.block_shape)}
        names = (name for name, info in self._tensors.items() if info.shape in odd)
        return {name for name in names if not self._is_so_in_source(name)}

    @cached_property
    def _left_for_partial_blocks(self) -> Set[str]:
        """The odd weights that end in a partial block, which transformers misreads on a CPU.

        Experts are not among them, and nothing is if the model's own width ends in a partial block,
        since little would remain to quantize. Layers that inference engines fuse are left together.
        """
        width = model_config.text_of(self._output.config).get("hidden_size")
        if not (self._is_fp8_method and isinstance(width, int)):
            return set()
        if formats.has_partial_block((width, width), self._format.block_shape):
            return set()
        partial = {formats.fused_name(name) for name in self._partial if self._may_be_left(name)}
        return {n for n in self._tensors if formats.fused_name(n) in partial} if partial else set()

    def _may_be_left(self, name: str) -> bool:
        shape = self._tensors[name].shape
        if name.endswith(_LATENT):
            return self._output.options.writes_config and shape[0] != _LATENT_ROWS
        return len(shape) == 2 and ".experts." not in name

    def _is_so_in_source(self, name: str) -> bool:
        """Tells whether the source has this weight under the `fp8` method, in the same blocks."""
        source = self._output.options.source
        if not (source and name in source.quantized_weights and source.scheme.method == "fp8"):
            return False
        return self._format.block_shape in source.scheme.block_shapes

    def _is_left_by_source(self, name: str) -> bool:
        """Tells whether the source is quantized to the same dtype, and leaves this tensor."""
        source = self._output.options.source
        if not (source and self._source_has_same_qdata):
            return False
        return name in source.names and name not in source.quantized_weights

    @cached_property
    def _source_has_same_qdata(self) -> bool:
        source = self._output.options.source
        first = source.quantized(next(iter(source.quantized_weights), "")) if source else None
        return first is not None and first.qdata.info.dtype == self._format.qdata_dtype

    @cached_property
    def _replaceable(self) -> Mapping[str, Replaceable]:
        """The modules that transformers' quantizers might replace, as the reference lists them."""
        return self._quantizers.modules if self._quantizers else {}

    @cached_property
    def _quantizers(self) -> Quantizers | None:
        return Quantizers(self._reference) if self._reference else None

    @cached_property
    def _left_by_transformers(self) -> Set[str]:
        """The stored tensors that some quantizer of transformers would load unquantized."""
        # compressed-tensors' loader takes the parts of a joined linear layer for experts.
        replaced = (
            name
            for module, (stored, always) in self._replaceable.items()
            if always and (self._is_fp8_method or len(stored) == 1 or module.endswith(".experts"))
            for name in stored
        )
        return self._reference.loaded.difference(replaced) if self._reference else set()

    @cached_property
    def _reference(self) -> ReferenceModel | None:
        """The transformers model to consult. None if the family describes the whole model."""
        output = self._output
        if output.architecture is None:
            return output.reference
        irregular = output.architecture.family.irregular
        return (output.reference or output.classes.likeliest) if irregular else None


def is_never_scaled(name: str, architecture: Architecture | None) -> bool:
    """Tells whether a weight is saved as plain values even if the model trains it in FP8."""
    return _kind_of(name, architecture) == "unscaled"


def modules_of(tensors: Mapping[str, TensorInfo], names: Iterable[str]) -> list[str]:
    """Returns the modules of the tensors `names` that a loader might expect to be quantized."""
    modules = set()
    for name in names:
        shape = tensors[name].shape
        if (len(shape) == 2 and name.endswith(".weight")) or formats.is_stack(name, shape):
            modules.update([name.rpartition(".")[0], *_EXPERT.findall(name)])
    return sorted(modules)


def _kind_of(name: str, architecture: Architecture | None) -> RoleKind:
    """Returns the kind that the family gives a tensor, or else the kind that its name suggests."""
    if kind := architecture and architecture.kind_of(name):
        return kind
    if _UNSCALED.search(name):
        return "unscaled"
    return "other" if _OTHER.search(name) else "linear"
