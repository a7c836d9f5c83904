"""This module repeats changes of `config.json` in `generation_config.json`, for `generate`."""

import json
from collections.abc import Mapping
from typing import Any

from dcp_hf import model_config
from dcp_hf.errors import Error

NAME = "generation_config.json"
_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# transformers reads these from config.json only if there is no generation_config.json.
FIELDS = (
    *_TOKENS,
    *("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "num_beams"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "early_stopping"),
    *("repetition_penalty", "length_penalty", "no_repeat_ngram_size", "bad_words_ids"),
    "stop_strings",
)


def _changes(
    stored: Mapping[str, Any], saved: Mapping[str, Any], stated: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the generation fields that the caller names, or that differ from the source's."""
    # A whole config has its class's default for each token that the source leaves out, and such a
    # default does not count as a change.
    changed = {name for name in FIELDS if _value(stored, name) != _value(saved, name)}
    return {
        name: _value(saved, name)
        for name in FIELDS
        if _has(stated, name)
        or (name in changed and _has(saved, name) and (_has(stored, name) or name not in _TOKENS))
    }


def amended(
    content: bytes, stored: Mapping[str, Any], saved: Mapping[str, Any], stated: Mapping[str, Any]
) -> bytes:
    """Returns the content of a generation_config.json with the changes that a save makes.

    `stored` is the source's config.json, `saved` the one to be written, and `stated` the fields
    that the caller named. The content is returned as it is if nothing changes.
    """
    if not (changed := _changes(stored, saved, stated)):
        return content
    try:
        current = json.loads(content)
    except (ValueError, RecursionError):
        current = None
    if not isinstance(current, dict):
        raise Error(f"{NAME} is not a JSON object, so {next(iter(changed))} cannot be set: fix it.")
    wanted = dict(current)
    for name, value in changed.items():
        # Chat models list more end tokens here than in config.json. Restating one keeps the rest.
        listed = isinstance(current.get(name), list) and value in current[name]
        if not (value == _value(stored, name) and (listed or value is None)):
            wanted[name] = value
    return content if wanted == current else (json.dumps(wanted, indent=2) + "\n").encode()


def _has(config: Mapping[str, Any], name: str) -> bool:
    return any(name in level for level in model_config.levels(config))


def _value(config: Mapping[str, Any], name: str) -> Any:
    """Returns the value at the outermost level that sets it, as transformers does."""
    values = (level.get(name) for level in model_config.levels(config))
    return next((value for value in values if value is not None), None)
