"""Saves that meet another save, a kill or Ctrl-C leave one whole checkpoint and nothing else."""

import itertools
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import dcp_hf
from dcp_hf.saving.coordinator import Coordinator
from dcp_hf.storage.stores.objects import ObjectStore
from dcp_hf.storage.stores.posix import PosixStore
from harness import worlds
from tests.support.commits import save_adapter, succeeds, which_adapter
from tests.support.folders import put
from tests.support.loading import stored
from tests.support.mounts import gcsfuse, sequential_only
from tests.support.remote_saves import before_each_request
from tests.support.saving import files_of, read_json, save

STEPS = ("stream", "rename", "remove", "move_into", "remove_folder", "probe")


@contextmanager
def before_each_step(action):
    """Calls `action` before each change that the product makes to a local folder."""
    with ExitStack() as patches:
        for name in STEPS:

            def step(*arguments, real=getattr(PosixStore, name), **options):  # noqa: B008
                action()
                return real(*arguments, **options)

            patches.enter_context(mock.patch.object(PosixStore, name, step))
        # Thousands of them would take most of the tests' time.
        patches.enter_context(mock.patch("os.fsync"))
        yield


def interleave(hook, point, first, second):
    """Runs all of `second` before step `point` of `first`. Returns whether each succeeded."""
    calls, results = itertools.count(), []

    def intrude():
        if next(calls) == point:
            results.append(succeeds(second))

    with hook(intrude):
        return succeeds(first), *results


def job(root, value, config):
    """A save whose weights, config and side files all show its `value`."""
    put(source := root / f"source-{value}", {"tokenizer.json": f"{value}", f"{value}.txt": ""})
    put(source, {"config.json": f'{{"a": {value * config}}}'})
    state = {name: torch.full((64,), float(value)) for name in "ab"}
    options = {"source": source, "max_shard_size": 400, "overwrite": True}
    return lambda out, **more: save(
        state, out, dcp_hf.HFSavePlanner(layout="plain"), **options, **more
    )


def assert_holds_job(folder, value, config):
    index = read_json(folder / "model.safetensors.index.json")
    assert {t[0].item() for t in stored(folder).values()} == {value}
    assert {file.name for file in folder.glob("*.safetensors")} == {*index["weight_map"].values()}
    assert read_json(folder / "config.json")["a"] == value * config
    assert read_json(folder / "tokenizer.json") == value
    assert [file.name for file in folder.glob("*.txt")] == [f"{value}.txt"]


@pytest.mark.representative("fresh-nullcontext")
@pytest.mark.parametrize(
    ("start", "mount"),
    [
        *((start, nullcontext) for start in ("fresh", "same config", "another config")),
        *((start, gcsfuse) for start in ("fresh", "another config")),
    ],
)
def test_a_save_that_is_overtaken_at_any_step_changes_nothing_more(tmp_path, start, mount):
    config = start != "same config"
    old, first, second = (job(tmp_path, value, config) for value in (1, 2, 3))
    returned = []
    for point in itertools.count():
        out = tmp_path / str(point)
        if start != "fresh":
            old(out)
        with mount(tmp_path):
            won, *rival = interleave(
                before_each_step, point, partial(first, out), partial(second, out)
            )
        if not rival:
            break
        assert rival == [True]
        returned.append(won)
        assert_holds_job(out, 3, config)
        assert not list(out.glob(".*"))
    # The first returns too only if it had nothing left to do but to tidy up.
    assert len(returned) > 12 and not any(returned[:-2])


@pytest.mark.parametrize("last", ["model.safetensors.index.json", "adapter_config.json"])
def test_without_renames_a_save_that_has_lost_its_weights_does_not_return(tmp_path, adapters, last):
    out, stream = tmp_path / "out", PosixStore.stream

    def streaming(store, name, *arguments):
        if name == last and list(out.glob("*.safetensors")):
            # The rival clears the first save away, and then fails by itself.
            with mock.patch.object(PosixStore, "stream", stream), failing:
                assert not succeeds(call)
        stream(store, name, *arguments)

    failing = mock.patch.object(Coordinator, "plan_writes", side_effect=dcp_hf.Error("No."))
    saving = partial(save_adapter, adapters[0]) if "adapter" in last else job(tmp_path, 2, True)
    call = partial(saving, out)
    with (
        sequential_only(),
        mock.patch.object(PosixStore, "stream", streaming),
        pytest.raises(dcp.CheckpointException, match="one save at a time"),
    ):
        call()
    assert not list(out.glob("*.safetensors"))


def test_of_two_saves_that_start_together_one_returns(tmp_path):
    jobs, probe = {value: job(tmp_path, value, True) for value in (2, 3)}, PosixStore.probe
    together = threading.Barrier(2, timeout=20)

    def probing(*arguments, **options):
        together.wait()
        abilities = probe(*arguments, **options)
        together.wait()
        return abilities

    with mock.patch.object(PosixStore, "probe", probing), ThreadPoolExecutor(2) as pool:
        won = pool.map(lambda value: succeeds(lambda: jobs[value](tmp_path / "out")), jobs)
        (winner,) = itertools.compress(jobs, list(won))
    assert_holds_job(tmp_path / "out", winner, True)


@pytest.mark.representative("old-nullcontext")
@pytest.mark.parametrize(("start", "mount"), [("old", nullcontext), ("fresh", gcsfuse)])
def test_a_conversion_that_is_overtaken_at_any_step_changes_nothing_more(
    llama, tmp_path, start, mount
):
    def convert(out, tp):
        return lambda: dcp_hf.convert(llama.path, out, to="vllm", tp=tp, overwrite=True)

    convert(tmp_path / "expected", 1)()
    convert(tmp_path / "old", 2)()
    (tmp_path / "fresh").mkdir()
    for point in itertools.count():
        out = shutil.copytree(tmp_path / start, tmp_path / str(point))
        with mount(tmp_path):
            _, *rival = interleave(before_each_step, point, convert(out, 2), convert(out, 1))
        if not rival:
            break
        visible = {name: c for name, c in files_of(out).items() if not name.startswith(".")}
        assert rival == [True] and visible == files_of(tmp_path / "expected")
    assert point > 12


@pytest.mark.parametrize("mount", [nullcontext, sequential_only])
def test_an_adapter_overwrite_killed_at_any_step_leaves_one_of_the_two(adapters, tmp_path, mount):
    save_adapter(adapters[0], out := tmp_path / "out")
    states = {}

    def note():
        if (key := frozenset(files_of(out).items())) not in states:
            copy = states[key] = tmp_path / str(len(states))
            put(copy, {name: content for name, content in key if content is not None})

    with mount(), before_each_step(note):
        save_adapter(adapters[1], out)
    found = [which_adapter(adapters, folder) for folder in states.values()]
    assert set(found) == {0, 1} and found == sorted(found)
    torn = [folder for folder in states.values() if not (folder / "adapter_config.json").exists()]
    for folder in torn:
        with mount():
            save_adapter(adapters[0], folder)
        assert files_of(folder) == files_of(tmp_path / "0")
    assert torn


@pytest.mark.parametrize("place", ["moto", "gcs"], indirect=True)
def test_an_adapter_overwrite_in_a_bucket_is_never_torn(adapters, place, tmp_path):
    options, states = {"storage_options": place.options}, {}
    save_adapter(adapters[0], place.url, **options)

    def note():
        if (key := frozenset((n, place.get(n)) for n in place.objects())) not in states:
            states[key] = place.download(tmp_path / str(len(states)))

    with before_each_request(note), mock.patch.object(ObjectStore, "concurrency", 1):
        save_adapter(adapters[1], place.url, **options)
    found = [which_adapter(adapters, folder) for folder in states.values()]
    assert set(found) == {0, 1} and found == sorted(found)


def interrupted(out, source):
    """Ctrl-C on rank 1 as it writes, and on rank 0 as it waits. Returns what each raised."""
    rank, mesh, raised = dist.get_rank(), init_device_mesh("cpu", (2,)), []
    state = {name: distribute_tensor(torch.ones(64, 64), mesh, [Shard(1)]) for name in "ab"}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    stream, gather = PosixStore.stream, dist.gather_object

    def streaming(*arguments):
        if rank == 1:
            signal.raise_signal(signal.SIGINT)
        return stream(*arguments)

    def gathering(value, *arguments, **options):
        gather(value, *arguments, **options)
        if rank == 0 and list(out.glob(".*")):
            signal.raise_signal(signal.SIGINT)

    writing = mock.patch.object(PosixStore, "stream", streaming)
    for patch, call in (
        (writing, lambda: save(state, out, max_shard_size="20kB")),
        (
            mock.patch.object(dist, "gather_object", lambda obj, **k: gathering(obj, **k)),
            lambda: save(state, out),
        ),
        (writing, lambda: dcp_hf.convert(source, out, to="vllm", tp=2)),
    ):
        started = time.monotonic()
        with patch, mock.patch("socket.gethostname", return_value=f"host-{rank}"):
            try:
                call()
            except BaseException as failure:
                raised.append(f"{failure!r} {failure}")
        dist.barrier()
        assert time.monotonic() - started < 20 and not list(out.iterdir())
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        dist.barrier()
    return raised


def test_ctrl_c_stops_all_ranks_and_leaves_nothing(llama, tmp_path):
    for raised in worlds.run(2, interrupted, tmp_path, llama.path, seconds=60):
        assert ["KeyboardInterrupt" in each for each in raised] == [True] * 3
