"""This module fills pieces of parameters, masters and moments from the folders of a step."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.planner import LoadPlan
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load

from dcp_hf.catalog import Catalog
from dcp_hf.dcp.load_planner import HFLoadPlanner
from dcp_hf.dcp.reader import HFReader
from dcp_hf.layouts.layout import PlainLayout
from dcp_hf.planners.load.local_plan import plan_load
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.state_dict.detect import Group
from dcp_hf.tensors.local import LocalTensor, writable
from dcp_hf.training.coordinates import EXTRA, Piece
from dcp_hf.training.manifest import MASTER, Manifest
from dcp_hf.training.options import unwrapping_errors

# This stands for the step's own folder, which holds the weights.
WEIGHTS = ""


class _Planned(HFLoadPlanner):
    """A `_Planned` loads local tensors whose shards are already windows of stored tensors."""

    def __init__(self, local_tensors: list[LocalTensor]) -> None:
        super().__init__(allow_unused="*")
        self._local_tensors = local_tensors

    def create_local_plan(self) -> LoadPlan:
        group = Group(PlainLayout(self._catalog), self._local_tensors)
        return LoadPlan([], planner_data=plan_load(self._catalog, [group]))


class _Candidate(NamedTuple):
    """A `_Candidate` is a stored tensor that may have the `rows` of a piece, or all if None."""

    folder: str
    name: str
    rows: range | None
    # Whether it holds the Hugging Face values, from which the piece's shift has to be taken.
    shifted: bool


class StateReader:
    """A `StateReader` collects what a rank needs from each folder, and then reads each once.

    Attributes:
        padding: The embeddings and heads whose rows beyond the vocabulary this rank has asked for,
            and has been given.
        inexact: The tensors that were read into a narrower dtype.
    """

    def __init__(self, manifest: Manifest, readers: Mapping[str, HFReader]) -> None:
        self._manifest, self._readers = manifest, readers
        self._catalogs: dict[str, Catalog] = {}
        self._wanted = defaultdict[str, list[LocalTensor]](list)
        self._shifts: list[tuple[torch.Tensor, float]] = []
        self.padding: set[str] = set()
        self.inexact: list[str] = []

    def catalog(self, folder: str) -> Catalog:
        if folder not in self._catalogs:
            self._catalogs[folder] = DequantizedCatalog(self._readers[folder]._open())
        return self._catalogs[folder]

    def dtype(self, folder: str, name: str) -> torch.dtype:
        return self.catalog(folder).info(name).dtype

    def add(self, folder: str, local_tensors: Iterable[LocalTensor]) -> None:
        self._wanted[folder] += local_tensors

    def fill(
        self, memory: torch.Tensor, pieces: Iterable[Piece], folders: Sequence[str]
    ) -> list[Piece]:
        """Plans to fill each piece from the first folder that has it, and returns the others."""
        folders = [folder for folder in folders if folder in self._readers]
        # A parameter that is stored under several names is read from one of them.
        filled, absent = set(), list[Piece]()
        for piece in pieces:
            if (place := piece.window.local) not in filled:
                rest = [piece]
                for candidate in self._candidates(piece, folders, memory.dtype):
                    rest = [left for part in rest for left in self._take(memory, part, candidate)]
                if not rest:
                    filled.add(place)
                absent += rest
        return [piece for piece in absent if piece.window.local not in filled]

    def _candidates(
        self, piece: Piece, folders: Sequence[str], dtype: torch.dtype
    ) -> Iterator[_Candidate]:
        extra = self._manifest.extra_rows.get(piece.name)
        for folder in folders:
            stored, shifted = self.catalog(folder).names, folder in (MASTER, WEIGHTS)
            if shifted and piece.shift:
                if piece.shifted_name in stored:
                    yield _Candidate(folder, piece.shifted_name, None, False)
                # Shifting in 16 bits would round twice.
                if dtype.itemsize < 4:
                    continue
            # Padding is taken whole or not at all, as a mix would pass for added tokens.
            if (
                piece.name + EXTRA in stored
                and extra
                and (not piece.vocabulary or piece.shape[0] == extra[1])
            ):
                self.padding.update([piece.name] if piece.vocabulary else [])
                yield _Candidate(folder, piece.name + EXTRA, range(*extra), False)
            if piece.name in stored and not piece.vocabulary:
                rows = range(extra[0]) if extra and folder != WEIGHTS else None
                yield _Candidate(folder, piece.name, rows, shifted)

    def _take(self, memory: torch.Tensor, piece: Piece, candidate: _Candidate) -> list[Piece]:
        """Plans to read what the candidate has of a piece, and returns the other parts."""
        folder, name, rows, shifted = candidate
        for part in piece.of_rows(rows.start, rows.stop) if rows else [piece]:
            self._wanted[folder].append(local := part.stored_as(name, rows).local(memory))
            if shifted and piece.shift:
                self._shifts.append((local.tensor, piece.shift))
        if rows is None:
            return []
        return [*piece.of_rows(0, rows.start), *piece.of_rows(rows.stop, math.inf)]

    @property
    def folders(self) -> set[str]:
        """The folders from which this rank reads anything."""
        return {folder for folder, wanted in self._wanted.items() if wanted}

    def read(self, folders: Iterable[str], dcp_options: Mapping[str, Any]) -> None:
        """Reads these folders, which are the same on all ranks."""
        for folder in folders:
            reader, planner = self._readers[folder], _Planned(self._wanted.pop(folder, []))
            with unwrapping_errors():
                dcp_load({}, storage_reader=reader, planner=planner, **dcp_options)
            if reader.report and folder not in (MASTER, WEIGHTS):
                self.inexact += (f"{folder}/{name}" for name in reader.report.inexact)
        for tensor, shift in self._shifts:
            with writable(tensor):
                tensor -= shift
