"""This module decides how each module is quantized, and states it in TensorRT-LLM's configs."""

from fnmatch import fnmatchcase
from typing import Any

from dcp_hf.errors import Error, Problems, listing
from dcp_hf.layouts.framework import ConversionSource
from dcp_hf.layouts.trtllm.algorithms import (
    AWQ_FP8,
    AWQS,
    ROWWISE,
    SMOOTH_QUANT,
    QuantAlgorithm,
    algorithm_of,
)
from dcp_hf.layouts.trtllm.modules import ModuleGroup, experts_of, layer_prefix, module_groups
from dcp_hf.layouts.trtllm.options import WEIGHT_ONLY, TrtllmOptions
from dcp_hf.pieces import Stored

MIXED = "MIXED_PRECISION"
# A list replaces TensorRT-LLM's default. Weight-only quantization matches it against the names of
# tensors as well as of modules, hence the last star.
_NEVER_QUANTIZED = ("*lm_head*", "*vocab_embedding*", "*router*", "*shared_expert_gate*")
# The rowwise kernels replace a whole block, and the norm before it, which then quantizes.
_BLOCK_NORMS = {"attention": "input_layernorm", "mlp": "post_layernorm"}

_REMEDY = "Exclude them, or give a dtype to dequantize everything:"
_UNKNOWN = (
    "TensorRT-LLM takes FP8 by tensor or by row, NVFP4 and symmetric INT8 with input scales, and "
    "INT4 in groups of 64 or 128 (only 128 for W4A8), with a tensor for each expert. These modules "
    f"are quantized otherwise. {_REMEDY}"
)
_UNEVEN = f"These modules join weights that are not quantized alike. {_REMEDY}"
_NOT_ROWWISE = (
    "TensorRT-LLM has rowwise FP8, which uncalibrated FP8 needs too, only for whole attention and "
    "MLP blocks without experts, QK norms or a norm after them, and beside no other algorithm. "
    f"{_REMEDY}"
)
_NOT_FOR_EXPERTS = f"This format has no {AWQ_FP8} or {SMOOTH_QUANT} for routed experts. {_REMEDY}"
_SHARED = f"In mixed precision a shared expert must be quantized as the others are. {_REMEDY}"
_CONTRADICTED = "These do not have the shapes that config.json implies. Restore the model's own:"

# This is each module's algorithm by its name, or None if the module stays in floating point.
_Layer = dict[str, QuantAlgorithm | None]


class QuantizationSettings:
    """This class chooses an algorithm for each linear module of each layer.

    Its constructor raises if TensorRT-LLM cannot run the combination.
    """

    def __init__(self, source: ConversionSource, options: TrtllmOptions) -> None:
        self._source, self._options, self._groups = source, options, module_groups(source)
        if options.weight_only and source.quantized:
            raise Error("weight_only starts from float weights: give a dtype to dequantize these.")
        if options.exclude and not (options.weight_only or source.quantized):
            raise Error("exclude has no effect where nothing is quantized: leave it out.")
        self._problems, self._unmatched = Problems(), set(options.exclude)
        # If any AWQ weight has zero points, or a factor for each input, then all of them get those.
        self.has_zero_points = self.has_input_factors = False
        self.layers: list[_Layer] = []
        self._excluded: list[str] = []
        for layer in range(source.sizes.layers):
            chosen = [(group, self._choose(group, layer)) for group in self._groups]
            self.layers.append({module.name: each for group, each in chosen for module in group})
        self.algorithms = {each for layer in self.layers for each in layer.values() if each}
        self.mixed = len(self.algorithms) > 1
        self._problems.raise_any()
        for layer in range(source.sizes.layers):
            self._check(layer)
        self._problems.raise_any()
        if self._unmatched:
            heading = f"These match no module, such as {layer_prefix(0)}mlp.proj. Correct them:"
            raise Error(listing(heading, sorted(self._unmatched)))
        self._local = self._by_local_index()

    @property
    def multiple(self) -> int:
        """The number of which all the algorithms' kernels need a rank's sizes to be a multiple."""
        return max((each.multiple for each in self.algorithms), default=1)

    def quantization(self) -> dict[str, Any]:
        """Returns the `quantization` section of `config.json`."""
        if self.mixed or not self.algorithms:
            return {"quant_algo": MIXED if self.mixed else None}
        (algorithm,), excluded = self.algorithms, list(_NEVER_QUANTIZED)
        for index, layer in enumerate(self._local):
            unquantized = [name for name, each in layer.items() if each is None]
            if algorithm.name == ROWWISE:
                blocks = dict.fromkeys(name.partition(".")[0] for name in unquantized)
                unquantized = [each for block in blocks for each in (block, _BLOCK_NORMS[block])]
            excluded += [f"{layer_prefix(index)}{name}*" for name in unquantized]
            # Experts are quantized by the module that holds them.
            if experts_of(self._source) and layer["mlp.fc"] is None:
                excluded.append(f"{layer_prefix(index)}mlp")
        return self._settings(algorithm) | {"exclude_modules": excluded}

    def quantized_layers(self) -> dict[str, dict[str, Any]]:
        """Returns each module's settings for `quant_cfg.json`, which mixed precision needs."""
        modules = {}
        for index, layer in enumerate(self._local):
            container = {"mlp": layer["mlp.fc"]} if experts_of(self._source) else {}
            for name, algorithm in (container | layer).items():
                if algorithm:
                    modules[layer_prefix(index) + name] = self._settings(algorithm)
        return modules

    def dequantized(self) -> list[str]:
        """Returns the weights that stay in float even if the source has them quantized."""
        source = self._source
        if not source.quantized:
            return []
        scheme, weights = source.catalog.scheme, list(self._excluded)
        settings = scheme.settings.get("quantization")
        settings = settings if isinstance(settings, dict) else scheme.settings
        # Patterns are searched and not matched, since they may be untrusted regular expressions.
        listed = [settings[key] for key in scheme.exclusions if isinstance(settings.get(key), list)]
        if "lm_head" not in str(listed):
            weights.append(source.architecture.name("head"))
        if (
            "embed"
            in str([settings.get("config_groups"), settings.get("quantized_layers")]).lower()
        ):
            weights.append(source.architecture.name("embedding"))
        return [name for name in weights if name in source.catalog.names]

    def _settings(self, algorithm: QuantAlgorithm) -> dict[str, Any]:
        settings: dict[str, Any] = {"quant_algo": algorithm.name}
        if algorithm.group:
            settings["group_size"] = algorithm.group
        if algorithm.name in AWQS:
            settings |= {
                "has_zero_point": self.has_zero_points,
                "pre_quant_scale": self.has_input_factors,
            }
        bound = self._source.catalog.scheme.settings.get("activation_scale_ub")
        if algorithm.name == ROWWISE and isinstance(bound, int | float):
            settings["clamp_val"] = [-float(bound), float(bound)]
        return settings

    def _choose(self, group: ModuleGroup, layer: int) -> QuantAlgorithm | None:
        """Returns the algorithm of a group of modules, and records why if they can have none."""
        source, options = self._source, self._options
        names = [layer_prefix(layer) + module.name for module in group]
        if globs := {g for g in options.exclude for name in names if fnmatchcase(name, g)}:
            self._unmatched -= globs
            self._excluded += [
                source.architecture.name(role, place)
                for module in group
                for place in module.places(layer, experts_of(source))
                for role in module.roles
            ]
            return None
        if not source.quantized:
            return QuantAlgorithm(WEIGHT_ONLY[options.weight_only]) if options.weight_only else None
        algorithms: set[QuantAlgorithm | None] = set()
        for module in group:
            for place in module.places(layer, experts_of(source)):
                for role in module.roles:
                    expr = source.architecture.tensor(role, place)
                    weight = source.catalog.quantized(source.architecture.name(role, place))
                    if weight is None:
                        algorithms.add(None)
                    elif not (
                        isinstance(expr, Stored) and (algorithm := algorithm_of(source, weight))
                    ):
                        self._problems.add(_UNKNOWN, layer_prefix(layer) + module.name)
                    elif weight.shape != expr.shape:
                        self._problems.add(_CONTRADICTED, weight.name)
                    else:
                        algorithms.add(algorithm)
                        self.has_zero_points |= "zero" in weight.operands
                        self.has_input_factors |= "column_factor" in weight.operands
                        # The loader folds W4A8's input scale into the factors.
                        self.has_input_factors |= algorithm.name == AWQ_FP8
        if len(algorithms) > 1:
            self._problems.add(_UNEVEN, " and ".join(names))
        return next(iter(algorithms), None)

    def _check(self, index: int) -> None:
        """Records a problem if one layer combines algorithms that TensorRT-LLM cannot."""
        source, layer = self._source, self.layers[index]
        normed = "q_norm" in source.family.attention(source.sizes, index)
        routed, normed_after = bool(experts_of(source)), "post_mlp_norm" in source.family.norms
        if routed and layer["mlp.fc"] and layer["mlp.fc"].name in (AWQ_FP8, SMOOTH_QUANT):
            self._problems.add(_NOT_FOR_EXPERTS, f"{layer_prefix(index)}mlp.fc")
        for block, unusual in (("attention", normed), ("mlp", routed)):
            used = {each for name, each in layer.items() if name.startswith(block)}
            no_rowwise = unusual or normed_after
            if QuantAlgorithm(ROWWISE) in used and (no_rowwise or self.mixed or len(used) > 1):
                self._problems.add(_NOT_ROWWISE, f"{layer_prefix(index)}{block}.*")
            elif block == "mlp" and routed and self.mixed and layer["mlp.fc"] and len(used) > 1:
                self._problems.add(_SHARED, f"{layer_prefix(index)}{block}.*")

    def _by_local_index(self) -> list[_Layer]:
        """Returns the algorithms by a layer's index within its stage, which must agree in all.

        Every stage counts its layers from 0, and all of them read the same settings.
        """
        first, *others = self._options.stages(len(self.layers))
        for stage in others:
            for index, layer in enumerate(stage):
                if self.layers[layer] != self.layers[index]:
                    raise Error(
                        f"Layers {index} and {layer} are not quantized alike, but have the same "
                        "name in their stages: use pp=1, or exclude the same modules from both."
                    )
        return self.layers[: len(first)]
