"""This module translates between the keys of a `HybridModel` and global names.

A global name is spelled as in a `GPTModel`, and counts layers as the checkpoint does. Each layer of
a `HybridModel` is one attention, one Mamba mixer or one MLP.

Without Mamba layers it is *paired*: two of its layers are one of the checkpoint's.

    decoder.layers.6.self_attention.linear_qkv.weight   decoder.layers.3.self_attention...
    decoder.layers.7.inner_layer.mlp.linear_fc1.weight  decoder.layers.3.mlp...
    decoder.layers.7.hyper_connection.bias              decoder.layers.3.mlp_hyper_connection...
    mtp.layers.0.mtp_model_layer.layers.1.mlp...        mtp.layers.0.mtp_model_layer.mlp...
    decoder.final_norm.weight                           decoder.final_layernorm.weight

With Mamba layers it counts as the checkpoint does, and so it does if a bridge gives each attention
layer its MLP. One MTP layer then *spans* several stored layers, which are numbered through. The
first has its projection, and the last its final norm.

    mtp.layers.1.eh_proj.weight                         mtp.layers.2.eh_proj.weight
    mtp.layers.1.mtp_model_layer.layers.1.mlp...        mtp.layers.3.mtp_model_layer.mlp...
    mtp.layers.1.final_layernorm.weight                 mtp.layers.3.final_layernorm.weight
"""

import re
from collections.abc import Collection
from typing import Any

from dcp_hf.errors import Error

HYBRID_FINAL_NORM = "decoder.final_norm."
_FINAL_NORM = "decoder.final_layernorm."
# With hyper-connections, a wrapper holds each layer and the connection around it.
_INNER, _CONNECTION = "inner_layer.", "hyper_connection"
_CONNECTIONS = (f"self_attention_{_CONNECTION}", f"mlp_{_CONNECTION}")

_NUMBER = "[0-9]{1,9}"
_LAYER = re.compile(
    r"(?:(?<![^.])(?<!vision_model\.)(?P<decoder>decoder\.layers\.)|(?<=mtp_model_layer\.)layers\.)"
    rf"(?P<number>{_NUMBER})\.(?:inner_layer\.)?(?P<module>[^.]*)"
)
_MTP = re.compile(
    rf"(?<![^.])mtp\.layers\.(?P<number>{_NUMBER})\."
    rf"(?:(?P<inner>mtp_model_layer\.)(?:layers\.(?P<within>{_NUMBER})\.)?|(?=(?P<last>final_)?))"
)
_GLOBAL_LAYER = re.compile(
    rf"(?:decoder\.layers\.(?P<number>{_NUMBER})\.|(?<=mtp_model_layer\.))(?P<module>[^.]*)"
)
# The modules of attention are in the even layers, and those of the MLP in the odd ones.
_PARITY = {
    **dict.fromkeys(("input_layernorm", "self_attention", _CONNECTIONS[0]), 0),
    **dict.fromkeys(("pre_mlp_layernorm", "mlp", _CONNECTIONS[1]), 1),
}


def gpt_model_name(name: str, *, local: bool = False) -> str:
    """Returns the global name of one of a paired `HybridModel`'s tensors.

    A `local` name counts layers from its pipeline stage's first. Its layer number is then not
    checked, and only the rest of the result is meaningful.
    """

    def renumber(match: re.Match[str]) -> str:
        (layer, parity), module = divmod(int(match["number"]), 2), match["module"]
        misplaced = _PARITY.get(module, parity) != parity
        if not local and (misplaced or (layer and not match["decoder"])):
            raise Error(
                f"{name} is out of place. Each of the checkpoint's layers is two of a HybridModel: "
                "one for attention (such as * or +) and then one for the MLP (- or E), as in *-*E."
            )
        module = _CONNECTIONS[parity] if module == _CONNECTION else module
        return f"{match['decoder']}{layer}.{module}" if match["decoder"] else module

    return _LAYER.sub(renumber, name, count=1).replace(HYBRID_FINAL_NORM, _FINAL_NORM)


def unpaired_name(name: str, mtp_span: int) -> str:
    """Returns the global name of a tensor of any other model. A `GPTModel`'s stays as it is."""

    def renumber(match: re.Match[str]) -> str:
        within = mtp_span - 1 if match["last"] else int(match["within"] or 0)
        return f"mtp.layers.{int(match['number']) * mtp_span + within}.{match['inner'] or ''}"

    if "mtp.layers." in name:
        return _MTP.sub(renumber, name, count=1)
    return name.replace(HYBRID_FINAL_NORM, _FINAL_NORM)


def paired_key(name: str, *, wrapped: bool) -> str:
    """Returns the key that a paired `HybridModel` has for a global name.

    Its layers are `wrapped` if it has hyper-connections.
    """

    def renumber(match: re.Match[str]) -> str:
        module = match["module"]
        parity = _PARITY.get(module, 0)
        module = _CONNECTION if module in _CONNECTIONS else _INNER * wrapped + module
        if match["number"] is None:
            return f"layers.{parity}.{module}"
        return f"decoder.layers.{2 * int(match['number']) + parity}.{module}"

    return _GLOBAL_LAYER.sub(renumber, name, count=1).replace(_FINAL_NORM, HYBRID_FINAL_NORM)


def unpaired_key(name: str, mtp_span: int) -> str:
    """Returns the key that a `HybridModel` with Mamba layers has for a global name."""

    def renumber(match: re.Match[str]) -> str:
        layer, within = divmod(int(match["number"]), mtp_span)
        inner = f"mtp_model_layer.layers.{within}." if match["inner"] else ""
        return f"mtp.layers.{layer}.{inner}"

    return _MTP.sub(renumber, name, count=1).replace(_FINAL_NORM, HYBRID_FINAL_NORM)


def looks_hybrid(names: Collection[str]) -> bool:
    """Tells whether names that come without their model can only be a `HybridModel`'s."""
    matches = (match for name in names if (match := _LAYER.search(name)))
    parities = {(_PARITY.get(m["module"]), int(m["number"]) % 2) for m in matches}
    return parities == {(0, 0), (1, 1)} or any(HYBRID_FINAL_NORM in name for name in names)


def is_hybrid(model: object) -> bool:
    """Tells whether the model is a `HybridModel`, or its predecessor `MambaModel`."""
    decoder = getattr(model, "decoder", None)
    return hasattr(decoder, "layer_config_list") or hasattr(decoder, "layer_type_list")


def is_paired(model: Any) -> bool:
    """Tells whether the model is a `HybridModel` with two layers for each of the checkpoint's.

    It is not if any pipeline stage has a Mamba layer, or if its attention layers hold their MLPs.
    """
    # Nemotron-H is stored unpaired even without Mamba layers, and only it has ungated MLPs.
    if not is_hybrid(model) or not model.config.gated_linear_unit:
        return False
    halves = ("self_attention", "mlp")
    for layer in model.decoder.layers:
        held = (getattr(layer, half, None) for half in halves)
        if all(each is not None and any(True for _ in each.parameters()) for each in held):
            return False
    if configs := getattr(model, "hybrid_layer_config_list", None):
        return all(type(config).__name__ != "MambaLayerConfig" for config in configs)
    patterns = (getattr(model, f"hybrid_{each}_pattern", None) for each in ("layer", "override"))
    # A `MambaModel` without a pattern places its other layers among Mamba layers by ratios.
    return "M" not in next(filter(None, patterns), "M")


def mtp_span_of(model: Any) -> int:
    """Returns the number of layers within each MTP layer of an unpaired model."""
    within = (getattr(model, name, None) for name in ("mtp_pattern", "mtp_layer_config_list"))
    return len(next(filter(None, within), "*"))
