"""This module describes, as expressions, what `from_pretrained` would load into one model class."""

import copy
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property, lru_cache, partial
from itertools import chain
from typing import Any

import torch

from dcp_hf.catalog import Catalog, TensorInfo
from dcp_hf.errors import Error
from dcp_hf.layouts.transformers.initial import Attribute, initial_values
from dcp_hf.layouts.transformers.renaming import Group, conversion_groups
from dcp_hf.layouts.transformers.text_models import text_model_renamings
from dcp_hf.layouts.transformers.tracing import Traced
from dcp_hf.pieces import Expr, Stored, Template

_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")
# These operations do the same in every layer, whatever its name and its config.
_JOINING = {"MergeModulelist", "Concatenate"}


class ReferenceModel:
    """A `ReferenceModel` supplies transformers' own renamings, fusions and ties for one class.

    `model` is an instance of that class on the meta device, so it has names and shapes but no data.
    """

    def __init__(self, catalog: Catalog, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        self._catalog, self.model = catalog, model
        self.tensors: dict[str, torch.Tensor] = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._converters = [
            transform for transform in transforms if isinstance(transform, WeightConverter)
        ]
        self._renamings = [
            transform for transform in transforms if not isinstance(transform, WeightConverter)
        ]
        self._converted: dict[str, dict[str, Expr]] = {}
        self._templates: dict[Hashable, Template] = {}

        self._ties: defaultdict[str, list[str]] = defaultdict(list)
        self._tied_to: dict[str, str] = model.get_expanded_tied_weights_keys(all_submodels=True)
        # T5 ties its head whatever config.json says, and unties it for a file that has another.
        if self._tied_to and catalog.config.get("tie_word_embeddings") is False:
            forced = model.config.model_type == catalog.config.get("model_type")
            if forced and getattr(model.config, "tie_word_embeddings", False):
                self._tied_to.pop("lm_head.weight", None)
        for name, root in self._tied_to.items():
            self._ties[root].append(name)

    @property
    def label(self) -> str:
        """The name of the model's class."""
        return type(self.model).__name__

    @cached_property
    def renamed(self) -> set[str]:
        """The stored names that the model loads into tensors with other names."""
        return self.loaded - self.tensors.keys()

    @cached_property
    def loaded(self) -> set[str]:
        """The stored names that the model loads."""
        return {stored for group in self._groups.values() for stored in _members(group)}

    @cached_property
    def converted(self) -> set[str]:
        """The stored names that go through a conversion, and not only a renaming."""
        return {
            name for group in self._groups.values() if _pattern(group) for name in _members(group)
        }

    @property
    def config_class(self) -> type:
        return type(self.model.config)

    def parameter_names(self) -> set[str]:
        """Returns the names in `tensors` that are not those of buffers."""
        return {name for name, _ in self.model.named_parameters(remove_duplicate=False)}

    def count_extra(self, names: Iterable[str]) -> int:
        """Returns how many tensors the model has besides `names` and its tied tensors."""
        return len(self.tensors.keys() - self._tied_to.keys() - set(names))

    def saved(self) -> dict[str, TensorInfo]:
        """Returns the shape and dtype of each tensor that `save_pretrained` would store."""
        from transformers.core_model_loading import revert_weight_conversion

        omitted = {*self._tied_to, *(self.model._keys_to_ignore_on_save or ())}
        kept = {name: tensor for name, tensor in self.tensors.items() if name not in omitted}
        stored = revert_weight_conversion(self.model, kept)
        return {name: TensorInfo(tuple(value.shape), value.dtype) for name, value in stored.items()}

    def keeps_in_fp32(self, name: str, dtype: torch.dtype) -> bool:
        """Returns whether `from_pretrained(dtype=dtype)` leaves the model's tensor in fp32."""
        always, in_half = (
            self.model._keep_in_fp32_modules_strict,
            self.model._keep_in_fp32_modules,
        )
        modules = [*always, *(in_half if dtype == torch.float16 else ())]
        return _matches_any((module.replace("*", ".*") for module in modules), name)

    def has(self, name: str) -> bool:
        return name in self.tensors

    def sources(self, name: str) -> list[str]:
        """Returns the stored names behind one of the model's tensors. It reads no header."""
        provided = self._provided_name(name)
        return _members(self._groups[self._group_keys[provided]]) if provided else []

    def expr(self, name: str) -> Expr | None:
        """Returns one of the model's tensors in terms of stored ones, or None if none is stored."""
        provided = self._provided_name(name)
        if provided is None:
            return None
        group_key = self._group_keys[provided]
        if group_key not in self._converted:
            self._converted[group_key] = self._convert(group_key)
        return self._converted[group_key].get(provided)

    def keeps(self, stored: str) -> bool:
        """Returns whether a model tensor with this name, if any, is the stored one unchanged."""
        return stored not in self._group_keys or self._groups.get(stored) == {None: [stored]}

    def rearrangements(self, name: str) -> set[str]:
        """Returns the operations of a tensor's conversion that do more than join stored tensors."""
        provided = self._provided_name(name)
        group = self._groups[self._group_keys[provided]] if provided else {None: []}
        operations = self._converter(group).operations if _pattern(group) else ()
        return {type(operation).__name__ for operation in operations} - _JOINING

    def is_tied(self, name: str) -> bool:
        return name in self._tied_to or name in self._ties

    def ignores(self, stored: str) -> bool:
        return self.ignored_by(stored) is not None

    def ignored_by(self, stored: str) -> str | None:
        """Returns the pattern, if any, by which the class leaves a stored tensor unread."""
        patterns = sorted(self.model._keys_to_ignore_on_load_unexpected or ())
        return next((pattern for pattern in patterns if re.search(pattern, stored)), None)

    def rebuilds(self, name: str) -> bool:
        """Returns whether the class expects checkpoints to omit this tensor."""
        return _matches_any(self.model._keys_to_ignore_on_load_missing, name)

    def rebuilt(self, name: str) -> torch.Tensor | None:
        """Returns the value that `from_pretrained` gives a tensor that checkpoints may omit."""
        if not (self.has(name) and self.rebuilds(name)):
            return None
        module, _, leaf = self._tied_to.get(name, name).rpartition(".")
        attribute = Attribute(self.model.get_submodule(module), leaf)
        return initial_values(self.model, [attribute]).get(attribute)

    def stacks_plainly(self, stored: str) -> bool:
        """Returns whether a stored stack of experts is [expert, out, in], with gate before up."""
        if not (self.has(stored) and self.keeps(stored)):
            return False
        module = self.model.get_submodule(stored.rpartition(".")[0])
        halves = getattr(module, "is_concatenated", False)
        return bool(halves) and not getattr(module, "is_transposed", True)

    @cached_property
    def _groups(self) -> dict[str, Group]:
        """The stored tensors of each conversion, by the model's name for its first output."""
        rules = (self._converters, self.model.base_model_prefix, self.tensors)
        groups = conversion_groups(self._catalog.names, self._renamings, *rules)
        if unwrapping := text_model_renamings(self._catalog, self.model, groups):
            return conversion_groups(self._catalog.names, [*unwrapping, *self._renamings], *rules)
        return groups

    @cached_property
    def _group_keys(self) -> dict[str, str]:
        """The key in `_groups` of the conversion that yields each of the model's tensors."""
        keys = {name: name for name in self._groups}
        for name, group in self._groups.items():
            targets = self._converter(group).target_patterns if _pattern(group) else []
            for target in targets[1:]:
                keys.setdefault(name.replace(targets[0], target), name)
        return keys

    def _provided_name(self, name: str) -> str | None:
        """Returns `name` if the checkpoint provides it, or else a provided name tied to it."""
        root = self._tied_to.get(name, name)
        candidates = (name, root, *self._ties.get(root, ()))
        return next((other for other in candidates if other in self._group_keys), None)

    def _converter(self, group: Group) -> Any:
        """Returns the group's converter. Of several that match, transformers uses the last."""
        return next(c for c in reversed(self._converters) if _pattern(group) in c.source_patterns)

    def _convert(self, group_key: str) -> dict[str, Expr]:
        """Returns an expression for each output of one conversion."""
        group = self._groups[group_key]
        names = _members(group)
        if len(names) > 1 and not all(group):
            raise Error(
                f"{names[0]} and {names[1]} both stand for {group_key}: remove the stale one "
                "from the checkpoint."
            )
        if None in group:
            return {group_key: Stored(names[0], self._catalog.info(names[0]).shape)}

        converter = self._converter(group)
        for members in group.values():
            _check_numbering(members)
        operations = [type(operation).__name__ for operation in converter.operations]
        if operations[0] != "MergeModulelist" or not _JOINING.issuperset(operations):
            return self._trace(group_key)

        # Layers whose experts have the same number and shapes share one trace.
        forms = [(p, len(each), self._catalog.info(each[0])) for p, each in group.items()]
        if (key := (id(converter), *forms)) not in self._templates:
            exprs = self._trace(group_key)
            if exprs.keys() != {group_key}:
                return exprs
            self._templates[key] = Template(exprs[group_key], names)
        return {group_key: self._templates[key].on(names)}

    def _trace(self, group_key: str) -> dict[str, Expr]:
        """Runs a group's converter on its stored tensors."""
        group = self._groups[group_key]
        converter = copy.copy(self._converter(group))
        converter.collected_tensors, converter.layer_targets = defaultdict(list), defaultdict(set)
        # Experts share a shape, so only the first one's header is read. The planner checks those
        # that this rank goes on to use.
        alike = type(converter.operations[0]).__name__ == "MergeModulelist"
        for pattern, members in group.items():
            for stored in members:
                shape, dtype = self._catalog.info(members[0] if alike else stored)
                traced = partial(Traced.of, Stored(stored, shape), dtype)
                converter.add_tensor(group_key, stored, pattern, traced)
        try:
            with torch.inference_mode(False):
                outputs = converter.convert(group_key, model=self.model, config=self.model.config)
            exprs = {n: (t[0] if isinstance(t, list) else t).expr for n, t in outputs.items()}
        except Exception as cause:
            raise Error(
                f"transformers' conversion of {_members(group)[0]} into {group_key} cannot be "
                f"followed ({cause}). If the checkpoint is whole, load this model with "
                "from_pretrained."
            ) from None
        if (axes := self._undecided_axes(group_key)) and self._neighbor_is_transposed(group_key):
            return {name: expr.transpose(*axes) for name, expr in exprs.items()}
        return exprs

    def _guessed_axes(self, name: str) -> tuple[int, int] | None:
        """Returns the axes that transformers swaps if the stored shape is not the parameter's."""
        group = self._groups[name]
        operations = self._converter(group).operations if _pattern(group) else ()
        guesses = ((op.dim0, op.dim1) for op in operations if getattr(op, "check_dims", False))
        return next(guesses, None)

    def _undecided_axes(self, name: str) -> tuple[int, int] | None:
        """Returns those axes if their sizes are equal, so that the shape cannot decide."""
        axes, shape = self._guessed_axes(name), self.tensors[name].shape
        return axes if axes and shape[axes[0]] == shape[axes[1]] else None

    def _neighbor_is_transposed(self, name: str) -> bool:
        """Returns whether the other stack of experts in the same module is stored transposed.

        A square stack is stored in the same orientation as its neighbor.
        """
        module = name.rpartition(".")[0]
        for other, group in self._groups.items():
            beside = other.rpartition(".")[0] == module
            if beside and self._guessed_axes(other) and not self._undecided_axes(other):
                return self._catalog.info(_members(group)[0]).shape != self.tensors[other].shape
        raise Error(
            f"{name} is square, and nothing tells whether the checkpoint holds it transposed. If "
            'it does not, load with HFLoadPlanner(layout="plain").'
        )


def _members(group: Group) -> list[str]:
    return list(chain.from_iterable(group.values()))


def _pattern(group: Group) -> str | None:
    """Returns the pattern that the group's first stored tensor has matched, if any."""
    return next(iter(group))


def _check_numbering(members: list[str]) -> None:
    """Raises on a gap in the experts' numbers, which would shift them in transformers' stack."""
    before, _, after = members[0].rpartition(".0.")
    if len(members) < 2 or members == [f"{before}.{n}.{after}" for n in _numerals(len(members))]:
        return
    numbers = [[int(number) for number in _NUMBER.findall(member)] for member in members]
    for column in zip(*numbers, strict=False):
        if len(set(column)) == len(members) and column != tuple(range(len(members))):
            raise Error(
                f"The checkpoint's tensors {members[0]} to {members[-1]} are not numbered from 0 "
                "without a gap: it is incomplete; fetch it again."
            )


@lru_cache(maxsize=4)
def _numerals(count: int) -> list[str]:
    return list(map(str, range(count)))


def _matches_any(patterns: Iterable[str] | None, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())
