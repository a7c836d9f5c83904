"""`export_weights`: a sharded model as whole HF-named tensors, for an engine's `load_weights`."""

import os
import sys
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from dcp_hf.dcp.reader import HFReader
from dcp_hf.dcp.save_planner import HFSavePlanner
from dcp_hf.engine.exchange import ExchangePlan
from dcp_hf.engine.samples import Samples, check_replicas
from dcp_hf.errors import Error
from dcp_hf.planners.save.vocabulary import rows_in_use
from dcp_hf.storage.options import parse_size
from dcp_hf.sync.buckets import Gathering, Whole, plan_buckets
from dcp_hf.sync.ranks import Ranks
from dcp_hf.sync.sending import Sender, Shelf, host
from dcp_hf.sync.supply import Supply
from dcp_hf.sync.whereabouts import State, as_dict
from dcp_hf.sync.witnesses import Witnesses

Bucket = list[tuple[str, torch.Tensor]]

_STOPPED = (
    "The loop over export_weights ended before the last bucket. Every rank must take all buckets, "
    "or all must stop at the same one. To skip tensors, filter each bucket."
)


class _Orders(NamedTuple):
    """From the leader to a rank."""

    buckets: list[list[Whole]]
    config: dict[str, Any]
    factors: ExchangePlan | None
    witnesses: Witnesses


class Export(Iterator[Bucket]):
    """The buckets of `export_weights`.

    Attributes:
        config: The `config.json`, or `adapter_config.json`, that describes the tensors.
    """

    def __init__(self, buckets: Generator[Bucket, None, None], config: dict[str, Any]) -> None:
        self._buckets, self.config = buckets, config

    def __next__(self) -> Bucket:
        return next(self._buckets)

    def close(self) -> None:
        """Tells the other ranks that this one has stopped. Dropping the iterator does so too."""
        self._buckets.close()


def export_weights(
    state: State | None,
    *,
    source: str | os.PathLike[str] | HFReader | None = None,
    config: Mapping[str, Any] | object = None,
    planner: HFSavePlanner | None = None,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    rank: int | None = None,
    bucket_size: int | str = "256MiB",
    group: "dist.ProcessGroup | None" = None,
) -> Export:
    """The tensors that a save would write, whole, in lists of `(name, tensor)`.

        for bucket in dcp_hf.export_weights(state, source=base):
            engine.load_weights(bucket)

    Every rank of the group calls it and takes every bucket, and may rename, filter or keep what is
    in them. If some ranks stop early, the others get an `Error`. Any error is raised on every rank.

    Args:
        state: This rank's state dict: whatever a save takes. None on a rank that only receives.
        source: As for `HFWriter`. Its weights are not sent.
        config: As for `HFWriter`.
        planner: The options of a save, such as `HFSavePlanner(adapter="default")`.
        dtype: As for `HFWriter`. By default each tensor keeps the model's.
        quantize: "fp8", "fp8-channel", or "source" if that is in FP8. Codes and their scales come
            in the same bucket.
        rank: The one rank of the group that gets the tensors, while the others get empty buckets.
            By default, all get them.
        bucket_size: The most that a bucket's values may take, unless a single tensor is larger.
        group: The process group. By default, the whole world.
    """
    ranks, limit = Ranks(group), parse_size(bucket_size)
    sender, shelf, samples = None, None, Samples()
    with ranks.deferring():
        if not limit:
            raise Error(f'bucket_size must be a size, such as "256MiB", not {bucket_size!r}.')
        if rank is not None and not (type(rank) is int and 0 <= rank < ranks.count):
            raise Error(f"rank must be None or one of the group's {ranks.count}, not {rank!r}.")
        if given := as_dict(state):
            sender = Sender(planner, source, config, ranks.count, dtype, quantize)
            samples = sender.samples(shelf := sender.once(given))
    ranks.agree()
    if (leader := ranks.first(bool(sender))) is None:
        raise Error("No rank's state dict has a tensor to export: pass model.state_dict().")
    calls = ranks.gather(leader, (host(), (rank, limit), samples))

    def plan(bids: list[Any]) -> list[_Orders]:
        assert sender is not None
        if len({options for _, options, _ in calls}) > 1:
            raise Error("The ranks differ in rank= or bucket_size=: give all the same.")
        hosts, _, sampled = zip(*calls, strict=True)
        in_use = rows_in_use(rows for each in sampled for rows in each.extra_rows)
        supply = Supply(sender.options, bids, hosts, in_use)
        check_replicas([each.fingerprints for each in sampled], lambda rank: bids[rank].local_plan)
        buckets, own = plan_buckets(supply, rank, limit), (supply.factors, supply.witnesses)
        return [_Orders(buckets, supply.config, *each) for each in zip(*own, strict=True)]

    orders = ranks.decide(leader, sender and sender.bid, plan)
    factors = ranks.together(lambda: shelf.factor_messages(ranks, orders.factors) if shelf else [])
    with ranks.passing(factors):
        pass
    orders.witnesses.check(ranks, shelf, limit)
    buckets = _buckets(ranks, shelf, orders.buckets, rank)
    # A generator that has not started would not notice that it is dropped.
    next(buckets)
    return Export(buckets, orders.config)


def _buckets(
    ranks: Ranks, shelf: Shelf | None, plan: list[list[Whole]], receiver: int | None
) -> Generator[Bucket, None, None]:
    """First gives an empty bucket that does not count."""
    held = list(shelf.tensors) if shelf and ranks.count == 1 else []
    device = held[0].tensor.device if held else ranks.device
    # Handed over by `pop`, so that a bucket is freed as soon as the caller is done with it.
    ready: list[Bucket] = [[]]
    for bucket in plan:
        try:
            yield ready.pop()
        except GeneratorExit:
            _stop(ranks)
            raise
        ready.append(_gathered(ranks, shelf, bucket, receiver, device))
    yield ready.pop()


@torch.no_grad()
def _gathered(
    ranks: Ranks,
    shelf: Shelf | None,
    bucket: list[Whole],
    receiver: int | None,
    device: torch.device,
) -> Bucket:
    gathering = ranks.together(lambda: Gathering(ranks, shelf, bucket, receiver))
    with ranks.passing(gathering.messages):
        pass
    return ranks.together(lambda: list(gathering.tensors(device)))


def _stop(ranks: Ranks) -> None:
    """Meets the others at the start of their next bucket, or as they stop too."""
    if not sys.is_finalizing() and ranks.connected:
        with ranks.deferring():
            raise Error(_STOPPED)
        with suppress(Error):
            ranks.agree()
