"""Reads a family's sizes and switches from `config.json`."""

from collections.abc import Callable

from dcp_hf.model_config import Sizes

# Whether something holds of a layer.
LayerTest = Callable[[Sizes, int], bool]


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
