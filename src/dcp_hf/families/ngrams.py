"""This module declares the hashed n-gram embeddings that Qwen4 adds before some of its layers.

Each hash head has a prime number of rows in the layer's one table. The primes follow each other
from `ngram_vocab_size_base` on, through all such layers, so no two tables have the same size.
"""

import math
from functools import lru_cache
from itertools import compress, islice

from dcp_hf.errors import Error
from dcp_hf.families.building_blocks import norm
from dcp_hf.families.family import RoleKind, Weight
from dcp_hf.model_config import Size, Sizes, setting
from dcp_hf.pieces import Shape

_PLE = "{block}ple."
_HASH = _PLE + "ple_embedding."
_TABLE = _HASH + "ngram_embedding."


def _bounded(key: str, default: int, most: int, least: int = 1) -> Size:
    """Declares a size that planning loops over, so that a damaged config must not make it huge."""
    read = setting(key, default=default, least=least, nullable=False)

    def checked(sizes: Sizes) -> int:
        if (value := read(sizes)) > most:
            raise Error(
                f"config.json sets {key} to {value:,}, over the limit of {most:,}: restore the "
                "model's own config.json."
            )
        return value

    return checked


@lru_cache(maxsize=4)
def _primes(start: int, count: int) -> tuple[int, ...]:
    """Returns the first `count` primes from `start` on."""
    # Below 2**33 primes are 23 apart on average, and never more than 354.
    candidates = range(max(start, 2), start + 32 * count + 2048)
    is_prime = bytearray([1]) * len(candidates)
    for divisor in range(2, math.isqrt(candidates.stop) + 1):
        first = max(divisor * divisor - candidates.start, -candidates.start % divisor)
        is_prime[first::divisor] = bytes(len(candidates[first::divisor]))
    return tuple(islice(compress(candidates, is_prime), count))


def ngram_layers(sizes: Sizes) -> list[int]:
    """Returns the numbers of the layers with n-gram embeddings, which the config counts from 1."""
    listed = sizes.listed("ple_layer_ids") or []
    if not all(type(each) is int and 1 <= each <= sizes.layers for each in listed):
        raise Error(
            f"config.json sets ple_layer_ids to {listed!r}, but they must be whole numbers from 1 "
            f"to {sizes.layers}: correct the file."
        )
    return sorted({each - 1 for each in listed})


def table_of_layer(sizes: Sizes, layer: int) -> dict[str, int]:
    """Serves as a family's `layer_sizes`, by counting the tables in the layers before."""
    return {"ngram_tables_before": sum(each < layer for each in ngram_layers(sizes))}


def _table_shape(sizes: Sizes) -> Shape:
    first, multiple = sizes.ngram_tables_before * sizes.ngram_heads, sizes.ngram_multiple
    tables = max(len(ngram_layers(sizes)), sizes.ngram_tables_before + 1)
    primes = _primes(sizes.ngram_base, tables * sizes.ngram_heads)
    rows = sum(primes[first : first + sizes.ngram_heads])
    return -(-rows // multiple) * multiple, sizes.ngram_width // sizes.ngram_heads


NGRAM_SIZES: dict[str, Size] = {
    "ngram_order": _bounded("ngram_size", 3, most=8, least=2),
    "heads_per_order": _bounded("heads_per_ngram", 8, most=64),
    "ngram_heads": lambda s: (s.ngram_order - 1) * s.heads_per_order,
    "ngram_base": _bounded("ngram_vocab_size_base", 20_000_000, most=2**32),
    "ngram_multiple": setting("make_ngram_vocab_size_divisible_by", default=128, nullable=False),
    "ngram_parts": _bounded("split_ngram_parts", 512, most=8192),
    "ngram_width": setting("ple_embed_dim", default=lambda s: s.hidden),
    "ngram_kernel": setting("ple_conv_kernel_size", default=4, nullable=False),
    "ngram_tables_before": lambda s: 0,
}
NGRAM_ROLES = {
    "ngram_table": Weight(
        _TABLE + "shard_{part}.{param}",
        _table_shape,
        parts=lambda s: s.ngram_parts,
        otherwise=Weight(_TABLE + "{param}", _table_shape),
    ),
    # These three are the integers of the hash function.
    "ngram_multipliers": Weight(_HASH + "layer_multipliers", lambda s: (s.ngram_order,)),
    "ngram_moduli": Weight(_HASH + "ngram_heads_vocab_sizes", lambda s: (s.ngram_heads,)),
    "ngram_offsets": Weight(_HASH + "ngram_heads_offsets", lambda s: (s.ngram_heads,)),
    "ngram_key": Weight(_PLE + "key_proj.{param}", lambda s: (s.all_streams, s.ngram_width)),
    "ngram_value": Weight(_PLE + "value_proj.{param}", lambda s: (s.hidden, s.ngram_width)),
    "ngram_key_norm": norm(_PLE + "norm_key", lambda s: s.all_streams),
    "ngram_query_norm": norm(_PLE + "norm_query", lambda s: s.all_streams),
    "ngram_conv_norm": norm(_PLE + "norm_conv", lambda s: s.all_streams),
    "ngram_conv": Weight(_PLE + "conv1d.{param}", lambda s: (s.all_streams, 1, s.ngram_kernel)),
}
NGRAM_KINDS: dict[str, RoleKind] = {
    role: "unscaled" if role in ("ngram_key", "ngram_value") else "other" for role in NGRAM_ROLES
}
