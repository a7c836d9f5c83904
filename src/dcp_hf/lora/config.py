"""`adapter_config.json`: each module's rank and scaling, read as PEFT reads them."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from dcp_hf.errors import Error
from dcp_hf.names import ADAPTER_CONFIG

_CHOICES = 6

# With any of these set, the adapter is not `scale * B @ A` on the layers that its tensors name.
_VARIANTS = {
    "use_dora": "DoRA",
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
_REBASING = ("pissa", "corda", "astra", "olora", "loftq", "lora_ga")
# These use a randomised SVD, and so give other base weights each time.
_RANDOMISED = ("pissa_niter", "lora_ga")


class Scaling(NamedTuple):
    rank: int
    alpha: float
    rslora: bool = False

    @classmethod
    def giving(cls, scale: float, rank: int, alpha: float) -> "Scaling":
        """With that alpha, if it explains the scale."""
        for each in (cls(rank, alpha), cls(rank, alpha, rslora=True)):
            if math.isclose(each.scale, scale):
                return each
        return cls(rank, scale * rank)

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)

    def restated(self, rank: int, *, rslora: bool) -> "Scaling":
        """The same scale in other terms."""
        if (rank, rslora) == (self.rank, self.rslora):
            return self
        alpha = self.scale * (math.sqrt(rank) if rslora else rank)
        return Scaling(rank, round(alpha) if math.isclose(alpha, round(alpha)) else alpha, rslora)

    def agrees_with(self, other: "Scaling") -> bool:
        return math.isclose(self.scale, other.scale, rel_tol=1e-6)

    def __str__(self) -> str:
        return (
            f"{self.scale:.6g} (alpha {self.alpha:g}, rank {self.rank}{', rsLoRA' * self.rslora})"
        )


class AdapterConfig:
    """`label` says where the fields come from. Making one checks them."""

    def __init__(self, fields: Mapping[str, Any], label: str = ADAPTER_CONFIG) -> None:
        self.fields, self._label = fields, label
        if (kind := fields.get("peft_type", "LORA")) != "LORA":
            raise Error(f"{label} sets peft_type to {kind!r}, but only 'LORA' is supported.")
        for key in ("use_rslora", "use_dora", "lora_bias"):
            if not isinstance(fields.get(key), bool | None):
                raise self._invalid(key, fields[key], "true or false")
        if variants := [f"{key} ({name})" for key, name in _VARIANTS.items() if fields.get(key)]:
            raise Error(
                f"{label} sets {' and '.join(variants)}, but only plain LoRA and rsLoRA are "
                "supported: load and save this adapter with PEFT."
            )
        self._ranks = self._numbers("r", "rank_pattern")
        self._alphas = self._numbers("lora_alpha", "alpha_pattern")
        saved = fields.get("modules_to_save") or []
        if not isinstance(saved, list) or not all(isinstance(each, str) for each in saved):
            raise self._invalid("modules_to_save", saved, "a list of names")
        self._saved: list[str] = saved

    @property
    def rebasing(self) -> str | None:
        """The initialization, if the adapter goes with other base weights than the stored ones."""
        return rebasing_of(self.fields)

    @property
    def rslora(self) -> bool:
        return bool(self.fields.get("use_rslora"))

    def rank(self, module: str) -> int | None:
        rank = _first(self._ranks, module)
        return None if rank is None else int(rank)

    def scaling(self, module: str, rank: int) -> Scaling | None:
        """None if no alpha is stated."""
        alpha = _first(self._alphas, module)
        return None if alpha is None else Scaling(rank, alpha, self.rslora)

    def saves(self, tensor: str) -> bool:
        """Whether the tensor is of one of `modules_to_save`."""
        return any(f".{module}." in f".{tensor}" for module in self._saved)

    def _numbers(self, key: str, patterns: str) -> list[tuple[re.Pattern[str], float]]:
        """Each pattern with its number, and then one that matches all."""
        listed = self.fields.get(patterns) or {}
        if not isinstance(listed, dict):
            raise self._invalid(patterns, listed, "an object")
        stated = [(f"{patterns}[{p!r}]", p, value) for p, value in listed.items()]
        stated += [(key, ".*", self.fields[key])] if key in self.fields else []
        found = []
        for where, pattern, value in stated:
            if key == "r" and not (type(value) is int and value > 0):
                raise self._invalid(where, value, "a whole number above 0")
            if type(value) not in (int, float) or not abs(value) < 1e30:
                raise self._invalid(where, value, "a number")
            if _backtracks(pattern):
                raise Error(
                    f"{self._label} has {where}, which may take too long to match. Simplify it: "
                    f"no repeated group, and at most {_CHOICES} repeats and {_CHOICES} choices."
                )
            try:
                found.append((re.compile(rf"(.*\.)?({pattern})$"), value))
            except (re.error, OverflowError, RecursionError) as cause:
                raise Error(
                    f"{self._label} has {where}, which is not a regular expression ({cause}): "
                    "correct it."
                ) from None
        return found

    def _invalid(self, key: str, value: object, expected: str) -> Error:
        return Error(
            f"{self._label} sets {key} to {value!r}, but it must be {expected}: correct it."
        )


def rebasing_of(fields: Mapping[str, Any]) -> str | None:
    """Gives an adapter's initialization, if that changes the base weights."""
    method = str(fields.get("init_lora_weights")).lower()
    return method if method.startswith(_REBASING) else None


def is_repeatable(method: str) -> bool:
    return not method.startswith(_RANDOMISED)


def _backtracks(pattern: str) -> bool:
    """Whether it has one of the forms for which `re` needs exponential time."""
    bare = re.sub(r"\\.|\(\?", "_", pattern)
    counts = (len(re.findall(form, bare)) for form in (r"[*+?{]", r"\|[^|)]*\)"))
    return max(counts) > _CHOICES or bool(re.search(r"\)[*+{]", bare))


def _first(numbers: list[tuple[re.Pattern[str], float]], module: str) -> float | None:
    return next((number for pattern, number in numbers if pattern.match(module)), None)
