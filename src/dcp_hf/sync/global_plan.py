"""This module merges the senders' plans on the coordinator."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dcp_hf.catalog import TensorInfo
from dcp_hf.engine.exchange import ExchangePlan, add_receivers
from dcp_hf.engine.quantize import exchange_plan
from dcp_hf.pieces import Expr, Stored, Window, contiguous_strides
from dcp_hf.planners.quantized.encode_plan import plan_encodings
from dcp_hf.planners.save.global_plan import GlobalSavePlan
from dcp_hf.planners.save.options import SaveOptions
from dcp_hf.planners.save.regions import LocalPlans, LocalSavePlan
from dcp_hf.planners.save.replicas import ReplicaMap, TensorChunks
from dcp_hf.saving import planning
from dcp_hf.sync.overlaps import overlaps, reversed_window
from dcp_hf.sync.quantized import ENCODED, EncodingPlan, encoded_copy
from dcp_hf.sync.sending import SendPlan
from dcp_hf.sync.ties import TIED, UNEQUAL, ChecksumTerm, TieChecks
from dcp_hf.tensors.copy import Copy

# This maps each rank that holds one part of a tensor to the copy that reads it there.
Replicas = dict[int, Copy]


class GlobalSendPlan:
    """A `GlobalSendPlan` lists the HF tensors that the senders make up, and who holds each part.

    As a save does, it proves that the parts cover each tensor exactly once. `send_plans` has None
    for a rank that does not send. `in_use` is the number of rows of the embedding and the head that
    are known to belong to tokens.

    Attributes:
        tensors: The shape and dtype of each tensor that is sent, in the order of layers.
        parts: The parts of each tensor, each with the ranks that hold it.
        config: The `config.json` or `adapter_config.json` that describes the tensors.
        weights: The weights that are quantized. Their stored tensors are sent in their place.
        computed: The tensors that are quantized, dequantized or merged, and so are rounded.
        encodings: Each rank's part in quantizing, or None if nothing is quantized.
        vocab_size: The number of vocabulary rows that are sent, if the config counts fewer.
        factors: Each rank's plan for the exchange of LoRA factors, or None without a merge.
        tie_checks: Each rank's part in the comparisons of tied tensors.
    """

    def __init__(
        self,
        options: SaveOptions,
        send_plans: Sequence[SendPlan | None],
        hosts: Sequence[str],
        in_use: int,
    ) -> None:
        self._plans = {rank: send_plan for rank, send_plan in enumerate(send_plans) if send_plan}
        planning.check_same_options({rank: plan.digest for rank, plan in self._plans.items()})
        # Replicas' plans are one object, since `Ranks.gather` unpacks equal values once.
        alike: defaultdict[int, list[int]] = defaultdict(list)
        for rank, send_plan in self._plans.items():
            alike[id(send_plan)].append(rank)
        local_plans: LocalPlans = [(self._plans[r[0]].local_plan, r) for r in alike.values()]
        padded = any(local_plan.extra_rows for local_plan, _ in local_plans)
        tokenizers = planning.tokenizer_sizes(options) if padded else []
        local_plans = planning.settle_regions(options, local_plans, in_use, tokenizers)
        for local_plan, ranks in local_plans:
            self._plans |= dict.fromkeys(ranks, _settled(self._plans[ranks[0]], local_plan))
        self.vocab_size = local_plans[0][0].summary.vocab_size
        self._hosts, self._load = hosts, [0] * len(hosts)

        add_receivers(factors := planning.plan_factors(options, local_plans, len(hosts)))
        self.factors: Sequence[ExchangePlan | None] = factors or [None] * len(hosts)
        save_plan = _plan_global_save(options, local_plans, hosts)
        replicas = ReplicaMap(local_plans)
        self.config = save_plan.config
        self.computed = {
            name for ranks in alike.values() for name in self._plans[ranks[0]].computed
        }
        encoded = self._plan_encodings(options, save_plan, replicas)
        self._weight_of = {o.name: name for name, w in self.weights.items() for o in w.stored}
        self.computed.update(self._weight_of)

        self.tensors: dict[str, TensorInfo] = {}
        self.parts: dict[str, list[Replicas]] = {}
        self.tie_checks = [TieChecks([], []) for _ in hosts]
        for name in sorted(replicas.tensors, key=_natural_order):
            if weight := self.weights.get(name):
                for operand in weight.stored:
                    stored = Stored(operand.name, operand.info.shape)
                    self.tensors[stored.name] = operand.info
                    self.parts[stored.name] = [
                        {rank: encoded_copy(stored, view)}
                        for rank, _, view in encoded[stored.name].written
                    ]
                continue
            first, *others = (
                [self._replicas(holders) for _, holders in parts]
                for _, parts in replicas.coverings(name)
            )
            self.tensors[name], self.parts[name] = save_plan.tensors[name], first
            for other in others:
                self._add_tie_check(UNEQUAL, name, _any_replicas(first), _any_replicas(other))

    def weight_of(self, name: str) -> str:
        """Returns the quantized weight that a tensor is part of, or else the tensor's own name."""
        return self._weight_of.get(name, name)

    def _plan_encodings(
        self, options: SaveOptions, save_plan: GlobalSavePlan, replicas: ReplicaMap
    ) -> Mapping[str, TensorChunks]:
        """Sets `weights` and `encodings`, and returns the chunks of the weights' stored tensors."""
        chunks, by_rank, ranks = save_plan.chunks, save_plan.encodings, range(len(self._hosts))
        planned = {each.weight.name: each.weight for own in by_rank.values() for each in own}
        self.weights = {name: planned[name] for name in replicas.tensors if name in planned}
        if len(self.weights) < len(planned):
            # A save would also encode weights from the source's files, and these are not sent.
            itemsizes = dict.fromkeys(replicas.tensors, 1)
            values = replicas.choose_writers(itemsizes, self._hosts, unsplit=self.weights)
            chunks, by_rank = plan_encodings(
                [(weight, values[name]) for name, weight in self.weights.items()],
                from_source=options.quantize == "source",
            )
        self.encodings: Sequence[EncodingPlan | None] = [None] * len(ranks)
        if self.weights:
            encodings = [by_rank.get(rank, []) for rank in ranks]
            add_receivers(exchanges := list(map(exchange_plan, encodings, ranks)))
            self.encodings = list(map(EncodingPlan, encodings, exchanges))
        return chunks

    def choose_sender(self, part: Replicas, receiver: int | None, size: int) -> int:
        """Returns the rank that is to send a part, and adds `size` to that rank's load.

        A receiver that holds the part copies it locally, which adds no load. Otherwise the least
        busy replica sends it, from the receiver's host if any is there.
        """
        if receiver is not None and receiver in part:
            return receiver
        hosts, load = self._hosts, self._load
        near = None if receiver is None else hosts[receiver]
        sender = min(part, key=lambda rank: (hosts[rank] != near, load[rank]))
        load[sender] += size
        return sender

    def compare_at_each_step(self, first: Expr, second: Expr) -> None:
        """Makes each step compare two tensors that a receiver holds as one."""
        names = " and ".join(next(expr.sources()).name for expr in (first, second))
        self._add_tie_check(TIED, names, *map(self._parts_of, (first, second)))

    def _replicas(self, holders: Sequence[tuple[Sequence[int], int | None]]) -> Replicas:
        """Returns the copy by which each holder of a region reads it."""
        return {
            rank: self._plans[rank].copies[region]
            for ranks, region in holders
            if region is not None
            for rank in ranks
        }

    def _parts_of(self, expr: Expr) -> list[tuple[int, Copy]]:
        """Returns the senders' parts of an expression, as windows onto the flattened expression."""
        whole = Window.box([0] * len(expr.shape), expr.shape, contiguous_strides(expr.shape))
        return [
            (rank, copy._replace(window=reversed_window(overlap).flat((1,))))
            for stored, needed in (piece for window in whole for piece in expr.pieces(window))
            if stored
            for rank, copy in _any_replicas(self.parts[stored.name])
            for overlap in overlaps(stored.shape, copy.window, needed)
        ]

    def _add_tie_check(
        self, cause: str, label: str, first: list[tuple[int, Copy]], second: list[tuple[int, Copy]]
    ) -> None:
        """Adds a comparison of two tensors' parts, unless they are the same memory."""
        if _memory(first) == _memory(second):
            return
        number = len(self.tie_checks[0].comparisons)
        for each in self.tie_checks:
            each.comparisons.append((cause, label))
        for sign, parts in ((1, first), (-1, second)):
            for rank, copy in parts:
                self.tie_checks[rank].terms.append(ChecksumTerm(number, sign, copy))


def _settled(send_plan: SendPlan, local_plan: LocalSavePlan) -> SendPlan:
    """Returns the send plan with `local_plan` in it, and with only the extra rows that it keeps."""
    copies = list(send_plan.copies)
    for number in local_plan.extra_rows:
        (window,) = copies[number].window.clip(0, 0, local_plan.regions[number].view.last + 1)
        copies[number] = copies[number]._replace(window=window)
    return send_plan._replace(local_plan=local_plan, copies=copies)


def _memory(parts: list[tuple[int, Copy]]) -> set[tuple[int, Copy]]:
    """Returns the memory that the parts come from, whichever stored tensor they are of."""
    return {(r, c if c.tensor == ENCODED else c._replace(stored=None)) for r, c in parts}


def _any_replicas(parts: list[Replicas]) -> list[tuple[int, Copy]]:
    """Returns one holder of each part, with its copy."""
    return [next(iter(part.items())) for part in parts]


def _plan_global_save(
    options: SaveOptions, local_plans: LocalPlans, hosts: Sequence[str]
) -> GlobalSavePlan:
    """Returns the global plan of a save of the same tensors, which makes all the checks."""
    if options.source and options.drop and not planning.saves_adapter(options):
        # What is not sent stays as the receiver has it, so the config still describes it.
        names = options.source.names
        local_plans = [
            (replace(plan, dropped=[name for name in plan.dropped if name not in names]), ranks)
            for plan, ranks in local_plans
        ]
        options = replace(options, carry=options.drop, drop=())
    return planning.plan_global(options, local_plans, hosts)


def _natural_order(name: str) -> list[tuple[str, int]]:
    """Returns a sort key that puts `layers.2` before `layers.10`."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", name)]
