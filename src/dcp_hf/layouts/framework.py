"""This module has the types in which another framework's checkpoint format is declared.

A `Framework` lists its files, and a `FrameworkFile` lists its tensors as *entries*, which are
expressions over the Hugging Face checkpoint. A framework does no I/O. Its one declaration serves
the conversion to it and the conversion back (see `conversion/`).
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
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.schemes import unquantized


class CopiedEntry(NamedTuple):
    """A `CopiedEntry` is a tensor of a framework's file that equals `expr + shift`.

    `expr` refers to weights, which are dequantized as they are read. If `as_stored` is set, it
    refers to the stored quantized data and scales themselves.
    """

    expr: Expr
    dtype: torch.dtype
    shift: float = 0.0
    as_stored: bool = False

    @property
    def shape(self) -> Shape:
        return self.expr.shape


class ComputeStep(NamedTuple):
    """A `ComputeStep` computes a part of a tensor from some copied entries.

    `compute` gets each input whole, so a step should cover about one matrix at most.
    """

    inputs: Sequence[CopiedEntry]
    compute: Callable[..., torch.Tensor]


class ComputedEntry(NamedTuple):
    """A `ComputedEntry` is a tensor that is not a rearrangement of stored ones.

    Its steps produce its elements in order. A conversion back cannot undo it.
    """

    shape: Shape
    dtype: torch.dtype
    steps: Sequence[ComputeStep]

    @classmethod
    def constant(cls, tensor: torch.Tensor) -> "ComputedEntry":
        """Returns the entry of a tensor that does not depend on the checkpoint."""
        return cls(tuple(tensor.shape), tensor.dtype, [ComputeStep((), lambda: tensor)])


FileEntries = Mapping[str, CopiedEntry | ComputedEntry]
# Given the tensors' shapes and dtypes, a file format yields the file's bytes in order, with a
# tensor's name in place of that tensor's bytes.
FileFormat = Callable[[Mapping[str, TensorInfo]], Iterable[bytes | str]]


class FrameworkFile(NamedTuple):
    """A `FrameworkFile` is one file of tensors in a framework's checkpoint."""

    name: str
    # This is called when it is needed, so that only one file's expressions are held at a time.
    tensors: Callable[[], FileEntries]
    # A file without a format of its own is a safetensors file.
    file_format: FileFormat | None = None


class ConversionSource:
    """A `ConversionSource` is the Hugging Face checkpoint to convert, as a framework sees it.

    If `dtype` is given, the weights are dequantized and cast to it. `shard_size` limits the size of
    files, for the frameworks that split them.
    """

    def __init__(
        self, catalog: DequantizedCatalog, dtype: torch.dtype | None, shard_size: int
    ) -> None:
        self.catalog, self.dtype, self.shard_size = catalog, dtype, shard_size
        self.architecture = require_architecture(catalog)
        self.family, self.sizes = self.architecture.family, self.architecture.sizes

    @cached_property
    def quantized(self) -> bool:
        """Whether the weights are quantized, and the caller has not asked for them dequantized."""
        return bool(self.catalog.quantized_weights) and self.dtype is None

    def entry(
        self, expr: Expr, dtype: torch.dtype | None = None, shift: float = 0.0
    ) -> CopiedEntry:
        """Returns the entry for an expression over weights.

        Its dtype is `dtype` if that is given. Otherwise it is the conversion's, unless the family
        keeps the tensor in fp32, and otherwise the stored one.
        """
        if dtype is None:
            names = (each.name for each in expr.sources() if each.name in self.catalog.names)
            dtypes = list(dict.fromkeys(map(self._dtype_of, names)))
            # Parts that are stored in different dtypes are joined in one that holds them all.
            floats = [each for each in dtypes if each in FLOATS]
            dtype = reduce(torch.promote_types, floats) if floats else next(iter(dtypes), None)
        return CopiedEntry(expr, dtype or self.dtype or torch.float32, shift)

    def _dtype_of(self, name: str) -> torch.dtype:
        """Returns the dtype that a stored tensor has after the conversion's cast."""
        dtype = self.catalog.info(name).dtype
        kept = dtype == torch.float32 and any(fnmatchcase(name, g) for g in self.family.fp32)
        return self.dtype if self.dtype and dtype in FLOATS and not kept else dtype

    def weight(self, name: str) -> Expr:
        """Returns the expression for a weight by its name, for one that has no role."""
        return Stored(name, self.catalog.info(name).shape)

    def as_stored(self, name: str) -> CopiedEntry:
        """Returns the entry for quantized data or scales, just as they are stored."""
        shape, dtype = self.catalog.stored.info(name)
        return CopiedEntry(Stored(name, shape), dtype, as_stored=True)

    def config(self, *, quantized: bool) -> dict[str, Any]:
        """Returns the `config.json` for weights that have been kept quantized, or have not."""
        config = dict(self.catalog.config) if quantized else unquantized(self.catalog.config)
        return model_config.with_dtype(config, self.dtype) if self.dtype else config


class Framework(ABC):
    """A `Framework` declares the files of one conversion to another framework's layout.

    Its constructor and its files' `tensors` raise `Error` for a model or for parallel sizes that
    the framework cannot have.
    """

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
    def files(self) -> Sequence[FrameworkFile]:
        """Returns the files that hold tensors."""

    @abstractmethod
    def documents(self) -> dict[str, bytes]:
        """Returns the content of the small files by name. The source's side files are
        copied too.
        """

    def omits(self, name: str) -> bool:
        """Returns whether a weight may be left out. Any other that no file uses is an error."""
        return self.source.architecture.optional(name)

    def dequantized(self) -> list[str]:
        """Returns weights that the files hold in float, though the config may call them quantized.

        A conversion back lists their modules as not quantized.
        """
        return []

    def restated(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns quantization settings without the scales of activations that the files drop.

        A conversion back writes these, since other loaders would leave such scales unset.
        """
        return dict(settings)

    def next_part(self, file: str) -> str | None:
        """Returns the file in which the framework's own writer would continue this one, if any."""
        return None


def shard(expr: Expr, dim: int, count: int, index: int, *, by: str = "tp") -> Expr:
    """Returns one of `count` equal parts of a tensor. `by` names the option, for errors."""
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
    """Returns the number of bytes in an entry."""
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def entries_of(tensor: CopiedEntry | ComputedEntry) -> Iterable[CopiedEntry]:
    """Returns the copied entries that are read to produce a tensor."""
    if isinstance(tensor, CopiedEntry):
        return [tensor]
    return (entry for step in tensor.steps for entry in step.inputs)


def json_document(content: Mapping[str, Any]) -> bytes:
    """Returns the bytes of an indented JSON file."""
    return json.dumps(content, indent=2).encode() + b"\n"
