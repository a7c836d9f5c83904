"""This module saves a step: it copies the state, and writes the copy while training goes on."""

import copy
import hashlib
import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save

from dcp_hf.catalog import FLOATS, Cast, cast_between, dtype_name
from dcp_hf.collectives.ranks import Ranks
from dcp_hf.dcp.save_planner import HFSavePlanner
from dcp_hf.dcp.writer import HFWriter
from dcp_hf.engine.snapshots import FailedSnapshot
from dcp_hf.errors import Error, listing
from dcp_hf.pieces import Window
from dcp_hf.planners.gc_pause import gc_paused
from dcp_hf.state_dict.values import Resolved
from dcp_hf.tensors.local import LocalTensor, Shard, addressable
from dcp_hf.tensors.pytorch import local_part
from dcp_hf.training import manifest as names
from dcp_hf.training.coordinates import EXTRA, UNMAPPED, Coordinates, Piece
from dcp_hf.training.manifest import Manifest, ParameterRecord, ValueRecord
from dcp_hf.training.model import BESIDE, Model, Weights
from dcp_hf.training.optimizers import ParameterState, state_of
from dcp_hf.training.options import StepOptions, unwrapping_errors
from dcp_hf.training.random_state import get_random_state
from dcp_hf.training.step_folder import STATE_KEY, Condition, Status, StepFolder, child
from dcp_hf.training.values import Encoded, encode_file


class _Kept(NamedTuple):
    """A `_Kept` is a tensor for `folder`, which holds these `elements` of a parameter."""

    folder: str
    memory: Resolved
    elements: range
    pieces: Sequence[Piece]


class _Summary(NamedTuple):
    """A `_Summary` tells the coordinator what one rank is about to write."""

    step: int
    layout: bytes
    folders: list[str]
    extra_rows: dict[str, list[int]]
    padding_was_loaded: bool
    # The names of the tensors that each `ParameterRecord` applies to, by that record as JSON.
    parameters: dict[str, list[str]]
    # The digest of each value, and whether it is the rank's own even if others have the same.
    values: dict[str, tuple[bytes, bool]]


class _Assignment(NamedTuple):
    """An `_Assignment` tells a rank where the step goes, and which values it is to write."""

    state_folder: str
    overwrite: bool
    folders: list[str]
    values: list[str]


class StepSave:
    """A `StepSave` is one rank's part in the save of a step. Making it copies the state.

    Args:
        coordinates: Those of each of `weights.owners`.
        layout: This rank's `Weights.layout_digest`.
    """

    # The coordinator sets these two.
    _manifest: Manifest
    _before: Status

    @gc_paused()
    def __init__(
        self,
        step: int,
        state: Mapping[str, object],
        model: Model,
        weights: Weights,
        coordinates: Sequence[Coordinates],
        layout: bytes,
        writer: HFWriter,
        planner: HFSavePlanner,
    ) -> None:
        self._step, self._layout, self._writer, self._adapter = step, layout, writer, model.adapter
        # The copy has the model's settings in place of the model.
        self._planner = copy.copy(planner)
        self._kept: list[_Kept] = []
        self._values: dict[str, Encoded] = {}
        self._parameters = defaultdict[str, list[str]](list)
        # A rank that holds no padding does not learn from a load that it is random.
        self._padding_was_loaded = any(
            local.loaded_rows and any(piece.vocabulary for piece in found.pieces)
            for local, found in zip(weights.owners, coordinates, strict=True)
        )
        # An adapter's own file has no checksums.
        self._exact_weights = bool(model.adapter or writer.options.quantize or writer.options.dtype)

        by_owner = dict(zip(map(id, weights.owners.values()), coordinates, strict=True))
        self._without_master = {key for key, each in by_owner.items() if each.names}
        self._add_values(state, model, by_owner)
        for local, owner in weights.owners.items():
            if id(owner) in self._without_master:
                self._without_master.remove(id(owner))
                self._add_weight(local, owner, by_owner[id(owner)])
        self._take_snapshot(weights)

    def _add_values(
        self, state: Mapping[str, object], model: Model, by_owner: Mapping[int, Coordinates]
    ) -> None:
        unclaimed, values = set(self._without_master), dict[str, object]()
        for key, value in state.items():
            if key == "model":
                continue
            if (optimizer := state_of(value, frozenset(unclaimed))) is None:
                values[names.VALUE + key] = value
                continue
            for each in optimizer.states():
                unclaimed.discard(id(each.parameter))
                self._add_state(each, by_owner[id(each.parameter)])
            values[names.SETTINGS + key] = optimizer.settings()
            if own := optimizer.own_state():
                values[names.OWN_STATE + key] = own
        if extra := model.extra_state():
            values[names.EXTRA_STATE] = extra
        self._values = {name: Encoded.of(name, value) for name, value in values.items()}
        # This comes last, since a data loader may draw a seed when it is asked for its state.
        self._values[names.RANDOM] = Encoded.of(names.RANDOM, get_random_state())

    def _add_state(self, state: ParameterState, coordinates: Coordinates) -> None:
        """Adds what an optimizer keeps for one parameter."""
        tensors = dict(state.moments)
        if state.master is not None:
            tensors[names.MASTER] = state.master
            self._without_master.discard(id(state.parameter))
        if not state.elements or _repeats_another_stage(state.parameter):
            return
        for folder, tensor in tensors.items():
            self._kept.append(_Kept(folder, _flat(tensor), state.elements, coordinates.pieces))
        held = {k: v for k, v in state.scalars.items() if isinstance(v, torch.Tensor)}
        record = (
            state.algorithm,
            sorted(state.moments),
            state.scalars | {name: value.item() for name, value in held.items()},
            {name: dtype_name(value.dtype) for name, value in held.items()},
            state.group,
        )
        self._parameters[json.dumps(record, sort_keys=True)] += coordinates.names

    def _add_weight(self, local: LocalTensor, owner: torch.Tensor, found: Coordinates) -> None:
        """Adds whatever the model's folder will not hold exactly of a weight without a master."""
        memory, options = local_part(owner), self._writer.options
        if not addressable(memory) or _repeats_another_stage(owner):
            return
        if found.names[0].startswith(UNMAPPED):
            # The frozen weights beneath an adapter are the source's.
            is_buffer = not isinstance(owner, torch.nn.Parameter) and memory.dtype in FLOATS
            is_beside = found.names[0].startswith(UNMAPPED + BESIDE)
            is_own = not self._adapter or owner.requires_grad or is_buffer or is_beside
            pieces = found.pieces if is_own else []
        elif memory.dtype in FLOATS and (
            self._adapter
            or options.quantize
            or cast_between(memory.dtype, options.dtype or memory.dtype) is Cast.ROUNDED
        ):
            pieces = found.pieces
        else:
            pieces = [piece for piece in found.pieces if piece.shift or piece.vocabulary]
        if pieces:
            # A snapshot keeps such a tensor in the order of its memory, and only once.
            windows = [window for shard in local.shards for window in shard.windows]
            whole = len(windows) == 1 and windows[0].numel == memory.numel()
            shared = whole and memory.is_contiguous() and not local.staged
            flat = Resolved([local]) if shared else _flat(memory)
            self._kept.append(_Kept(names.MASTER, flat, range(memory.numel()), pieces))

    def _take_snapshot(self, weights: Weights) -> None:
        dtensors = {k: v for value in self._values.values() for k, v in value.sharded.items()}
        live = {"model": weights.state_dict, "kept": [each.memory for each in self._kept]}
        copied = self._writer.stage(live | {names.DTENSORS: dtensors})
        if isinstance(failed := copied.get("failed"), FailedSnapshot):
            raise failed.error
        # The save of the weights comes last, and its end frees the snapshot's buffer for reuse.
        self._weights = {"model": copied.get("model", {})}
        self._dtensors = {
            name: Resolved(value.local_tensors)
            for name, value in copied.get(names.DTENSORS, {}).items()
        }
        self._kept = [
            each._replace(memory=copied["kept"][str(number)])
            for number, each in enumerate(self._kept)
        ]
        for value in self._values.values():
            value.sharded.clear()

    def write(
        self,
        options: StepOptions,
        ranks: Ranks,
        dcp_options: Mapping[str, Any],
        check: Callable[[Status], None],
    ) -> None:
        """Writes and commits the step. It fails on all ranks or on none.

        Args:
            dcp_options: The arguments of `dcp.save` that name the process group.
            check: Is given the folder's status on the coordinator, and raises to refuse the save.
        """
        path = str(self._writer.path)
        folder = ranks.run_step(lambda: StepFolder(path, options.storage_options, options.budget))
        tensors, summary = ranks.run_step(self._summarize)
        own = ranks.plan_on_coordinator(0, summary, lambda all: self._begin(folder, all, check))
        file = ranks.run_step(lambda: self._write_values(folder, own, ranks.own))
        ranks.plan_on_coordinator(0, file, lambda all: self._write_manifest(folder, own, all))
        with unwrapping_errors():
            for name in own.folders:
                dcp_save(
                    {"state": tensors.get(name, {})},
                    storage_writer=options.writer(child(child(path, own.state_folder), name)),
                    planner=HFSavePlanner(layout="plain"),
                    **dcp_options,
                )
            writer, metadata = self._writer, {STATE_KEY: own.state_folder}
            writer.options = replace(writer.options, overwrite=own.overwrite, metadata=metadata)
            dcp_save(self._weights, storage_writer=writer, planner=self._planner, **dcp_options)
        if ranks.own == 0:
            folder.finish(self._before)

    @gc_paused()
    def _summarize(self) -> tuple[dict[str, dict[str, Resolved]], _Summary]:
        """Returns the state dict for each folder, and the message to the coordinator."""
        tensors, extra_rows = defaultdict[str, dict[str, Resolved]](dict), dict[str, list[int]]()
        for kept in self._kept:
            extra_rows |= {p.name: [p.vocabulary, p.shape[0]] for p in kept.pieces if p.vocabulary}
            for local in _local_tensors(kept):
                tensors[kept.folder].setdefault(local.label, Resolved([])).local_tensors.append(
                    local
                )
        if self._dtensors:
            tensors[names.DTENSORS] = self._dtensors
        values = {name: (each.digest(), each.iterates) for name, each in self._values.items()}
        values[names.RANDOM] = values[names.RANDOM][0], True
        return tensors, _Summary(
            self._step,
            self._layout,
            sorted(tensors),
            extra_rows,
            self._padding_was_loaded,
            dict(self._parameters),
            values,
        )

    def _begin(
        self, folder: StepFolder, summaries: list[_Summary], check: Callable[[Status], None]
    ) -> list[_Assignment]:
        """Plans the manifest, claims the folder, and gives each value to its first rank."""
        if others := [
            f"rank {r}: {s.step}" for r, s in enumerate(summaries) if s.step != self._step
        ]:
            heading = f"Rank 0 saves step {self._step}, but these save another. Pass the same:"
            raise Error(listing(heading, others))
        values, written = {}, [list[str]() for _ in summaries]
        for name in dict.fromkeys(name for summary in summaries for name in summary.values):
            held, first = [summary.values.get(name) for summary in summaries], dict[Any, int]()
            files = [each and first.setdefault(each, rank) for rank, each in enumerate(held)]
            same = len(set(files)) == 1
            values[name] = ValueRecord(
                files[:1] if same else files, not same or next(iter(first))[1]
            )
            for rank in first.values():
                written[rank].append(name)
        self._manifest = Manifest(
            step=self._step,
            ranks=len(summaries),
            layout=hashlib.sha256(b"".join(summary.layout for summary in summaries)).hexdigest(),
            adapter=self._adapter,
            exact_weights=self._exact_weights,
            folders=sorted({name for summary in summaries for name in summary.folders}),
            extra_rows={k: v for summary in summaries for k, v in summary.extra_rows.items()},
            padding_was_loaded=any(summary.padding_was_loaded for summary in summaries),
            parameters=_parameter_records(summaries),
            values=values,
            files={},
            base_from_source=bool(self._adapter and self._writer.source),
        )
        with folder.store.translating_errors():
            check(status := folder.status())
            self._before, state_folder = status, folder.begin(status)
            folder.store.make_folder(state_folder)
        overwrite = status.condition is not Condition.EMPTY
        return [_Assignment(state_folder, overwrite, self._manifest.folders, w) for w in written]

    def _write_values(self, folder: StepFolder, own: _Assignment, rank: int) -> list[int] | None:
        """Writes this rank's file if it has one, and returns the file's size and checksum."""
        if not own.values:
            return None
        blocks, checksum = encode_file({name: self._values[name] for name in own.values}), 0
        for block in blocks:
            checksum = zlib.crc32(block, checksum)
        store, size = folder.store, sum(map(len, blocks))
        with store.translating_errors():
            store.wait_until_visible(own.state_folder)
            store.stream(f"{own.state_folder}/{names.rank_file(rank)}", size, lambda: blocks)
        return [size, checksum]

    def _write_manifest(
        self, folder: StepFolder, own: _Assignment, files: list[list[int] | None]
    ) -> list[None]:
        self._manifest.files = {names.rank_file(r): file for r, file in enumerate(files) if file}
        with folder.store.translating_errors():
            folder.store.put(f"{own.state_folder}/{names.MANIFEST}", self._manifest.encode())
            folder.store.sync(own.state_folder)
        return [None] * len(files)


def _flat(tensor: torch.Tensor) -> Resolved:
    """Describes a dense tensor as the vector of its elements in the order of its memory."""
    shape = (tensor.numel(),)
    shard = Shard("", shape, Window.box((0,), shape, (1,)))
    return Resolved(
        [LocalTensor("optimizer state", tensor.detach().as_strided(shape, (1,)), [shard])]
    )


def _repeats_another_stage(parameter: torch.Tensor) -> bool:
    """Returns whether Megatron has marked the parameter as a copy of the first stage's embedding.

    Its state is equal, but the distributed optimizer cuts it at other elements.
    """
    return bool(getattr(parameter, "shared", False))


def _local_tensors(kept: _Kept) -> Iterator[LocalTensor]:
    """Yields the parts of stored tensors that a kept tensor's snapshot holds."""
    memory = kept.memory.local_tensors[0].tensor
    for piece in (part for whole in kept.pieces for part in whole.of_elements(kept.elements)):
        if piece.vocabulary:
            rows = range(piece.vocabulary, piece.shape[0])
            yield piece.stored_as(piece.name + EXTRA, rows).local(memory)
        elif piece.shift and kept.folder == names.MASTER:
            # Adding the shift rounds, so the parameter's own values are stored too.
            yield piece.local(memory.float() + piece.shift)
            yield piece.stored_as(piece.shifted_name).local(memory)
        else:
            yield piece.local(memory)


def _parameter_records(summaries: Sequence[_Summary]) -> list[ParameterRecord]:
    """Joins the ranks' records, and raises if they disagree about a tensor."""
    record_of, conflicts = dict[str, str](), []
    texts = sorted({text for summary in summaries for text in summary.parameters})
    records = {text: ParameterRecord(*json.loads(text)) for text in texts}
    for summary in summaries:
        for text, held in summary.parameters.items():
            for name in held:
                first = record_of.setdefault(name, text)
                if first != text and records[first] != records[text]:
                    conflicts.append(name)
    if conflicts:
        heading = (
            "The parts of these tensors have taken different numbers of steps, or have different "
            "optimizers. Give every part a gradient in each step, and one optimizer:"
        )
        raise Error(listing(heading, conflicts))
    for name in sorted(record_of):
        records[record_of[name]].names.append(name)
    return [record for record in records.values() if record.names]
