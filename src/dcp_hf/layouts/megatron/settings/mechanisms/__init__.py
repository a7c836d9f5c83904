"""This package has the settings of the mechanisms that only megatron-core 0.21 has.

Each file has one `Mechanism`, which `translation.py`, `live.py` and `components.py` all use.
"""

from dcp_hf.layouts.megatron.settings.mechanisms import (
    compressed_attention,
    hyper_connections,
    kimi_delta,
    pooled_indexer,
)

# The keys name the components under which the settings are compared.
MECHANISMS = {
    "compressed attention": compressed_attention.MECHANISM,
    "hyper-connections": hyper_connections.MECHANISM,
    "Kimi Delta Attention": kimi_delta.MECHANISM,
    "pooled indexer": pooled_indexer.MECHANISM,
}
