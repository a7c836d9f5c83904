"""This module refuses a field of `config=` that is one typo away from a real one.

transformers keeps a field that it does not know and never reads it, so a typo would leave the old
value in force. A field that resembles no real one is the caller's own, and is let through.
"""

from collections.abc import Collection, Mapping
from typing import Any

from dcp_hf.config_overrides import class_fields, generation, rope
from dcp_hf.errors import Error
from dcp_hf.families.family import Family
from dcp_hf.model_config import MTP_COUNT_KEYS

# A shorter name is one edit away from too many others.
_SHORTEST = 5
# Most language models have these fields, though a config.json may leave them out.
_COMMON = {
    *("architectures", "model_type", "dtype", "torch_dtype", "quantization_config", "auto_map"),
    *("text_config", "vision_config", "tie_word_embeddings", "use_cache", "initializer_range"),
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings", "hidden_act"),
    *("attention_bias", "attention_dropout", "mlp_bias", "rms_norm_eps", "layer_types"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "num_experts_per_tok"),
    *("num_labels", "id2label", "label2id", "problem_type", "sep_token_id"),
    *rope.KEYS,
    *generation.FIELDS,
    *MTP_COUNT_KEYS,
}
_ROPE = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor"),
    *("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    *("truncate", "low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("mrope_section", "mrope_interleaved", "full_attention", "sliding_attention"),
}


def check_spelling(
    fields: Mapping[str, Any], present: Collection[str], family: Family | None, model_type: object
) -> None:
    """Refuses a misspelled name in `fields`. `present` are the names that the config has."""
    real = {*present, *_COMMON, *(family.defaults if family else ())}
    if unknown := [name for name in fields if name not in real]:
        # transformers is slow to import, and is asked only where its answer can matter.
        if family is None or any(_likely_meant(name, real - fields.keys()) for name in unknown):
            declared = class_fields.names(model_type)
            # A whole config of a class that is not installed is the only record of its fields.
            is_foreign = "model_type" in fields and not (family or declared)
            real |= set(fields) if is_foreign else declared
        _check(fields, real)
    for key in ("rope_parameters", "rope_scaling"):
        _check_rope(fields.get(key))


def _check_rope(rope: object) -> None:
    if isinstance(rope, dict):
        _check(rope, _ROPE)
        for inner in rope.values():
            _check_rope(inner)


def _check(fields: Mapping[str, Any], real: set[str]) -> None:
    for name in fields:
        if name in real or name.startswith("_"):
            continue
        if meant := _likely_meant(name, real - fields.keys()):
            raise Error(
                f"config has the field {name!r}, which transformers would not read. Write "
                f"{meant!r}, or give a field of your own a name that is less like it."
            )


def _likely_meant(name: str, real: set[str]) -> str | None:
    """Returns a real name that is one typo away from `name`, if there is one."""
    alike = (
        each for each in sorted(real) if len(each) >= _SHORTEST and _is_one_typo_apart(name, each)
    )
    return next(alike, None)


def _is_one_typo_apart(typed: str, real: str) -> bool:
    """Tells whether one letter is added, dropped, changed or swapped, ignoring case and hyphens."""
    typed, real = (each.lower().replace("-", "_") for each in (typed, real))
    pairs = enumerate(zip(typed, real, strict=False))
    first = next((at for at, (a, b) in pairs if a != b), min(len(typed), len(real)))
    typed, real = typed[first:], real[first:]
    if typed[:1].isdigit() and real[:1].isdigit():
        return False
    swapped = typed[:2] == real[1::-1] and typed[2:] == real[2:]
    return swapped or typed[1:] in (real, real[1:]) or typed == real[1:]
