"""Chooses the weights that `quantize=` quantizes, and the modules that the config lists as left.

A tensor that has a role in the model's family is judged by the kind of that role. Any other tensor
is judged by its name, following what the models' own quantized releases do. Where no family
describes the whole model, transformers is also asked which modules are plain linear layers.
"""

import re
import warnings
from collections.abc import Iterable, Mapping, Set
from functools import cached_property

from dcp_hf.catalog import FLOATS, TensorInfo
from dcp_hf.errors import Error, listing
from dcp_hf.families import Architecture
from dcp_hf.families.family import RoleKind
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
_UNSUPPORTED_STACKS = (
    "The format has no place for these stacks of experts, which are most of the model. Stacks take "
    '"fp8", or "mxfp4" if they are gpt-oss\'s, and Llama 4\'s take neither:'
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
        stacks = {
            name for name, info in self._tensors.items() if formats.is_stack(name, info.shape)
        }
        if unsupported := sorted(stacks.difference(chosen)):
            raise Error(listing(_UNSUPPORTED_STACKS, unsupported))
        if not chosen:
            needs = " with inputs in multiples of 32" * self._format.power_of_two
            raise Error(f"quantize finds no weight of a linear layer{needs}: leave it out.")
        if not self._format.power_of_two and (misread := sorted(stacks - already_quantized)):
            warnings.warn(listing(_MISREAD_STACKS, misread), stacklevel=1)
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
        return name not in self._left_by_transformers and not self._is_left_by_source(name)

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
        modules |= {n for n, (stored, _) in self._replaceable.items() if chosen.isdisjoint(stored)}
        if self._reference is None and (architecture := self._output.architecture):
            modules |= set(map(architecture.name_in_memory, modules))
        return sorted(modules)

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
    def _replaceable(self) -> Mapping[str, tuple[list[str], bool]]:
        """The modules that transformers' quantizers might replace, as the reference lists them."""
        return self._reference.linear_modules if self._reference else {}

    @cached_property
    def _left_by_transformers(self) -> Set[str]:
        """The stored tensors that some quantizer of transformers would load unquantized."""
        replaced = (n for stored, always in self._replaceable.values() if always for n in stored)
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
