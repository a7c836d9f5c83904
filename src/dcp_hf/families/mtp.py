"""Temporary."""

from dcp_hf.model_config import with_mtp_layers

with_count = with_mtp_layers
