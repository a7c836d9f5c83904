"""This module finds the state dict, the parameters and the adapter of a run's model."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch

from dcp_hf.errors import Error, listing
from dcp_hf.layouts.megatron.model import chunks_of
from dcp_hf.layouts.transformers.live import is_megatron_model, stages_of, transformers_models
from dcp_hf.lora.model_adapters import ModelAdapters
from dcp_hf.lora.wrappers import has_adapted_layers, is_peft
from dcp_hf.state_dict.megatron import finish_gathering, weights_of
from dcp_hf.state_dict.values import Path, Resolved, Resolver, is_megatron
from dcp_hf.tensors.local import LocalTensor
from dcp_hf.tensors.megatron.shards import is_bookkeeping

_NOT_IN_STATE_DICT = (
    "The model's state dict does not hold these parameters themselves, so a load would not reach "
    "them. Use FSDP2 in place of FSDP1, and no state-dict hook that copies or omits them:"
)
_REPEATED = (
    'Several stages of state["model"] have their own tensors under these names, and a step holds '
    "only one. Give each stage the whole model's names, and a second model a key of its own:"
)

# The names of a `Beside`'s tensors start with this.
BESIDE = "beside."


class Beside(torch.nn.Module):
    """A `Beside` follows a model in a list of stages, and holds a trainer's other tensors.

    The step's weights leave those out, so its training state keeps them, with their moments.
    """

    def __init__(self, holders: torch.nn.ModuleDict) -> None:
        super().__init__()
        self.beside = holders


class Weights(NamedTuple):
    """`Weights` is a model's state dict at one moment, with the memory behind it."""

    state_dict: dict[str, Any]
    items: list[tuple[Path, Resolved]]
    # The parameter or buffer that each local tensor belongs to.
    owners: dict[LocalTensor, torch.Tensor]

    def layout_digest(self) -> bytes:
        """Returns a digest of which parts of which shapes this rank holds."""
        shards = [(s.shape, s.windows) for local in self.owners for s in local.shards]
        return hashlib.sha256(ascii(shards).encode()).digest()


class Model:
    """A `Model` wraps the value of `state["model"]`: a module, or a list of stages or chunks."""

    def __init__(self, value: object) -> None:
        self.value, self.stages = value, stages_of(value)
        if not self.stages:
            raise Error(
                'state["model"] must be the model itself, or a list of its chunks, and not a '
                f"{type(value).__name__}."
            )
        self.megatron = is_megatron_model(value)
        self._parameter_ids = [id(each) for stage in self.stages for each in stage.parameters()]

    def is_like(self, other: "Model") -> bool:
        """Returns whether both have the same stages, with the same parameters."""
        return self.stages == other.stages and self._parameter_ids == other._parameter_ids

    def without_beside(self) -> "Model":
        """Returns the model that the step's weights are those of."""
        return Model(self.stages[:-1]) if isinstance(self.stages[-1], Beside) else self

    @property
    def for_planner(self) -> object:
        """The `model` argument of the planners, which only transformers and PEFT need."""
        return self.value if transformers_models(self.value) or is_peft(self.value) else None

    @cached_property
    def adapter(self) -> str | None:
        """The name of the LoRA adapter that is being trained, if the model has one."""
        if not (is_peft(self.value) or (self.megatron and has_adapted_layers(self.value))):
            return None
        names = list(ModelAdapters.of(self.value).configs) or ["default"]
        active = getattr(chunks_of(self.stages)[0], "active_adapter", None)
        return active if isinstance(active, str) and active in names else names[0]

    @cached_property
    def _megatron_weights(self) -> dict[str, torch.Tensor]:
        return weights_of(self.value)

    def state_dict(self) -> dict[str, Any]:
        """Returns the weights of all stages. All ranks must call this, since it may gather."""
        if self.megatron:
            finish_gathering(self.value)
            return dict(self._megatron_weights)
        joined, repeated = dict[str, Any](), []
        for stage in self.stages:
            for key, value in stage.state_dict(keep_vars=True).items():
                if not is_bookkeeping(key, value) and joined.setdefault(key, value) is not value:
                    repeated.append(key)
        if repeated:
            raise Error(listing(_REPEATED, repeated))
        return joined

    def weights(self) -> Weights:
        """Returns the state dict with its local tensors. All ranks must call this."""
        state_dict, resolver = self.state_dict(), Resolver()
        items, owners = list[tuple[Path, Resolved]](), {}
        for key, value in state_dict.items():
            if isinstance(value, torch.Tensor):
                items.append(((key,), resolved := resolver.resolve(key, value)))
                for local in resolved.local_tensors:
                    owners[local] = local.parameter if is_megatron(value) else value
        held = {id(each) for each in (*owners.values(), *state_dict.values())}
        trained = (p for s in self.stages for p in s.named_parameters() if p[1].requires_grad)
        if absent := [name for name, parameter in trained if id(parameter) not in held]:
            raise Error(listing(_NOT_IN_STATE_DICT, absent))
        return Weights(state_dict, items, {k: v for k, v in owners.items() if v is not None})

    def extra_state(self) -> dict[str, object]:
        """Returns what the modules' `get_extra_state` gives, by the modules' names."""
        states = {name: module.get_extra_state() for name, module in self._with_extra_state()}
        return {name: state for name, state in states.items() if state is not None}

    def set_extra_state(self, states: dict[str, object]) -> None:
        for name, module in self._with_extra_state():
            if name in states:
                module.set_extra_state(states[name])

    def _with_extra_state(self) -> Iterator[tuple[str, torch.nn.Module]]:
        for number, chunk in enumerate(chunks_of(self.stages)):
            for name, module in chunk.named_modules():
                # Transformer Engine unpickles its extra state, which could run code.
                package = type(module).set_extra_state.__module__.partition(".")[0]
                if package not in ("torch", "transformer_engine"):
                    yield f"{number}.{name}", module
