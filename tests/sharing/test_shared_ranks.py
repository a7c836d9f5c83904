"""Ranks that share their reads: what they may hold, how they may differ, and how they fail.

Each test runs several loads in one world, and a load that follows a failure shows that no rank was
left behind in a collective.
"""

import pickle
import random
import shutil
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import dcp_hf
from dcp_hf import HFLoadPlanner, HFReader
from dcp_hf.collectives.ranks import Ranks
from dcp_hf.dcp import other_planners
from dcp_hf.engine.read import TensorReader
from dcp_hf.storage import outages
from harness import proxy, worlds
from harness.references import CASES
from tests.support import fp8
from tests.support.checksums import flip, seal, spans
from tests.support.fp8 import same_bits, write
from tests.support.loading import assert_same, blanks, load, refusal
from tests.support.saving import save
from tests.support.sharing import assert_shares, shard, stored_bytes, total

GENERATOR = torch.Generator().manual_seed(0)
TENSORS = {name: torch.randn(96, 64, generator=GENERATOR) for name in ("a", "b", "c")}
SMALL = {"share": True, "memory_budget": "16KiB"}


def plain():
    return HFLoadPlanner(layout="plain", allow_unused="*")


def columns(dtype=torch.float32):
    """Returns this rank's state, its tensors and their values. Ranks 0 and 2 are replicas."""
    start = 32 * (dist.get_rank() % 2)
    expected = {name: whole[:, start : start + 32].to(dtype) for name, whole in TENSORS.items()}
    memory = {name: torch.zeros(96, 32, dtype=dtype) for name in TENSORS}
    state = {name: shard(name, memory[name], (96, 64), (0, start))[name] for name in TENSORS}
    return state, memory, expected


def load_columns(path, **options):
    state, memory, expected = columns()
    report = load(state, path, plain(), **SMALL | options)
    assert_same(memory, expected)
    return report


def failures(state, path, planner=None, **options):
    """Returns the errors of a load that must fail, by rank."""
    with pytest.raises(dcp.CheckpointException) as caught:
        load(state, path, planner, **SMALL | options)
    return {rank: str(error) for rank, (error, _) in caught.value.failures.items()}


def load_random_boxes(folders):
    for folder, names in folders:
        # Ranks 0 and 2 draw the same boxes.
        draw, state, memory = random.Random(f"{folder.parent.name} {dist.get_rank() % 2}"), {}, []
        for name, shape in list(names.items())[-2:]:
            starts = [draw.randrange(size // 2 + 1) for size in shape]
            sizes = [draw.randint(1, size - at) for at, size in zip(starts, shape, strict=True)]
            local = torch.zeros(sizes, dtype=draw.choice([torch.float32, torch.bfloat16]))
            memory.append(local.mT.contiguous().mT if draw.random() < 0.3 else local)
            state |= shard(name, memory[-1], shape, starts)
        assert_shares(folder, state.copy, memory, plain, budgets=["256KiB"])


def test_any_box_of_every_quantized_format_gets_the_same_bits(reference):
    folders = [
        (folder, {n: t.shape for n, t in expected.items() if n.endswith(("proj.weight", "proj"))})
        for folder, expected in map(reference, CASES)
    ]
    worlds.run(3, load_random_boxes, folders)


def load_staged_and_whole(folder, shuffled, expected):
    from harness import cpu_engine

    pair = {
        "a.weight": torch.zeros(576, 320, dtype=fp8.E4M3),
        "a.weight_scale_inv": torch.zeros(9, 5),
    }
    assert_shares(folder, pair.copy, pair.values(), budgets=["64KiB"])
    for recipe in () if cpu_engine.REAL else ("mxfp8", "blockwise-fp32"):
        alone, shared = (cpu_engine.quantized(torch.ones(576, 320), recipe) for _ in range(2))
        load({"a.weight": alone}, folder)
        load({"a.weight": shared}, folder, **SMALL)
        assert same_bits(shared.dequantize(), alone.dequantize())
    # Every slab of this format needs all scales of its weight.
    state = blanks(expected)
    assert_shares(shuffled, state.copy, state.values(), budgets=["64KiB"])


def test_tensors_that_are_quantized_anew_are_written_once_though_they_come_in_rounds(
    tmp_path, reference
):
    qdata, scales = fp8.quantize(0.002 * fp8.uneven(576, 320))
    folder = write(tmp_path, {"a.weight": qdata, "a.weight_scale_inv": scales}, fp8.settings())
    worlds.run(2, load_staged_and_whole, folder, *reference("gptq-desc-act"))


def load_unevenly(folder):
    rank = dist.get_rank()
    report = load_columns(folder, memory_budget=["256MiB", "1KiB", "16KiB"][rank])
    assert total(report.bytes_moved) == stored_bytes(folder)
    assert report.bytes_needed == stored_bytes(folder) // 2
    assert report.bytes_needed <= report.bytes_received + report.bytes_moved

    for planner in (plain, lambda: None):
        state = blanks(TENSORS) if rank else {}
        report = load(state, folder, planner(), **SMALL)
        assert_same(state, TENSORS if rank else {})
        assert total(report.bytes_moved) == stored_bytes(folder)
    assert total(load({}, folder, plain(), **SMALL).bytes_moved) == 0

    # Two ranks share while the third reads alone; and then they load without it.
    pair = dist.new_group([1, 2])
    report = load(state := blanks(TENSORS), folder, share=pair if rank else False)
    assert_same(state, TENSORS)
    assert total(report.bytes_moved) == 2 * stored_bytes(folder)
    if rank:
        reader = HFReader(folder, share=pair)
        dcp.load(state := blanks(TENSORS), storage_reader=reader, process_group=pair)
        assert_same(state, TENSORS)
        assert pickle.loads(pickle.dumps(reader)).path == folder
        with pytest.raises(dcp.CheckpointException, match="pass that one"):
            dcp.load(state, storage_reader=HFReader(folder, share=True), process_group=pair)
    else:
        with pytest.raises(dcp_hf.Error, match="not in the group"):
            HFReader(folder, share=pair)


@pytest.mark.representative
def test_ranks_may_differ_in_budget_in_group_and_in_needing_anything(tmp_path):
    worlds.run(3, load_unevenly, write(tmp_path, TENSORS))


class Resolving(dcp.DefaultLoadPlanner):
    def resolve_tensor(self, read_item):
        return super().resolve_tensor(read_item)


class Finishing(dcp.DefaultLoadPlanner):
    def finish_plan(self, new_plan):
        if dist.get_rank() == 1:
            raise ValueError("no plan")
        return new_plan


def fail_in_every_way(folders):
    rank, good = dist.get_rank(), folders["good"]

    def everywhere(text, found):
        assert found.keys() == {0, 1, 2} and all(text in each for each in found.values()), found

    whole = blanks(TENSORS)
    assert "same share=" in refusal(whole, good, share=rank > 0)
    assert "with no_dist" in refusal(whole, good, share=True, no_dist=True)
    assert "verify=" in refusal(whole, folders["summed"], share=True, verify=rank > 0)
    assert "give share= a group" in refusal(whole, folders["copy"] if rank else good, share=True)
    everywhere("leave out share=", failures(whole, good, Resolving() if rank == 1 else None))
    # This hook would fail on rank 1 and not on rank 2, while the other ranks could share.
    for odd in (1, 2):
        found = failures(whole, good, Finishing() if rank == odd else None)
        assert found.keys() == {odd} and "leave out share=" in found[odd]
    with mock.patch.object(other_planners, "check_calling_planner"):
        found = failures(whole, good, Finishing())
    assert "no plan" in found[1] and "leave out share=" in found[0]
    # With no planner, a rank plans only after DCP's own collectives.
    everywhere("absent", failures(whole | ({"absent": torch.zeros(3)} if rank == 2 else {}), good))
    assert_same(whole, blanks(TENSORS))

    fill, calls = TensorReader.fill, []

    def failing(self, *arguments):
        calls.append(None)
        if rank == 1 and len(calls) == 3:
            raise OSError("the disk is gone")
        fill(self, *arguments)

    with mock.patch.object(TensorReader, "fill", failing):
        everywhere("the disk is gone", failures(columns()[0], good, plain(), memory_budget="4KiB"))
    # The ranks have stopped well before the end of their 48 slabs or more.
    assert len(calls) < 40

    narrow = columns(torch.float16 if rank == 1 else torch.float32)[0]
    everywhere("cannot represent", failures(narrow, folders["huge"], plain()))
    everywhere("checksum", failures(columns()[0], folders["damaged"], plain()))
    everywhere("checksum", failures(columns()[0], folders["version 1"], plain()))
    report = load_columns(folders["summed"])
    assert (total(report.bytes_moved), report.unverified) == (stored_bytes(good), [])
    assert load_columns(good).unverified == list(TENSORS)

    # The damage is in row 39, and the group needs only a part of the block that has it.
    state = shard("b", rows := torch.zeros(3, 64), (96, 64), (38, 0))
    everywhere("checksum", failures(state, folders["damaged"], plain(), memory_budget="4KiB"))
    assert load(state, folders["summed"], plain(), **SMALL).unverified == []
    assert torch.equal(rows, TENSORS["b"][38:41])
    assert load(state, folders["version 1"], plain(), **SMALL).unverified == ["b"]


@pytest.mark.representative
def test_a_failure_on_one_rank_fails_all_and_leaves_the_group_usable(tmp_path):
    huge = TENSORS | {"b": TENSORS["b"].clone()}
    huge["b"][50, 40] = 1e6
    folders = {name: tmp_path / name for name in ("good", "copy", "huge", "summed", "damaged")}
    for name, tensors in (("good", TENSORS), ("copy", TENSORS), ("huge", huge)):
        write(folders[name], tensors)
    save(TENSORS, folders["summed"])
    shutil.copytree(folders["summed"], folders["damaged"])
    folders["version 1"] = old = write(tmp_path / "version 1", TENSORS)
    (old / "model.safetensors").rename(old / "model-1.safetensors")
    seal(old)
    for name in ("damaged", "version 1"):
        (file,) = folders[name].glob("*.safetensors")
        flip(file, spans(file)[1]["b"][10_000])
    worlds.run(3, fail_in_every_way, folders)


def interrupt_one_rank(folder):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupted(method, on_call):
        original, calls = getattr(Ranks, method), []

        def interrupting(self, *arguments):
            calls.append(None)
            if dist.get_rank() == 1 and len(calls) == on_call:
                signal.raise_signal(signal.SIGINT)
            return original(self, *arguments)

        patched = mock.patch.object(Ranks, method, interrupting)
        with patched, pytest.raises(dcp.CheckpointException) as caught:
            load(columns()[0], folder, plain(), **SMALL)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return {rank: error for rank, (error, _) in caught.value.failures.items()}

    try:
        for method, on_call in (("run_step", 1), ("gather", 1), ("exchanging", 3)):
            found = interrupted(method, on_call)
            assert isinstance(found[1], KeyboardInterrupt)
            assert all("On rank 1: KeyboardInterrupt" in str(found[rank]) for rank in (0, 2))
        load_columns(folder)

        # It is not lost if no check follows, and a second one is not held back.
        for presses in (1, 2):
            survived = 0
            with pytest.raises(KeyboardInterrupt), Ranks(None).deferring_interrupt():
                for _ in range(presses):
                    signal.raise_signal(signal.SIGINT)
                    survived += 1
            assert survived == 1
    finally:
        signal.signal(signal.SIGINT, handler)
        outages.resume_waiting()


def test_ctrl_c_on_one_rank_fails_all_and_leaves_the_group_usable(tmp_path):
    worlds.run(3, interrupt_one_rank, write(tmp_path, TENSORS))


def load_from_s3(url, options):
    return load_columns(url, storage_options=options, memory_budget="128KiB")


def test_an_object_store_serves_each_byte_once(moto, tmp_path):
    save(TENSORS, tmp_path)
    with proxy.proxied(moto.fresh().upload(tmp_path)) as place:
        reports = worlds.run(3, load_from_s3, place.url, place.options)
        ranges = [r for r in place.log() if r.path.endswith(".safetensors") and r.range]
    data = [each.down for each in ranges if not each.range.startswith("bytes=0-")]
    assert sum(data) == sum(each.bytes_moved for each in reports) == stored_bytes(tmp_path)
    assert len(data) == sum(each.requests for each in reports)


def test_one_rank_reads_by_itself_and_share_takes_only_a_flag_or_a_group(tmp_path):
    report = load(state := blanks(TENSORS), write(tmp_path, TENSORS), Resolving(), share=True)
    assert_same(state, TENSORS)
    assert report.bytes_received == 0
    for wrong in (None, "all", 2, [0, 1]):
        with pytest.raises(dcp_hf.Error, match="share must be"):
            HFReader(tmp_path, share=wrong)
