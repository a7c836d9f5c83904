"""This module runs the coordinator's two steps in a save: it sets up the files, and commits them.

It also defines the three messages that pass between the coordinator and each rank.
"""

import hashlib
import math
import os
import time
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from dcp_hf.cache import RecentCache
from dcp_hf.config_overrides import generation
from dcp_hf.engine.buffers import SCAN_TILE_BYTES
from dcp_hf.engine.carried import SourceReads
from dcp_hf.engine.exchange import ExchangePlan
from dcp_hf.engine.read import verify_across_ranks
from dcp_hf.engine.report import Report
from dcp_hf.engine.samples import Samples, check_replicas
from dcp_hf.engine.terms import Terms, add_up, add_up_crcs
from dcp_hf.errors import Error, listing
from dcp_hf.planners.gc_pause import gc_paused
from dcp_hf.planners.quantized.selection import modules_of
from dcp_hf.planners.save.files import FileLimits, ShardFile, plan_files
from dcp_hf.planners.save.global_plan import GlobalSavePlan
from dcp_hf.planners.save.options import SaveOptions
from dcp_hf.planners.save.vocabulary import rows_in_use
from dcp_hf.planners.save.write_plan import plan_writes
from dcp_hf.quant.schemes import modelopt
from dcp_hf.saving import planning
from dcp_hf.saving.folder_config import FolderConfig
from dcp_hf.storage.block_sums import Section
from dcp_hf.storage.commit.adapter import AdapterTransaction
from dcp_hf.storage.commit.marks import Roster
from dcp_hf.storage.commit.model import ModelTransaction
from dcp_hf.storage.commit.transaction import NewShard, deliver_interrupt
from dcp_hf.storage.commit.workspace import Stopped, Workspace
from dcp_hf.storage.files import parse_object
from dcp_hf.storage.folder import encode_json
from dcp_hf.storage.header import check_storable
from dcp_hf.storage.side_files.search import (
    QUANTIZATION_FILES,
    SideFile,
    without_repeated_special_tokens,
)
from dcp_hf.storage.stores.store import Store
from dcp_hf.storage.versions import Version, check_same_version
from dcp_hf.storage.wire import packed, unpacked

_TIED_DIFFER = (
    "Tensors that are to be stored as one differ, so one would be lost. Save one model at a time, "
    'and for an untied head pass HFWriter(config={"tie_word_embeddings": False}). If the model '
    "has trained several copies of one stored row, only its own format can hold them:"
)


class LocalPlanMessage(NamedTuple):
    """A `LocalPlanMessage` takes a rank's `LocalSavePlan` to the coordinator."""

    host: str
    page_size: int
    options_digest: bytes
    # The plan is compressed, since the coordinator receives one from every rank.
    local_plan: bytes
    samples: Samples = Samples()
    # This is equal for ranks that see the same local folders. Containers on one host may not.
    mount_view: tuple[str, ...] = ()


class WritePlanMessage(NamedTuple):
    """A `WritePlanMessage` takes a `WritePlan` to its rank, with the files that it refers to."""

    workspace: Workspace
    # The plan, and the rank's part in the exchange of LoRA factors or None, compressed together.
    write_plan: bytes
    # The names of the rank's files, and the ids of the uploads of which it sends parts.
    names: dict[int, str]
    uploads: dict[int, str]
    # Whether files that are written in place may be mapped into memory.
    mappable: bool
    # The two lists of names for the rank's report, compressed.
    carried_and_dropped: bytes
    # The stored tensors that must be equal to some other, as tied weights must.
    compared: list[str]


class WriteOutcome(NamedTuple):
    """A `WriteOutcome` tells the coordinator what a rank has written, or why it has failed."""

    result: Report | BaseException
    # The rank's terms of the checksums, unless it has failed.
    terms: Terms | None
    # The store's receipt for each uploaded part, by the numbers of the file and the part.
    receipts: dict[tuple[int, int], str]
    source_reads: SourceReads | None = None
    # The fingerprints of the rank's shards, if it had only placeholders when it planned.
    fingerprints: bytes = b""


class SavePlans(NamedTuple):
    """`SavePlans` holds the global plan and all write plans, compact enough to be cached."""

    limits: FileLimits
    # Neither the global plan nor the files have their chunks any more.
    plan: GlobalSavePlan
    files: list[ShardFile]
    # For each rank, its compressed `WritePlan`, and that plan's `files` and `uploads`.
    write_plans: list[tuple[bytes, set[int], set[int]]]
    # For each tied-weight check, the stored tensor and the two names that the model has for it.
    tied_checks: list[tuple[str, str, str]]
    roster: Roster
    # The size of all ranks' staged chunks.
    staged_bytes: int


GLOBAL_PLANS = RecentCache[SavePlans]()


class Coordinator:
    """A `Coordinator` is the coordinating rank's side of one save.

    Its constructor checks all ranks' plans, before anything is written.
    """

    # `begin` sets these two.
    _transaction: ModelTransaction | AdapterTransaction
    _plans: SavePlans

    def __init__(
        self, options: SaveOptions, messages: Sequence[LocalPlanMessage], store: Store
    ) -> None:
        planning.check_same_options({r: m.options_digest for r, m in enumerate(messages)})
        self._options, self._messages, self._store = options, messages, store
        self._hosts = [message.host for message in messages]
        self._page_size = max(message.page_size for message in messages)
        self._folder_config: FolderConfig | None = None

        self._rows_in_use, self._tokenizers = 0, list[int]()
        if extra_rows := [rows for message in messages for rows in message.samples.extra_rows]:
            self._rows_in_use = rows_in_use(extra_rows)
            self._tokenizers = planning.tokenizer_sizes(options, store)
        self._options_key = planning.cache_key(options)
        digests = [hashlib.sha256(message.local_plan).digest() for message in messages]
        ranks, vocabulary = (self._hosts, self._page_size), (self._rows_in_use, self._tokenizers)
        self._cache_key = self._options_key, ranks, digests, vocabulary
        self._cached = GLOBAL_PLANS.get(self._cache_key)
        self._global = None if self._cached else self._plan_global()
        self._check_replicas([message.samples.fingerprints for message in messages])

    @gc_paused()
    def _plan_global(self) -> tuple[GlobalSavePlan, list[ExchangePlan]]:
        """Returns the global plan, and for a LoRA merge each rank's part in the factor exchange."""
        options = self._options
        local_plans = planning.group_replicas(message.local_plan for message in self._messages)
        local_plans = planning.settle_regions(
            options, local_plans, self._rows_in_use, self._tokenizers
        )
        factors = planning.plan_factors(options, local_plans, len(self._hosts))
        plan = planning.plan_global(options, local_plans, self._hosts)
        check_storable(plan.tensors)
        return plan, factors

    @gc_paused()
    def plan_writes(self, limits: FileLimits) -> SavePlans:
        """Lays out the files and plans every rank's writes, unless an earlier save has done so."""
        if self._cached and self._cached.limits == limits:
            return self._cached
        (plan, factors), self._global = self._global or self._plan_global(), None
        files = plan_files(plan, self._hosts, limits)
        writes = plan_writes(plan, files, self._hosts, self._page_size, limits.part_sizes)
        plans = SavePlans(
            limits,
            plan._replace(chunks={}, encodings={}),
            [replace(file, chunks=[]) for file in files],
            [
                (packed((write, factors[rank] if factors else None)), write.files, write.uploads)
                for rank, write in enumerate(writes)
            ],
            [(name, c.origin, other) for name, c in plan.chunks.items() for other in c.tied],
            planning.roster_of(writes, factors),
            sum(staged.size for write in writes for staged in write.staged.values()),
        )
        if self._options_key and planning.key_covers_source(self._options):
            GLOBAL_PLANS.put(self._cache_key, plans)
        return plans

    def _check_replicas(self, fingerprints: Sequence[bytes]) -> None:
        check_replicas(fingerprints, lambda rank: unpacked(self._messages[rank].local_plan))

    def begin(self) -> list[WritePlanMessage]:
        """Prepares the destination, and returns the message for each rank."""
        options, store = self._options, self._store
        with store.translating_errors():
            kind = AdapterTransaction if planning.saves_adapter(options) else ModelTransaction
            several_hosts = len(set(self._hosts)) > 1
            transaction = kind(store, overwrite=options.overwrite, several_hosts=several_hosts)
            self._transaction, workspace = transaction, transaction.workspace
            try:
                seeks = workspace.abilities.seeks
                limits = FileLimits(options.max_shard_size, seeks, store.part_sizes)
                plans = self._plans = self.plan_writes(limits)
                self._create_files()
            except BaseException:
                transaction.abort()
                raise
        names, upload_ids, mappable = transaction.shards
        carried_and_dropped = packed((plans.plan.carried, plans.plan.dropped))
        compared = [*(name for name, _, _ in plans.tied_checks), *self._tied_by_folder]
        return [
            WritePlanMessage(
                workspace,
                write_plan,
                {file: names[file] for file in files},
                {file: upload_ids[file] for file in uploads},
                mappable,
                carried_and_dropped,
                compared,
            )
            for write_plan, files, uploads in plans.write_plans
        ]

    def _create_files(self) -> None:
        """Has the transaction create the shards, and stage the config and the side files."""
        transaction, plans, checkpoint = self._transaction, self._plans, self._options.checkpoint
        workspace = transaction.workspace
        workspace.roster = plans.roster
        if workspace.exchanges_data and self._can_stage_locally():
            workspace.stage_locally(plans.staged_bytes)
        if checkpoint and plans.plan.carried:
            # This raises if the source no longer has those tensors.
            checkpoint.tensor_source(plans.plan.carried)
        multipart = {file for _, _, uploads in plans.write_plans for file in uploads}
        shards = [
            NewShard(file.header, file.size, file.in_place, number in multipart)
            for number, file in enumerate(plans.files)
        ]
        if isinstance(transaction, ModelTransaction):
            side_files, loaded = self._side_files(), self._config_as_loaded()
            transaction.stage(shards, self, side_files, self._generation_config, loaded)
        else:
            transaction.stage(shards, plans.plan.config)

    def _can_stage_locally(self) -> bool:
        """Returns whether the folder is on a mount without seeks, and ranks share local disks."""
        mount = self._store.is_local and not self._plans.limits.seeks
        return mount and len({(m.host, m.mount_view) for m in self._messages}) == 1

    def resolve(
        self, present: Mapping[str, Any], unedited: Mapping[str, Any] | None, *, overwrite: bool
    ) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """Tells the transaction which `config.json` to write; see `FolderConfig.resolve`."""
        plan = self._plans.plan
        planned = {k: v for k, v in plan.config.items() if k != "transformers_weights"}
        if not present:
            return planned, planned
        self._folder_config = self._folder_config or FolderConfig(
            self._store.label, planned, plan.tensors, self._options, self._has_megatron_model
        )
        return self._folder_config.resolve(present, unedited, overwrite=overwrite)

    def _has_megatron_model(self) -> bool:
        distinct = {message.local_plan for message in self._messages}
        return any(unpacked(local_plan).summary.megatron for local_plan in distinct)

    def _config_as_loaded(self) -> Mapping[str, Any] | None:
        """Returns the source's stored config if the save goes to the source's own folder."""
        source = self._options.checkpoint
        if source and os.path.realpath(str(source.folder)) == os.path.realpath(self._store.label):
            return source.stored_config
        return None

    def _side_files(self) -> list[SideFile]:
        """Lists the source's files that go beside the weights, such as its tokenizer."""
        options, plan = self._options, self._plans.plan
        checkpoint = options.scheme_checkpoint or options.checkpoint
        files = list(map(self._excluding_new_layers, checkpoint.side_files())) if checkpoint else []
        # A conversion carries every tensor, and is not followed by a trainer's own tokenizer.
        if len(plan.carried) < len(plan.tensors):
            files = without_repeated_special_tokens(files)
        if plan.quantized_like_source:
            return files
        return [file for file in files if file.name not in QUANTIZATION_FILES]

    def _excluding_new_layers(self, file: SideFile) -> SideFile:
        """Lists new layers in ModelOpt's file, or its readers would take them for quantized."""
        if file.name != modelopt.SIDE_FILE or (source := self._options.scheme_source) is None:
            return file
        saved = self._plans.plan.tensors
        if not (added := modules_of(saved, saved.keys() - source.names.keys())):
            return file
        settings = modelopt.excluding(parse_object(file.read(), file.name), added)
        return SideFile.of(file.name, encode_json(settings))

    def _generation_config(self, content: bytes) -> bytes:
        """Returns a generation_config.json with what `config=` changes, such as the end token."""
        options, checkpoint = self._options, self._options.checkpoint
        stored = checkpoint.stored_config if checkpoint else {}
        given = filter(None, (*(checkpoint.overrides if checkpoint else ()), options.overrides))
        stated = {k: v for one in given if not one.whole for k, v in one.fields.items()}
        if not stated and options.config == stored:
            return content
        return generation.amended(content, stored, options.config, stated)

    def finish(self, outcomes: Sequence[WriteOutcome], started: float) -> Report:
        """Commits the save and returns the report of all ranks, or clears up and raises.

        `started` is the value that `time.perf_counter` had when the save began.
        """
        with self._store.translating_errors():
            try:
                deliver_interrupt()
                reports = _reports(outcomes)
                if any(outcome.fingerprints for outcome in outcomes):
                    pairs = zip(outcomes, self._messages, strict=True)
                    self._check_replicas(
                        [late.fingerprints or early.samples.fingerprints for late, early in pairs]
                    )
                self._check_source_reads(outcomes)
                terms = [outcome.terms for outcome in outcomes if outcome.terms]
                self._check_ties(terms)
                checksums = self._checksums(terms)
                receipts = {key: r for outcome in outcomes for key, r in outcome.receipts.items()}
                if isinstance(self._transaction, ModelTransaction):
                    self._transaction.publish(receipts, self._index(), checksums)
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
            unused=self._plans.plan.dropped,
            inexact=sorted({name for report in reports for name in report.inexact}),
            carried=self._plans.plan.carried,
        )

    @property
    def _files(self) -> dict[str, ShardFile]:
        return dict(zip(self._transaction.shards.names, self._plans.files, strict=True))

    def _check_source_reads(self, outcomes: Sequence[WriteOutcome]) -> None:
        """Raises unless the ranks have all read one version of the source, and that undamaged."""
        reads = {rank: o.source_reads for rank, o in enumerate(outcomes) if o.source_reads}
        if not (reads and self._options.checkpoint):
            return
        source = self._options.checkpoint.tensor_source()
        if len(outcomes) > 1:
            versions = {rank: read.version for rank, read in reads.items()}
            check_same_version(Version.sampled(source), versions)
        verify_across_ranks(source, (read.sums for read in reads.values()), SCAN_TILE_BYTES)

    @property
    def _tied_by_folder(self) -> tuple[str, ...]:
        """The two stored tensors that the folder's own config ties, if it does."""
        return (self._folder_config and self._folder_config.tied) or ()

    def _check_ties(self, terms: list[Terms]) -> None:
        """Raises if tensors differ that the model or the folder's config takes for one."""
        crcs = add_up_crcs(terms)
        if unequal := [
            f"{name} is both {origin} and {other}"
            for name, origin, other in self._plans.tied_checks
            if crcs[name, other] != crcs[name, ""]
        ]:
            raise Error(listing(_TIED_DIFFER, unequal))
        if (tied := self._tied_by_folder) and crcs[tied[0], ""] != crcs[tied[1], ""]:
            raise Error(
                f"The config.json in {self._store.label} ties {tied[1]} to {tied[0]}, but they "
                "differ: set its tie_word_embeddings to false."
            )

    def _checksums(self, terms: list[Terms]) -> dict[str, Section]:
        """Combines the ranks' terms into each file's checksums."""
        tensors = self._plans.plan.tensors
        in_order = {name: tensors[name] for file in self._plans.files for name in file.tensors}
        sums = add_up(in_order, terms)
        edges = pairwise([0, *accumulate(len(file.tensors) for file in self._plans.files)])
        return {
            name: Section(zlib.crc32(file.header), sums.part(*own))
            for (name, file), own in zip(self._files.items(), edges, strict=True)
        }

    def _index(self) -> dict[str, dict[str, object]]:
        """Returns the contents of `model.safetensors.index.json`."""
        counts = Counter(self._plans.plan.tensors.values()).items()
        files = {tensor: name for name, file in self._files.items() for tensor in file.tensors}
        return {
            "metadata": {
                "total_parameters": sum(math.prod(info.shape) * count for info, count in counts),
                "total_size": sum(file.size - len(file.header) for file in self._plans.files),
                **self._options.metadata,
            },
            "weight_map": {tensor: files[tensor] for tensor in sorted(files)},
        }


def _reports(outcomes: Sequence[WriteOutcome]) -> list[Report]:
    """Returns the ranks' reports, or raises the first failure that is not another's consequence."""
    results = [outcome.result for outcome in outcomes]
    if failures := [(rank, r) for rank, r in enumerate(results) if isinstance(r, BaseException)]:
        rank, failure = min(failures, key=lambda pair: isinstance(pair[1], Stopped))
        failure.add_note(
            f"On rank {rank}. Nothing was saved, and no earlier checkpoint was touched."
        )
        raise failure
    return [result for result in results if isinstance(result, Report)]
