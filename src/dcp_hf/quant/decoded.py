"""A checkpoint as if it were not quantized."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch

from dcp_hf.catalog import FLOATS, Catalog, TensorInfo, dtype_name
from dcp_hf.errors import Error
from dcp_hf.quant.schemes import scheme_of
from dcp_hf.quant.schemes.scheme import ACTIVATIONS, Members, Scheme, Unsupported
from dcp_hf.quant.weights import Quantized


class _Sorted(NamedTuple):
    names: Mapping[str, object]
    # For each quantized weight, its stored tensors by their suffixes.
    members: dict[str, dict[str, str]]
    extras: set[str]


class Decoded(Catalog):
    """Has a weight in place of its codes, and lacks the scales. `stored` is the checkpoint itself.

    A tensor that has no scale is not quantized, which is how exclusion lists are honored.
    """

    def __init__(self, stored: Catalog) -> None:
        self.stored = stored
        self._weights: dict[str, Quantized] = {}

    @cached_property
    def scheme(self) -> Scheme:
        return scheme_of(self.stored)

    @property
    def refusal(self) -> str | None:
        """Why the format cannot be decoded, in which case every tensor is shown as it is stored."""
        return self.scheme.cause if isinstance(self.scheme, Unsupported) else None

    @property
    def names(self) -> Mapping[str, object]:
        return self._sorted.names

    @property
    def encoded(self) -> Mapping[str, Mapping[str, str]]:
        """The quantized weights, each with its stored tensors by their suffixes."""
        return self._sorted.members

    @property
    def extras(self) -> set[str]:
        """Stored tensors that serve only a quantized model, such as the scales of activations."""
        return self._sorted.extras

    @property
    def config(self) -> Mapping[str, Any]:
        return self.stored.config

    def zero_biases(self, names: Iterable[str]) -> set[str]:
        """Returns those of these tensors that are all-zero biases of quantized weights.

        GPTQ exporters give every linear layer one, so a model without biases may leave them out.
        """
        if not self.encoded:
            return set()
        biases = (name for name in names if name.endswith(".bias") and name in self.names)
        return self.stored.all_zero([n for n in biases if f"{n[:-4]}weight" in self.encoded])

    def check_decodable(self, remedy: str) -> None:
        if self.refusal:
            raise Error(f"{self.refusal}, which cannot be decoded. {remedy}")

    def quantized(self, name: str) -> Quantized | None:
        if name not in self._weights:
            if (names := self.encoded.get(name)) is None:
                return None
            self.stored.expect(names.values())
            self._weights[name] = self.scheme.weight(Members(self.stored, name, names))
        return self._weights[name]

    def info(self, name: str) -> TensorInfo:
        weight = self.quantized(name)
        return TensorInfo(weight.shape, self._dtype) if weight else self.stored.info(name)

    def expect(self, names: Iterable[str]) -> None:
        self.stored.expect(stored for name in names for stored in self._stored(name))

    def shape_is_recorded(self, name: str) -> bool:
        return all(map(self.stored.shape_is_recorded, self._stored(name)))

    def side_config(self, file: str) -> Mapping[str, Any]:
        return self.stored.side_config(file)

    def _stored(self, name: str) -> Iterable[str]:
        return self.encoded[name].values() if name in self.encoded else [name]

    @cached_property
    def _dtype(self) -> torch.dtype:
        """What the weights were before they were quantized."""
        stated = self.config.get("dtype") or self.config.get("torch_dtype")
        return next((each for each in FLOATS if dtype_name(each) == stated), torch.bfloat16)

    @cached_property
    def _sorted(self) -> _Sorted:
        scheme, stored = self.scheme, self.stored.names
        members: defaultdict[str, dict[str, str]] = defaultdict(dict)
        suffixes = tuple(scheme.suffixes)
        for name in stored:
            if name.endswith(suffixes) and (split := scheme.split(name)):
                members[split[0]][split[1]] = name
        extras = {n for n in stored if n.endswith(ACTIVATIONS)} if scheme.settings else set()
        weights = {}
        for name, names in members.items():
            if name in stored:
                names[""] = name
            if not scheme.has_codes:
                extras.update(set(names.values()) - {name})
            elif scheme.recognizes(Members(self.stored, name, names)):
                weights[name] = names
        if not (weights or extras):
            return _Sorted(stored, {}, set())
        owners = {each: name for name, names in weights.items() for each in names.values()}
        shown = (owners.get(name, name) for name in stored if name not in extras)
        return _Sorted(dict.fromkeys(shown), weights, extras)
