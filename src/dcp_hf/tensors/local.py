"""This module describes a rank's memory as shards of named whole tensors, and gives access."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from operator import methodcaller
from typing import TYPE_CHECKING, NamedTuple

import torch

from dcp_hf.errors import Error, listing
from dcp_hf.pieces import Shape, View, Window, contiguous_strides
from dcp_hf.tensors.copy import Copy

if TYPE_CHECKING:
    from dcp_hf.tensors.fp8 import FP8Tensor


class Shard(NamedTuple):
    """A `Shard` is the part of the whole tensor `name` that one buffer of a local tensor holds.

    A shard without a name is left as it is.
    """

    name: str | None
    # The shape of the whole tensor.
    shape: Shape
    windows: tuple[Window, ...]
    # The number of the buffer, among those that `LocalTensor.read` returns.
    slot: int = 0

    def within(self, addresses: range) -> "Shard":
        """Returns the part that a slice of the buffer holds, with addresses in that slice."""
        flat = (part for w in self.windows for part in w.flat(self.shape).at_addresses(addresses))
        return self._replace(windows=tuple(w for part in flat for w in part.shaped(self.shape)))


@dataclass(frozen=True, eq=False)
class LocalTensor:
    """A `LocalTensor` is one tensor in this rank's memory, with the shards that it holds.

    The shards' windows refer to the buffers that `read` returns. In this base class the only
    buffer is the tensor itself, so files are read into it and written from it with no copy.
    `StagedTensor` and its subclasses cover the tensors for which that is not possible.
    """

    # The name by which messages call it.
    label: str
    tensor: torch.Tensor
    shards: list[Shard]
    # For a Megatron model, the parameter or buffer of which `tensor` may be only a view.
    parameter: torch.Tensor | None = None
    # For a Megatron embedding or head, the number of rows that an earlier load has filled.
    loaded_rows: int = 0
    # The DTensor whose local tensor this is, if any.
    dtensor: torch.Tensor | None = None

    # Whether the buffers are temporary copies, and not the tensor's own memory.
    staged = False

    @property
    def computed(self) -> bool:
        """Whether the values are computed, as by dequantizing, so that storing them rounds."""
        return False

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which a load delivers the values."""
        return torch.float32 if self.computed else self.tensor.dtype

    @property
    def shapes(self) -> list[Shape]:
        """The shape of each buffer."""
        return [tuple(self.tensor.shape)]

    @property
    def strides(self) -> Shape:
        """The strides of the first buffer."""
        return self.tensor.stride()

    @property
    def slots(self) -> list[View]:
        """The elements of each buffer, which the shards must cover exactly once."""
        return [View.of(self.tensor.shape, self.tensor.stride())]

    def read(self) -> list[torch.Tensor]:
        """Returns the buffers, which hold the tensor's present values."""
        return [self.tensor]

    def write(self, buffers: list[torch.Tensor]) -> None:
        """Stores the values of buffers that came from `read`, and have been changed since."""

    def flush(self) -> None:
        """Updates whatever is derived from the tensor, once a load has written all tensors."""

    def quantized(self) -> "FP8Tensor | None":
        """Returns the FP8 data and scales behind the values, if they can be copied as they are."""
        return None

    @property
    def identity(self) -> Hashable:
        """A key that is equal for local tensors in the same memory, as tied weights are."""
        tensor = self.tensor
        if not addressable(tensor):
            return id(tensor)
        return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()

    @property
    def unallocated(self) -> bool:
        """Whether the tensor is on the meta device, or offloading has released its storage."""
        tensor = self.tensor
        if (span := tensor.numel()) == 0 or not addressable(tensor):
            return tensor.is_meta
        if not tensor.is_contiguous():
            span = View.of(tensor.shape, tensor.stride()).last + 1
        end = (tensor.storage_offset() + span) * tensor.element_size()
        return tensor.is_meta or tensor.untyped_storage().nbytes() < end


@dataclass(frozen=True, eq=False)
class StagedTensor(LocalTensor):
    """A `StagedTensor` is read and written through contiguous staging buffers.

    By itself it serves any tensor subclass that supports `copy_`. Its own subclasses serve FP8
    tensors, Megatron's factories and weights with a merged adapter.
    """

    staged = True

    @property
    def strides(self) -> Shape:
        return contiguous_strides(self.shapes[0])

    @property
    def slots(self) -> list[View]:
        return [View.of(shape, contiguous_strides(shape)) for shape in self.shapes]

    def read(self) -> list[torch.Tensor]:
        tensor = self.tensor
        return [torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)]

    def write(self, buffers: list[torch.Tensor]) -> None:
        self.tensor.copy_(buffers[0])


class LocalTensors:
    """`LocalTensors` is the numbered list of tensors that a plan's copies refer to.

    It also bounds the memory of staging buffers: those of two tensors are kept for reading, and
    those of one for writing. Reading is safe from several threads.
    """

    def __init__(self, tensors: Iterable[LocalTensor] = ()) -> None:
        self._tensors = list(tensors)
        self._numbers: dict[LocalTensor, int] = {}
        # A load calls these last, to update whatever the model derives from its weights.
        self.after_load: list[Callable[[], None]] = []
        self._lock = threading.Lock()
        # An expert's stored tensors are neighbors in a file, and come from two parameters.
        self._staged_for_reading = lru_cache(maxsize=2)(methodcaller("read"))
        self._staged_for_writing: tuple[LocalTensor, list[torch.Tensor]] | None = None

    @classmethod
    def wrapping(cls, *tensors: torch.Tensor) -> "LocalTensors":
        """Returns a list of plain tensors that belong to no model, such as scratch buffers."""
        return cls(LocalTensor("buffer", tensor, []) for tensor in tensors)

    def __getitem__(self, number: int) -> LocalTensor:
        return self._tensors[number]

    def __iter__(self) -> Iterator[LocalTensor]:
        return iter(self._tensors)

    def add(self, local: LocalTensor) -> int:
        """Returns the number of a tensor, which is appended unless it has been added before."""
        number = self._numbers.setdefault(local, len(self._tensors))
        if number == len(self._tensors):
            self._tensors.append(local)
        return number

    def read(self, copy: Copy, window: Window | None = None) -> torch.Tensor:
        """Returns the local values of a copy, or of `window` if that is given as a part of it."""
        local, window = self._tensors[copy.tensor], window or copy.window
        if not local.staged:
            return local_view(local.tensor, window)
        with self._lock:
            return local_view(self._staged_for_reading(local)[copy.slot], window)

    def destination(self, copy: Copy) -> torch.Tensor:
        """Returns the buffer that a copy fills.

        A staged tensor is written back when another one is asked for, so all of its copies must
        be done in one go.
        """
        local = self._tensors[copy.tensor]
        if not local.staged:
            return local.tensor
        if not (self._staged_for_writing and self._staged_for_writing[0] is local):
            self._write_back()
            with writable(local.tensor):
                self._staged_for_writing = local, local.read()
        return self._staged_for_writing[1][copy.slot]

    def flush(self) -> None:
        """Completes the writes, once all copies are done."""
        self._write_back()
        direct = [local for local in self._tensors if not local.staged]
        # Autograd has not seen the writes into their memory.
        torch.autograd.graph.increment_version([local.tensor for local in direct])
        for local in direct:
            local.flush()

    def _write_back(self) -> None:
        staged, self._staged_for_writing = self._staged_for_writing, None
        if staged:
            local, buffers = staged
            with writable(local.tensor):
                local.write(buffers)


@contextmanager
def writable(tensor: torch.Tensor) -> Iterator[None]:
    """Enters the autograd mode in which `tensor` may be changed in place."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        yield


def addressable(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor's values are simply the bytes at its strides."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not tensor.is_conj()
        and not tensor.is_neg()
    )


def local_view(tensor: torch.Tensor, window: Window) -> torch.Tensor:
    """Returns the elements of `tensor` under a window, with a dimension for each of its axes."""
    shape, strides = [a.size for a in window.axes], [a.stride for a in window.axes]
    return tensor.detach().as_strided(shape, strides, tensor.storage_offset() + window.offset)


def check_allocated(local_tensors: Iterable[LocalTensor]) -> None:
    """Raises if any of the tensors has no memory to read or write."""
    if unallocated := [local.label for local in local_tensors if local.unallocated]:
        heading = (
            "These tensors have no memory. For a model on the meta device, call "
            "to_empty(device=...) first; bring an offloaded one back:"
        )
        raise Error(listing(heading, unallocated))


def assign(local: LocalTensor, whole: torch.Tensor) -> None:
    """Copies this rank's part of a whole tensor into `local`."""
    with writable(local.tensor):
        slots = local.read()
        for shard in local.shards:
            for window in shard.windows:
                part = whole[tuple(slice(span.start, span.stop) for span in window.bounds)]
                view = local_view(slots[shard.slot], window)
                view.copy_(part.reshape(view.shape))
        local.write(slots)
