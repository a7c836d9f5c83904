"""This module finds the values of a state dict that are a checkpoint's own quantized tensors."""

from collections import defaultdict
from collections.abc import Container, Iterable
from typing import NamedTuple

from dcp_hf.catalog import FLOATS, Cast, TensorInfo, cast_between
from dcp_hf.errors import Problems
from dcp_hf.layouts.layout import Layout, PlainLayout
from dcp_hf.layouts.transformers.layout import unwrapped
from dcp_hf.pieces import Stored
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.schemes.scheme import ACTIVATIONS
from dcp_hf.tensors.local import LocalTensor

SCALED_TWICE = (
    "These weights are not of a quantized dtype, and have scales beside them, so they would be "
    "scaled twice. Give them the dtype of the stored quantized data, or leave the scales out:"
)


class StoredTensor(NamedTuple):
    """A `StoredTensor` names the tensor of the checkpoint that a model holds as it is stored."""

    name: str
    # The quantized weight that it is part of. None for a scale of activations.
    weight: str | None


def find_as_stored(
    catalog: DequantizedCatalog,
    layout: Layout,
    local_tensors: Iterable[LocalTensor],
    pairs: Container[str],
    problems: Problems,
) -> dict[str, StoredTensor]:
    """Returns the tensors that the model holds as they are stored, by the model's names for them.

    Quantized data counts only if the model also has every tensor that it takes to decode it. The
    weights in `pairs` can be converted instead of copied, so they count only if they fit exactly.
    """
    if not (catalog.quantized_weights or catalog.extras):
        return {}
    in_model = {
        shard.name: TensorInfo(shard.shape, local.tensor.dtype)
        for local in local_tensors
        for shard in local.shards
        if shard.name and len(local.shards) == 1
    }
    as_stored: dict[str, StoredTensor] = {}
    # For each of the model's weights that seems to be quantized, its tensors by their suffixes.
    candidates: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name, info in in_model.items():
        if name.endswith(ACTIVATIONS) and (scale := _activation_scale(catalog, layout, name)):
            as_stored[name] = StoredTensor(scale, None)
        elif name not in catalog.names and (split := catalog.scheme.split(name)):
            candidates[split[0]][split[1]] = name
        elif info.dtype not in FLOATS:
            candidates[name][""] = name

    plain = type(layout) is PlainLayout
    for name, parts in candidates.items():
        # Under the plain layout no header is consulted, so that data of any format can be copied.
        weight = name if plain else _stored_name(layout, name)
        if (
            not weight
            or not parts.keys() <= (stored := catalog.quantized_weights.get(weight, {})).keys()
        ):
            continue
        if name in in_model and "" not in parts:
            problems.add(SCALED_TWICE, name)
        names = {part: stored[suffix] for suffix, part in parts.items()}
        if name in pairs:
            fit = all(_fits(catalog.stored.info(b), in_model[a]) for a, b in names.items())
            matched = fit and _suffice_to_decode(catalog, weight, names.values())
        else:
            matched = (
                plain or "" not in parts or _suffice_to_decode(catalog, weight, names.values())
            )
        if matched:
            as_stored |= {part: StoredTensor(source, weight) for part, source in names.items()}
    return as_stored


def _stored_name(layout: Layout, name: str) -> str | None:
    """Returns the stored name of a model's tensor, unless it is fused or otherwise rearranged."""
    binding = layout.bind(name)
    return binding.expr.name if binding and isinstance(binding.expr, Stored) else None


def _activation_scale(catalog: DequantizedCatalog, layout: Layout, name: str) -> str | None:
    """Returns the stored name of a scale of activations, which is renamed as its weight is."""
    if unwrapped(name) in catalog.extras:
        return unwrapped(name)
    module, _, suffix = name.rpartition(".")
    weight = _stored_name(layout, f"{module}.weight") or ""
    return scale if (scale := f"{weight.rpartition('.')[0]}.{suffix}") in catalog.extras else None


def _suffice_to_decode(catalog: DequantizedCatalog, name: str, stored: Iterable[str]) -> bool:
    weight = catalog.quantized(name)
    return bool(weight and {operand.name for operand in weight.operands.values()} <= set(stored))


def _fits(stored: TensorInfo, local: TensorInfo) -> bool:
    return stored.shape == local.shape and cast_between(stored.dtype, local.dtype) is Cast.EXACT
