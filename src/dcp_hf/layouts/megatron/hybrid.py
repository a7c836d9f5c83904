"""`HybridModel`'s names as `GPTModel`'s. It counts a layer's attention and its MLP as a layer each.

decoder.layers.6.self_attention.linear_qkv.weight       decoder.layers.3.self_attention...
decoder.layers.7.mlp.linear_fc1.weight                  decoder.layers.3.mlp...
mtp.layers.0.mtp_model_layer.layers.1.mlp...            mtp.layers.0.mtp_model_layer.mlp...
decoder.final_norm.weight                               decoder.final_layernorm.weight
"""

import re
from collections.abc import Collection

from dcp_hf.errors import Error

HYBRID_FINAL_NORM = "decoder.final_norm."

_HALF = re.compile(
    r"(?:(?<![^.])(?<!vision_model\.)(?P<decoder>decoder\.layers\.)|(?<=mtp_model_layer\.)layers\.)"
    r"(?P<number>[0-9]{1,9})\.(?=(?P<module>[^.]*))"
)
_FIRST_OR_SECOND = {"input_layernorm": 0, "self_attention": 0, "pre_mlp_layernorm": 1, "mlp": 1}


def gpt_model_name(name: str, *, local: bool = False) -> str:
    """A `local` name numbers halves from its stage's first, and so has only its module right."""

    def whole(match: re.Match[str]) -> str:
        layer, half = divmod(int(match["number"]), 2)
        misplaced = _FIRST_OR_SECOND.get(match["module"], half) != half
        if not local and (misplaced or (layer and not match["decoder"])):
            raise Error(
                f"{name} is out of place. Each of the checkpoint's layers is two of a HybridModel: "
                "one for attention (*, G, + or D) and then one for the MLP (- or E), as in '*-*E'."
            )
        return f"{match['decoder']}{layer}." if match["decoder"] else ""

    return _HALF.sub(whole, name, count=1).replace(HYBRID_FINAL_NORM, "decoder.final_layernorm.")


def looks_hybrid(names: Collection[str]) -> bool:
    """For keys that come without their model: no `GPTModel` has these."""
    matches = (match for name in names if (match := _HALF.search(name)))
    found = {(_FIRST_OR_SECOND.get(m["module"]), int(m["number"]) % 2) for m in matches}
    return found == {(0, 0), (1, 1)} or any(HYBRID_FINAL_NORM in name for name in names)


def is_hybrid(model: object) -> bool:
    """`MambaModel`, its forerunner, is too."""
    decoder = getattr(model, "decoder", None)
    return hasattr(decoder, "layer_config_list") or hasattr(decoder, "layer_type_list")
