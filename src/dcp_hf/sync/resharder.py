"""`Resharder`: from a trainer's shards to an engine's, point to point."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from dcp_hf import model_config
from dcp_hf.catalog import Listed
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
from dcp_hf.saving.planning import saves_adapter
from dcp_hf.storage.options import parse_budget
from dcp_hf.sync.ranks import Message, Ranks
from dcp_hf.sync.receiving import Adapter, Demand, Receiver, token_counts
from dcp_hf.sync.rounds import Courier, Round
from dcp_hf.sync.routes import Parcel, plan_routes
from dcp_hf.sync.sending import Sender, Shelf, host
from dcp_hf.sync.supply import Supply
from dcp_hf.sync.whereabouts import CHANGED, State, as_dict
from dcp_hf.sync.witnesses import Witnesses
from dcp_hf.tensors.local import LocalTensors


class _Orders(NamedTuple):
    """From the leader to a rank."""

    rounds: list[list[Parcel]]
    factors: ExchangePlan | None
    witnesses: Witnesses
    unused: list[str]
    # Of what it receives, the tensors that the sender computes or shifts.
    inexact: set[str]


class Resharder:
    """Plans once how one model's shards fill another's, and then sends each rank its own bytes.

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
        save_planner: HFSavePlanner | None = None,
        load_planner: HFLoadPlanner | None = None,
        group: "dist.ProcessGroup | None" = None,
        memory_budget: int | str = "256MiB",
    ) -> None:
        ranks = self._ranks = Ranks(group)
        sender, receiver, supply = None, None, None
        with ranks.deferring():
            self._budget, wanted = parse_budget(memory_budget), as_dict(receive)
            tokens = token_counts(wanted, load_planner)
            if state := as_dict(send):
                sender = Sender(save_planner, source, config, ranks.count)
                sender.plan(state)
        ranks.agree()
        leader, first_receiver = ranks.first(bool(sender)), ranks.first(bool(wanted))
        if leader is None or first_receiver is None:
            raise Error("Some rank of the group must pass send=, and some rank receive=.")

        def describe(bids: list[Any]) -> list[Listed]:
            nonlocal supply
            assert sender is not None
            hosts, loaded, counts = zip(*seen, strict=True)
            in_use = max(*loaded, _receivers_tokens(sender, set().union(*counts)))
            supply = Supply(sender.options, bids, hosts, in_use)
            self._inventories = [bid and bid.local_plan for bid in bids]
            self._vocab_size = supply.vocab_size
            return [_catalog(sender, supply)] * len(bids)

        def route(bids: list[Any]) -> list[_Orders]:
            assert supply is not None
            return _orders(supply, [demand for demand, _ in bids], min(n for _, n in bids))

        self._leader = leader
        seen = ranks.gather(leader, (host(), sender.loaded_rows if sender else 0, tokens))
        catalog = ranks.decide(leader, sender and sender.bid, describe)
        receiver = ranks.together(
            lambda: Receiver(wanted, load_planner, catalog) if wanted else None
        )
        orders = ranks.decide(leader, (receiver and receiver.demand, self._budget), route)
        if receiver:
            with ranks.deferring():
                receiver.judge(orders.unused, warn=ranks.own == first_receiver)
        ranks.agree()
        self._sender, self._receiver, self._orders = sender, receiver, orders
        self._rounds = list(map(Round, orders.rounds))
        self._buffer: torch.Tensor | None = None

    def sync(self, *, send: State | None = None, receive: State | None = None) -> Report:
        """Fills `receive` with the present values of `send`, and tells what this rank received.

        The dicts must be laid out as those that were planned for, but may have other memory.
        """
        ranks, orders, started = self._ranks, self._orders, time.perf_counter()
        shelf, dock, factors, buffer, samples = ranks.together(lambda: self._prepare(send, receive))
        gathered = ranks.gather(self._leader, samples)
        ranks.together(lambda: self._check(gathered) if gathered else None)
        with ranks.passing(factors):
            pass
        orders.witnesses.check(ranks, shelf, self._budget)
        courier = Courier(
            ranks, shelf, dock, self._receiver.padding if self._receiver else (), buffer
        )
        courier.run(self._rounds)
        ranks.agree()
        receiver = self._receiver
        return Report(
            bytes_needed=receiver.bytes_needed if receiver else 0,
            bytes_moved=courier.bytes_moved,
            bytes_staged=courier.bytes_staged,
            requests=courier.requests,
            seconds=time.perf_counter() - started,
            missing=sorted(receiver.missing) if receiver else [],
            unused=list(orders.unused),
            inexact=sorted(receiver.inexact | orders.inexact) if receiver else [],
        )

    def _check(self, samples: Sequence[Samples]) -> None:
        """Checks on the leader what a save checks in the senders' values."""
        assert self._sender is not None
        check_replicas([each.fingerprints for each in samples], self._inventories.__getitem__)
        in_use = rows_in_use(rows for each in samples for rows in each.extra_rows)
        if in_use > self._vocab_size and not self._sender.options.states_vocabulary:
            raise Error(
                f"The trainer uses {in_use} rows of its embedding or head, and those of its added "
                "tokens would not be sent. Give the receiving model as many, and make the "
                f'Resharder with config={{"vocab_size": {in_use}}}.'
            )

    def _prepare(
        self, send: State | None, receive: State | None
    ) -> tuple[Shelf | None, LocalTensors | None, list[Message], torch.Tensor, Samples]:
        given, wanted, device = as_dict(send), as_dict(receive), self._ranks.device
        if (bool(given), bool(wanted)) != (bool(self._sender), bool(self._receiver)):
            raise Error(CHANGED.format("This rank's send= or receive="))
        shelf = self._sender.shelf(given) if self._sender else None
        dock = self._receiver.dock(wanted) if self._receiver else None
        factors = shelf.factor_messages(self._ranks, self._orders.factors) if shelf else []
        if (buffer := self._buffer) is None:
            size = max((each.size for each in self._rounds), default=0)
            buffer = allocate(size, device=device)
            # New host memory has to be faulted in. A device's is scarce, and torch caches it.
            self._buffer = buffer if buffer.is_cpu else None
        samples = self._sender.samples(shelf) if self._sender and shelf else Samples()
        return shelf, dock, factors, buffer, samples


def _receivers_tokens(sender: Sender, counts: Iterable[int]) -> int:
    """Returns the size of the receivers' text vocabulary. A smaller one is another part's."""
    stated = model_config.text_of(sender.options.config).get("vocab_size")
    return min((n for n in counts if type(stated) is not int or n >= stated), default=0)


def _catalog(sender: Sender, supply: Supply) -> Listed:
    """The checkpoint that a save would give, for the receivers to plan their loads from."""
    if not saves_adapter(sender.options):
        return Listed(supply.tensors, supply.config)
    base = OutputMetadata(sender.options, sender.bid.local_plan.summary)
    if sender.options.source:
        sender.options.source.expect(base.names)
    tensors = {name: base.info(name) for name in base.names}
    return Adapter(supply.tensors, supply.config, Listed(tensors, base.config))


def _orders(supply: Supply, demands: Sequence[Demand | None], budget: int) -> list[_Orders]:
    for tie in dict.fromkeys(tie for each in demands if each for tie in each.ties):
        supply.compare(*tie)
    unused = sorted(supply.tensors.keys() - {n for each in demands if each for n in each.used})
    orders = []
    for rank, rounds in enumerate(plan_routes(supply, demands, budget)):
        received = (parcel for each in rounds for parcel in each if parcel.receiver == rank)
        inexact = {p.name for p in received if p.shift or p.name in supply.computed}
        orders.append(
            _Orders(rounds, supply.factors[rank], supply.witnesses[rank], unused, inexact)
        )
    return orders
