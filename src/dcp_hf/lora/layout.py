"""An adapter's shards on one rank, each bound to tensors of PEFT's file."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from dcp_hf.layouts.layout import Binding, Layout
from dcp_hf.lora.factors import Held
from dcp_hf.lora.live import Settings
from dcp_hf.tensors.local import LocalTensor, Shard


class Entry(NamedTuple):
    """A layer that has factors in the file."""

    # What the config's targets and patterns are matched against.
    target: str
    # Whether that is a parameter, and not a module.
    parameter: bool
    # None for a stack whose number of experts is not known.
    rank: int | None
    settings: Settings | None


class AdapterLayout(Layout):
    """A name may have several bindings. All are written, and to be read they must be equal."""

    complete = True

    def __init__(self) -> None:
        self.bindings: dict[str, list[Binding]] = {}
        # Each with the name of its A in the file, and the rows that the model implies for that.
        self.entries: dict[Entry, tuple[str, int]] = {}
        # The modules of which the adapter has a whole copy.
        self.copies: set[str] = set()
        self._shards: dict[LocalTensor, dict[Shard, None]] = {}

    def bind(self, name: str) -> Binding | None:
        return self.bindings[name][0]

    def add(self, held: Iterable[Held], bindings: Iterable[Binding]) -> None:
        """The bindings are further ones for a name that has some."""
        for name in self._hold(held):
            self.bindings.setdefault(name, []).extend(bindings := list(bindings))

    def add_whole(self, held: Held, binding: Binding) -> None:
        """For a tensor that has one binding, however many shards it has."""
        (name,) = self._hold([held])
        self.bindings[name] = [binding]

    @property
    def local_tensors(self) -> list[LocalTensor]:
        return [replace(target, shards=list(shards)) for target, shards in self._shards.items()]

    def _hold(self, held: Iterable[Held]) -> set[str]:
        names = set()
        for target, shard, _ in held:
            self._shards.setdefault(target, {})[shard] = None
            names.add(str(shard.name))
        return names
