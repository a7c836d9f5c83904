"""This module chooses the KV cache's type, and each layer's one scale for keys and values."""

import math

import torch

from dcp_hf.errors import Error
from dcp_hf.families import Place
from dcp_hf.layouts.framework import ComputedEntry, ComputeStep, ConversionSource, CopiedEntry

_TYPES = {("float", 8): "FP8", ("int", 8): "INT8"}


class KvCache:
    """This class has the algorithm of the KV cache, which is None for floats, and its scales.

    `wanted` overrules the source. A conversion with a dtype leaves the cache in float by default.
    """

    def __init__(self, source: ConversionSource, wanted: str | None) -> None:
        self._source, stated = source, self._stated(source)
        if stated is None and any(map(self._stored, range(source.sizes.layers))):
            stated = "FP8"
        usual = None if source.dtype else stated
        self.algorithm = None if wanted == "float" else wanted.upper() if wanted else usual
        if self.algorithm not in (None, *_TYPES.values()):
            raise Error(
                f"The checkpoint's KV cache is {stated}, for which this format has no scales: set "
                "kv_cache to fp8 or float."
            )
        # Scales that were found for another type would be wrong.
        self.calibrated = self.algorithm == stated

    def scale(self, layer: int) -> ComputedEntry:
        """Returns the entry of a layer's scale, which is the larger of the keys' and values'."""
        names = self._stored(layer) if self.calibrated else []
        if not names and self.algorithm != "FP8":
            raise Error(
                f"Layer {layer} lacks the scales that an {self.algorithm} KV cache needs: convert "
                "a checkpoint that was calibrated for one, or set kv_cache to fp8 or float."
            )
        stored = [self._source.as_stored(name).expr for name in names]
        inputs = [
            CopiedEntry(e.reshape([math.prod(e.shape)]), torch.float32, as_stored=True)
            for e in stored
        ]
        return ComputedEntry((1,), torch.float32, [ComputeStep(inputs, _largest)])

    def _stored(self, layer: int) -> list[str]:
        """Returns the names of a layer's stored scales.

        Libraries put them on the projections, on the attention module, or on its kernel.
        """
        names = []
        for role in ("k", "v"):
            module = self._source.architecture.name(role, Place(layer=layer)).rpartition(".")[0]
            attention = module.rpartition(".")[0]
            names += [f"{owner}.{role}_scale" for owner in (module, attention, f"{attention}.attn")]
            names += [f"{module}.output_scale", *([f"{attention}.kv_scale"] if role == "k" else [])]
        return [name for name in names if name in self._source.catalog.extras]

    @staticmethod
    def _stated(source: ConversionSource) -> str | None:
        """Returns the cache's type as the source's quantization config states it."""
        settings = source.catalog.scheme.settings
        nested = settings.get("quantization")
        settings = nested if isinstance(nested, dict) else settings
        scheme = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
        if not isinstance(scheme, dict):
            return str(scheme).upper() if scheme else None
        kind, bits = str(scheme.get("type", "int")), scheme.get("num_bits", 8)
        if not scheme.get("symmetric", True):
            return f"asymmetric {kind}{bits}"
        return _TYPES.get((kind, bits), f"{kind}{bits}") if type(bits) is int else kind


def _largest(*scales: torch.Tensor) -> torch.Tensor:
    """Returns the largest scale, or else 1, since FP8 covers the usual keys and values unscaled."""
    return torch.cat(scales).max() if scales else torch.ones(1, dtype=torch.float32, device="cpu")
