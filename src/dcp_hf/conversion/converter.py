"""This module presents a checkpoint as a caller's `converter(name, tensor)` leaves it.

The converter is called once for each tensor, in the checkpoint's order. A tensor that it only
renames stays where it is. One that it changes is appended to a temporary file, so only one tensor
is in memory at a time. The result is an ordinary `Checkpoint`, which ranks read in shards.
"""

from collections.abc import Callable
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from dcp_hf.catalog import TensorInfo
from dcp_hf.collectives.ranks import Ranks
from dcp_hf.dcp.reader import HFReader
from dcp_hf.engine.derived import (
    Changed,
    EditedCheckpoint,
    Edits,
    bytes_of,
    read_whole,
    temporary_file,
)
from dcp_hf.engine.ties import same_bytes
from dcp_hf.errors import Error
from dcp_hf.pieces import Stored
from dcp_hf.saving.rank import host_id
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.header import check_storable

# A converter returns a tensor's new name and value, or None to drop it.
Converter = Callable[[str, Any], tuple[str, Any] | None]

# The other ranks wait while one runs the converter over what may be a terabyte.
_TIMEOUT = timedelta(days=1)


class LazyTensor(torch.Tensor):
    """A `LazyTensor` is a stored tensor that is read when it is first used.

    It can be used as a tensor, or through `load` as mcore-bridge's class of this name is.
    """

    _read: Callable[[], torch.Tensor]
    # This has the values once they have been read.
    tensor: torch.Tensor | None = None

    @classmethod
    def of(cls, info: TensorInfo, read: Callable[[], torch.Tensor]) -> "LazyTensor":
        lazy = torch.Tensor._make_wrapper_subclass(
            cls, info.shape, dtype=info.dtype, device=torch.device("cpu")
        )
        lazy._read = read
        return lazy

    def load(self) -> torch.Tensor:
        """Returns the values, as an ordinary tensor."""
        if self.tensor is None:
            self.tensor = self._read()
        return self.tensor

    def load_slice(self, slices: Any) -> torch.Tensor:
        """Returns a part of the values."""
        return self.load()[slices]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A converter may choose by these, without making the tensor be read.
        described = (torch.Tensor.shape, torch.Tensor.dtype, torch.Tensor.ndim)
        if any(getattr(func, "__self__", None) is each for each in described):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args)
        args, kwargs = tree_map_only(cls, cls.load, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise Error(f"{func} needs the tensor's values: give it the result of load().")


class ConvertedReader(HFReader):
    """A `ConvertedReader` reads what a converter makes of another reader's checkpoint.

    All ranks must make it together. One rank of each host runs the converter, and the others read
    its temporary file, which lasts as long as that rank's reader.

    Args:
        lazy: Whether the converter gets `LazyTensor`s, so that only those it uses are read.
    """

    def __init__(self, reader: HFReader, converter: Converter, *, lazy: bool) -> None:
        vars(self).update(vars(reader), _history=None)
        ranks = waiting_ranks()
        base = ranks.run_step(reader._open)

        def convert() -> Edits:
            path, self._remove = temporary_file(self)
            try:
                return _convert(base, converter, path, self.memory_budget, lazy=lazy)
            except BaseException:
                self._remove()
                raise

        def adopt(shared: Edits) -> None:
            # Containers may have one host's name, and temporary folders of their own.
            edits = shared if shared.path and shared.path.exists() else convert()
            self.checkpoint = EditedCheckpoint(base, edits, base.config)

        first = ranks.plan_on_coordinator(0, host_id(), lambda hosts: list(map(hosts.index, hosts)))
        own = ranks.run_step(lambda: convert() if first == ranks.own else None)
        shared: Any = ranks.plan_on_coordinator(
            0, (first, own), lambda results: [results[first][1] for first, _ in results]
        )
        ranks.run_step(lambda: adopt(shared))

    def _open(self) -> Checkpoint:
        return self.checkpoint


def waiting_ranks() -> Ranks:
    """Returns all ranks, in a group that allows for a long wait. All ranks must call this."""
    alone = not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1
    return Ranks(None if alone else _patient_group(dist.group.WORLD))


@cache
def _patient_group(world: object) -> Any:
    """Returns a gloo group of all ranks, of which there is one for each default group."""
    return dist.new_group(backend="gloo", timeout=_TIMEOUT)


def converted(converter: Converter, name: str, tensor: torch.Tensor) -> tuple[str, Any] | None:
    """Calls the converter, and raises unless it gives None, or a name and some kind of tensor."""
    result: Any = converter(name, tensor)
    match result:
        case None:
            return None
        case str(new), value if new and (isinstance(value, torch.Tensor) or hasattr(value, "load")):
            return new, value
    raise Error(
        f"The converter gave a {type(result).__name__} for {name}: it must return a name and a "
        "tensor, or None to drop the tensor."
    )


def _convert(
    base: Checkpoint, converter: Converter, path: Path, budget: int, *, lazy: bool
) -> Edits:
    """Calls the converter on every tensor, and writes those that it changes to `path`."""
    conversion, origins = Edits(path, {}), dict[str, str]()
    base.prefetch_headers(base.names)
    with path.open("wb") as file, torch.no_grad():
        for name in base.names:
            read = partial(read_whole, base, name, budget)
            given = LazyTensor.of(base.info(name), read)
            before = None if lazy else given.load().clone()
            if (result := converted(converter, name, given if lazy else given.load())) is None:
                continue
            new, value = result
            if origins.setdefault(new, name) != name:
                raise Error(
                    f"The converter calls both {origins[new]} and {name} {new}: return None for "
                    "the one that is not wanted."
                )
            conversion.tensors[new] = Stored(name, base.info(name).shape)
            if value is given and given.tensor is None:
                continue
            value = value.load() if hasattr(value, "load") else value
            info = TensorInfo(tuple(value.shape), value.dtype)
            check_storable({new: info})
            alike = before is not None and info == base.info(name)
            if alike and before is not None and same_bytes(bytes_of(value), bytes_of(before)):
                continue
            conversion.tensors[new] = Changed.appended(file, value)
    return conversion
