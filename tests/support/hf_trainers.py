"""This module has what the tests of transformers' Trainer, accelerate and Lightning share."""

import os
import shutil
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType
from accelerate.state import AcceleratorState, GradientState

from tests.support.models import VOCAB

# All ranks together take this many sequences in a step, so an epoch has four steps.
BATCH = 4
SEQUENCES = torch.randint(VOCAB, (16, 9), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": each, "labels": each} for each in SEQUENCES]
_DECISIVE = ("*", "*/.unfinished", "*/*.index.json", "*/trainer_state.json", "*/training_state*")
_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink"}


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def meta_model(source, **settings):
    config = transformers.AutoConfig.from_pretrained(source, **settings)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def loss_of(folder, tokens):
    """Returns transformers' own loss for a folder's weights."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        return model(tokens, labels=tokens).loss.item()


def set_up_accelerate():
    """Tells accelerate of this rank's world, and lets it use FSDP, which it offers only on GPUs."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    if world_size() == 1:
        return
    rank, size = str(dist.get_rank()), str(world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")
    initialize = AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialize(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = with_fsdp


@contextmanager
def before_each_change(call):
    """Calls `call(event, paths)` before this process changes a file or a folder."""
    active = [True]

    def hook(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in _CHANGES) and active:
            active.pop()
            try:
                call(event, " ".join(map(str, arguments[:2])))
            finally:
                active.append(True)

    sys.addaudithook(hook)
    try:
        yield
    finally:
        active.clear()


def killed_at(*parts):
    """Kills this process as it is about to change a path that has all these parts."""

    def kill(event, paths):
        if parts and all(part in paths for part in parts):
            os.kill(os.getpid(), signal.SIGKILL)

    return before_each_change(kill)


def copying_each_moment(run, copies):
    """Copies the run whenever a file that decides about a resume has changed, as a kill would leave
    it. The tests of `Checkpointer` cover the moments in between.
    """
    copies.mkdir()
    seen = [None]

    def copy(event, paths):
        try:
            files = [each for pattern in _DECISIVE for each in run.glob(pattern)]
            state = {(each, each.is_file() and each.stat().st_size) for each in files}
            if files and state != seen[-1]:
                shutil.copytree(run, copies / "partial", symlinks=True)
                seen.append(state)
                Path(copies, "partial").rename(copies / f"{len(seen):04}")
        except OSError:  # Another thread of the save has moved a file meanwhile.
            shutil.rmtree(copies / "partial", ignore_errors=True)

    return before_each_change(copy)


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())
