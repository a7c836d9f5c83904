"""Which weights `quantize=` quantizes, and which modules the config must then list as left."""

import re
import warnings
from collections.abc import Iterable, Mapping, Set
from functools import cached_property

from dcp_hf.catalog import FLOATS, TensorInfo
from dcp_hf.errors import Error, listing
from dcp_hf.families import Architecture
from dcp_hf.layouts.transformers.reference import ReferenceModel
from dcp_hf.planners.save.output import OutputMetadata
from dcp_hf.quant import formats
from dcp_hf.quant.encoding import Form

# Linear layers that models' own FP8 releases leave as they are. Inference engines build most of
# them without a scale, so their codes would be taken for values.
_NEVER_SCALED = "|".join(
    [
        # Routers, and the gates of shared experts.
        r"(?:\w+_)?router(?:\.\w+)?|gate(?:\.wg)?|shared_expert_gate",
        # The projection at the start of a multi-token prediction layer.
        r"eh_proj|mtp\.fc\w*|mtp_linear_proj\.[0-9]+|mtp_layers\.[0-9]+\.input_proj",
        # The decay, step and gates of linear attention, which have a few outputs or a low rank.
        r"in_proj_(?:a|b|ba)|(?:[fg]_)?[ab]_proj|self_attn\.g_proj",
        # What weighs an indexer's heads, compresses keys, or mixes residual streams.
        r"weights_proj|compressor\.\w+|\w*hyper_connection\w*\.\w+|\w+_res_proj",
    ]
)
# The rest of what releases leave: embeddings, heads, adapters, and towers with their projectors.
_KEPT_ANYWHERE = r"embed|norm|conv|lora|router|vision|visual|audio|projector|merger|resampler"
_KEPT_MODULES = r"\w*head|\w+_gate|wte|wpe|shared|score|classifier|output|output_layer|qa_outputs"
_KEPT_PARTS = r"(?:lm|v|value)_head|vit|vit_\w+|vpm|apm|mlp1|aligner|connector|image_\w+|altup"

_UNSCALED = re.compile(rf"(?:^|\.)(?:{_NEVER_SCALED})\.weight$")
_KEPT = re.compile(
    rf"{_KEPT_ANYWHERE}|(?:^|\.)(?:(?:{_NEVER_SCALED}|{_KEPT_MODULES})\.weight$|(?:{_KEPT_PARTS})\.)"
)
_EXPERT = re.compile(r"(.*\.experts)\.[0-9]+\.")
# transformers holds Llama 4's stacks transposed, and its FP8 layers cannot take them so.
_LLAMA4_STACK = re.compile(r"\.feed_forward\.experts\.(?:gate_up|down)_proj$")
_STACKED = (
    "The format has no place for these stacks of experts, which are most of the model. Stacks take "
    '"fp8", or "mxfp4" if they are gpt-oss\'s, and Llama 4\'s take neither:'
)
_MISREAD = (
    "Where it has to dequantize, as on a CPU, transformers 5.27 ignores the scales of stacked "
    "experts. It reads them on a GPU, and so does HFReader:"
)


class QuantizationSelector:
    """Where no family describes the whole model, transformers says what is a linear layer."""

    def __init__(
        self, output: OutputMetadata, tensors: Mapping[str, TensorInfo], form: Form
    ) -> None:
        self._output, self._tensors, self._form = output, tensors, form

    def choose(self, held: Set[str]) -> list[str]:
        """`held` are quantized in the model already."""
        chosen = self.storable(n for n in self._tensors if n in held or self.is_quantizable(n))
        stacks = {
            name for name, info in self._tensors.items() if formats.is_stack(name, info.shape)
        }
        if left := sorted(stacks.difference(chosen)):
            raise Error(listing(_STACKED, left))
        if not chosen:
            needs = " with inputs in multiples of 32" * self._form.exponents
            raise Error(f"quantize finds no weight of a linear layer{needs}: leave it out.")
        if not self._form.exponents and (misread := sorted(stacks - held)):
            warnings.warn(listing(_MISREAD, misread), stacklevel=1)
        return chosen

    def is_quantizable(self, name: str) -> bool:
        shape, dtype = self._tensors[name]
        if dtype not in FLOATS or 0 in shape or _KEPT.search(name) or _LLAMA4_STACK.search(name):
            return False
        if f"{name}_bias" in self._tensors:
            return self._form == formats.MXFP4_STACKS
        return name not in self._vetoed and not self._left_by_source(name)

    def storable(self, names: Iterable[str]) -> list[str]:
        """A layer's experts are one module to a loader, and so go together or not at all."""
        fit = [n for n in names if formats.can_hold(n, self._tensors[n].shape, self._form)]
        split = set(modules_of(self._tensors, self._tensors.keys() - set(fit)))
        return [name for name in fit if not (m := _EXPERT.match(name)) or m[1] not in split]

    def excluded_modules(self, chosen: Set[str]) -> list[str]:
        """In the stored spelling and in transformers'. A tied head is one, though not stored."""
        modules = {*modules_of(self._tensors, self._tensors.keys() - chosen)}
        modules |= set() if "lm_head.weight" in chosen else {"lm_head"}
        modules |= {n for n, (stored, _) in self._multipliers.items() if chosen.isdisjoint(stored)}
        if self._reference is None and (architecture := self._output.architecture):
            modules |= set(map(architecture.nested, modules))
        return sorted(modules)

    def _left_by_source(self, name: str) -> bool:
        """Tells whether the source is a release with the same kind of codes, and leaves this."""
        source = self._output.recipe.source
        if not (source and self._source_has_these_codes):
            return False
        return name in source.names and name not in source.encoded

    @cached_property
    def _source_has_these_codes(self) -> bool:
        source = self._output.recipe.source
        first = source.quantized(next(iter(source.encoded), "")) if source else None
        return first is not None and first.qdata.info.dtype == self._form.qdata

    @cached_property
    def _multipliers(self) -> Mapping[str, tuple[list[str], bool]]:
        return self._reference.multipliers if self._reference else {}

    @cached_property
    def _vetoed(self) -> Set[str]:
        usual = (name for stored, usual in self._multipliers.values() if usual for name in stored)
        return self._reference.loaded.difference(usual) if self._reference else set()

    @cached_property
    def _reference(self) -> ReferenceModel | None:
        output = self._output
        if output.architecture is None:
            return output.reference
        irregular = output.architecture.family.irregular
        return (output.reference or output.classes.likeliest) if irregular else None


def is_never_scaled(name: str, architecture: Architecture | None) -> bool:
    """Tells whether a weight is saved as values even if the model trains it in FP8."""
    return bool(_UNSCALED.search(name))


def modules_of(tensors: Mapping[str, TensorInfo], names: Iterable[str]) -> list[str]:
    """Those of these tensors' modules that a loader might expect to be quantized."""
    modules = set()
    for name in names:
        shape = tensors[name].shape
        if (len(shape) == 2 and name.endswith(".weight")) or formats.is_stack(name, shape):
            modules.update([name.rpartition(".")[0], *_EXPERT.findall(name)])
    return sorted(modules)
