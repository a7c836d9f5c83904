"""What a Megatron model's configuration says that its sharded state dict does not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dcp_hf.errors import Error

# Settings that arrange weights in ways that no rule describes.
_REFUSED = (
    "rotary_interleaved",
    "moe_mlp_glu_interleave_size",
    "moe_shared_expert_glu_interleave_size",
    "moe_single_grouped_weight",
)

# TransformerConfig's fields, and the family's sizes that they must equal. Shapes alone cannot tell
# 8 heads of 64 from 4 of 128.
_ALWAYS = {"num_attention_heads": "heads", "num_moe_experts": "experts"}
_GROUPED_QUERY = {"num_query_groups": "kv_heads", "kv_channels": "head_dim"}
_LATENT = {"qk_head_dim": "nope_dim", "qk_pos_emb_head_dim": "rope_dim", "v_head_dim": "v_dim"}


@dataclass(frozen=True)
class Traits:
    layers: int
    zero_centred_norms: bool
    # (TransformerConfig's field, the family's size, the model's value)
    sizes: tuple[tuple[str, str, int], ...]
    # Whether the head is the embedding. A `TransformerConfig` does not say.
    tied: bool | None

    @classmethod
    def of(cls, model: object) -> "Traits":
        """From a model, its chunks, or its `TransformerConfig`."""
        if isinstance(model, Traits):
            return model
        config: Any = model
        if chunks := chunks_of(model):
            config = getattr(chunks[0], "config", None)
        if not hasattr(config, "layernorm_zero_centered_gamma"):
            raise Error(
                "Expected a megatron-core model, a list of its virtual-pipeline chunks or its "
                f"TransformerConfig, but got {type(model).__name__}. Other models need only "
                "dcp.load(model.state_dict(), storage_reader=HFReader(path))."
            )
        if refused := [field for field in _REFUSED if getattr(config, field, None)]:
            raise Error(
                f"The model sets {' and '.join(refused)}, which arranges weights in a way that "
                "cannot be mapped: build it without."
            )
        fields: Mapping[str, str] = _ALWAYS | (
            _LATENT if config.multi_latent_attention else _GROUPED_QUERY
        )
        return cls(
            config.num_layers,
            config.layernorm_zero_centered_gamma,
            tuple(
                (field, size, value)
                for field, size in fields.items()
                if (value := getattr(config, field, None))
            ),
            getattr(chunks[0], "share_embeddings_and_output_weights", None) if chunks else None,
        )


def chunks_of(model: object) -> list[Any]:
    """The virtual-pipeline chunks, without wrappers such as DDP and `Float16Module`."""
    return [nest[-1] for nest in nests_of(model) if isinstance(nest[-1], torch.nn.Module)]


def nests_of(model: object) -> list[list[Any]]:
    """For each chunk, its wrappers from the outside in, and then the chunk."""
    chunks = model if isinstance(model, Sequence | torch.nn.ModuleList) else [model]
    nests = [[chunk] for chunk in chunks]
    for nest in nests:
        while isinstance(inner := getattr(nest[-1], "module", None), torch.nn.Module):
            nest.append(inner)
    return nests
