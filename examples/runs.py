"""What the training examples share: options, the process group, data, and the folder of a run.

RUN/step-20/hf          a standard Hugging Face folder, saved first
RUN/step-20/optimizer   a DCP checkpoint, saved second, whose last file completes the step
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist

BATCH, LENGTH = 6, 16


def parser(description):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("model", help="a Hugging Face folder or Hub id")
    options.add_argument("run", type=Path, help="the folder to save in and to resume from")
    options.add_argument("--steps", type=int, default=8, help="the step to stop after")
    options.add_argument("--save-every", type=int, default=4)
    options.add_argument("--lr", type=float, default=1e-5)
    return options


def start_process_group():
    # By default a GPU job gets NCCL alone, and `dcp.async_save` needs a CPU backend beside it.
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")


def folder(run, step):
    return run / f"step-{step}"


def latest_step(run, last_file):
    """The latest step whose optimizer checkpoint has its `last_file`, or 0 if there is none."""
    # A process killed between creating that file and writing it leaves it empty.
    files = [file for file in run.glob(f"step-*/optimizer/{last_file}") if file.stat().st_size]
    return max((int(file.parts[-3].removeprefix("step-")) for file in files), default=0)


def microbatches(step, rank, ranks):
    """A data-parallel rank's share of a step's batch, one sequence at a time.

    The task is to count. The batch depends only on the step, so it is the same at every layout, and
    there is no loader to checkpoint.
    """
    if BATCH % ranks:
        raise SystemExit(f"{ranks} data-parallel ranks cannot share {BATCH} sequences evenly.")
    # Above the special tokens that open many vocabularies.
    starts = torch.randint(20, 84, (BATCH, 1, 1), generator=torch.Generator().manual_seed(step))
    return list(starts + torch.arange(LENGTH + 1))[rank::ranks]
