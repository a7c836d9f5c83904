"""RoPE's settings, from `rope_parameters` or from the older `rope_scaling` and `rope_theta`."""

import math
from collections.abc import Mapping
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.layouts.megatron.settings.draft import Draft, Gap
from dcp_hf.layouts.megatron.settings.rope import LLAMA3

Rope = Mapping[str, Any]


def add_positions(draft: Draft) -> None:
    rope = _parameters(draft)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    base = draft.number("rope_theta", rope)
    draft.arguments |= {"position_embedding_type": "rope", "rotary_base": base}
    if draft.latent:
        draft.fields |= {"rope_type": "rope", "rotary_base": base, "rotary_scaling_factor": 1.0}
    else:
        draft.fields["rotary_interleaved"] = bool(draft.sizes.rope_interleaved)
        draft.arguments["rotary_percent"] = _share(draft, rope)
    if not all(rotated := draft.by_layer(draft.family.rotated)):
        draft.fields["no_rope_freq"] = [1 - each for each in rotated]

    # Phi-3's files once called longrope "yarn".
    if "long_factor" in rope or (draft.config.get("longrope_only") and kind != "default"):
        draft.gaps.append(Gap("its RoPE scaling is longrope", "rope"))
    elif kind == "yarn":
        _add_yarn(draft, rope)
    elif kind == "dynamic":
        text = "its RoPE is rescaled beyond max_position_embeddings"
        draft.limits.append(Gap(text, "rope", draft.arguments["max_sequence_length"]))
    elif kind == "linear" and not draft.latent:
        draft.arguments["seq_len_interpolation_factor"] = _needed(draft, "factor", rope)
    elif kind == "llama3" and not draft.latent:
        factor = _needed(draft, "factor", rope)
        draft.arguments |= {"rope_scaling": True, "rope_scaling_factor": factor}
        draft.implied |= {key: draft.number(key, rope) or usual for key, usual in LLAMA3.items()}
        if odd := [key for key, usual in LLAMA3.items() if draft.number(key, rope) != usual]:
            draft.gaps.append(
                Gap(f"its RoPE scaling has another {' and '.join(odd)} than Llama 3's")
            )
    elif kind not in ("default", "mrope"):
        draft.gaps.append(Gap(f"its RoPE scaling is {kind}", "rope"))
    _add_axes(draft, rope, scaled=kind in ("yarn", "llama3"))


def _parameters(draft: Draft) -> Rope:
    """Where they differ by kind of layer, those of full attention."""
    config = draft.config
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    by_kind = isinstance(rope, dict) and "full_attention" in rope
    full, local = (rope["full_attention"], rope.get("sliding_attention")) if by_kind else (rope, {})
    for each in (full, local or {}):
        if not isinstance(each, dict):
            raise Error(f"config.json's RoPE settings are {each!r}, no object: correct the file.")
    if (base := config.get("rope_local_base_freq")) or by_kind:
        local = {"rope_type": "default", "rope_theta": base} | (local or {})
        usual = {"rope_type": "default", "rope_theta": config["rope_theta"]} | full
        if local != usual and any(draft.by_layer(draft.family.windowed)):
            draft.gaps.append(Gap("its sliding-window layers have a RoPE of their own"))
    return full


def _share(draft: Draft, rope: Rope) -> float:
    share = draft.number("partial_rotary_factor", rope, draft.sizes.config)
    if "partial_rotary_factor" in draft.ignored:
        return 1.0
    rotated = draft.number("rotary_dim") or draft.sizes.head_dim
    return float(share or rotated / draft.sizes.head_dim)


def _needed(draft: Draft, key: str, rope: Rope) -> Any:
    if not (value := draft.number(key, rope)):
        raise Error(f"config.json's RoPE scaling lacks {key}: restore the model's own config.json.")
    return value


def _add_yarn(draft: Draft, rope: Rope) -> None:
    longest = draft.arguments["max_sequence_length"]
    # For this one setting, transformers prefers the value beside RoPE's object.
    original = draft.number("original_max_position_embeddings", draft.config, rope) or longest
    factor = draft.number("factor", rope) or longest / original
    mscale, all_dims = draft.number("mscale", rope), draft.number("mscale_all_dim", rope) or 0.0
    stated = draft.number("attention_factor", rope)
    if factor > 1 and (stated or not (mscale and all_dims)):
        # Megatron multiplies by (1 + slope * mscale) / (1 + slope * mscale_all_dim).
        slope = 0.1 * math.log(factor)
        mscale = round(((stated or 1 + slope) * (1 + slope * all_dims) - 1) / slope, 12)
    fields = {
        "rotary_scaling_factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": draft.number("beta_fast", rope) or 32.0,
        "beta_slow": draft.number("beta_slow", rope) or 1.0,
        "mscale": 1.0 if mscale is None else mscale,
        "mscale_all_dim": all_dims,
    }
    truncated = bool(rope.get("truncate", True))
    if draft.latent:
        draft.fields |= {"rope_type": "yarn", **fields}
        if not truncated:
            draft.gaps.append(Gap("its YaRN does not truncate, in latent attention", "rope"))
        return
    if draft.config.get("rope_local_base_freq") and any(draft.by_layer(draft.family.windowed)):
        draft.gaps.append(Gap("its YaRN spares the sliding-window layers", "rope"))
    fields["correction_range_round_to_int"] = truncated
    draft.attributes |= {f"yarn_{key}": value for key, value in fields.items()}
    draft.arguments["position_embedding_type"] = "yarn"
    if draft.fields["rotary_interleaved"] or draft.arguments["rotary_percent"] != 1:
        draft.gaps.append(Gap("it has YaRN on a partial or interleaved RoPE", "rope"))


def _add_axes(draft: Draft, rope: Rope, *, scaled: bool) -> None:
    """Multimodal RoPE has an axis for time, height and width. For text the three are equal."""
    sections = rope.get("mrope_section") or draft.config.get("mrope_section")
    if not sections or not draft.family.towers:
        return
    if not isinstance(sections, list):
        raise Error(f"config.json's mrope_section is {sections!r}, not a list: correct the file.")
    if scaled or draft.config.get("mrope_interleaved"):
        how = "is scaled" if scaled else "interleaves its axes"
        draft.limits.append(
            Gap(f"its multimodal RoPE {how}; the plain RoPE given here suits text only")
        )
    else:
        draft.fields["mrope_section"] = list(sections)
        draft.arguments["position_embedding_type"] = "mrope"
