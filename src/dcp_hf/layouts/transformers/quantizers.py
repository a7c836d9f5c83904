"""This module tells what transformers' quantizers would make of a model's quantized checkpoint.

They replace linear layers and stacks of experts with their own, and send scales through the model's
renamings and conversions, which were written for plain weights. Not every model survives that.
"""

import copy
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch

from dcp_hf.layouts.transformers.reference import ReferenceModel
from dcp_hf.layouts.transformers.renaming import conversion_groups


class Replaceable(NamedTuple):
    """A `Replaceable` is a linear layer or a stack of experts, which a quantizer might replace."""

    # The names of its stored weights.
    stored: list[str]
    # Whether every quantizer would replace it, and load its scales.
    always: bool


class Quantizers:
    """`Quantizers` answers for transformers' quantizers, about one reference model."""

    def __init__(self, reference: ReferenceModel) -> None:
        self._reference, self._model = reference, reference.model

    @cached_property
    def modules(self) -> dict[str, Replaceable]:
        """The modules that a quantizer might replace, by their names in memory."""
        reference, modules = self._reference, {}
        for name, module in self._model.named_modules():
            if isinstance(module, torch.nn.Linear):
                weights, usual = [f"{name}.weight"], type(module) is torch.nn.Linear
            elif name.endswith(".experts"):
                stacks = module.named_parameters(name, recurse=False)
                weights = [key for key, tensor in stacks if tensor.dim() == 3]
                usual = not any(getattr(module, key, True) for key in ("is_transposed", "has_bias"))
            else:
                continue
            # A conversion that splits or permutes a weight cannot do so to its scales. Those of a
            # stack are transposed with it.
            harmless = {"Transpose"} if name.endswith(".experts") else set()
            usual = usual and not any(
                reference.is_tied(weight)
                or reference.keeps_in_fp32(weight, torch.float16)
                or reference.rearrangements(weight) - harmless
                for weight in weights
            )
            modules[name] = Replaceable([s for w in weights for s in reference.sources(w)], usual)
        return modules

    def splits_weights(self) -> bool:
        """Returns whether a conversion would have to split a weight together with its scales.

        Loads then fail, whichever of the model's layers are quantized.
        """
        try:
            conversions = self._fp8_conversions
        except ValueError:
            return True
        return any(
            len(each.target_patterns) > 1 and "weight_scale_inv" in str(each.source_patterns)
            for each in conversions
        )

    def lost_under_fp8(self) -> list[str]:
        """Returns the stored tensors that the `fp8` method takes for scales, and so never loads."""
        from transformers.core_model_loading import WeightConverter

        names = sorted(name for name in self._reference.loaded if name.endswith(".scale"))
        if not (names and (conversions := self._fp8_conversions)):
            return []
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        renamings = [each for each in conversions if not isinstance(each, WeightConverter)]
        rules = renamings, converters, self._model.base_model_prefix, self._reference.tensors
        groups = conversion_groups(names, *rules).values()
        found = {name for group in groups for members in group.values() for name in members}
        return [name for name in names if name not in found]

    def misfit_fp8_experts(self) -> Iterator[str]:
        """Yields the modules of experts whose FP8 replacement fails, or has other parameters."""
        for name, (_, always) in self.modules.items():
            if always and name.endswith(".experts"):
                module = self._model.get_submodule(name)
                if not _fits_fp8_experts(module, self._model.config.get_text_config()):
                    yield name

    def as_exclusions(self, module: str) -> list[str]:
        """Returns the entries that keep the `fp8` method from replacing a module.

        That method renames each entry as if it were a stored name, and then matches it as a
        pattern. Where this spoils the name, it is also given with its dots escaped.
        """
        renamed = f"{module}."
        for conversion in self._conversions:
            renamed, _ = conversion.rename_source_key(renamed)
        kept = f"{module}.".endswith(renamed)
        return [module] if kept else [module, re.escape(module)]

    @cached_property
    def _conversions(self) -> list[Any]:
        from transformers.conversion_mapping import get_model_conversion_mapping

        return list(get_model_conversion_mapping(self._model))

    @cached_property
    def _fp8_conversions(self) -> list[Any]:
        """The conversions of a load that dequantizes, or none if this version cannot tell them."""
        from transformers import FineGrainedFP8Config
        from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

        try:
            config: Any = FineGrainedFP8Config
            quantizer: Any = FineGrainedFP8HfQuantizer
            quantizer = quantizer(config(dequantize=True), pre_quantized=True)
            return list(quantizer.update_weight_conversions(self._conversions, self._model))
        except (AttributeError, TypeError):
            return []


def fp8_settings(text_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that transformers' FP8 experts read, if a config lacks them."""
    unstated = "silu" if text_config.get("model_type") == "lfm2_moe" else None
    activation = text_config.get("mlp_hidden_act", unstated)
    return {"hidden_act": activation} if activation and "hidden_act" not in text_config else {}


def _fits_fp8_experts(module: torch.nn.Module, text_config: Any) -> bool:
    from transformers.integrations import finegrained_fp8

    if (replacement := getattr(finegrained_fp8, "FP8Experts", None)) is None:
        return True
    config = copy.copy(getattr(module, "config", text_config))
    vars(config).update(fp8_settings({"model_type": config.model_type, **vars(config)}))
    try:
        with torch.device("meta"):
            built = replacement(config, (128, 128), has_gate=getattr(module, "has_gate", True))
    except (AttributeError, KeyError, TypeError):
        return False
    shapes = {name: tensor.shape for name, tensor in built.named_parameters()}
    return all(shapes.get(name) == tensor.shape for name, tensor in module.named_parameters())
