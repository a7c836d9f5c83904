"""This module works out what each rank of a job would read and write, from headers alone.

It calls the planners that a real load and save call, with a simulated model on the meta device.
"""

import math
import mmap
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby

from dcp_hf.dcp.reader import HFReader
from dcp_hf.engine.forecast import forecast_reads
from dcp_hf.layouts.megatron.options import ParallelSizes
from dcp_hf.planners.gc_pause import gc_paused
from dcp_hf.planners.load.local_plan import plan_load
from dcp_hf.planners.load.plan import LocalLoadPlan
from dcp_hf.planners.save.files import FileLimits, plan_files
from dcp_hf.planners.save.global_plan import plan_global_save
from dcp_hf.planners.save.local_plan import plan_local_save
from dcp_hf.planners.save.options import SaveOptions
from dcp_hf.planners.save.write_plan import WritePlan, plan_writes
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.weights import FP8, WHOLE
from dcp_hf.saving.planning import group_replicas, roster_of
from dcp_hf.sharing.forecast import ShareForecast
from dcp_hf.state_dict.detect import Detector
from dcp_hf.state_dict.simulated import RankCoordinates, SimulatedModel
from dcp_hf.state_dict.simulated_fsdp import SimulatedFSDP
from dcp_hf.storage.commit.workspace import polls_per_second
from dcp_hf.storage.options import progress_bar
from dcp_hf.storage.stores.objects import part_sizes
from dcp_hf.storage.stores.store import PartSizes
from dcp_hf.storage.wire import packed
from dcp_hf.tensors.local import LocalTensors


@dataclass
class Rank:
    """A `Rank` is one rank's place in the job, and what its load would read."""

    rank: int
    pp_rank: int
    tp_rank: int
    ep_rank: int
    etp_rank: int
    fsdp_rank: int
    # The bytes that its parameters take.
    memory: int
    bytes_needed: int
    bytes_moved: int
    # The requests for tensor data. An object store also gets `metadata_requests`.
    requests: int
    files: int
    # What it would read and receive with `HFReader(share=True)`.
    shared_bytes_moved: int
    shared_bytes_received: int
    shared_requests: int

    @property
    def metadata_requests(self) -> int:
        """The remote requests for its headers, the listing, the config and the index."""
        return self.files + 3


@dataclass
class Save:
    """A `Save` is what the whole job would write."""

    # The size of each file.
    files: list[int]
    # For each rank, the bytes that it supplies, and those that it writes, including staged ones.
    supplied: list[int]
    written: list[int]
    staged: int
    # The requests that write and read tensor data in S3. They are None for a disk.
    uploads: int | None
    downloads: int | None
    carried: list[str]
    # The marks that ranks write for each other, and how often they list them if none has to wait.
    marks: int = 0
    listings: int = 0
    # The further listings in each second of a long wait, if all ranks that assemble are waiting.
    polls_per_second: int = 0


@dataclass
class Plan:
    """A `Plan` is the result of `dcp-hf plan`. Its fields are the keys of the JSON output."""

    path: str
    family: str
    sizes: dict[str, int]
    # The layers on each pipeline stage, virtual ones included. It is empty for FSDP2.
    stage_layers: list[int]
    mtp_layers: int
    store: str
    memory_budget: int
    # All requests of all ranks' loads. From an object store, that includes those for metadata.
    requests: int = 0
    ranks: list[Rank] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    # The tensors that a model without MTP layers and towers may leave unused.
    optional: list[str] = field(default_factory=list)
    # The weights of which some rank has only part of an FP8 block.
    cut_blocks: list[str] = field(default_factory=list)
    save: Save | None = None


class DryRun:
    """A `DryRun` plans the load and the save of one job. Replicas are planned only once."""

    def __init__(self, reader: HFReader, parallel: ParallelSizes, store: str | None) -> None:
        self._checkpoint, self._budget = reader._open(), reader.memory_budget
        self._catalog = catalog = DequantizedCatalog(self._checkpoint)
        catalog.check_decodable("Plan with a checkpoint in another format.")
        self._checkpoint.prefetch_headers(self._checkpoint.names)
        simulate = SimulatedFSDP if parallel.fsdp else SimulatedModel
        self.model = model = simulate(catalog, parallel)
        self._coordinates = [model.coordinates(rank) for rank in range(model.world)]
        self._store = store or ("s3" if self._checkpoint.folder.is_remote else "disk")
        self._mtp_layers = parallel.mtp_layers

    @gc_paused()
    def load(self) -> Plan:
        """Plans every rank's load."""
        catalog, model = self._catalog, self.model
        path, family = str(self._checkpoint.source.path), str(catalog.config["model_type"])
        layers = list(map(len, model.stages))
        result = Plan(
            path, family, model.sizes, layers, self._mtp_layers, self._store, self._budget
        )
        used, missing, cut, figures = set[str](), set[str](), set[str](), {}
        detector, distinct = Detector(catalog), dict.fromkeys(self._coordinates)
        sharing = ShareForecast(self._checkpoint, catalog, self._budget)
        with progress_bar(None, "Planning", [len(distinct)], unit="rank") as advance:
            for coordinates in distinct:
                groups = detector.groups(model.items(coordinates))
                plan, tensors = load = plan_load(catalog, groups, ["*"])
                sharing.add(coordinates, load)
                used |= plan.used
                missing |= plan.missing
                cut |= _cut_blocks(plan)
                # Tied weights are counted once.
                held = {t.identity: t.tensor.nbytes for g in groups for t in g.local_tensors}
                figures[coordinates] = sum(held.values()), *self._reads(plan, tensors)
                advance(1)
        shared = sharing.figures(self._coordinates, remote=self._store != "disk")
        for rank, at in enumerate(self._coordinates):
            _, _, moved, requests, _ = figures[at]
            # A single rank has nobody to share with.
            own = shared[rank] if model.world > 1 else (moved, 0, requests)
            result.ranks.append(Rank(rank, *at, *figures[at], *own))
        remote = self._store != "disk"
        result.requests = sum(r.requests + r.metadata_requests * remote for r in result.ranks)
        result.missing, result.cut_blocks = sorted(missing), sorted(cut)
        for name in sorted(catalog.names.keys() - used):
            (result.optional if model.layout.optional(name) else result.unused).append(name)
        return result

    def _reads(self, plan: LocalLoadPlan, tensors: LocalTensors) -> tuple[int, int, int, int]:
        """Returns the bytes that a rank needs and fetches, its requests, and its files."""
        checkpoint, remote = self._checkpoint, self._store != "disk"
        forecast = forecast_reads(
            checkpoint, plan.copies, tensors, self._budget, self.model.world, remote=remote
        )
        encoded = self._catalog.quantized_weights
        stored = (name for used in plan.used for name in encoded.get(used, {used: used}).values())
        files = {file for name in stored for file in checkpoint.names[name]}
        return forecast.bytes_needed, forecast.bytes_moved, forecast.requests, len(files)

    @gc_paused()
    def save(self, max_shard_size: int, ranks_per_host: int) -> Save:
        """Plans a dequantized save under the checkpoint's own names."""
        options, remote = SaveOptions(self._checkpoint), self._store != "disk"

        @cache
        def local_plan(coordinates: RankCoordinates) -> bytes:
            return packed(plan_local_save(options, self.model.items(coordinates))[0])

        hosts = [f"host {rank // ranks_per_host}" for rank in range(self.model.world)]
        sizes = part_sizes(self._budget) if remote else None
        plan = plan_global_save(options, group_replicas(map(local_plan, self._coordinates)), hosts)
        files = plan_files(plan, hosts, FileLimits(max_shard_size, not remote, sizes))
        writes = plan_writes(plan, files, hosts, mmap.PAGESIZE, sizes)
        result = Save([file.size for file in files], [], [], 0, None, None, plan.carried)
        _count_writes(result, writes, sizes)
        return result


def _count_writes(result: Save, writes: list[WritePlan], sizes: PartSizes | None) -> None:
    """Adds the bytes and requests of all ranks to `result`. `sizes` is None for a disk."""
    uploads = downloads = waiting_ranks = checks = 0
    for write in writes:
        staged = sum(chunks.size for chunks in write.staged.values())
        in_place = sum(chunk.size for file in write.in_place for chunk in file.chunks)
        parts = write.all_parts()
        assembled = sum(len(part.span) - len(part.header) for part in parts)
        result.supplied.append(write.size)
        result.written.append(staged + in_place + assembled)
        result.staged += staged
        uploads += len(parts) + sum(_uploads(c.size, sizes) for c in write.staged.values() if sizes)
        downloads += sum(len(part.suppliers) for part in write.parts)
        waiting_ranks += any(part.suppliers for part in write.parts)
        # A rank checks that the save is still running before it stages, and on a disk also before
        # each file.
        checks += bool(write.staged) + (0 if sizes else len(write.in_place) + len(parts))
    roster = roster_of(writes)
    result.marks, listings = roster.requests()
    result.listings = listings + checks + waiting_ranks
    result.polls_per_second = math.ceil(waiting_ranks * polls_per_second(roster))
    if sizes:
        # Each upload in parts is also begun and completed.
        result.uploads = uploads + 2 * len({file for write in writes for file in write.uploads})
        result.downloads = downloads


def _uploads(size: int, sizes: PartSizes) -> int:
    """Counts the requests in which one rank sends a file to S3."""
    parts = math.ceil(size / sizes.for_file(size).best)
    return parts + 2 * (parts > 1)


def _cut_blocks(plan: LocalLoadPlan) -> set[str]:
    """Returns the FP8 weights of which a rank holds only part of some scale block.

    A rank's pieces of one weight may lie on both sides of a block's edge, so their bounds count.
    """
    cut = set()
    for _, copies in groupby(plan.copies, lambda copy: copy.tensor):
        bounds: defaultdict[tuple[str, int, int, int], list[range]] = defaultdict(list)
        for copy in copies:
            if (
                (weight := copy.weight)
                and weight.qdata.info.dtype in FP8
                and 1 < min(weight.scale.block_shape) <= max(weight.scale.block_shape) < WHOLE
            ):
                for dim in (-2, -1):
                    key = weight.name, dim, weight.scale.block_shape[dim], weight.shape[dim]
                    bounds[key].append(copy.window.bounds[dim])
        for (name, _, block_size, length), spans in bounds.items():
            start, stop = min(span.start for span in spans), max(span.stop for span in spans)
            if start % block_size or (stop % block_size and stop != length):
                cut.add(name)
    return cut
