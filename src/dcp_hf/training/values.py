"""This module stores `Stateful` objects and plain data as JSON and tensors, and never as pickles.

JSON's own scalars and lists stand for themselves. Anything else is an object with one key, which
names its type, as in `{"tuple": [0.9, 0.95]}`. Tensors, arrays and bytes are referred to by number.
A DTensor is referred to by name, and is stored by all ranks together.
"""

import hashlib
import json
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor, Shard

from dcp_hf.catalog import TensorInfo, dtype_name
from dcp_hf.errors import Error
from dcp_hf.storage.files import File, LocalPath
from dcp_hf.storage.header import check_storable, encode_header, parse_header
from dcp_hf.tensors.local import addressable, writable

_SEQUENCES: dict[str, Any] = {
    "size": torch.Size,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered_dict": OrderedDict, "dict": dict}
DTYPES = {dtype_name(each): each for each in vars(torch).values() if type(each) is torch.dtype}
# The key of a file's metadata under which it has the JSON.
_KEY = "values"

Keys = tuple[str, ...]


class Sharded(NamedTuple):
    """A `Sharded` describes a stored DTensor."""

    name: str
    shape: list[int]
    dtype: torch.dtype
    # For each dimension of the mesh, the tensor's dimension that it cut, or None.
    dims: list[int | None]


@dataclass(frozen=True)
class SavedState:
    """A `SavedState` is the state dict of an object of the class that is named."""

    class_name: str
    state: Any


@dataclass
class Encoded:
    """An `Encoded` is a copy of one value, apart from the data of its DTensors."""

    tree: Any = None
    tensors: list[torch.Tensor] = field(default_factory=list)
    sharded: dict[str, DTensor] = field(default_factory=dict)
    # Whether the value has a position in a stream of data, which is the rank's own.
    iterates: bool = False

    @classmethod
    def of(cls, name: str, value: object) -> "Encoded":
        encoded = cls()
        encoded.tree = encoded._encode(value, (name,))
        return encoded

    def digest(self) -> bytes:
        """Returns a digest by which ranks find out that their values are equal."""
        described = [self.tree, [(str(t.dtype), t.shape) for t in self.tensors]]
        digest = hashlib.sha256(json.dumps(described).encode())
        for tensor in self.tensors:
            digest.update(_bytes_of(tensor))
        return digest.digest()

    def _encode(self, value: Any, keys: Keys) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUMm":
            kind = "ndarray" if isinstance(value, np.ndarray) else "numpy_scalar"
            return {kind: [self._add_bytes(value.tobytes()), value.dtype.str, value.shape]}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value, keys)
        if isinstance(value, Stateful) and not isinstance(value, type):
            self.iterates |= isinstance(value, Iterable) and not isinstance(value, torch.nn.Module)
            return {"stateful": [type(value).__name__, self._encode(value.state_dict(), keys)]}
        if isinstance(value, torch.Generator):
            return {"stateful": ["Generator", self._encode(value.get_state(), keys)]}
        if isinstance(value, Mapping):
            kind = next((k for k, cls in _MAPPINGS.items() if isinstance(value, cls)), "dict")
            pairs = value.items()
            return {
                kind: [[self._encode(k, keys), self._encode(v, (*keys, str(k)))] for k, v in pairs]
            }
        if isinstance(value, list | tuple | set | frozenset | deque):
            items = [self._encode(each, (*keys, str(at))) for at, each in enumerate(value)]
            if isinstance(value, deque):
                return {"deque": [items, value.maxlen]}
            if isinstance(value, set | frozenset):
                # The order of a set's strings differs from one process to the next.
                items.sort(key=json.dumps)
            kind = next((k for k, cls in _SEQUENCES.items() if isinstance(value, cls)), "")
            return {kind: items} if kind else items
        match value:
            case bytes() | bytearray():
                return {"bytes": self._add_bytes(value)}
            case range():
                return {"range": [value.start, value.stop, value.step]}
            case complex():
                return {"complex": [value.real, value.imag]}
            case PurePath():
                return {"path": str(value)}
            case torch.dtype():
                return {"dtype": dtype_name(value)}
            case torch.device():
                return {"device": str(value)}
        raise _unstorable(value, keys)

    def _encode_tensor(self, value: torch.Tensor, keys: Keys) -> Any:
        if isinstance(value, DTensor):
            # Without dots, no part of the name is taken for a module's.
            name = "/".join(keys).replace(".", "/")
            name += f"#{len(self.sharded)}" * (name in self.sharded)
            self.sharded[name] = value
            dims = [each.dim if isinstance(each, Shard) else None for each in value.placements]
            return {"dtensor": [name, list(value.shape), dtype_name(value.dtype), dims]}
        if not addressable(value) or value.layout != torch.strided or value.is_meta:
            raise _unstorable(value, keys)
        check_storable({"/".join(keys): TensorInfo(tuple(value.shape), value.dtype)})
        self.tensors.append(torch.empty(value.shape, dtype=value.dtype, device="cpu"))
        self.tensors[-1].copy_(value.detach())
        return {"tensor": [len(self.tensors) - 1, value.device.type]}

    def _add_bytes(self, content: bytes | bytearray) -> int:
        self.tensors.append(torch.from_numpy(np.frombuffer(content, np.uint8).copy()))
        return len(self.tensors) - 1

    def decode(self, allocate: Callable[[Sharded], torch.Tensor]) -> Any:
        """Returns the value. Its DTensors come from `allocate`, and are filled by the caller."""

        def decode(node: Any) -> Any:
            if isinstance(node, list):
                return list(map(decode, node))
            if not isinstance(node, dict):
                return node
            ((kind, content),) = node.items()
            if kind in _SEQUENCES:
                return _SEQUENCES[kind](decode(content))
            if kind in _MAPPINGS:
                return _MAPPINGS[kind](dict(decode(content)))
            match kind, content:
                case "stateful", [class_name, state]:
                    return SavedState(class_name, decode(state))
                case "tensor", [number, device]:
                    present = torch.accelerator.current_accelerator(check_available=True)
                    on_device = present is not None and device != "cpu"
                    return self.tensors[number].to(present if on_device else "cpu", copy=True)
                case "dtensor", [name, shape, dtype, dims]:
                    return allocate(Sharded(name, shape, DTYPES[dtype], dims))
                case "ndarray" | "numpy_scalar", [number, dtype, shape]:
                    # numpy refuses to make an array of objects from a buffer.
                    array = np.frombuffer(_bytes_of(self.tensors[number]), dtype).reshape(shape)
                    return array.copy() if kind == "ndarray" else array[()]
                case "bytes", number:
                    return bytes(_bytes_of(self.tensors[number]))
                case "deque", [items, length]:
                    return deque(decode(items), length)
                case "range", [start, stop, step]:
                    return range(start, stop, step)
                case "complex", [real, imaginary]:
                    return complex(real, imaginary)
                case "path", text:
                    return Path(text)
                case "dtype", name:
                    return DTYPES[name]
                case "device", name:
                    return torch.device(name)
            raise Error(f"A stored value has the unknown type {kind!r}: upgrade dcp-hf.")

        return decode(self.tree)


def _unstorable(value: object, keys: Keys) -> Error:
    return Error(
        f"{'/'.join(keys)} is a {type(value).__name__}, which could be stored only as a pickle. "
        "Give it state_dict and load_state_dict methods, or convert it to plain data: numbers, "
        "strings, bytes, tensors, arrays, and lists, tuples, sets or dicts of those."
    )


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


def encode_file(values: Mapping[str, Encoded]) -> list[bytes | memoryview]:
    """Returns the blocks of a safetensors file that holds these values."""
    tensors = {
        f"{at}.{number}": tensor
        for at, value in enumerate(values.values())
        for number, tensor in enumerate(value.tensors)
    }
    # With the widest dtypes first, every tensor is aligned to its element.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
    infos = {name: TensorInfo(tuple(t.shape), t.dtype) for name, t in tensors.items()}
    trees = json.dumps([[name, value.tree, len(value.tensors)] for name, value in values.items()])
    return [encode_header(infos, {_KEY: trees}), *map(_bytes_of, tensors.values())]


def decode_file(content: bytearray, label: str) -> dict[str, Encoded]:
    """Returns the values in a file that `encode_file` has made."""
    text = bytes(content[8 : 8 + int.from_bytes(content[:8], "little")])
    chunks = parse_header(File(LocalPath(label), len(content)), text)
    data = torch.frombuffer(content, dtype=torch.uint8)
    tensors = {
        name: data[c.position : c.position + c.size].view(c.dtype).view(c.shape)
        for name, c in chunks.items()
    }
    trees = json.loads(json.loads(text)["__metadata__"][_KEY])
    return {
        name: Encoded(tree, [tensors[f"{at}.{number}"] for number in range(count)])
        for at, (name, tree, count) in enumerate(trees)
    }


def mismatches(current: Any, saved: Any, name: str) -> Iterator[str]:
    """Describes each `Stateful` object in `current` to which `saved` does not belong."""
    if _has_state(current):
        if not isinstance(saved, SavedState) or saved.class_name != type(current).__name__:
            was = saved.class_name if isinstance(saved, SavedState) else type(saved).__name__
            yield f"{name} is a {type(current).__name__}, and was saved from a {was}"
    elif isinstance(current, torch.nn.Parameter):
        # A module or an optimizer holds it, so it cannot be replaced.
        if not isinstance(saved, torch.Tensor) or saved.shape != current.shape:
            yield f"{name} is a parameter of shape {list(current.shape)}, unlike the saved value"
    elif isinstance(current, Mapping | list | tuple):
        stored = dict(_children(saved))
        for key, inner in _children(current):
            yield from mismatches(inner, stored.get(key), f"{name}/{key}")


def restore(current: Any, saved: Any) -> Any:
    """Returns the saved value. Where it can, it is `current` itself, changed in place."""
    if isinstance(saved, SavedState):
        state = restore(None, saved.state)
        if not _has_state(current):
            return state
        _load_state(current, state)
        return current
    if isinstance(saved, torch.Tensor) and isinstance(current, torch.Tensor):
        alike = (current.shape, current.dtype) == (saved.shape, saved.dtype)
        if not (alike or isinstance(current, torch.nn.Parameter)):
            return saved
        with writable(current):
            current.copy_(saved)
        return current
    if not isinstance(saved, dict | list | tuple):
        return saved
    present = dict(_children(current))
    inner = {key: restore(present.get(key), each) for key, each in _children(saved)}
    if isinstance(saved, dict):
        target = current if isinstance(current, MutableMapping) else type(saved)()
        target.clear()
        target.update(inner)
        return target
    if isinstance(saved, list) and isinstance(current, list):
        current[:] = inner.values()
        return current
    return type(saved)(inner.values())


def _load_state(current: Any, state: Any) -> None:
    if isinstance(current, torch.Generator):
        current.set_state(state)
    elif any(kind.__name__ == "OptimizerParamScheduler" for kind in type(current).__mro__):
        # Megatron's scheduler adds the saved count to its own, and sets the groups' weight decay
        # before it has loaded the schedule for that.
        current.num_steps = 0
        current.load_state_dict(state)
        current.step(0)
    else:
        current.load_state_dict(state)


def _has_state(value: object) -> bool:
    return isinstance(value, Stateful | torch.Generator)


def _children(value: object) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    is_text = isinstance(value, str | bytes | range)
    return list(enumerate(value)) if isinstance(value, Sequence) and not is_text else ()
