"""The coordinator's two turns in a save: it lays out the files, and later commits them."""

import math
import pickle
import time
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from dcp_hf.errors import Error, listing
from dcp_hf.planners.blueprint import Recipe
from dcp_hf.planners.contents import plan_contents
from dcp_hf.planners.lora.contents import plan_adapter_contents
from dcp_hf.planners.lora.loans import Loans, plan_loans
from dcp_hf.planners.offers import Inventory
from dcp_hf.planners.quantising import beside
from dcp_hf.quant.schemes import unquantised
from dcp_hf.storage.checksums import FileSums
from dcp_hf.storage.header import check_storable
from dcp_hf.storage.report import Report
from dcp_hf.storage.saving import sums
from dcp_hf.storage.saving.adapter_commit import AdapterCommit, check_no_adapter
from dcp_hf.storage.saving.commit import Commit
from dcp_hf.storage.saving.duties import Duty, assign
from dcp_hf.storage.saving.placement import place, place_in_one
from dcp_hf.storage.saving.side_files import DESCRIBING
from dcp_hf.storage.saving.workspace import Stopped, Workspace
from dcp_hf.storage.stores.objects import ObjectStore
from dcp_hf.storage.stores.posix import PosixStore
from dcp_hf.storage.stores.store import Store


class Bid(NamedTuple):
    """From a rank to the coordinator."""

    host: str
    page: int
    # Of the options that all ranks must share.
    digest: bytes
    # Compressed, since the coordinator receives one from every rank. Replicas' are equal.
    inventory: bytes

    @staticmethod
    def pack(inventory: Inventory) -> bytes:
        return zlib.compress(pickle.dumps(inventory), 1)


class Orders(NamedTuple):
    """From the coordinator to a rank."""

    workspace: Workspace
    duty: Duty
    # By file, for those that it has a part of.
    uploads: dict[str, str]
    page: int
    mappable: bool
    # On one host the coordinator syncs the files, once no rank is writing to their pages.
    several_hosts: bool
    carried: list[str]
    dropped: list[str]
    loans: Loans


class Outcome(NamedTuple):
    """From a rank back to the coordinator: its report and its terms of the sums, or its failure."""

    result: Report | Exception
    terms: dict[tuple[str, str], int]
    # By file and part.
    receipts: dict[tuple[str, int], str]


class Coordinator:
    def __init__(self, store: Store, recipe: Recipe, bids: Sequence[Bid]) -> None:
        if odd := [f"rank {rank}" for rank, bid in enumerate(bids) if bid.digest != bids[0].digest]:
            heading = (
                "These ranks have another source, config, dtype, quantize or drop than rank 0, or "
                "another adapter. Agree:"
            )
            raise Error(listing(heading, odd))
        replicas: defaultdict[bytes, list[int]] = defaultdict(list)
        for rank, bid in enumerate(bids):
            replicas[bid.inventory].append(rank)
        # Made by `Bid.pack` on a rank of this job, like the plan around it. Never a file's.
        inventories = [(pickle.loads(zlib.decompress(b)), ranks) for b, ranks in replicas.items()]
        self._store, self._hosts = store, [bid.host for bid in bids]
        self._uploads: dict[str, str] = {}
        self._page = max(bid.page for bid in bids)
        self._lora, self._loans = recipe.lora, plan_loans(recipe, inventories, len(bids))
        plan = plan_adapter_contents if recipe.lora.alone else plan_contents
        self._contents = plan(recipe, inventories, self._hosts)
        check_storable(self._contents.tensors)

    def begin(
        self, side_files: Callable[[], Iterable[tuple[str, bytes]]], limit: int, *, overwrite: bool
    ) -> list[Orders]:
        store, contents, hosts = self._store, self._contents, self._hosts
        several_hosts = len(set(hosts)) > 1
        if self._lora.merge:
            check_no_adapter(store)
        kind = AdapterCommit if self._lora.alone else Commit
        commit = self._commit = kind(store, overwrite=overwrite, several_hosts=several_hosts)
        workspace, mappable = commit.workspace, not several_hosts
        sizes = store.part_sizes if isinstance(store, ObjectStore) else None
        try:
            seeks, parts = workspace.abilities.seeks, bool(sizes)
            if self._lora.alone:
                files = [place_in_one(contents, hosts, *commit.names(1), seeks=seeks)]
            else:
                files = place(contents, hosts, commit.names, limit=limit, seeks=seeks, parts=parts)
            self._files, duties = files, assign(contents, files, hosts, self._page, sizes)
            kept = (f for f in side_files() if contents.follows or f[0] not in DESCRIBING)
            commit.begin(self._config(commit.old_config), kept)
            if isinstance(store, PosixStore):
                for file in (file for file in files if file.in_place):
                    mappable &= store.reserve(workspace.shard(file.name), file.header, file.size)
            elif isinstance(store, ObjectStore):

                def begin_upload(name: str) -> None:
                    self._uploads[name] = store.begin_upload(name, workspace.parts)

                store.each(
                    begin_upload, {p.file for duty in duties for p in duty.parts if p.number}
                )
        except BaseException:
            self._abort()
            raise
        return [
            Orders(
                workspace,
                duty,
                {part.file: self._uploads[part.file] for part in duty.parts if part.number},
                self._page,
                mappable,
                several_hosts,
                contents.carried,
                contents.dropped,
                loans,
            )
            for duty, loans in zip(duties, self._loans, strict=True)
        ]

    def finish(self, outcomes: Sequence[Outcome], started: float) -> Report:
        """The report of the whole save."""
        try:
            reports = _reports(outcomes)
            recorded = self._checksums(outcomes)
            self._close_files(outcomes)
            self._commit.finish(self._index(), recorded, [file.size for file in self._files])
        except BaseException:
            self._abort()
            raise
        return Report(
            bytes_needed=sum(report.bytes_needed for report in reports),
            bytes_moved=sum(report.bytes_moved for report in reports),
            bytes_staged=sum(report.bytes_staged for report in reports),
            requests=sum(report.requests for report in reports),
            seconds=time.perf_counter() - started,
            missing=[],
            unused=self._contents.dropped,
            inexact=sorted({name for report in reports for name in report.inexact}),
            carried=self._contents.carried,
        )

    def _config(self, old: Mapping[str, Any]) -> Mapping[str, Any]:
        contents = self._contents
        if unquantised(contents.config) or not old:
            return contents.config
        warnings.warn(
            f"The config.json in {self._store.label} is kept, and is not checked against the "
            "weights. Give HFWriter a source or a config.",
            stacklevel=1,
        )
        return beside(old, contents.config, contents.tensors)

    def _close_files(self, outcomes: Sequence[Outcome]) -> None:
        store = self._store
        if isinstance(store, PosixStore) and len(set(self._hosts)) == 1:
            in_place = (file.name for file in self._files if file.in_place)
            store.sync_files(map(self._commit.workspace.shard, in_place))
        elif isinstance(store, ObjectStore):
            receipts: defaultdict[str, list[str]] = defaultdict(list)
            for (name, _), receipt in sorted(r for each in outcomes for r in each.receipts.items()):
                receipts[name].append(receipt)
            store.each(lambda n: store.complete(n, self._uploads[n], receipts[n]), self._uploads)

    def _abort(self) -> None:
        if isinstance(store := self._store, ObjectStore):
            with suppress(OSError):
                store.each(lambda each: store.abort(*each), self._uploads.items())
        self._commit.abort()

    def _index(self) -> dict[str, dict[str, object]]:
        tensors = self._contents.tensors.values()
        files = {name: file.name for file in self._files for name in file.tensors}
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
            f"{name} is both {shares.origin} and {witness}"
            for name, shares in self._contents.shares.items()
            for witness in shares.witnesses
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
            shape, dtype = self._contents.tensors[name]
            return sums.total(terms[name, ""], math.prod(shape) * dtype.itemsize)

        return {
            file.name: FileSums(
                zlib.crc32(file.header), {name: total(name) for name in file.tensors}
            )
            for file in self._files
        }


def _reports(outcomes: Sequence[Outcome]) -> list[Report]:
    """Raises the first failure that is a rank's own, and not the echo of another's."""
    results = [outcome.result for outcome in outcomes]
    if failures := [
        (r, result) for r, result in enumerate(results) if isinstance(result, Exception)
    ]:
        rank, failure = min(failures, key=lambda each: isinstance(each[1], Stopped))
        failure.add_note(
            f"On rank {rank}. Nothing was saved, and no earlier checkpoint was touched."
        )
        raise failure
    return [result for result in results if isinstance(result, Report)]
