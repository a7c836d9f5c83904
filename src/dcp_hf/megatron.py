"""This module gives a megatron-core model's settings from a checkpoint, and its state dict."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from dcp_hf.catalog import Listed
from dcp_hf.dcp.reader import HFReader
from dcp_hf.errors import Error
from dcp_hf.layouts.megatron.settings.build import build_config
from dcp_hf.state_dict import megatron
from dcp_hf.storage.folder import NoWeights

__all__ = ["config", "state_dict"]


def config(
    path: object, *, strict: bool = True, **parallel_sizes: Any
) -> tuple[Any, dict[str, Any]]:
    """Returns the `TransformerConfig` and the `GPTModel` arguments for a checkpoint.

        config, arguments = dcp_hf.megatron.config("Qwen/Qwen3-30B-A3B", tp=2, ep=8)
        model = GPTModel(config, get_gpt_decoder_block_spec(config, True), **arguments)

    For a model whose layers are not pairs of attention and an MLP, such as Nemotron-H, they are the
    arguments of `HybridModel`, or of `MambaModel` in a megatron-core that lacks it.

    Args:
        path: As for `HFReader`; or an `HFReader`, whose `config` is followed; or the config as a
            dict or as transformers'.
        strict: Whether it is an error, and not a warning, that stock megatron-core would compute
            something else than the checkpoint's model does. Where that happens only in long
            sequences, `max_sequence_length` is cut to the longest that is computed alike.
        parallel_sizes: `tp`, `pp`, `vpp`, `ep`, `etp` and `cp`, and any field of
            `TransformerConfig`, which then replaces what the checkpoint gives.
    """
    if isinstance(path, str | os.PathLike):
        path = HFReader(path)
    checkpoint = None
    if isinstance(path, HFReader):
        checkpoint = path._open()
        path = checkpoint.config
    elif hasattr(path, "to_json_string"):
        path = json.loads(path.to_json_string(use_diff=False))
    if not isinstance(path, Mapping) or "model_type" not in path:
        raise Error("Expected a checkpoint whose config.json has a model_type, or such a config.")
    if checkpoint:
        # A folder may hold a config alone, to train from scratch.
        with suppress(NoWeights):
            return build_config(checkpoint, parallel_sizes, strict=strict)
    return build_config(Listed({}, path), parallel_sizes, strict=strict)


def state_dict(model: torch.nn.Module | Sequence[torch.nn.Module]) -> dict[str, torch.Tensor]:
    """Returns this rank's weights, ready for `dcp.load` with an `HFReader` and no planner.

        dcp.load(dcp_hf.megatron.state_dict(model), storage_reader=HFReader(path))

    `model` is a `GPTModel` or a list of virtual-pipeline chunks, wrapped (DDP, `Float16Module`) or
    not. The load is in place: do not call `load_state_dict` afterwards.

    Keys are Megatron's, with global layer and expert numbers. Values stand for shards and hold no
    data. They find their parameters at each load, so the dict outlives `to` and `to_empty`.
    """
    return megatron.weights_of(model)
