"""megatron-core models as DCP state dicts."""

from collections.abc import Sequence

import torch

from dcp_hf.layouts.megatron import leaves

__all__ = ["state_dict"]


def state_dict(model: torch.nn.Module | Sequence[torch.nn.Module]) -> dict[str, torch.Tensor]:
    """This rank's weights, ready for `dcp.load` with an `HFReader` and no planner.

        dcp.load(dcp_hf.megatron.state_dict(model), storage_reader=HFReader(path))

    `model` is a `GPTModel` or a list of virtual-pipeline chunks, wrapped (DDP, `Float16Module`) or
    not. The load is in place: do not call `load_state_dict` afterwards.

    Keys are Megatron's, with global layer and expert numbers. Values stand for shards and hold no
    data. They find their parameters at each load, so the dict outlives `to` and `to_empty`.
    """
    return leaves.leaves_of(model)
