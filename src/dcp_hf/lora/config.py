"""This module reads `adapter_config.json`, and gives each module the scaling that PEFT would."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from dcp_hf.errors import Error
from dcp_hf.names import ADAPTER_CONFIG

# The most repeats, and the most alternations, that a pattern in the config may have.
_PATTERN_LIMIT = 6

# With any of these set, the adapter is neither LoRA nor DoRA on the layers that its tensors name.
_VARIANTS = {
    "lora_bias": "a bias on B",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trainable tokens",
}
# PEFT changes the base weights whenever it makes or loads an adapter with such an initialization.
_BASE_CHANGING_INITS = ("pissa", "corda", "astra", "olora", "loftq", "lora_ga")
# These use a randomized SVD, and so give different base weights each time.
_RANDOMIZED_INITS = ("pissa_niter", "lora_ga")

_Patterns = list[tuple[re.Pattern[str], float]]


class Scaling(NamedTuple):
    """A `Scaling` holds the settings from which PEFT computes the scale of `B @ A`."""

    rank: int
    alpha: float
    rslora: bool = False

    @classmethod
    def from_scale(cls, scale: float, rank: int, alpha: float) -> "Scaling":
        """Returns settings that give `scale`. They have `alpha`, if that explains the scale."""
        for candidate in (cls(rank, alpha), cls(rank, alpha, rslora=True)):
            if math.isclose(candidate.scale, scale):
                return candidate
        return cls(rank, scale * rank)

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)

    def restated(self, rank: int, *, rslora: bool) -> "Scaling":
        """Returns the settings that give the same scale with another rank or formula."""
        if (rank, rslora) == (self.rank, self.rslora):
            return self
        alpha = self.scale * (math.sqrt(rank) if rslora else rank)
        return Scaling(rank, round(alpha) if math.isclose(alpha, round(alpha)) else alpha, rslora)

    def agrees_with(self, other: "Scaling") -> bool:
        """Returns whether both give the same scale."""
        return math.isclose(self.scale, other.scale, rel_tol=1e-6)

    def __str__(self) -> str:
        return (
            f"{self.scale:.6g} (alpha {self.alpha:g}, rank {self.rank}{', rsLoRA' * self.rslora})"
        )


class AdapterConfig:
    """An `AdapterConfig` holds the fields of an adapter's config, which it checks when it is made.

    `label` is what messages call the config.
    """

    def __init__(self, fields: Mapping[str, Any], label: str = ADAPTER_CONFIG) -> None:
        self.fields, self._label = fields, label
        if (kind := fields.get("peft_type", "LORA")) != "LORA":
            raise Error(f"{label} sets peft_type to {kind!r}, but only 'LORA' is supported.")
        for key in ("use_rslora", "use_dora", "lora_bias"):
            if not isinstance(fields.get(key), bool | None):
                raise self._invalid(key, fields[key], "true or false")
        if variants := [f"{key} ({name})" for key, name in _VARIANTS.items() if fields.get(key)]:
            raise Error(
                f"{label} sets {' and '.join(variants)}, but only LoRA, rsLoRA and DoRA are "
                "supported: load and save this adapter with PEFT."
            )
        self._ranks = self._compile_patterns("r", "rank_pattern")
        self._alphas = self._compile_patterns("lora_alpha", "alpha_pattern")
        modules = fields.get("modules_to_save") or []
        if not isinstance(modules, list) or not all(isinstance(name, str) for name in modules):
            raise self._invalid("modules_to_save", modules, "a list of names")
        self._modules_to_save: list[str] = modules

    @property
    def rslora(self) -> bool:
        return bool(self.fields.get("use_rslora"))

    @property
    def dora(self) -> bool:
        return bool(self.fields.get("use_dora"))

    def rank(self, module: str) -> int | None:
        """Returns the module's LoRA rank, or None if the config states none."""
        rank = _first_match(self._ranks, module)
        return None if rank is None else int(rank)

    def scaling(self, module: str, rank: int) -> Scaling | None:
        """Returns the module's scaling at that rank, or None if the config states no alpha."""
        alpha = _first_match(self._alphas, module)
        return None if alpha is None else Scaling(rank, alpha, self.rslora)

    def saves(self, tensor: str) -> bool:
        """Returns whether the tensor belongs to one of `modules_to_save`."""
        return any(f".{module}." in f".{tensor}" for module in self._modules_to_save)

    def _compile_patterns(self, default_key: str, patterns_key: str) -> _Patterns:
        """Returns each pattern with its number, and last the default with one that matches all."""
        patterns = self.fields.get(patterns_key) or {}
        if not isinstance(patterns, dict):
            raise self._invalid(patterns_key, patterns, "an object")
        stated = [(f"{patterns_key}[{p!r}]", p, value) for p, value in patterns.items()]
        if default_key in self.fields:
            stated.append((default_key, ".*", self.fields[default_key]))
        compiled = []
        for where, pattern, value in stated:
            if default_key == "r" and not (type(value) is int and value > 0):
                raise self._invalid(where, value, "a whole number above 0")
            if type(value) not in (int, float) or not abs(value) < 1e30:
                raise self._invalid(where, value, "a number")
            if _may_backtrack(pattern):
                raise Error(
                    f"{self._label} has {where}, which may take too long to match. Simplify it: no "
                    f"repeated group, and at most {_PATTERN_LIMIT} repeats and {_PATTERN_LIMIT} "
                    "choices."
                )
            try:
                compiled.append((re.compile(rf"(.*\.)?({pattern})$"), value))
            except (re.error, OverflowError, RecursionError) as cause:
                raise Error(
                    f"{self._label} has {where}, which is not a regular expression ({cause}): "
                    "correct it."
                ) from None
        return compiled

    def _invalid(self, key: str, value: object, expected: str) -> Error:
        return Error(
            f"{self._label} sets {key} to {value!r}, but it must be {expected}: correct it."
        )


def base_changing_init(fields: Mapping[str, Any]) -> str | None:
    """Returns an adapter's `init_lora_weights`, if that method changes the base weights."""
    method = str(fields.get("init_lora_weights")).lower()
    return method if method.startswith(_BASE_CHANGING_INITS) else None


def is_repeatable(method: str) -> bool:
    """Returns whether an initialization changes the base weights in the same way each time."""
    return not method.startswith(_RANDOMIZED_INITS)


def _may_backtrack(pattern: str) -> bool:
    """Returns whether the pattern has one of the forms for which `re` needs exponential time."""
    unescaped = re.sub(r"\\.|\(\?", "_", pattern)
    counts = (len(re.findall(form, unescaped)) for form in (r"[*+?{]", r"\|[^|)]*\)"))
    return max(counts) > _PATTERN_LIMIT or bool(re.search(r"\)[*+{]", unescaped))


def _first_match(patterns: _Patterns, module: str) -> float | None:
    return next((number for pattern, number in patterns if pattern.match(module)), None)
