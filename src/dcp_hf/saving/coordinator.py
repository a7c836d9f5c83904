"""The coordinator's two turns in a save: it sets up the files, and later commits them."""

import math
import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dcp_hf.engine.carried import SourceReads
from dcp_hf.engine.checksums import crc_of_terms
from dcp_hf.errors import Error, listing
from dcp_hf.planners.save.chunks import ShardFile
from dcp_hf.saving.folder_config import FolderConfig
from dcp_hf.saving.local import Bid
from dcp_hf.saving.schedule import Destination, Scheduler
from dcp_hf.saving.source import SaveSource
from dcp_hf.storage.checksums import FileSums
from dcp_hf.storage.commit import interrupts
from dcp_hf.storage.commit.adapter import AdapterTransaction
from dcp_hf.storage.commit.model import ModelTransaction
from dcp_hf.storage.commit.transaction import NewShard
from dcp_hf.storage.commit.workspace import Stopped, Workspace
from dcp_hf.storage.report import Report
from dcp_hf.storage.side_files.kinds import QUANTIZATION_FILES
from dcp_hf.storage.side_files.search import SideFile, without_repeated_special_tokens
from dcp_hf.storage.stores.store import Store
from dcp_hf.storage.wire import packed, unpacked


class Orders(NamedTuple):
    """From the coordinator to a rank."""

    workspace: Workspace
    # Its `Duty` and its `Loans`, packed.
    duty: bytes
    # Of the files that it has to do with; and of their uploads, for those that it has a part of.
    names: dict[int, str]
    uploads: dict[int, str]
    page: int
    mappable: bool
    # On one host the coordinator syncs the files, once no rank is writing to their pages.
    several_hosts: bool
    # The names that are carried and those that are dropped, packed.
    omitted: bytes


class Outcome(NamedTuple):
    """From a rank back to the coordinator: its report and its terms of the sums, or its failure."""

    result: Report | BaseException
    terms: dict[tuple[str, str], int]
    # By file and part.
    receipts: dict[tuple[int, int], str]
    source_reads: SourceReads | None = None
    # Of its shards, if they could not be sampled for its bid.
    fingerprints: bytes = b""


class Coordinator:
    _transaction: ModelTransaction | AdapterTransaction

    def __init__(self, store: Store, template: SaveSource, bids: Sequence[Bid]) -> None:
        self._store, self._template = store, template
        self._scheduler = Scheduler(template, bids, store)
        self._several_hosts = len(set(self._scheduler.hosts)) > 1
        self._bids = bids

    def begin(self, limit: int, *, overwrite: bool) -> list[Orders]:
        store, lora, several_hosts = self._store, self._template.lora, self._several_hosts
        kind = AdapterTransaction if lora.alone else ModelTransaction
        transaction = kind(store, overwrite=overwrite, several_hosts=several_hosts)
        self._transaction, workspace = transaction, transaction.workspace
        try:
            destination = Destination(limit, workspace.abilities.seeks, store.part_sizes)
            schedule = self._schedule = self._scheduler.schedule(destination)
            workspace.roster = schedule.roster
            if self._can_stage_locally(workspace) and workspace.exchanges_data:
                workspace.stage_locally(schedule.staged)
            self._template.check_carried(schedule.carried)
            self._config = FolderConfig(
                store.label,
                schedule.config,
                schedule.tensors,
                lambda: self._template.recipe,
                self._has_megatron_model,
            )
            multipart = {file for each in schedule.assignments for file in each.uploads}
            shards = [
                NewShard(file.header, file.size, file.in_place, number in multipart)
                for number, file in enumerate(schedule.files)
            ]
            if isinstance(transaction, ModelTransaction):
                side_files, amend = self._side_files(), self._template.generation_config
                loaded = self._template.config_read_from(store.label)
                transaction.stage(shards, self._config, side_files, amend, loaded)
            else:
                transaction.stage(shards, schedule.config)
        except BaseException:
            transaction.abort()
            raise
        names, upload_ids, mappable = transaction.shards
        omitted = packed((schedule.carried, schedule.dropped))
        return [
            Orders(
                workspace,
                duty,
                {file: names[file] for file in files},
                {file: upload_ids[file] for file in uploads},
                self._scheduler.page,
                mappable,
                several_hosts,
                omitted,
            )
            for duty, files, uploads in schedule.assignments
        ]

    def finish(self, outcomes: Sequence[Outcome], started: float) -> Report:
        """The report of the whole save."""
        try:
            interrupts.deliver()
            reports = _reports(outcomes)
            self._scheduler.check_late_replicas([outcome.fingerprints for outcome in outcomes])
            self._template.check_reads([outcome.source_reads for outcome in outcomes])
            recorded = self._checksums(outcomes)
            receipts = {key: r for outcome in outcomes for key, r in outcome.receipts.items()}
            if isinstance(self._transaction, ModelTransaction):
                self._transaction.publish(receipts, self._index(), recorded)
            else:
                self._transaction.publish(receipts)
        except BaseException:
            self._transaction.abort()
            raise
        return Report(
            bytes_needed=sum(report.bytes_needed for report in reports),
            bytes_moved=sum(report.bytes_moved for report in reports),
            bytes_staged=sum(report.bytes_staged for report in reports),
            requests=sum(report.requests for report in reports),
            seconds=time.perf_counter() - started,
            missing=[],
            unused=self._schedule.dropped,
            inexact=sorted({name for report in reports for name in report.inexact}),
            carried=self._schedule.carried,
        )

    @property
    def _files(self) -> dict[str, ShardFile]:
        return dict(zip(self._transaction.shards.names, self._schedule.files, strict=True))

    def _can_stage_locally(self, workspace: Workspace) -> bool:
        """Tells whether the folder is on a mount without seeks, and all ranks share local disks."""
        mount = self._store.is_local and not workspace.abilities.seeks
        return mount and not self._several_hosts and len({bid.view for bid in self._bids}) == 1

    def _side_files(self) -> list[SideFile]:
        schedule = self._schedule
        files = self._template.side_files(schedule.tensors)
        # A conversion carries every tensor, and is not followed by a trainer's own tokenizer.
        if len(schedule.carried) < len(schedule.tensors):
            files = without_repeated_special_tokens(files)
        return [file for file in files if schedule.follows or file.name not in QUANTIZATION_FILES]

    def _has_megatron_model(self) -> bool:
        local_plans = {bid.local_plan for bid in self._bids}
        return any(unpacked(each).summary.megatron for each in local_plans)

    def _index(self) -> dict[str, dict[str, object]]:
        tensors = self._schedule.tensors.values()
        files = {name: file for file, held in self._files.items() for name in held.tensors}
        return {
            "metadata": {
                "total_parameters": sum(math.prod(shape) for shape, _ in tensors),
                "total_size": sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors),
            },
            "weight_map": dict(sorted(files.items())),
        }

    def _checksums(self, outcomes: Sequence[Outcome]) -> dict[str, FileSums]:
        terms: defaultdict[tuple[str, str], int] = defaultdict(int)
        for outcome in outcomes:
            for key, term in outcome.terms.items():
                terms[key] ^= term
        unequal = [
            f"{name} is both {origin} and {witness}"
            for name, origin, witness in self._schedule.witnessed
            if terms[name, witness] != terms[name, ""]
        ]
        if unequal:
            heading = (
                "Tensors that are to be stored as one differ, so one would be lost. Save one model "
                'at a time, and for an untied head pass HFWriter(config={"tie_word_embeddings": '
                "False}):"
            )
            raise Error(listing(heading, unequal))

        def total(name: str) -> int:
            shape, dtype = self._schedule.tensors[name]
            return crc_of_terms(terms[name, ""], math.prod(shape) * dtype.itemsize)

        if (tied := self._config.tied) and total(tied[0]) != total(tied[1]):
            raise Error(
                f"The config.json in {self._store.label} ties {tied[1]} to {tied[0]}, but they "
                "differ: set its tie_word_embeddings to false."
            )
        return {
            file: FileSums(zlib.crc32(held.header), {name: total(name) for name in held.tensors})
            for file, held in self._files.items()
        }


def _reports(outcomes: Sequence[Outcome]) -> list[Report]:
    """Raises the first failure that is a rank's own, and not the echo of another's."""
    results = [outcome.result for outcome in outcomes]
    if failures := [
        (r, result) for r, result in enumerate(results) if isinstance(result, BaseException)
    ]:
        rank, failure = min(failures, key=lambda each: isinstance(each[1], Stopped))
        failure.add_note(
            f"On rank {rank}. Nothing was saved, and no earlier checkpoint was touched."
        )
        raise failure
    return [result for result in results if isinstance(result, Report)]
