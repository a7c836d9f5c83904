"""This module declares the files of vLLM's `sharded_state` load format."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import product

import torch

from dcp_hf.errors import Error, listing
from dcp_hf.layouts.framework import (
    ComputedEntry,
    ConversionSource,
    CopiedEntry,
    FileEntries,
    Framework,
    FrameworkFile,
    json_document,
    size_of,
)
from dcp_hf.layouts.rank import RankCoordinates
from dcp_hf.layouts.vllm.matrices import cache_scale
from dcp_hf.layouts.vllm.options import VllmOptions
from dcp_hf.layouts.vllm.scales import DEQUANTIZE, VllmFp8
from dcp_hf.layouts.vllm.tensors import VllmRank

# If a tensor has several names in the model, vLLM's files use the first in alphabetical order.
_FIRST_NAMES = {
    r"\.mlp\.gate\.": ".mlp.experts.gate.",
    r"\.mlp\.shared_experts\.": ".mlp.experts._shared_experts._layer.",
}
_FIRST_LATENT_NAMES = {r"\.self_attn\.(?=o_proj|q_)": ".self_attn.mla_attn."}
_CACHE_SCALE_KINDS = ("q", "k", "v", "prob")
# vLLM does not read this file. It has the scales that only a conversion back needs.
_EXTRA_FILE = "dcp_hf_input_scales.safetensors"
_EXTRA_SCALE = re.compile(r"\.experts\.[0-9]+\.up_proj\.input_scale$")


class Vllm(Framework):
    """This framework has one or more safetensors files for each tensor and
    pipeline-parallel rank.
    """

    name, options_class = "vllm", VllmOptions
    options: VllmOptions

    def __init__(self, source: ConversionSource, options: VllmOptions) -> None:
        super().__init__(source, options)
        self._fp8 = VllmFp8(source) if source.quantized else None
        self._latent = "kv_up" in source.family.roles
        self._parts = lru_cache(maxsize=1)(self._split)

    def files(self) -> Sequence[FrameworkFile]:
        files = []
        for stage, rank in product(range(self.options.pp), range(self.options.tp)):
            stem = f"model-pp-{stage}-tp-{rank}" if self.options.pp > 1 else f"model-rank-{rank}"
            coordinates = RankCoordinates(rank, stage)
            for part in range(len(self._parts(coordinates))):
                tensors = partial(self._part, coordinates, part)
                files.append(FrameworkFile(f"{stem}-part-{part}.safetensors", tensors))
        if extra := self._extra_scales():
            files.append(
                FrameworkFile(_EXTRA_FILE, lambda: {n: self.source.as_stored(n) for n in extra})
            )
        return files

    def documents(self) -> dict[str, bytes]:
        return {
            self.commit_marker: json_document(self.source.config(quantized=self.source.quantized))
        }

    def next_part(self, file: str) -> str | None:
        match = re.fullmatch(r"(.*-part-)([0-9]+)(\.safetensors)", file)
        return f"{match[1]}{int(match[2]) + 1}{match[3]}" if match else None

    def _part(self, coordinates: RankCoordinates, part: int) -> FileEntries:
        return self._parts(coordinates)[part]

    def _split(self, coordinates: RankCoordinates) -> list[FileEntries]:
        """Divides a rank's tensors into files of at most the shard size."""
        parts: list[dict[str, CopiedEntry | ComputedEntry]] = [{}]
        used = 0
        for name, tensor in self._tensors(
            VllmRank(self.source.architecture, self.options, coordinates)
        ):
            if parts[-1] and used + size_of(tensor) > self.source.shard_size:
                parts.append({})
                used = 0
            for pattern, first in (
                _FIRST_NAMES | (_FIRST_LATENT_NAMES if self._latent else {})
            ).items():
                name = re.sub(pattern, first, name)
            parts[-1][name] = tensor
            used += size_of(tensor)
        return list(parts)

    def _tensors(self, rank: VllmRank) -> Iterator[tuple[str, CopiedEntry | ComputedEntry]]:
        """Yields all that a rank's files hold, which is its parameters and their scales."""
        source, tensors = self.source, dict(rank.tensors)
        embedding, head = f"{rank.top}model.embed_tokens.weight", f"{rank.top}lm_head.weight"
        if source.architecture.tied and head in tensors:
            if self._latent:
                raise Error("config.json ties the head, which vLLM's DeepSeek cannot: untie it.")
            tensors[head] = tensors.pop(embedding)
        for name, expr in tensors.items():
            if self._fp8 and any(
                stored.name in source.catalog.quantized_weights for stored in expr.sources()
            ):
                if name in (embedding, head) or (self._latent and ".mlp.gate." in name):
                    raise Error(f"vLLM does not take {name} in FP8. {DEQUANTIZE}")
                yield from self._fp8.tensors(name, expr)
            else:
                yield name, source.entry(expr, torch.float32 if "e_score" in name else None)
        for layer in rank.layers:
            module = "mla_attn.mla_attn" if self._latent else "attn"
            for name, tensor in self._cache_scales(layer):
                yield f"{rank.top}model.layers.{layer}.self_attn.{module}.{name}", tensor

    def _cache_scales(self, layer: int) -> Iterator[tuple[str, CopiedEntry | ComputedEntry]]:
        """Yields a layer's attention scales, which vLLM's state has whether they are used or not.

        A scale of -1 says that the checkpoint gives none.
        """
        source = self.source
        for kind in _CACHE_SCALE_KINDS:
            yield f"_{kind}_scale", ComputedEntry.constant(torch.ones((), dtype=torch.float32))
            if self._fp8 and not self._latent:
                if stored := cache_scale(source.architecture, layer, kind, source.catalog.extras):
                    scale = self._fp8.vector([stored])
                    yield f"{kind}_scale", scale._replace(expr=scale.expr.select(0, 0))
                else:
                    yield (
                        f"{kind}_scale",
                        ComputedEntry.constant(torch.tensor(-1.0, dtype=self._dtype)),
                    )

    @cached_property
    def _dtype(self) -> torch.dtype:
        return self.source.entry(self.source.architecture.tensor("embedding")).dtype

    def _extra_scales(self) -> list[str]:
        """Returns the input scales that only a conversion back needs.

        It raises if the files would lose any other scale of activations.
        """
        if not self._fp8:
            return []
        architecture, extras = self.source.architecture, self.source.catalog.extras
        layers = range(0 if self._latent else architecture.sizes.layers)
        placed = {
            cache_scale(architecture, n, kind, extras)
            for n in layers
            for kind in _CACHE_SCALE_KINDS
        }
        wanted = sorted(name for name in extras - placed if not architecture.optional(name))
        if lost := [n for n in wanted if not (self._fp8.static and n.endswith(".input_scale"))]:
            raise Error(listing(f"vLLM's files have no place for these. {DEQUANTIZE}", lost))
        return list(filter(_EXTRA_SCALE.search, wanted))
