"""One rank's load: which pieces of which stored tensors fill which local memory."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from dcp_hf.layouts.layout import Layout
from dcp_hf.pieces import Expr
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors


class Tie(NamedTuple):
    """Two stored tensors of which this rank holds `rows` as one, so that they must be equal."""

    first: Expr
    second: Expr
    rows: range
    # What to say if they differ, unless they are tied weights.
    cause: str = ""


class ModelPart(NamedTuple):
    """One model's share of a state dict: its names on this rank, and the tensors they use."""

    layout: Layout
    names: set[str]
    used: set[str]


@dataclass
class LocalLoadPlan:
    copies: list[Copy] = field(default_factory=list)
    missing: set[str] = field(default_factory=set)
    inexact: set[str] = field(default_factory=set)
    ties: list[Tie] = field(default_factory=list)
    parts: list[ModelPart] = field(default_factory=list)
    # The names of all of the checkpoint's tensors.
    stored: Collection[str] = ()
    # Whether the state dict is known to have all that the model has of each of its layers.
    whole_layers: bool = False

    @property
    def used(self) -> set[str]:
        """The stored tensors behind this rank's names, even where its shard of one is empty."""
        return {name for part in self.parts for name in part.used}


class LocalLoad(NamedTuple):
    """A `LocalLoad` is a plan together with the tensors that its copies fill."""

    plan: LocalLoadPlan
    tensors: LocalTensors
