"""This module loads with other libraries, in each of their ways that can be the fastest.

Each function returns those ways by name. A cold load is slow, so it tries only the first. The calls
follow the sources of the releases in `gpu/requirements.txt`.
"""

import os
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import partial
from importlib import import_module
from types import ModuleType

import torch
import torch.distributed.checkpoint as dcp

from gpu.results import NotRun
from gpu.timings.model import Model
from gpu.timings.turns import Call

Tensors = dict[str, torch.Tensor]


def _library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise NotRun(f"{error.name} is not installed") from error


def _fill(views: Tensors, pairs: Iterable[tuple[str, torch.Tensor]]) -> None:
    for name, tensor in pairs:
        views[name].copy_(tensor)


def _instanttensor(model: Model, views: Tensors, cold: bool) -> dict[str, Call]:
    if model.device.type != "cuda":
        raise NotRun("it needs a GPU")
    # It then keeps its pinned buffers between loads, as torch's allocator does for the others.
    os.environ["INSTANTTENSOR_CACHE_BUFFER"] = "1"
    library = _library("instanttensor")

    def load(backend: object) -> None:
        # It waits for the current stream before it reuses a tensor's memory.
        with library.safe_open(
            model.files, "pt", model.device, copy=False, backend=backend
        ) as files:
            _fill(views, files.tensors())

    cached = {"mmap": library.Backend.MMAP, "buffered": library.BackendPolicy.BUFFERED}
    return {
        name: partial(load, each) for name, each in ({"default": None} if cold else cached).items()
    }


def _fastsafetensors(model: Model, views: Tensors, cold: bool) -> dict[str, Call]:
    if not cold:
        os.environ["FASTSAFETENSORS_ODIRECT"] = "0"
    library, module = _library("fastsafetensors"), torch.get_device_module(model.device)

    def load(borrowed: bool) -> None:
        options = {"device": str(model.device), "nogds": True, "use_tqdm_on_load": False}
        options |= {"accumulate_resident": False, "borrowed_tensors": borrowed}
        with closing(library.ParallelLoader(None, model.files, **options)) as loader:
            for name, tensor in loader.iterate_weights():
                views[name].copy_(tensor)
                if borrowed and model.device.type != "cpu":
                    module.current_stream().synchronize()

    return {"borrowed": partial(load, True), "cloned": partial(load, False)}


def _runai(model: Model, views: Tensors, cold: bool) -> dict[str, Call]:
    if not cold:
        os.environ["RUNAI_STREAMER_FS_STRATEGY"] = "sync_buffered"
    library = _library("runai_model_streamer")

    def load(owned: bool) -> None:
        with library.SafetensorsStreamer() as streamer:
            streamer.stream_files(model.files, device=str(model.device), owned=owned)
            _fill(views, streamer.get_tensors())

    return {"borrowed": partial(load, False), "owned": partial(load, True)}


def _safetensors(model: Model, views: Tensors, cold: bool) -> dict[str, Call]:
    opened = partial(_library("safetensors").safe_open, framework="pt", device=str(model.device))

    def one_by_one() -> None:
        for file in model.files:
            with opened(file) as stored:
                _fill(views, ((name, stored.get_tensor(name)) for name in stored.offset_keys()))

    def prefetch() -> None:
        with ExitStack() as stack:
            files = [stack.enter_context(opened(file)) for file in model.files]
            for loader in [stack.enter_context(each.prefetch(threads=4)) for each in files]:
                _fill(views, loader)

    prefetches = model.device.type == "cuda" and hasattr(opened.func, "prefetch")
    return ({"prefetch": prefetch} if prefetches else {}) | {"get_tensor": one_by_one}


def _torch(model: Model, views: Tensors, cold: bool) -> dict[str, Call]:
    def load(threads: int) -> None:
        reader = dcp.HuggingFaceStorageReader(str(model.folder), thread_count=threads)
        dcp.load(views, storage_reader=reader, no_dist=True)

    # It gives each file to one thread.
    return {
        "a thread for each file": partial(load, len(model.files)),
        "one thread": partial(load, 1),
    }


LOADERS = {
    "InstantTensor": _instanttensor,
    "fastsafetensors": _fastsafetensors,
    "runai-model-streamer": _runai,
    "safetensors": _safetensors,
    "torch": _torch,
}
