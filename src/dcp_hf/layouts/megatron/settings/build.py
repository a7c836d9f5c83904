"""A checkpoint's `config.json` as megatron-core's `TransformerConfig` and `GPTModel` arguments.

Everything follows from the family's roles and settings. Nothing here asks for a model type.

`table.py` translates a config into megatron-core's settings. This module builds a model's config
from them. `live.py` reads the same settings from a model, and `comparison.py` holds them against
the table, or finds the fields that make a config describe the model.
"""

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
from dcp_hf.families import architecture_of
from dcp_hf.layouts.megatron.settings import activations
from dcp_hf.layouts.megatron.settings.draft import Draft, Gap
from dcp_hf.layouts.megatron.settings.translation import translate
from dcp_hf.requirements import check_version

_QUERY_NORM = "megatron.core.transformer.mla_qk_norm_config"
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


def build_config(
    catalog: Catalog, given: Mapping[str, Any], *, strict: bool
) -> tuple[Any, dict[str, Any]]:
    check_version("megatron.core")
    given = {_SHORT.get(k, k): v for k, v in given.items() if v is not None or k not in _SHORT}
    for short, field in _SHORT.items():
        if (size := given.get(field)) is not None and (type(size) is not int or size < 1):
            raise Error(f"{short} must be a whole number of at least 1, not {size!r}.")
    draft = translate(catalog.config)
    ranks = given.get("tensor_model_parallel_size", 1)
    draft.fields |= _precision(catalog, given)
    draft.fields["activation_func"] = activations.function_named(draft.fields["activation_func"])
    draft.arguments["vocab_size"] = -(-draft.sizes.vocab // ranks) * ranks
    if draft.latent and not draft.sizes.q_rank and find_spec(_QUERY_NORM):
        text = "it has no norm before its query projection, where this release puts one"
        draft.gaps.append(Gap(text))

    name, heading = draft.family.name, _LIMITS
    if strict:
        draft.gaps += (limit for limit in draft.limits if limit.length == 0)
        if draft.gaps:
            raise Error(listing(_GAPS.format(name), (gap.text for gap in draft.gaps)) + _REMEDY)
        exact = min((limit.length for limit in draft.limits if limit.length), default=math.inf)
        if exact < draft.arguments["max_sequence_length"]:
            draft.arguments["max_sequence_length"] = exact
            heading = f"max_sequence_length is cut to {exact}. {heading}"
    for template, notes in ((_GAPS, draft.gaps), (heading, draft.limits)):
        if notes:
            warnings.warn(listing(template.format(name), (n.text for n in notes)), stacklevel=3)
    return _build(draft, given), draft.arguments


def _stored_dtype(catalog: Catalog) -> torch.dtype:
    """The config's. If it names none, the embedding's: one header is enough to tell that."""
    levels = model_config.levels(catalog.config)
    stated = (level.get(key) for level in levels for key in ("dtype", "torch_dtype"))
    if name := next((each for each in stated if each not in (None, "", "auto")), None):
        return _STORED.get(str(name).removeprefix("torch."), torch.float32)
    architecture = architecture_of(catalog) if catalog.names else None
    names = map(architecture.name, ("embedding", "head", "final_norm")) if architecture else ()
    dtypes = (catalog.info(name).dtype for name in names if name in catalog.names)
    dtype = next((each for each in dtypes if each in FLOATS), torch.float32)
    return dtype if dtype in _STORED.values() else torch.float32


def _precision(catalog: Catalog, given: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint's, unless the caller gives any of the fields that say it."""
    if "params_dtype" in given:
        dtype = given["params_dtype"]
    elif given.keys() & _FLAGS:
        dtype = next((each for flag, each in _FLAGS.items() if given.get(flag)), torch.float32)
    else:
        dtype = _stored_dtype(catalog)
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
