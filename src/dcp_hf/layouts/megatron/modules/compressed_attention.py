"""This module has the rules for compressed attention, for pooled indexers and for hash routing."""

from dcp_hf.layouts.megatron.modules.rule import ATTENTION, Rule, linear, norm

_CORE = ATTENTION + "core_attention."
_INDEXER = _CORE + "indexer."
_GROUPED = ATTENTION + "linear_o_group_proj"


def _compressor(module: str, prefix: str) -> tuple[Rule, ...]:
    return (
        linear(module + "linear_wkv", f"{prefix}_kv"),
        linear(module + "linear_wgate", f"{prefix}_gate"),
        Rule(module + "ape", (f"{prefix}_positions",)),
        norm(module + "norm", f"{prefix}_norm"),
    )


STOCK_LAYER = LAYER = (
    linear(ATTENTION + "linear_kv_proj", "kv", tp_dim=0),
    Rule(_GROUPED, ("o_down",), aliases=(_GROUPED + ".weight",)),
    Rule(_CORE + "attn_sink", ("kv_sinks",)),
    *_compressor(_CORE + "compressor.", "compress"),
    linear(_INDEXER + "linear_wq_b", "compress_index_q"),
    *_compressor(_INDEXER + "compressor.", "compress_index"),
    Rule(_INDEXER + "index_kpool_compress_gate", ("index_pool_gate",)),
    Rule(_INDEXER + "index_kpool_compress_ape", ("index_pool_positions",)),
    Rule("mlp.router.tid2eid", ("router_table",)),
)
