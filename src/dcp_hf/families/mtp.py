"""Multi-token prediction layers, whose naming several families share."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# What config.json calls their number.
COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")

_LAYER = re.compile(r"model\.layers\.([0-9]{1,9})\.(.*)")
_COPIES = {
    "embed_tokens.weight": "model.embed_tokens.weight",
    "shared_head.head.weight": "lm_head.weight",
}


def is_mtp(name: str, config: Mapping[str, Any]) -> bool:
    match, layers = _LAYER.match(name), config.get("num_hidden_layers")
    return name.startswith("mtp.") or bool(
        match and type(layers) is int and int(match[1]) >= layers
    )


def copies(names: Iterable[str], config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each of `names` that repeats the model's embedding or head, with the name that it repeats."""
    for name in names:
        match = name.endswith(tuple(_COPIES)) and _LAYER.match(name)
        if match and match[2] in _COPIES and is_mtp(name, config):
            yield name, _COPIES[match[2]]
