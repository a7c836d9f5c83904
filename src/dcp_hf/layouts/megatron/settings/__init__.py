"""A checkpoint's `config.json` as megatron-core's `TransformerConfig` and `GPTModel` arguments.

Everything follows from the family's roles and settings. Nothing here asks for a model type.
"""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from dcp_hf.catalog import Listed
from dcp_hf.errors import Error, listing
from dcp_hf.families import Architecture, nesting, registry
from dcp_hf.layouts.megatron.settings import layers
from dcp_hf.layouts.megatron.settings.draft import Draft
from dcp_hf.layouts.megatron.settings.positions import add_positions
from dcp_hf.layouts.megatron.settings.routing import add_routing

_SHORT = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "cp": "context_parallel_size",
}
_FLAGS = {"bf16": torch.bfloat16, "fp16": torch.float16}
_STORED = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_GAPS = "Stock megatron-core cannot express this {} model:"
_REMEDY = (
    "\nIts weights load and save all the same. If your own layers supply the above, pass "
    "strict=False for the remaining settings."
)
_LIMITS = "Stock megatron-core differs from this {} model for some inputs or layer specs:"


def settings_of(
    config: Mapping[str, Any], given: Mapping[str, Any], *, strict: bool
) -> tuple[Any, dict[str, Any]]:
    family = registry.family(config.get("model_type"))
    architecture = Architecture(family, config, Listed({}, config))
    given = {_SHORT.get(k, k): v for k, v in given.items() if v is not None or k not in _SHORT}
    for short, field in _SHORT.items():
        if (size := given.get(field)) is not None and (type(size) is not int or size < 1):
            raise Error(f"{short} must be a whole number of at least 1, not {size!r}.")
    draft, sizes = Draft(architecture), architecture.sizes
    ranks = given.get("tensor_model_parallel_size", 1)
    draft.fields |= {"num_layers": sizes.layers, "hidden_size": sizes.hidden}
    draft.fields |= _precision(config, given)
    draft.arguments |= {
        "vocab_size": -(-sizes.vocab // ranks) * ranks,
        "max_sequence_length": draft.number("max_position_embeddings") or 2048,
        "share_embeddings_and_output_weights": architecture.tied,
    }
    for add in (layers.add_attention, layers.add_norms, layers.add_mlp, layers.add_biases):
        add(draft)
    add_routing(draft)
    add_positions(draft)

    if draft.gaps and strict:
        raise Error(listing(_GAPS.format(family.name), draft.gaps) + _REMEDY)
    for heading, notes in ((_GAPS, draft.gaps), (_LIMITS, draft.limits)):
        if notes:
            warnings.warn(listing(heading.format(family.name), notes), stacklevel=3)
    return _build(draft, given), draft.arguments


def _precision(config: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint's, unless the caller gives any of the fields that say it."""
    stated = (
        level.get(key) for level in nesting.levels(config) for key in ("dtype", "torch_dtype")
    )
    dtype = _STORED.get(str(next(filter(None, stated), None)), torch.float32)
    if given.keys() & _FLAGS:
        dtype = next((each for flag, each in _FLAGS.items() if given.get(flag)), torch.float32)
    dtype = given.get("params_dtype", dtype)
    flags = {flag: dtype == each for flag, each in _FLAGS.items()}
    return {"params_dtype": dtype, "pipeline_dtype": dtype, **flags}


def _build(draft: Draft, given: Mapping[str, Any]) -> Any:
    from megatron.core.transformer import transformer_config

    kind = getattr(transformer_config, "MLA" * draft.latent + "TransformerConfig")
    fields = draft.fields | dict(given)
    if unknown := sorted(fields.keys() - {field.name for field in dataclasses.fields(kind)}):
        heading = (
            f"This megatron-core's {kind.__name__} has no such fields. Correct them, or upgrade:"
        )
        raise Error(listing(heading, unknown))
    try:
        built = kind(**fields)
    except (AssertionError, ValueError) as cause:
        raise Error(f"megatron-core refuses this model at these sizes: {cause}") from cause
    vars(built).update(draft.attributes)
    return built
