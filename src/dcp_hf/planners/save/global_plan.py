"""The coordinator's side of a save: every stored tensor, who writes it, and `config.json`."""

import math
import re
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch

from dcp_hf.catalog import FLOATS, Listed, TensorInfo, commonest_float
from dcp_hf.errors import Error, listing
from dcp_hf.families import architecture_of
from dcp_hf.layouts.transformers.layout import STALE_BUFFERS, unwrapped
from dcp_hf.layouts.transformers.reference import ReferenceModel
from dcp_hf.names import matches
from dcp_hf.planners.save.amendments import amended
from dcp_hf.planners.save.encodings import Encoding, plan_encodings
from dcp_hf.planners.save.local_plan import LocalSavePlan
from dcp_hf.planners.save.output import OutputMetadata, SaveOptions, StateDictSummary
from dcp_hf.planners.save.quantization import plan_quantization
from dcp_hf.planners.save.quantized_global import take_codes
from dcp_hf.planners.save.replicas import Assignments, ReplicaMap
from dcp_hf.planners.save.review import review

_EXPERT = re.compile(r"(?<=\.experts\.)[0-9]+")
_ABSENT = (
    "No rank holds these tensors of the checkpoint. Pass every rank's whole state dict, with all "
    "virtual-pipeline chunks and without no_dist=True; or name them in HFSavePlanner(carry=[...]) "
    "to copy them from the source, or in drop=[...] to leave them out:"
)
_MISNAMED = (
    "No rank holds the source's {0}, but the model has these tensors, which may be that under "
    "another name. Call the module {0}, or pass HFSavePlanner(rename=...); to copy the source's "
    "all the same, name it in carry=[...]:"
)
_TWICE = (
    "The model has several tensors for each of these weights, which cannot be compared as they are "
    "quantized. Pass one of each, or leave out quantize:"
)


class GlobalSavePlan(NamedTuple):
    # In their stored dtypes.
    tensors: dict[str, TensorInfo]
    shares: dict[str, Assignments]
    # Empty if there is to be no config.json.
    config: dict[str, Any]
    carried: list[str]
    dropped: list[str]
    # By rank, the weights that it quantizes.
    encodings: Mapping[int, list[Encoding]]
    # Whether it is quantized as the source is.
    follows: bool


def plan_global_save(
    recipe: SaveOptions,
    local_plans: Sequence[tuple[LocalSavePlan, Sequence[int]]],
    hosts: Sequence[str],
) -> GlobalSavePlan:
    """Proves that each stored element is written exactly once, or raises with every offender."""
    output = recipe.output(StateDictSummary.union([each.summary for each, _ in local_plans]))
    stock = ReplicaMap(local_plans)
    if not stock.tensors and not (recipe.source and recipe.carry):
        raise Error("The state dict has no tensor to save: pass model.state_dict().")
    dropped = {name for each, _ in local_plans for name in each.dropped}
    dropped.update(name for name in output.names if recipe.drop and matches(name, recipe.drop))
    if recipe.source and recipe.source.encoded:
        # A model without biases leaves out the all-zero ones that GPTQ exporters store.
        biases = (f"{name.removesuffix('weight')}bias" for name in stock.tensors)
        dropped |= recipe.source.zero_biases(name for name in biases if name not in stock.tensors)
    plain = (info for name, info in stock.tensors.items() if name not in stock.paired)
    main = recipe.dtype or commonest_float(plain)

    carried = _carried(output, stock, dropped)
    for name, info in carried.items():
        stock.add_carried(name, info, len(hosts))
    tensors = _stored(output, stock, main, carried.keys())

    config = dict(output.config)
    if config:
        config = amended(output, stock, tensors, dropped, main)
        config = review(output, Listed(tensors, config), dropped)
    quantization = plan_quantization(output, tensors, config, stock.coded, carried.keys())
    encoded, extras = take_codes(output, stock, quantization, carried.keys(), dropped, len(hosts))
    tensors = {
        n: i if n in quantization.weights else tensors.get(n, i) for n, i in stock.tensors.items()
    }
    sizes = {name: 1 if name in encoded else info.dtype.itemsize for name, info in tensors.items()}
    shares = stock.share_out(sizes, hosts, uncut=encoded)
    if twice := [name for name in encoded if shares[name].witnesses]:
        raise Error(listing(_TWICE, twice))
    coded, encodings = plan_encodings((each, shares.pop(name)) for name, each in encoded.items())
    shares |= coded
    for name, weight in encoded.items():
        del tensors[name]
        tensors |= {operand.name: operand.info for operand in weight.operands.values()}
    copied = sorted([*carried, *extras])
    return GlobalSavePlan(
        tensors,
        shares,
        quantization.config,
        copied,
        sorted(dropped),
        encodings,
        quantization.follows,
    )


def _carried(output: OutputMetadata, stock: ReplicaMap, dropped: Set[str]) -> dict[str, TensorInfo]:
    """Only whole optional parts are carried unasked: a forgotten chunk must not go unnoticed."""
    source, asked = output.recipe.source, output.recipe.carry
    absent = [name for name in output.names if name not in stock.tensors and name not in dropped]
    refused = [name for name in absent if not (source and matches(name, asked))]
    _check_towers(output, stock, refused)
    if refused and source:
        # A layer's experts are all of one part.
        live = {_EXPERT.sub("", name): name for name in stock.live}.values()
        begun = {_optional_part(output, name) for name in live} | {None}
        refused = [name for name in refused if _optional_part(output, name) in begun]
    if refused:
        raise Error(listing(_ABSENT, refused))
    if source:
        source.expect(absent)
    return {name: source.info(name) for name in absent if source}


def _optional_part(output: OutputMetadata, name: str) -> str | None:
    if name.endswith(STALE_BUFFERS):
        return name
    if architecture := output.architecture:
        # With fewer layers than the source, the next one would pass for MTP.
        source = output.recipe.source if output.amended else None
        before = architecture_of(source) if source else architecture
        if before and before.optional(name):
            return architecture.optional_part(name)
    reference = _reference(output)
    return reference.ignored_by(name) if reference and name not in reference.loaded else None


def _reference(output: OutputMetadata) -> ReferenceModel | None:
    """A conversion of a declared family has no model, and is spared the import of transformers."""
    return output.reference if output.summary.keys or not output.architecture else None


def _check_towers(output: OutputMetadata, stock: ReplicaMap, unasked: list[str]) -> None:
    """A trained tower under a name that no rule knows must not be exported as the source's."""
    architecture, source = output.architecture, output.recipe.source
    if not (architecture and source and architecture.family.towers):
        return
    new = [n for n in stock.live if n not in source.names and not architecture.optional(n)]
    unknown = sum(math.prod(stock.tensors[name].shape) for name in new)
    for tower in architecture.family.towers if unknown else ():
        own = [name for name in unasked if architecture.optional_part(name) == tower]
        if own and 2 * unknown >= sum(math.prod(source.info(name).shape) for name in own):
            raise Error(listing(_MISNAMED.format(tower), sorted(new)))


def _stored(
    output: OutputMetadata, stock: ReplicaMap, main: torch.dtype | None, carried: Set[str]
) -> dict[str, TensorInfo]:
    """The model's dtypes unless the caller names one. Carried tensors follow the model's."""
    recipe, stored = output.recipe, {}
    # In a format that is not decoded, a float may be a scale.
    following = set[str]() if recipe.source and recipe.source.refusal else carried | stock.paired
    for name, info in stock.tensors.items():
        wanted = recipe.dtype or (main if name in following else None)
        if wanted and info.dtype in FLOATS and not _stays(output, stock, name, wanted):
            info = TensorInfo(info.shape, wanted)
        stored[name] = info
    return stored


def _stays(output: OutputMetadata, stock: ReplicaMap, name: str, wanted: torch.dtype) -> bool:
    """Whether the tensor is one that is kept in fp32 beside narrower weights."""
    if stock.tensors[name].dtype != torch.float32 or wanted.itemsize >= 4:
        return False
    source, architecture = output.recipe.source, output.architecture
    if architecture and matches(name, architecture.family.fp32):
        return True
    in_source = source and name in source.names and source.info(name).dtype == torch.float32
    if in_source and output.source_dtype != torch.float32:
        return True
    reference = _reference(output)
    return bool(reference and reference.keeps_in_fp32(unwrapped(stock.origin(name)), wanted))
