"""What only a Megatron model's live modules show."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dcp_hf.errors import Error
from dcp_hf.layouts.megatron.arrangements import RowOrder
from dcp_hf.layouts.megatron.hybrid import gpt_model_name
from dcp_hf.layouts.megatron.rules import rule_for

# mcore-bridge's attention layers, which keep `q_proj`'s order of queries and gates.
_GATED_BY_HEAD = {"GatedSelfAttention", "Qwen3NextSelfAttention"}
# megatron-core from 0.19, and mcore-bridge: an indexer's heads start with their rotary rows.
_INDEXER_PAIRS = ("dsa_indexer_rotary_interleaved", "dsa_indexer_rope_interleaved")
_FOLLOW_CONFIG = ("megatron.core.", "transformer_engine.")


def habits_of(config: Any, chunks: Sequence[torch.nn.Module]) -> RowOrder:
    pairs = [getattr(config, field) for field in _INDEXER_PAIRS if hasattr(config, field)]
    rope = (True, bool(pairs[0])) if pairs else (False, True)
    if not chunks:
        # Another library's config comes with that library's modules.
        stock = type(config).__module__.startswith("megatron.core.")
        return RowOrder(False, False, rope) if stock else RowOrder(indexer_rope=rope)
    kinds = {
        kind
        for chunk in chunks
        for name, module in chunk.named_modules()
        if name.endswith("self_attention")
        for kind in type(module).__mro__
    }
    return RowOrder(
        any(kind.__name__ in _GATED_BY_HEAD for kind in kinds),
        any(kind.__module__.startswith("transformers.") for kind in kinds),
        rope,
    )


def centred_norms(chunks: Sequence[torch.nn.Module], *, hybrid: bool) -> dict[str, bool | None]:
    """By role, whether the norms compute with `1 + weight`. None for a class that does not say."""
    found: dict[str, bool | None] = {}
    for name, module in _norms(chunks):
        rule, centred = (
            rule_for(gpt_model_name(name, local=True) if hybrid else name),
            _is_centred(module),
        )
        role = rule[0].norm if rule else None
        if not role or (centred is None and type(module).__module__.startswith(_FOLLOW_CONFIG)):
            continue
        known = {found.get(role), centred} - {None}
        if len(known) > 1:
            raise Error(
                f"{name} is zero-centred in some of the model's layers and not in others, which "
                "cannot be mapped: build them alike."
            )
        found[role] = next(iter(known), None)
    return found


def _norms(chunks: Sequence[torch.nn.Module]) -> Iterator[tuple[str, torch.nn.Module]]:
    for chunk in chunks:
        for prefix, module in chunk.named_modules():
            for attribute, tensor in module._parameters.items():
                if tensor is not None and tensor.ndim == 1 and attribute.endswith("weight"):
                    yield f"{prefix}.{attribute}", module


def _is_centred(module: torch.nn.Module) -> bool | None:
    if (centred := getattr(module, "zero_centered_gamma", None)) is not None:
        return bool(centred)
    kind = type(module)
    # The last is the norm inside transformers' own Gated DeltaNet.
    plain = kind in (torch.nn.RMSNorm, torch.nn.LayerNorm) or kind.__name__.endswith("RMSNormGated")
    return False if plain else None
