"""This module has the catalog that shows a checkpoint as if it were not quantized."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import filterfalse
from typing import Any, NamedTuple

import torch

from dcp_hf.catalog import FLOATS, Catalog, TensorInfo, dtype_name
from dcp_hf.errors import Error
from dcp_hf.quant.schemes import may_be_quantized, scheme_of
from dcp_hf.quant.schemes.scheme import ACTIVATIONS, Scheme, Unsupported, WeightTensors
from dcp_hf.quant.shared_scales import (
    part_with_shared_scale,
    parts_with_shared_scales,
    shares_scale,
)
from dcp_hf.quant.weights import BlockShape, QuantizedWeight, clamp_block_shape


class _Contents(NamedTuple):
    """`_Contents` sorts a checkpoint's names. `DequantizedCatalog` explains the fields."""

    names: Mapping[str, object]
    quantized_weights: Mapping[str, Mapping[str, str]]
    extras: set[str]


class _WeightParts(Mapping[str, Mapping[str, str]]):
    """`_WeightParts` maps each of `weights` to the names of its stored tensors, by their suffixes.

    It finds them on demand, since a rank asks about few of an MoE model's weights. `suffixes` are
    those of the scheme that occur in `stored`.
    """

    def __init__(
        self,
        weights: Collection[str],
        stored: Collection[str],
        scheme: Scheme,
        suffixes: Collection[str],
    ) -> None:
        self._weights, self._stored = weights, stored
        self._scheme, self._suffixes = scheme, suffixes
        # These are the weights whose stored tensors the scheme's suffixes would not give.
        self.known: Mapping[str, Mapping[str, str]] = {}

    def __getitem__(self, weight: str) -> Mapping[str, str]:
        if weight not in self._weights:
            raise KeyError(weight)
        if weight in self.known:
            return self.known[weight]
        parts = {}
        for suffix in self._suffixes:
            name = weight.removesuffix(self._scheme.suffixes[suffix]) + suffix
            if name in self._stored and self._scheme.split(name) == (weight, suffix):
                parts[suffix] = name
        if weight in self._stored:
            parts[""] = weight
        return parts

    def __contains__(self, weight: object) -> bool:
        return weight in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


class DequantizedCatalog(Catalog):
    """A `DequantizedCatalog` lists each quantized weight as one floating-point tensor.

    The weight takes the place of its quantized data, and its scales are left out. `stored` is the
    checkpoint itself. A tensor that has no scale is not quantized, and that is how a config's list
    of excluded modules is honored.
    """

    def __init__(self, stored: Catalog) -> None:
        self.stored = stored
        self._weights: dict[str, QuantizedWeight] = {}

    @cached_property
    def may_be_quantized(self) -> bool:
        """Whether the config or any name hints at quantization. If not, no scheme is consulted."""
        return may_be_quantized(self.stored)

    @cached_property
    def scheme(self) -> Scheme:
        return scheme_of(self.stored)

    @property
    def unsupported_reason(self) -> str | None:
        """The reason why the format cannot be decoded, if so. Tensors are then shown as stored."""
        if self.may_be_quantized and isinstance(self.scheme, Unsupported):
            return self.scheme.cause
        return None

    @property
    def names(self) -> Mapping[str, object]:
        return self._contents.names

    @property
    def quantized_weights(self) -> Mapping[str, Mapping[str, str]]:
        """The quantized weights, each with the names of its stored tensors by their suffixes."""
        return self._contents.quantized_weights

    @property
    def extras(self) -> set[str]:
        """The stored tensors that serve only a quantized model, such as scales of activations."""
        return self._contents.extras

    @property
    def config(self) -> Mapping[str, Any]:
        return self.stored.config

    def zero_biases(self, names: Iterable[str]) -> set[str]:
        """Returns those of these tensors that are all-zero biases of quantized weights.

        GPTQ exporters give every linear layer one, so a model without biases may leave them out.
        """
        if not self.quantized_weights:
            return set()
        biases = (name for name in names if name.endswith(".bias") and name in self.names)
        return self.stored.all_zero(
            [n for n in biases if f"{n[:-4]}weight" in self.quantized_weights]
        )

    def check_decodable(self, remedy: str) -> None:
        """Raises, with `remedy`, if the checkpoint is quantized in a format that is not decoded."""
        if self.unsupported_reason:
            raise Error(f"{self.unsupported_reason}, which cannot be decoded. {remedy}")

    def quantized(self, name: str) -> QuantizedWeight | None:
        """Describes a weight, or returns None if it is not quantized. This may read headers."""
        if name not in self._weights:
            if name not in self.quantized_weights:
                return None
            names = self.quantized_weights[name]
            self.stored.prefetch_headers(names.values())
            describe = part_with_shared_scale if shares_scale(name, names) else self.scheme.weight
            self._weights[name] = describe(WeightTensors(self.stored, name, names))
        return self._weights[name]

    def block_shapes(self, name: str) -> list[BlockShape]:
        """Returns the block shapes that a model's tensor has if it keeps this weight's scales.

        The second is for a tensor in which the weight is fused with others. The list is empty if
        the weight is not quantized.
        """
        if (weight := self.quantized(name)) is None:
            return []
        return [weight.scale.block_shape, clamp_block_shape(weight.scale.block_shape, weight.shape)]

    def info(self, name: str) -> TensorInfo:
        weight = self.quantized(name)
        return TensorInfo(weight.shape, self._dtype) if weight else self.stored.info(name)

    def prefetch_headers(self, names: Iterable[str]) -> None:
        self.stored.prefetch_headers(
            stored for name in names for stored in self._stored_names(name)
        )

    def shape_is_recorded(self, name: str) -> bool:
        return all(map(self.stored.shape_is_recorded, self._stored_names(name)))

    def side_config(self, file: str) -> Mapping[str, Any]:
        return self.stored.side_config(file)

    def _stored_names(self, name: str) -> Iterable[str]:
        return self.quantized_weights[name].values() if name in self.quantized_weights else [name]

    @cached_property
    def _dtype(self) -> torch.dtype:
        """The dtype that the weights had before they were quantized."""
        stated = self.config.get("dtype") or self.config.get("torch_dtype")
        return next((dtype for dtype in FLOATS if dtype_name(dtype) == stated), torch.bfloat16)

    @cached_property
    def _contents(self) -> _Contents:
        stored = self.stored.names
        if not self.may_be_quantized:
            return _Contents(stored, {}, set())
        scheme = self.scheme
        activations = ACTIVATIONS if scheme.settings else ()
        special = (*scheme.suffixes, *activations)
        marked = [name for name in stored if name.endswith(special)]
        extras = {name for name in marked if name.endswith(activations)}
        by_suffix = scheme.split_all(marked)
        weight_of = _merged(marked, by_suffix.values())
        if not scheme.has_qdata:
            extras.update(weight_of)
            weight_of = {}
        weights = dict.fromkeys(weight_of.values())
        parts = _WeightParts(weights, stored, scheme, list(by_suffix))
        doubted = self._in_doubt(weights, by_suffix)
        for name in doubted:
            if not scheme.recognizes(WeightTensors(self.stored, name, own := parts[name])):
                del weights[name]
                for part in set(own.values()) - {name}:
                    del weight_of[part]
        sharing = parts_with_shared_scales((n for n in doubted if n not in weights), stored)
        weights |= dict.fromkeys(sharing)
        parts.known = sharing
        if not (weights or extras):
            return _Contents(stored, {}, set())
        weight_of |= {part: name for name, own in sharing.items() for part in own.values()}
        kept = [name for name in stored if name not in extras] if extras else stored
        names = dict.fromkeys(map(weight_of.get, kept, kept))
        return _Contents(names, parts, extras)

    def _in_doubt(
        self, weights: Collection[str], by_suffix: Mapping[str, Mapping[str, str]]
    ) -> list[str]:
        """Returns those of the possible weights that their names do not show to be quantized."""
        scheme, is_stored = self.scheme, self.stored.names.__contains__
        doubted = set[str]()
        for suffix, own in by_suffix.items():
            if suffix in scheme.ambiguous:
                doubted.update(own.values())
            elif suffix not in scheme.packed:
                doubted.update(filterfalse(is_stored, own.values()))
        for suffix in by_suffix.keys() & scheme.packed:
            doubted.difference_update(by_suffix[suffix].values())
        return [name for name in weights if name in doubted] if doubted else []


def _merged(order: list[str], mappings: Collection[dict[str, str]]) -> dict[str, str]:
    """Returns the union of mappings that share no key, with its keys in that order."""
    if len(mappings) == 1:
        return dict(*mappings)
    union = {key: value for mapping in mappings for key, value in mapping.items()}
    return {key: union[key] for key in order if key in union}
