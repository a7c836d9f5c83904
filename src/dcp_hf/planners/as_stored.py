"""Finds the tensors of a state dict that are a checkpoint's own codes and scales."""

from collections import defaultdict
from collections.abc import Container, Iterable

from dcp_hf.catalog import FLOATS, Cast, TensorInfo, cast_between
from dcp_hf.errors import Problems
from dcp_hf.layouts.layout import Layout, PlainLayout
from dcp_hf.layouts.transformers.layout import unwrapped
from dcp_hf.pieces import Stored
from dcp_hf.quant.decoded import Decoded
from dcp_hf.quant.schemes.scheme import ACTIVATIONS
from dcp_hf.tensors.local import LocalTensor

SCALED_TWICE = (
    "These weights are not of a quantized dtype, and have scales beside them, so they would be "
    "scaled twice. Give them the dtype of the stored codes, or leave the scales out:"
)


def as_stored(
    catalog: Decoded,
    layout: Layout,
    local_tensors: Iterable[LocalTensor],
    pairs: Container[str],
    problems: Problems,
) -> dict[str, tuple[str, str | None]]:
    """By the model's name: the stored tensor, and the weight that it is part of.

    Codes count only together with all that decodes them. `pairs` has the weights that can do
    without being copied as they are, and so count only if they fit exactly.
    """
    if not (catalog.encoded or catalog.extras):
        return {}
    held = {
        shard.name: TensorInfo(shard.shape, local.tensor.dtype)
        for local in local_tensors
        for shard in local.shards
        if shard.name and len(local.shards) == 1
    }
    plain = type(layout) is PlainLayout
    found: dict[str, tuple[str, str | None]] = {}
    wanted: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name, info in held.items():
        if name.endswith(ACTIVATIONS) and (extra := _extra(catalog, layout, name)):
            found[name] = extra, None
        elif name not in catalog.names and (split := catalog.scheme.split(name)):
            wanted[split[0]][split[1]] = name
        elif info.dtype not in FLOATS:
            wanted[name][""] = name
    for name, parts in wanted.items():
        # Under the plain layout no header is consulted, so that codes of any kind can be copied.
        weight = name if plain else _stored_name(layout, name)
        if not weight or not parts.keys() <= (stored := catalog.encoded.get(weight, {})).keys():
            continue
        if name in held and "" not in parts:
            problems.add(SCALED_TWICE, name)
        names = {own: stored[suffix] for suffix, own in parts.items()}
        if name in pairs:
            fit = all(_fits(catalog.stored.info(b), held[a]) for a, b in names.items())
            taken = fit and _decode(catalog, weight, names.values())
        else:
            taken = plain or "" not in parts or _decode(catalog, weight, names.values())
        found |= {own: (each, weight) for own, each in names.items() if taken}
    return found


def _stored_name(layout: Layout, name: str) -> str | None:
    binding = layout.bind(name)
    return binding.expr.name if binding and isinstance(binding.expr, Stored) else None


def _extra(catalog: Decoded, layout: Layout, name: str) -> str | None:
    """A module's scale of activations is renamed as its weight is."""
    if unwrapped(name) in catalog.extras:
        return unwrapped(name)
    module, _, own = name.rpartition(".")
    weight = _stored_name(layout, f"{module}.weight") or ""
    return extra if (extra := f"{weight.rpartition('.')[0]}.{own}") in catalog.extras else None


def _decode(catalog: Decoded, name: str, stored: Iterable[str]) -> bool:
    """Whether those tensors are all that it takes to decode the weight."""
    weight = catalog.quantized(name)
    return bool(weight and {operand.name for operand in weight.operands.values()} <= set(stored))


def _fits(stored: TensorInfo, held: TensorInfo) -> bool:
    return stored.shape == held.shape and cast_between(stored.dtype, held.dtype) is Cast.EXACT
