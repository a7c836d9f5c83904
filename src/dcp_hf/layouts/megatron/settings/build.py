"""This module builds the `TransformerConfig` and `GPTModel` arguments of `megatron.config`."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch

from dcp_hf import model_config
from dcp_hf.catalog import FLOATS, Catalog
from dcp_hf.errors import Error, listing
from dcp_hf.families import architecture_of, registry, require_architecture
from dcp_hf.layouts.megatron.settings import activations
from dcp_hf.layouts.megatron.settings.layer_pattern import add_layer_pattern
from dcp_hf.layouts.megatron.settings.translation import Mismatch, Translation, translate
from dcp_hf.requirements import check_version

# A megatron-core that has this module puts a norm before latent attention's `linear_q_proj`.
_QUERY_NORM = "megatron.core.transformer.mla_qk_norm_config"
_PARALLEL_SIZES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "cp": "context_parallel_size",
}
_PRECISION_FLAGS = {"bf16": torch.bfloat16, "fp16": torch.float16}
_HALF_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_MISMATCHES = "Stock megatron-core cannot express this {} model:"
_REMEDY = (
    "\nIts weights load and save all the same. If your own layers supply the above, pass "
    "strict=False for the remaining settings."
)
_CAVEATS = "Stock megatron-core differs from this {} model for some inputs or layer specs:"


def build_config(
    catalog: Catalog, given: Mapping[str, Any], *, strict: bool
) -> tuple[Any, dict[str, Any]]:
    """Returns the config and the arguments, with the caller's `given` fields applied."""
    check_version("megatron.core")
    given = _with_field_names(given)
    if not registry.find_for(catalog.config):
        # The error can tell more from the tensors' names than from the config alone.
        require_architecture(catalog)
    result = checked_translation(catalog.config, strict=strict)
    if len(set(model_config.ties(catalog.config))) > 1:
        # Where the config's levels disagree, it matters whether a head is stored.
        result.arguments["share_embeddings_and_output_weights"] = require_architecture(catalog).tied
    result.fields |= _precision(catalog, given)
    result.fields["activation_func"] = activations.function_named(result.fields["activation_func"])
    if result.hybrid:
        add_layer_pattern(result, given)
    tp = given.get("tensor_model_parallel_size", 1)
    result.arguments["vocab_size"] = -(-result.sizes.vocab // tp) * tp
    return _transformer_config(result, given), result.arguments


def checked_translation(config: model_config.Config, *, strict: bool) -> Translation:
    """Translates the config, and raises or warns where megatron-core would compute otherwise."""
    result = translate(config)
    mismatches, caveats = result.mismatches, result.caveats
    if result.latent and not result.sizes.q_rank and find_spec(_QUERY_NORM):
        text = "it has no norm before its query projection, where this release puts one"
        mismatches.append(Mismatch(text))

    name, heading = result.family.name, _CAVEATS
    if strict:
        mismatches += (caveat for caveat in caveats if caveat.length == 0)
        if mismatches:
            raise Error(listing(_MISMATCHES.format(name), (m.text for m in mismatches)) + _REMEDY)
        exact = min((caveat.length for caveat in caveats if caveat.length), default=math.inf)
        if exact < result.arguments["max_sequence_length"]:
            result.arguments["max_sequence_length"] = exact
            heading = f"max_sequence_length is cut to {exact}. {heading}"
    for message, found in ((_MISMATCHES, mismatches), (heading, caveats)):
        if found:
            warnings.warn(listing(message.format(name), (m.text for m in found)), stacklevel=4)
    return result


def _with_field_names(given: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces `tp` and the like by `TransformerConfig`'s names for them, and checks the sizes."""
    fields = {
        _PARALLEL_SIZES.get(name, name): value
        for name, value in given.items()
        if value is not None or name not in _PARALLEL_SIZES
    }
    for short, field in _PARALLEL_SIZES.items():
        if (size := fields.get(field)) is not None and (type(size) is not int or size < 1):
            raise Error(f"{short} must be a whole number of at least 1, not {size!r}.")
    return fields


def _stored_dtype(catalog: Catalog) -> torch.dtype:
    """Returns the config's dtype, or else the embedding's, which takes only one header to find."""
    levels = model_config.levels(catalog.config)
    stated = (level.get(key) for level in levels for key in ("dtype", "torch_dtype"))
    if name := next((each for each in stated if each not in (None, "", "auto")), None):
        return _HALF_DTYPES.get(str(name).removeprefix("torch."), torch.float32)
    architecture = architecture_of(catalog) if catalog.names else None
    names = map(architecture.name, ("embedding", "head", "final_norm")) if architecture else ()
    dtypes = (catalog.info(name).dtype for name in names if name in catalog.names)
    dtype = next((each for each in dtypes if each in FLOATS), torch.float32)
    return dtype if dtype in _HALF_DTYPES.values() else torch.float32


def _precision(catalog: Catalog, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the dtype fields, which follow the checkpoint unless the caller gives one of them."""
    if "params_dtype" in given:
        dtype = given["params_dtype"]
    elif given.keys() & _PRECISION_FLAGS:
        dtype = next(
            (each for flag, each in _PRECISION_FLAGS.items() if given.get(flag)), torch.float32
        )
    else:
        dtype = _stored_dtype(catalog)
    flags = {flag: dtype == each for flag, each in _PRECISION_FLAGS.items()}
    return {"params_dtype": dtype, "pipeline_dtype": dtype, **flags}


def _transformer_config(translation: Translation, given: Mapping[str, Any]) -> Any:
    from megatron.core.transformer import transformer_config

    cls = getattr(transformer_config, "MLA" * translation.latent + "TransformerConfig")
    fields = translation.fields | dict(given)
    if unknown := sorted(fields.keys() - {field.name for field in dataclasses.fields(cls)}):
        heading = (
            f"This megatron-core's {cls.__name__} has no such fields. Correct them, or upgrade:"
        )
        raise Error(listing(heading, unknown))
    try:
        built = cls(**fields)
    except (AssertionError, ValueError) as cause:
        raise Error(f"megatron-core refuses this model at these sizes: {cause}") from cause
    vars(built).update(translation.attributes)
    return built
