"""This module has `export_weights`, which yields a sharded model as whole HF tensors."""

import os
import sys
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from dcp_hf.collectives.ranks import Ranks
from dcp_hf.dcp.reader import HFReader
from dcp_hf.dcp.save_planner import HFSavePlanner
from dcp_hf.engine.exchange import ExchangePlan
from dcp_hf.engine.samples import Samples, check_replicas
from dcp_hf.errors import Error
from dcp_hf.planners.save.options import SaveOptions
from dcp_hf.planners.save.vocabulary import rows_in_use
from dcp_hf.storage.options import parse_size
from dcp_hf.sync.buckets import BucketGather, ExportedTensor, plan_buckets
from dcp_hf.sync.global_plan import GlobalSendPlan
from dcp_hf.sync.quantized import EncodingPlan
from dcp_hf.sync.sending import Sender, SendTensors, exchange_norms, host, with_quantizer
from dcp_hf.sync.state import State, as_dict
from dcp_hf.sync.ties import TieChecks

Bucket = list[tuple[str, torch.Tensor]]

_STOPPED = (
    "The loop over export_weights ended before the last bucket. Every rank must take all buckets, "
    "or all must stop at the same one. To skip tensors, filter each bucket."
)


class _RankPlan(NamedTuple):
    """A `_RankPlan` is what the coordinator of an export sends to one rank."""

    buckets: list[list[ExportedTensor]]
    config: dict[str, Any]
    factors: ExchangePlan | None
    tie_checks: TieChecks
    encoding: EncodingPlan | None


class Export(Iterator[Bucket]):
    """An `Export` is the iterator over buckets that `export_weights` returns.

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
    """Returns the tensors that a save would write, whole, in lists of `(name, tensor)`.

        for bucket in dcp_hf.export_weights(state, source=base):
            engine.load_weights(bucket)

    Every rank of the group calls it and takes every bucket, and may rename, filter or keep what is
    in them. If some ranks stop early, the others get an `Error`. Any error is raised on every rank.

    Args:
        state: This rank's state dict: whatever a save takes. None on a rank that only receives.
        source: As for `HFWriter`. Its weights are not sent.
        config: As for `HFWriter`.
        planner: The planner of a save, such as `HFSavePlanner(adapter="default")`.
        dtype: As for `HFWriter`. By default each tensor keeps the model's.
        quantize: As for `HFWriter`. Each rank quantizes its own shards before it sends them, and
            a weight's data and scales come in one bucket.
        rank: The one rank of the group that gets the tensors, while the others get empty buckets.
            By default, all get them.
        bucket_size: The most that a bucket's tensors may take, unless a single weight is larger.
        group: The process group. By default, the whole world.
    """
    ranks, limit = Ranks(group), parse_size(bucket_size)
    sender, send_tensors, samples, given = None, None, Samples(), dict[str, object]()
    with ranks.deferring_errors():
        if not limit:
            raise Error(f'bucket_size must be a size, such as "256MiB", not {bucket_size!r}.')
        if rank is not None and not (type(rank) is int and 0 <= rank < ranks.count):
            raise Error(f"rank must be None or one of the group's {ranks.count}, not {rank!r}.")
        given = as_dict(state)
    coordinator = ranks.first(bool(given))
    with ranks.deferring_errors():
        if given:
            first = ranks.own == coordinator
            sender = Sender(
                planner, source, config, ranks.count, dtype, quantize, is_coordinator=first
            )
            send_tensors = sender.plan_and_find_tensors(given)
            samples = sender.samples(send_tensors)
    ranks.raise_deferred()
    if coordinator is None:
        raise Error("No rank's state dict has a tensor to export: pass model.state_dict().")
    calls = ranks.gather(coordinator, (host(), (rank, limit), samples))

    def plan(send_plans: list[Any]) -> list[_RankPlan]:
        assert sender is not None
        if len({options for _, options, _ in calls}) > 1:
            raise Error("The ranks differ in rank= or bucket_size=: give all the same.")
        hosts, _, sampled = zip(*calls, strict=True)
        in_use = rows_in_use(rows for each in sampled for rows in each.extra_rows)
        global_plan = GlobalSendPlan(sender.options, send_plans, hosts, in_use)
        check_replicas(
            [each.fingerprints for each in sampled], lambda rank: send_plans[rank].local_plan
        )
        buckets = plan_buckets(global_plan, rank, limit)
        by_rank = zip(
            global_plan.factors, global_plan.tie_checks, global_plan.encodings, strict=True
        )
        return [_RankPlan(buckets, global_plan.config, *each) for each in by_rank]

    rank_plan = ranks.plan_on_coordinator(coordinator, sender and sender.plan, plan)
    factors = ranks.run_step(
        lambda: send_tensors.factor_messages(ranks, rank_plan.factors) if send_tensors else []
    )
    with ranks.exchanging(factors):
        pass
    exchange_norms(ranks, send_tensors, rank_plan.factors)
    budget = SaveOptions.memory_budget
    send_tensors = with_quantizer(ranks, sender, send_tensors, rank_plan.encoding, budget)
    rank_plan.tie_checks.check(ranks, send_tensors, limit)
    buckets = _buckets(ranks, send_tensors, rank_plan.buckets, rank)
    # A generator that has not started would not notice that it is dropped.
    next(buckets)
    return Export(buckets, rank_plan.config)


def _buckets(
    ranks: Ranks,
    send_tensors: SendTensors | None,
    plan: list[list[ExportedTensor]],
    receiver: int | None,
) -> Generator[Bucket, None, None]:
    """Yields an empty bucket, which only starts the generator, and then the planned ones."""
    own_tensors = list(send_tensors.local) if send_tensors and ranks.count == 1 else []
    device = own_tensors[0].tensor.device if own_tensors else ranks.device
    # `pop` leaves no reference here, so a bucket is freed as soon as the caller is done with it.
    ready: list[Bucket] = [[]]
    for bucket in plan:
        try:
            yield ready.pop()
        except GeneratorExit:
            _stop(ranks)
            raise
        ready.append(_gather_bucket(ranks, send_tensors, bucket, receiver, device))
    yield ready.pop()


@torch.no_grad()
def _gather_bucket(
    ranks: Ranks,
    send_tensors: SendTensors | None,
    bucket: list[ExportedTensor],
    receiver: int | None,
    device: torch.device,
) -> Bucket:
    """Returns one bucket, which is empty on a rank that does not receive. All ranks call this."""
    gather = ranks.run_step(lambda: BucketGather(ranks, send_tensors, bucket, receiver))
    with ranks.exchanging(gather.messages):
        pass
    return ranks.run_step(lambda: list(gather.tensors(device)))


def _stop(ranks: Ranks) -> None:
    """Tells the other ranks that this one has left the loop early.

    They learn it at the start of their next bucket, or when they stop too.
    """
    if not sys.is_finalizing() and ranks.connected:
        with ranks.deferring_errors():
            raise Error(_STOPPED)
        with suppress(Error):
            ranks.raise_deferred()
