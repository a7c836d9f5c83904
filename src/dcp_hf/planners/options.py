"""The arguments that both planners take."""

from collections.abc import Iterable

from dcp_hf.layouts import custom
from dcp_hf.layouts.megatron.traits import Traits


def check_options(model: object, layout: str | custom.Rules | None) -> None:
    custom.resolve(layout)
    if model is not None:
        Traits.of(model)


def globs(given: Iterable[str]) -> tuple[str, ...]:
    # Taken letter by letter, "head.*" would hold the glob "*".
    return (given,) if isinstance(given, str) else tuple(given)
