"""Saves and loads on models of NFS, mountpoint-s3 and gcsfuse."""

import errno
import os
import shutil
import tempfile
import threading
import time
import warnings
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_hf
from dcp_hf.storage import mounts
from dcp_hf.storage.commit import workspace
from dcp_hf.storage.stores.posix import PosixStore
from tests.support.commits import OTHER_CONFIG, newer, prepare, save_adapter, views, which_adapter
from tests.support.folders import put
from tests.support.hosts import cut, save_as
from tests.support.loading import blanks, load, refusal, stored
from tests.support.models import TOKENS
from tests.support.mounts import before_each_change, gcsfuse, mountpoint, nfs
from tests.support.saving import assert_stores, files_of, pretrained, refused, save


@pytest.fixture(autouse=True)
def local(tmp_path_factory):
    """The machine's temporary folder, in which a save must leave nothing."""
    folder = tmp_path_factory.mktemp("local")
    with (
        mock.patch.object(tempfile, "tempdir", str(folder)),
        # The tests' own folder may be on a tmpfs.
        mock.patch.object(workspace, "_IN_MEMORY_MOUNTS", ("ramfs",)),
    ):
        yield folder
    assert not list(folder.glob("dcp-hf*"))


def visible(folder):
    return {name: content for name, content in files_of(folder).items() if name[0] != "."}


def size_of(files):
    return sum(len(content or "") for content in files.values())


def without_workspace(folder):
    ignore = shutil.ignore_patterns(".*")
    return shutil.copytree(folder, folder.with_name(f"{folder.name}-visible"), ignore=ignore)


def states_during(call, folder, mount):
    """Copies of the folder as a kill before each change would leave it."""
    states = {}

    def note():
        files = files_of(folder)
        states[frozenset((n, len(c or "")) for n, c in files.items() if "/marks" not in n)] = files

    with mount, before_each_change(note):
        call()
    note()
    for number, files in enumerate(states.values()):
        (copy := folder.with_name(f"state-{number}")).mkdir()
        put(copy, {name: content for name, content in files.items() if content is not None})
        yield copy


@pytest.mark.parametrize("cto", [True, False], ids=["cto", "nocto"])
@pytest.mark.parametrize("dim", [0, 1], ids=["in place", "staged"])
def test_nfs_hosts_that_have_looked_for_the_folder_take_part(tmp_path, dim, cto):
    (tensors, states), out = cut(dim, 4, 2, (8, 16)), tmp_path / "run" / "step-100"
    with nfs(tmp_path, cto=cto, seconds=60 if cto else 0.6) as on:
        for host in "bcd":
            on(host)
            assert not out.exists()
        on(None)
        save_as(states, "abcd", out, lambda rank, write: on("abcd"[rank]) or write())
    assert_stores(out, tensors)


@pytest.mark.parametrize("kind", ["ext4", "nfs4"])
def test_storage_that_is_not_shared_is_named_as_such(tmp_path, kind):
    started, out = time.monotonic(), tmp_path / "out"
    with (
        nfs(tmp_path, cto=False) as on,
        mock.patch.multiple(mounts, mount_type=lambda _: kind, _is_listed=lambda _: False),
        mock.patch.object(mounts, "CACHE_SECONDS", 0.3 if kind == "nfs4" else 60),
    ):
        on("b")
        assert not out.exists()
        on(None)
        with pytest.raises(dcp_hf.Error, match="on storage that they share"):
            save_as(cut(0, 2, 2, (8, 16))[1], "ab", out, lambda r, write: on("ab"[r]) or write())
    assert time.monotonic() - started < 20 and files_of(out) == {}


@pytest.mark.parametrize("cached", ["run", "run/step/config.json", "latest"])
def test_an_nfs_host_reads_what_another_has_just_saved(tmp_path, source, cached):
    (tmp_path / "run/step").mkdir(parents=True) if "/" in cached else None
    with nfs(tmp_path) as on:
        for host in ("loads", "saves", "plans"):
            on(host)
            assert (
                not (tmp_path / cached).exists()
                and not (tmp_path / "run/step/config.json").exists()
            )
        on(None)
        save(source.state, tmp_path / "run/step", source=source.path)
        (tmp_path / "latest").symlink_to("run/step")
        on("loads")
        load(state := blanks(source.state), tmp_path / "latest")
        on("plans")
        found = dcp_hf.HFReader(tmp_path / "run/step").read_metadata().storage_data.config
        assert found["model_type"] == "llama"
        on("saves")
        save(state, tmp_path / "again", source=tmp_path / "latest")
    assert torch.equal(pretrained(tmp_path / "again")(TOKENS).logits, source.logits)


def test_a_mistyped_path_on_nfs_fails_at_once(tmp_path):
    with nfs(tmp_path), mock.patch("time.sleep", side_effect=AssertionError):
        assert "does not exist" in refusal({"a": torch.ones(1)}, tmp_path / "absent")


@pytest.mark.parametrize(
    ("kind", "files_age", "folder_age", "opens"),
    [("lustre", 5, 9, None), ("nfs", 9, 5, 1), ("nfs", 5000, 9000, 1), ("nfs", 5, 9, 20)],
    ids=["coherent", "just saved", "old", "rewritten in place"],
)
def test_a_rank_opens_all_shards_only_if_their_times_may_be_stale(
    tmp_path, kind, files_age, folder_age, opens
):
    put(tmp_path, {f"{number}.safetensors": "" for number in range(20)})
    for path, age in (*((file, files_age) for file in tmp_path.iterdir()), (tmp_path, folder_age)):
        os.utime(path, (time.time() - age,) * 2)
    with (
        mock.patch.object(mounts, "mount_type", return_value=kind),
        mock.patch("os.open", wraps=os.open) as opening,
    ):
        mounts.revalidate(tmp_path)
    paths = [call.args[0] for call in opening.call_args_list]
    assert (sum(path.parent == tmp_path for path in paths) if paths else None) == opens


def test_a_stale_listing_is_not_taken_for_an_empty_folder(tmp_path, source):
    before = files_of(folder := prepare(tmp_path / "out", "sharded", source))
    scandir = os.scandir

    def stale(path):
        if path == folder:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return scandir(path)

    with mock.patch("os.scandir", stale):
        assert os.strerror(errno.ESTALE) in refused(newer(source.state), folder, source=source.path)
    assert files_of(folder) == before


def test_the_innermost_and_latest_mount_gives_the_type(tmp_path):
    (table := tmp_path / "mountinfo").write_text(
        "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
        "2 1 0:40 / /mnt/my\\040data rw shared:1 - autofs systemd-1 rw\n"
        "3 2 0:41 / /mnt/my\\040data rw - nfs4 server:/export rw\n"
        "4 3 0:44 / /mnt/my\\040data/bucket rw,nosuid - fuse.gcsfuse checkpoints rw\n"
    )
    paths = ("/mnt/my database", "/mnt/my data", "/mnt/my data/a/b", "/mnt/my data/bucket/a")
    with mock.patch.object(mounts, "_MOUNTS", table):
        found = [mounts.mount_type(Path(path)) for path in paths]
    assert found == ["ext4", "nfs4", "nfs4", "fuse.gcsfuse"]


@pytest.mark.parametrize("allow_overwrite", [False, True])
@pytest.mark.parametrize("rmdir", [errno.EPERM, errno.ENOENT])
def test_folders_that_go_with_their_last_file_leave_nothing(tmp_path, rmdir, allow_overwrite):
    (tensors, states), out = cut(1, 4, 4, (8, 16)), tmp_path / "run" / "out"
    with mountpoint(tmp_path, allow_overwrite=allow_overwrite, rmdir=rmdir):
        with mock.patch.object(dcp_hf.HFWriter, "finish"):
            save_as(states, "abcd", out)
        for hosts in ("abcd", "aaaa"):
            save_as(states, hosts, out, overwrite=hosts == "aaaa")
            assert_stores(out, tensors)


def test_without_delete_a_fresh_save_is_safe_wherever_it_dies(tmp_path, source):
    folder = prepare(tmp_path / "live", "fresh", source)
    put(origin := shutil.copytree(source.path, tmp_path / "source"), {"large.txt": "x" * 5000})

    def call():
        save(newer(source.state), folder, source=origin, max_shard_size="25KB")

    seen = []
    for copy in states_during(call, folder, mountpoint(tmp_path, allow_delete=False)):
        seen.append(found := views(copy, source, {}))
        assert "new" not in found or (copy / "large.txt").stat().st_size == 5000
        # The remedy: with deletes, the next save clears up after this one.
        save(source.state, copy, source=source.path, overwrite=found[1] == "new")
        assert_stores(copy, source.state)
    assert seen[0] == ("error",) * 3 and seen[-1] == ("new",) * 3
    assert size_of(files_of(folder)) - size_of(visible(folder)) < 500


def test_without_delete_the_whole_shards_of_a_failed_save_are_not_loaded(tmp_path, source):
    failure = dcp_hf.Error("Replicas differ.")
    with mountpoint(tmp_path, allow_delete=False):
        with mock.patch(
            "dcp_hf.saving.coordinator.Coordinator._check_source_reads", side_effect=failure
        ):
            refused(source.state, tmp_path / "out", source=source.path)
        assert "--allow-delete" in refused(source.state, tmp_path / "out", source=source.path)
    assert stored(tmp_path / "out").keys() == source.state.keys()
    assert "holds no checkpoint yet" in refusal(blanks(source.state), tmp_path / "out")


@pytest.mark.parametrize("there", ["checkpoint", "config", "adapter", "conversion"])
def test_without_delete_what_needs_one_is_refused_first(tmp_path, llama, adapters, there):
    out = tmp_path / "out"
    calls = {
        "adapter": lambda: save_adapter(adapters[0], out),
        "conversion": lambda: dcp_hf.convert(llama.path, out, to="vllm", tp=2, overwrite=True),
    }
    call = calls.get(there, lambda: save(llama.state, out, source=llama.path, overwrite=True))
    with mountpoint(tmp_path, allow_delete=False), warnings.catch_warnings():
        warnings.filterwarnings("error", "The save is whole")
        if there == "config":
            put(out, {"config.json": (llama.path / "config.json").read_bytes()})
        else:
            call()
        before = visible(out)
        with pytest.raises((dcp_hf.Error, dcp.CheckpointException), match=r"--allow-delete.*s3://"):
            call()
    assert visible(out) == before and size_of(files_of(out)) - size_of(before) < 1000
    if there == "adapter":
        model = peft.PeftModel.from_pretrained(pretrained(llama.path), out)
        assert torch.equal(model(TOKENS).logits, adapters[0][0](TOKENS).logits)
    elif there == "conversion":
        dcp_hf.convert(out, tmp_path / "back", to="hf")
        assert torch.equal(pretrained(tmp_path / "back")(TOKENS).logits, llama.logits)
    with mountpoint(tmp_path):
        # Without renames, a conversion is never replaced.
        call() if there != "conversion" else None


@pytest.mark.parametrize(
    ("hosts", "allow_overwrite", "left"),
    [("aaaa", False, False), ("abcd", True, False), ("abcd", False, True)],
)
def test_without_delete_staged_pieces_stay_only_if_they_must(
    tmp_path, hosts, allow_overwrite, left
):
    (tensors, states), out = cut(1, 4, 4, (32, 64)), tmp_path / "out"
    warning = pytest.warns(UserWarning, match="24.6 kB.*--allow-delete") if left else nullcontext()
    with mountpoint(tmp_path, allow_delete=False, allow_overwrite=allow_overwrite), warning:
        save_as(states, hosts, out)
    assert_stores(without_workspace(out), tensors)
    assert (size_of(files_of(out)) - size_of(visible(out)) > 1000) == left


@pytest.mark.parametrize("allow_delete", [True, False])
def test_a_conversion_on_a_mount_creates_each_file_once(tmp_path, llama, allow_delete):
    put(origin := shutil.copytree(llama.path, tmp_path / "source"), {"tokenizer.json": "{}"})
    spy = mock.patch.object(PosixStore, "stream", autospec=True, side_effect=PosixStore.stream)
    with mountpoint(tmp_path, allow_delete=allow_delete), spy as stream:
        dcp_hf.convert(origin, tmp_path / "out", to="vllm")
    written = Counter(Path(call.args[1]).name for call in stream.call_args_list)
    assert written.keys() >= {"planned.json", "tokenizer.json", "config.json"}
    assert set(written.values()) == {1}, written


@pytest.mark.parametrize(
    ("layout", "marker"), [("vllm", "config.json"), ("megatron", "release/metadata.json")]
)
def test_the_empty_commit_marker_of_a_killed_conversion_is_no_checkpoint(
    tmp_path, llama, layout, marker
):
    out, back = tmp_path / "out", tmp_path / "back"
    states = states_during(
        lambda: dcp_hf.convert(llama.path, out, to=layout), out, mountpoint(tmp_path)
    )
    (killed,) = (state for state in states if files_of(state).get(marker) == b"")
    with pytest.raises(dcp_hf.Error, match="a conversion to it did not finish"):
        dcp_hf.convert(killed, back)
    with mountpoint(tmp_path):
        dcp_hf.convert(llama.path, killed, to=layout)
    dcp_hf.convert(killed, back)
    assert_stores(back, llama.state)


def test_without_delete_a_rank_that_fails_still_stops_the_others(tmp_path):
    _, states = cut(0, 4, 8, (8, 16))
    states[2]["t5"].local_tensors[0].tensor[0, 0] = 1e9
    with mountpoint(tmp_path, allow_delete=False), pytest.raises(dcp_hf.Error, match="t5 holds"):
        save_as(states, "abcd", tmp_path / "out", dtype="float16")


def test_a_first_adapter_on_a_mount_is_whole_or_absent_wherever_it_dies(tmp_path, adapters):
    out, found = tmp_path / "out", []
    for copy in states_during(lambda: save_adapter(adapters[1], out), out, mountpoint(tmp_path)):
        found.append(which_adapter(adapters, copy))
        planner = dcp_hf.HFSavePlanner(model=adapters[0][0], adapter="default")
        if found[-1] is None:
            save(adapters[0][0].state_dict(), copy, planner)
            assert which_adapter(adapters, copy) == 0 and len(files_of(copy)) == 2
        else:
            assert "overwrite=True" in refused(adapters[0][0].state_dict(), copy, planner)
    assert set(found) == {None, 1}


@pytest.mark.parametrize("kind", ["rows", "columns", "overwrite", "async", "adapter", "conversion"])
def test_gcsfuse_uploads_each_byte_once_and_downloads_none(tmp_path, llama, adapters, kind):
    out, (tensors, states) = tmp_path / "out", cut(int(kind == "columns"), 4, 4, (64, 512))
    calls = {
        "async": lambda: dcp.async_save(tensors, storage_writer=dcp_hf.HFWriter(out)).result(),
        "adapter": lambda: save_adapter(adapters[0], out),
        "conversion": lambda: dcp_hf.convert(llama.path, out, to="vllm", tp=2),
    }
    if kind == "overwrite":
        save(newer(tensors), out)
    with gcsfuse(tmp_path) as traffic:
        calls.get(kind, lambda: save_as(states, "aaaa", out, overwrite=True))()
    files = files_of(out)
    # Indexes, manifests and marks are read back and renamed.
    small = 4 * size_of({name: files[name] for name in files if name.endswith(".json")})
    assert size_of(files) <= traffic["up"] < size_of(files) + min(small, 2000)
    assert traffic["down"] < small
    if kind not in ("adapter", "conversion"):
        assert traffic["copied"] < small
        assert_stores(out, tensors)


@pytest.mark.parametrize(
    ("start", "config"), [("ours", {}), ("sharded", OTHER_CONFIG)], ids=["same", "config"]
)
def test_an_overwrite_through_gcsfuse_is_safe_wherever_it_dies(tmp_path, source, start, config):
    folder = prepare(tmp_path / "live", start, source)

    def call():
        save(newer(source.state), folder, source=source.path, config=config, overwrite=True)

    copies = states_during(call, folder, gcsfuse(tmp_path))
    seen = [views(copy, source, config) for copy in copies]
    assert seen[0] == ("old",) * 3 and seen[-1] == ("new",) * 3
    assert not [each for each in seen if "error" in (each[:1] if config else each)]


def test_gcsfuse_still_replaces_what_only_renames_can(tmp_path, llama, adapters):
    dcp_hf.convert(llama.path, tmp_path / "expected", to="vllm", tp=1)
    with gcsfuse(tmp_path) as traffic:
        for tp in (2, 1):
            dcp_hf.convert(llama.path, tmp_path / "out", to="vllm", tp=tp, overwrite=True)
        traffic.clear()
        for adapter in adapters:
            save_adapter(adapter, tmp_path / "adapter")
    assert files_of(tmp_path / "out") == files_of(tmp_path / "expected")
    assert which_adapter(adapters, tmp_path / "adapter") == 1
    assert traffic["down"] <= (tmp_path / "adapter/adapter_config.json").stat().st_size


def test_a_fuse_file_system_with_hard_links_is_written_in_place(tmp_path):
    tensors, states = cut(1, 2, 2, (8, 16))
    link = os.link
    with gcsfuse(tmp_path), mock.patch("os.link", link):
        reports = save_as(states, "aa", tmp_path / "out")
    assert_stores(tmp_path / "out", tensors)
    assert not any(report.bytes_staged for report in reports)


@pytest.mark.parametrize("obstacle", ["no room", "in memory", "other containers"])
def test_pieces_go_through_the_mount_if_the_machine_cannot_hold_them(tmp_path, obstacle):
    tensors, states = cut(1, 2, 2, (32, 64))
    patches = {
        "no room": mock.patch("shutil.disk_usage", return_value=mock.Mock(free=10_000)),
        "in memory": mock.patch.object(mounts, "mount_type", return_value="ramfs"),
        "other containers": mock.patch.object(mounts, "view", lambda: (threading.get_ident(),)),
    }
    with gcsfuse(tmp_path) as traffic, patches[obstacle]:
        reports = save_as(states, "aa", tmp_path / "out")
    assert_stores(tmp_path / "out", tensors)
    assert traffic["down"] >= sum(report.bytes_staged for report in reports) > 0


def test_the_next_save_removes_what_a_killed_one_staged_on_the_machine(tmp_path, local):
    tensors, states = cut(1, 2, 2, (8, 16))
    with gcsfuse(tmp_path):
        with mock.patch.object(dcp_hf.HFWriter, "finish"):
            save_as(states, "aa", tmp_path / "out")
        assert [folder.stat().st_mode & 0o777 for folder in local.glob("dcp-hf*")] == [0o700]
        save(tensors, tmp_path / "out")
