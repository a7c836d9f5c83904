"""This module makes the `GlobalSavePlan`: every stored tensor, who writes it, and `config.json`."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import filterfalse
from typing import Any, NamedTuple

import torch

from dcp_hf.catalog import FLOATS, Listed, TensorInfo, commonest_float
from dcp_hf.errors import Error, listing
from dcp_hf.families import architecture_of
from dcp_hf.layouts.transformers.layout import STALE_BUFFERS, unwrapped
from dcp_hf.layouts.transformers.reference import ReferenceModel
from dcp_hf.names import matches
from dcp_hf.planners.quantized.encode_plan import Encoding
from dcp_hf.planners.quantized.global_save import plan_quantized_save
from dcp_hf.planners.save.config import amend_config, review_config
from dcp_hf.planners.save.options import OutputMetadata, SaveOptions, StateDictSummary
from dcp_hf.planners.save.regions import LocalPlans
from dcp_hf.planners.save.replicas import ReplicaMap, TensorChunks
from dcp_hf.quant.schemes import settings_in
from dcp_hf.quant.weights import FP8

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


class GlobalSavePlan(NamedTuple):
    """A `GlobalSavePlan` is the contents of the new checkpoint, before they are put into files."""

    # The stored tensors, in their stored dtypes.
    tensors: dict[str, TensorInfo]
    # The ranks that supply each of them.
    chunks: dict[str, TensorChunks]
    # The config is empty if the folder is to have none.
    config: dict[str, Any]
    # The names of the tensors that are copied from the source, and of those that are left out.
    carried: list[str]
    dropped: list[str]
    # Each rank's share in the weights that are quantized as they are saved.
    encodings: Mapping[int, list[Encoding]]
    # Whether the source's side files about quantization still describe the tensors.
    quantized_like_source: bool
    # Whether the format has no shards, so that all tensors go into one file of any size.
    single_file: bool = False
    # Such a format has no index either, so its file's header takes `SaveOptions.metadata`.
    header_metadata: Mapping[str, str] = {}


def plan_global_save(
    options: SaveOptions, local_plans: LocalPlans, hosts: Sequence[str]
) -> GlobalSavePlan:
    """Plans a save from all ranks' local plans. `hosts` has the host of each rank.

    It proves that each stored element is written exactly once, or raises with every offender. The
    save is planned in unquantized values, and quantization is applied to that plan last.
    """
    output = options.output(StateDictSummary.union([plan.summary for plan, _ in local_plans]))
    source, replicas = options.source, ReplicaMap(local_plans)
    if not replicas.tensors and not (source and options.carry):
        raise Error("The state dict has no tensor to save: pass model.state_dict().")
    dropped = {name for plan, _ in local_plans for name in plan.dropped}
    if options.drop:
        dropped.update(name for name in output.names if matches(name, options.drop))
    unheld = list(filterfalse(replicas.tensors.__contains__, output.names))
    if source and source.quantized_weights:
        # A model without biases leaves out the all-zero ones that GPTQ exporters store.
        held = replicas.tensors
        dropped |= source.zero_biases(
            n for n in unheld if f"{n.removesuffix('bias')}weight" in held
        )
    unquantized: Iterable[TensorInfo] = replicas.tensors.values()
    if replicas.paired:
        unquantized = (info for n, info in replicas.tensors.items() if n not in replicas.paired)
    main_dtype = options.dtype or commonest_float(unquantized)

    carried = _carried_tensors(output, replicas, [n for n in unheld if n not in dropped])
    for name, info in carried.items():
        replicas.add_carried(name, info, len(hosts))
    tensors = _in_stored_dtypes(output, replicas, main_dtype, carried.keys())

    config = dict(output.config)
    if config:
        config = amend_config(output, replicas, tensors, dropped, main_dtype)
        config = review_config(output, Listed(tensors, config), dropped)
    if _involves_quantization(options, replicas):
        quantized = plan_quantized_save(
            output, replicas, tensors, config, carried.keys(), dropped, hosts
        )
        return GlobalSavePlan(
            tensors=quantized.tensors,
            chunks=quantized.chunks,
            config=quantized.config,
            carried=sorted(quantized.carried),
            dropped=sorted(dropped),
            encodings=quantized.encodings,
            quantized_like_source=quantized.like_source,
        )
    itemsizes = {name: info.dtype.itemsize for name, info in tensors.items()}
    return GlobalSavePlan(
        tensors=tensors,
        chunks=replicas.choose_writers(itemsizes, hosts),
        config=config,
        carried=sorted(carried),
        dropped=sorted(dropped),
        encodings={},
        quantized_like_source=True,
    )


def _involves_quantization(options: SaveOptions, replicas: ReplicaMap) -> bool:
    """Returns whether the caller, a config, the source or the model has anything quantized."""
    return bool(
        options.quantize
        or settings_in(options.config)
        or settings_in(options.source_config)
        or (options.source and options.source.may_be_quantized)
        or replicas.quantized
        or replicas.paired
        or any(dtype in FP8 for _, dtype in replicas.tensors.values())
    )


def _carried_tensors(
    output: OutputMetadata, replicas: ReplicaMap, absent: list[str]
) -> dict[str, TensorInfo]:
    """Returns the `absent` tensors, which no rank holds, if they are copied from the source.

    Only whole optional parts, such as a vision tower, are carried without being asked for, so that
    a forgotten pipeline chunk does not go unnoticed.
    """
    source, asked = output.options.source, output.options.carry
    refused = [name for name in absent if not (source and matches(name, asked))]
    _check_towers(output, replicas, refused)
    if refused and source:
        # A layer's experts all belong to one part, so one of them stands for the rest.
        live = {name.partition(".experts.")[0]: name for name in replicas.live}.values()
        required = {_optional_part(output, name) for name in live} | {None}
        refused = [name for name in refused if _optional_part(output, name) in required]
    if refused:
        raise Error(listing(_ABSENT, refused))
    if source:
        source.prefetch_headers(absent)
    return {name: source.info(name) for name in absent if source}


def _optional_part(output: OutputMetadata, name: str) -> str | None:
    """Returns the name of the optional part that a tensor belongs to, or None if it is required."""
    if name.endswith(STALE_BUFFERS):
        return name
    if architecture := output.architecture:
        # In a config with fewer layers than the source's, the next layer would pass for MTP.
        source = output.options.source if output.amended else None
        original = architecture_of(source) if source else architecture
        if original and original.optional(name):
            return architecture.optional_part(name)
    reference = _reference_model(output)
    return reference.ignored_by(name) if reference and name not in reference.loaded else None


def _reference_model(output: OutputMetadata) -> ReferenceModel | None:
    # A conversion of a declared family has no model, and is spared the import of transformers.
    return output.reference if output.summary.keys or not output.architecture else None


def _check_towers(output: OutputMetadata, replicas: ReplicaMap, unasked: list[str]) -> None:
    """Refuses to carry the source's tower if the model seems to hold it under an unknown name.

    The trained tower would otherwise be exported beside the untrained one, which loaders would use.
    """
    architecture, source = output.architecture, output.options.source
    if not (architecture and source and architecture.family.towers):
        return
    new = [n for n in replicas.live if n not in source.names and not architecture.optional(n)]
    new_numel = sum(math.prod(replicas.tensors[name].shape) for name in new)
    for tower in architecture.family.towers if new_numel else ():
        names = [name for name in unasked if architecture.optional_part(name) == tower]
        if names and 2 * new_numel >= sum(math.prod(source.info(name).shape) for name in names):
            raise Error(listing(_MISNAMED.format(tower), sorted(new)))


def _in_stored_dtypes(
    output: OutputMetadata, replicas: ReplicaMap, main_dtype: torch.dtype | None, carried: Set[str]
) -> dict[str, TensorInfo]:
    """Returns the tensors in the dtype that the caller names, or else in the model's own dtypes.

    Carried and dequantized tensors have no dtype in the model, and get its main one.
    """
    options, tensors = output.options, replicas.tensors.copy()
    # In a format that is not decoded, a floating-point tensor may be a scale.
    opaque = options.source and options.source.unsupported_reason
    without_dtype = set[str]() if opaque else carried | replicas.paired
    wanted = options.dtype or main_dtype
    for name in replicas.tensors if options.dtype else without_dtype & tensors.keys():
        info = tensors[name]
        if wanted and info.dtype in FLOATS and not _stays_fp32(output, replicas, name, wanted):
            tensors[name] = TensorInfo(info.shape, wanted)
    for name in output.architecture.routing_tables() if output.architecture else ():
        if name in tensors and tensors[name].dtype == torch.int32:
            tensors[name] = TensorInfo(tensors[name].shape, torch.int64)
    return tensors


def _stays_fp32(
    output: OutputMetadata, replicas: ReplicaMap, name: str, wanted: torch.dtype
) -> bool:
    """Returns whether the tensor is one that is kept in fp32 beside narrower weights."""
    if replicas.tensors[name].dtype != torch.float32 or wanted.itemsize >= 4:
        return False
    source, architecture = output.options.source, output.architecture
    if architecture and matches(name, architecture.family.fp32):
        return True
    in_source = source and name in source.names and source.info(name).dtype == torch.float32
    if in_source and output.source_dtype != torch.float32:
        return True
    reference = _reference_model(output)
    return bool(reference and reference.keeps_in_fp32(unwrapped(replicas.origin(name)), wanted))
