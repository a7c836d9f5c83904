"""How each module is quantized, and how `config.json` and `quant_cfg.json` say so."""

from fnmatch import fnmatchcase
from typing import Any

from dcp_hf.errors import Error, Problems, listing
from dcp_hf.layouts.framework import ConversionSource
from dcp_hf.layouts.trtllm.algorithms import AWQ, ROWWISE, QuantAlgorithm, algorithm_of
from dcp_hf.layouts.trtllm.modules import ModuleGroup, experts_of, layer_prefix, module_groups
from dcp_hf.layouts.trtllm.options import WEIGHT_ONLY, TrtllmOptions
from dcp_hf.pieces import Stored

MIXED = "MIXED_PRECISION"
# A list replaces TensorRT-LLM's default. Weight-only quantization matches it against the names of
# tensors as well as of modules, hence the last star.
_NEVER = ("*lm_head*", "*vocab_embedding*", "*router*", "*shared_expert_gate*")
# The rowwise kernels replace a whole block, and the norm before it, which then quantizes.
_BLOCK_NORMS = {"attention": "input_layernorm", "mlp": "post_layernorm"}

_REMEDY = "Exclude them, or give a dtype to dequantize everything:"
_UNKNOWN = (
    "TensorRT-LLM takes FP8 by tensor or by row, NVFP4 with input scales, and INT4 in groups of 64 "
    f"or 128, with a tensor for each expert. These modules are quantized otherwise. {_REMEDY}"
)
_UNEVEN = f"These modules join weights that are not quantized alike. {_REMEDY}"
_NOT_ROWWISE = (
    "TensorRT-LLM has rowwise FP8, which uncalibrated FP8 needs too, only for whole attention and "
    f"MLP blocks without experts or QK norms, and beside no other algorithm. {_REMEDY}"
)
_SHARED = f"In mixed precision a shared expert must be quantized as the others are. {_REMEDY}"
_CONTRADICTED = "These do not have the shapes that config.json implies. Restore the model's own:"

# By the names of its modules. None for one that stays in floating point.
_Layer = dict[str, QuantAlgorithm | None]


class QuantizationSettings:
    def __init__(self, source: ConversionSource, options: TrtllmOptions) -> None:
        self._source, self._options, self._units = source, options, module_groups(source)
        if options.weight_only and source.quantized:
            raise Error("weight_only starts from float weights: give a dtype to dequantize these.")
        if options.exclude and not (options.weight_only or source.quantized):
            raise Error("exclude has no effect where nothing is quantized: leave it out.")
        self._problems, self._unmatched = Problems(), set(options.exclude)
        # Whether any AWQ weight has zero points, and a scale for each input. All then get them.
        self.zeros = self.smoothed = False
        self.layers: list[_Layer] = []
        for layer in range(source.sizes.layers):
            chosen = [(unit, self._choose(unit, layer)) for unit in self._units]
            self.layers.append({module.name: each for unit, each in chosen for module in unit})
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
        return max((each.multiple for each in self.algorithms), default=1)

    def quantization(self) -> dict[str, Any]:
        """For `config.json`."""
        if self.mixed or not self.algorithms:
            return {"quant_algo": MIXED if self.mixed else None}
        (algorithm,), excluded = self.algorithms, list(_NEVER)
        for index, layer in enumerate(self._local):
            plain = [name for name, each in layer.items() if each is None]
            if algorithm.name == ROWWISE:
                blocks = dict.fromkeys(name.partition(".")[0] for name in plain)
                plain = [each for block in blocks for each in (block, _BLOCK_NORMS[block])]
            excluded += [f"{layer_prefix(index)}{name}*" for name in plain]
            # Experts are quantized by the module that holds them.
            if experts_of(self._source) and layer["mlp.fc"] is None:
                excluded.append(f"{layer_prefix(index)}mlp")
        return self._settings(algorithm) | {"exclude_modules": excluded}

    def quantized_layers(self) -> dict[str, dict[str, Any]]:
        """For `quant_cfg.json`."""
        found = {}
        for index, layer in enumerate(self._local):
            holder = {"mlp": layer["mlp.fc"]} if experts_of(self._source) else {}
            for name, algorithm in (holder | layer).items():
                if algorithm:
                    found[layer_prefix(index) + name] = self._settings(algorithm)
        return found

    def _settings(self, algorithm: QuantAlgorithm) -> dict[str, Any]:
        settings: dict[str, Any] = {"quant_algo": algorithm.name}
        if algorithm.group:
            settings["group_size"] = algorithm.group
        if algorithm.name == AWQ:
            settings |= {"has_zero_point": self.zeros, "pre_quant_scale": self.smoothed}
        bound = self._source.catalog.scheme.settings.get("activation_scale_ub")
        if algorithm.name == ROWWISE and isinstance(bound, int | float):
            settings["clamp_val"] = [-float(bound), float(bound)]
        return settings

    def _choose(self, unit: ModuleGroup, layer: int) -> QuantAlgorithm | None:
        source, options = self._source, self._options
        names = [layer_prefix(layer) + module.name for module in unit]
        if globs := {g for g in options.exclude for name in names if fnmatchcase(name, g)}:
            self._unmatched -= globs
            return None
        if not source.quantized:
            return QuantAlgorithm(WEIGHT_ONLY[options.weight_only]) if options.weight_only else None
        found: set[QuantAlgorithm | None] = set()
        for module in unit:
            for place in module.places(layer, experts_of(source)):
                for role in module.roles:
                    expr = source.architecture.tensor(role, place)
                    weight = source.catalog.quantized(source.architecture.name(role, place))
                    if weight is None:
                        found.add(None)
                    elif not (isinstance(expr, Stored) and (one := algorithm_of(source, weight))):
                        self._problems.add(_UNKNOWN, layer_prefix(layer) + module.name)
                    elif weight.shape != expr.shape:
                        self._problems.add(_CONTRADICTED, weight.name)
                    else:
                        found.add(one)
                        self.zeros |= "zero" in weight.operands
                        self.smoothed |= "column_factor" in weight.operands
        if len(found) > 1:
            self._problems.add(_UNEVEN, " and ".join(names))
        return next(iter(found), None)

    def _check(self, index: int) -> None:
        source, layer = self._source, self.layers[index]
        normed = "q_norm" in source.family.attention(source.sizes, index)
        for block, unfit in (("attention", normed), ("mlp", bool(experts_of(source)))):
            found = {each for name, each in layer.items() if name.startswith(block)}
            if QuantAlgorithm(ROWWISE) in found and (unfit or self.mixed or len(found) > 1):
                self._problems.add(_NOT_ROWWISE, f"{layer_prefix(index)}{block}.*")
            elif block == "mlp" and unfit and self.mixed and layer["mlp.fc"] and len(found) > 1:
                self._problems.add(_SHARED, f"{layer_prefix(index)}{block}.*")

    def _by_local_index(self) -> list[_Layer]:
        """Every stage counts its layers from 0, and all of them read the same settings."""
        first, *others = self._options.stages(len(self.layers))
        for stage in others:
            for index, layer in enumerate(stage):
                if self.layers[layer] != self.layers[index]:
                    raise Error(
                        f"Layers {index} and {layer} are not quantized alike, but have the same "
                        "name in their stages: use pp=1, or exclude the same modules from both."
                    )
        return self.layers[: len(first)]
