"""This module knows how PEFT's `adapter_model.safetensors` names and lays out factors.

A linear layer has `<module>.lora_A.weight` [rank, in] and `<module>.lora_B.weight` [out, rank].
Experts are either such modules, or a stack with one pair for all of them: A [experts x rank, in]
and B [out, rank x experts]. A module's last adapted stack is stored under the module's own name,
and each stack before that under one more `.base_layer`. DoRA adds `<module>.lora_magnitude_vector`
[out] to a linear layer, and has nothing for a stack.

PEFT names modules as transformers holds them in memory, which is not always as they are on disk.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable
from functools import cached_property
from typing import NamedTuple

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error
from dcp_hf.families import architecture_of
from dcp_hf.layouts.transformers.classes import CandidateClasses
from dcp_hf.layouts.transformers.experts import moe_renamed
from dcp_hf.lora.expressions import Matrix
from dcp_hf.lora.wrappers import MAGNITUDE, PEFT_PREFIX
from dcp_hf.pieces import Expr, Shape, Stored, concat
from dcp_hf.requirements import unusable

# These are transformers' stacks in the order of their wrappers, each with the names that one
# expert's parts may have.
EXPERT_STACKS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}
# Llama 4's stacks are [in, out] and do not tell PEFT so, with the result that A and B trade places.
TRANSPOSED_EXPERTS = ".feed_forward.experts"
# This matches the file's tensors that have a row for each token.
PER_TOKEN = re.compile(r"\.(?:embed_tokens|lm_head|lm_head\.lora_B)\.weight$")

_EXPERT_PART = re.compile(r"(?P<experts>.*\.experts)\.(?P<number>[0-9]+)\.(?P<part>\w+)")
_NESTED = ".base_layer"
_TENSOR_SUFFIX = re.compile(r"\.(?:lora_[AB]\.weight|\w+)$")
_OUTER_PREFIXES = re.compile(r"^(?:base_model\.|thinker\.|model\.|language_model\.)*")


class InMemoryNames:
    """`InMemoryNames` gives the names that a checkpoint has once transformers has loaded it.

    It asks transformers itself only for a multimodal family whose tensors transformers moves.
    """

    def __init__(self, base: Catalog) -> None:
        self._base = base

    def __call__(self, name: str) -> str:
        """Returns the name in memory of a module or a tensor."""
        return moe_renamed(self.with_prefix(name))

    def with_prefix(self, name: str) -> str:
        """Returns the name with the outer prefixes that it has in memory, and no other change."""
        return self._by_canonical_name.get(canonical_name(name), name)

    @cached_property
    def _by_canonical_name(self) -> dict[str, str]:
        architecture = architecture_of(self._base)
        if not (architecture and architecture.family.irregular and architecture.family.towers):
            return {}
        if problem := unusable("transformers"):
            raise Error(
                f"PEFT names a {architecture.family.name} model's layers as transformers does in "
                f"memory, and not as on disk. {problem} Or save with merge_adapter=True."
            )
        classes = CandidateClasses(self._base)
        if not ((reference := classes.likeliest) and classes.is_whole(reference)):
            return {}
        by_source = {
            sources[0]: name
            for name in reference.tensors
            if len(sources := reference.sources(name)) == 1
        }
        tensors = {canonical_name(stored): name for stored, name in by_source.items()}
        # A tied head has the embedding's source, which the embedding's own name takes back here.
        tensors |= {canonical_name(name): name for name in reference.tensors}
        modules = {key.rpartition(".")[0]: name.rpartition(".")[0] for key, name in tensors.items()}
        return modules | tensors


def canonical_name(name: str) -> str:
    """Returns a form of the name that is the same on disk and in memory."""
    return _OUTER_PREFIXES.sub("", moe_renamed(name))


class ExpertPart(NamedTuple):
    """An `ExpertPart` is one linear layer of one expert, seen as part of transformers' stack."""

    # The name of the module that holds all experts.
    experts: str
    number: int
    # The name of the stack within that module.
    stack: str
    # The stack joins `parts` layers of each expert, and this is the one at `position`.
    position: int
    parts: int

    @classmethod
    def of(cls, module: str) -> "ExpertPart | None":
        """Returns the part that a module is, or None if it is not an expert's layer."""
        if match := _EXPERT_PART.fullmatch(module):
            experts, number, part = match["experts"], int(match["number"]), match["part"]
            for stack, namings in EXPERT_STACKS.items():
                for parts in namings:
                    if part in parts:
                        return cls(experts, number, stack, parts.index(part), len(parts))
        return None

    @property
    def stack_name(self) -> str:
        """The full name of the stack."""
        return f"{self.experts}.{self.stack}"


class StoredPair(NamedTuple):
    """A `StoredPair` is one A and one B in the file."""

    # The common start of their names.
    module: str
    # The parameter that they adapt, if it is not a linear layer's weight.
    parameter: str = ""
    # The number of matrices that share them.
    experts: int = 1

    @property
    def target(self) -> str:
        """The name that the config's targets and patterns are matched against."""
        module = self.module.removeprefix(PEFT_PREFIX)
        return f"{module.removesuffix(_NESTED)}.{self.parameter}" if self.parameter else module


class MatrixFactors(NamedTuple):
    """`MatrixFactors` holds the factors of one matrix, as expressions over the file's tensors."""

    # There are several if the file stores the matrix's parts apart.
    a: list[Expr]
    b: Expr
    pairs: list[StoredPair]

    @property
    def magnitude(self) -> Expr | None:
        """DoRA's magnitude as a matrix of one column, or None if the file has no place for it."""
        if any(pair.parameter for pair in self.pairs):
            return None
        rows = self.b.shape[0] // len(self.pairs)
        parts = [Stored(f"{pair.module}.{MAGNITUDE}", (rows,)) for pair in self.pairs]
        return concat([part.unflatten(0, (rows, 1)) for part in parts], 0)


class AdapterFile(ABC):
    """An `AdapterFile` finds the adapter's tensors for those of the base checkpoint."""

    @abstractmethod
    def module(self, name: str) -> str:
        """Returns the start of the file's names for a module of the base checkpoint."""

    @abstractmethod
    def tensor(self, name: str) -> str:
        """Returns the file's name for a copy of a tensor of the base checkpoint."""

    @abstractmethod
    def factors(self, matrix: Matrix, rank: int) -> MatrixFactors:
        """Returns the factors of a matrix of the base checkpoint."""

    def _linear_factors(self, name: str, shape: Shape, rank: int) -> MatrixFactors:
        module = self.module(name)
        a, b = stored_factors(module, shape, rank)
        return MatrixFactors([a], b, [StoredPair(module)])


class FileToSave(AdapterFile):
    """A `FileToSave` stacks experts exactly where the base checkpoint does.

    `adapted` has to include both stacks of a module, if both have factors.
    """

    def __init__(self, base: Catalog, adapted: Iterable[Matrix]) -> None:
        self._in_memory = InMemoryNames(base)
        self._stacks = {matrix.stored.name for matrix in adapted if matrix.expert is not None}

    def module(self, name: str) -> str:
        return PEFT_PREFIX + self._in_memory.with_prefix(name)

    def tensor(self, name: str) -> str:
        return PEFT_PREFIX + self._in_memory(name)

    def factors(self, matrix: Matrix, rank: int) -> MatrixFactors:
        module, _, parameter = matrix.stored.name.rpartition(".")
        if matrix.expert is None:
            return self._linear_factors(module, matrix.shape, rank)
        nested = parameter != "down_proj" and f"{module}.down_proj" in self._stacks
        pair = StoredPair(self.module(module) + _NESTED * nested, parameter, matrix.stored.shape[0])
        return _stacked_factors(pair, matrix.expert, matrix.shape, rank)


class FileToLoad(AdapterFile):
    """A `FileToLoad` may stack experts that the base checkpoint has apart, or the reverse.

    `base` has the names of the base model's tensors, and `experts` is the number in one layer.
    """

    def __init__(self, catalog: Catalog, base: Container[str], experts: int = 0) -> None:
        self.catalog, self._base, self._experts = catalog, base, experts

    def module(self, name: str) -> str:
        return self._modules.get(canonical_name(name), PEFT_PREFIX + name)

    def tensor(self, name: str) -> str:
        module, _, parameter = name.rpartition(".")
        return f"{self.module(module)}.{parameter}"

    def factors(self, matrix: Matrix, rank: int) -> MatrixFactors:
        if matrix.expert is not None:
            return self._factors_in_base_stack(matrix, matrix.expert, rank)
        module, (height, width) = matrix.stored.name.rpartition(".")[0], matrix.shape
        part = ExpertPart.of(module)
        if part and (stack := self._find_stack(part.experts, (part.parts * height, width))):
            pair = StoredPair(stack, part.stack, self._experts)
            whole = _stacked_factors(pair, part.number, (part.parts * height, width), rank)
            return whole._replace(b=whole.b.narrow(0, part.position * height, height))
        return self._linear_factors(module, matrix.shape, rank)

    def gate_precedes_up(self, experts: str) -> bool:
        """Returns whether each expert's gate comes before its up. In gpt-oss they alternate."""
        return f"{experts}.gate_up_proj_bias" not in self._base

    def sizes(self, module: str) -> Shape | None:
        """Returns a module's outputs, rank and inputs, or None unless the file has both factors."""
        names = [f"{module}.lora_{factor}.weight" for factor in "AB"]
        if not all(name in self.catalog.names for name in names):
            return None
        a, b = (self.catalog.info(name).shape for name in names)
        return (b[0], *a) if len(a) == len(b) == 2 else None

    def _factors_in_base_stack(self, matrix: Matrix, expert: int, rank: int) -> MatrixFactors:
        """Returns the factors of an expert that the base checkpoint holds in a stack."""
        module, _, parameter = matrix.stored.name.rpartition(".")
        count, (height, width) = matrix.stored.shape[0], matrix.shape
        if stack := self._find_stack(module, matrix.shape):
            return _stacked_factors(StoredPair(stack, parameter, count), expert, matrix.shape, rank)
        namings = (
            [f"{module}.{expert}.{part}" for part in parts]
            for parts in EXPERT_STACKS.get(parameter, ())
        )
        names = next((names for names in namings if self.sizes(self.module(names[0]))), None)
        if names is None or not self.gate_precedes_up(module):
            # The file has nothing that fits, so these names are only for the report of that.
            pair = StoredPair(f"{self.module(module)}.{parameter}", parameter, count)
            return _stacked_factors(pair, expert, matrix.shape, rank)
        parts = [self._linear_factors(name, (height // len(names), width), rank) for name in names]
        b = concat([part.b for part in parts], 0)
        return MatrixFactors([part.a[0] for part in parts], b, [part.pairs[0] for part in parts])

    def _find_stack(self, experts: str, shape: Shape) -> str | None:
        """Finds a stack by its shape, since gate and up together never have the shape of down."""
        sides = shape[::-1] if TRANSPOSED_EXPERTS in experts else shape
        for module in (self.module(experts), self.module(experts + _NESTED)):
            if (sizes := self.sizes(module)) and (sizes[0], sizes[2]) == sides:
                return module
        return None

    @cached_property
    def _modules(self) -> dict[str, str]:
        modules = (_TENSOR_SUFFIX.sub("", name) for name in self.catalog.names)
        return {canonical_name(module): module for module in modules}


def stored_factors(module: str, shape: Shape, rank: int) -> tuple[Stored, Stored]:
    """Returns the file's A and B for a linear layer whose weight has `shape`."""
    return (
        Stored(f"{module}.lora_A.weight", (rank, shape[1])),
        Stored(f"{module}.lora_B.weight", (shape[0], rank)),
    )


def _stacked_factors(pair: StoredPair, expert: int, shape: Shape, rank: int) -> MatrixFactors:
    """Returns one expert's slices of a pair that all experts share."""
    transposed = TRANSPOSED_EXPERTS in pair.module
    sides = shape[::-1] if transposed else shape
    all_a, all_b = stored_factors(pair.module, sides, pair.experts * rank)
    a = all_a.unflatten(0, (pair.experts, rank)).select(0, expert)
    b = all_b.unflatten(1, (rank, pair.experts)).select(2, expert)
    if transposed:
        a, b = b.transpose(0, 1), a.transpose(0, 1)
    return MatrixFactors([a], b, [pair])
