"""This module is `dcp-hf inspect`, which shows a checkpoint's content and problems from headers."""

import math
from dataclasses import dataclass, field
from itertools import islice

from dcp_hf.catalog import dtype_name
from dcp_hf.cli.findings import collect_errors, labeled_lines, section
from dcp_hf.errors import Error, human_size, listing, printable
from dcp_hf.families import Architecture, architecture_of
from dcp_hf.families.contradictions import Contradictions
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.weights import FP8
from dcp_hf.storage.checkpoint import Checkpoint

# This bounds the search for absent tensors if config.json claims a billion layers.
_MAX_ABSENT = 1000


@dataclass
class Totals:
    """`Totals` counts the tensors of a checkpoint, of one dtype or of one file."""

    tensors: int = 0
    elements: int = 0
    bytes: int = 0

    def add(self, elements: int, size: int) -> None:
        self.tensors += 1
        self.elements += elements
        self.bytes += size


@dataclass
class Inspection:
    """An `Inspection` is the result of `inspect`. Its fields are the keys of the JSON."""

    path: str
    model_type: str | None = None
    # The family is set if the checkpoint loads into megatron-core.
    family: str | None = None
    quantization: str | None = None
    decodable: bool | None = None
    total: Totals = field(default_factory=Totals)
    dtypes: dict[str, Totals] = field(default_factory=dict)
    files: dict[str, Totals] = field(default_factory=dict)
    # These safetensors files are in the folder, but are not part of the checkpoint.
    ignored: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def inspect(checkpoint: Checkpoint) -> Inspection:
    """Returns what the checkpoint holds, and what would stop a load.

    It raises only if there is nothing at the checkpoint's path. Damage goes into `problems`.
    """
    result = Inspection(str(checkpoint.source.path))
    problems: dict[str, None] = {}
    with collect_errors(problems):
        config = checkpoint.config
        result.model_type = str(config["model_type"]) if "model_type" in config else None
        if not checkpoint.names:
            raise Error(f"{checkpoint.roots[0]} lists no tensors: fetch it again.")
        checkpoint.prefetch_headers(checkpoint.names)
        decoded = DequantizedCatalog(checkpoint)
        result.quantization = decoded.scheme.method or (
            "fp8" if decoded.quantized_weights else None
        )
        result.decodable = not decoded.unsupported_reason if result.quantization else None
        architecture = architecture_of(decoded)
        result.family = architecture.family.name if architecture else None
        expected = None if decoded.unsupported_reason else architecture
        contradictions = Contradictions(decoded)
        for name in checkpoint.names:
            with collect_errors(problems):
                _count(result, checkpoint, name)
        for name in decoded.names:
            with collect_errors(problems):
                shape, dtype = decoded.info(name)
                if expected:
                    _check_shape(expected, contradictions, name, shape)
                if (
                    (expected or result.quantization)
                    and dtype in FP8
                    and not decoded.unsupported_reason
                ):
                    raise Error(f"{name!r} is {dtype_name(dtype)}, and has no scale.")
        if checkpoint.source.path.is_dir():
            listed = {file for files in checkpoint.names.values() for file in files}
            stale = set(checkpoint.folder.children()) - listed
            result.ignored = sorted(f.name for f in stale if f.name.endswith(".safetensors"))
            if expected and (absent := list(islice(expected.missing_names(), _MAX_ABSENT))):
                lines = map(contradictions.absent, absent)
                raise Error(listing("config.json implies tensors that are not there:", lines))
    result.files = dict(sorted(result.files.items()))
    result.problems = list(problems)
    return result


def render(result: Inspection) -> str:
    """Returns the result as text."""
    family = result.family or "none declared (loads into plain tensors and DTensors, not Megatron)"
    known = [("Path", result.path), ("Model type", result.model_type or "not given")]
    known += [("Family", family), ("Total", _describe(result.total))]
    if result.quantization:
        limit = "" if result.decodable else " (loads only as it is stored)"
        known.append(("Quantized", result.quantization + limit))
    lines = labeled_lines(known)
    for heading, by_name in (("Dtypes", result.dtypes), ("Files", result.files)):
        names = list(map(printable, by_name))
        width = max(map(len, names), default=0)
        rows = zip(names, by_name.values(), strict=True)
        lines += (
            ["", heading, *(f"  {n:<{width}}  {_describe(t)}" for n, t in rows)] if names else []
        )
    if result.ignored:
        lines += ["", listing("Ignored, since another file or the index decides", result.ignored)]
    lines += section("Problems", result.problems) or ["", "No problems found."]
    return "\n".join(lines)


def _count(result: Inspection, checkpoint: Checkpoint, name: str) -> None:
    """Adds one tensor to the totals of the checkpoint, of its dtype and of its files."""
    shape, dtype = checkpoint.info(name)
    for totals in (result.total, result.dtypes.setdefault(dtype_name(dtype), Totals())):
        totals.add(math.prod(shape), math.prod(shape) * dtype.itemsize)
    for chunk in checkpoint.chunks(name):
        file = str(chunk.file.path).removeprefix(f"{checkpoint.folder}/")
        result.files.setdefault(file, Totals()).add(math.prod(chunk.shape), chunk.size)


def _check_shape(
    architecture: Architecture, contradictions: Contradictions, name: str, shape: tuple[int, ...]
) -> None:
    expected = architecture.shape_of(name)
    if expected is not None and expected != shape:
        reason = contradictions.reason(name, shape, expected)
        raise Error(f"{name!r} is {shape}, but config.json implies {expected}{reason}.")


def _describe(totals: Totals) -> str:
    return f"{human_size(totals.bytes)}, {totals.tensors:,} tensors, {totals.elements:,} elements"
