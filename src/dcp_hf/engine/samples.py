"""Samples a rank's values for the coordinator of a save or a sync, which compares the samples.

Any replica of a shard may be the one that is saved, so replicas must be equal. Each rank sends a
fingerprint of each of its shards along with its plan, and no tensor leaves a rank. The ranks that
have rows beyond `vocab_size` also send a summary of those (see `planners/save/vocabulary.py`).
"""

import hashlib
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from zlib_ng.zlib_ng import crc32

from dcp_hf.errors import Error, listing
from dcp_hf.lora.merging import Merging
from dcp_hf.pieces import Axis, Window
from dcp_hf.planners.save.local_plan import LocalSavePlan
from dcp_hf.planners.save.replicas import STATISTICS
from dcp_hf.planners.save.vocabulary import ROW_TOLERANCE, ExtraRows
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import (
    LocalTensor,
    LocalTensors,
    addressable,
    local_view,
    wait_for_devices,
)

# A fingerprint covers this many runs of elements, spread evenly from a shard's first element to its
# last. Runs touch few cache lines. A smaller shard, such as a norm's, is covered whole.
_RUNS, _RUN_LENGTH = 64, 64
# The samples of this many shards leave a device in one copy.
_BATCH = 256
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Of a row's values, as many as are sent to compare it with another rank's rows.
_ROW_SAMPLE = 256

_DIFFERENT = (
    "Ranks hold different values for the same part of these tensors, so the result would be a mix "
    "of their models. If only one rank has loaded or initialized the weights, first send them to "
    "the others with torch.distributed.broadcast. With Megatron's overlap_param_gather, first call "
    "start_param_sync(force_sync=True) on each DDP-wrapped chunk:"
)


class Samples(NamedTuple):
    """What one rank tells the coordinator about its values."""

    # Pairs of int64: a hash of which part of which tensor it is, and a checksum of its sample.
    fingerprints: bytes = b""
    extra_rows: tuple[ExtraRows, ...] = ()


def keys_of(local_plan: LocalSavePlan) -> list[int]:
    """Returns a number for each offer that only its replicas share; 0 if they need not be equal."""
    return [
        0 if offer.spare or offer.name.endswith(STATISTICS) else _key(offer)
        for offer in local_plan.regions
    ]


def take_samples(
    local_plan: LocalSavePlan,
    keys: Sequence[int],
    copies: Sequence[Copy],
    tensors: LocalTensors,
    merging: Merging | None,
) -> Samples:
    """Samples the copies that have memory. Without `keys`, it takes no fingerprints."""
    wait_for_devices(local.tensor for local in tensors)
    memory = lru_cache(maxsize=2)(_memory)
    with torch.inference_mode():
        extra = []
        for number in local_plan.extra:
            offer, copy = local_plan.regions[number], copies[number]
            if offer.part == "padding" and (slots := memory(tensors[copy.tensor])):
                extra += _summary(
                    local_plan, number, copy, slots[copy.slot], tensors[copy.tensor].loaded_rows
                )
        shards = (
            (key, slots[copy.slot], copy.window)
            for key, copy in zip(keys, copies, strict=False)
            if key and (slots := memory(tensors[copy.tensor]))
        )
        factors = _factors(merging) if merging and keys else ()
        return Samples(_fingerprints(shards) + _fingerprints(factors), tuple(extra))


def check_replicas(
    fingerprints: Sequence[bytes], inventory_of: Callable[[int], LocalSavePlan]
) -> None:
    """Raises if two ranks have different fingerprints for the same part of a tensor."""
    distinct = {each: rank for rank, each in reversed(list(enumerate(fingerprints))) if each}
    if len(distinct) < 2:
        return
    pairs = torch.frombuffer(bytearray().join(distinct), dtype=torch.int64).view(-1, 2)
    keys, order = pairs[:, 0].sort()
    sums = pairs[order, 1]
    if not (clashes := ((keys[1:] == keys[:-1]) & (sums[1:] != sums[:-1])).nonzero()[:, 0]).numel():
        return
    holders = torch.tensor(list(distinct.values()), device="cpu").repeat_interleave(
        torch.tensor([len(each) // 16 for each in distinct], device="cpu")
    )[order]

    @lru_cache(maxsize=4)
    def names(rank: int) -> dict[int, str]:
        return {_key(offer): offer.name for offer in inventory_of(rank).regions}

    found = {int(keys[at]): sorted(holders[at : at + 2].tolist()) for at in clashes[:1000]}
    offenders = [
        f"{names(one).get(key, 'a LoRA factor')} on ranks {one} and {other}"
        for key, (one, other) in sorted(found.items(), key=lambda each: each[1])[:100]
    ]
    raise Error(listing(_DIFFERENT, sorted(offenders)))


def _key(identity: tuple[object, ...]) -> int:
    digest = hashlib.blake2b(repr(tuple(identity)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _memory(local: LocalTensor) -> list[torch.Tensor]:
    """Returns tensors that are laid out as the target's slots, if they can be had cheaply.

    Where values are computed on the way out, these are what they are computed from: FP8 data, or
    the weight that an adapter is merged into.
    """
    tensor = local.tensor
    if local.unallocated:
        return []
    if not local.computed:
        return local.read()
    if scaled := local.quantized():
        return [scaled.qdata]
    alike = addressable(tensor) and tensor.is_contiguous() and local.shapes == [tensor.shape]
    return [tensor] if alike else []


def _factors(merging: Merging) -> Iterator[tuple[int, torch.Tensor, Window]]:
    for factor in merging.needs.held:
        for box, values in merging.own(factor):
            (window,) = Window.box([0], [values.numel()], [1])
            yield _key((factor, box)), values.contiguous(), window


def _fingerprints(shards: Iterable[tuple[int, torch.Tensor, Window]]) -> bytes:
    pairs, batches = array("q"), defaultdict[torch.device, dict[int, torch.Tensor]](dict)

    def flush(batch: dict[int, torch.Tensor]) -> None:
        start, joined = 0, torch.cat(list(batch.values())).cpu().numpy().data
        for key, sample in batch.items():
            pairs.extend((key, crc32(joined[start : (start := start + sample.shape[0])])))
        batch.clear()

    for key, tensor, window in shards:
        places, reach = _places(window.axes, device := tensor.device)
        flat = tensor.as_strided((reach,), (1,), tensor.storage_offset() + window.offset)
        bits = flat.view(_INTEGERS.get(flat.element_size(), flat.dtype))
        batches[device][key] = bits.index_select(0, places).view(torch.uint8)
        if len(batches[device]) == _BATCH:
            flush(batches[device])
    for batch in filter(None, batches.values()):
        flush(batch)
    return pairs.tobytes()


@lru_cache(maxsize=128)
def _places(axes: tuple[Axis, ...], device: torch.device) -> tuple[torch.Tensor, int]:
    """Returns where a flat window's sampled elements lie in memory, and how far the window reaches.

    They are chosen by their order in the stored tensor, so the strides of a replica do not matter.
    """
    numel = math.prod(axis.size for axis in axes)
    order = torch.arange(min(numel, _RUNS * _RUN_LENGTH), device="cpu")
    if numel > len(order):
        order = order // _RUN_LENGTH * (numel - _RUN_LENGTH) // (_RUNS - 1) + order % _RUN_LENGTH
    places = torch.zeros_like(order)
    for axis in reversed(axes):
        places += order % axis.size * axis.stride
        order = order // axis.size
    return places.to(device), 1 + sum((axis.size - 1) * axis.stride for axis in axes)


def _summary(
    local_plan: LocalSavePlan, number: int, copy: Copy, memory: torch.Tensor, loaded: int
) -> list[ExtraRows]:
    """Returns nothing for a bias, whose values repeat by chance, or for parts of rows."""
    name, origin, view, *_ = local_plan.regions[number]
    width = math.prod(local_plan.tensors[name].shape[1:])
    if width == 1 or view.axes != ((view.numel, 1),) or view.numel % width:
        return []
    rows = range(view.offset // width, (view.offset + view.numel) // width)
    trained = local_plan.summary.tied is not False or "embedding" not in origin
    values = local_view(memory, copy.window).reshape(-1, width)
    return [summarize_rows(name, rows, values, loaded, trained=trained)]


def summarize_rows(
    name: str, rows: range, values: torch.Tensor, loaded: int = 0, *, trained: bool = True
) -> ExtraRows:
    """Summarizes `values`, which are those `rows` of the stored tensor `name`."""
    values = values.float()
    last = values[-1]
    unequal = ~((values - last).norm(dim=1) <= ROW_TOLERANCE * last.norm())
    equal_from = rows.start + max(unequal.nonzero()[:, 0].tolist(), default=-1) + 1
    repeats = (values[1:] == values[:-1]).all(1).any() | (values == 0).all(1).any()
    sample = last[:: -(-len(last) // _ROW_SAMPLE)].tolist() if last.any() else ()
    return ExtraRows(name, rows, equal_from, tuple(sample), bool(repeats), loaded, trained)
