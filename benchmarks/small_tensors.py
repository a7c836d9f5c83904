"""This module times what each tensor costs, on a model whose tensors have almost no bytes.

The model has the 18,867 tensors of Qwen3-30B-A3B, at a hidden size of 32. Each turn is a fresh
process that has built the model, so a first load or save finds nothing cached.
"""

import gc
import shutil
import statistics
import time
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import dcp_hf
from harness import worlds

CONFIG = transformers.Qwen3MoeConfig(
    num_hidden_layers=48,
    num_experts=128,
    hidden_size=32,
    moe_intermediate_size=16,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    vocab_size=128,
    tie_word_embeddings=False,
)
FILE = "model.safetensors"


def write(folder):
    """Has transformers write the checkpoint, with every weight random."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
    for weight in model.parameters():
        weight.data.normal_()
    model.save_pretrained(folder)
    return folder


def _transformers(folder):
    model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
    return model.state_dict()


def _megatron(folder):
    from harness import cpu_megatron

    parallel = cpu_megatron.Parallel(config={"params_dtype": torch.bfloat16, "bf16": True})
    (model,) = cpu_megatron.build(folder, parallel)
    return dcp_hf.megatron.state_dict(model.bfloat16())


MODELS = {"transformers": _transformers, "Megatron": _megatron}


def _seconds(call):
    # A full collection takes as long as a call. One that earlier work has made due would be charged
    # to whichever side comes next.
    gc.collect()
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _bare_load(folder, tensors):
    with safe_open(folder / FILE, "pt") as file:
        for name, tensor in tensors.items():
            tensor.copy_(file.get_tensor(name))


def load(state, folder):
    dcp.load(state, storage_reader=dcp_hf.HFReader(folder, progress=False))


def _load_nested(state, folder):
    """Loads so that neither DCP nor its default planner goes through the model's keys."""
    reader = dcp_hf.HFReader(folder, progress=False)
    dcp.load({"model": state}, storage_reader=reader, planner=dcp_hf.HFLoadPlanner())


class _IdleReader(dcp.FileSystemReader):
    """`_IdleReader` opens and reads nothing, so a load with it takes only DCP's own time."""

    def __init__(self, names):
        super().__init__("")
        self._entries = dict.fromkeys(names, dcp.BytesStorageMetadata())

    def read_metadata(self):
        return dcp.Metadata(self._entries, storage_data={})

    def prepare_local_plan(self, plan):
        return dcp.LoadPlan([])

    def read_data(self, plan, planner):
        done = torch.futures.Future()
        done.set_result(None)
        return done


def save(state, folder, out):
    dcp.save(state, storage_writer=dcp_hf.HFWriter(out, source=folder, progress=False))


def _train(done):
    """Makes small torch calls, as a training loop does. Returns their rate and the seconds."""
    tensor, calls, started = torch.zeros(8), 0, time.perf_counter()
    while not done():
        for _ in range(100):
            tensor.add_(1)
        calls += 100
    seconds = time.perf_counter() - started
    return calls / seconds, seconds


def _beside_async_save(state, folder, out):
    """Returns the loop's rate during the next async save over its rate alone, and the seconds."""

    def start(path):
        writer = dcp_hf.HFWriter(path, source=folder, progress=False)
        return dcp.async_save(state, storage_writer=writer)

    start(out / "first async").result()
    gc.collect()
    end = time.perf_counter() + 0.3
    alone, _ = _train(lambda: time.perf_counter() > end)
    future = start(out / "next async")
    beside, seconds = _train(future.done)
    future.result()
    return beside / alone, seconds


def _check(out, tensors):
    (file,) = out.glob("*.safetensors")
    saved = load_file(file)
    assert saved.keys() == tensors.keys()
    assert all(torch.equal(saved[name], tensor) for name, tensor in tensors.items())


def turn(kind, folder, out):
    """Returns the seconds of each call, with those of its bare counterpart.

    With them comes the result of `_beside_async_save`. DCP logs each top-level key of a state dict
    before it calls any writer, so the next saves are also timed with the model under one key.
    """
    state = MODELS[kind](folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / FILE).items()}
    out.mkdir()
    bare_load = _seconds(partial(_bare_load, folder, tensors))
    times = {"first load": (_seconds(partial(load, state, folder)), bare_load)}
    idle = partial(dcp.load, state, storage_reader=_IdleReader(state))
    times["DCP's share"] = _seconds(idle), bare_load
    times["load, nested"] = _seconds(partial(_load_nested, state, folder)), bare_load
    for label in ("first save", "next save"):
        bare_save = _seconds(partial(save_file, tensors, out / f"{label}.safetensors"))
        times[label] = _seconds(partial(save, state, folder, out / label)), bare_save
        _check(out / label, tensors)
    nested = {"model": state}
    save(nested, folder, out / "first nested")
    times["next, nested"] = _seconds(partial(save, nested, folder, out / "nested")), bare_save
    loops = {
        "async save": _beside_async_save(state, folder, out / "flat"),
        "async, nested": _beside_async_save(nested, folder, out),
    }
    _check(out / "next async", tensors)
    shutil.rmtree(out)
    return times, loops


def report(options, scratch):
    folder = scratch / "small tensors"
    for kind in MODELS:
        if options.only not in (label := f"small tensors, {kind}"):
            continue
        if not folder.exists():
            write(folder)
        run = partial(worlds.run, 1, turn, kind, folder, scratch / "small out", seconds=None)
        turns, loops = zip(*(run()[0] for _ in range(min(options.rounds, 5))), strict=True)
        print(f"\n{label}")
        for call in turns[0]:
            ours, bare = map(statistics.median, zip(*(each[call] for each in turns), strict=True))
            print(f"  {call:<14}{ours:6.2f} s  {ours / bare:5.2f} x the bare {bare:.2f} s")
        for call in loops[0]:
            rate, took = map(statistics.median, zip(*(each[call] for each in loops), strict=True))
            lost = took * (1 - rate)
            print(
                f"  {call:<14}{took:6.2f} s, with the loop at {rate:.0%} of its rate: it loses "
                f"{lost:.2f} s, {lost / bare:.2f} x the bare save"
            )
