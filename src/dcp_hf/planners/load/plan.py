"""This module defines the plan of one rank's load."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from dcp_hf.layouts.layout import Layout
from dcp_hf.pieces import Expr
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors


class Tie(NamedTuple):
    """A `Tie` is two stored tensors that this rank holds as one, so their `rows` must be equal."""

    first: Expr
    second: Expr
    rows: range
    # The error's heading if they differ. Empty for tied weights, which have the usual one.
    cause: str = ""


class ModelPart(NamedTuple):
    """A `ModelPart` is one model in a state dict: its names, and the stored tensors they use."""

    layout: Layout
    names: set[str]
    used: set[str]


@dataclass
class LocalLoadPlan:
    """A `LocalLoadPlan` says which windows of which stored tensors fill this rank's memory."""

    copies: list[Copy] = field(default_factory=list)
    # The names that the checkpoint lacks, and that were allowed to be missing.
    missing: set[str] = field(default_factory=set)
    # The stored tensors whose values are rounded or decoded on the way.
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
        return set[str]().union(*(part.used for part in self.parts))


class LocalLoad(NamedTuple):
    """A `LocalLoad` is a plan together with the tensors that its copies fill."""

    plan: LocalLoadPlan
    tensors: LocalTensors
