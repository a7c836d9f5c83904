"""This module checks a framework's declared files against the source, before any is written."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from dcp_hf.catalog import FLOATS, Cast, Catalog, TensorInfo, cast_between, dtype_name
from dcp_hf.errors import Error, Problems, listing
from dcp_hf.families import require_architecture
from dcp_hf.families.contradictions import Contradictions
from dcp_hf.layouts.framework import (
    ComputedEntry,
    ConversionSource,
    CopiedEntry,
    Framework,
    FrameworkFile,
    entries_of,
    size_of,
)

_MISSING = "config.json implies tensors that the checkpoint lacks. Fetch it again:"
_CONTRADICTED = (
    "Stored tensors do not have the shapes that config.json implies. Restore the checkpoint's own "
    "config.json, or fetch it again:"
)
_UNCASTABLE = "These are quantized, but have no scales in a known format. Fetch them again:"
_HEADLESS = (
    "The layout needs a language model's head, which a classifier or a bare decoder does not have. "
    "Convert the model that generates, or fetch it again if it should have this:"
)
_DROP_REMEDY = (
    "To do without them, first make a copy: dcp.save({}, storage_writer=HFWriter(copy, "
    'source=src), planner=HFSavePlanner(carry=["*"], drop=[...])).'
)
_MAX_FAULTS = 100


def check_config(catalog: Catalog, *, tensors: bool = True) -> None:
    """Raises unless the catalog is a known family's model with the tensors of its config.

    This must come before a framework loops over the layers, experts or rows that the config claims.
    The source of a conversion back supplies no tensors, and its config may differ from them, so
    `tensors=False` checks only the config.
    """
    if not catalog.config.get("model_type"):
        raise Error(
            "Another framework's layout needs a whole model, whose config.json has its model_type. "
            "Give a Hugging Face checkpoint, with any adapter merged into it."
        )
    architecture, problems = require_architecture(catalog), Problems()
    architecture.count_experts()
    if not tensors:
        return
    faulty = (
        stored
        for stored in architecture.expected_tensors()
        if stored.name not in catalog.names or catalog.info(stored.name).shape != stored.shape
    )
    contradictions = Contradictions(catalog)
    for stored in islice(faulty, _MAX_FAULTS):
        if (name := stored.name) not in catalog.names:
            problems.add(_MISSING, contradictions.absent(name))
        else:
            line = contradictions.describe(name, catalog.info(name).shape, stored.shape)
            problems.add(_CONTRADICTED, line)
    problems.raise_any()


@dataclass
class SourceUsage:
    """A `SourceUsage` says which of the source's tensors some files use, and how exactly."""

    # These are the tensors as a conversion back would restore them, which is either quantized data
    # and scales, or else weights.
    kept: dict[str, TensorInfo] = field(default_factory=dict)
    # These are computed, dequantized, shifted or rounded on the way.
    inexact: set[str] = field(default_factory=set)
    # This says that some weights stay quantized.
    quantized: bool = False

    @classmethod
    def of(cls, source: ConversionSource, files: Iterable[FrameworkFile]) -> "SourceUsage":
        """Returns what the files use. It raises if the source does not have that as declared."""
        usage, problems = cls(), Problems()
        for file in files:
            for tensor in file.tensors().values():
                for entry in entries_of(tensor):
                    usage._add(source, entry, problems, computed=isinstance(tensor, ComputedEntry))
        problems.raise_any()
        return usage

    @classmethod
    def union(cls, usages: "Sequence[SourceUsage]") -> "SourceUsage":
        """Returns what all ranks' files use together."""
        return cls(
            {name: info for usage in usages for name, info in usage.kept.items()},
            {name for usage in usages for name in usage.inexact},
            any(usage.quantized for usage in usages),
        )

    def unused(self, framework: Framework) -> list[str]:
        """Returns the weights that are left out, and raises unless the framework may omit them."""
        catalog = framework.source.catalog
        unused = [
            name
            for name in catalog.names
            if name not in self.kept
            and self.kept.keys().isdisjoint(catalog.quantized_weights.get(name, {}).values())
        ]
        lost = [name for name in unused if not framework.omits(name)]
        zero_biases = catalog.zero_biases(lost)
        if lost := [name for name in lost if name not in zero_biases]:
            heading = (
                f"The {framework.name} layout has no place for these tensors, which would be lost:"
            )
            raise Error(f"{listing(heading, lost)}\n{_DROP_REMEDY}")
        return sorted(unused)

    def _add(
        self, source: ConversionSource, entry: CopiedEntry, problems: Problems, *, computed: bool
    ) -> None:
        """Records the stored tensors of one entry, and any problem with them."""
        catalog = source.catalog.stored if entry.as_stored else source.catalog
        self.quantized |= entry.as_stored and bool(source.catalog.quantized_weights)
        for stored in entry.expr.sources():
            if (name := stored.name) not in catalog.names:
                head = name == source.architecture.name("head")
                problems.add(_HEADLESS if head else _MISSING, name)
                continue
            shape, dtype = catalog.info(name)
            cast = cast_between(dtype, entry.dtype)
            if shape != stored.shape:
                problems.add(_CONTRADICTED, f"{name} is {shape}, not {stored.shape}")
            decoded = not entry.as_stored and name in source.catalog.quantized_weights
            if cast is Cast.REFUSED or not (
                entry.as_stored or dtype in FLOATS or not dtype.is_floating_point
            ):
                problems.add(_UNCASTABLE, f"{name} is {dtype_name(dtype)}")
            if computed or decoded or entry.shift or cast is Cast.ROUNDED:
                self.inexact.add(name)
            # A layout that merely widens a tensor gives it back as it was.
            widened = cast is Cast.EXACT and not decoded and source.dtype is None
            self.kept[name] = TensorInfo(shape, dtype if widened else entry.dtype)


def total_size(files: Iterable[FrameworkFile]) -> int:
    """Returns the number of bytes in the files' tensors."""
    return sum(size_of(tensor) for file in files for tensor in file.tensors().values())
