"""This module samples a rank's values for the coordinator of a save or a sync to compare.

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

import numpy as np
import torch
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from dcp_hf.engine.batches import host_bytes
from dcp_hf.engine.checksums import as_integers
from dcp_hf.engine.devices import wait_for_devices
from dcp_hf.errors import Error, listing
from dcp_hf.pieces import Axis, Window
from dcp_hf.planners.save.regions import LocalSavePlan
from dcp_hf.planners.save.replicas import STATISTICS
from dcp_hf.planners.save.vocabulary import ROW_TOLERANCE, ExtraRows
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensor, LocalTensors, addressable, local_view

# A fingerprint covers this many runs of elements, spread evenly from a shard's first element to its
# last. Runs touch few cache lines. A smaller shard, such as a norm's, is covered whole.
_RUNS, _RUN_LENGTH = 64, 64
# The samples of this many shards leave a device in one copy.
_SHARDS_PER_COPY = 256
# This many values of a row are sent, to compare it with another rank's rows.
_ROW_SAMPLE = 256

_DIFFERENT = (
    "Ranks hold different values for the same part of these tensors, so the result would be a mix "
    "of their models. If only one rank has loaded or initialized the weights, first send them to "
    "the others with torch.distributed.broadcast. With Megatron's overlap_param_gather, first call "
    "start_param_sync(force_sync=True) on each DDP-wrapped chunk:"
)

# This is a shard of a LoRA factor: a tuple that identifies it on every rank, and its values.
Factor = tuple[tuple[object, ...], torch.Tensor]
# This is a shard to sample: its replica key, its memory, and its window onto that memory.
_KeyedShard = tuple[int, torch.Tensor, Window]


class Samples(NamedTuple):
    """`Samples` is what one rank tells the coordinator about its values."""

    # Each shard has a pair of int64 here: its replica key, and a checksum of its sampled elements.
    fingerprints: bytes = b""
    extra_rows: tuple[ExtraRows, ...] = ()


def keys_of(local_plan: LocalSavePlan) -> list[int]:
    """Returns for each region a key that only its replicas share, or 0 if those may differ."""
    return [
        0 if region.fallback or region.name.endswith(STATISTICS) else _key(region)
        for region in local_plan.regions
    ]


def take_samples(
    local_plan: LocalSavePlan,
    keys: Sequence[int],
    copies: Sequence[Copy],
    tensors: LocalTensors,
    factors: Iterable[Factor] = (),
) -> Samples:
    """Samples the plan's regions that have memory, and the factors of adapters that are merged.

    `keys` come from `keys_of`. If they are empty, as for a lone rank, it takes no fingerprints.
    """
    wait_for_devices(local.tensor for local in tensors)
    buffers_of = lru_cache(maxsize=2)(_buffers_to_sample)
    with torch.inference_mode():
        extra_rows = []
        for number in local_plan.extra_rows:
            region, copy = local_plan.regions[number], copies[number]
            local = tensors[copy.tensor]
            if region.kind == "padding" and (buffers := buffers_of(local)):
                values = local_view(buffers[copy.slot], copy.window)
                extra_rows += _summarize_padding(local_plan, number, values, local.loaded_rows)
        shards = (
            (key, buffers[copy.slot], copy.window)
            for key, copy in zip(keys, copies, strict=False)
            if key and (buffers := buffers_of(tensors[copy.tensor]))
        )
        fingerprints = _fingerprints(shards) + _fingerprints(_keyed(factors)) if keys else b""
        return Samples(fingerprints, tuple(extra_rows))


def check_replicas(
    fingerprints: Sequence[bytes], local_plan_of: Callable[[int], LocalSavePlan]
) -> None:
    """Raises if two ranks have different fingerprints for the same part of a tensor."""
    # Of the ranks whose fingerprints are all alike, the lowest stands for the others.
    rank_of = {each: rank for rank, each in reversed(list(enumerate(fingerprints))) if each}
    if len(rank_of) < 2:
        return
    pairs = np.frombuffer(b"".join(rank_of), np.int64).reshape(-1, 2)
    order = pairs[:, 0].argsort()
    keys, sums = pairs[order].T
    if not (clashes := np.flatnonzero((keys[1:] == keys[:-1]) & (sums[1:] != sums[:-1]))).size:
        return
    ranks = np.repeat(list(rank_of.values()), [len(each) // 16 for each in rank_of])[order]

    @lru_cache(maxsize=4)
    def names(rank: int) -> dict[int, str]:
        return {_key(region): region.name for region in local_plan_of(rank).regions}

    ranks_by_key = {int(keys[at]): sorted(ranks[at : at + 2].tolist()) for at in clashes[:1000]}
    offenders = [
        f"{names(one).get(key, 'a LoRA factor')} on ranks {one} and {other}"
        for key, (one, other) in sorted(ranks_by_key.items(), key=lambda item: item[1])[:100]
    ]
    raise Error(listing(_DIFFERENT, sorted(offenders)))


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


def _summarize_padding(
    local_plan: LocalSavePlan, number: int, values: torch.Tensor, loaded: int
) -> list[ExtraRows]:
    """Summarizes the region with that number, whose rows lie beyond `vocab_size`.

    It returns nothing for a bias, whose values repeat by chance, or for parts of rows.
    """
    name, origin, view, *_ = local_plan.regions[number]
    width = math.prod(local_plan.tensors[name].shape[1:])
    if width == 1 or view.axes != ((view.numel, 1),) or view.numel % width:
        return []
    rows = range(view.offset // width, (view.offset + view.numel) // width)
    trained = local_plan.summary.tied is not False or "embedding" not in origin
    return [summarize_rows(name, rows, values.reshape(-1, width), loaded, trained=trained)]


def _key(identity: tuple[object, ...]) -> int:
    digest = hashlib.blake2b(repr(tuple(identity)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _buffers_to_sample(local: LocalTensor) -> list[torch.Tensor]:
    """Returns tensors that are laid out as those of `local.read()`, if they can be had cheaply.

    Where the saved values are computed, these are what they are computed from: FP8 data, or the
    weight that an adapter is merged into.
    """
    tensor = local.tensor
    if local.unallocated:
        return []
    if not local.computed:
        return local.read()
    if fp8 := local.quantized():
        return [fp8.qdata[0].tensor]
    alike = addressable(tensor) and tensor.is_contiguous() and local.shapes == [tensor.shape]
    return [tensor] if alike else []


def _keyed(factors: Iterable[Factor]) -> Iterator[_KeyedShard]:
    for identity, values in factors:
        (window,) = Window.box([0], [values.numel()], [1])
        yield _key(identity), values.contiguous(), window


def _fingerprints(shards: Iterable[_KeyedShard]) -> bytes:
    """Returns each shard's key and the CRC of its sampled elements, as pairs of int64."""
    pairs, batches = array("q"), defaultdict[torch.device, dict[int, torch.Tensor]](dict)

    def flush(batch: dict[int, torch.Tensor]) -> None:
        start, joined = 0, torch.cat(list(batch.values())).cpu().numpy().data
        for key, sample in batch.items():
            pairs.extend((key, crc32(joined[start : (start := start + sample.shape[0])])))
        batch.clear()

    for key, tensor, window in shards:
        if tensor.is_cpu:
            pairs.extend((key, crc32(_sample_on_host(tensor, window))))
            continue
        device = tensor.device
        batches[device][key] = _sample_on_device(tensor, window)
        if len(batches[device]) == _SHARDS_PER_COPY:
            flush(batches[device])
    for batch in filter(None, batches.values()):
        flush(batch)
    return pairs.tobytes()


def _sample_on_device(tensor: torch.Tensor, window: Window) -> torch.Tensor:
    """Returns the bytes of a shard's sampled elements, on its own device."""
    offsets, span = _sampled_offsets(window.axes, tensor.device)
    flat = tensor.as_strided((span,), (1,), tensor.storage_offset() + window.offset)
    return as_integers(flat).index_select(0, offsets).view(torch.uint8)


def _sample_on_host(tensor: torch.Tensor, window: Window) -> bytes:
    """Returns the same bytes without torch's calls, which would hold up a training loop."""
    (offsets, span), itemsize = _offsets_on_host(window.axes), tensor.itemsize
    memory = host_bytes(tensor, window.offset, span * itemsize, itemsize)
    return np.frombuffer(memory, f"V{itemsize}").take(offsets).tobytes()


@lru_cache(maxsize=128)
def _offsets_on_host(axes: tuple[Axis, ...]) -> tuple[NDArray[np.int64], int]:
    offsets, span = _sampled_offsets(axes, torch.device("cpu"))
    return offsets.numpy(), span


@lru_cache(maxsize=128)
def _sampled_offsets(axes: tuple[Axis, ...], device: torch.device) -> tuple[torch.Tensor, int]:
    """Returns where a flat window's sampled elements lie in memory, and how far the window spans.

    They are chosen by their order in the stored tensor, so the strides of a replica do not matter.
    """
    numel = math.prod(axis.size for axis in axes)
    order = torch.arange(min(numel, _RUNS * _RUN_LENGTH), device="cpu")
    if numel > len(order):
        order = order // _RUN_LENGTH * (numel - _RUN_LENGTH) // (_RUNS - 1) + order % _RUN_LENGTH
    offsets = torch.zeros_like(order)
    for axis in reversed(axes):
        offsets += order % axis.size * axis.stride
        order = order // axis.size
    return offsets.to(device), 1 + sum((axis.size - 1) * axis.stride for axis in axes)
