"""This module has the type that gathers all that concerns one mechanism's settings."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from dcp_hf.layouts.megatron.settings.translation import Translation

Values = Mapping[str, Any]
Fields = dict[str, Any]


class Mechanism(NamedTuple):
    """A `Mechanism` translates, reads and compares the settings of one kind of module."""

    # A family has the mechanism if it has this role.
    role: str
    # The paths at which a layer may have the module, and an attribute that only such a module has.
    paths: tuple[str, ...]
    attribute: str
    # The fields of `TransformerConfig` that are compared where there is only a config.
    fields: tuple[str, ...]
    # Adds the mechanism's settings to a translation.
    translate: Callable[["Translation"], None]
    # Returns the settings of one pipeline stage, given its modules and its model.
    read: Callable[[Sequence[Any], Any], Fields]
    # These two are as in a `Component`. The form is empty for a model without the mechanism.
    canonical: Callable[[Values], Fields]
    proposals: Callable[[Values, "Translation"], Iterator[Fields]] = lambda form, model: iter(())
    # Describes what the stock module cannot compute of a translated config.
    lacking: Callable[["Translation"], Iterable[str]] = lambda model: ()

    def modules(self, layers: Sequence[Any]) -> Iterator[Any]:
        """Yields the mechanism's modules within a model's layers."""
        for layer, path in product(layers, self.paths):
            module = reduce(
                lambda parent, name: getattr(parent, name, None), path.split("."), layer
            )
            if getattr(module, self.attribute, None) is not None:
                yield module


def common(values: Iterable[Any]) -> Any:
    """Returns the value that all modules share, or else a tuple, which no config can match."""
    distinct = tuple(dict.fromkeys(values))
    return distinct[0] if len(distinct) == 1 else distinct
