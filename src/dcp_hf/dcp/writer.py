"""`HFWriter`: DCP's storage interface for saving a Hugging Face folder."""

import os
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from dcp_hf.dcp.reader import HFReader, source_reader
from dcp_hf.dcp.save_planner import HFStorageMeta
from dcp_hf.engine.buffers import release_snapshot_buffers
from dcp_hf.engine.snapshots import snapshot
from dcp_hf.errors import Error
from dcp_hf.families import registry
from dcp_hf.lora.live import Live
from dcp_hf.saving.coordinator import Coordinator
from dcp_hf.saving.local import TAKEN
from dcp_hf.saving.rank import RankSave
from dcp_hf.saving.schedule import SCHEDULES
from dcp_hf.saving.settings import Overrides, check_quantize, parse_dtype
from dcp_hf.saving.source import SaveSource
from dcp_hf.storage.commit import interrupts
from dcp_hf.storage.locations import open_store
from dcp_hf.storage.options import check_path, parse_budget, parse_size, world_size
from dcp_hf.storage.report import Report


class HFWriter(StorageWriter, AsyncStager):
    """Saves a standard Hugging Face folder. Each rank writes its own shards to their final places.

        dcp.save(model.state_dict(), storage_writer=HFWriter(out, source=base))

    However a save ends, the folder holds the old weights or the new ones, and never a mix. Nothing
    is opened until the save, so that a failure on one rank reaches them all.

    Args:
        path: A folder, or an fsspec URL. All ranks must see the same one.
        source: The checkpoint that the model came from, as a path, a Hub id or an `HFReader`. It
            supplies `config.json`, the tokenizer and other side files, and the tensors' names.
        config: A dict of fields that override the source's, or a transformers config to replace
            them. With neither a source nor a config, tensors keep their own names.
        max_shard_size: The most that a file may take, unless a single tensor is larger.
        dtype: The dtype for floating-point weights, apart from those that the model's family keeps
            in fp32. By default, each keeps the model's, and FP8 parameters keep their codes and
            scales. With a dtype and no `quantize`, they are dequantized.
        quantize: How to quantize the linear layers: "fp8" (blocks of 128 x 128), "fp8-channel",
            "mxfp4", or "source" for the source's scheme and exclusions.
        overwrite: Whether to replace a checkpoint that the folder holds.
        storage_options: For the fsspec file system of a URL.
        memory_budget: The most host memory that buffers may take, in bytes or as in "64MiB". The
            copy that an async save makes is not counted.
        progress: Whether rank 0 shows a progress bar. None means: on a terminal.

    Attributes:
        report: What this rank wrote in the last save; None before that. The report of all ranks is
            the `storage_data` of the result of `dcp.save`, or of `dcp.async_save`'s future.
    """

    _synchronize_after_execute = False

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        source: str | os.PathLike[str] | HFReader | None = None,
        config: Mapping[str, Any] | object = None,
        max_shard_size: int | str = "5GB",
        dtype: torch.dtype | str | None = None,
        quantize: str | None = None,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        memory_budget: int | str = "256MiB",
        progress: bool | None = None,
    ) -> None:
        check_path("HFWriter's path", path, "a path or a URL")
        self.path, self.storage_options, self.overwrite = path, storage_options, overwrite
        self.source = source_reader(source, path)
        self.overrides, self.dtype = Overrides.of(config), parse_dtype(dtype)
        check_quantize(quantize, source)
        self.quantize = quantize
        self.max_shard_size = parse_size(max_shard_size)
        if not self.max_shard_size:
            raise Error(f'max_shard_size must be a size, such as "5GB", not {max_shard_size!r}.')
        self.memory_budget, self.progress = parse_budget(memory_budget), progress
        self.report: Report | None = None
        # DCP makes all of a save's calls in one thread, and async saves may overlap.
        self._call = threading.local()

    def __getstate__(self) -> dict[str, Any]:
        """Without what belongs to one save."""
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return public | {"_families": sorted(registry.REGISTRATIONS)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _call=threading.local())

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self.path = self._call.path = checkpoint_id or self.path
        self.source = source_reader(self.source, self.path)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Called by `dcp.async_save`. Once it returns, training may change the weights."""
        return snapshot(state_dict, Live.among)

    def synchronize_staging(self) -> None:
        """`stage` has already waited for its copies."""
        return

    def close(self) -> None:
        """Frees the plans, and the async saves' copy, that are kept for the next save."""
        TAKEN.clear()
        SCHEDULES.clear()
        release_snapshot_buffers()

    def storage_meta(self) -> HFStorageMeta:
        return HFStorageMeta()

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        call, self.report = self._call, None
        call.started, call.rank = time.perf_counter(), kwargs.get("rank", 0)
        if not kwargs.get("use_collectives", True) and world_size() > 1:
            raise Error(
                "The ranks must agree on the files' layout, with or without HFSavePlanner: leave "
                "out use_collectives=False."
            )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        call = self._call
        registry.check_registered(vars(self).get("_families", ()))
        path = vars(call).pop("path", self.path)
        call.store = open_store(path, self.storage_options, self.memory_budget)
        template = partial(SaveSource, self.source, self.overrides, self.dtype, self.quantize)
        call.save = RankSave(call.store, template, plan, call.rank)
        # The default planner merges the `planner_data` of all plans, as dicts.
        return SavePlan([], storage_data=call.save.bid, planner_data={})

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        call, bids = self._call, [plan.storage_data for plan in plans]
        coordinator = Coordinator(call.store, call.save.template, bids)
        with call.store.explained():
            orders = coordinator.begin(self.max_shard_size, overwrite=self.overwrite)
        call.coordinator = coordinator
        interrupts.defer(interrupts.DCP_SAVE)
        return [SavePlan([], storage_data=each) for each in orders]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """A failure travels as a result, because DCP would not call `finish` to clear up."""
        # The writer may outlive the model, and must not keep its tensors alive.
        save: RankSave = vars(self._call).pop("save")
        outcome = save.run(plan.storage_data, planner, self.memory_budget, self.progress)
        if "coordinator" in vars(self._call):
            interrupts.defer(interrupts.DCP_SAVE)
        size = 0
        if isinstance(report := outcome.result, Report):
            self.report = replace(report, seconds=time.perf_counter() - self._call.started)
            size = report.bytes_moved
        future: Future[list[WriteResult]] = Future()
        future.set_result([WriteResult(MetadataIndex(""), size, outcome)])
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        call, report, self.report = self._call, self.report, None
        coordinator: Coordinator = vars(call).pop("coordinator")
        with call.store.explained():
            outcomes = [result.storage_data for (result,) in results]
            metadata.storage_data = coordinator.finish(outcomes, call.started)
        self.report = report
