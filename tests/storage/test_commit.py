"""Wherever a save stops, each loader finds the old weights, the new weights or an error."""

import errno
import itertools
import json
import os
import random
import resource
import shutil
import signal
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import dcp_hf
from harness import worlds
from tests.support.commits import OTHER_CONFIG, died_at, newer, prepare, views
from tests.support.loading import blanks, refusal, stored
from tests.support.mounts import before_each_change, gcsfuse, sequential_only
from tests.support.saving import INDEX, assert_stores, files_of, refused, save

MOUNTS = {"disk": nullcontext, "sequential": sequential_only}
GCSFUSE = {"gcsfuse": lambda: gcsfuse(Path("/"))}


def check_survivor(folder, source, start, config, mount):
    found = views(folder, source, config)
    if start != "fresh":
        assert found[0] != "error", "a completed checkpoint was lost"
        if mount == "disk" and not config:
            assert "error" not in found

    # The next save is not blocked, and leaves only itself and what was never ours.
    latest = {name: tensor + 2 for name, tensor in source.state.items()}
    with MOUNTS[mount]():
        save(latest, folder, source=source.path, overwrite=found[1] == "new" or start != "fresh")
    assert_stores(folder, latest)
    others = {name for name in files_of(folder) if not name.startswith("model")}
    assert others == {"config.json", "generation_config.json", "notes.txt"}
    assert len(list(folder.glob("model*"))) == 3
    return found


@pytest.mark.representative("ours--disk", "sharded-config-sequential")
@pytest.mark.parametrize("mount", MOUNTS)
@pytest.mark.parametrize(
    ("start", "config"),
    [
        ("fresh", {}),
        ("ours", {}),
        ("sharded", OTHER_CONFIG),
        ("single", {}),
        ("consolidated", OTHER_CONFIG),
    ],
    ids=lambda value: value if isinstance(value, str) else "config" * bool(value),
)
def test_every_state_that_a_save_passes_through_is_safe(tmp_path, source, start, config, mount):
    folder, states = prepare(tmp_path / "live", start, source), {}

    def note():
        files = files_of(folder)
        # Half-written files of one name and size are all alike.
        states[
            frozenset((n, len(c or "")) for n, c in files.items() if "/" not in n or "record" in n),
            files.get(INDEX),
        ] = files

    with MOUNTS[mount](), before_each_change(note):
        options = {"max_shard_size": "25KB", "overwrite": start != "fresh"}
        save(newer(source.state), folder, source=source.path, config=config, **options)
    note()

    seen = []
    for number, files in enumerate(states.values()):
        (copy := tmp_path / str(number)).mkdir()
        for name, content in sorted(files.items()):
            (copy / name).mkdir() if content is None else (copy / name).write_bytes(content)
        seen.append(check_survivor(copy, source, start, config, mount))
    assert len(seen) > 6
    assert seen[0] == ("error" if start == "fresh" else "old",) * 3 and seen[-1] == ("new",) * 3


def save_and_die(source, folder, config, victim, point):
    """Returns the number of points that there were, if the rank lives."""
    mesh, calls = init_device_mesh("cpu", (2,)), itertools.count()
    state = {
        name: distribute_tensor(tensor, mesh, [Shard(len(name) % tensor.dim())], src_data_rank=None)
        for name, tensor in newer(source.state).items()
    }

    def maybe_die():
        if next(calls) == point and dist.get_rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    with before_each_change(maybe_die):
        save(
            state, folder, source=source.path, config=config, max_shard_size="25KB", overwrite=True
        )
    return next(calls)


@pytest.mark.parametrize(
    ("start", "config"), [("fresh", {}), ("sharded", {}), ("single", OTHER_CONFIG)]
)
def test_a_rank_killed_at_seeded_points_leaves_old_new_or_an_error(tmp_path, source, start, config):
    folder = prepare(tmp_path / "whole", start, source)
    totals = worlds.run(2, save_and_die, source, folder, config, None, None)
    chooser = random.Random(start)
    # The coordinator's last calls are the commit, which gets more than its share.
    points = [(1, point) for point in chooser.sample(range(totals[1]), 4)]
    points += [(0, point) for point in chooser.sample(range(totals[0] - 50), 6)]
    points += [(0, point) for point in chooser.sample(range(totals[0] - 50, totals[0]), 10)]

    seen = set()
    for victim, point in points:
        folder = prepare(tmp_path / f"{victim}-{point}", start, source)
        with pytest.raises(RuntimeError, match=r"exit codes.*-9"):
            worlds.run(2, save_and_die, source, folder, config, victim, point)
        seen.add(check_survivor(folder, source, start, config, "disk")[0])
    assert seen == {"error" if start == "fresh" else "old", "new"}


def test_a_checkpoint_is_replaced_only_on_request(tmp_path, source):
    folder = prepare(tmp_path / "out", "sharded", source)
    before = files_of(folder)
    assert "overwrite=True" in refused(newer(source.state), folder, source=source.path)
    assert files_of(folder) == before

    (folder / "pytorch_model.bin").touch()
    (folder / "consolidated_optimizer.pt").touch()
    save_file({"weight": torch.ones(1)}, folder / "value_head.safetensors")
    # The folder is its own source, and supplies what is carried.
    trained, planner = newer(source.state), dcp_hf.HFSavePlanner(carry="lm_head.*")
    del trained["lm_head.weight"]
    save(trained, folder, planner, source=folder, overwrite=True)

    (folder / "value_head.safetensors").unlink()
    assert_stores(folder, source.state | trained)
    assert not (folder / "pytorch_model.bin").exists()
    assert (folder / "consolidated_optimizer.pt").exists()


def test_weights_under_another_name_are_a_checkpoint_too(tmp_path, source):
    folder = prepare(tmp_path / "out", "single", source)
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    assert "weights.safetensors" in refused(source.state, folder, source=source.path)


def test_a_save_without_a_config_keeps_the_folders(tmp_path, source):
    folder = prepare(tmp_path / "out", "single", source)
    with pytest.warns(UserWarning, match="is not checked against the weights"):
        save(newer(source.state), folder, overwrite=True)
    assert views(folder, source, {}) == ("new",) * 3


def test_files_that_are_links_into_a_cache_are_replaced_and_not_written_through(tmp_path, source):
    cache = shutil.copytree(source.path, tmp_path / "cache")
    (tmp_path / "out").mkdir()
    for file in cache.iterdir():
        (tmp_path / "out" / file.name).symlink_to(file)
    for mount in MOUNTS.values():
        with mount():
            save(
                newer(source.state),
                tmp_path / "out",
                source=cache,
                config=OTHER_CONFIG,
                overwrite=True,
            )
    assert files_of(cache) == files_of(source.path)


def test_a_folder_in_which_a_first_save_died_says_so(tmp_path, source):
    dead = died_at(INDEX, tmp_path / "out", source)
    assert "died before it finished" in refusal(blanks(source.state), dead)


@pytest.mark.parametrize(("start", "name"), [("fresh", INDEX), ("sharded", "config.json")])
def test_what_another_tool_has_saved_since_is_no_leftover(tmp_path, source, start, name):
    folder = prepare(tmp_path / "out", start, source)
    dead = died_at(name, folder, source, max_shard_size="25KB", config=OTHER_CONFIG, overwrite=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(source.path)
    model.save_pretrained(dead, max_shard_size="25KB")

    assert views(dead, source, {}) == ("old",) * 3
    assert "overwrite=True" in refused(source.state, dead)
    assert "cannot represent" in refused(
        {"a": torch.tensor(1e9)}, dead, dtype="float16", config={"a": 1}, overwrite=True
    )
    assert views(dead, source, {}) == ("old",) * 3


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("created.json", {"files": ["../victim"]}),
        ("record.json", {"version": 1, "publish": [], "remove": ["../victim"]}),
        ("record.json", {"version": 2}),
    ],
)
def test_a_downloaded_workspace_cannot_reach_outside_its_folder(tmp_path, file, content):
    (tmp_path / "out" / ".dcp-hf-0").mkdir(parents=True)
    (tmp_path / "out" / ".dcp-hf-0" / file).write_text(json.dumps(content))
    (tmp_path / "victim").touch()
    assert file in refused({"a": torch.ones(1)}, tmp_path / "out", overwrite=True)
    assert (tmp_path / "victim").exists()


def test_a_downloaded_workspace_cannot_reach_outside_through_a_link(tmp_path):
    (tmp_path / "out" / ".dcp-hf-0").mkdir(parents=True)
    (tmp_path / "out" / ".dcp-hf-0" / "created.json").write_text('{"files": ["link/victim"]}')
    (tmp_path / "out" / "link").symlink_to(tmp_path)
    (tmp_path / "victim").touch()
    assert "a link leads out" in refused({"a": torch.ones(1)}, tmp_path / "out")
    assert (tmp_path / "victim").exists()


def test_of_two_saves_under_way_in_one_folder_only_the_later_commits(tmp_path, source):
    class Overtaken(dcp.DefaultSavePlanner):
        def finish_plan(self, plan):
            save(newer(source.state), tmp_path, source=source.path)
            return super().finish_plan(plan)

    assert "one save at a time" in refused(source.state, tmp_path, Overtaken(), source=source.path)
    assert_stores(tmp_path, newer(source.state))


@pytest.mark.representative("config-disk")
@pytest.mark.parametrize("mount", MOUNTS | GCSFUSE)
@pytest.mark.parametrize("config", [{}, OTHER_CONFIG], ids=["same", "config"])
def test_a_save_that_starts_and_fails_during_anothers_commit_costs_nothing(
    tmp_path, source, config, mount
):
    sync, outcomes = os.fsync, set()
    for point in itertools.count():
        folder, calls = prepare(tmp_path / str(point), "sharded", source), itertools.count()
        options = {"source": source.path, "overwrite": True}

        def intrude(descriptor, calls=calls, point=point, folder=folder, options=options):
            if next(calls) == point:
                with mock.patch("os.fsync", sync):
                    refused(
                        {n: 1e9 * t for n, t in source.state.items()},
                        folder,
                        dtype="float16",
                        **options,
                    )
            sync(descriptor)

        try:
            with (MOUNTS | GCSFUSE)[mount](), mock.patch("os.fsync", intrude):
                save(newer(source.state), folder, config=config, **options)
            assert views(folder, source, config) == ("new",) * 3
        except dcp.CheckpointException:
            outcomes.add(views(folder, source, config))
        if next(calls) <= point:
            break
    assert ("old",) * 3 in outcomes <= {("old",) * 3, ("new",) * 3}


def test_everything_is_on_disk_before_the_index_names_it(tmp_path, source):
    events, fsync, replace, pwrite = [], os.fsync, os.replace, os.pwrite

    def noting(kind, call):
        def noted(descriptor, *rest):
            events.append((kind, Path(f"/proc/self/fd/{descriptor}").resolve().name))
            return call(descriptor, *rest)

        return noted

    def renamed(old, new):
        events.append(("rename", Path(new).name))
        replace(old, new)

    with mock.patch.multiple(
        os, fsync=noting("sync", fsync), pwrite=noting("write", pwrite), replace=renamed
    ):
        save(source.state, tmp_path / "out", source=source.path, max_shard_size="25KB")

    last = {event: at for at, event in enumerate(events)}
    commit = last["rename", INDEX]
    for name in files_of(tmp_path / "out"):
        assert last.get(("write", name), -1) < last["sync", name] < last["rename", name] <= commit
    assert events[commit - 1] == events[commit + 1] == ("sync", "out")


def save_onto_a_full_disk(source, folder, mount, rank):
    mesh = init_device_mesh("cpu", (3,))
    state = {
        name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)
        for name, tensor in newer(source.state).items()
    }
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == rank:
        # The kernel then fails this process's writes past the first bytes of any file.
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limit[1]))
    with MOUNTS[mount]():
        message = refused(state, folder, source=source.path, overwrite=True)
    resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    return message


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("mount", MOUNTS)
def test_a_rank_that_cannot_write_fails_all_and_costs_nothing(tmp_path, source, mount, rank):
    folder = prepare(tmp_path / "out", "single", source)
    before = files_of(folder)
    for message in worlds.run(3, save_onto_a_full_disk, source, folder, mount, rank, seconds=60):
        assert str(folder) in message and os.strerror(errno.EFBIG) in message
    assert files_of(folder) == before


@pytest.mark.parametrize("mount", MOUNTS)
@pytest.mark.parametrize("config", [{}, OTHER_CONFIG], ids=["same", "config"])
def test_a_disk_that_fills_at_any_point_costs_no_checkpoint(tmp_path, source, config, mount):
    fsync, outcomes = os.fsync, set()
    for point in itertools.count():
        folder, calls = prepare(tmp_path / str(point), "sharded", source), itertools.count()

        def full(descriptor, calls=calls, point=point):
            if next(calls) >= point:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            fsync(descriptor)

        try:
            with MOUNTS[mount](), mock.patch("os.fsync", full):
                save(newer(source.state), folder, source=source.path, config=config, overwrite=True)
            break
        except dcp.CheckpointException as failure:
            assert "No space left" in str(failure)
        outcomes.add(views(folder, source, config)[0])
    assert outcomes == {"old", "new"}
    assert_stores(folder, newer(stored(source.path)))
