"""This module describes RoPE by its frequencies, so that equivalent settings compare equal."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

# Megatron computes its frequencies in fp32, through a power.
_TOLERANCE = 2e-5
_ORIGINAL = "original_max_position_embeddings"
_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
# Megatron's version of Llama 3's scaling has these built in.
LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}


class Rope(NamedTuple):
    """A `Rope` is one model's rotary position embedding."""

    base: float
    # How many of a head's dimensions are rotated.
    width: int
    # The scaling, in the form of transformers' `rope_scaling`.
    scaling: Mapping[str, Any]
    # The factor on the rotated dimensions of queries and keys.
    amplitude: float = 1.0
    # The model's own frequencies, where the fields above do not give them.
    table: Sequence[float] | None = None

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Rope":
        """Builds it from megatron-core's settings, where `inv_freq` is a module's own table."""
        latent = "qk_pos_emb_head_dim" in values
        kind = values["rope_type" if latent else "position_embedding_type"]
        head = values["qk_pos_emb_head_dim" if latent else "kv_channels"]
        width = values.get("rotary_dim") or int(head * min(values.get("rotary_percent") or 1, 1))
        base, prefix = values["rotary_base"], "" if latent else "yarn_"
        if kind not in ("rope", "mrope", "yarn"):
            return cls(base, 0, {})
        yarn = {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}
        factor = yarn.get("rotary_scaling_factor") or 1.0
        amplitude = 1.0
        if kind == "yarn" or not latent:
            pair = yarn.get("mscale"), yarn.get("mscale_all_dim")
            upper, lower = (1.0, 0.0) if None in pair else pair
            amplitude = yarn_scale(factor, upper) / yarn_scale(factor, lower)
        if kind == "yarn":
            scaling = _yarn_scaling(yarn, amplitude, latent=latent) if factor != 1 else {}
            return cls(base, width, scaling, amplitude)

        rope = cls(base, width, {}, amplitude, values.get("inv_freq"))
        if values.get("rope_scaling") and (factor := values.get("rope_scaling_factor", 8.0)) != 1:
            bands = {key: values.get(key) or usual for key, usual in LLAMA3.items()}
            rope = rope._replace(scaling={"rope_type": "llama3", "factor": float(factor), **bands})
        if (stretch := values.get("seq_len_interpolation_factor") or 1) == 1:
            return rope
        if rope.scaling or rope.table:
            return rope._replace(table=[each / stretch for each in rope.frequencies()])
        return rope._replace(scaling={"rope_type": "linear", "factor": float(stretch)})

    def frequencies(self) -> Sequence[float]:
        """Returns the frequency of each rotated pair, after scaling."""
        if self.table is not None:
            return self.table
        plain = [(self.base or 1) ** (-at / self.width) for at in range(0, self.width, 2)]
        factor = self.scaling.get("factor") or 1
        kept = self._unscaled_shares(plain)
        return [f * (share + (1 - share) / factor) for f, share in zip(plain, kept, strict=True)]

    def same_as(self, other: "Rope") -> bool:
        """Tells whether the two rotate and scale alike, to within rounding."""
        return self == other or (
            math.isclose(self.amplitude, other.amplitude, rel_tol=_TOLERANCE)
            and _close(self.frequencies(), other.frequencies())
        )

    def _unscaled_shares(self, plain: Sequence[float]) -> list[float]:
        """Returns how much of each frequency is left unscaled, from 1 for all to 0 for none."""
        scaling, shares = self.scaling, [0.0] * len(plain)
        if scaling.get("rope_type") == "llama3":
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            turns = (scaling[_ORIGINAL] * each / math.tau for each in plain)
            shares = [(each - low) / ((high - low) or 1e-9) for each in turns]
        elif scaling.get("rope_type") == "yarn" and self.base > 1:
            pairs_per_log = self.width / (2 * math.log(self.base))
            first, last = (
                pairs_per_log * math.log(scaling[_ORIGINAL] / (math.tau * scaling.get(key, usual)))
                for key, usual in _BETAS.items()
            )
            if scaling.get("truncate", True):
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, self.width - 1)
            shares = [1 - (at - first) / ((last - first) or 1e-3) for at in range(len(plain))]
        return [min(max(each, 0), 1) for each in shares]


def yarn_scale(factor: float, slope: Any) -> float:
    """Returns YaRN's factor on queries and keys, where `slope` is an `mscale`."""
    return 1.0 if factor <= 1 else 1 + 0.1 * float(slope) * math.log(factor)


def _yarn_scaling(yarn: Mapping[str, Any], amplitude: float, *, latent: bool) -> dict[str, Any]:
    """Returns YaRN's `rope_scaling`, without the values that transformers assumes anyway."""
    factor = float(yarn["rotary_scaling_factor"])
    scaling = {"rope_type": "yarn", "factor": factor, _ORIGINAL: yarn.get(_ORIGINAL) or 4096}
    scaling |= {k: float(yarn[k]) for k, usual in _BETAS.items() if (yarn.get(k) or usual) != usual}
    if yarn.get("correction_range_round_to_int") is False:
        scaling["truncate"] = False
    # Only latent attention reads mscale_all_dim for its softmax scale.
    if latent and yarn.get("mscale_all_dim"):
        scaling |= {key: float(yarn[key]) for key in ("mscale", "mscale_all_dim") if yarn.get(key)}
    if "mscale" not in scaling and not math.isclose(amplitude, yarn_scale(factor, 1)):
        scaling["attention_factor"] = amplitude
    return scaling


def arguments_of(table: Sequence[float], base: Any, width: int) -> dict[str, Any] | None:
    """Returns the arguments from which `RotaryEmbedding` makes this table, or None.

    The module keeps only the table, and callers may replace it. `base` and `width` are tried first.
    """
    if not table or not all(0 < each < math.inf for each in table):
        return None
    width = width if -(-width // 2) == len(table) else 2 * len(table)
    stretch = float(f"{1 / table[0]:.6g}")
    table = [each * stretch for each in table]
    for candidate in _bases(table, base, width):
        found = {"rotary_base": candidate, "rotary_dim": width, "stretch": stretch}
        plain = Rope(candidate, width, {}).frequencies()
        if _close(plain, table):
            return found | {"rope_scaling": False}
        llama3 = Rope(candidate, width, {"rope_type": "llama3", **LLAMA3})
        share = llama3._unscaled_shares(plain)[-1]
        if share < 1 and (scaled := table[-1] / plain[-1] - share) > 0:
            for factor in _roundings((1 - share) / scaled):
                rope = llama3._replace(scaling={**llama3.scaling, "factor": factor})
                if _close(rope.frequencies(), table):
                    return found | {"rope_scaling": True, "rope_scaling_factor": factor}
    return None


def _bases(table: Sequence[float], stated: Any, width: int) -> Iterator[float]:
    """Yields candidates for the base: the stated one, then those that the table suggests."""
    if type(stated) in (int, float) and stated > 0:
        yield stated
    if len(table) > 1 and 1e-20 < table[1] ** (width / 2) < 1:
        yield from _roundings(table[1] ** (-width / 2))


def _roundings(estimate: float) -> list[float]:
    """Returns roundings of a number, shortest first, since people choose round numbers."""
    return list(dict.fromkeys(float(f"{estimate:.{digits}g}") for digits in range(1, 9)))


def _close(first: Sequence[float], second: Sequence[float]) -> bool:
    return len(first) == len(second) and all(
        math.isclose(a, b, rel_tol=_TOLERANCE) for a, b in zip(first, second, strict=True)
    )
