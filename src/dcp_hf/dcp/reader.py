"""This module defines `HFReader`, which runs a load from DCP's storage hooks."""

import os
import time
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from dcp_hf.config_overrides.overrides import Overrides
from dcp_hf.dcp import default_planner, other_planners
from dcp_hf.engine.read import TensorReader
from dcp_hf.engine.report import Report
from dcp_hf.engine.ties import check_ties
from dcp_hf.errors import Error
from dcp_hf.lora.load import base_weight_groups, base_weight_names
from dcp_hf.lora.wrappers import may_be_wrapped, may_have_adapter
from dcp_hf.planners.gc_pause import gc_paused
from dcp_hf.planners.load.local_plan import plan_load
from dcp_hf.planners.load.plan import LocalLoad
from dcp_hf.planners.load.usage import Usage, judge_unused
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.sharing.load import SharedLoad
from dcp_hf.sharing.terms import Terms, agree, check_share, sharing_group
from dcp_hf.state_dict.detect import Detector
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.kept_source import KeptSource, SourceHistory
from dcp_hf.storage.options import check_path, own_rank, parse_budget, progress_bar, world_size
from dcp_hf.storage.versions import Version, check_same_version
from dcp_hf.tensors.copy import stored_sizes
from dcp_hf.tensors.local import check_allocated


class HFReader(StorageReader):
    """Loads a Hugging Face checkpoint in place. Each rank reads only its own shards.

        reader = HFReader("Qwen/Qwen3-0.6B")
        dcp.load(model.state_dict(), storage_reader=reader)
        print(reader.report.bytes_moved)

    Nothing is opened until the load, so that a failure on one rank reaches them all.

    As the `source` of a save, a reader stands for the version that it last loaded, even if a link
    or a Hub branch has moved since. After its first save it needs the files only to carry tensors.

    Args:
        path: A folder, a `.safetensors` file, an fsspec URL of either, or a Hub id.
        source: For a LoRA adapter that is to fill a Megatron model, its base checkpoint, as a path,
            a Hub id or an `HFReader`. By default, the one that `adapter_config.json` names.
        config: A dict of fields that override those of `config.json`, or a transformers config to
            replace them. The model is checked against the result, and `megatron.config` and a save
            with this reader as its source follow it.
        verify: Whether to check what is read against the checksums of a folder that has them.
            After a load, `report.unverified` lists what was not checked.
        storage_options: For the fsspec file system of a URL, such as credentials and an endpoint.
        revision: A branch, tag or commit, for a Hub id.
        share: Whether the ranks divide the reading, and send each other what they need, so that
            each stored byte is read once. True means all ranks, and a process group means its own.
        memory_budget: The most host memory that buffers may take, in bytes or as in "64MiB".
        progress: Whether rank 0 shows a progress bar. None means: on a terminal.

    Attributes:
        report: What this rank's last load did; None before it has succeeded.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        source: "str | os.PathLike[str] | HFReader | None" = None,
        config: Mapping[str, Any] | object = None,
        verify: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        revision: str | None = None,
        share: "bool | dist.ProcessGroup" = False,
        memory_budget: int | str = "256MiB",
        progress: bool | None = None,
    ) -> None:
        check_path("HFReader's path", path, "a path, a URL or a Hub id")
        check_share(share)
        self.path, self.revision, self.progress, self.share = path, revision, progress, share
        self.storage_options, self.verify = storage_options, verify
        self.overrides = () if config is None else (Overrides.of(config),)
        self.source = None if source is None else as_reader(source)
        self.memory_budget = parse_budget(memory_budget)
        self.report: Report | None = None
        # This is None if `source_reader` has made the reader from a path, for a single use.
        self._history: SourceHistory | None = SourceHistory()

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what belongs to one load, and a process group, which cannot be pickled."""
        if self._history and self._history.destinations:
            # An async save in another process cannot hand back what it has kept of the source.
            with suppress(Error):
                self._open_as_source()
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return public | {"_history": self._history, "share": self.share is True}

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self.path = checkpoint_id or self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True

    def read_metadata(self) -> Metadata:
        """Returns lazy metadata, since DCP replaces an error here with one that names no cause."""
        return default_planner.stored_metadata(DequantizedCatalog(self._open()))

    @gc_paused()
    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self.report, self._started, self._is_coordinator = None, time.perf_counter(), is_coordinator
        self._catalog: DequantizedCatalog = metadata.storage_data
        self._checkpoint: Checkpoint = metadata.storage_data.stored
        self._tensor_reader = TensorReader(self._checkpoint, self.memory_budget, world_size())
        self._detector = Detector(self._catalog)
        self._planned: LocalLoad | None = None
        self._group = sharing_group(self.share)
        if self._group:
            other_planners.check_calling_planner()
        if not self._checkpoint.names:
            raise Error(f"{self._checkpoint.roots[0]} lists no tensors: fetch it again.")
        self._empty = default_planner.make_permissive(metadata, self._detector.keeps_name).empty

    @gc_paused()
    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """Takes our planner's plan out of DCP's, and reports which tensors this rank uses."""
        if isinstance(plan.planner_data, LocalLoad):
            self._planned, plan = plan.planner_data, replace(plan, planner_data=None)
            self._check(self._planned)
            used = self._planned.plan.used
        else:
            names = [*dict.fromkeys(item.storage_index.fqn for item in plan.items), *self._empty]
            if may_be_wrapped(names):
                names = base_weight_names(self._catalog, names)
            used = self._detector.guess_used(names)
        usage = Usage.of(self._catalog.names, used, self._checkpoint.version)
        group, checkpoint = self._group, self._checkpoint
        terms = Terms.of(group, checkpoint, self.memory_budget) if group else None
        storage_data = usage, Version.of(checkpoint), terms
        return replace(
            plan, items=default_planner.compact_items(plan.items), storage_data=storage_data
        )

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Checks that all ranks have opened one version and can share, and joins what they use."""
        usages, versions, terms = zip(*(plan.storage_data for plan in plans), strict=True)
        usage, own = Usage.union(usages), Version.of(self._checkpoint)
        if any(version.signature != own.signature for version in versions):
            own = Version.sampled(self._checkpoint)
            check_same_version(own, dict(enumerate(versions)))
        everyone = len(plans) == world_size()
        common = self._with_zero_biases(usage) if everyone else None, own
        return [
            replace(plan, storage_data=(*common, budget))
            for plan, budget in zip(plans, agree(terms), strict=True)
        ]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        """Fills this rank's tensors. With DCP's default planner, it plans the load first."""
        catalog, tensor_reader, shared = self._catalog, self._tensor_reader, None
        usage, agreed, shared_budget = plan.storage_data
        unused = usage and usage.unused(catalog.names)
        finish_planning = partial(self._finish_planning, planner, agreed, unused)
        unverified: set[str] | None = None
        if self._group:
            together = other_planners.planned_together(self._group, planner, finish_planning)
            with together as (ranks, load):
                shared = SharedLoad(ranks, self._checkpoint, catalog, shared_budget)
                shared.run(load, self.progress)
            done, unverified = load.plan, shared.unverified
        elif alone := finish_planning():
            done = alone.plan
            unverified = self._load(alone)
        else:
            asked = catalog.names.keys() & {item.storage_index.fqn for item in plan.items}
            tensor_reader.start_verifying(names=asked)
            with progress_bar(self.progress, "Loading", ()) as tensor_reader.advance:
                done = other_planners.serve(catalog, tensor_reader, plan.items, planner)
            if (unverified := tensor_reader.finish_verifying()) is None:
                unverified = self._with_scales(asked)
            # What another planner does with its items, on other ranks, is not known.
            unused = None

        if self._history:
            self._history.record_load(self._checkpoint, self.path, self.revision)
        read = shared.reader if shared else tensor_reader
        self.report = Report(
            bytes_needed=(shared or read).bytes_needed,
            bytes_moved=read.bytes_moved,
            bytes_received=shared.bytes_received if shared else 0,
            bytes_staged=shared.bytes_needed if shared else read.bytes_staged,
            requests=read.requests,
            seconds=time.perf_counter() - self._started,
            missing=sorted(done.missing),
            unused=None if unused is None else sorted(unused),
            inexact=sorted(done.inexact),
            unverified=sorted(self._with_scales(done.used) if unverified is None else unverified),
        )
        future: Future[None] = Future()
        future.set_result(None)
        return future

    def _open(self) -> Checkpoint:
        """Returns what the path names now. Nothing is read yet."""
        return self._open_at(self.path, self.revision)

    def _open_as_source(self) -> Checkpoint:
        """Returns the version that this reader has loaded, even if the path has moved on."""
        if self._history is None:
            return self._open()
        source = self._history.open(self._open_at, self.path, self.revision)
        # Only a save's coordinator copies side files, and that is rank 0 in all but a subgroup.
        if isinstance(source, KeptSource) and own_rank() == 0:
            source.keep_side_files()
        return source

    def _open_at(self, path: str | os.PathLike[str], revision: str | None) -> Checkpoint:
        base = self.source._open() if self.source else None
        return Checkpoint(
            path,
            revision,
            self.storage_options,
            base,
            overrides=self.overrides,
            verify=self.verify,
        )

    def _check(self, load: LocalLoad) -> None:
        """Makes the checks that need more than metadata, before any tensor is changed."""
        plan, tensors = load
        check_allocated(tensors)
        self._tensor_reader.start_verifying(plan.copies, plan.used)
        # A shared load compares them as they pass.
        if plan.ties and not self._group:
            comparing = check_ties(self._checkpoint, self._catalog, plan.ties, self.memory_budget)
            self._tensor_reader.bytes_moved += comparing.bytes_moved
            self._tensor_reader.requests += comparing.requests

    def _with_zero_biases(self, usage: Usage) -> Usage:
        """Counts as used the all-zero biases of quantized weights that some rank uses."""
        catalog = self._catalog
        unused = set(usage.unused(catalog.names) if catalog.quantized_weights else ())
        beside_used = (n for n in unused if f"{n.removesuffix('bias')}weight" not in unused)
        if not (zero := catalog.zero_biases(beside_used)):
            return usage
        return Usage.union([usage, Usage.of(catalog.names, zero, self._checkpoint.version)])

    @gc_paused()
    def _finish_planning(
        self, planner: LoadPlanner, agreed: Version, unused: list[str] | None
    ) -> LocalLoad | None:
        """Returns the load, or None for a caller's own planner. It judges unused tensors too."""
        catalog, load = self._catalog, self._planned
        # The reader may outlive the model, and must not keep it or its meta-device copy alive.
        detector, self._planned = self._detector, None
        del self._detector
        if agreed.signature != self._checkpoint.signature:
            check_same_version(agreed, {own_rank(): Version.sampled(self._checkpoint)})
        if load is None:
            if (items := default_planner.default_items(planner)) is None:
                return None
            allow_missing = ["*"] if getattr(planner, "allow_partial_load", False) else []
            wrapped = may_have_adapter(items)
            groups = base_weight_groups(detector, items) if wrapped else detector.groups(items)
            load = plan_load(catalog, groups, allow_missing)
            self._check(load)

        plan, allowed = load.plan, getattr(planner, "allow_unused", ())
        if catalog.quantized_weights and (unused is None or len(plan.parts) > 1):
            # This rank then also judges by itself what its models leave unused.
            biases = {f"{name.removesuffix('weight')}bias" for name in plan.used} - plan.used
            allowed = (*allowed, *catalog.zero_biases(biases))
        judge_unused(plan, unused, allowed, warn=self._is_coordinator)
        return load

    def _load(self, load: LocalLoad) -> set[str] | None:
        """Has the engine run the plan. Returns what is left unverified, if there are checksums."""
        plan, tensors = load
        sizes = stored_sizes(self._checkpoint, plan.copies)
        # A store's client and a tensor subclass may leave buffers in cycles. Our own code does not.
        foreign = self._checkpoint.folder.is_remote or any(local.staged for local in tensors)
        with (
            nullcontext() if foreign else gc_paused(),
            progress_bar(self.progress, "Loading", sizes) as self._tensor_reader.advance,
        ):
            self._tensor_reader.fill(plan.copies, tensors)
        unverified = self._tensor_reader.finish_verifying()
        for update in tensors.after_load:
            update()
        return unverified

    def _with_scales(self, names: set[str]) -> set[str]:
        """Returns the stored tensors behind these: a quantized weight has several."""
        quantized = self._catalog.quantized_weights
        weights = quantized.keys() & names
        return (names - weights).union(*(quantized[name].values() for name in weights))


def as_reader(given: str | os.PathLike[str] | HFReader, argument: str = "source") -> HFReader:
    """Returns the reader for an argument that takes either a reader or its path."""
    if isinstance(given, HFReader):
        return given
    check_path(argument, given, "a path, a URL, a Hub id or an HFReader")
    if not os.fspath(given):
        raise Error(f"{argument} is empty: name a checkpoint.")
    return HFReader(given)


def source_reader(
    source: str | os.PathLike[str] | HFReader | None,
    destination: str | os.PathLike[str] | None = None,
) -> HFReader | None:
    """Returns the reader for the `source` argument of a sync, or of a save to `destination`."""
    if source is None:
        return None
    if not isinstance(source, HFReader):
        source = as_reader(source)
        source._history = None
    if source._history and destination:
        source._history.record_destination(destination)
    return source
