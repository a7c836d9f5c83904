"""This module handles a live vLLM model: its aliases, its per-tensor FP8 and its rank."""

import re
import sys
from dataclasses import dataclass
from typing import Any

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error
from dcp_hf.layouts.options import size
from dcp_hf.layouts.transformers.layout import unwrapped
from dcp_hf.layouts.vllm.matrices import cache_scale, input_scales, matrices_of
from dcp_hf.layouts.vllm.options import VllmOptions
from dcp_hf.layouts.vllm.tensors import EXPERTS, VllmRank
from dcp_hf.pieces import Expr
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.weights import FP8
from dcp_hf.tensors.local import LocalTensor
from dcp_hf.tensors.pytorch import from_box

# vLLM's wrappers hold modules that the layer also holds itself. Releases differ in which.
_ALIASES = [
    (re.compile(pattern), name)
    for pattern, name in (
        (r"\.base_layer\.", "."),
        (r"\.self_attn\.(?:mla_attn\.)+", ".self_attn."),
        (r"\.mlp\.experts\.(?:runner\.)?_?shared_experts\.(?:_layer\.)?", ".mlp.shared_experts."),
        (r"\.mlp\.experts\.(?:runner\.)?_?gate\.", ".mlp.gate."),
        (r"\.mlp\.experts\.(?:\w+\.)?(?=e_score_correction_bias$)", ".mlp.gate."),
        (r"\.mlp\.experts\.(?=w(?:13|2)_\w+$)", f".{EXPERTS}"),
    )
]
_BUFFER = re.compile(r"\.(?:_(?:q|k|v|prob)_scale|cos_sin_cache|inv_freq|_?expert_ma(?:p|sk))$")
_CACHE_SCALE = re.compile(r"\.layers\.([0-9]{1,9})\.self_attn\.(?:attn\.)?(q|k|v|prob)_scale$")


@dataclass(frozen=True)
class LiveVllmOptions(VllmOptions):
    """A live model also has a data-parallel size, over which its experts are spread."""

    dp: int = size("dp")

    @property
    def replicas(self) -> int:
        return self.dp


class LiveVllmRank(VllmRank):
    """This class matches a rank's declared tensors with those of a running vLLM model."""

    options_class, axes = LiveVllmOptions, ("tp_rank", "pp_rank", "dp_rank")

    @staticmethod
    def tensor_name(key: str) -> str | None:
        key = unwrapped(key)
        for pattern, name in _ALIASES:
            key = pattern.sub(name, key)
        return None if _BUFFER.search(key) else key

    def regroup(
        self, local_tensors: list[LocalTensor], catalog: Catalog
    ) -> tuple[list[LocalTensor], dict[str, Expr]]:
        """Makes a local tensor of each matrix that has a scale of its own, and of each such scale.

        A save takes the scales of activations from its source, and not from the model.
        """
        named = {local.label: local for local in local_tensors}
        result, parts = list[LocalTensor](), dict[str, Expr]()
        loaded = catalog if isinstance(catalog, DequantizedCatalog) else None
        replaced = set[str]()
        for name, weight in self.tensors.items():
            if name not in named or named[name].tensor.dtype not in FP8:
                continue
            scale, inputs = name + "_scale", name.removesuffix("weight") + "input_scale"
            _check_unprocessed(named[name], named.get(scale), weight)
            if scale in named:
                replaced.update((name, scale, inputs))
                result += _matrices(named[name], named[scale], weight, parts)
                if loaded and inputs in named:
                    stored = input_scales(name, matrices_of(weight))
                    result += _activations(named[inputs], stored, loaded)
        for local in local_tensors:
            if not (cached := _CACHE_SCALE.search(local.label)):
                result += [] if local.label in replaced else [local]
            elif loaded and (
                scale_name := cache_scale(
                    self.architecture, int(cached[1]), cached[2], loaded.extras
                )
            ):
                result += _activations(local, [scale_name], loaded)
        return result, parts


def current_rank() -> dict[str, Any]:
    """Returns the arguments of `rank_layout` for the vLLM worker that this process is."""
    state, configs = (
        sys.modules.get(f"vllm.{m}") for m in ("distributed.parallel_state", "config")
    )
    config = configs.get_current_vllm_config_or_none() if state and configs else None
    if not (state and config and state.model_parallel_is_initialized()):
        raise Error(
            'layout="vllm" is for a vLLM worker, within vllm.config.set_current_vllm_config('
            'vllm_config). Elsewhere, name the rank: dcp_hf.rank_layout("vllm", tp=..., ...).'
        )
    parallel = config.parallel_config
    expert_parallel = parallel.enable_expert_parallel
    for setting, asked in (
        ("enable_eplb", parallel.enable_eplb),
        (
            "expert_placement_strategy",
            expert_parallel and parallel.expert_placement_strategy != "linear",
        ),
        ("prefill_context_parallel_size", parallel.prefill_context_parallel_size > 1),
    ):
        if asked:
            raise Error(
                f"With {setting}, vLLM places experts in a way that this layout does not follow: "
                "leave it out, or give the model's load_weights whole tensors."
            )
    arguments: dict[str, Any] = {}
    for axis in ("tp", "pp", "dp"):
        group = getattr(state, f"get_{axis}_group")()
        arguments |= {axis: group.world_size, f"{axis}_rank": group.rank_in_group}
    counts = sys.modules["vllm.envs"].VLLM_PP_LAYER_PARTITION if arguments["pp"] > 1 else None
    towers = config.model_config and config.model_config.multimodal_config
    return arguments | {
        "ep": arguments["tp"] * arguments["dp"] if expert_parallel else 1,
        "stage_layers": tuple(map(int, counts.split(","))) if counts else (),
        "whole_tower": bool(towers and towers.mm_encoder_tp_mode == "data"),
    }


def _check_unprocessed(qdata: LocalTensor, scale: LocalTensor | None, weight: Expr) -> None:
    """Raises if vLLM has repacked an FP8 weight, which a square one's shape would not show."""
    if qdata.tensor.stride(-1) != 1 or (
        scale and (scale.tensor.numel() != len(matrices_of(weight)) or scale.tensor.dim() == 0)
    ):
        raise Error(
            f"{qdata.label} is not FP8 as vLLM's load_weights leaves it, by block or with a scale "
            "for each fused part. Use the model before process_weights_after_loading."
        )


def _matrices(
    qdata: LocalTensor, scale: LocalTensor, weight: Expr, parts: dict[str, Expr]
) -> list[LocalTensor]:
    """Returns a fused weight's matrices and scales as local tensors, and adds them to `parts`.

    Each is a box of a whole matrix, so that the ranks which share a matrix agree on its scale.
    """
    local_tensors, rows = [], qdata.tensor.detach().view(-1, weight.shape[-1])
    scales = scale.tensor.detach().view(-1, 1, 1)
    for index, matrix in enumerate(matrices_of(weight)):
        name = f"{qdata.label}[{index}].weight"
        whole = parts[name] = matrix.within(matrix.source)
        values = rows.narrow(0, matrix.offset // rows.shape[1], len(matrix.rows))
        local_tensors.append(
            from_box(name, values, whole.shape, (matrix.rows[0], matrix.columns[0]))
        )
        local_tensors.append(from_box(name + "_scale", scales[index], (1, 1), (0, 0)))
    return local_tensors


def _activations(
    local: LocalTensor, stored: list[str], catalog: DequantizedCatalog
) -> list[LocalTensor]:
    """Returns a local tensor for each element of a vector of scales, under its stored name.

    A scale that the checkpoint lacks is then reported as missing.
    """
    if local.tensor.numel() != len(stored):
        return [local]
    local_tensors = []
    for element, name in zip(local.tensor.detach().view(-1), stored, strict=True):
        dims = len(catalog.stored.info(name).shape) if name in catalog.extras else 0
        local_tensors.append(from_box(name, element.view((1,) * dims), (1,) * dims, (0,) * dims))
    return local_tensors
