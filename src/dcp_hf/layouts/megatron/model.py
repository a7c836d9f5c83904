"""This module reads from a Megatron model and its config what its sharded state dict lacks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from dcp_hf.errors import Error
from dcp_hf.layouts.megatron.arrangements import RowOrder
from dcp_hf.layouts.megatron.hybrid import (
    gpt_model_name,
    is_hybrid,
    is_paired,
    mtp_span_of,
    unpaired_name,
)
from dcp_hf.layouts.megatron.rules import rule_for
from dcp_hf.layouts.megatron.settings.live import STOCK_PACKAGES, ComputeSettings, read_settings
from dcp_hf.layouts.megatron.settings.new_config import read_structure
from dcp_hf.requirements import check_version

# These settings arrange weights in ways that no rule describes.
_UNSUPPORTED = (
    "moe_mlp_glu_interleave_size",
    "moe_shared_expert_glu_interleave_size",
    "moe_single_grouped_weight",
    "use_grouped_gemm_for_dense_mlp",
)
# The last of those settings builds this class, and so can an argument of the layer spec.
_INTERLEAVED_MLP = "TEFusedMLPWithGroupedLinear"

# These tables map TransformerConfig's fields to the family's sizes that they must equal. Shapes
# alone cannot tell 8 heads of 64 from 4 heads of 128.
_COMMON_SIZES = {"num_attention_heads": "heads", "num_moe_experts": "experts"}
_GROUPED_QUERY = {"num_query_groups": "kv_heads", "kv_channels": "head_dim"}
_LATENT = {"qk_head_dim": "nope_dim", "qk_pos_emb_head_dim": "rope_dim", "v_head_dim": "v_dim"}
_DELTA_NET = {
    "linear_num_key_heads": "key_heads",
    "linear_num_value_heads": "value_heads",
    "linear_key_head_dim": "key_dim",
    "linear_value_head_dim": "value_dim",
}
_BY_ATTENTION_VARIANT = {
    **dict.fromkeys(("gated_delta_net", "gdn"), _DELTA_NET),
    "dsa": {"dsa_indexer_n_heads": "index_heads", "dsa_indexer_head_dim": "index_dim"},
}
# A `HybridModel` gives each layer a config of its own, whose class tells the kind of layer.
_BY_LAYER_CONFIG = {
    "AttentionLayerConfig": {"num_attention_heads": "heads", **_GROUPED_QUERY},
    "MLALayerConfig": {"num_attention_heads": "heads", **_LATENT},
    "DSALayerConfig": {"num_attention_heads": "heads", **_LATENT, **_BY_ATTENTION_VARIANT["dsa"]},
    "GDNLayerConfig": _DELTA_NET,
    "MoELayerConfig": {"num_moe_experts": "experts"},
}
_SAME_IN_ALL_LAYERS = ("layernorm_zero_centered_gamma", "rotary_interleaved")

# These are mcore-bridge's attention layers, which keep `q_proj`'s order of queries and gates.
_GATED_BY_HEAD = {"GatedSelfAttention", "Qwen3NextSelfAttention"}
# megatron-core from 0.19 and mcore-bridge have one of these fields. In both, an indexer's heads
# start with their rotary rows.
_INDEXER_PAIRING = ("dsa_indexer_rotary_interleaved", "dsa_indexer_rope_interleaved")


@dataclass(frozen=True)
class MegatronSettings:
    """A `MegatronSettings` is all that the layout needs to know about a model, as hashable data."""

    layers: int
    mtp_layers: int
    # Whether the config makes norms compute with `1 + weight`.
    zero_centered_norms: bool
    row_order: RowOrder
    # Whether the head is the embedding. None if unknown: a `TransformerConfig` does not say.
    tied: bool | None = None
    # What the live norms say about being zero-centered, by role. None if their class does not say.
    zero_centered_by_role: tuple[tuple[str, bool | None], ...] = ()
    # None if it is not to be checked, as with latent attention, which has only one order.
    rotary_interleaved: bool | None = None
    # Each entry has a field of TransformerConfig, the family's size for it, and the model's value.
    sizes: tuple[tuple[str, str, int], ...] = ()
    # Whether the model counts a layer's attention and its MLP as one layer each.
    hybrid: bool = False
    # Otherwise, the number of layers within each of its MTP layers.
    mtp_span: int = 1
    # The settings that change the logits but no weight's shape. None if they are not to be checked.
    compute: ComputeSettings | None = None
    # Whether all this was read from a `TransformerConfig`, without the model.
    config_only: bool = False
    # The settings from which a model without a source gets its config. Empty if they are unknown.
    structure: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, model: object) -> "MegatronSettings":
        """Reads the settings from a model, from its chunks, or from its `TransformerConfig`."""
        if isinstance(model, MegatronSettings):
            return model
        chunks = chunks_of(model)
        languages = list(map(_language_model, chunks))
        config: Any = getattr(languages[0], "config", None) if chunks else model
        if not hasattr(config, "layernorm_zero_centered_gamma"):
            raise Error(
                "Expected a megatron-core model, a list of its virtual-pipeline chunks or its "
                f"TransformerConfig, but got {type(model).__name__}. Other models need only "
                "dcp.load(model.state_dict(), storage_reader=HFReader(path))."
            )
        if chunks:
            check_version("megatron.core")
            hybrid = is_paired(languages[0])
            tied = getattr(languages[0], "share_embeddings_and_output_weights", None)
        else:
            hybrid, tied = bool(getattr(config, "is_hybrid_model", None)), None
        layer_configs = [layer for language in languages for layer in _layer_configs(language)]
        if unsupported := sorted(set(_unsupported_settings(config, layer_configs, chunks))):
            raise Error(
                f"The model sets {' and '.join(unsupported)}, which arranges weights in a way that "
                "cannot be mapped: build it without."
            )
        mtp_layers = getattr(config, "mtp_num_layers", None) or 0
        if getattr(config, "mtp_use_repeated_layer", None):
            mtp_layers = min(mtp_layers, 1)
        latent = config.multi_latent_attention
        is_gpt_model = bool(chunks) and not is_hybrid(languages[0])
        return cls(
            layers=-(-config.num_layers // 2) if hybrid else config.num_layers,
            mtp_layers=mtp_layers,
            zero_centered_norms=config.layernorm_zero_centered_gamma,
            row_order=_row_order(config, chunks),
            tied=tied,
            zero_centered_by_role=tuple(
                sorted(_zero_centered_by_role(chunks, hybrid=hybrid).items())
            ),
            rotary_interleaved=None if latent else bool(config.rotary_interleaved),
            sizes=_sizes(config, layer_configs, chunks),
            hybrid=hybrid,
            mtp_span=mtp_span_of(languages[0]) if chunks else 1,
            compute=read_settings(config, languages, hybrid=hybrid),
            config_only=not chunks,
            structure=read_structure(config, languages[0]) if is_gpt_model else (),
        )

    def refreshed(self, model: object) -> "MegatronSettings":
        """Returns these settings with the model's present `compute`, which training can change."""
        languages = list(map(_language_model, chunks_of(model)))
        compute = read_settings(languages[0].config, languages, hybrid=self.hybrid)
        return self if compute == self.compute else replace(self, compute=compute)

    def gpt_name(self, name: str) -> str:
        """Returns the name that a `GPTModel` has for one of this model's tensors."""
        return gpt_model_name(name) if self.hybrid else unpaired_name(name, self.mtp_span)

    def is_zero_centered(self, role: str) -> bool | None:
        """Tells whether the model's norm with this role computes with `1 + weight`.

        Returns None for a norm of the caller's own class, unless the config says that all norms do.
        """
        live = dict(self.zero_centered_by_role).get(role, self.zero_centered_norms)
        return (self.zero_centered_norms or None) if live is None else live


def check_model_given(model_settings: MegatronSettings | None) -> None:
    """Refuses a raw state dict that comes without its model, and so cannot be checked."""
    if model_settings is None or model_settings.config_only:
        if model_settings:
            reason = "the model's TransformerConfig does not show its RoPE or its buffers"
        else:
            reason = "it does not show the heads or the settings of its model"
        raise Error(
            f"A raw Megatron state dict cannot be checked against config.json: {reason}. "
            "Pass the model itself, as in HFLoadPlanner(model=model) and "
            "HFSavePlanner(model=model), or use dcp_hf.megatron.state_dict(model)."
        )


def chunks_of(model: object) -> list[Any]:
    """Returns the virtual-pipeline chunks, without wrappers such as DDP and `Float16Module`."""
    return [chain[-1] for chain in wrapper_chains(model) if isinstance(chain[-1], torch.nn.Module)]


def wrapper_chains(model: object) -> list[list[Any]]:
    """Returns for each chunk a list of its wrappers from the outside in, and then the chunk."""
    chunks = model if isinstance(model, Sequence | torch.nn.ModuleList) else [model]
    chains = [[chunk] for chunk in chunks]
    for chain in chains:
        while isinstance(inner := getattr(chain[-1], "module", None), torch.nn.Module):
            chain.append(inner)
    return chains


def _language_model(chunk: Any) -> Any:
    inner = getattr(chunk, "thinker", chunk)
    return getattr(inner, "language_model", None) or chunk


def _layer_configs(model: Any) -> list[Any]:
    """Returns the configs that a `HybridModel` has for its decoder's and its MTP layers."""
    decoder = getattr(getattr(model, "decoder", None), "layer_config_list", None)
    return [*(decoder or ()), *(getattr(model, "mtp_layer_config_list", None) or ())]


def _unsupported_settings(
    config: Any, layer_configs: Sequence[Any], chunks: Sequence[Any]
) -> Iterator[str]:
    for each in (config, *layer_configs):
        fields = (*_UNSUPPORTED, *["rotary_interleaved"] * bool(each.multi_latent_attention))
        yield from (field for field in fields if getattr(each, field, None))
        differing = (f for f in _SAME_IN_ALL_LAYERS if getattr(each, f) != getattr(config, f))
        yield from (f"{field} by layer" for field in differing)
    if _has_scalar_gates(config) and config.tensor_model_parallel_size > 1:
        yield "head_wise_attn_gate with tensor parallelism"
    classes = {type(module) for chunk in chunks for module in chunk.modules()}
    if any(base.__name__ == _INTERLEAVED_MLP for cls in classes for base in cls.__mro__):
        yield _UNSUPPORTED[-1]


def _sizes(
    config: Any, layer_configs: Sequence[Any], chunks: Sequence[Any]
) -> tuple[tuple[str, str, int], ...]:
    """Returns `MegatronSettings.sizes`: those of the model, of its layers and of its tower."""
    variant = str(getattr(config, "experimental_attention_variant", None))
    attention = _LATENT if config.multi_latent_attention else _GROUPED_QUERY
    fields = _COMMON_SIZES | attention | _BY_ATTENTION_VARIANT.get(variant, {})
    if variant == "dsv4_hybrid":
        # It follows from the other sizes. Bridges and recorded arguments leave it at its default.
        fields.pop("qk_head_dim", None)
    sizes = [(field, size, getattr(config, field, None)) for field, size in fields.items()]
    sizes += sorted(
        {
            (field, size, getattr(layer, field, None) or 0)
            for layer in layer_configs
            for field, size in _BY_LAYER_CONFIG.get(type(layer).__name__, {}).items()
        }.difference(sizes)
    )
    # Only a tower that is built from Megatron's layers has a `decoder`.
    towers = (getattr(getattr(chunk, "vision_model", None), "decoder", None) for chunk in chunks)
    heads = {tower.config.num_attention_heads for tower in towers if tower is not None}
    sizes += (("the tower's num_attention_heads", "tower_heads", count) for count in heads)
    return tuple((field, size, value) for field, size, value in sizes if value)


def _row_order(config: Any, chunks: Sequence[torch.nn.Module]) -> RowOrder:
    pairing = [getattr(config, field) for field in _INDEXER_PAIRING if hasattr(config, field)]
    rope = (True, bool(pairing[0])) if pairing else (False, True)
    if not chunks:
        # Another library's config comes with that library's modules, whose order is unknown.
        stock = type(config).__module__.startswith("megatron.core.")
        return RowOrder(False, False, rope) if stock else RowOrder(indexer_rope=rope)
    attentions = [
        module
        for chunk in chunks
        for name, module in chunk.named_modules()
        if name.endswith("self_attention")
    ]
    classes = {cls for module in attentions for cls in type(module).__mro__}
    return RowOrder(
        gate_by_head=any(cls.__name__ in _GATED_BY_HEAD for cls in classes),
        delta_as_stored=any(cls.__module__.startswith("transformers.") for cls in classes),
        indexer_rope=rope,
        omits_borrowed=any(cls.__module__.startswith("mcore_bridge.") for cls in classes),
        gates_last=_has_scalar_gates(config),
        gates_apart=any(hasattr(module, "gate_proj") for module in attentions),
    )


def _has_scalar_gates(config: Any) -> bool:
    """Tells whether attention has one row for each head's gate, as no release of Megatron has."""
    return bool(getattr(config, "head_wise_attn_gate", None) and not config.attention_output_gate)


def _zero_centered_by_role(
    chunks: Sequence[torch.nn.Module], *, hybrid: bool
) -> dict[str, bool | None]:
    """Returns for each role whether its norms compute with `1 + weight`, or None if unknown."""
    by_role: dict[str, bool | None] = {}
    for name, module in _vector_weights(chunks):
        found = rule_for(gpt_model_name(name, local=True) if hybrid else unpaired_name(name, 1))
        if not (found and found[0].is_norm):
            continue
        role, centered = found[0].roles[0], _is_zero_centered(module)
        # Megatron's and Transformer Engine's own norms follow the config.
        if centered is None and type(module).__module__.startswith(STOCK_PACKAGES):
            continue
        known = {by_role.get(role), centered} - {None}
        if len(known) > 1:
            raise Error(
                f"{name} is zero-centred in some of the model's layers and not in others, which "
                "cannot be mapped: build them alike."
            )
        by_role[role] = next(iter(known), None)
    return by_role


def _vector_weights(chunks: Sequence[torch.nn.Module]) -> Iterator[tuple[str, torch.nn.Module]]:
    """Yields the name and module of each one-dimensional weight, which may be a norm's."""
    for chunk in chunks:
        for prefix, module in chunk.named_modules():
            for attribute, tensor in module._parameters.items():
                if tensor is not None and tensor.ndim == 1 and attribute.endswith("weight"):
                    yield f"{prefix}.{attribute}", module


def _is_zero_centered(module: torch.nn.Module) -> bool | None:
    if (centered := getattr(module, "zero_centered_gamma", None)) is not None:
        return bool(centered)
    cls = type(module)
    # The last of these is the norm inside transformers' own Gated DeltaNet.
    plain = cls in (torch.nn.RMSNorm, torch.nn.LayerNorm) or cls.__name__.endswith("RMSNormGated")
    return False if plain else None
