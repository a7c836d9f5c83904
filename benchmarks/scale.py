"""This module times planning for 1,024 ranks, with meta tensors, sparse files and a fake group.

One rank's figures are from real models: megatron-core's, and transformers' as FSDP2 cuts it. The
coordinator's need every rank's shards. Megatron's are those of `dcp-hf plan`, which a test compares
with the real ones, and FSDP2's are cut here.
"""

import mmap
import pickle
import statistics
import time
from array import array
from dataclasses import replace
from functools import cache, partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import dcp_hf
from benchmarks import deepseek
from benchmarks.race import peak_growth
from dcp_hf.cli.dry_run import DryRun
from dcp_hf.engine.samples import Samples, keys_of
from dcp_hf.layouts.megatron.options import ParallelSizes
from dcp_hf.planners.save.files import FileLimits
from dcp_hf.planners.save.local_plan import plan_local_save
from dcp_hf.planners.save.options import SaveOptions
from dcp_hf.saving.coordinator import Coordinator, LocalPlanMessage
from dcp_hf.state_dict.values import Resolved
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.locations import open_store
from dcp_hf.storage.stores.objects import part_sizes
from dcp_hf.storage.wire import packed, unpacked
from dcp_hf.tensors.pytorch import from_box
from harness import worlds

WORLD, RANK, PER_HOST = 1024, 200, 8
MODELS = {"DeepSeek-V3": (deepseek.V3, 163), "1T": (deepseek.TRILLION, 61)}
DISK, S3 = FileLimits(5 * 10**9, True, None), FileLimits(5 * 10**9, False, part_sizes(256 << 20))


def timed(call):
    started = time.perf_counter()
    return call(), time.perf_counter() - started


def _split(world):
    return ParallelSizes(tp=2, pp=8, ep=min(64, world // 8), etp=1, dp=world // 16)


def _whole_model(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).state_dict()


def _live_state(folder, kind):
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=RANK, world_size=WORLD)
    if kind == "FSDP2":
        mesh = DeviceMesh("cpu", range(WORLD))
        cut = partial(
            distribute_tensor, device_mesh=mesh, placements=[Shard(0)], src_data_rank=None
        )
        return {name: cut(tensor) for name, tensor in _whole_model(folder).items()}
    from harness import cpu_megatron

    ends = {"num_layers_in_first_pipeline_stage": 7, "num_layers_in_last_pipeline_stage": 6}
    sizes = cpu_megatron.Parallel(tp=2, pp=8, ep=64, etp=1, dp=64, config=ends)
    return dcp_hf.megatron.state_dict(cpu_megatron.build(folder, sizes, device="meta"))


def _unallocated():
    """Turns off the refusal of meta tensors, since only planning is timed and it needs no
    memory.
    """
    from dcp_hf.dcp import reader
    from dcp_hf.saving import rank

    reader.check_allocated = rank.check_allocated = lambda tensors: None


def _load_plan(state, folder, chosen):
    """Makes the calls of `dcp.load` up to the gather, and returns the pickled plan's size."""
    reader = dcp_hf.HFReader(folder)
    found = reader.read_metadata()
    chosen.set_up_planner(dict(state), found, False)
    reader.set_up_storage_reader(found, False)
    return len(pickle.dumps(reader.prepare_local_plan(chosen.create_local_plan())))


def _save_plan(state, folder):
    writer, chosen = dcp_hf.HFWriter(folder.with_name("out"), source=folder), dcp_hf.HFSavePlanner()
    chosen.set_up_planner(state, writer.storage_meta())
    writer.set_up_storage_writer(False, rank=RANK)
    return writer.prepare_local_plan(chosen.create_local_plan())


def one_rank(folder, kind, rounds):
    state = _live_state(folder, kind)
    _unallocated()
    turns = [
        (
            timed(dcp.HuggingFaceStorageReader(str(folder)).read_metadata)[1],
            *timed(partial(_load_plan, state, folder, dcp_hf.HFLoadPlanner())),
        )
        for _ in range(rounds)
    ]
    theirs, sent, ours = map(statistics.median, zip(*turns, strict=True))
    unasked = dcp.DefaultLoadPlanner()
    # It would give meta tensors memory.
    torch.distributed.checkpoint.default_planner._init_state_dict = lambda state: None
    saves = [timed(partial(_save_plan, state, folder))[1] for _ in range(2)]
    return theirs, ours, sent, _load_plan(state, folder, unasked), *saves


def _fsdp_items(whole, world, rank):
    items = []
    for name, tensor in whole.items():
        rows = -(-len(tensor) // world)
        start = min(len(tensor), rank * rows)
        offsets = (start, *[0] * (tensor.dim() - 1))
        local = from_box(name, tensor[start : start + rows], tuple(tensor.shape), offsets)
        items.append(((name,), Resolved([local])))
    return items


def _write_items(items):
    """Yields the same shards as DCP's default planner takes them, with a write item for
    each box.
    """
    for _, value in items:
        for local in value.local_tensors:
            (name, shape, windows, _), dtype = local.shards[0], local.tensor.dtype
            for box in (window.bounds for window in windows):
                start, sizes = torch.Size(s.start for s in box), torch.Size(map(len, box))
                chunk = metadata.ChunkStorageMetadata(start, sizes)
                data = planner.TensorWriteData(chunk, _properties(dtype), torch.Size(shape))
                index = metadata.MetadataIndex(name, start)
                yield planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)


_properties = cache(metadata.TensorProperties)


def _options(folder):
    return SaveOptions(Checkpoint(folder))


def _shards(folder, kind, world):
    """Returns a function from a rank to the items of its state dict."""
    if kind == "FSDP2":
        return partial(_fsdp_items, _whole_model(folder), world)
    model = DryRun(dcp_hf.HFReader(folder), _split(world), "disk").model
    items = cache(model.items)
    return lambda rank: items(model.coordinates(rank))


def messages_of(folder, kind, world):
    """Returns what each rank sends to the coordinator."""
    items, options = _shards(folder, kind, world), _options(folder)
    return [_message(rank, plan_local_save(options, items(rank))[0]) for rank in range(world)]


def _message(rank, plan):
    """Meta tensors have no values to sample, so each region's key stands in for its checksum."""
    pairs = array("q", (number for key in keys_of(plan) if key for number in (key, key)))
    host = f"host {rank // PER_HOST}"
    return LocalPlanMessage(host, mmap.PAGESIZE, b"", packed(plan), Samples(pairs.tobytes()))


def ours(folder, kind, messages, limits):
    """Times the coordinator's planning, after it has made its own local plan as every rank has."""
    options, found = _options(folder), {}
    plan_local_save(options, _shards(folder, kind, len(messages))(0))
    store = open_store(folder.with_name("out"), None, options.memory_budget)

    def plan(options):
        return Coordinator(options, messages, store).plan_writes(limits)

    growth = peak_growth(lambda: found.update(first=timed(partial(plan, options))))
    (plans, first), (_, second) = found["first"], timed(partial(plan, _options(folder)))
    writes = [unpacked(write_plan)[0] for write_plan, _, _ in plans.write_plans]
    written = [
        sum(staged.size for staged in write.staged.values())
        + sum(chunk.size for file in write.in_place for chunk in file.chunks)
        + sum(len(part.span) for part in write.all_parts())
        for write in writes
    ]
    return first, second, growth, max(written) / statistics.fmean(written)


def torchs(folder, kind, world):
    items, default = _shards(folder, kind, world), dcp.DefaultSavePlanner()
    empty = planner.SavePlan([], planner_data={})
    plans = [replace(empty, items=list(_write_items(items(rank)))) for rank in range(world)]
    default.set_up_planner({})
    return sum(len(plan.items) for plan in plans), timed(
        partial(default.create_global_plan, plans)
    )[1]


def report(options, scratch):
    def run(function, *arguments):
        return worlds.run(1, function, *arguments, seconds=None)[0]

    @cache
    def checkpoint(model):
        config, files = MODELS[model]
        return deepseek.write(scratch / model, config | deepseek.FP8, files, sparse=True)

    for model, kind in ((model, kind) for model in MODELS for kind in ("Megatron", "FSDP2")):
        if options.only in (label := f"scale, one rank, {model}, {kind}"):
            theirs, seconds, sent, unasked, first, second = run(
                one_rank, checkpoint(model), kind, 3
            )
            print(
                f"\n{label}\n  headers and load plan {seconds:.2f} s, {seconds / theirs:.2f} x "
                f"torch's metadata ({theirs:.2f} s)\n  plan sent {sent / 1e3:.1f} kB, and with no "
                f"planner {unasked / 1e3:.1f} kB\n  save plan {first:.2f} s, then {second:.3f} s",
                flush=True,
            )
        for world in (128, WORLD) if model != "1T" else (WORLD,):
            if options.only not in (label := f"scale, coordinator, {model}, {kind}, {world} ranks"):
                continue
            messages = run(messages_of, checkpoint(model), kind, world)
            count, theirs = run(torchs, checkpoint(model), kind, world)
            print(f"\n{label}\n  torch's default planner {theirs:.1f} s, for {count:,} shards")
            for name, limits in (("a file system", DISK), ("S3", S3)):
                first, second, growth, busiest = run(
                    ours, checkpoint(model), kind, messages, limits
                )
                print(
                    f"  to {name}: {first:.1f} s, {first / theirs:.2f} x torch's, "
                    f"{growth / 1e6:,.0f} MB; then {second:.3f} s; "
                    f"the busiest writes {busiest:.2f} x the mean",
                    flush=True,
                )
