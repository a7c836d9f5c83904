"""This module gives access to the state of megatron-core's optimizers.

Each of them wraps a torch optimizer, and gives it a tensor in the place of each parameter: the
parameter itself or its fp32 master, whole or as one range of its elements. The moments are those of
that tensor. With CPU offloading there are several torch optimizers, which may have copies of those.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch

from dcp_hf.errors import Error
from dcp_hf.tensors.megatron.masters import paired
from dcp_hf.tensors.pytorch import local_part
from dcp_hf.training.optimizers.base import OptimizerState, ParameterState, algorithm_of
from dcp_hf.training.optimizers.pytorch import (
    TorchOptimizers,
    counts_by_group,
    set_step,
    settings_of,
)

# These entries tell groups apart. Which groups hold experts changes with the layout.
_IDENTITY = ("wd_mult", "lr_mult", "is_decoupled_lr", "max_lr", "min_lr", "start_wd", "end_wd")
_IDENTITY_FLAGS = ("is_dsa_indexer",)
_EXPERT = "is_expert_parallel"
# With these options, parameters are kept only in Transformer Engine's quantized formats.
_QUANTIZED = ("fp8_param_gather", "fp4_param_gather")
# With this one, its Adam keeps scaled moments and partial masters, unless they are offloaded.
_PRECISION_AWARE = "use_precision_aware_optimizer"
_LEAVE_OUT = "or leave it out of the state and save it with Megatron's dist_checkpointing."


class _Share(NamedTuple):
    """A `_Share` is the part of a parameter that this rank updates."""

    parameter: torch.Tensor
    # What the torch optimizer has in its place. It is None if other ranks update all of it.
    tensor: torch.Tensor | None
    # The range of the parameter's elements, or None for all of them.
    elements: range | None
    has_master: bool


class MegatronOptimizers(OptimizerState):
    """A `MegatronOptimizers` gives access to one or more `MegatronOptimizer`s."""

    def __init__(self, optimizers: Sequence[Any], in_model: Container[int]) -> None:
        super().__init__(in_model)
        everyone = list(_with_chained(optimizers))
        self._optimizers = [each for each in everyone if not hasattr(each, "chained_optimizers")]
        for optimizer in self._optimizers:
            _check_supported(optimizer)
        # A stub has no parameters, and so no torch optimizer.
        self._inner = [each.optimizer for each in self._optimizers if each.optimizer is not None]
        own = [share for optimizer in self._optimizers for share in _own_shares(optimizer)]
        others = [share for optimizer in everyone for share in _other_shares(optimizer)]
        self._shares = {id(share.parameter): share for share in chain(others, own)}
        self._leaves = [
            leaf for inner in self._inner for leaf in getattr(inner, "sub_optimizers", [inner])
        ]
        self._torch = TorchOptimizers(self._leaves, {id(share.tensor) for share in own})
        self._steps: set[int] = set()

    def states(self) -> Iterator[ParameterState]:
        if outside := sum(key not in self._in_model for key in self._shares):
            raise Error(
                f'{outside} of the Megatron optimizer\'s parameters are not in state["model"], or '
                "belong to another optimizer too. Pass all of the model's chunks, and each "
                "optimizer once."
            )
        held = {id(state.parameter): state for state in self._torch.states()}
        for parameter, tensor, elements, has_master in self._shares.values():
            if tensor is None:
                master = torch.empty(0, device="cpu") if has_master else None
                yield ParameterState(parameter, range(0), "", {}, master, {})
            else:
                state = held[id(tensor)]
                # One rank's part may be offloaded to an Adam that keeps its count in a tensor.
                step = {"step": int(state.scalars["step"])} if "step" in state.scalars else {}
                yield state._replace(
                    parameter=parameter,
                    elements=state.elements if elements is None else elements,
                    master=local_part(tensor).detach() if has_master else None,
                    scalars=state.scalars | step,
                    group=None,
                )

    def prepare(
        self, state: ParameterState, moments: Mapping[str, torch.dtype], scalars: Mapping[str, Any]
    ) -> ParameterState:
        if "step" in scalars:
            self._steps.add(int(scalars["step"]))
        if (tensor := self._shares[id(state.parameter)].tensor) is None:
            return state
        # The fused kernels need moments of the master's dtype, whichever was stored.
        dtypes = dict.fromkeys(moments, tensor.dtype)
        prepared = self._torch.prepare(state._replace(parameter=tensor), dtypes, scalars)
        return prepared._replace(parameter=state.parameter)

    def settings(self) -> Any:
        # `step` is stored with each parameter, since a group that is empty here does not count.
        groups = [
            {k: v for k, v in settings_of(group).items() if k != "step" and not callable(v)}
            | {"algorithm": algorithm_of(inner)}
            for inner in self._inner
            for group in inner.param_groups
        ]
        scales = [scaler.state_dict() for scaler in self._scalers()]
        return {"megatron_groups": groups, "loss_scales": scales}

    def _scalers(self) -> list[Any]:
        """Returns the gradient scalers that have a state."""
        scalers = (getattr(optimizer, "grad_scaler", None) for optimizer in self._optimizers)
        return [scaler for scaler in scalers if scaler and scaler.state_dict()]

    def restore_settings(self, saved: Any) -> bool:
        scalers, scales = self._scalers(), saved.get("loss_scales", [])
        if len(scales) != len(scalers):
            # The loss is multiplied by the first scale of a chain.
            scales = scales[:1] * len(scalers)
        for scaler, scale in zip(scalers, scales, strict=False):
            scaler.load_state_dict(scale)
        matched = _matched(self.settings()["megatron_groups"], saved.get("megatron_groups", []))
        if matched is None:
            return False
        groups = (group for inner in self._inner for group in inner.param_groups)
        for group, settings in zip(groups, matched, strict=True):
            for name in (settings.keys() & settings_of(group).keys()) - {_EXPERT}:
                if isinstance(group[name], torch.Tensor):
                    # A CUDA graph has the address of this tensor.
                    group[name].fill_(float(settings[name]))
                else:
                    value = settings[name]
                    group[name] = value.item() if isinstance(value, torch.Tensor) else value
        return len(scales) == len(scalers)

    def own_state(self) -> dict[str, Any]:
        return self._torch.own_state()

    def fits_own_state(self, saved: dict[str, Any]) -> bool:
        return self._torch.fits_own_state(saved)

    def restore_own_state(self, saved: dict[str, Any]) -> None:
        self._torch.restore_own_state(saved)

    def finish_load(self) -> bool:
        self._torch.finish_load()
        # Megatron needs one count for all groups, also on the ranks that have other parts of them.
        counting = list(filter(counts_by_group, self._leaves))
        for leaf in counting:
            for group in filter(lambda group: group["params"], leaf.param_groups):
                set_step(leaf, group, max(self._steps, default=0))
        masters = {id(share.tensor) for share in self._shares.values() if share.has_master}
        for inner in filter(_copies, self._inner):
            for tensor, copy in _copies(inner).items():
                if id(copy) not in masters:
                    copy.detach().copy_(tensor.detach())
                elif tensor.dtype == copy.dtype:
                    tensor.detach().copy_(copy.detach())
            inner._sync_sub_optimizers_state_to_hdo()
        return len(self._steps) <= 1 or not counting


def is_megatron_optimizer(value: object) -> bool:
    return any(kind.__name__ == "MegatronOptimizer" for kind in type(value).__mro__)


def _with_chained(optimizers: Sequence[Any]) -> Iterator[Any]:
    for optimizer in optimizers:
        yield optimizer
        yield from _with_chained(getattr(optimizer, "chained_optimizers", ()))


def _check_supported(optimizer: Any) -> None:
    inner = getattr(optimizer, "optimizer", NotImplemented)
    if inner is not None and not isinstance(inner, torch.optim.Optimizer):
        raise Error(
            f"{type(optimizer).__name__} does not wrap one torch optimizer, so its state cannot "
            f"be found. Pass a list of the optimizers in it, {_LEAVE_OUT}"
        )
    config, ddp = optimizer.config, getattr(optimizer, "ddp_config", None)
    used = [name for name in _QUANTIZED if getattr(ddp, name, False)]
    if getattr(config, _PRECISION_AWARE, False) and not config.optimizer_cpu_offload:
        used.append(_PRECISION_AWARE)
    if used:
        raise Error(
            f"The state of a Megatron optimizer with {' and '.join(used)} cannot be saved or "
            f"loaded. Build the optimizer without that, {_LEAVE_OUT}"
        )


def _copies(inner: object) -> dict[torch.Tensor, torch.Tensor]:
    """Returns, for an offloading optimizer, the fp32 tensor that it updates for each of its own."""
    return getattr(inner, "param_to_inner_param", {})


def _own_shares(optimizer: Any) -> Iterator[_Share]:
    """Yields a share for each tensor of the torch optimizer inside `optimizer`."""
    if (inner := optimizer.optimizer) is None:
        return
    held, replaced = vars(optimizer), {}
    for parameter, master in paired(held, "float16_groups", "fp32_from_float16_groups"):
        replaced[id(master)] = _Share(parameter, master, None, True)
    for parameter, shard in chain(
        paired(held, "model_float16_groups", "shard_fp32_from_float16_groups"),
        paired(held, "model_float16_groups", "shard_float16_groups"),
        paired(held, "model_fp32_groups", "shard_fp32_groups"),
    ):
        owned = optimizer._get_model_param_range_map(parameter)["param"]
        elements = range(owned.start, owned.end)
        replaced[id(shard)] = _Share(parameter, shard, elements, parameter.dtype != torch.float32)
    for tensor in (tensor for group in inner.param_groups for tensor in group["params"]):
        share = replaced.get(id(tensor)) or _Share(tensor, tensor, None, False)
        yield share._replace(tensor=_copies(inner).get(tensor, tensor))


def _other_shares(optimizer: Any) -> Iterator[_Share]:
    """Yields an empty share of each parameter that the data-parallel ranks divide among them."""
    held = vars(optimizer)
    for parameter in (each for buffer in held.get("buffers", ()) for each in buffer.params):
        yield _Share(parameter, None, range(0), parameter.dtype != torch.float32)
    # The layer-wise optimizer gives whole parameters to ranks.
    mixed = any(hasattr(each, "float16_groups") for each in held.get("chained_optimizers", ()))
    for name in ("dp_cp_params_list", "expt_dp_params_list"):
        for parameter in chain(*held.get(name) or ()):
            yield _Share(parameter, None, range(0), mixed and parameter.dtype != torch.float32)


def _matched(own: list[dict[str, Any]], saved: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    """Returns the saved group for each of `own`, or None if the groups are not of the same kinds.

    With expert parallelism, a kind has a second group for the experts.
    """

    def kind(group: dict[str, Any]) -> tuple[Any, ...]:
        flags = (bool(group.get(name)) for name in _IDENTITY_FLAGS)
        return (group["algorithm"], *map(group.get, _IDENTITY), *flags)

    if [(kind(g), g.get(_EXPERT)) for g in own] == [(kind(g), g.get(_EXPERT)) for g in saved]:
        return saved
    by_kind = dict[tuple[Any, ...], dict[str, Any]]()
    for group in saved:
        settings = {name: value for name, value in group.items() if name != _EXPERT}
        if by_kind.setdefault(kind(group), settings) != settings:
            return None
    return [by_kind[kind(g)] for g in own] if set(map(kind, own)) == set(by_kind) else None
