"""What a Megatron model's configuration says that its sharded state dict does not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from dcp_hf.errors import Error
from dcp_hf.layouts.megatron.arrangements import RowOrder
from dcp_hf.layouts.megatron.hybrid import gpt_model_name, is_hybrid
from dcp_hf.layouts.megatron.modules import centred_norms, habits_of
from dcp_hf.layouts.megatron.settings.live import ComputeSettings, settings_in
from dcp_hf.requirements import check_version

# Settings that arrange weights in ways that no rule describes.
_REFUSED = (
    "moe_mlp_glu_interleave_size",
    "moe_shared_expert_glu_interleave_size",
    "moe_single_grouped_weight",
    "use_grouped_gemm_for_dense_mlp",
)
# What the last of those builds, as can an argument of the layer spec.
_INTERLEAVED_MLP = "TEFusedMLPWithGroupedLinear"

# TransformerConfig's fields, and the family's sizes that they must equal. Shapes alone cannot tell
# 8 heads of 64 from 4 of 128.
_ALWAYS = {"num_attention_heads": "heads", "num_moe_experts": "experts"}
_GROUPED_QUERY = {"num_query_groups": "kv_heads", "kv_channels": "head_dim"}
_LATENT = {"qk_head_dim": "nope_dim", "qk_pos_emb_head_dim": "rope_dim", "v_head_dim": "v_dim"}
_DELTA_NET = {
    "linear_num_key_heads": "key_heads",
    "linear_num_value_heads": "value_heads",
    "linear_key_head_dim": "key_dim",
    "linear_value_head_dim": "value_dim",
}
_VARIANTS = {
    **dict.fromkeys(("gated_delta_net", "gdn"), _DELTA_NET),
    "dsa": {"dsa_indexer_n_heads": "index_heads", "dsa_indexer_head_dim": "index_dim"},
}
# A `HybridModel` gives each layer a config of its own, whose class tells the kind of layer.
_KINDS = {
    "AttentionLayerConfig": {"num_attention_heads": "heads", **_GROUPED_QUERY},
    "MLALayerConfig": {"num_attention_heads": "heads", **_LATENT},
    "DSALayerConfig": {"num_attention_heads": "heads", **_LATENT, **_VARIANTS["dsa"]},
    "GDNLayerConfig": _DELTA_NET,
    "MoELayerConfig": {"num_moe_experts": "experts"},
}
_SHARED = ("layernorm_zero_centered_gamma", "rotary_interleaved")


@dataclass(frozen=True)
class MegatronSettings:
    layers: int
    mtp_layers: int
    # By the config; and by role, where the live modules say.
    zero_centred_norms: bool
    centred_roles: tuple[tuple[str, bool | None], ...]
    row_order: RowOrder
    # None with latent attention, which has one order of its own.
    rotary_interleaved: bool | None
    # (TransformerConfig's field, the family's size, the model's value)
    sizes: tuple[tuple[str, str, int], ...]
    # Whether the head is the embedding. A `TransformerConfig` does not say.
    tied: bool | None
    # Whether its keys count a layer's attention and its MLP as a layer each.
    hybrid: bool = False
    # What changes its logits and shapes no weight. None if there is nothing to compare.
    compute: ComputeSettings | None = None
    # Whether all this was read from a `TransformerConfig`, without the model.
    config_only: bool = False

    @classmethod
    def of(cls, model: object) -> "MegatronSettings":
        """From a model, its chunks, or its `TransformerConfig`."""
        if isinstance(model, MegatronSettings):
            return model
        config: Any = model
        if chunks := chunks_of(model):
            config = getattr(language := _language_model(chunks[0]), "config", None)
        if not hasattr(config, "layernorm_zero_centered_gamma"):
            raise Error(
                "Expected a megatron-core model, a list of its virtual-pipeline chunks or its "
                f"TransformerConfig, but got {type(model).__name__}. Other models need only "
                "dcp.load(model.state_dict(), storage_reader=HFReader(path))."
            )
        if chunks:
            check_version("megatron.core")
        hybrid = is_hybrid(language) if chunks else bool(getattr(config, "is_hybrid_model", None))
        layers = [each for chunk in chunks for each in _layer_configs(_language_model(chunk))]
        latent = config.multi_latent_attention
        if refused := sorted(set(_refused(config, layers, chunks))):
            raise Error(
                f"The model sets {' and '.join(refused)}, which arranges weights in a way that "
                "cannot be mapped: build it without."
            )
        variant = _VARIANTS.get(str(getattr(config, "experimental_attention_variant", None)), {})
        fields = _ALWAYS | (_LATENT if latent else _GROUPED_QUERY) | variant
        sizes = [(field, size, getattr(config, field, None)) for field, size in fields.items()]
        sizes += sorted(
            {
                (field, size, getattr(layer, field, None) or 0)
                for layer in layers
                for field, size in _KINDS.get(type(layer).__name__, {}).items()
            }.difference(sizes)
        )
        sizes += (
            ("the tower's num_attention_heads", "tower_heads", n) for n in _tower_heads(chunks)
        )
        predictions = getattr(config, "mtp_num_layers", None) or 0
        return cls(
            -(-config.num_layers // 2) if hybrid else config.num_layers,
            min(predictions, 1) if getattr(config, "mtp_use_repeated_layer", None) else predictions,
            config.layernorm_zero_centered_gamma,
            tuple(sorted(centred_norms(chunks, hybrid=hybrid).items())),
            habits_of(config, chunks),
            None if latent else bool(config.rotary_interleaved),
            tuple((field, size, value) for field, size, value in sizes if value),
            getattr(language, "share_embeddings_and_output_weights", None) if chunks else None,
            hybrid,
            settings_in(config, list(map(_language_model, chunks)), hybrid=hybrid),
            not chunks,
        )

    def refreshed(self, model: object) -> "MegatronSettings":
        """Returns these with the settings that `model` has now, which a run may have changed."""
        languages = list(map(_language_model, chunks_of(model)))
        settings = settings_in(languages[0].config, languages, hybrid=self.hybrid)
        return self if settings == self.compute else replace(self, compute=settings)

    def gpt_name(self, name: str) -> str:
        """One of the model's keys, as `GPTModel` has it."""
        return gpt_model_name(name) if self.hybrid else name

    def centres(self, role: str) -> bool | None:
        """None for a norm of the caller's own class, unless the config says that all do."""
        own = dict(self.centred_roles).get(role, self.zero_centred_norms)
        return (self.zero_centred_norms or None) if own is None else own


def check_model_given(model_settings: MegatronSettings | None) -> None:
    """Refuses a raw state dict that comes without its model, and so cannot be checked."""
    if model_settings is None or model_settings.config_only:
        if model_settings:
            lacking = "the model's TransformerConfig does not show its RoPE or its buffers"
        else:
            lacking = "it does not show the heads or the settings of its model"
        raise Error(
            "A raw Megatron state dict cannot be checked against config.json: "
            f"{lacking}. "
            "Pass the model itself, as in HFLoadPlanner(model=model) and "
            "HFSavePlanner(model=model), or use dcp_hf.megatron.state_dict(model)."
        )


def _refused(config: Any, layers: Sequence[Any], chunks: Sequence[Any]) -> Iterator[str]:
    for each in (config, *layers):
        fields = (*_REFUSED, *["rotary_interleaved"] * bool(each.multi_latent_attention))
        yield from (field for field in fields if getattr(each, field, None))
        differing = (f for f in _SHARED if getattr(each, f) != getattr(config, f))
        yield from (f"{field} by layer" for field in differing)
    kinds = {type(module) for chunk in chunks for module in chunk.modules()}
    if any(base.__name__ == _INTERLEAVED_MLP for kind in kinds for base in kind.__mro__):
        yield _REFUSED[-1]


def _layer_configs(model: Any) -> list[Any]:
    own = getattr(getattr(model, "decoder", None), "layer_config_list", None)
    return [*(own or ()), *(getattr(model, "mtp_layer_config_list", None) or ())]


def _language_model(chunk: Any) -> Any:
    inner = getattr(chunk, "thinker", chunk)
    return getattr(inner, "language_model", None) or chunk


def _tower_heads(chunks: Sequence[Any]) -> set[int]:
    """Of a tower that is built from Megatron's layers."""
    blocks = (getattr(getattr(chunk, "vision_model", None), "decoder", None) for chunk in chunks)
    return {block.config.num_attention_heads for block in blocks if block is not None}


def chunks_of(model: object) -> list[Any]:
    """The virtual-pipeline chunks, without wrappers such as DDP and `Float16Module`."""
    return [nest[-1] for nest in wrapper_chains(model) if isinstance(nest[-1], torch.nn.Module)]


def wrapper_chains(model: object) -> list[list[Any]]:
    """For each chunk, its wrappers from the outside in, and then the chunk."""
    chunks = model if isinstance(model, Sequence | torch.nn.ModuleList) else [model]
    nests = [[chunk] for chunk in chunks]
    for nest in nests:
        while isinstance(inner := getattr(nest[-1], "module", None), torch.nn.Module):
            nest.append(inner)
    return nests
