"""This module resumes from a step: it checks what can be restored, and then restores it."""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load

from dcp_hf.catalog import FLOATS
from dcp_hf.collectives.ranks import Ranks
from dcp_hf.dcp.reader import HFReader
from dcp_hf.errors import Error, Problems, listing
from dcp_hf.names import matches
from dcp_hf.planners.gc_pause import gc_paused
from dcp_hf.storage.locations import open_store
from dcp_hf.tensors.local import addressable, writable
from dcp_hf.tensors.megatron.loaded_rows import record_loaded_rows
from dcp_hf.tensors.megatron.masters import update_masters
from dcp_hf.tensors.megatron_fsdp import update_compute_weights
from dcp_hf.tensors.pytorch import from_torch, local_part
from dcp_hf.training import manifest as names
from dcp_hf.training.coordinates import UNMAPPED, Coordinates, find_coordinates
from dcp_hf.training.manifest import Manifest, ParameterRecord
from dcp_hf.training.model import BESIDE, Model, Weights
from dcp_hf.training.optimizers import OptimizerState, ParameterState, state_of
from dcp_hf.training.options import StepOptions, planning_options, unwrapping_errors
from dcp_hf.training.random_state import set_random_state
from dcp_hf.training.state_reader import WEIGHTS, StateReader
from dcp_hf.training.step_folder import child
from dcp_hf.training.values import (
    DTYPES,
    Encoded,
    Sharded,
    decode_file,
    mismatches,
    restore,
)

_Result = TypeVar("_Result")
_ALLOW = "To start them afresh, name their keys in load(state, allow_reset=[...]):"
_ABSENT = f"The step does not hold these. {_ALLOW}"
_OTHER_LAYOUT = (
    "These belong to one rank of the layout that saved them, and have no meaning in another. "
    f"Resume with the same ranks and sharding. {_ALLOW}"
)
_OTHER_CLASS = (
    "These were saved from other objects. Pass None in the place of one to get its saved state "
    f"dict. {_ALLOW}"
)
_OTHER_OPTIMIZER = f"The optimizer cannot go on from the state of these tensors. {_ALLOW}"
_NO_BASE = (
    "The run took its base weights from a source, so pass that as source= again. The step holds "
    "only this adapter:"
)


class Refusal(Error):
    """A `Refusal` means that a step is sound, but does not fit the caller's objects."""


@dataclass(frozen=True, kw_only=True)
class ResumeReport:
    """A `ResumeReport` says what a load has restored. It is the same on all ranks.

    Attributes:
        same_layout: Whether the ranks hold the same shards as those that saved the step.
        reset: What was not restored, and starts afresh or keeps the values that it had.
        unused: The step's keys that the caller's dict does not have.
        inexact: The moments that were rounded, since the optimizer keeps them in fewer bits.
    """

    step: int
    same_layout: bool
    reset: list[str]
    unused: list[str]
    inexact: list[str]


class StepLoad:
    """A `StepLoad` is one rank's part in the load of a complete step.

    Args:
        state_folder: The name of the step's training state.
        source: The run's source, which has the weights beneath an adapter.
        dcp_options: The arguments of `dcp.load` that name the process group.

    Attributes:
        reader: The reader of the step's weights.
    """

    # `run` sets these.
    _manifest: Manifest
    _same_layout: bool

    def __init__(
        self,
        path: str,
        state_folder: str,
        options: StepOptions,
        source: HFReader | None,
        ranks: Ranks,
        dcp_options: Mapping[str, Any],
    ) -> None:
        self._path, self._state_folder, self._options = path, state_folder, options
        self._source, self._ranks, self._dcp_options = source, ranks, dcp_options
        self.reader = options.reader(path)
        self._file = cache(self._read_file)
        self._problems, self._reset = Problems(), list[str]()
        # The decoded values by their names in the manifest, and the DTensors among them.
        self._values: dict[str, Any] = {}
        self._dtensors: dict[str, torch.Tensor] = {}
        self._optimizers: dict[str, OptimizerState] = {}
        self._padded: dict[str, torch.Tensor] = {}
        # The optimizers' keys and group numbers, and whether a parameter had that number before.
        self._memberships = set[tuple[str, int, bool]]()

    def run(
        self, state: MutableMapping[str, Any], model: Model, allow_reset: Sequence[str]
    ) -> ResumeReport:
        """Fills the caller's objects. It fails on all ranks or on none."""
        self._allow_reset = allow_reset
        manifest = self._manifest = self._run_step(self._read_manifest)
        if len(steps := self._combined([f"step {manifest.step}"], _union)) > 1:
            raise Refusal(listing("The ranks load different steps. Pass the same on all:", steps))
        digest = self._run_step(lambda: model.weights().layout_digest())
        layout = self._combined(digest, lambda all: hashlib.sha256(b"".join(all)).hexdigest())
        self._same_layout = layout == manifest.layout
        self._run_step(lambda: self._decode_values(state, model))
        self._raise_refusals()

        self._load_weights(model.without_beside())
        # A load may tie parameters, so they are looked up again.
        weights = self._run_step(model.weights)
        tensors = self._run_step(lambda: self._plan(state, model, weights))
        self._raise_refusals()
        tensors.read(self._combined(tensors.folders, _union), self._dcp_options)
        regrouped = self._combined(self._memberships, _regrouped)
        self._run_step(lambda: self._restore(state, model, weights, tensors, regrouped))

        own = tensors.padding, self._reset, list(state), tensors.inexact
        padding, reset, asked, inexact = self._combined(
            own, lambda all: list(map(_union, zip(*all, strict=True)))
        )
        prefixes = (names.VALUE, names.SETTINGS)
        keys = [name.partition("/")[2] for name in manifest.values if name.startswith(prefixes)]
        return ResumeReport(
            step=manifest.step,
            same_layout=self._same_layout,
            reset=_union([reset, self._padding_lost(padding, tensors)]),
            unused=sorted(set(keys) - set(asked)),
            inexact=inexact,
        )

    def read(self, key: str) -> Any:
        """Returns a value without DTensors: this rank's, or on other ranks the first rank's."""
        self._manifest = self._read_manifest()
        self._same_layout = self._manifest.ranks == self._ranks.count
        name = names.VALUE + key
        return restore(None, self._decode(name)) if self._has(name) else None

    def _run_step(self, call: Callable[[], _Result]) -> _Result:
        """Runs `call`, and raises an `Error` on every rank if it has failed on any.

        The caller's objects may raise anything, but all ranks must take the same `except` clause.
        """

        def attempt() -> _Result:
            try:
                return call()
            except Error:
                raise
            except Exception as cause:
                raise Error(f"{type(cause).__name__}: {cause}") from cause

        return self._ranks.run_step(attempt)

    def _combined(self, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """Returns, on every rank, the result of `combine` for all ranks' values."""
        return self._ranks.plan_on_coordinator(0, value, lambda all: [combine(all)] * len(all))

    def _raise_refusals(self) -> None:
        try:
            self._ranks.run_step(self._problems.raise_any)
        except Error as error:
            raise Refusal(str(error)) from None

    # Reading the manifest and the values.

    def _read_manifest(self) -> Manifest:
        self._store = open_store(self._path, self._options.storage_options, self._options.budget)
        name = f"{self._state_folder}/{names.MANIFEST}"
        try:
            return Manifest.parse(self._store.read(name), self._store.url(name))
        except OSError as cause:
            raise Error(f"{self._store.url(name)} cannot be read ({cause}).") from None

    def _read_file(self, rank: int) -> dict[str, Encoded]:
        file = names.rank_file(rank)
        name, (size, checksum) = f"{self._state_folder}/{file}", self._manifest.files[file]
        content, label = bytearray(), self._store.url(name)
        try:
            for block in self._store.blocks(name, size):
                if not block:
                    break
                content += block
        except OSError as cause:
            raise Error(f"{label} cannot be read ({cause}).") from None
        if zlib.crc32(content) != checksum:
            raise Error(f"{label} is damaged: it does not match its checksum.")
        return decode_file(content, label)

    def _decode(self, name: str, allocate: Callable[[Sharded], torch.Tensor] | None = None) -> Any:
        """Returns this rank's value, or in another layout the first rank's."""
        files = self._manifest.values[name].files
        own = files[self._ranks.own] if self._same_layout and len(files) > 1 else None
        rank = next(each for each in (own, *files) if each is not None)

        def allocated(stored: Sharded) -> torch.Tensor:
            tensor = allocate(stored) if allocate else None
            if tensor is None:
                raise Error(
                    f"{stored.name} is a DTensor: pass an object that has one in its place."
                )
            return self._dtensors.setdefault(stored.name, tensor)

        return self._file(rank)[name].decode(allocated)

    def _has(self, name: str) -> bool:
        """Returns whether the step has a value of this name, and in its layout one of this rank."""
        files = record.files if (record := self._manifest.values.get(name)) else [None]
        return files[self._ranks.own % len(files)] is not None or bool(
            record and not self._same_layout
        )

    def _fits_layout(self, name: str) -> bool:
        return self._same_layout or not self._manifest.values[name].per_rank

    def _decode_values(self, state: Mapping[str, Any], model: Model) -> None:
        """Decodes the values, and notes those that cannot be restored. It changes nothing."""
        if self._manifest.adapter and not model.adapter:
            raise Error("It holds a LoRA adapter: wrap the model as the run did.")
        if model.adapter and not self._manifest.adapter:
            raise Error("It holds no adapter. To train one on its weights, make it the source.")
        if self._manifest.base_from_source and not self._source:
            self._problems.add(_NO_BASE, str(self._manifest.adapter))
        for key, value in state.items():
            if key == "model":
                continue
            if optimizer := state_of(value, ()):
                self._decode_optimizer(key, optimizer)
            else:
                self._decode_value(key, value)
        for name, label in ((names.RANDOM, "random states"), (names.EXTRA_STATE, "extra state")):
            if self._has(name) and self._fits_layout(name):
                self._values[name] = self._decode(name)
            elif self._has(name):
                self._reset.append(label)

    def _decode_value(self, key: str, current: object) -> None:
        name = names.VALUE + key
        if not self._has(name):
            return self._refuse(key, _ABSENT, [key])
        if not self._fits_layout(name):
            return self._refuse(key, _OTHER_LAYOUT, [key])
        # Asking a data loader for its state may start its workers, so that is done only if needed.
        templates = cache(lambda: Encoded.of(name, current).sharded)

        def allocate(stored: Sharded) -> Any:
            template = templates().get(stored.name)
            return None if template is None else torch.empty_like(template.detach())

        saved = self._decode(name, allocate)
        if differences := list(mismatches(current, saved, key)):
            return self._refuse(key, _OTHER_CLASS, differences)
        self._values[name] = saved
        return None

    def _decode_optimizer(self, key: str, optimizer: OptimizerState) -> None:
        settings, own = names.SETTINGS + key, names.OWN_STATE + key
        if not self._has(settings):
            return self._refuse(key, _ABSENT, [key])
        if self._has(own):
            # This first pass makes no DTensor, since the parameters may not be alike.
            rank = next(each for each in self._manifest.values[own].files if each is not None)
            described = self._file(rank)[own].decode(lambda _: torch.empty(0))
            if not (
                self._same_layout
                or (self._fits_layout(own) and optimizer.fits_own_state(described))
            ):
                return self._refuse(key, _OTHER_LAYOUT, (f"{key}: {name}" for name in described))
            self._values[own] = self._decode(own, optimizer.allocator())
            if not optimizer.fits_own_state(self._values[own]):
                return self._refuse(key, _OTHER_OPTIMIZER, (f"{key}: {name}" for name in described))
        self._values[settings] = self._decode(settings)
        return None

    def _refuse(self, key: str, cause: str, offenders: Iterable[str]) -> None:
        if matches(key, self._allow_reset):
            self._reset.append(key)
        else:
            for offender in offenders:
                self._problems.add(cause, offender)

    # Loading the tensors.

    def _load_weights(self, model: Model) -> None:
        loads = [(self.reader, bool(model.adapter))]
        if model.adapter and self._source:
            self.reader = self._options.reader(self._path, source=self._source)
            loads = [(self._source, False), (self.reader, True)]
        for reader, adapter in loads:
            of_step = reader is self.reader
            planner = self._options.load_planner(model, adapter=adapter, of_step=of_step)
            with unwrapping_errors():
                state_dict = {"model": model.state_dict()}
                dcp_load(state_dict, storage_reader=reader, planner=planner, **self._dcp_options)

    @gc_paused()
    def _plan(self, state: Mapping[str, Any], model: Model, weights: Weights) -> StateReader:
        """Gives the optimizers memory for their state, and plans the reads of all that is left."""
        options, manifest = self._options, self._manifest
        root = child(self._path, self._state_folder)
        readers = {name: options.reader(child(root, name)) for name in manifest.folders}
        tensors = StateReader(manifest, readers | {WEIGHTS: options.reader(self._path)})
        # The step itself has the names and shapes of its model, and an adapter's base has its own.
        if model.adapter:
            writer = options.weights_writer(self._path, self._source)
        else:
            writer = options.writer(self._path, source=options.reader(self._path))
        planning = planning_options(writer, options.save_planner(model), weights)
        found = find_coordinates(planning, weights)
        owners = {id(o): (o, c) for o, c in zip(weights.owners.values(), found, strict=True)}
        for owner, coordinates in owners.values():
            self._plan_weight(tensors, owner, coordinates)
        kept = tensors.catalog(names.MASTER).names if names.MASTER in manifest.folders else ()
        for name in (name for each in found for name in each.names if name not in kept):
            if name.startswith(UNMAPPED + BESIDE):
                self._refuse(key := name.removeprefix(UNMAPPED), _ABSENT, [key])

        records = {name: record for record in manifest.parameters for name in record.names}
        unclaimed = {key for key, (_, coordinates) in owners.items() if coordinates.names}
        for key, value in state.items():
            if key == "model" or (optimizer := state_of(value, frozenset(unclaimed))) is None:
                continue
            states = [(each, owners[id(each.parameter)][1]) for each in optimizer.states()]
            unclaimed -= {id(each.parameter) for each, _ in states}
            if names.SETTINGS + key in self._values and self._fits(key, states, records):
                self._optimizers[key] = optimizer
                for each, coordinates in states:
                    record = records.get(coordinates.names[0])
                    self._plan_state(tensors, optimizer, each, coordinates, record)
                    if record and record.group is not None and each.group is not None:
                        self._memberships.add((key, each.group, each.group == record.group))
        for name, tensor in self._dtensors.items():
            tensors.add(names.DTENSORS, from_torch(name, tensor))
        return tensors

    def _plan_weight(self, tensors: StateReader, owner: torch.Tensor, found: Coordinates) -> None:
        """Plans to replace whatever the step's own weights do not give exactly."""
        memory = local_part(owner).detach()
        if not addressable(memory) or names.MASTER not in self._manifest.folders:
            return
        wider = memory.dtype in FLOATS and (memory.itemsize >= 4 or self._manifest.exact_weights)
        pieces = [
            piece
            for piece in found.pieces
            if wider or piece.shift or piece.vocabulary or piece.name.startswith(UNMAPPED)
        ]
        self._padded |= {piece.name: owner for piece in pieces if piece.vocabulary}
        tensors.fill(memory, pieces, [names.MASTER])

    def _fits(
        self,
        key: str,
        states: Sequence[tuple[ParameterState, Coordinates]],
        records: Mapping[str, ParameterRecord],
    ) -> bool:
        """Returns whether an optimizer can take its parameters' records, or else refuses it."""
        offenders = []
        for state, coordinates in states:
            stored = coordinates.names
            first, *others = map(records.get, stored)
            if any(other != first for other in others):
                offenders.append(f"{key}: {' and '.join(stored[:3])} are one parameter, but differ")
            elif first and state.algorithm not in (first.algorithm, ""):
                offenders.append(f"{key}: {stored[0]} had {first.algorithm}, not {state.algorithm}")
        if offenders:
            self._refuse(key, _OTHER_OPTIMIZER, offenders)
        return not offenders

    def _plan_state(
        self,
        tensors: StateReader,
        optimizer: OptimizerState,
        state: ParameterState,
        found: Coordinates,
        record: ParameterRecord | None,
    ) -> None:
        """Gives one parameter its scalars, and plans the reads of its moments and its master."""
        if record is None:
            self._reset.append(f"optimizer state of {found.names[0]}")
            record = ParameterRecord(state.algorithm, [], {}, {})
        scalars = record.scalars | {
            name: torch.tensor(record.scalars[name], dtype=DTYPES[dtype], device="cpu")
            for name, dtype in record.dtypes.items()
        }
        if not set(record.moments) <= set(self._manifest.folders):
            raise Error(f"Its {names.MANIFEST} is damaged: it names moments that it does not list.")
        dtypes = {name: tensors.dtype(name, found.names[0]) for name in record.moments}
        state = optimizer.prepare(state, dtypes, scalars)
        pieces = [part for piece in found.pieces for part in piece.of_elements(state.elements)]
        unused = [part for piece in found.unused for part in piece.of_elements(state.elements)]
        with torch.no_grad():
            for piece in unused:
                for name in record.moments:
                    piece.view(state.moments[name]).zero_()
            for name in record.moments if pieces else ():
                for piece in tensors.fill(memory := state.moments[name], pieces, [name]):
                    if not piece.vocabulary:
                        raise Error(f"Its {name} lacks {piece.name}.")
                    piece.view(memory).zero_()
        if state.master is not None and (pieces or unused):
            absent = tensors.fill(state.master, pieces, [names.MASTER, WEIGHTS])
            for piece in unused:
                with writable(state.master):
                    piece.view(state.master).zero_()
            if absent and addressable(weight := local_part(state.parameter).detach()):
                elements = weight.as_strided((weight.numel(),), (1,))[state.elements.start :]
                with writable(state.master):
                    for piece in absent:
                        piece.view(state.master).copy_(piece.view(elements))

    def _restore(
        self,
        state: MutableMapping[str, Any],
        model: Model,
        weights: Weights,
        tensors: StateReader,
        regrouped: Sequence[str],
    ) -> None:
        """Hands the values to their objects, now that their DTensors are filled."""
        if not self._optimizers and names.MASTER in self._manifest.folders:
            update_masters(list(weights.owners))
        elif names.MASTER in self._manifest.folders:
            update_compute_weights(weights.owners)
        if not self._manifest.padding_was_loaded:
            # Otherwise the next save would take the random rows for added tokens.
            for name in tensors.padding & self._padded.keys():
                record_loaded_rows(self._padded[name], 0)
        for key, optimizer in self._optimizers.items():
            settings = self._values[names.SETTINGS + key]
            if key in regrouped or not optimizer.restore_settings(settings):
                self._reset.append(f"hyperparameters of {key}")
            optimizer.restore_own_state(restore(None, self._values.get(names.OWN_STATE + key, {})))
            if not optimizer.finish_load():
                self._reset.append(f"step counts of {key}")
        for key in list(state):
            if names.VALUE + key in self._values:
                state[key] = restore(state[key], self._values[names.VALUE + key])
        model.set_extra_state(restore(None, self._values.get(names.EXTRA_STATE, {})))
        if names.RANDOM in self._values:
            set_random_state(self._values[names.RANDOM])

    def _padding_lost(self, restored: Sequence[str], tensors: StateReader) -> list[str]:
        """Lists the padding rows that the step holds and no rank has taken."""
        stored = tensors.catalog(WEIGHTS)
        return [
            f"padding rows of {name}"
            for name, (_, end) in self._manifest.extra_rows.items()
            if name not in restored and name in stored.names and stored.info(name).shape[0] < end
        ]


def _regrouped(ranks: Iterable[Iterable[tuple[str, int, bool]]]) -> list[str]:
    """Returns the keys of the optimizers in which a group has only other groups' parameters."""
    found = {each for memberships in ranks for each in memberships}
    return sorted({key for key, group, _ in found if (key, group, True) not in found})


def _union(lists: Iterable[Iterable[str]]) -> list[str]:
    return sorted({each for inner in lists for each in inner})
