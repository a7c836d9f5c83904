"""`dcp-hf inspect`: what a checkpoint holds, and what would stop a load. Reads headers only."""

import math
from dataclasses import dataclass, field
from itertools import islice

from dcp_hf.catalog import dtype_name
from dcp_hf.cli.findings import facts, noting, section
from dcp_hf.errors import Error, human_size, listing, printable
from dcp_hf.families import Architecture, architecture_of
from dcp_hf.quant.decoded import Decoded
from dcp_hf.quant.weights import FP8
from dcp_hf.storage.checkpoint import Checkpoint

# Bounds the search for absent tensors by a config.json that claims a billion layers.
_MAX_ABSENT = 1000


@dataclass
class Tally:
    tensors: int = 0
    elements: int = 0
    bytes: int = 0

    def add(self, elements: int, size: int) -> None:
        self.tensors += 1
        self.elements += elements
        self.bytes += size


@dataclass
class Inspection:
    path: str
    model_type: str | None = None
    # Set if the checkpoint loads into megatron-core.
    family: str | None = None
    quantization: str | None = None
    decodable: bool | None = None
    total: Tally = field(default_factory=Tally)
    dtypes: dict[str, Tally] = field(default_factory=dict)
    files: dict[str, Tally] = field(default_factory=dict)
    # safetensors files in the folder that are not part of the checkpoint.
    ignored: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def inspect(checkpoint: Checkpoint) -> Inspection:
    """Raises only if there is nothing at the checkpoint's path. Damage goes into `problems`."""
    found = Inspection(str(checkpoint.source.path))
    problems: dict[str, None] = {}
    with noting(problems):
        config = checkpoint.config
        found.model_type = str(config["model_type"]) if "model_type" in config else None
        if not checkpoint.names:
            raise Error(f"{checkpoint.roots[0]} lists no tensors: fetch it again.")
        checkpoint.expect(checkpoint.names)
        decoded = Decoded(checkpoint)
        found.quantization = decoded.scheme.method or ("fp8" if decoded.encoded else None)
        found.decodable = not decoded.refusal if found.quantization else None
        architecture = architecture_of(decoded)
        found.family = architecture.family.name if architecture else None
        judged = None if decoded.refusal else architecture
        for name in checkpoint.names:
            with noting(problems):
                _count(found, checkpoint, name)
        for name in decoded.names:
            with noting(problems):
                shape, dtype = decoded.info(name)
                if judged:
                    _check_shape(judged, name, shape)
                if (judged or found.quantization) and dtype in FP8 and not decoded.refusal:
                    raise Error(f"{name!r} is {dtype_name(dtype)}, and has no scale.")
        if checkpoint.source.path.is_dir():
            listed = {file for files in checkpoint.names.values() for file in files}
            stale = set(checkpoint.folder.children()) - listed
            found.ignored = sorted(f.name for f in stale if f.name.endswith(".safetensors"))
            if judged and (absent := list(islice(judged.missing_names(), _MAX_ABSENT))):
                raise Error(listing("config.json implies tensors that are not there:", absent))
    found.files = dict(sorted(found.files.items()))
    found.problems = list(problems)
    return found


def render(found: Inspection) -> str:
    family = found.family or "none declared (loads into plain tensors and DTensors, not Megatron)"
    known = [("Path", found.path), ("Model type", found.model_type or "not given")]
    known += [("Family", family), ("Total", _tally(found.total))]
    if found.quantization:
        limit = "" if found.decodable else " (loads only as it is stored)"
        known.append(("Quantized", found.quantization + limit))
    lines = facts(known)
    for heading, tallies in (("Dtypes", found.dtypes), ("Files", found.files)):
        names = list(map(printable, tallies))
        width = max(map(len, names), default=0)
        rows = zip(names, tallies.values(), strict=True)
        lines += ["", heading, *(f"  {n:<{width}}  {_tally(t)}" for n, t in rows)] if names else []
    if found.ignored:
        lines += ["", listing("Ignored, since another file or the index decides", found.ignored)]
    lines += section("Problems", found.problems) or ["", "No problems found."]
    return "\n".join(lines)


def _count(found: Inspection, checkpoint: Checkpoint, name: str) -> None:
    shape, dtype = checkpoint.info(name)
    for tally in (found.total, found.dtypes.setdefault(dtype_name(dtype), Tally())):
        tally.add(math.prod(shape), math.prod(shape) * dtype.itemsize)
    for chunk in checkpoint.chunks(name):
        file = str(chunk.file.path).removeprefix(f"{checkpoint.folder}/")
        found.files.setdefault(file, Tally()).add(math.prod(chunk.shape), chunk.size)


def _check_shape(architecture: Architecture, name: str, shape: tuple[int, ...]) -> None:
    expected = architecture.shape_of(name)
    if expected not in (None, shape):
        raise Error(f"{name!r} is {shape}, but config.json implies {expected}.")


def _tally(tally: Tally) -> str:
    return f"{human_size(tally.bytes)}, {tally.tensors:,} tensors, {tally.elements:,} elements"
