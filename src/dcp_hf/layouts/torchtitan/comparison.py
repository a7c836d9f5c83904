"""This module checks that a `config.json` says what a torchtitan model computes.

Shapes cannot show how many heads a projection has, how RoPE is scaled or how a router scores. A
model that differs in those would load without an error, and compute something else.
"""

import math
from collections.abc import Iterator
from typing import Any

from dcp_hf.layouts.megatron.settings.components import COMPONENTS
from dcp_hf.layouts.megatron.settings.translation import Translation, translate
from dcp_hf.layouts.torchtitan.description import ROUTING, Description
from dcp_hf.layouts.torchtitan.rules import ADJACENT_PAIRS
from dcp_hf.model_config import Config

# The family's size for each of these fields of config.json.
_SIZES = {
    "vocab_size": "vocab",
    "hidden_size": "hidden",
    "num_hidden_layers": "layers",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_dim",
    "qk_nope_head_dim": "nope_dim",
    "qk_rope_head_dim": "rope_dim",
    "v_head_dim": "v_dim",
    "linear_num_key_heads": "key_heads",
    "linear_num_value_heads": "value_heads",
    "num_experts_per_tok": "chosen",
}
_SETTINGS = ("rms_norm_eps", "hidden_act", "swiglu_alpha", "swiglu_limit", *ROUTING)
# transformers gives a vision tower these where config.json does not.
_TOWER_DEFAULTS = {"num_heads": 16, "spatial_merge_size": 2}


def differences(model: Description, config: Config) -> list[str]:
    """Describes each way in which the model does not compute what `config` says."""
    model_type = str(config.get("model_type"))
    if model_type not in ADJACENT_PAIRS:
        return [f"model_type is {model.text['model_type']}, but config.json gives {model_type}"]
    stated = translate(config)
    lines = [
        f"{name} is {own}, but config.json gives {given}"
        for name, own, given in _values(model, config, stated)
        if not _same(own, given)
    ]
    if model.adjacent_pairs != ADJACENT_PAIRS[model_type]:
        needed = "CosSinRoPE" if model.adjacent_pairs else "ComplexRoPE"
        lines.append(f"the rows of a {model_type} model's heads are ordered for {needed}")
    if not _rotates_alike(translate(model.config()), stated):
        given = {k: v for k, v in stated.config.items() if k.startswith("rope_") and v}
        if given.keys() >= {"rope_parameters", "rope_scaling"}:
            del given["rope_parameters"]
        lines.append(f"RoPE is {model.text['rope_parameters']}, but config.json gives {given}")
    return lines


def _values(
    model: Description, config: Config, stated: Translation
) -> Iterator[tuple[str, Any, Any]]:
    """Yields the name of each setting, with the model's value and the config's."""
    text, settings = model.text, ROUTING | stated.config
    if "moe_router_num_groups" not in stated.fields:
        settings |= {"n_group": 1, "topk_group": 1}
    for name, size in _SIZES.items():
        if name in text and not (stated.latent and size == "kv_heads"):
            yield name, text[name], getattr(stated.sizes, size, None)
    yield from ((name, text[name], settings.get(name)) for name in _SETTINGS if name in text)
    tied = stated.arguments["share_embeddings_and_output_weights"]
    yield "tie_word_embeddings", text["tie_word_embeddings"], tied

    # A window that no sequence can fill hides nothing.
    length = model.context_length
    windows = COMPONENTS["window"].canonical(stated.values | {"max_sequence_length": length})
    own = tuple(size if size and size < length else None for size in model.windows)
    if len(own) == stated.sizes.layers:
        yield "each layer's sliding_window", own, windows["window_size"]
    for name, usual in _TOWER_DEFAULTS.items() if model.vision else ():
        tower = config.get("vision_config")
        given = tower.get(name, usual) if isinstance(tower, dict) else None
        yield f"vision_config.{name}", (model.vision or {})[name], given


def _rotates_alike(own: Translation, stated: Translation) -> bool:
    first, second = (COMPONENTS["rope"].canonical(each.values) for each in (own, stated))
    # These are the kinds of scaling that a translation leaves out.
    lost = [{m.text for m in each.mismatches if m.component == "rope"} for each in (own, stated)]
    return bool(
        first["rope"].same_as(second["rope"])
        and _same(first.get("softmax_scale"), second.get("softmax_scale"))
        and lost[0] == lost[1]
    )


def _same(own: Any, given: Any) -> bool:
    if isinstance(own, float) and isinstance(given, int | float):
        return math.isclose(own, given, rel_tol=1e-6)
    return bool(own == given)
