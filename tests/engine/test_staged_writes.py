"""Ranks wait for each other's staged chunks. They are threads, on a store that counts calls."""

import math
import os
import random
import re
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.distributed as dist

import dcp_hf
from dcp_hf.storage import outages
from dcp_hf.storage.commit import marks, workspace
from dcp_hf.storage.commit.marks import Roster, bits_of
from dcp_hf.storage.commit.workspace import Stopped, Workspace
from dcp_hf.storage.stores.posix import PosixStore
from dcp_hf.storage.stores.store import Abilities, Entry, Store
from harness import worlds
from harness.proxy import proxied
from tests.support.commands import run
from tests.support.hosts import cut, save_as
from tests.support.loading import stored
from tests.support.megatron_models import loaded
from tests.support.saving import assert_stores, save


class Counting(Store):
    """Holds names in memory, and counts requests and listed entries."""

    label = "counting://"

    def __init__(self):
        self.folders, self.counts, self.lock = defaultdict(dict), Counter(), threading.RLock()

    def list(self, folder=""):
        with self.lock:
            self.counts.update(listings=1, entries=len(self.folders[folder]))
            return dict(self.folders[folder])

    def stream(self, name, size, blocks):
        with self.lock:
            self.counts.update(writes=1)
            while name:
                name, _, last = name.rpartition("/")
                self.folders[name][last], size = Entry(size), None

    def add(self, name, content):
        folder, _, last = name.rpartition("/")
        with self.lock:
            if last in self.folders[folder]:
                self.counts.update(writes=1)
                raise FileExistsError(name)
            self.put(name, content)

    def remove(self, name):
        folder, _, last = name.rpartition("/")
        del self.folders[folder][last]

    read = remove_folder = None


def started(store, world, stagers=None):
    bits = bits_of(range(world) if stagers is None else stagers)
    space = Workspace(".dcp-hf-0", Abilities(), Roster(world, {"begun": bits, "done": bits}))
    space.start(store)
    return space


def stage(space, store, ranks, states=("begun", "done")):
    for rank in ranks:
        for state in states:
            space.announce(store, rank, state)


def test_the_work_of_waiting_for_all_grows_with_the_ranks():
    def work(world):
        space = started(store := Counting(), world)
        stage(space, store, range(world - 1))
        watches = [
            marks.Watcher(store, ".dcp-hf-0/marks", space.roster, range(world), "done")
            for _ in range(world)
        ]
        for last in (False, False, False, False, True):
            stage(space, store, [world - 1] * last)
            for watch in watches:
                watch.poll(space.check(store) if watch.at_top else None, thorough=False)
                assert watch.pending == (not last) << world - 1
        return {kind: count / world for kind, count in store.counts.items()}

    small, large = work(64), work(1024)
    assert all(large[kind] < 1.5 * small[kind] for kind in ("writes", "listings", "entries"))


@pytest.mark.parametrize("seed", range(6))
def test_no_rank_goes_on_before_its_suppliers_even_if_marks_of_groups_are_lost(seed):
    chooser, done = random.Random(seed), set()
    world = chooser.randrange(5, 70)
    stagers = chooser.sample(range(world), chooser.randint(1, world))
    space = started(store := Counting(), world, stagers)
    needs = [chooser.sample(stagers, chooser.randint(0, len(stagers))) for _ in range(world)]
    delays, add = [chooser.random() / 20 for _ in range(world)], store.add

    def lossy(name, content):
        if seed % 2 and int(content) % 2:
            raise OSError
        add(name, content)

    def rank(number):
        if number in stagers:
            time.sleep(delays[number])
            done.add(number)
            stage(space, store, [number])
        space.wait_for(store, needs[number])
        return done.issuperset(needs[number])

    with (
        mock.patch.multiple(marks, FAN_OUT=3, _LONGEST_PAUSE=0.01),
        mock.patch.multiple(workspace, _CHECK_SECONDS=0.01 if seed % 2 else math.inf),
        mock.patch.object(store, "add", lossy),
        ThreadPoolExecutor(world) as pool,
    ):
        assert all(pool.map(rank, range(world)))


@pytest.fixture
def impatient():
    limits = {"ARRIVAL_SECONDS": 0.1, "PATIENCE_SECONDS": 0.2, "_CHECK_SECONDS": 0.02}
    with (
        mock.patch.multiple(workspace, **limits, _ANSWER_SECONDS=0.01),
        mock.patch.object(outages, "LONGEST_SECONDS", 0),
        mock.patch.object(marks, "_LONGEST_PAUSE", 0.01),
    ):
        yield


@pytest.mark.parametrize(("begun", "seconds"), [(False, 0.1), (True, 0.2)])
def test_a_large_job_names_its_late_rank_and_sees_a_stop(impatient, begun, seconds):
    space = started(store := Counting(), 600)
    stage(space, store, set(range(600)) - {300, 590})
    stage(space, store, [300] * begun, ["begun"])
    with pytest.raises(dcp_hf.Error, match=f"Rank 300 has not staged.* {seconds} seconds"):
        space.wait_for(store, range(600))
    threading.Timer(0.02, space.stop, [store]).start()
    with mock.patch.multiple(workspace, ARRIVAL_SECONDS=60), pytest.raises(Stopped):
        space.wait_for(store, [590])


@pytest.mark.parametrize("cut_off", ["all ranks", "the supplier"])
def test_an_outage_is_not_held_against_a_rank(impatient, cut_off):
    space, over = started(store := Counting(), 2), threading.Event()
    names, polls = store.names, iter(range(10**6))

    def slow(folder):
        if cut_off == "all ranks" and next(polls) == 1:
            over.wait()
        return names(folder)

    def stage_late():
        time.sleep(0.4)
        over.set()
        time.sleep(0.02)
        stage(space, store, [1])

    with (
        mock.patch.object(outages, "LONGEST_SECONDS", 0.2 if cut_off == "all ranks" else 5),
        mock.patch.object(store, "names", slow),
        ThreadPoolExecutor(1) as pool,
    ):
        pool.submit(stage_late)
        space.wait_for(store, [1])
    assert over.is_set()


def test_waiting_on_a_file_system_asks_for_no_sizes(tmp_path):
    space = started(store := PosixStore(tmp_path), 40)
    with mock.patch("os.fsync"):
        stage(space, store, range(40))
    calls = dict.fromkeys(("stat", "lstat", "scandir"), mock.Mock(side_effect=AssertionError))
    with mock.patch.multiple(os, **calls, listdir=(listdir := mock.Mock(wraps=os.listdir))):
        space.wait_for(store, range(40))
    assert listdir.call_count == 1


@pytest.mark.parametrize("server", ["moto", "gcs", None])
def test_a_job_with_groups_of_marks_saves_the_right_tensors(request, server, tmp_path):
    tensors, states = cut(1, 6, 3, (8, 12))
    with mock.patch.object(marks, "FAN_OUT", 2):
        if server:
            place = request.getfixturevalue(server).fresh()
            save_as(states, "abcdef", place.url, storage_options=place.options)
            place.download(tmp_path)
        else:
            save_as(states, "abcdef", tmp_path)
    assert_stores(tmp_path, tensors)


def save_without_waiting(checkpoint, place):
    """Ranks announce in turn, and look for each other's marks only once all are there."""
    state = dcp_hf.megatron.state_dict(loaded(checkpoint, {"tp": 4}))
    announce = Workspace.announce

    def in_turn(self, store, rank, reached):
        for turn in range(4):
            if turn == rank:
                announce(self, store, rank, reached)
            dist.barrier()

    with (
        mock.patch.object(Workspace, "announce", in_turn),
        mock.patch.object(Workspace, "check_periodically"),
        mock.patch.object(marks, "FAN_OUT", 2),
    ):
        save(
            state,
            place.url,
            # As on S3 itself, which is what the plan is for. Unknown stores get equal parts.
            storage_options=place.options | {"fixed_upload_size": False},
            source=checkpoint.path,
            memory_budget="32MiB",
        )


def test_plan_counts_the_requests_of_a_real_save(saved, moto, tmp_path):
    checkpoint, place = (
        saved("llama", num_hidden_layers=1, hidden_size=1024, intermediate_size=4096),
        moto.fresh(),
    )
    with proxied(place) as counted:
        worlds.run(4, save_without_waiting, checkpoint, counted)
        log = [f"{request.method} {request.path}" for request in counted.log()]
    with mock.patch.object(marks, "FAN_OUT", 2):
        _, found, text = run(
            "plan",
            checkpoint.path,
            "--tp",
            4,
            "--store",
            "s3",
            "--save",
            "--memory-budget",
            "32MiB",
        )

    def count(pattern):
        return sum(bool(re.match(pattern, line)) for line in log)

    assert_stores(place.download(tmp_path), stored(checkpoint.path))
    plan = found["save"]
    assert plan["marks"] == count(r"PUT .*/marks/.*\.(begun|done)") > 8
    # The coordinator looks once before it commits.
    assert plan["listings"] + 1 == count(r"GET .*prefix=.*/marks/")
    assert plan["uploads"] == count(r"(PUT|POST) .*\.(safetensors|part)($|\?)")
    assert plan["downloads"] == count(r"GET .*\.part")
    assert f"{plan['marks']} marks, {plan['listings']} listings" in text
