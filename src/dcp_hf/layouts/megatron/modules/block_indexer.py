"""This module has the rules for MiniMax-M3's indexer, which Megatron-Bridge holds and never runs.

Its norms' weights are kept as they are stored, so none is shifted.
"""

from dcp_hf.layouts.megatron.modules.rule import Rule

BESIDE_LAYER = (
    Rule("q_proj.{}", ("block_index_q",)),
    Rule("k_proj.{}", ("block_index_k",)),
    Rule("q_norm.{}", ("block_index_q_norm",)),
    Rule("k_norm.{}", ("block_index_k_norm",)),
)
