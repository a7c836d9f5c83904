"""This module presents a source's stacks of experts as a matrix for each expert.

A save that stores each expert apart (see `SaveOptions.experts_apart`) is planned against this view
of the source, as if that had been published so.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from glob import escape

from dcp_hf.engine.derived import EditedCheckpoint, Edits
from dcp_hf.errors import Error
from dcp_hf.families import Architecture, architecture_of
from dcp_hf.families.contradictions import Contradictions
from dcp_hf.families.family import EXPERT_MLP
from dcp_hf.names import matches
from dcp_hf.pieces import Expr, Stored
from dcp_hf.planners.save.options import SaveOptions
from dcp_hf.quant.formats import stack_names
from dcp_hf.storage.checkpoint import Checkpoint

_EXPERT_NUMBER = re.compile(r"\.experts\.[0-9]+\.")


class _Unstacked(EditedCheckpoint):
    """An `_Unstacked` is `base` with `tensors`, each of which is all or a part of a stored one."""

    def __init__(self, base: Checkpoint, tensors: Mapping[str, Expr]) -> None:
        super().__init__(base, Edits(None, dict(tensors)), base.config)
        self.folder = base.folder
        self.cache_key = None if base.cache_key is None else ("unstacked", base.cache_key)

    @property
    def flat(self) -> bool:
        return self._unedited.flat

    def tensor_source(self, names: Sequence[str] = ()) -> Checkpoint:
        files = self._unedited.tensor_source([self._old_names[name] for name in names])
        return self if files is self._unedited else _Unstacked(files, self._exprs)

    def experts_of(self, globs: Sequence[str]) -> set[str]:
        """Returns globs for the experts that these globs match only by their stacks' names."""
        stacks = {old for old in stack_names(self._unedited.names) if matches(old, globs)}
        names = (n for n, old in self._old_names.items() if old in stacks and not matches(n, globs))
        return {_EXPERT_NUMBER.sub(".experts.*.", escape(name)) for name in names}


def with_experts(globs: Sequence[str], checkpoint: Checkpoint | None) -> Sequence[str]:
    """Returns the caller's globs, so that one which names a stack still covers its experts."""
    if not (globs and isinstance(checkpoint, _Unstacked)):
        return globs
    return (*globs, *sorted(checkpoint.experts_of(globs)))


def with_source(options: SaveOptions, checkpoint: Checkpoint | None) -> SaveOptions:
    """Returns the options with this source, whose experts are apart if the scheme needs that."""
    options = replace(options, checkpoint=checkpoint)
    if not (options.experts_apart and checkpoint and options.source):
        return options
    source = options.source
    stacks = [name for name in stack_names(source.names) if name not in source.quantized_weights]
    if not (stacks and (architecture := architecture_of(source))):
        return options
    checkpoint.prefetch_headers(checkpoint.names)
    tensors: dict[str, Expr] = {n: Stored(n, checkpoint.info(n).shape) for n in checkpoint.names}
    for stack in stacks:
        if not (experts := dict(_experts_in(architecture, stack))):
            return options
        if (shape := tensors.pop(stack).shape) != (implied := architecture.shape_of(stack)):
            reason = Contradictions(source).reason(stack, shape, implied or ())
            raise Error(
                f"{stack} is {shape}, but config.json implies {implied}{reason}: restore the "
                "checkpoint's own config.json, or fetch it again."
            )
        tensors |= experts
    return replace(options, checkpoint=_Unstacked(checkpoint, tensors))


def _experts_in(architecture: Architecture, stack: str) -> Iterator[tuple[str, Expr]]:
    """Yields the matrices of a stack by their own names, if loaders know any for them."""
    if (layer := architecture.place_of(stack)) is None:
        return
    for role in (role for role in EXPERT_MLP if role in architecture.family.roles):
        for expert in range(architecture.count_experts()):
            place = layer._replace(expert=expert)
            if architecture.name(role, place) == stack and (
                name := architecture.unstacked_name(role, place)
            ):
                yield name, architecture.tensor(role, place)
