"""This module has the settings of an indexer that chooses among pools of adjacent tokens."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from dcp_hf.layouts.megatron.settings.mechanisms.mechanism import Fields, Mechanism, Values, common

if TYPE_CHECKING:
    from dcp_hf.layouts.megatron.settings.translation import Translation

_TAIL, _EPSILON = "dsa_indexer_kpool_always_select_tail", "dsa_indexer_k_norm_epsilon"


def _translate(model: "Translation") -> None:
    model.fields |= {
        "dsa_indexer_kpool": model.sizes.index_pool,
        _TAIL: bool(model.config["index_kpool_always_select_tail"]),
        _EPSILON: 1e-6,
    }


def _lacking(model: "Translation") -> Iterator[str]:
    if model.sizes.index_pool == 1:
        yield "its indexer has weights for pools of one token"
    if not model.fields[_TAIL]:
        yield "its first queries, which follow no whole pool, attend to nothing"


def _read(indexers: Sequence[Any], model: Any) -> Fields:
    return {
        _TAIL: common(each.index_kpool_always_select_tail for each in indexers),
        _EPSILON: common(each.k_norm.eps for each in indexers),
    }


def _canonical(values: Values) -> Fields:
    return {name: values[name] for name in (_TAIL, _EPSILON) if "dsa_indexer_kpool" in values}


MECHANISM = Mechanism(
    "index_pool_gate",
    ("self_attention.core_attention.indexer",),
    "index_kpool_compress_gate",
    (_TAIL,),
    _translate,
    _read,
    _canonical,
    lacking=_lacking,
)
