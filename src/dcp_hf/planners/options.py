"""The arguments that both planners take."""

from collections.abc import Iterable

from dcp_hf.errors import Error
from dcp_hf.layouts.detect import LAYOUTS
from dcp_hf.layouts.megatron.traits import Traits


def check_options(model: object, layout: str | None) -> None:
    if layout is not None and layout not in LAYOUTS:
        raise Error(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}.")
    if model is not None:
        Traits.of(model)


def globs(given: Iterable[str]) -> tuple[str, ...]:
    # Taken letter by letter, "head.*" would hold the glob "*".
    return (given,) if isinstance(given, str) else tuple(given)
