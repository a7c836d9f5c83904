"""Multi-token prediction layers, in the two ways that checkpoints store them.

They either trail the model's own layers, each with a copy of the embedding and of the head, or lie
apart under `mtp.`, without copies.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from dcp_hf import model_config
from dcp_hf.families.family import Weight
from dcp_hf.model_config import with_mtp_layers

APART = "mtp."

_LAYER = re.compile(r"layers\.([0-9]{1,9})\.(.*)")
_EMBEDDING, _HEAD = "embed_tokens.weight", "shared_head.head.weight"


def _roles(embedding_norm: str, hidden_norm: str, projection: str, norm: str) -> dict[str, Weight]:
    return {
        "mtp_embedding_norm": Weight(embedding_norm + ".{param}", lambda s: (s.hidden,)),
        "mtp_hidden_norm": Weight(hidden_norm + ".{param}", lambda s: (s.hidden,)),
        "mtp_projection": Weight(projection + ".{param}", lambda s: (s.hidden, 2 * s.hidden)),
        "mtp_final_norm": Weight(norm + ".{param}", lambda s: (s.hidden,)),
    }


TRAILING_ROLES = _roles("{block}enorm", "{block}hnorm", "{block}eh_proj", "{block}shared_head.norm")
APART_ROLES = _roles("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
APART_BLOCK = "mtp.layers.{layer}."


class MtpNames(NamedTuple):
    """Tells MTP's tensors from the others. The defaults serve a family that is not declared."""

    layers: int | None
    base: str = "model."
    head: str = "lm_head.weight"
    trailing: bool = True

    @classmethod
    def guessed(cls, config: model_config.Config) -> "MtpNames":
        layers = config.get("num_hidden_layers")
        return cls(layers if type(layers) is int else None)

    def holds(self, name: str) -> bool:
        return name.startswith(APART) or self._rest(name) is not None

    def original(self, name: str) -> str | None:
        """The embedding or head that a tensor repeats, if it is such a copy."""
        rest = self._rest(name) if name.endswith((_EMBEDDING, _HEAD)) else None
        return {_EMBEDDING: self.base + _EMBEDDING, _HEAD: self.head}.get(rest or "")

    def copies_in(self, layer: int) -> Iterator[str]:
        for rest in (_EMBEDDING, _HEAD) if self.trailing else ():
            yield f"{self.base}layers.{(self.layers or 0) + layer}.{rest}"

    def _rest(self, name: str) -> str | None:
        """Of a trailing layer's tensor, its name within the layer."""
        match = _LAYER.match(name, len(self.base)) if name.startswith(self.base) else None
        beyond = match and self.layers is not None and int(match[1]) >= self.layers
        return match[2] if match and beyond else None


with_count = with_mtp_layers
