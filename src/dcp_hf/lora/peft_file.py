"""How `adapter_model.safetensors` spells the factors of a matrix.

A linear layer has `<module>.lora_A.weight` [rank, in] and `<module>.lora_B.weight` [out, rank].
Experts are such modules, or else a stack has one pair for all: A [experts x rank, in] and
B [out, rank x experts]. A module's last adapted stack is under its own name, and each one before
that under one more `.base_layer`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable
from functools import cached_property
from typing import NamedTuple

from dcp_hf.catalog import Catalog
from dcp_hf.lora.in_memory import InMemory, bare
from dcp_hf.lora.names import PREFIX
from dcp_hf.lora.rows import Matrix
from dcp_hf.pieces import Expr, Shape, Stored, concat

# transformers' stacks in the order of their wrappers, with the names of one expert's parts.
STACKS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}
_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<number>[0-9]+)\.(?P<part>\w+)")
_NESTED = ".base_layer"
# Llama 4's stacks are [in, out] and do not tell PEFT so, which then has A and B change places.
TURNED = ".feed_forward.experts"
# The tensors that have a row for each token.
BY_TOKEN = re.compile(r"\.(?:embed_tokens|lm_head|lm_head\.lora_B)\.weight$")
_OWN = re.compile(r"\.(?:lora_[AB]\.weight|\w+)$")


class Part(NamedTuple):
    """One expert's linear layer, as `at` of the `parts` that make up a stack of transformers'."""

    experts: str
    number: int
    stack: str
    at: int
    parts: int

    @classmethod
    def of(cls, module: str) -> "Part | None":
        if match := _EXPERT.fullmatch(module):
            for stack, spellings in STACKS.items():
                for parts in spellings:
                    if match["part"] in parts:
                        at = parts.index(match["part"])
                        return cls(match["experts"], int(match["number"]), stack, at, len(parts))
        return None


class Source(NamedTuple):
    """A pair of factors in the file."""

    # What their names start with.
    module: str
    # The parameter that they adapt, if it is not a linear layer's weight.
    parameter: str = ""
    # How many matrices share them.
    experts: int = 1

    @property
    def target(self) -> str:
        """What the config's targets and patterns are matched against."""
        module = self.module.removeprefix(PREFIX)
        return f"{module.removesuffix(_NESTED)}.{self.parameter}" if self.parameter else module


class Pair(NamedTuple):
    """One matrix's factors. It has several A where the file has its parts apart."""

    a: list[Expr]
    b: Expr
    sources: list[Source]


class Spelling(ABC):
    @abstractmethod
    def module(self, name: str) -> str:
        """What the file's names for a module of the base checkpoint start with."""

    @abstractmethod
    def pair(self, matrix: Matrix, rank: int) -> Pair: ...

    @abstractmethod
    def tensor(self, name: str) -> str:
        """The file's name for a copy of a tensor of the base checkpoint."""

    def _linear(self, name: str, shape: Shape, rank: int) -> Pair:
        module = self.module(name)
        a, b = factors(module, shape, rank)
        return Pair([a], b, [Source(module)])


class NewFile(Spelling):
    """Follows the base checkpoint. `adapted` has both stacks of a module, if both are."""

    def __init__(self, base: Catalog, adapted: Iterable[Matrix]) -> None:
        self._in_memory = InMemory(base)
        self._stacks = {matrix.stored.name for matrix in adapted if matrix.expert is not None}

    def module(self, name: str) -> str:
        return PREFIX + self._in_memory.moved(name)

    def tensor(self, name: str) -> str:
        return PREFIX + self._in_memory(name)

    def pair(self, matrix: Matrix, rank: int) -> Pair:
        module, _, own = matrix.stored.name.rpartition(".")
        if matrix.expert is None:
            return self._linear(module, matrix.shape, rank)
        inner = own != "down_proj" and f"{module}.down_proj" in self._stacks
        source = Source(self.module(module) + _NESTED * inner, own, matrix.stored.shape[0])
        return _stacked(source, matrix.expert, matrix.shape, rank)


class OldFile(Spelling):
    """PEFT names modules as transformers holds them in memory, which is not always as on disk.

    So its experts may be stacked where the base checkpoint's are apart, and the other way round.
    `base` has the names of the base model's tensors, and `experts` is their number in a layer.
    """

    def __init__(self, catalog: Catalog, base: Container[str], experts: int = 0) -> None:
        self.catalog, self._base, self._experts = catalog, base, experts

    def in_halves(self, experts: str) -> bool:
        """Whether each expert's gate comes before its up. In gpt-oss's stack they alternate."""
        return f"{experts}.gate_up_proj_bias" not in self._base

    def module(self, name: str) -> str:
        return self._modules.get(bare(name), PREFIX + name)

    def tensor(self, name: str) -> str:
        module, _, own = name.rpartition(".")
        return f"{self.module(module)}.{own}"

    def pair(self, matrix: Matrix, rank: int) -> Pair:
        (module, _, own), (height, width) = matrix.stored.name.rpartition("."), matrix.shape
        if matrix.expert is not None:
            if found := self._stack(module, matrix.shape):
                source = Source(found, own, matrix.stored.shape[0])
                return _stacked(source, matrix.expert, matrix.shape, rank)
            spellings = [[f"{module}.{matrix.expert}.{p}" for p in s] for s in STACKS.get(own, ())]
            names = next((s for s in spellings if self.shape(self.module(s[0]))), None)
            if names is None or not self.in_halves(module):
                source = Source(f"{self.module(module)}.{own}", own, matrix.stored.shape[0])
                return _stacked(source, matrix.expert, matrix.shape, rank)
            parts = [self._linear(name, (height // len(names), width), rank) for name in names]
            b = concat([each.b for each in parts], 0)
            return Pair([each.a[0] for each in parts], b, [each.sources[0] for each in parts])
        part = Part.of(module)
        if part and (found := self._stack(part.experts, shape := (part.parts * height, width))):
            whole = _stacked(Source(found, part.stack, self._experts), part.number, shape, rank)
            return whole._replace(b=whole.b.narrow(0, part.at * height, height))
        return self._linear(module, matrix.shape, rank)

    def shape(self, module: str) -> Shape | None:
        """Outputs, rank and inputs; None unless it has both factors."""
        names = [f"{module}.lora_{factor}.weight" for factor in "AB"]
        if not all(name in self.catalog.names for name in names):
            return None
        a, b = (self.catalog.info(name).shape for name in names)
        return (b[0], *a) if len(a) == len(b) == 2 else None

    def _stack(self, experts: str, shape: Shape) -> str | None:
        """By its shape, since gate and up together never have that of down."""
        for each in (self.module(experts), self.module(experts + _NESTED)):
            sides = shape[::-1] if TURNED in experts else shape
            if (found := self.shape(each)) and (found[0], found[2]) == sides:
                return each
        return None

    @cached_property
    def _modules(self) -> dict[str, str]:
        modules = (_OWN.sub("", name) for name in self.catalog.names)
        return {bare(module): module for module in modules}


def factors(module: str, shape: Shape, rank: int) -> tuple[Stored, Stored]:
    return (
        Stored(f"{module}.lora_A.weight", (rank, shape[1])),
        Stored(f"{module}.lora_B.weight", (shape[0], rank)),
    )


def _stacked(source: Source, expert: int, shape: Shape, rank: int) -> Pair:
    turned = TURNED in source.module
    all_a, all_b = factors(source.module, shape[::-1] if turned else shape, source.experts * rank)
    a = all_a.unflatten(0, (source.experts, rank)).select(0, expert)
    b = all_b.unflatten(1, (rank, source.experts)).select(2, expert)
    if turned:
        a, b = b.transpose(0, 1), a.transpose(0, 1)
    return Pair([a], b, [source])
