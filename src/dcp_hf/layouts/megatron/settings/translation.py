"""The one translation from `config.json` to megatron-core's settings. It imports no Megatron."""

from collections.abc import Mapping
from typing import Any

from dcp_hf.catalog import Listed
from dcp_hf.families import Architecture, registry
from dcp_hf.layouts.megatron.settings import layers
from dcp_hf.layouts.megatron.settings.draft import Draft
from dcp_hf.layouts.megatron.settings.positions import add_positions
from dcp_hf.layouts.megatron.settings.routing import add_routing


def translate(config: Mapping[str, Any]) -> Draft:
    """Returns the settings with which megatron-core computes what `config` describes."""
    family = registry.family(config.get("model_type"))
    architecture = Architecture(family, config, Listed({}, config))
    draft = Draft(architecture)
    draft.fields |= {"num_layers": draft.sizes.layers, "hidden_size": draft.sizes.hidden}
    draft.arguments |= {
        "max_sequence_length": draft.number("max_position_embeddings") or 2048,
        "share_embeddings_and_output_weights": architecture.tied,
    }
    for add in (layers.add_attention, layers.add_norms, layers.add_mlp, layers.add_biases):
        add(draft)
    add_routing(draft)
    add_positions(draft)
    return draft
