"""This module numbers the layers of a model that stacks each kind of attention by itself.

Megatron-Bridge does that for Gemma 4, whose two kinds differ in shape:

    decoder.layers.1.self_attention_global.linear_qkv.weight    the second layer without a window
    decoder.layers.11.self_attention.linear_qkv.weight          its global name
"""

import re

from dcp_hf.families import Architecture

_STACKED_BY_KIND = re.compile(r"(?<=\blayers\.)([0-9]{1,9})\.self_attention_(sliding|global)\b")


def numbered_among_all(name: str, architecture: Architecture) -> str:
    """Returns the global name. The name is unchanged if the checkpoint has no such layer."""
    family, sizes = architecture.family, architecture.sizes

    def renumber(match: re.Match[str]) -> str:
        index, windowed = int(match[1]), match[2] == "sliding"
        layers = [n for n in range(sizes.layers) if family.windowed(sizes, n) == windowed]
        return f"{layers[index]}.self_attention" if index < len(layers) else match[0]

    return _STACKED_BY_KIND.sub(renumber, name, count=1)
