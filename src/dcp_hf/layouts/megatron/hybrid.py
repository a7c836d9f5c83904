"""This module renames the tensors of a `HybridModel` to those of a `GPTModel`.

A `HybridModel` counts a layer's attention and its MLP as one layer each:

    HybridModel                                         GPTModel
    decoder.layers.6.self_attention.linear_qkv.weight   decoder.layers.3.self_attention...
    decoder.layers.7.mlp.linear_fc1.weight              decoder.layers.3.mlp...
    mtp.layers.0.mtp_model_layer.layers.1.mlp...        mtp.layers.0.mtp_model_layer.mlp...
    decoder.final_norm.weight                           decoder.final_layernorm.weight
"""

import re
from collections.abc import Collection

from dcp_hf.errors import Error

HYBRID_FINAL_NORM = "decoder.final_norm."

_LAYER = re.compile(
    r"(?:(?<![^.])(?<!vision_model\.)(?P<decoder>decoder\.layers\.)|(?<=mtp_model_layer\.)layers\.)"
    r"(?P<number>[0-9]{1,9})\.(?=(?P<module>[^.]*))"
)
# The modules of attention are in the even layers, and those of the MLP in the odd ones.
_PARITY = {"input_layernorm": 0, "self_attention": 0, "pre_mlp_layernorm": 1, "mlp": 1}


def gpt_model_name(name: str, *, local: bool = False) -> str:
    """Returns the name that a `GPTModel` has for one of a `HybridModel`'s tensors.

    A `local` name counts layers from its pipeline stage's first. Its layer number is then not
    checked, and only the rest of the result is meaningful.
    """

    def renumber(match: re.Match[str]) -> str:
        layer, parity = divmod(int(match["number"]), 2)
        misplaced = _PARITY.get(match["module"], parity) != parity
        if not local and (misplaced or (layer and not match["decoder"])):
            raise Error(
                f"{name} is out of place. Each of the checkpoint's layers is two of a HybridModel: "
                "one for attention (*, G, + or D) and then one for the MLP (- or E), as in '*-*E'."
            )
        return f"{match['decoder']}{layer}." if match["decoder"] else ""

    renumbered = _LAYER.sub(renumber, name, count=1)
    return renumbered.replace(HYBRID_FINAL_NORM, "decoder.final_layernorm.")


def looks_hybrid(names: Collection[str]) -> bool:
    """Tells whether names that come without their model can only be a `HybridModel`'s."""
    matches = (match for name in names if (match := _LAYER.search(name)))
    parities = {(_PARITY.get(m["module"]), int(m["number"]) % 2) for m in matches}
    return parities == {(0, 0), (1, 1)} or any(HYBRID_FINAL_NORM in name for name in names)


def is_hybrid(model: object) -> bool:
    """Tells whether the model is a `HybridModel`, or its predecessor `MambaModel`."""
    decoder = getattr(model, "decoder", None)
    return hasattr(decoder, "layer_config_list") or hasattr(decoder, "layer_type_list")
