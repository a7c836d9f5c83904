"""Trains SmolLM2 under FSDP2, and resumes the run in megatron-core. See scripts/demo."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import megatron_demo
import torch

SAVED, STEPS = 2, 4
TOLERANCE = 1e-3
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]
TORCHRUN += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]


def train(example, ranks, run, *flags, launcher=()):
    """Runs an example, and returns its loss at each step."""
    command = [*TORCHRUN, "--nproc-per-node", ranks, *launcher, Path(__file__).with_name(example)]
    # bf16 would round differently in the two trainers.
    command += [megatron_demo.MODEL, run, "--fp32", "--lr", "1e-4", "--steps", STEPS, *flags]
    output = subprocess.check_output(list(map(str, command)), text=True)
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", output)}


def main():
    options = megatron_demo.parse()
    if options.model != megatron_demo.MODEL:
        return
    if options.device == "cuda":
        devices, launcher = torch.cuda.device_count(), []
    else:
        devices, launcher = 3, ["-m", "harness.cpu_training"]
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # The model has three KV heads.
    dp, tp = min(devices, 2), 3 if devices >= 3 else 1

    with tempfile.TemporaryDirectory() as run:
        print(f"\nTraining for {STEPS} steps under FSDP2, DP={dp}", flush=True)
        unbroken = train("train_fsdp2.py", dp, run, "--save-every", SAVED)
        shutil.rmtree(Path(run, f"step-{STEPS}"))
        print(f"Resuming from step {SAVED} in megatron-core, TP={tp}", flush=True)
        resumed = train("train_megatron.py", tp, run, "--tp", tp, launcher=launcher)

    print("\nstep  loss in FSDP2  resumed in Megatron")
    for step, loss in unbroken.items():
        print(f"{step:4}  {loss:13.6f}" + (f"  {resumed[step]:19.6f}" if step in resumed else ""))
    if list(resumed) != list(range(SAVED + 1, STEPS + 1)):
        raise SystemExit(f"The run did not resume from step {SAVED}.")
    if not all(abs(loss - unbroken[step]) < TOLERANCE for step, loss in resumed.items()):
        raise SystemExit(f"The losses differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
