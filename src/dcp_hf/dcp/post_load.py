"""This module finishes the load of a transformers model, as `from_pretrained` does.

`to_empty` leaves every tensor as garbage and unties weights, and a checkpoint holds only some of
those tensors. The values of the others are worked out here, so that a refusal comes before anything
is touched, and are written by `LocalTensors.after_load`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dcp_hf.catalog import FLOATS, Catalog
from dcp_hf.errors import Problems
from dcp_hf.layouts.transformers.initial import Attribute, initial_values, seeded
from dcp_hf.layouts.transformers.live import (
    Member,
    declared_ties,
    manages_parameters,
    members_beside,
    members_of,
    transformers_models,
)
from dcp_hf.layouts.transformers.settings import ModelConfig
from dcp_hf.lora.wrappers import parse_name
from dcp_hf.names import matches
from dcp_hf.planners.load.plan import LocalLoad
from dcp_hf.state_dict.detect import Group
from dcp_hf.tensors.local import LocalTensor, LocalTensors, addressable, assign
from dcp_hf.tensors.pytorch import from_torch

_DIFFERENT = (
    "The model's config differs from the checkpoint's, so it would compute other logits. Build it "
    "from the checkpoint's config; or if that is meant, give the model's values to "
    "HFReader(path, config={...}), or in a sync to Resharder(config={...}):"
)
_UNSET = (
    "The model was never initialized, and neither the checkpoint nor its class's _init_weights "
    "sets these. Pass the whole state dict; or set them yourself, and name them in "
    "HFLoadPlanner(allow_missing=[...]):"
)
_UNINITIALIZED = (
    "The checkpoint lacks these tensors, which hold garbage, and the model's _init_weights does "
    "not set them. Initialize them before the load, with torch.nn.init:"
)
_UNCERTAIN = (
    "The checkpoint lacks these sharded tensors, and it cannot be told whether they hold garbage. "
    "Initialize them before the load, with torch.nn.init; or if their values are meant, leave them "
    "out of the state dict:"
)
_UNTIED = (
    "The model's config ties these, but they are sharded or wrapped apart, and training would part "
    "them. Call model.tie_weights() before wrapping it, or set model.config.tie_word_embeddings "
    "to False:"
)
# No weight is this large, but memory that held something else often reads so.
_LARGEST = 1e4

# How many weight matrices, and how many values of each, show whether a model has been emptied.
_SAMPLED_MATRICES, _SAMPLED_VALUES = 7, 1024
# A module's attribute that names those of its tensors which a load has set. A copy keeps it too.
_SET = "_dcp_hf_loaded"

_Held = tuple[Group, LocalTensor]


def post_load_inits(model: object, groups: Sequence[Group]) -> "list[PostLoadInit]":
    """Returns a `PostLoadInit` for each transformers model in `model`, such as each stage."""
    if not (models := [(each, _current_members(each)) for each in transformers_models(model)]):
        return []
    local_tensors = [
        (group, local) for group in groups for local in group.local_tensors if local.shards
    ]
    beside = list(members_beside(model))
    own = {_memory(member) for _, members in models for member in members}
    own.update(map(_memory, beside))
    held: dict[Hashable, _Held] = {}
    for group, local in local_tensors:
        # The dict may have copies, which the caller will pass to `load_state_dict`.
        key = local.identity if local.identity in own else local.shards[0].name
        held.setdefault(key, (group, local))
    wrapped = manages_parameters(model)
    outer = {m: held[_memory(m)][1] for m in beside if _memory(m) in held}
    return [PostLoadInit(each, members, held, outer, wrapped=wrapped) for each, members in models]


def _current_members(model: torch.nn.Module) -> list[Member]:
    """Lists the model's tensors, without the marks of being set that `to_empty` has outdated.

    transformers marks modules as initialized under accelerate's `init_empty_weights` too.
    """
    members = list(members_of(model))
    if _are_wiped(filter(_was_loaded, members)):
        for module in model.modules():
            vars(module).pop(_SET, None)
    if _are_wiped(member for member in members if member.initialized):
        # `init_empty_weights` leaves buffers their values, and not every caller then wipes them.
        kept = {m for m in members if not (m.persistent or _shows_garbage(m))}
        return [m if m in kept else m._replace(initialized=False) for m in members]
    return members


def _are_wiped(members: Iterable[Member]) -> bool:
    """Returns whether `to_empty` seems to have run: most sampled weights are constant or huge."""
    matrices = (m for m in members if m.persistent and _local(m).dim() == 2 and _has_values(m))
    plain = (m for m in matrices if _local(m).dtype in FLOATS and addressable(_local(m)))
    sample = list(islice((m for m in plain if not parse_name(m.name).added), _SAMPLED_MATRICES))
    # The last row is used, since an embedding's first is often that of its padding token.
    rows = [_local(m).detach()[-1, :_SAMPLED_VALUES] for m in sample if not _was_written(m)]
    return 2 * sum(_is_constant(row) or _is_implausible(row) for row in rows) > len(sample)


class PostLoadInit:
    """A `PostLoadInit` plans what one load must set in one model, besides the stored weights.

    `held` has the state dict's tensors, by their memory or else their name. `outer` has those of
    a module around the model. `wrapped` says that DDP or FSDP has taken hold of the parameters, so
    that none can be replaced.
    """

    def __init__(
        self,
        model: Any,
        members: list[Member],
        held: Mapping[Hashable, _Held],
        outer: Mapping[Member, LocalTensor],
        *,
        wrapped: bool,
    ) -> None:
        self._model, self._members, self._outer, self._wrapped = model, members, outer, wrapped
        self._names = {member.name: parse_name(member.name) for member in members}
        self._weights = [m for m in members if m.persistent and not self._names[m.name].added]
        self._problems, self._ties = Problems(), list[Callable[[], None]]()
        self._held: dict[Member, _Held] = {}
        for member in members:
            name = self._names[member.name]
            keys = (_memory(member), member.name, *([] if name.added else [name.base]))
            if found := next(filter(None, map(held.get, keys)), None):
                self._held[member] = found

    @property
    def whole(self) -> bool:
        """Whether the state dict has all of the model's weights."""
        return all(member in self._held for member in self._weights)

    @property
    def _mostly_held(self) -> bool:
        """Whether the dict has most of the model. A few tensors may be from any checkpoint."""
        return 2 * sum(member in self._held for member in self._weights) > len(self._weights)

    def check_config(self, catalog: Catalog) -> None:
        """Notes each setting in which the model's config differs from the checkpoint's."""
        if self._mostly_held:
            config = ModelConfig.to_compare(self._model.config)
            for difference in config.differences(catalog.config):
                self._problems.add(_DIFFERENT, str(difference))

    def tie(self) -> None:
        """Plans to tie what `to_empty` has untied, and changes the groups to read each tie once."""
        names = self._names
        base = {names[m.name].base: m for m in self._weights if names[m.name].kind == "base"}
        for pair in declared_ties(self._model).items():
            if not all(name in base for name in pair):
                continue
            tied, root = sorted((base[name] for name in pair), key=self._held.__contains__)
            as_one = tied not in self._held or _memory(tied) == _memory(root)
            if as_one and root in self._held and self._mostly_held:
                _list_both(*self._held[root], pair)
            if root not in self._held or _memory(tied) == _memory(root) or _local(root).is_meta:
                continue
            (group, local), (_, source) = self._held.get(tied, self._held[root]), self._held[root]
            bindings = [group.layout.bind(str(each.shards[0].name)) for each in (local, source)]
            free = not self._wrapped and _arrangement(tied) == _arrangement(root)
            if tied not in self._held:
                if free and not _is_set(tied):
                    self._held[tied] = self._held[root]
                    self._ties.append(partial(_tie, tied.attribute, root.attribute))
            elif bindings[0] != bindings[1]:
                # `from_pretrained` ties two stored tensors only if they prove equal.
                if free and not isinstance(root.attribute.tensor, DTensor):
                    self._ties.append(partial(_tie_if_equal, tied.attribute, root.attribute))
            elif not free:
                self._problems.add(_UNTIED, " and ".join(pair))
            elif local in group.local_tensors:
                shards = [each._replace(name=local.shards[0].name) for each in source.shards]
                shared = replace(source, label=local.label, shards=shards)
                group.local_tensors[group.local_tensors.index(local)] = shared
                self._ties.append(partial(_tie, tied.attribute, root.attribute, local, source))

    def finish(self, load: LocalLoad, allow_missing: Sequence[str]) -> None:
        """Adds the updates to the plan of the base weights, or raises with every offender."""
        plan, tensors = load
        absent = [
            member
            for member, (_, local) in self._held.items()
            if local.shards[0].name in plan.missing
            and matches(str(local.shards[0].name), allow_missing)
            and _holds_garbage(member)
        ]
        buffers = [m for m in self._members if not m.persistent and m.attribute.tensor.numel()]
        values = initial_values(self._model, {member.attribute for member in (*absent, *buffers)})
        for member in absent:
            # Neither sharding nor a load by DCP leaves a trace of the writes to a DTensor.
            if isinstance(member.attribute.tensor, DTensor) and not _shows_garbage(member):
                self._problems.add(_UNCERTAIN, member.name)
            elif member.attribute in values:
                tensors.after_load.append(
                    partial(assign, self._held[member][1], values[member.attribute])
                )
            elif _looks_unset(member) or not _was_written(member):
                self._problems.add(_UNINITIALIZED, member.name)
        for member, local in () if all(map(_is_set, self._weights)) else self._outer.items():
            if local.shards[0].name in plan.missing and _shows_garbage(member):
                self._problems.add(_UNINITIALIZED, member.name)
        device = next((_local(m).device for m in self._held if not _local(m).is_meta), None)
        for member in buffers:
            if member.attribute in values:
                value = values[member.attribute]
                tensors.after_load.append(partial(_set_buffer, member.attribute, value, device))
        unset = [member for member in buffers if member.attribute not in values]
        for member in (*unset, *(m for m in self._weights if m not in self._held)):
            name = self._names[member.name].base
            if not (_is_set(member) or _local(member).is_meta or matches(name, allow_missing)):
                self._problems.add(_UNSET, name)
        self._reset_factors(tensors)
        self._problems.raise_any()
        tensors.after_load += self._ties
        self.record(tensors)

    def record(self, tensors: LocalTensors) -> None:
        """Makes the load note which tensors it sets, so that a later load leaves them alone."""
        tensors.after_load.append(partial(_record, [member.attribute for member in self._held]))

    def _reset_factors(self, tensors: LocalTensors) -> None:
        """Initializes LoRA factors as PEFT does by default, where they hold garbage."""
        adapters = defaultdict[str | None, list[Member]](list)
        for member in self._members:
            name = self._names[member.name]
            if name.kind in ("A", "B") and _has_values(member) and not _was_loaded(member):
                adapters[name.adapter].append(member)
        emptied = [member for factors in adapters.values() for member in _emptied(factors)]
        for member in emptied:
            tensor = member.attribute.tensor
            value = torch.zeros(tensor.shape, device="cpu")
            with seeded(member.name):
                if ".lora_A." in member.name:
                    torch.nn.init.kaiming_uniform_(value, a=math.sqrt(5))
                elif _starts_random(member):
                    value.normal_()
            # This comes first, since DoRA's magnitudes are derived only for untrained factors.
            tensors.after_load[:0] = (
                partial(assign, t, value) for t in from_torch(member.name, tensor)
            )
        tensors.after_load.append(partial(_record, [member.attribute for member in emptied]))


def _list_both(group: Group, local: LocalTensor, pair: tuple[str, str]) -> None:
    """Adds the name of a tied pair that the dict lacks, so that two stored tensors are compared."""
    names = {shard.name for each in group.local_tensors for shard in each.shards}
    for own, other in (pair, pair[::-1]):
        if local.shards[0].name == own and other not in names and group.layout.bind(other):
            shards = [shard._replace(name=other) for shard in local.shards]
            group.local_tensors.append(replace(local, label=other, shards=shards))


def _emptied(factors: list[Member]) -> list[Member]:
    """Lists those of one adapter's factors that `to_empty` has left as garbage.

    Garbage may look like trained values in one tensor, so all are judged together.
    """
    if any(not _is_finite(m) if m.initialized else _looks_unset(m) for m in factors):
        return factors
    random = [member for member in factors if _starts_random(member)]
    constant = [m for m in random if not m.initialized and _is_constant(_local(m))]
    if 2 * len(constant) > len(random):
        return factors
    layers = {parse_name(member.name).owner for member in constant}
    return [member for member in factors if parse_name(member.name).owner in layers]


def _starts_random(factor: Member) -> bool:
    return ".lora_A." in factor.name or ".lora_embedding_B." in factor.name


def _local(member: Member) -> torch.Tensor:
    tensor = member.attribute.tensor
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _memory(member: Member) -> Hashable:
    return LocalTensor(member.name, _local(member), []).identity


def _arrangement(member: Member) -> tuple[object, ...]:
    tensor = member.attribute.tensor
    sharding = (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else ()
    return tensor.shape, tensor.dtype, tensor.device, *sharding


def _has_values(member: Member) -> bool:
    return _local(member).numel() > 0 and not LocalTensor("", _local(member), []).unallocated


def _was_loaded(member: Member) -> bool:
    return member.attribute.name in vars(member.attribute.module).get(_SET, ())


def _is_set(member: Member) -> bool:
    return member.initialized or _was_loaded(member)


def _was_written(member: Member) -> bool:
    """Tells whether anything has written into the tensor since it was allocated."""
    tensor = member.attribute.tensor
    return tensor.is_inference() or tensor._version > 0


def _is_finite(member: Member) -> bool:
    return bool(_local(member).detach().float().isfinite().all())


def _looks_unset(member: Member) -> bool:
    return _is_implausible(_local(member))


def _shows_garbage(member: Member) -> bool:
    """Tells whether the values alone show that a tensor has not been set."""
    if not _has_values(member):
        return False
    return _looks_unset(member) or (not _was_written(member) and _is_constant(_local(member)))


def _is_constant(values: torch.Tensor) -> bool:
    flat = values.detach().flatten()
    return bool((flat == (flat[0] if len(flat) > 1 else 0)).all())


def _is_implausible(values: torch.Tensor) -> bool:
    """Tells whether the values include any that neither initialization nor training gives."""
    sizes = values.detach().float().abs()
    plausible = (sizes == 0) | ((sizes >= torch.finfo(sizes.dtype).tiny) & (sizes < _LARGEST))
    return not plausible.all()


def _holds_garbage(member: Member) -> bool:
    if not _has_values(member):
        return False
    if _is_set(member):
        return not _is_finite(member)
    return not _was_written(member) or _looks_unset(member)


def _record(attributes: Sequence[Attribute]) -> None:
    for module, name in attributes:
        vars(module).setdefault(_SET, set()).add(name)


def _set_buffer(attribute: Attribute, value: torch.Tensor, device: torch.device | None) -> None:
    module, tensor = attribute.module, attribute.tensor
    if tensor.is_meta:
        setattr(module, attribute.name, value.to(device, copy=True))
    elif tensor.dtype == value.dtype:
        for local in from_torch(attribute.name, tensor):
            assign(local, value)
    # A table that the caller has only cast is left as it is.
    elif not torch.equal(tensor.cpu(), value.to(tensor.dtype)):
        setattr(module, attribute.name, value.to(tensor.device, copy=True))
    # Dynamic RoPE notes the length that its table is for.
    length = attribute.name.removesuffix("inv_freq") + "max_seq_len_cached"
    if {length, "original_max_seq_len"} <= vars(module).keys():
        setattr(module, length, module.original_max_seq_len)


def _tie(
    tied: Attribute,
    root: Attribute,
    stale: LocalTensor | None = None,
    filled: LocalTensor | None = None,
) -> None:
    """Ties two tensors. The state dict's `stale` one was not read into, and follows `filled`."""
    if stale and filled:
        with torch.inference_mode(stale.tensor.is_inference()), torch.no_grad():
            if isinstance(root.tensor, DTensor):
                stale.tensor.copy_(filled.tensor)
            else:
                stale.tensor.set_(filled.tensor)  # type: ignore[call-overload]
    setattr(tied.module, tied.name, root.tensor)


def _tie_if_equal(tied: Attribute, root: Attribute) -> None:
    if torch.equal(tied.tensor, root.tensor):
        _tie(tied, root)
