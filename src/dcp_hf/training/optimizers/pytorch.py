"""This module gives access to the state of torch's optimizers, and of their subclasses."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from dcp_hf.catalog import FLOATS
from dcp_hf.errors import Error
from dcp_hf.tensors.local import addressable, writable
from dcp_hf.tensors.pytorch import local_part
from dcp_hf.training.manifest import DTENSORS, FOLDER_NAME, MASTER
from dcp_hf.training.optimizers.base import OptimizerState, ParameterState, algorithm_of
from dcp_hf.training.values import Sharded

# These entries of a group say which parameters it has, or which kernels run on this machine.
_NOT_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
# This one tells Adam from AdamW, which is for the caller's class to say.
_DECOUPLED = "decoupled_weight_decay"


class TorchOptimizers(OptimizerState):
    """A `TorchOptimizers` gives access to one or more `torch.optim.Optimizer`s."""

    def __init__(self, optimizers: Sequence[Any], in_model: Container[int]) -> None:
        super().__init__(in_model)
        self._optimizers = optimizers
        # `ZeroRedundancyOptimizer` keeps this rank's state in another optimizer.
        self._inner = [getattr(each, "optim", each) for each in optimizers]
        self._parameters = [
            (parameter, inner, group)
            for inner in self._inner
            for group in inner.param_groups
            for parameter in group["params"]
        ]
        if any(parameter.is_meta for parameter, _, _ in self._parameters):
            raise Error(
                "The optimizer has parameters on the meta device, so it would not train the model. "
                "Call the model's to_empty first, which replaces them, and then build it."
            )
        groups = (group for inner in self._inner for group in inner.param_groups)
        self._group_numbers = {id(group): number for number, group in enumerate(groups)}
        self._numbers = {id(each[0]): n for n, each in reversed(list(enumerate(self._parameters)))}
        # The loaded steps of each group's parameters, by its id, where the groups count the steps.
        self._steps = defaultdict[int, set[int]](set)

    def states(self) -> Iterator[ParameterState]:
        mapped = (n for n in range(len(self._parameters)) if self._is_mapped(n))
        return (self._split(number)[0] for number in mapped)

    def _is_mapped(self, number: int) -> bool:
        key = id(self._parameters[number][0])
        return key in self._in_model and self._numbers[key] == number

    def _split(self, number: int) -> tuple[ParameterState, dict[Any, Any]]:
        """Returns the state of a parameter that has coordinates, and the rest of it."""
        parameter, optimizer, group = self._parameters[number]
        moments, scalars, rest = {}, {}, {}
        for name, value in optimizer.state.get(parameter, {}).items():
            # Megatron's offloading optimizer lists a tensor as its own master.
            if value is parameter:
                continue
            named = isinstance(name, str) and self._is_mapped(number)
            if named and _is_moment(name, value, parameter):
                moments[name] = local_part(value).detach()
            elif named and _is_scalar(value):
                scalars[name] = value
            else:
                rest[name] = value
        if moments and "step" in group and counts_by_group(optimizer):
            scalars["step"] = int(group["step"])
        elif moments and "step" not in scalars and _is_scalar(group.get("step")):
            scalars["step"] = group["step"]
        elements = range(local_part(parameter).numel())
        algorithm, place = algorithm_of(optimizer), self._group_numbers[id(group)]
        return ParameterState(parameter, elements, algorithm, moments, None, scalars, place), rest

    def prepare(
        self, state: ParameterState, moments: Mapping[str, torch.dtype], scalars: Mapping[str, Any]
    ) -> ParameterState:
        parameter, optimizer, group = self._parameters[self._numbers[id(state.parameter)]]
        old, new = optimizer.state.pop(parameter, {}), {}
        is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
        for name, value in scalars.items():
            if name == "step" and counts_by_group(optimizer):
                self._steps[id(group)].add(int(value))
                continue
            if is_torchs and not isinstance(value, torch.Tensor):
                value = torch.tensor(float(value), dtype=torch.float32, device="cpu")
            on_device = group.get("capturable") or group.get("fused")
            new[name] = value.to(parameter.device) if on_device and is_torchs else value
        for name, dtype in moments.items():
            if name in state.moments:
                new[name] = old[name]
            else:
                # torch's own kernels need moments of the parameter's dtype.
                dtype = parameter.dtype if is_torchs else dtype
                new[name] = torch.empty_like(parameter.detach(), dtype=dtype)
        if new:
            optimizer.state[parameter] = new
        return state._replace(moments={name: local_part(new[name]).detach() for name in moments})

    def settings(self) -> Any:
        return {
            "algorithms": list(map(algorithm_of, self._inner)),
            "groups": [list(map(settings_of, each.param_groups)) for each in self._optimizers],
        }

    def restore_settings(self, saved: Any) -> bool:
        own = self.settings()
        if saved.get("algorithms") != own["algorithms"]:
            return False
        if list(map(len, saved["groups"])) != list(map(len, own["groups"])):
            return False
        # Groups may share a tensor, which can take only one value.
        filled = dict[int, float]()
        for optimizer, groups in zip(self._optimizers, saved["groups"], strict=True):
            for group, settings in zip(optimizer.param_groups, groups, strict=True):
                for name, value in settings_of(settings).items():
                    held = group.get(name)
                    in_place = isinstance(held, torch.Tensor) and all(
                        map(_is_scalar, (held, value))
                    )
                    if in_place and filled.setdefault(id(held), float(value)) == float(value):
                        # A CUDA graph or a compiled step has the address of this tensor.
                        with writable(held):
                            held.fill_(value)
                    elif name != _DECOUPLED:
                        group[name] = value
        return True

    def own_state(self) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for number in range(len(self._parameters)):
            for name, value in self._split(number)[1].items():
                own.setdefault(name, {})[number] = value, self._form(number)
        # Some optimizers keep state that belongs to no parameter.
        for number, optimizer in enumerate(self._optimizers):
            for name, value in optimizer.state.items():
                if isinstance(name, str):
                    own.setdefault(name, {})[-1 - number] = value, None
        return own

    def _form(self, number: int) -> list[Any]:
        """Returns what a parameter must have in common with one whose state it takes."""
        parameter, optimizer, _ = self._parameters[number]
        placements = str(getattr(parameter, "placements", ""))
        return [algorithm_of(optimizer), len(self._parameters), list(parameter.shape), placements]

    def fits_own_state(self, saved: dict[str, Any]) -> bool:
        return all(
            -len(self._optimizers) <= number < len(self._parameters)
            and (number < 0 or form == self._form(number))
            for entries in saved.values()
            for number, (_, form) in entries.items()
        )

    def allocator(self) -> Callable[[Sharded], torch.Tensor]:
        def allocate(stored: Sharded) -> torch.Tensor:
            # The name ends with the parameter's number, and the place of the value in its pair.
            number = int(stored.name.split("/")[-2])
            parameter = self._parameters[number][0].detach()
            if list(parameter.shape) == stored.shape:
                return torch.empty_like(parameter, dtype=stored.dtype)
            placements = [Replicate() if dim is None else Shard(dim) for dim in stored.dims]
            mesh = parameter.device_mesh
            return dtensor.empty(
                *stored.shape, dtype=stored.dtype, device_mesh=mesh, placements=placements
            )

        return allocate

    def restore_own_state(self, saved: dict[str, Any]) -> None:
        # A live run may go back to before a parameter's first gradient.
        for parameter, optimizer, _ in self._parameters:
            if id(parameter) not in self._in_model:
                optimizer.state.pop(parameter, None)
        for name, entries in saved.items():
            for number, (value, _) in entries.items():
                if number < 0:
                    self._optimizers[-1 - number].state[name] = value
                else:
                    parameter, optimizer, _ = self._parameters[number]
                    optimizer.state[parameter][name] = value

    def finish_load(self) -> bool:
        mapped = (each[1:] for n, each in enumerate(self._parameters) if self._is_mapped(n))
        for optimizer, group in {id(each[1]): each for each in mapped}.values():
            if counts_by_group(optimizer):
                set_step(optimizer, group, max(self._steps[id(group)], default=0))
        # `load_state_dict` ends with these, which may give the moments another dtype.
        for optimizer in self._optimizers:
            for hook in optimizer._optimizer_load_state_dict_post_hooks.values():
                hook(optimizer)
        return all(len(steps) <= 1 for steps in self._steps.values())


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the hyperparameters of a parameter group."""
    return {name: value for name, value in group.items() if name not in _NOT_SETTINGS}


def counts_by_group(optimizer: object) -> bool:
    """Returns whether it is Apex's or Transformer Engine's Adam, whose groups count the steps."""
    return any(kind.__name__ == "FusedAdam" for kind in type(optimizer).__mro__)


def set_step(optimizer: object, group: dict[str, Any], step: int) -> None:
    """Sets the count of a group that has parameters, in an optimizer that `counts_by_group`."""
    group["step"] = step
    if getattr(optimizer, "capturable", False):
        group["step"] = torch.tensor([step], dtype=torch.int, device=group["params"][0].device)


def _is_moment(name: str, value: object, parameter: torch.Tensor) -> bool:
    """Returns whether a value has an element for each of the parameter's, laid out alike."""
    if name in ("step", MASTER, DTENSORS) or not FOLDER_NAME.fullmatch(name):
        return False
    if not isinstance(value, torch.Tensor) or value.shape != parameter.shape:
        return False
    if getattr(value, "placements", None) != getattr(parameter, "placements", None):
        return False
    local, weight = local_part(value), local_part(parameter)
    alike = (local.is_contiguous() and weight.is_contiguous()) or local.stride() == weight.stride()
    return local.dtype in FLOATS and addressable(local) and local.layout == torch.strided and alike


def _is_scalar(value: object) -> bool:
    if isinstance(value, torch.Tensor) and not isinstance(value, DTensor):
        return value.dim() == 0 and not value.is_complex()
    return type(value) in (int, float)
