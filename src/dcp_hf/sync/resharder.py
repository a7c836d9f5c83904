"""This module has `Resharder`, which fills an engine's shards from a trainer's, rank to rank."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from dcp_hf import model_config
from dcp_hf.catalog import Listed
from dcp_hf.collectives.ranks import Message, Ranks
from dcp_hf.dcp.load_planner import HFLoadPlanner
from dcp_hf.dcp.reader import HFReader
from dcp_hf.dcp.save_planner import HFSavePlanner
from dcp_hf.engine.buffers import allocate
from dcp_hf.engine.exchange import ExchangePlan
from dcp_hf.engine.report import Report
from dcp_hf.engine.samples import Samples, check_replicas
from dcp_hf.errors import Error
from dcp_hf.planners.save.options import OutputMetadata
from dcp_hf.planners.save.vocabulary import rows_in_use
from dcp_hf.quant.schemes import CONFIG_KEY, settings_in
from dcp_hf.saving.planning import saves_adapter
from dcp_hf.storage.options import parse_budget
from dcp_hf.sync.global_plan import GlobalSendPlan
from dcp_hf.sync.quantized import EncodingPlan
from dcp_hf.sync.receiving import (
    AdapterCatalog,
    QuantizedCatalog,
    ReceivePlan,
    Receiver,
    token_counts,
)
from dcp_hf.sync.rounds import Round, RoundExecutor
from dcp_hf.sync.routes import Transfer, plan_routes
from dcp_hf.sync.sending import Sender, SendTensors, exchange_norms, host, with_quantizer
from dcp_hf.sync.state import CHANGED, State, as_dict
from dcp_hf.sync.ties import TieChecks
from dcp_hf.tensors.local import LocalTensors


class _RankPlan(NamedTuple):
    """A `_RankPlan` is what the coordinator of a `Resharder` sends to one rank."""

    rounds: list[list[Transfer]]
    factors: ExchangePlan | None
    tie_checks: TieChecks
    encoding: EncodingPlan | None
    # No rank receives these tensors.
    unused: list[str]
    # This rank receives these tensors, and their sender computes or shifts the values.
    inexact: set[str]


class Resharder:
    """A `Resharder` plans once how one model's shards fill another's, and sends only those bytes.

        resharder = dcp_hf.Resharder(send=trainer_state, receive=engine_state, source=base)
        for step in steps:
            ...
            resharder.sync(send=trainer_state, receive=engine_state)

    Every rank of the group makes it and calls `sync`, with the sides that it has: either, both or
    neither. Planning reads no tensor's data, and none is kept. An error is raised on every rank.

    Args:
        send: This rank's state dict of the trained model: whatever a save takes.
        receive: This rank's state dict of the model to fill in place: whatever a load takes.
        source: As for `HFWriter`, on the sending ranks. Its weights are not sent.
        config: As for `HFWriter`, on the sending ranks.
        quantize: As for `HFWriter`, on the sending ranks. They then send quantized data and scales,
            which `receive` must hold as a checkpoint of that scheme stores them.
        save_planner: The options for `send`.
        load_planner: The options for `receive`.
        group: The process group that has both sides. By default, the whole world.
        memory_budget: The most that a rank's buffers may take. The smallest of any rank's counts.
    """

    def __init__(
        self,
        *,
        send: State | None = None,
        receive: State | None = None,
        source: str | os.PathLike[str] | HFReader | None = None,
        config: Mapping[str, Any] | object = None,
        quantize: str | None = None,
        save_planner: HFSavePlanner | None = None,
        load_planner: HFLoadPlanner | None = None,
        group: "dist.ProcessGroup | None" = None,
        memory_budget: int | str = "256MiB",
    ) -> None:
        ranks = self._ranks = Ranks(group)
        sender, receiver, global_plan, state = None, None, None, dict[str, object]()
        with ranks.deferring_errors():
            self._budget, receive_state = parse_budget(memory_budget), as_dict(receive)
            tokens = token_counts(receive_state, load_planner)
            state = as_dict(send)
        coordinator = ranks.first(bool(state))
        with ranks.deferring_errors():
            if state:
                first = ranks.own == coordinator
                sender = Sender(
                    save_planner, source, config, ranks.count, None, quantize, is_coordinator=first
                )
                sender.make_plan(state)
        ranks.raise_deferred()
        first_receiver = ranks.first(bool(receive_state))
        if coordinator is None or first_receiver is None:
            raise Error("Some rank of the group must pass send=, and some rank receive=.")

        def plan_sending(send_plans: list[Any]) -> list[Listed]:
            nonlocal global_plan
            assert sender is not None
            hosts, loaded, counts = zip(*rank_facts, strict=True)
            in_use = max(*loaded, _receivers_tokens(sender, set().union(*counts)))
            global_plan = GlobalSendPlan(sender.options, send_plans, hosts, in_use)
            self._local_plans = [plan and plan.local_plan for plan in send_plans]
            self._vocab_size = global_plan.vocab_size
            return [_catalog(sender, global_plan)] * len(send_plans)

        def plan_transfers(gathered: list[Any]) -> list[_RankPlan]:
            assert global_plan is not None
            receive_plans, budgets = zip(*gathered, strict=True)
            return _plan_ranks(global_plan, receive_plans, min(budgets))

        self._coordinator = coordinator
        loaded_rows = sender.loaded_rows if sender else 0
        rank_facts = ranks.gather(coordinator, (host(), loaded_rows, tokens))
        catalog = ranks.plan_on_coordinator(coordinator, sender and sender.plan, plan_sending)
        receiver = ranks.run_step(
            lambda: Receiver(receive_state, load_planner, catalog) if receive_state else None
        )
        rank_plan = ranks.plan_on_coordinator(
            coordinator, (receiver and receiver.plan, self._budget), plan_transfers
        )
        if receiver:
            with ranks.deferring_errors():
                receiver.judge_unused(rank_plan.unused, warn=ranks.own == first_receiver)
        ranks.raise_deferred()
        self._sender, self._receiver, self._rank_plan = sender, receiver, rank_plan
        self._rounds = list(map(Round, rank_plan.rounds))
        self._buffer: torch.Tensor | None = None

    def sync(self, *, send: State | None = None, receive: State | None = None) -> Report:
        """Fills `receive` with the present values of `send`, and tells what this rank received.

        The dicts must be laid out as those that were planned for, but may have other memory.
        """
        ranks, rank_plan, started = self._ranks, self._rank_plan, time.perf_counter()
        prepared = ranks.run_step(lambda: self._prepare(send, receive))
        send_tensors, receive_tensors, factors, buffer, samples = prepared
        gathered = ranks.gather(self._coordinator, samples)
        ranks.run_step(lambda: self._check_samples(gathered) if gathered else None)
        with ranks.exchanging(factors):
            pass
        exchange_norms(ranks, send_tensors, rank_plan.factors)
        send_tensors = with_quantizer(
            ranks, self._sender, send_tensors, rank_plan.encoding, self._budget // 4
        )
        rank_plan.tie_checks.check(ranks, send_tensors, self._budget)
        receiver = self._receiver
        padding = receiver.padding if receiver else ()
        executor = RoundExecutor(ranks, send_tensors, receive_tensors, padding, buffer)
        executor.run(self._rounds)
        ranks.raise_deferred()
        return Report(
            bytes_needed=receiver.bytes_needed if receiver else 0,
            bytes_moved=executor.bytes_moved,
            bytes_staged=executor.bytes_staged,
            requests=executor.requests,
            seconds=time.perf_counter() - started,
            missing=sorted(receiver.missing) if receiver else [],
            unused=list(rank_plan.unused),
            inexact=sorted(receiver.inexact | rank_plan.inexact) if receiver else [],
        )

    def _check_samples(self, samples: Sequence[Samples]) -> None:
        """Checks on the coordinator that replicas are equal and that no added token is left out."""
        assert self._sender is not None
        check_replicas([each.fingerprints for each in samples], self._local_plans.__getitem__)
        in_use = rows_in_use(rows for each in samples for rows in each.extra_rows)
        if in_use > self._vocab_size and not self._sender.options.states_vocabulary:
            raise Error(
                f"The trainer uses {in_use} rows of its embedding or head, and those of its added "
                "tokens would not be sent. Give the receiving model as many, and make the "
                f'Resharder with config={{"vocab_size": {in_use}}}.'
            )

    def _prepare(
        self, send: State | None, receive: State | None
    ) -> tuple[SendTensors | None, LocalTensors | None, list[Message], torch.Tensor, Samples]:
        """Returns this step's tensors, factor messages, buffer and samples, with no collective."""
        send_state, receive_state, device = as_dict(send), as_dict(receive), self._ranks.device
        if (bool(send_state), bool(receive_state)) != (bool(self._sender), bool(self._receiver)):
            raise Error(CHANGED.format("This rank's send= or receive="))
        send_tensors = self._sender.find_tensors(send_state) if self._sender else None
        receive_tensors = self._receiver.find_tensors(receive_state) if self._receiver else None
        exchange = self._rank_plan.factors
        factors = send_tensors.factor_messages(self._ranks, exchange) if send_tensors else []
        if (buffer := self._buffer) is None:
            size = max((each.size for each in self._rounds), default=0)
            buffer = allocate(size, device=device)
            # A host buffer is kept, since new pages have to be faulted in. A device's memory is
            # scarce, and torch caches it anyway.
            self._buffer = buffer if buffer.is_cpu else None
        samples = self._sender.samples(send_tensors) if self._sender and send_tensors else Samples()
        return send_tensors, receive_tensors, factors, buffer, samples


def _receivers_tokens(sender: Sender, counts: Iterable[int]) -> int:
    """Returns the size of the receivers' text vocabulary. A smaller table is not the text's."""
    stated = model_config.text_of(sender.options.config).get("vocab_size")
    return min((n for n in counts if type(stated) is not int or n >= stated), default=0)


def _catalog(sender: Sender, global_plan: GlobalSendPlan) -> Listed:
    """Returns the catalog of the checkpoint that a save would give, for the receivers to load."""
    if global_plan.weights:
        config, source = global_plan.config, sender.options.source
        if source and not settings_in(config):
            # The source has its settings in a file of their own.
            config = {**config, CONFIG_KEY: dict(source.scheme.settings)}
        return QuantizedCatalog(global_plan.tensors, config, global_plan.weights.values())
    if not saves_adapter(sender.options):
        return Listed(global_plan.tensors, global_plan.config)
    base = OutputMetadata(sender.options, sender.plan.local_plan.summary)
    if sender.options.source:
        sender.options.source.prefetch_headers(base.names)
    tensors = {name: base.info(name) for name in base.names}
    return AdapterCatalog(global_plan.tensors, global_plan.config, Listed(tensors, base.config))


def _plan_ranks(
    global_plan: GlobalSendPlan, receive_plans: Sequence[ReceivePlan | None], budget: int
) -> list[_RankPlan]:
    """Returns each rank's plan, once the receivers' ties have been added to the checks."""
    for tie in dict.fromkeys(tie for each in receive_plans if each for tie in each.ties):
        global_plan.compare_at_each_step(*tie)
    used = {name for each in receive_plans if each for name in each.used}
    unused = sorted(set(map(global_plan.weight_of, global_plan.tensors)) - used)
    rank_plans = []
    for rank, rounds in enumerate(plan_routes(global_plan, receive_plans, budget)):
        received = (transfer for each in rounds for transfer in each if transfer.receiver == rank)
        inexact = {
            global_plan.weight_of(t.name)
            for t in received
            if t.shift or t.name in global_plan.computed
        }
        factors, tie_checks = global_plan.factors[rank], global_plan.tie_checks[rank]
        rank_plans.append(
            _RankPlan(rounds, factors, tie_checks, global_plan.encodings[rank], unused, inexact)
        )
    return rank_plans
