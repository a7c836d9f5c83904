"""Runs a function on every rank of a real gloo world, on loopback.

Ranks are forked from one server process that has already paid for the imports, so a world starts
in a fraction of a second and no state passes from one to the next.
"""

import datetime
import faulthandler
import multiprocessing
import os
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

_TIMEOUT = datetime.timedelta(seconds=180)
_context = multiprocessing.get_context("forkserver")


def preload(modules):
    """Has the fork server import these modules. It must be called before the first `run`."""
    _context.set_forkserver_preload([__name__, "dcp_hf._api", *modules])


def run(world, function, *arguments, seconds=180):
    """Returns each rank's result of `function(*arguments)`, or raises with the ranks'
    tracebacks.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            _context.Process(target=_main, args=(folder, rank, world, function, arguments))
            for rank in range(world)
        ]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(seconds)
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
        if any(process.exitcode != 0 for process in ranks):
            errors = [path.read_text() for path in sorted(folder.glob("*.error"))]
            raise RuntimeError(f"exit codes {[p.exitcode for p in ranks]}\n" + "\n".join(errors))
        return [torch.load(folder / f"{rank}.result", weights_only=False) for rank in range(world)]


def _main(folder, rank, world, function, arguments):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    faulthandler.enable()
    torch.set_num_threads(1)
    try:
        store = dist.FileStore(str(folder / "store"), world)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=_TIMEOUT)
        # Not pickle: megatron-core hooks the unpickling of tensors, and newer torch refuses that.
        torch.save(function(*arguments), folder / f"{rank}.result")
        dist.barrier()
        # The process of an async save would otherwise outlive its rank.
        for child in multiprocessing.active_children():
            child.terminate()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)
