"""What each rank of a Megatron job would read and write, from headers alone."""

import math
import mmap
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby

from dcp_hf.dcp.reader import HFReader
from dcp_hf.engine.forecast import forecast_reads
from dcp_hf.layouts.megatron.options import ParallelSizes
from dcp_hf.planners.gc_pause import gc_paused
from dcp_hf.planners.load.plan import plan_load
from dcp_hf.planners.load.rank_plan import LocalLoadPlan
from dcp_hf.planners.save.local_planning import Stocktaker
from dcp_hf.planners.save.write_plan import WritePlan
from dcp_hf.quant.decoded import Decoded
from dcp_hf.quant.weights import FP8, WHOLE
from dcp_hf.saving.local import Bid
from dcp_hf.saving.schedule import Destination, Scheduler
from dcp_hf.saving.settings import Overrides
from dcp_hf.saving.source import SaveSource
from dcp_hf.state_dict.detect import Detector
from dcp_hf.state_dict.simulated import RankCoordinates, SimulatedModel
from dcp_hf.storage.commit.workspace import polls_per_second
from dcp_hf.storage.options import progress_bar
from dcp_hf.storage.stores.objects import part_sizes
from dcp_hf.storage.stores.store import PartSizes
from dcp_hf.storage.wire import packed, unpacked
from dcp_hf.tensors.local import LocalTensors


@dataclass
class Rank:
    rank: int
    pp_rank: int
    tp_rank: int
    ep_rank: int
    etp_rank: int
    # What its parameters take.
    memory: int
    bytes_needed: int
    bytes_moved: int
    # For tensors' bytes. A load from a store makes one more for each file that it opens.
    requests: int
    files: int


@dataclass
class Save:
    # Each one's size.
    files: list[int]
    # By rank: the bytes that it supplies, and those that it writes, staged ones included.
    supplied: list[int]
    written: list[int]
    staged: int
    # The requests that write and read tensors' bytes in S3. None on a disk.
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
    path: str
    family: str
    sizes: dict[str, int]
    stage_layers: list[int]
    store: str
    memory_budget: int
    ranks: list[Rank] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    # Unused, as a model without MTP layers and towers may leave them.
    optional: list[str] = field(default_factory=list)
    # The weights of which some rank has only part of an FP8 block.
    cut_blocks: list[str] = field(default_factory=list)
    save: Save | None = None


class DryRun:
    """Replicas are planned once."""

    def __init__(self, reader: HFReader, split: ParallelSizes, store: str | None) -> None:
        self._reader, self._checkpoint = reader, reader._open()
        self._catalog = catalog = Decoded(self._checkpoint)
        catalog.check_decodable("Plan with a checkpoint in another format.")
        self._checkpoint.expect(self._checkpoint.names)
        self.model = model = SimulatedModel(catalog, split)
        self._seats = [model.coordinates(rank) for rank in range(model.world)]
        self._store = store or ("s3" if self._checkpoint.folder.is_remote else "disk")
        self._sizes = {
            "tp": split.tp,
            "pp": split.pp,
            "ep": split.ep,
            "etp": model.etp,
            "dp": model.dp,
        }

    @gc_paused()
    def load(self) -> Plan:
        catalog, reader, model = self._catalog, self._reader, self.model
        path, family = str(self._checkpoint.source.path), str(catalog.config["model_type"])
        layers = list(map(len, model.stages))
        found = Plan(path, family, self._sizes, layers, self._store, reader.memory_budget)
        used, missing, cut, figures = set[str](), set[str](), set[str](), {}
        detector, seats = Detector(catalog), dict.fromkeys(self._seats)
        with progress_bar(None, "Planning", [len(seats)], unit="rank") as advance:
            for seat in seats:
                groups = detector.groups(model.items(seat))
                plan, tensors = plan_load(catalog, groups, ["*"])
                used |= plan.used
                missing |= plan.missing
                cut |= _cut_blocks(plan)
                memory = sum(t.tensor.nbytes for group in groups for t in group.local_tensors)
                figures[seat] = memory, *self._reads(plan, tensors)
                advance(1)
        found.ranks = [Rank(rank, *seat, *figures[seat]) for rank, seat in enumerate(self._seats)]
        found.missing, found.cut_blocks = sorted(missing), sorted(cut)
        for name in sorted(catalog.names.keys() - used):
            (found.optional if model.layout.optional(name) else found.unused).append(name)
        return found

    def bids(self, template: SaveSource, ranks_per_host: int) -> list[Bid]:
        stocktaker = Stocktaker(template.recipe, self.model.items(self._seats[0]))

        @cache
        def local_plan(seat: RankCoordinates) -> bytes:
            return packed(stocktaker.take(self.model.items(seat))[0])

        return [
            Bid(f"host {rank // ranks_per_host}", mmap.PAGESIZE, b"", local_plan(seat))
            for rank, seat in enumerate(self._seats)
        ]

    @gc_paused()
    def save(self, limit: int, ranks_per_host: int) -> Save:
        """Back into the checkpoint's own names, dequantized."""
        remote = self._store != "disk"
        template = SaveSource(self._reader, Overrides.of(None), None, None, {})
        sizes = part_sizes(self._reader.memory_budget) if remote else None
        scheduler = Scheduler(template, self.bids(template, ranks_per_host))
        schedule = scheduler.schedule(Destination(limit, not remote, sizes))
        found = Save([f.size for f in schedule.files], [], [], 0, None, None, schedule.carried)
        roster, requests = schedule.roster, Counter[str]()
        for assignment in schedule.assignments:
            duty: WritePlan = unpacked(assignment.duty)[0]
            staged = sum(parcel.size for parcel in duty.parcels.values())
            patched = sum(strip.size for patch in duty.patches for strip in patch.chunks)
            parts = duty.all_parts()
            assembled = sum(len(part.span) - len(part.header) for part in parts)
            found.supplied.append(duty.size)
            found.written.append(staged + patched + assembled)
            found.staged += staged
            parcels = (_uploads(each.size, sizes) for each in duty.parcels.values() if sizes)
            requests.update(uploads=len(parts) + sum(parcels))
            requests.update(downloads=sum(len(part.suppliers) for part in duty.parts))
            requests.update(waiting=any(part.suppliers for part in duty.parts))
            # A rank sees whether the save is still running before it stages, and on a disk before
            # each file too.
            requests.update(
                checks=bool(duty.parcels) + (len(duty.patches) + len(parts)) * (not remote)
            )
        found.marks, listings = roster.requests()
        found.listings = listings + requests["checks"] + requests["waiting"]
        found.polls_per_second = math.ceil(requests["waiting"] * polls_per_second(roster))
        if remote:
            # Each upload in parts is also begun and completed.
            in_parts = {file for each in schedule.assignments for file in each.uploads}
            found.uploads = requests["uploads"] + 2 * len(in_parts)
            found.downloads = requests["downloads"]
        return found

    def _reads(self, plan: LocalLoadPlan, tensors: LocalTensors) -> tuple[int, int, int, int]:
        checkpoint, budget = self._checkpoint, self._reader.memory_budget
        forecast = forecast_reads(
            checkpoint, plan.copies, tensors, budget, self.model.world, remote=self._store != "disk"
        )
        stored = (each for n in plan.used for each in self._catalog.encoded.get(n, {n: n}).values())
        files = {file for name in stored for file in checkpoint.names[name]}
        return forecast.bytes_needed, forecast.bytes_moved, forecast.requests, len(files)


def _uploads(size: int, sizes: PartSizes) -> int:
    """Counts the requests in which one rank sends a file to S3."""
    parts = math.ceil(size / sizes.for_file(size).best)
    return parts + 2 * (parts > 1)


def _cut_blocks(plan: LocalLoadPlan) -> set[str]:
    """A rank's pieces of one weight may lie on both sides of an edge, so their bounds count."""
    cut = set()
    for _, copies in groupby(plan.copies, lambda copy: copy.tensor):
        spans: defaultdict[tuple[str, int, int, int], list[range]] = defaultdict(list)
        for _, window, _, _, _, weight, _ in copies:
            if (
                weight
                and weight.qdata.info.dtype in FP8
                and 1 < min(weight.scale.block_shape) <= max(weight.scale.block_shape) < WHOLE
            ):
                for dim in (-2, -1):
                    key = weight.name, dim, weight.scale.block_shape[dim], weight.shape[dim]
                    spans[key].append(window.bounds[dim])
        for (name, _, block_shape, length), each in spans.items():
            start, stop = min(span.start for span in each), max(span.stop for span in each)
            if start % block_shape or (stop % block_shape and stop != length):
                cut.add(name)
    return cut
