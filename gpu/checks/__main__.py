"""Runs cases on one rank. The arguments are the type of device, and the cases."""

import datetime
import os
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from gpu import results
from gpu.checks.job import Job


def run(case: str, job: Job) -> str | None:
    module, function, *arguments = case.split()
    if module == "megatron" and job.device.type == "cpu":
        import_module("harness.cpu_training")  # It patches megatron-core to run without CUDA.
    job.folder.mkdir(exist_ok=True)
    return getattr(import_module(f"gpu.checks.{module}"), function)(job, *arguments)


def main(kind: str, *cases: str) -> None:
    transformers.logging.disable_progress_bar()
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    folder, device, backend = Path(os.environ["RESULTS"]).parent, torch.device(kind), "gloo"
    if kind == "cuda":
        gpus = torch.cuda.device_count()
        torch.cuda.set_device(device := torch.device(kind, rank % gpus))
        backend = "nccl" if world <= gpus else "gloo"
    print(f"Rank {rank} of {world} is on {device}, with {backend}.")
    # A rank whose partner has left a case gives up after this long.
    timeout = datetime.timedelta(seconds=60)
    store = dist.FileStore(str(folder / "store"), world)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timeout)
    for case in cases:
        results.attempt(case, partial(run, case, Job(device, folder / case.replace(" ", "-"))))
    # The other rank may still be receiving, and NCCL can hang when the interpreter shuts down.
    store.set(f"done {rank}", "")
    store.wait([f"done {each}" for each in range(world)])
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
