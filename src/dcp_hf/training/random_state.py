"""This module reads and sets the states of the generators that a training step may draw from."""

import random
import sys
from typing import Any

import numpy as np
import torch

_MEGATRON = "megatron.core.tensor_parallel.random"


def get_random_state() -> dict[str, Any]:
    """Returns the states of Python's, numpy's, torch's and megatron-core's global generators."""
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "cpu": torch.get_rng_state(),
    }
    if device := _device():
        state[device.type] = torch.get_device_module(device).get_rng_state()
    if tracker := _megatron_tracker():
        # For CUDA graphs, the tracker holds generators in place of their states.
        state["megatron"] = {
            name: each.get_state() if isinstance(each, torch.Generator) else each
            for name, each in tracker.get_states().items()
        }
    return state


def set_random_state(state: dict[str, Any]) -> None:
    """Sets those of the generators that this process has too."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if (device := _device()) and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type])
    if (tracker := _megatron_tracker()) and "megatron" in state:
        states = dict(tracker.get_states())
        for name, saved in state["megatron"].items():
            present = states.get(name)
            is_generator = isinstance(present, torch.Generator)
            states[name] = (
                present.set_state(saved) if present is not None and is_generator else saved
            )
        tracker.set_states(states)


def _device() -> torch.device | None:
    """Returns the accelerator if this process uses it. Asking for its state would initialize it."""
    device = torch.accelerator.current_accelerator(check_available=True)
    in_use = device and getattr(torch.get_device_module(device), "is_initialized", bool)()
    return device if in_use else None


def _megatron_tracker() -> Any:
    """Returns the tracker of megatron-core's generators, without making one."""
    return getattr(sys.modules.get(_MEGATRON), "_CUDA_RNG_STATE_TRACKER", None)
