"""Reads a family's sizes and switches from `config.json`."""

from collections.abc import Callable, Mapping
from typing import Any

from dcp_hf.errors import Error

# The counts that get walked through, at many times what the largest models have.
_LIMITS = {"layers": 2_000, "mtp_layers": 2_000, "tower_layers": 2_000, "experts": 100_000}


class Sizes:
    """A family's sizes as attributes, each read when first used.

    `config` has the language model's settings, with the family's defaults. `whole` is the file.
    """

    def __init__(
        self, fields: "Mapping[str, Size]", config: Mapping[str, Any], whole: Mapping[str, Any]
    ) -> None:
        self.config, self.whole = config, whole
        self._fields = fields

    def __getattr__(self, name: str) -> int:
        if name not in self._fields:
            raise AttributeError(name)
        value = self._fields[name](self)
        if value > _LIMITS.get(name, value):
            raise Error(
                f"config.json gives {value:,} {name}, over the limit of {_LIMITS[name]:,}: "
                "restore the model's own config.json."
            )
        setattr(self, name, value)
        return value

    def listed(self, key: str) -> list[Any] | None:
        value = self.config.get(key)
        if value is not None and not isinstance(value, list):
            raise Error(
                f"config.json sets {key} to {value!r}, but it must be a list: correct the file."
            )
        return value


Size = Callable[[Sizes], int]
# Whether something holds of a layer.
LayerTest = Callable[[Sizes, int], bool]


def setting(
    *keys: str, default: Size | int | None = None, least: int = 1, within: str | None = None
) -> Size:
    """The size that `config.json` holds under the first of `keys` that is set.

    `within` names a part other than the language model, such as "vision_config".
    """

    def read(sizes: Sizes) -> int:
        config = sizes.whole.get(within) if within else sizes.config
        for key in keys:
            value = config.get(key) if isinstance(config, Mapping) else None
            if type(value) is int and least <= value < 2**63:
                return value
            if value is not None:
                raise Error(
                    f"config.json sets {key} to {value!r}, but it must be a whole number of at "
                    f"least {least}: correct the file."
                )
        if default is None:
            key = f"{within}.{keys[0]}" if within else keys[0]
            raise Error(f"config.json does not set {key}: restore the model's own config.json.")
        return default if isinstance(default, int) else default(sizes)

    return read


def switched(**roles: tuple[str, ...]) -> Callable[[Sizes], tuple[str, ...]]:
    """The roles of each keyword that `config.json` sets to true."""
    return lambda s: tuple(role for key in roles if s.config.get(key) for role in roles[key])


def by_layer(key: str, value: object, otherwise: LayerTest) -> LayerTest:
    """Whether the list `key` has `value` for a layer. Older files give a pattern in its place."""

    def test(sizes: Sizes, layer: int) -> bool:
        listed = sizes.listed(key) or ()
        return listed[layer] == value if layer < len(listed) else otherwise(sizes, layer)

    return test


def sliding(otherwise: LayerTest) -> LayerTest:
    return by_layer("layer_types", "sliding_attention", otherwise)


def always(sizes: Sizes, layer: int) -> bool:
    return True


def never(sizes: Sizes, layer: int) -> bool:
    return False
