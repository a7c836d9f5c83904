"""What the training examples share: options, the process group and data."""

import argparse

import torch
import torch.distributed as dist

BATCH, LENGTH = 6, 16


def parser(description):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("model", help="a Hugging Face folder or Hub id")
    options.add_argument("run", help="the folder or URL to save in and to resume from")
    options.add_argument("--steps", type=int, default=8, help="the step to stop after")
    options.add_argument("--save-every", type=int, default=4)
    options.add_argument("--lr", type=float, default=1e-5)
    options.add_argument("--fp32", action="store_true", help="compute in fp32 instead of bf16")
    return options


def start_process_group():
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")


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


def sequences(steps=4):
    """The sequences of that many steps, as a dataset for a trainer's own loader."""
    return [tokens[0] for step in range(steps) for tokens in microbatches(step, 0, 1)]
