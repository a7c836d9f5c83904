"""This module gives a `HybridModel` its pattern, which has one symbol for each of its layers.

In "M*|ME/*E", the bar ends a pipeline stage, and each slash starts an MTP layer.
"""

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.layouts.megatron.settings.translation import Translation

# The first of these roles that an attention or an MLP has gives its symbol.
_SYMBOLS = {
    "compress_index_q": "C",
    "compress_kv": "H",
    "kv": "W",
    "index_q": "D",
    "kv_down": "+",
    "mamba_x": "M",
    "delta_q": "K",
    "q": "*",
    "router": "E",
    "up": "-",
}
_UNEVEN_STAGES = ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")


def add_layer_pattern(translation: Translation, given: Mapping[str, Any]) -> None:
    """Adds the pattern to the model's arguments, for the caller's `given` config fields."""
    layers = translation.sizes.layers
    decoder = _symbols(translation, range(layers))
    translation.fields |= {"is_hybrid_model": True, "num_layers": len(decoder)}
    depth = given.get("mtp_num_layers") or 0
    if translation.paired:
        _add_pairs(translation, decoder, given)
        return
    if not find_spec("megatron.core.models.hybrid"):
        if depth:
            raise Error("This megatron-core has no HybridModel, which MTP needs here: upgrade it.")
        translation.arguments["hybrid_override_pattern"] = decoder
        return
    mtp = _symbols(translation, range(layers, layers + translation.sizes.mtp_span)) if depth else ""
    translation.arguments["hybrid_layer_pattern"] = _staged(decoder, given) + f"/{mtp}" * depth


def _add_pairs(translation: Translation, decoder: str, given: Mapping[str, Any]) -> None:
    """Adds the pattern of a model that has two layers for each of the checkpoint's."""
    fields, layers = translation.fields, translation.sizes.layers
    depth = given.get("mtp_num_layers") or 0
    mtp = f"/{_symbols(translation, [layers])}" * depth
    # Only the first stage has the tokens, by which the first layers may route.
    staged = _staged(decoder, given, step=2, first=fields.get("moe_num_hash_layers", 0))
    translation.arguments["hybrid_layer_pattern"] = staged + mtp
    if "moe_layer_freq" in fields:
        fields["moe_layer_freq"] = [int(symbol == "E") for symbol in decoder]
    if "csa_compress_ratios" in fields:
        symbols = decoder + mtp.replace("/", "")
        fields["csa_compress_ratios"] = [{"C": 4, "H": 128}.get(each, 0) for each in symbols]


def _symbols(translation: Translation, layers: Iterable[int]) -> str:
    family, sizes = translation.family, translation.sizes
    parts = (part(sizes, n) for n in layers for part in (family.attention, family.mlp_roles))
    return "".join(next((s for r, s in _SYMBOLS.items() if r in roles), "") for roles in parts)


def _staged(symbols: str, given: Mapping[str, Any], *, step: int = 1, first: int = 0) -> str:
    """Divides the layers as evenly as possible, unless the caller has chosen the stages' sizes.

    A layer here is `step` symbols, and the first stage gets at least `first` layers.
    """
    if any(given.get(field) is not None for field in _UNEVEN_STAGES):
        return symbols
    stages = given.get("pipeline_model_parallel_size") or 1
    stages *= given.get("virtual_pipeline_model_parallel_size") or 1
    layers = len(symbols) // step
    if stages > layers - max(first - 1, 0):
        raise Error(f"{layers} layers cannot fill {stages} stages: choose another pp or vpp.")
    ends = [layers * stage // stages for stage in range(stages + 1)]
    if ends[1] < first:
        ends[1:] = (first + (layers - first) * stage // (stages - 1) for stage in range(stages))
    return "|".join(symbols[step * start : step * end] for start, end in pairwise(ends))
