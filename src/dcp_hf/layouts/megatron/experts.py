"""This module repeats the binding of one of a layer's experts for all the others."""

from collections.abc import Container

from dcp_hf.layouts.layout import Binding
from dcp_hf.layouts.megatron.rules import split_at_expert
from dcp_hf.pieces import Template


class ExpertBindings:
    """`ExpertBindings` derives an expert's binding from that of another in the same layer.

    It does so only where the checkpoint has both experts' tensors, under names that differ in
    nothing but the number. Experts that are stored in a stack are therefore bound one by one.
    """

    def __init__(self, stored: Container[str]) -> None:
        self._stored = stored
        # The keys and the stored names are given as what precedes the number and what follows it.
        self._known: dict[tuple[str, str], tuple[Binding, Template, list[tuple[str, str]]]] = {}

    def record(self, name: str, binding: Binding) -> None:
        """Keeps the binding of a global name, if it can serve for other experts."""
        before, number, after = split_at_expert(name)
        if not number:
            return
        names = list(dict.fromkeys(binding.expr.names()))
        parts = [stored.split(f".experts.{number}.") for stored in names]
        if all(len(each) == 2 for each in parts) and all(n in self._stored for n in names):
            around = [(f"{first}.experts.", f".{last}") for first, last in parts]
            self._known[before, after] = binding, Template(binding.expr, names), around

    def binding(self, name: str) -> Binding | None:
        """Returns the binding of a global name, if that follows from a recorded one."""
        if (found := self._find(name)) is None:
            return None
        (_, shift, padded), template, names = found
        return Binding(template.on(names), shift, padded)

    def sources(self, name: str) -> list[str] | None:
        """Returns the stored tensors that `binding` would mention."""
        if (found := self._find(name)) is None:
            return None
        _, _, names = found
        return names

    def _find(self, name: str) -> tuple[Binding, Template, list[str]] | None:
        """Returns the recorded binding with its template, and this expert's stored names."""
        before, number, after = split_at_expert(name)
        if not number or (known := self._known.get((before, after))) is None:
            return None
        (binding, template, around_number), names = known, []
        for first, last in around_number:
            if (stored := first + number + last) not in self._stored:
                return None
            names.append(stored)
        return binding, template, names
