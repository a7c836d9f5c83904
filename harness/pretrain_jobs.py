"""Runs jobs of Megatron-LM or Megatron-Bridge on CPU ranks, and records what they train on."""

import contextlib
import functools
import importlib
import json
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

from harness import cpu_pretrain  # noqa: F401

# isort: split
import torch
import transformers
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.core.models.gpt import GPTModel

from harness import worlds


class Job(NamedTuple):
    """A `Job` is what one launch has done. The lists have an entry for each iteration."""

    losses: list
    # The tokens and labels of the last rank's microbatches.
    batches: list
    output: str
    # The ranks' tracebacks and exit codes, if any of them failed or was killed.
    failure: str


def write_data(prefix, vocabulary=100):
    """Writes random documents in Megatron's format."""
    builder, generator = IndexedDatasetBuilder(f"{prefix}.bin"), torch.Generator().manual_seed(0)
    for _ in range(40):
        builder.add_document(torch.randint(vocabulary, (50,), generator=generator), [50])
    builder.finalize(f"{prefix}.idx")


def run(ranks, loop, entry, *arguments, stop=None, may_fail=False):
    """Runs `entry` on each rank. `loop` names the module that has the trainer's `train_step`.

    With `stop=(signal, count)`, each rank gets that signal once it has done so many iterations.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, failure = Path(name), ""
        (folder / "records").touch()
        try:
            worlds.run(ranks, _rank, folder, loop, stop, entry, arguments, seconds=600)
        except RuntimeError as error:
            failure = str(error)
        records = list(map(json.loads, (folder / "records").read_text().splitlines()))
        output = (folder / "output").read_text()
    killed = stop and stop[0] == signal.SIGKILL and len(records) == stop[1]
    assert may_fail or killed or not failure, f"{output[-2000:]}\n{failure}"
    return Job([loss for loss, _ in records], [each for _, each in records], output, failure)


def _rank(folder, loop, stop, entry, arguments):
    rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(world))
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    module, batches, done = importlib.import_module(loop), [], 0
    forward, train_step = GPTModel.forward, module.train_step

    @functools.wraps(forward)
    def recording(model, input_ids, *others, labels=None, **options):
        if input_ids is not None and labels is not None:
            batches.append([input_ids.tolist(), labels.tolist()])
        return forward(model, input_ids, *others, labels=labels, **options)

    def step(*arguments, **options):
        nonlocal done
        if stop and done == stop[1]:
            torch.distributed.barrier()
            os.kill(os.getpid(), stop[0])
        batches.clear()
        result, done = train_step(*arguments, **options), done + 1
        if rank == world - 1 and result[0]:
            with (folder / "records").open("a") as file:
                print(json.dumps([float(result[0]["lm loss"]), batches]), file=file)
        return result

    GPTModel.forward, module.train_step = recording, step
    try:
        entry(*arguments)
    except SystemExit as ended:
        if ended.code:
            raise
    finally:
        sys.stdout.flush()


@torch.no_grad()
def loss_in_transformers(folder, batches):
    """Returns the loss of a Hugging Face folder's model on one iteration's microbatches."""
    tokens, labels = (torch.tensor(each).flatten(0, 1) for each in zip(*batches, strict=True))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = model(tokens, use_cache=False).logits
    return float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()))


def assert_close(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def steps_in(run):
    return sorted(int(path.name.removeprefix("step-")) for path in run.glob("step-*"))


def main(checks, *preloaded):
    """Runs the checks that the arguments name, or all, and returns whether any failed."""
    worlds.preload([__name__, *preloaded])
    transformers.logging.disable_progress_bar()
    failed = False
    for check in [each for each in checks if each.__name__ in sys.argv[1:]] or checks:
        with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
            write_data("data")
            try:
                check(Path(name))
                print("ok    ", check.__name__, flush=True)
            except Exception:
                print("FAILED", check.__name__, traceback.format_exc(), flush=True)
                failed = True
    return failed
