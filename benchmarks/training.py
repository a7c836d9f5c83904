"""This module times a run's saves and resumes with Adam's state, on two real ranks."""

import os
import shutil
import warnings
from functools import partial
from itertools import accumulate, count
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import dcp_hf
from benchmarks import checkpoints
from benchmarks.floor import floors
from benchmarks.race import race
from benchmarks.saves import clear, own_file
from harness import worlds

LAYERS = 1


def _fsdp2():
    """Returns a state with fp32 parameters, and the local tensors that a step holds."""
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(checkpoints.config(LAYERS))
    for module in [*model.model.layers, model]:
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.to_empty(device="cpu").parameters())
    for parameter in model.parameters():
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = moments | {"step": torch.tensor(1.0)}
    held = [
        *model.parameters(),
        *(m for s in optimizer.state.values() for m in s.values() if m.dim()),
    ]
    return {"model": model, "optimizer": optimizer}, [each.detach().to_local() for each in held]


STATES = {"FSDP2": _fsdp2}


def _timed(kind, source, out, rounds):
    """Returns the results of the saves, their stalls and the resumes, and this rank's bytes."""
    warnings.simplefilter("ignore")
    state, tensors = STATES[kind]()
    for tensor in tensors:
        tensor.uniform_()
    run, steps = dcp_hf.Checkpointer(out / "run", source=source, progress=False), count(1)

    def save():
        run.save(next(steps), state)

    def settle():
        run.wait()
        clear(out)

    def finish():
        run.wait()
        dist.barrier()

    saves = {"floor": partial(own_file, tensors, out, eager=False), "dcp-hf": save}
    results = {"save": race(saves, rounds, settle, finish, "write_bytes")}
    copies = [tensor.clone() for tensor in tensors]
    stalls = {"floor": lambda: list(map(torch.Tensor.copy_, copies, tensors)), "dcp-hf": save}
    results["stall"] = race(stalls, rounds, settle)

    settle()
    saves["floor"]()
    save()
    finish()
    file, sizes = out / str(dist.get_rank()), [tensor.nbytes for tensor in tensors]
    reads = [
        (file, at, tensor)
        for at, tensor in zip(accumulate(sizes, initial=0), tensors, strict=False)
    ]
    unverified = dcp_hf.Checkpointer(out / "run", verify=False, progress=False)
    resumes = floors(reads) | {"dcp-hf": partial(run.load, state)}
    resumes["verify=False"] = partial(unverified.load, state)
    for tensor in tensors:
        tensor.zero_()
    run.load(state)
    assert all(map(torch.equal, tensors, copies))
    for label, prepare in (("cold", checkpoints.evict), ("warm", checkpoints.warm)):
        results[f"resume, {label}"] = race(
            resumes, rounds, partial(_cache, out, prepare), dist.barrier
        )
    return results, sum(sizes)


def _cache(out, prepare):
    dist.barrier()
    for folder, _, _ in os.walk(out) if dist.get_rank() == 0 else ():
        prepare(Path(folder))
    dist.barrier()


def report(options, scratch):
    for kind in STATES:
        if options.only in (label := f"training, {kind}, two ranks"):
            source = checkpoints.write(scratch / "training source", LAYERS)
            ranks = worlds.run(
                2, _timed, kind, source, scratch / "training", options.rounds, seconds=None
            )
            print(f"\n{label}: {sum(size for _, size in ranks) / 1e6:,.0f} MB")
            for case, results in ranks[0][0].items():
                seconds = {name: max(r[case][name].seconds for r, _ in ranks) for name in results}
                floor = seconds.pop("floor")
                shown = ", ".join(
                    f"{n} {each / floor:.2f} x" for n, each in sorted(seconds.items())
                )
                print(f"  {case:<14}floor {1e3 * floor:6.0f} ms; {shown}", flush=True)
            shutil.rmtree(source)
