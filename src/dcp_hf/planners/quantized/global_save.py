"""This module applies quantization to a global save plan that has been made in terms of values."""

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

from dcp_hf.catalog import FLOATS, TensorInfo
from dcp_hf.errors import Error, listing
from dcp_hf.names import matches
from dcp_hf.planners.quantized.encode_plan import Encoding, plan_encodings
from dcp_hf.planners.quantized.save_format import choose_format
from dcp_hf.planners.save.options import OutputMetadata, SaveOptions
from dcp_hf.planners.save.regions import RegionKind
from dcp_hf.planners.save.replicas import ReplicaMap, TensorChunks
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.weights import FP8, Operand, QuantizedWeight

_INCOMPLETE = (
    "The state dict has only some of the data and scales of these quantized weights, or scales "
    "whose block size is not known. Pass all of each one's tensors, with the source or config that "
    "describes them, or its values in a floating-point dtype:"
)
_WITHOUT_SCALES = (
    "These FP8 weights have to be dequantized to be saved as asked, but a rank lacks the scales of "
    "its data. Shard the two alike, on the edges of blocks, or save them as they are:"
)
_TIED_AND_QUANTIZED = (
    "The model has several tensors for each of these weights, which cannot be compared as they are "
    "quantized. Pass one of each, or leave out quantize:"
)


class QuantizedSave(NamedTuple):
    """A `QuantizedSave` has those parts of a `GlobalSavePlan` that quantization changes."""

    tensors: dict[str, TensorInfo]
    chunks: dict[str, TensorChunks]
    config: dict[str, Any]
    # The tensors that are copied from the source, now with its scales of activations.
    carried: list[str]
    encodings: Mapping[int, list[Encoding]]
    like_source: bool


def plan_quantized_save(
    output: OutputMetadata,
    replicas: ReplicaMap,
    values: Mapping[str, TensorInfo],
    config: Mapping[str, Any],
    carried: Set[str],
    dropped: Set[str],
    hosts: Sequence[str],
) -> QuantizedSave:
    """Replaces each weight that is stored quantized by its tensors, and chooses all writers.

    `values` and `config` are the checkpoint as it would be without quantization. `replicas` is
    changed to match the result.
    """
    options = output.options
    weights, config, like_source = choose_format(
        output, values, config, replicas.quantized, carried
    )
    if not options.quantized_as_plain and (
        incomplete := list(_incomplete(options.source, replicas))
    ):
        raise Error(listing(_INCOMPLETE, incomplete))
    to_encode = {
        name: weight
        for name, weight in weights.items()
        if not _use_ready_tensors(options.source, replicas, weight, name in carried, len(hosts))
    }
    need_values = (name for name in replicas.paired if name in to_encode or name not in weights)
    if lacking := [n for n in need_values if not replicas.covers(n, "", replicas.tensors[n])]:
        raise Error(listing(_WITHOUT_SCALES, lacking))
    extras = _activation_scales(options, dropped) if like_source else []
    for name in extras:
        _add_source_tensor(options.source, replicas, name, len(hosts))

    plain = {n: info for n, info in values.items() if n not in weights} if weights else values
    tensors = {**replicas.tensors, **plain}
    itemsizes = {n: 1 if n in to_encode else info.dtype.itemsize for n, info in tensors.items()}
    chunks = replicas.choose_writers(itemsizes, hosts, unsplit=to_encode)
    if tied := [name for name in to_encode if chunks[name].tied]:
        raise Error(listing(_TIED_AND_QUANTIZED, tied))
    encoded, encodings = plan_encodings(
        [(weight, chunks.pop(name)) for name, weight in to_encode.items()],
        from_source=options.quantize == "source",
    )
    for name, weight in to_encode.items():
        del tensors[name]
        tensors |= {operand.name: operand.info for operand in weight.stored}
    copied = [*carried, *(name for name in extras if name not in replicas.stored)]
    return QuantizedSave(tensors, chunks | encoded, config, copied, encodings, like_source)


def _incomplete(source: DequantizedCatalog | None, replicas: ReplicaMap) -> Iterator[str]:
    """Yields the weights whose quantized data the ranks hold without all that decodes it."""
    quantized_weights = source.quantized_weights if source else {}
    for name, (shape, dtype) in replicas.tensors.items():
        if dtype in FLOATS and name not in replicas.quantized:
            continue
        encoded = name in quantized_weights
        if source and encoded and _held_as_stored(replicas, name):
            weight = source.quantized(name)
            if weight and any(o.name not in replicas.stored for o in weight.operands.values()):
                yield name
        elif encoded and dtype not in FLOATS:
            yield name
        elif dtype in FP8 and len(shape) > 1:
            # An FP8 tensor without scales is in order only if the source has it so.
            source_dtype = source.info(name).dtype if source and name in source.names else None
            if source_dtype != dtype:
                yield name


def _use_ready_tensors(
    source: DequantizedCatalog | None,
    replicas: ReplicaMap,
    weight: QuantizedWeight,
    carried: bool,
    world_size: int,
) -> bool:
    """Replaces a weight by its stored tensors, if the source or the ranks have them ready.

    Returns False if they have not, so that the weight has to be encoded from its values.
    """
    name = weight.name
    in_source = source.quantized(name) if source and carried else None
    if _held_as_stored(replicas, name) or (in_source and in_source.same_as(weight)):
        replicas.remove(name)
        for stored in weight.stored:
            _add_source_tensor(source, replicas, stored.name, world_size)
        return True
    if not weight.is_fp8_pair:
        return False
    operands: dict[RegionKind, Operand] = {"qdata": weight.qdata, "scale": weight.scale}
    if not all(replicas.covers(name, kind, operand.info) for kind, operand in operands.items()):
        return False
    replicas.remove(name)
    for kind, operand in operands.items():
        replicas.store_as(name, kind, operand.name, operand.info)
    return True


def _held_as_stored(replicas: ReplicaMap, name: str) -> bool:
    """Returns whether the ranks hold a weight as the source's own tensors."""
    return name in replicas.quantized and replicas.quantized[name] is None


def _add_source_tensor(
    source: DequantizedCatalog | None, replicas: ReplicaMap, name: str, world_size: int
) -> None:
    """Adds one of the source's stored tensors: from the ranks if they hold it, or else carried."""
    assert source is not None
    if name in replicas.stored:
        replicas.store_as(name, "stored", name, replicas.stored[name])
    else:
        replicas.add_carried(name, source.stored.info(name), world_size)


def _activation_scales(options: SaveOptions, dropped: Set[str]) -> list[str]:
    """Returns the source's scales of activations, except those of modules that are dropped."""
    gone = {name.rpartition(".")[0] for name in dropped}
    # The scales of the KV cache belong to the attention module, one level above its projections.
    gone |= {name.rpartition(".")[0] for name in gone if name.endswith(".k_proj")}
    return [
        name
        for name in sorted(options.scheme_source.extras if options.scheme_source else ())
        if name.rpartition(".")[0] not in gone and not matches(name, options.drop)
    ]
