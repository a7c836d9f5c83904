"""This module has the options of a `torch_dist` checkpoint. Parallel sizes are not among them."""

from dataclasses import dataclass

from dcp_hf.errors import Error
from dcp_hf.layouts.options import Options, option

TRANSFORMER_ENGINE = "transformer_engine"
PLAIN, CENTRED = "plain", "zero-centred"
# These are the values of `RowOrder.indexer_rope` for each value of the option.
INDEXER_ORDERS = {"last": (False, True), "first": (True, False), "first-interleaved": (True, True)}
# The key of the common state under which a conversion records `norms` and `indexer_rope`.
RECORD = "dcp_hf"


@dataclass(frozen=True)
class DistOptions(Options):
    """A `DistOptions` describes the Megatron model, as far as the keys and values depend on it."""

    transformer_impl: str = option(
        TRANSFORMER_ENGINE, f"the layer spec that will load it: {TRANSFORMER_ENGINE} or local"
    )
    non_homogeneous_layers: bool = option(
        False, "put each layer's number in its keys, even if all layers are alike"
    )
    norms: str | None = option(None, f"how the Megatron model holds them: {PLAIN} or {CENTRED}")
    indexer_rope: str | None = option(
        None, f"where its indexer has the rotary rows: {', '.join(INDEXER_ORDERS)}"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        allowed: dict[str, tuple[object, ...]] = {
            "transformer_impl": (TRANSFORMER_ENGINE, "local"),
            "norms": (PLAIN, CENTRED, None),
            "indexer_rope": (*INDEXER_ORDERS, None),
        }
        for name, choices in allowed.items():
            if (value := getattr(self, name)) not in choices:
                named = " or ".join(repr(each) for each in choices if each is not None)
                raise Error(f"{name} must be {named}, not {value!r}.")
