"""All ranks read one version of a checkpoint, or none returns."""

import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import dcp_hf
from dcp_hf.storage import versions
from harness import worlds
from tests.support.checksums import seal
from tests.support.folders import point
from tests.support.loading import assert_same, blanks, refusal, stored
from tests.support.saving import message_of, save


def weights(step, *, alike=False):
    """With `alike`, steps differ in one element only, which no sample finds."""
    tensors = {name: torch.full((64, 1024), 1.0 if alike else float(step)) for name in "abcd"}
    tensors["a"][3, 5] = step
    return tensors


def write(folder, step, **options):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights(step, **options), folder / "w.safetensors")
    # Files that are written in quick succession may otherwise get the same time.
    os.utime(folder / "w.safetensors", (step, step))
    return folder


def _outcome(call):
    try:
        call()
    except dcp.CheckpointException as failure:
        return message_of(failure)
    except dcp_hf.Error as error:
        return str(error)
    return None


class _InTurn(dcp_hf.HFReader):
    """One rank opens the checkpoint and then changes it, before the other opens it."""

    def __init__(self, path, first, change):
        super().__init__(path)
        self._first, self._change = first, change

    def _open(self):
        if dist.get_rank() != self._first:
            dist.barrier()
            return super()._open()
        checkpoint = super()._open()
        checkpoint.info("a")
        self._change()
        dist.barrier()
        return checkpoint

    _open_as_source = _open


def _change_between_ranks(root):
    messages, rank = {}, dist.get_rank()
    for job in ("load", "carry"):
        for how, hosts, first in [("link", 1, 1), ("link", 2, 0), ("link", 2, 1), ("files", 2, 1)]:
            folder = root / f"{job}-{how}-{hosts}-{first}"
            if rank == 0:
                point(folder / "latest", write(folder / "1", 1, alike=True))
                write(folder / "2", 2, alike=True)
            dist.barrier()

            def change(how=how, folder=folder):
                if how == "link":
                    point(folder / "latest", "2")
                else:
                    (folder / "2/w.safetensors").replace(folder / "1/w.safetensors")

            reader, state = _InTurn(folder / "latest", first, change), blanks(weights(1))
            with mock.patch.object(versions, "_file_system", return_value=[rank % hosts]):
                if job == "load":
                    message = _outcome(lambda: dcp.load(state, storage_reader=reader))  # noqa: B023
                else:
                    planner = dcp_hf.HFSavePlanner(carry=["*"])
                    message = _outcome(lambda: save({}, folder / "out", planner, source=reader))  # noqa: B023
            assert not list(folder.glob("out/*.safetensors"))
            if hosts == 1:
                assert_same(state, blanks(state))
            messages[folder.name] = message
    return messages


def test_ranks_that_open_different_versions_all_fail(tmp_path):
    for messages in worlds.run(2, _change_between_ranks, tmp_path):
        assert len(messages) == 8
        for case, message in messages.items():
            assert "other weights than the rest" in str(message) or "changed" in str(message), case


def _own_copies(root):
    rank, messages = dist.get_rank(), []
    for name in ("equal", "different", "summed"):
        state, path = blanks(weights(1)), root / name / str(rank)
        messages.append(_outcome(lambda: dcp.load(state, storage_reader=dcp_hf.HFReader(path))))  # noqa: B023
        messages.append(_outcome(lambda: dcp_hf.convert(path, root / name / "out")))  # noqa: B023
    return messages


def test_each_rank_may_have_its_own_copy_but_not_another_step(tmp_path):
    for rank in (0, 1):
        write(tmp_path / "equal" / str(rank), 1)
        write(tmp_path / "different" / str(rank), rank)
        seal(write(tmp_path / "summed" / str(rank), rank, alike=True))
    for messages in worlds.run(2, _own_copies, tmp_path):
        assert messages[:2] == [None, None]
        assert all(message.endswith(":\n  rank 1") for message in messages[2:])
    assert_same(stored(tmp_path / "equal" / "out"), weights(1))


@pytest.mark.parametrize("how", ["link", "files"])
def test_one_rank_does_not_mix_the_files_of_two_steps(tmp_path, how):
    for step in (1, 2):
        save(weights(step), tmp_path / str(step), max_shard_size="300kB")
    point(tmp_path / "latest", "1")

    class Changing(dcp_hf.HFLoadPlanner):
        def set_up_planner(self, state_dict, metadata, *arguments, **options):
            metadata.storage_data.info("a")
            if how == "link":
                point(tmp_path / "latest", "2")
            else:
                last = max((tmp_path / "2").glob("*.safetensors"))
                shutil.copy2(last, tmp_path / "1")
            super().set_up_planner(state_dict, metadata, *arguments, **options)

    state = blanks(weights(1))
    if how == "files":
        assert "changed while it was being loaded" in refusal(
            state, tmp_path / "latest", Changing()
        )
    else:
        dcp.load(state, storage_reader=dcp_hf.HFReader(tmp_path / "latest"), planner=Changing())
        assert_same(state, weights(1))
