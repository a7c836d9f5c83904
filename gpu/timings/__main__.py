"""Runs cases. The arguments are the type of device, the checkpoints' size in gigabytes, their
folder, the library to time, and the cases.
"""

import os
import sys
import warnings
from functools import partial
from pathlib import Path

import torch

from gpu import results
from gpu.timings import loads
from gpu.timings.model import Model


def run(who: str, action: str, model: Model) -> results.Result | None:
    if action == "write":
        return model.write()
    if action in ("save", "async"):
        from gpu.timings import saves

        return saves.save(model) if action == "save" else saves.async_save(model)
    cold = action == "cold"
    return loads.ours(model, cold) if who == "dcp-hf" else loads.peer(who, model, cold)


def main(kind: str, gigabytes: str, folder: str, who: str, *cases: str) -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    device = torch.device("cuda:0" if kind == "cuda" else kind)
    for case in cases:
        action, name = case.split()
        model = Model(name, float(gigabytes), Path(folder), device)
        results.attempt(case, partial(run, who, action, model))
    os._exit(0)  # Some loaders leave threads that would hold up the interpreter's shutdown.


if __name__ == "__main__":
    main(*sys.argv[1:])
