"""The vocabulary in which another stack's checkpoint is declared: files of tensors, as expressions.

A stack does no I/O. What it declares serves the conversion to it, the conversion back, and ranks
that hold its tensors in memory.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property, reduce
from typing import Any, ClassVar, NamedTuple

import torch

from dcp_hf import model_config
from dcp_hf.catalog import FLOATS, TensorInfo
from dcp_hf.errors import Error
from dcp_hf.families import require_architecture
from dcp_hf.layouts.options import Options
from dcp_hf.pieces import Expr, Shape, Stored
from dcp_hf.quant.decoded import Decoded
from dcp_hf.quant.schemes import unquantized


class CopiedEntry(NamedTuple):
    """A tensor that equals `expr + shift`.

    `expr` is in weights, which are dequantized as they are read. If `coded`, it is in the stored
    codes and scales themselves.
    """

    expr: Expr
    dtype: torch.dtype
    shift: float = 0.0
    as_stored: bool = False

    @property
    def shape(self) -> Shape:
        return self.expr.shape


class ComputeStep(NamedTuple):
    """`compute` gets each input whole, so a step should be about one matrix at most."""

    inputs: Sequence[CopiedEntry]
    compute: Callable[..., torch.Tensor]


class ComputedEntry(NamedTuple):
    """A tensor that is no rearrangement. Its steps give its elements in order."""

    shape: Shape
    dtype: torch.dtype
    steps: Sequence[ComputeStep]

    @classmethod
    def constant(cls, tensor: torch.Tensor) -> "ComputedEntry":
        return cls(tuple(tensor.shape), tensor.dtype, [ComputeStep((), lambda: tensor)])


FileEntries = Mapping[str, CopiedEntry | ComputedEntry]
# A file format: its bytes in order, with a tensor's name where that tensor's bytes go.
FileFormat = Callable[[Mapping[str, TensorInfo]], Iterable[bytes | str]]


class FrameworkFile(NamedTuple):
    name: str
    # Called when needed, so that only one file's expressions are held at a time.
    tensors: Callable[[], FileEntries]
    # None for safetensors.
    file_format: FileFormat | None = None


class ConversionSource:
    """The checkpoint to convert. With a `dtype`, weights are dequantized and cast to it."""

    def __init__(self, catalog: Decoded, dtype: torch.dtype | None, shard_size: int) -> None:
        self.catalog, self.dtype, self.shard_size = catalog, dtype, shard_size
        self.architecture = require_architecture(catalog)
        self.family, self.sizes = self.architecture.family, self.architecture.sizes

    @cached_property
    def quantized(self) -> bool:
        """Whether the weights are quantized, and the caller has not asked for them dequantized."""
        return bool(self.catalog.encoded) and self.dtype is None

    def entry(
        self, expr: Expr, dtype: torch.dtype | None = None, shift: float = 0.0
    ) -> CopiedEntry:
        """In `dtype`; else in the caller's, unless the family keeps it in fp32; else as stored."""
        if dtype is None:
            names = (each.name for each in expr.sources() if each.name in self.catalog.names)
            own = list(dict.fromkeys(map(self._dtype_of, names)))
            # Parts that are stored in different dtypes are joined in one that holds them all.
            floats = [each for each in own if each in FLOATS]
            dtype = reduce(torch.promote_types, floats) if floats else next(iter(own), None)
        return CopiedEntry(expr, dtype or self.dtype or torch.float32, shift)

    def _dtype_of(self, name: str) -> torch.dtype:
        dtype = self.catalog.info(name).dtype
        kept = dtype == torch.float32 and any(fnmatchcase(name, g) for g in self.family.fp32)
        return self.dtype if self.dtype and dtype in FLOATS and not kept else dtype

    def weight(self, name: str) -> Expr:
        """A weight that has no role, such as a tower's."""
        return Stored(name, self.catalog.info(name).shape)

    def as_stored(self, name: str) -> CopiedEntry:
        """Codes or scales, as they are stored."""
        shape, dtype = self.catalog.stored.info(name)
        return CopiedEntry(Stored(name, shape), dtype, as_stored=True)

    def config(self, *, quantized: bool) -> dict[str, Any]:
        """The `config.json` of weights that have been kept quantized, or not."""
        config = dict(self.catalog.config) if quantized else unquantized(self.catalog.config)
        return model_config.with_dtype(config, self.dtype) if self.dtype else config


class Framework(ABC):
    """Making one, or a file's tensors, raises `Error` for an impossible model or split."""

    name: ClassVar[str]
    options_class: ClassVar[type[Options]]
    # The file among `documents` without which the framework's loader fails. A conversion withdraws
    # the old one first, and publishes the new one last.
    commit_marker = "config.json"
    # The commit markers of other loaders that read the same checkpoint. They are published just
    # before `commit_marker`.
    extra_markers: ClassVar[tuple[str, ...]] = ()
    # If the loader does not fail without `commit_marker`, this is content on which it does fail.
    # The marker is then withdrawn by writing this to it.
    marker_placeholder: ClassVar[bytes | None] = None

    def __init__(self, source: ConversionSource, options: Any) -> None:
        self.source, self.options = source, options

    @abstractmethod
    def files(self) -> Sequence[FrameworkFile]: ...

    @abstractmethod
    def documents(self) -> dict[str, bytes]:
        """The small files. The source's tokenizer and other side files are copied besides."""

    def omits(self, name: str) -> bool:
        """Whether a weight may be left out. Any other that no file uses is an error."""
        return self.source.architecture.optional(name)

    def next_part(self, file: str) -> str | None:
        """The file in which the stack's own writer would go on, had it split this one."""
        return None


def shard(expr: Expr, dim: int, count: int, index: int, *, by: str = "tp") -> Expr:
    """One of `count` equal parts. `by` is the option that asks for them."""
    if count == 1:
        return expr
    if expr.shape[dim] % count:
        name = next(source.name for source in expr.sources())
        raise Error(
            f"{name} cannot be cut into {count} equal parts, since {expr.shape[dim]} is no "
            f"multiple of that: choose another {by}."
        )
    length = expr.shape[dim] // count
    return expr.narrow(dim, index * length, length)


def size_of(tensor: CopiedEntry | ComputedEntry) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def entries_of(tensor: CopiedEntry | ComputedEntry) -> Iterable[CopiedEntry]:
    if isinstance(tensor, CopiedEntry):
        return [tensor]
    return (entry for step in tensor.steps for entry in step.inputs)


def json_document(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
