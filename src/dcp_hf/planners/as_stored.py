"""Finds the tensors of a state dict that are a checkpoint's own codes and scales."""

from collections import defaultdict
from collections.abc import Container, Iterable

from dcp_hf.catalog import FLOATS, TensorInfo
from dcp_hf.errors import Problems
from dcp_hf.layouts.layout import Layout, PlainLayout
from dcp_hf.layouts.targets import Target
from dcp_hf.layouts.transformers.layout import unwrapped
from dcp_hf.pieces import Stored
from dcp_hf.planners.dtypes import Cast, cast_between
from dcp_hf.quant.decoded import Decoded

SCALED_TWICE = (
    "These weights are not of a quantised dtype, and have scales beside them, so they would be "
    "scaled twice. Give them the dtype of the stored codes, or leave the scales out:"
)


def as_stored(
    catalog: Decoded,
    layout: Layout,
    targets: Iterable[Target],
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
        shard.name: TensorInfo(shard.shape, target.tensor.dtype)
        for target in targets
        for shard in target.shards
        if shard.name and len(target.shards) == 1
    }
    found: dict[str, tuple[str, str | None]] = {}
    wanted: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name, info in held.items():
        if (own := unwrapped(name)) in catalog.extras:
            found[name] = own, None
        elif name not in catalog.names and (split := catalog.scheme.split(name)):
            wanted[split[0]][split[1]] = name
        elif info.dtype not in FLOATS:
            wanted[name][""] = name
    for name, parts in wanted.items():
        binding = layout.bind(name)
        if not (binding and isinstance(binding.expr, Stored)):
            continue
        weight = catalog.quantised(binding.expr.name)
        if weight is None or not parts.keys() <= (stored := catalog.encoded[weight.name]).keys():
            continue
        if name in held and "" not in parts:
            problems.add(SCALED_TWICE, name)
        names = {own: stored[suffix] for suffix, own in parts.items()}
        whole = {operand.name for operand in weight.operands.values()} <= set(names.values())
        if name in pairs:
            taken = whole and all(_fits(catalog.stored.info(b), held[a]) for a, b in names.items())
        else:
            taken = whole or "" not in parts or type(layout) is PlainLayout
        found |= {own: (each, weight.name) for own, each in names.items() if taken}
    return found


def _fits(stored: TensorInfo, held: TensorInfo) -> bool:
    return stored.shape == held.shape and cast_between(stored.dtype, held.dtype) is Cast.EXACT
