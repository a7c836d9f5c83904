"""This module defines `HFWriter`, which runs a save from DCP's storage hooks."""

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
from dcp_hf.dcp.save_planner import HFSavePlanner, HFStorageMeta, with_planner_options
from dcp_hf.dcp.write_items import WriteItems
from dcp_hf.engine.leases import release_snapshot_buffers
from dcp_hf.engine.report import Report
from dcp_hf.engine.snapshots import snapshot
from dcp_hf.errors import Error
from dcp_hf.families import registry
from dcp_hf.lora.model_adapters import ModelAdapters
from dcp_hf.planners.save.options import parse_save_options
from dcp_hf.saving.coordinator import GLOBAL_PLANS, Coordinator
from dcp_hf.saving.rank import LOCAL_PLANS, RankSave
from dcp_hf.saving.unstacking import with_source
from dcp_hf.storage.commit.transaction import DCP_SAVE, defer_interrupt
from dcp_hf.storage.locations import open_store
from dcp_hf.storage.options import check_path, world_size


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
            in fp32. By default, each keeps the model's, and FP8 parameters keep their quantized
            data and scales. With a dtype and no `quantize`, they are dequantized.
        quantize: How to quantize the linear layers: "fp8" (in square blocks), "fp8-channel",
            "mxfp8", "mxfp4", "nvfp4", "int4" (groups of 128), "int4-g64", "int4-g32", or "source"
            for the source's scheme and exclusions.
        overwrite: Whether to replace a checkpoint that the folder holds.
        storage_options: The options for the fsspec file system of a URL.
        memory_budget: The most host memory that buffers may take, in bytes or as in "64MiB". The
            snapshot that an async save takes is not counted.
        progress: Whether rank 0 shows a progress bar. By default it does so on a terminal.

    Attributes:
        report: What this rank wrote in the last save, or None before that. The report of all ranks
            is the `storage_data` of the result of `dcp.save`, or of `dcp.async_save`'s future.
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
        self.path, self.storage_options = path, storage_options
        self.source = source_reader(source, path)
        self.options = parse_save_options(
            has_source=source is not None,
            config=config,
            dtype=dtype,
            quantize=quantize,
            max_shard_size=max_shard_size,
            overwrite=overwrite,
            memory_budget=memory_budget,
            progress=progress,
        )
        self.report: Report | None = None
        # This holds the state of one save. DCP makes all of a save's calls in one thread, and async
        # saves may overlap.
        self._call = threading.local()

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what belongs to one save, and notes the families that have been registered."""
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
        """Takes the snapshot for `dcp.async_save`. Training may go on as soon as it returns."""
        return snapshot(state_dict, ModelAdapters.among)

    def synchronize_staging(self) -> None:
        """Does nothing, because `stage` has already waited for its copies."""
        return

    def close(self) -> None:
        """Frees the plans and the async snapshot's buffer, which are kept for the next save."""
        LOCAL_PLANS.clear()
        GLOBAL_PLANS.clear()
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
        """Plans this rank's part, and returns a plan that has no items and only carries ours."""
        call = self._call
        registry.check_registered(vars(self).get("_families", ()))
        path = vars(call).pop("path", self.path)
        call.store = open_store(path, self.storage_options, self.options.memory_budget)
        checkpoint = self.source._open_as_source() if self.source else None
        options = with_source(self.options, checkpoint)
        unresolved = None
        match plan.planner_data:
            case HFSavePlanner() as planner, items:
                options = with_planner_options(options, planner, items)
            case _:
                write_items = WriteItems(plan)
                items = write_items.placeholders()
                unresolved = None if write_items.complete else write_items
        save = RankSave(options, items, call.store, call.rank, placeholders=bool(unresolved))
        call.save, call.unresolved = save, unresolved
        # The default planner merges the `planner_data` of all plans, as dicts.
        return SavePlan([], storage_data=save.message, planner_data={})

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        call = self._call
        coordinator = Coordinator(call.save.options, [p.storage_data for p in plans], call.store)
        messages = coordinator.begin()
        call.coordinator = coordinator
        defer_interrupt(DCP_SAVE)
        return [SavePlan([], storage_data=message) for message in messages]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """Writes this rank's part.

        A failure travels as a result, because DCP would otherwise not call `finish` to clear up.
        """
        # The writer may outlive the model, and must not keep its tensors alive.
        save: RankSave = vars(self._call).pop("save")
        unresolved: WriteItems | None = vars(self._call).pop("unresolved")
        real_items = partial(unresolved.values, planner) if unresolved else None
        outcome = save.write(plan.storage_data, real_items)
        if "coordinator" in vars(self._call):
            defer_interrupt(DCP_SAVE)
        size = 0
        if isinstance(report := outcome.result, Report):
            self.report = replace(report, seconds=time.perf_counter() - self._call.started)
            size = report.bytes_moved
        future: Future[list[WriteResult]] = Future()
        future.set_result([WriteResult(MetadataIndex(""), size, outcome)])
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        # The writer has no report if the commit fails.
        call, report, self.report = self._call, self.report, None
        coordinator: Coordinator = vars(call).pop("coordinator")
        outcomes = [result.storage_data for (result,) in results]
        metadata.storage_data = coordinator.finish(outcomes, call.started)
        self.report = report
