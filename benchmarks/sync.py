"""This benchmark times `Resharder` against gathering and slicing each tensor, on 4 gloo ranks.

The trainer's shards are DTensors, so that the baseline can know them. The engine has vLLM's fused
tensors. The baseline gathers only among the ranks that share a tensor, into memory that it keeps,
and copies each slice straight from the gathered shards to its place.
"""

import time
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import dcp_hf
from benchmarks import checkpoints
from benchmarks.race import peak_growth, race
from harness import worlds

LAYERS, WORLD = 1, 4
# A case has the trainer's mesh of replicas by shards, whether it shards every tensor by rows, and
# the engine's ranks.
CASES = {
    "FSDP=4 to TP=4, colocated": ([[0, 1, 2, 3]], True, [0, 1, 2, 3]),
    "TP=2 x DP=2 to TP=4, colocated": ([[0, 1], [2, 3]], False, [0, 1, 2, 3]),
    "FSDP=2 to TP=2, on separate ranks": ([[0, 1]], True, [2, 3]),
}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
TENSORS = checkpoints.tensors(LAYERS)


def _values(name):
    shape, generator = TENSORS[name][0], torch.Generator().manual_seed(list(TENSORS).index(name))
    return torch.randint(1 << 14, shape, generator=generator, dtype=torch.int16).view(
        torch.bfloat16
    )


def _part(whole, dim, ranks, rank):
    return whole if dim is None else whole.chunk(ranks, dim)[rank]


def _engine(tp):
    """Returns an engine rank's state dict, and views of its tensors by HF name."""
    views = {
        name: torch.zeros([n // tp if at == dim else n for at, n in enumerate(shape)]).bfloat16()
        for name, (shape, dim) in TENSORS.items()
    }
    state = dict(views)
    for fused, parts in FUSED.items():
        for first in [name for name in views if f".{parts[0]}." in name]:
            names = [first.replace(parts[0], part) for part in parts]
            joined = state[first.replace(parts[0], fused)] = torch.cat([*map(state.pop, names)])
            views.update(zip(names, joined.split([len(views[n]) for n in names]), strict=True))
    return state, views


class GatherAndSlice:
    """`GatherAndSlice` is the baseline. It broadcasts whole tensors to an engine on other ranks."""

    def __init__(self, trainers, cuts, engines, local, views):
        self.cuts, self.engines, self.local, self.views = cuts, engines, local, views
        groups = [(ranks, dist.new_group(ranks)) for ranks in trainers]
        self.group = next((group for ranks, group in groups if dist.get_rank() in ranks), None)
        self.shards, self.root = len(trainers[0]), trainers[0][0]
        self.onward = None if self.root in engines else dist.new_group([self.root, *engines])
        most = max(torch.Size(shape).numel() for shape, _ in TENSORS.values())
        self.scratch, self.received = torch.zeros(most, dtype=torch.bfloat16), 0

    def __call__(self, *, collective):
        own, self.received = dist.get_rank(), 0
        for name, (shape, _) in TENSORS.items():
            cut = self.cuts[name]
            count = 1 if cut is None else self.shards
            sizes = [size // count if dim == cut else size for dim, size in enumerate(shape)]
            shards = self.scratch[: torch.Size(shape).numel()].view(count, *sizes)
            if self.local:
                self._gather(self.local[name], shards, collective)
            if self.onward is not None and own in (self.root, *self.engines):
                dist.broadcast(shards, self.root, self.onward)
                self.received += shards.nbytes * (own != self.root)
            if self.views:
                self._slice(name, shards, cut or 0)

    def _gather(self, local, shards, collective):
        """Gathers by all-gather or by broadcasts. gloo's all-gather copies through a buffer."""
        self.received += shards.nbytes - local.nbytes
        if len(shards) == 1:
            shards[0] = local
        elif collective:
            dist.all_gather(list(shards), local, self.group)
        else:
            shards[dist.get_rank(self.group)] = local
            send = partial(dist.broadcast, group=self.group, async_op=True)
            for work in [send(each, group_src=rank) for rank, each in enumerate(shards)]:
                work.wait()

    def _slice(self, name, shards, cut):
        tp, rank, dim = len(self.engines), self.engines.index(dist.get_rank()), TENSORS[name][1]
        if cut == 0:
            self.views[name].copy_(_part(shards.flatten(0, 1), dim, tp, rank))
        else:
            within = tp // len(shards)
            self.views[name].copy_(_part(shards[rank // within], dim, within, rank % within))


def timed(trainers, by_rows, engines, rounds):
    """Runs one case on one rank, and returns its times, traffic, planning time and peak memory."""
    own, mesh = dist.get_rank(), DeviceMesh("cpu", trainers)
    cuts = {name: 0 if by_rows else dim for name, (_, dim) in TENSORS.items()}
    local, send, receive, views, planner = {}, {}, {}, {}, None
    for name, cut in cuts.items() if own in mesh.mesh else ():
        local[name] = _part(_values(name), cut, mesh.size(1), mesh.get_local_rank(1)).clone(
            memory_format=torch.contiguous_format
        )
        placements = [Replicate(), Replicate() if cut is None else Shard(cut)]
        send[name] = DTensor.from_local(local[name], mesh, placements)
    if own in engines:
        tp, rank = len(engines), engines.index(own)
        receive, views = _engine(tp)
        planner = dcp_hf.HFLoadPlanner(layout=dcp_hf.rank_layout("vllm", tp=tp, tp_rank=rank))

    started, config = time.perf_counter(), checkpoints.config(LAYERS)
    resharder = dcp_hf.Resharder(send=send, receive=receive, config=config, load_planner=planner)
    planning = time.perf_counter() - started
    baseline = GatherAndSlice(trainers, cuts, engines, local, views)
    contenders = {
        "Resharder": partial(resharder.sync, send=send, receive=receive),
        "gather and slice (all-gather)": partial(baseline, collective=True),
        "gather and slice (broadcasts)": partial(baseline, collective=False),
    }
    growth = peak_growth(contenders["Resharder"])
    for contender in contenders.values():
        for view in views.values():
            view.zero_()
        contender()
        for name, view in views.items():
            assert torch.equal(view, _part(_values(name), TENSORS[name][1], tp, rank)), name
    results = race(contenders, rounds, dist.barrier, dist.barrier)
    kept = sum(tensor.nbytes for tensor in receive.values())
    received = {"Resharder": contenders["Resharder"]().bytes_moved}
    received["gather and slice"] = baseline.received
    return results, {name: size / kept for name, size in received.items() if kept}, planning, growth


def report(options):
    size = sum(2 * torch.Size(shape).numel() for shape, _ in TENSORS.values())
    for case, arguments in CASES.items():
        if options.only not in (label := f"sync, {case}"):
            continue
        ranks = worlds.run(WORLD, timed, *arguments, options.rounds, seconds=None)
        results, shares, planning, growth = zip(*ranks, strict=True)
        print(f"\n{label}: {size / 1e6:,.0f} MB")
        ours = results[0]["Resharder"].seconds
        for name, result in sorted(results[0].items(), key=lambda each: each[1].seconds):
            most = max(each.get(name, 0) for each in shares)
            print(
                f"  {result.variant:<32}{1e3 * result.seconds:7.1f} ms  "
                f"{result.seconds / ours:5.2f} x Resharder   receives {most:.2f} x kept"
            )
        print(f"  planned in {max(planning):.2f} s; buffers {max(growth) / 1e6:.0f} MB", flush=True)
