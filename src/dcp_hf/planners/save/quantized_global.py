"""Puts codes and scales in the place of a weight's values, where a save has them ready."""

from collections.abc import Iterator, Set

from dcp_hf.catalog import FLOATS
from dcp_hf.errors import Error, listing
from dcp_hf.names import matches
from dcp_hf.planners.save.options import OutputMetadata
from dcp_hf.planners.save.quantization import QuantizationPlan
from dcp_hf.planners.save.regions import RegionKind
from dcp_hf.planners.save.replicas import ReplicaMap
from dcp_hf.quant.decoded import Decoded
from dcp_hf.quant.weights import FP8, Operand, Quantized

_INCOMPLETE = (
    "The state dict has only some of the codes and scales of these quantized weights, or scales "
    "whose blocks cannot be told. Pass all of each one's tensors, with the source or config that "
    "describes them, or its values in a floating-point dtype:"
)
_STRANDED = (
    "These FP8 weights have to be dequantized to be saved as asked, but a rank lacks the scales of "
    "its codes. Shard the two alike, on the edges of blocks, or save them as they are:"
)


def take_codes(
    output: OutputMetadata,
    replicas: ReplicaMap,
    quantization: QuantizationPlan,
    carried: Set[str],
    dropped: Set[str],
    world: int,
) -> tuple[dict[str, Quantized], list[str]]:
    """Returns the weights that are left to encode, and the activation scales that are carried."""
    source, encoded = output.options.source, {}
    if not output.options.verbatim and (incomplete := list(_incomplete(source, replicas))):
        raise Error(listing(_INCOMPLETE, incomplete))

    def copy(name: str) -> None:
        assert source is not None
        if name in replicas.stored:
            replicas.store_as(name, "stored", name, replicas.stored[name])
        else:
            replicas.add_carried(name, source.stored.info(name), world)

    for name, weight in quantization.weights.items():
        parts: dict[RegionKind, Operand] = {"qdata": weight.qdata, "scale": weight.scale}
        theirs = source.quantized(name) if source and name in carried else None
        if replicas.coded.get(name, True) is None or (theirs and theirs.same_as(weight)):
            replicas.remove(name)
            for each in weight.stored:
                copy(each)
        elif all(replicas.covers(name, part, operand.info) for part, operand in parts.items()):
            replicas.remove(name)
            for part, operand in parts.items():
                replicas.store_as(name, part, operand.name, operand.info)
        else:
            encoded[name] = weight
    valued = (
        name for name in replicas.paired if name in encoded or name not in quantization.weights
    )
    if stranded := [
        name for name in valued if not replicas.covers(name, "", replicas.tensors[name])
    ]:
        raise Error(listing(_STRANDED, stranded))

    gone = {name.rpartition(".")[0] for name in dropped}
    gone |= {name.rpartition(".")[0] for name in gone if name.endswith(".k_proj")}
    extras = [
        name
        for name in sorted(source.extras if source and quantization.follows else ())
        if name.rpartition(".")[0] not in gone and not matches(name, output.options.drop)
    ]
    for name in extras:
        copy(name)
    return encoded, [name for name in extras if name not in replicas.stored]


def _incomplete(source: Decoded | None, replicas: ReplicaMap) -> Iterator[str]:
    for name, (shape, dtype) in replicas.tensors.items():
        encoded = source and name in source.encoded
        if source and encoded and replicas.coded.get(name, True) is None:
            weight = source.quantized(name)
            if weight and any(
                each.name not in replicas.stored for each in weight.operands.values()
            ):
                yield name
        elif encoded and dtype not in FLOATS:
            yield name
        elif dtype in FP8 and len(shape) > 1:
            before = source.info(name).dtype if source and name in source.names else None
            yield from [name] if before != dtype else []
