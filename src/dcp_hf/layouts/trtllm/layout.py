"""This module declares the files of a TensorRT-LLM checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from dcp_hf.catalog import dtype_name
from dcp_hf.errors import Error
from dcp_hf.families import Place
from dcp_hf.layouts.framework import (
    ComputedEntry,
    ConversionSource,
    CopiedEntry,
    FileEntries,
    Framework,
    FrameworkFile,
    json_document,
    shard,
)
from dcp_hf.layouts.trtllm import floats, integers
from dcp_hf.layouts.trtllm.algorithms import (
    AWQ,
    AWQ_FP8,
    AWQS,
    FP8,
    NVFP4,
    ROWWISE,
    SMOOTH_QUANT,
    QuantAlgorithm,
)
from dcp_hf.layouts.trtllm.config import check_model, is_gemma, model_config
from dcp_hf.layouts.trtllm.kv_cache import KvCache
from dcp_hf.layouts.trtllm.modules import experts_of, has_shared_expert, layer_prefix, module_groups
from dcp_hf.layouts.trtllm.options import EMBEDDING_DIMS, TrtllmOptions
from dcp_hf.layouts.trtllm.qdata import assembled
from dcp_hf.layouts.trtllm.quantization import QuantizationSettings
from dcp_hf.layouts.trtllm.sharding import (
    LinearShard,
    TensorParallelSplit,
    WeightBox,
    padded_box,
    rounded_up,
)
from dcp_hf.pieces import Expr
from dcp_hf.quant.schemes.editing import with_dynamic_inputs, with_float_cache

_FLOATS = {FP8: floats.fp8, ROWWISE: floats.rowwise, NVFP4: floats.nvfp4}
_INTEGERS = {AWQ: integers.awq, AWQ_FP8: integers.awq_fp8, SMOOTH_QUANT: integers.smooth_quant}
_NORMS = {"input_layernorm": "attention_norm", "post_layernorm": "mlp_norm"}
_GEMMA_NORMS = _NORMS | {
    "post_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "mlp_norm",
    "post_feedforward_layernorm": "post_mlp_norm",
}
_HEAD_NORMS = {"attention.q_layernorm": "q_norm", "attention.k_layernorm": "k_norm"}


class Trtllm(Framework):
    """This framework has a file for each stage and tensor-parallel rank.

    Ranks that differ only in their context-parallel index read the same file.
    """

    name, options_class = "trtllm", TrtllmOptions
    options: TrtllmOptions

    def __init__(self, source: ConversionSource, options: TrtllmOptions) -> None:
        if is_gemma(source) and options.tp > 1 and not options.split_embedding:
            # TensorRT-LLM splits Gemma's embedding whatever the config says.
            options = replace(options, split_embedding="vocab")
        super().__init__(source, options)
        check_model(source, options)
        if options.share_embedding and not source.architecture.tied:
            raise Error("This model does not tie its head: leave share_embedding out.")
        source.catalog.prefetch_headers(source.catalog.names)
        self._quantization, self._cache = (
            QuantizationSettings(source, options),
            KvCache(source, options.kv_cache),
        )
        self._split = TensorParallelSplit(source, options, self._quantization.multiple)
        self._dtype = self._choose_dtype()
        self._config = model_config(source, self._split.widths)
        if options.exclude and not self._quantization.algorithms:
            # The manifest records these, and a conversion back finds nothing left to exclude.
            cache = self._cache.algorithm.lower() if self._cache.algorithm else options.kv_cache
            self.options = replace(options, exclude=(), weight_only=None, kv_cache=cache)

    def files(self) -> Sequence[FrameworkFile]:
        tp, stages = self.options.tp, self.options.stages(self.source.sizes.layers)
        return [
            FrameworkFile(
                f"rank{stage * tp + rank}.safetensors", partial(self._tensors, layers, rank)
            )
            for stage, layers in enumerate(stages)
            for rank in range(tp)
        ]

    def documents(self) -> dict[str, bytes]:
        options, settings = self.options, self._quantization
        quantization = settings.quantization() | {"kv_cache_quant_algo": self._cache.algorithm}
        config: dict[str, Any] = self._config | {
            "dtype": dtype_name(self._dtype),
            "use_parallel_embedding": options.split_embedding is not None,
            "embedding_sharding_dim": EMBEDDING_DIMS[options.split_embedding or "vocab"],
            "share_embedding_table": options.share_embedding,
            "mapping": {
                "world_size": options.tp * options.pp * options.cp,
                "tp_size": options.tp,
                "pp_size": options.pp,
                "cp_size": options.cp,
                "moe_tp_size": options.moe_tp,
                "moe_ep_size": options.moe_ep,
            },
            "quantization": quantization,
        }
        documents = {self.commit_marker: json_document(config)}
        if settings.mixed:
            layers = {"quantized_layers": settings.quantized_layers()}
            documents["quant_cfg.json"] = json_document(quantization | layers)
        return documents

    def dequantized(self) -> list[str]:
        return self._quantization.dequantized()

    def restated(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        if QuantAlgorithm(ROWWISE) in self._quantization.algorithms:
            settings = with_dynamic_inputs(settings)
        return dict(settings) if self._cache.calibrated else with_float_cache(settings)

    def _choose_dtype(self) -> torch.dtype:
        """Returns the engine's one floating-point dtype. Its integer kernels compute in 16 bits."""
        source = self.source
        dtype = source.entry(source.architecture.tensor("o", Place(layer=0))).dtype
        if dtype == torch.float32 and any(
            each.name in AWQS for each in self._quantization.algorithms
        ):
            return torch.float16
        allowed = [torch.float16, torch.bfloat16, *[torch.float32] * (not self.options.weight_only)]
        if dtype not in allowed:
            raise Error(
                f"TensorRT-LLM cannot compute this checkpoint in {dtype_name(dtype)}: give the "
                "dtype float16 or bfloat16."
            )
        return dtype

    def _tensors(self, layers: range, rank: int) -> FileEntries:
        """Returns the entries of the file of one rank, whose stage has `layers`."""
        options, tensor = self.options, self.source.architecture.tensor
        vocab = rounded_up(self.source.sizes.vocab, options.tp)
        tensors: dict[str, CopiedEntry | ComputedEntry] = {}
        if layers.start == 0:
            embedding = (
                tensor("embedding").padded(vocab) if options.by_vocab else tensor("embedding")
            )
            if options.split_embedding:
                dim = EMBEDDING_DIMS[options.split_embedding]
                embedding = shard(embedding, dim, options.tp, rank)
            tensors["transformer.vocab_embedding.weight"] = CopiedEntry(embedding, self._dtype)
        if layers.stop == self.source.sizes.layers:
            tensors["transformer.ln_f.weight"] = self._unsharded("final_norm", Place())
            if not options.share_embedding:
                head = shard(tensor("head").padded(vocab), 0, options.tp, rank)
                tensors["lm_head.weight"] = CopiedEntry(head, self._dtype)
        for index, layer in enumerate(layers):
            tensors |= {
                layer_prefix(index) + n: entry for n, entry in self._layer(layer, rank).items()
            }
        return tensors

    def _layer(self, layer: int, rank: int) -> FileEntries:
        """Returns a rank's entries for one layer, by their names within it."""
        source, place = self.source, Place(layer=layer)
        unsharded = dict(_GEMMA_NORMS if is_gemma(source) else _NORMS)
        unsharded |= _HEAD_NORMS if "q_norm" in source.family.attention(source.sizes, layer) else {}
        unsharded |= (
            {"mlp.shared_expert_gate": "shared_router"} if has_shared_expert(source) else {}
        )
        tensors: dict[str, CopiedEntry | ComputedEntry] = {
            f"{name}.weight": self._unsharded(role, place) for name, role in unsharded.items()
        }
        if experts_of(source):
            router = source.architecture.tensor("router", place)
            tensors["mlp.router.weight"] = CopiedEntry(router, torch.float32)
        if self._cache.algorithm:
            tensors["attention.kv_cache_scaling_factor"] = self._cache.scale(layer)
        for group in module_groups(source):
            for module in group:
                linear = self._split.linear(module, layer, rank)
                entries = self._linear(linear, self._quantization.layers[layer][module.name])
                tensors |= {f"{module.name}.{name}": entry for name, entry in entries.items()}
        return tensors

    def _unsharded(self, role: str, place: Place) -> CopiedEntry:
        """Returns the entry of a whole weight. The engine has no zero-centered norms."""
        shift = float(role.endswith("_norm") and self.source.family.centred(role))
        return CopiedEntry(self.source.architecture.tensor(role, place), self._dtype, shift)

    def _linear(self, linear: LinearShard, algorithm: QuantAlgorithm | None) -> FileEntries:
        """Returns the entries of one linear module, by their names within it."""
        source, tensor = self.source, self.source.architecture.tensor

        def weight(part: WeightBox) -> Expr:
            return padded_box(tensor(part.role, part.place), (part.rows, part.columns))

        def bias(part: WeightBox) -> Expr:
            return padded_box(tensor(part.role, part.place._replace(param="bias")), (part.rows,))

        tensors: dict[str, CopiedEntry | ComputedEntry] = {}
        if linear.module.roles[0] in source.family.biased(source.sizes):
            tensors["bias"] = CopiedEntry(assembled(linear, bias), self._dtype)
        if algorithm:
            self._check_sizes(linear, algorithm)
            if declare := _INTEGERS.get(algorithm.name):
                return {**tensors, **declare(source, linear, self._quantization, self._dtype)}
            if algorithm.name in _FLOATS:
                return {**tensors, **_FLOATS[algorithm.name](source, linear)}
        # W8A16 and W4A16 are in an order that depends on the GPU, so the loader makes them.
        return tensors | {"weight": CopiedEntry(assembled(linear, weight), self._dtype)}

    def _check_sizes(self, linear: LinearShard, algorithm: QuantAlgorithm) -> None:
        """Raises if a shard's sizes are not the multiples that the algorithm's kernels need.

        The module would pad itself, and then fit neither these weights nor its neighbors.
        """
        module, hidden = linear.module, self.source.sizes.hidden
        tp = 1 if module.routed or algorithm.multiple == 1 else self.options.tp
        features = linear.columns if module.dim else linear.rows
        if features % algorithm.multiple or hidden % (algorithm.multiple * tp):
            raise Error(
                f"{algorithm.name} needs a rank's {features} features of {module.name} to be a "
                f"multiple of {algorithm.multiple}, and the hidden size {hidden} of "
                f"{algorithm.multiple * tp}: choose another tp, or exclude the module."
            )
