"""This module recognizes the stored tensors of multi-token prediction (MTP) layers."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from dcp_hf.families.places import NUMBER
from dcp_hf.model_config import Config

MTP_PREFIX = "mtp."
_LAYER_AND_REST = re.compile(rf"layers\.({NUMBER})\.(.*)")
_MTP_LAYER_AND_REST = re.compile(rf"mtp\.{NUMBER}\.(.*)")
# The names of the copies that a trailing MTP layer has, within that layer.
_MTP_EMBEDDING, _MTP_HEAD = "embed_tokens.weight", "shared_head.head.weight"


class MtpNames(NamedTuple):
    """An `MtpNames` recognizes the tensors of multi-token prediction (MTP) layers by their names.

    Checkpoints store such layers in two ways. *Trailing* ones are numbered on from the decoder's
    layers, and each has a copy of the embedding and of the head. The others are stored under
    `mtp.`, mostly without copies. The defaults here serve a model type that has no family.
    """

    # The number of the decoder's layers, if it is known.
    layers: int | None
    base: str = "model."
    head: str = "lm_head.weight"
    trailing: bool = True
    # The names within a trailing layer of its copies. An empty name means that it has no such copy.
    embedding_copy: str = _MTP_EMBEDDING
    head_copy: str = _MTP_HEAD
    # The name of the embedding, after `base`.
    embedding: str = _MTP_EMBEDDING
    # The prefix of the language model's head, which a multimodal model also puts before `mtp.`.
    top: str = ""
    # Whether the family's trailing layers are published with copies.
    copied: bool = True

    @classmethod
    def guessed(cls, config: Config) -> "MtpNames":
        """Returns the usual names, for a model type that has no family."""
        layers = config.get("num_hidden_layers")
        return cls(layers if type(layers) is int else None)

    def holds(self, name: str) -> bool:
        """Tells whether the stored tensor belongs to an MTP layer."""
        apart = name.startswith((MTP_PREFIX, self.base + MTP_PREFIX, self.top + MTP_PREFIX))
        return apart or self._within_trailing_layer(name) is not None

    def original(self, name: str) -> str | None:
        """Returns the name of the embedding or head, if the stored tensor is a copy of it."""
        if not name.endswith((self.embedding_copy, self.head_copy)):
            return None
        originals = {self.embedding_copy: self.base + self.embedding, self.head_copy: self.head}
        apart = _MTP_LAYER_AND_REST.match(name)
        within = apart[1] if apart else self._within_trailing_layer(name)
        return originals.get(within) if within else None

    def copies_in(self, layer: int) -> Iterator[str]:
        """Yields the names of the copies of the embedding and the head in one MTP layer."""
        copies = (self.embedding_copy, self.head_copy) if self.trailing and self.copied else ()
        for copy in filter(None, copies):
            yield f"{self.base}layers.{(self.layers or 0) + layer}.{copy}"

    def _within_trailing_layer(self, name: str) -> str | None:
        """Returns a tensor's name within its layer, if that layer follows the decoder's."""
        match = _LAYER_AND_REST.match(name, len(self.base)) if name.startswith(self.base) else None
        is_trailing = match and self.layers is not None and int(match[1]) >= self.layers
        return match[2] if match and is_trailing else None
