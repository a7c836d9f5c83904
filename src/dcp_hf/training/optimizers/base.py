"""This module defines what a save and a load need from an optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from dcp_hf.training.values import Sharded

# The optimizers whose state is Adam's: `exp_avg`, `exp_avg_sq` and `step`.
ADAM = "Adam"
_ALGORITHMS = dict.fromkeys(("Adam", "AdamW", "FusedAdam"), ADAM) | {"FusedSGD": "SGD"}


class ParameterState(NamedTuple):
    """A `ParameterState` is what this rank's optimizer keeps for one parameter of the model."""

    parameter: torch.Tensor
    # The elements of the parameter's local memory that the tensors below stand for. The range is
    # empty if other ranks have them all.
    elements: range
    # The result of `algorithm_of`, or "" if only the ranks that have elements know it.
    algorithm: str
    # Each tensor is the optimizer's own memory, and is dense. It has an element for each of
    # `elements`, in the same order in memory.
    moments: dict[str, torch.Tensor]
    master: torch.Tensor | None
    # Numbers such as `step`, as Python's or as tensors without dimensions.
    scalars: dict[str, Any]
    # The number of its parameter group, where `settings` tell the groups apart only by their order.
    group: int | None = None


class OptimizerState(ABC):
    """An `OptimizerState` gives access to the optimizers under one key of the caller's dict.

    Args:
        in_model: The ids of the model's parameters. Only their state has Hugging Face coordinates.
    """

    def __init__(self, in_model: Container[int]) -> None:
        self._in_model = in_model

    @abstractmethod
    def states(self) -> Iterator[ParameterState]:
        """Yields the state of each of the model's parameters that the optimizers update.

        The moments are absent if an optimizer has yet to make them.
        """

    @abstractmethod
    def prepare(
        self, state: ParameterState, moments: Mapping[str, torch.dtype], scalars: Mapping[str, Any]
    ) -> ParameterState:
        """Gives a parameter these scalars, and returns its state with memory for these moments.

        Without moments and scalars, the parameter goes back to having taken no step.

        Args:
            moments: The stored dtype of each moment.
        """

    @abstractmethod
    def settings(self) -> Any:
        """Returns the hyperparameters and the loss scale, as plain data."""

    @abstractmethod
    def restore_settings(self, saved: Any) -> bool:
        """Takes any optimizer's `settings` if they fit this one, and returns whether they did."""

    def own_state(self) -> dict[str, Any]:
        """Returns the state that `states` leaves out, as plain data by the names that it has."""
        return {}

    def fits_own_state(self, saved: dict[str, Any]) -> bool:
        """Returns whether an `own_state` is for parameters like this optimizer's."""
        return False

    def allocator(self) -> Callable[[Sharded], torch.Tensor] | None:
        """Returns a function that makes the DTensors of an `own_state`, if it can have any."""
        return None

    def restore_own_state(self, saved: dict[str, Any]) -> None:  # noqa: B027
        """Takes an `own_state` that fits."""

    def finish_load(self) -> bool:
        """Updates whatever is derived from the tensors of `prepare`, once they are filled.

        It returns False if parameters that share a step count were given different ones. They then
        have the largest.
        """
        return True


def algorithm_of(optimizer: object) -> str:
    """Returns a name that is equal for optimizers which can go on from each other's state."""
    # Megatron's offloading optimizer runs one algorithm, in several optimizers.
    runs = getattr(optimizer, "cpu_optimizer_cls", type(optimizer))
    names = [kind.__name__ for kind in runs.__mro__]
    return next((_ALGORITHMS[name] for name in names if name in _ALGORITHMS), names[0])
