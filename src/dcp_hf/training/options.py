"""This module holds the arguments of a run, and makes its readers, writers and planners."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException

from dcp_hf.dcp.load_planner import HFLoadPlanner
from dcp_hf.dcp.reader import HFReader
from dcp_hf.dcp.save_planner import HFSavePlanner, with_planner_options
from dcp_hf.dcp.writer import HFWriter
from dcp_hf.layouts.custom import Choice
from dcp_hf.names import globs
from dcp_hf.planners.save.options import SaveOptions
from dcp_hf.saving.unstacking import with_source
from dcp_hf.storage.options import parse_budget
from dcp_hf.training.model import BESIDE, Beside, Model, Weights


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    """`StepOptions` are the arguments of `HFWriter`, `HFReader` and the planners that a run uses.

    Those classes document them. `config`, `dtype` and `quantize` concern only the model's folder.
    """

    config: Mapping[str, Any] | object = None
    max_shard_size: int | str = "5GB"
    dtype: torch.dtype | str | None = None
    quantize: str | None = None
    overwrite: bool = False
    storage_options: Mapping[str, Any] | None = None
    memory_budget: int | str = "256MiB"
    progress: bool | None = None
    verify: bool = True
    layout: Choice = None
    rename: Callable[[str], str] | None = None
    carry: Iterable[str] = ()
    drop: Iterable[str] = ()
    allow_missing: Iterable[str] = ()
    allow_unused: Iterable[str] = ()

    def __post_init__(self) -> None:
        for name in ("carry", "drop", "allow_missing", "allow_unused"):
            object.__setattr__(self, name, globs(getattr(self, name)))

    @property
    def budget(self) -> int:
        return parse_budget(self.memory_budget)

    def reader(self, path: str | os.PathLike[str], **options: Any) -> HFReader:
        options = {"storage_options": self.storage_options, "progress": self.progress, **options}
        return HFReader(path, verify=self.verify, memory_budget=self.memory_budget, **options)

    def writer(self, path: str, **options: Any) -> HFWriter:
        """Returns a writer that stores tensors as they are, unless `options` say otherwise."""
        return HFWriter(
            path,
            max_shard_size=self.max_shard_size,
            storage_options=self.storage_options,
            memory_budget=self.memory_budget,
            progress=self.progress,
            **options,
        )

    def weights_writer(self, path: str, source: HFReader | None) -> HFWriter:
        options = {"config": self.config, "dtype": self.dtype, "quantize": self.quantize}
        return self.writer(path, source=source, **options)

    def save_planner(self, model: Model) -> HFSavePlanner:
        whole: dict[str, Any] = (
            {} if model.adapter else {"layout": self.layout, "carry": self.carry}
        )
        return HFSavePlanner(
            model=model.for_planner,
            drop=[*self.drop, *(f"{BESIDE}*" for each in model.stages if isinstance(each, Beside))],
            rename=self.rename,
            adapter=model.adapter,
            **whole,
        )

    def load_planner(self, model: Model, *, adapter: bool, of_step: bool) -> HFLoadPlanner:
        """Returns the planner for the model's weights, or for its `adapter`.

        A step lacks what its save has dropped, and holds what that has carried.
        """
        return HFLoadPlanner(
            model=model.for_planner,
            allow_missing=[*self.allow_missing, *(self.drop if of_step else ())],
            allow_unused=[*self.allow_unused, *self.carry, *self.drop],
            rename=self.rename,
            layout=None if adapter else self.layout,
            adapter=model.adapter if adapter else None,
        )


def planning_options(writer: HFWriter, planner: HFSavePlanner, weights: Weights) -> SaveOptions:
    """Returns the options with which the writer and the planner would plan a save."""
    checkpoint = writer.source._open_as_source() if writer.source else None
    items = [((key,), value) for key, value in weights.state_dict.items()]
    return with_planner_options(with_source(writer.options, checkpoint), planner, items)


@contextmanager
def unwrapping_errors() -> Iterator[None]:
    """Raises the first rank's error in place of DCP's, which `except Exception` does not catch."""
    try:
        yield
    except CheckpointException as failure:
        raise failure.failures[min(failure.failures)][0] from None
