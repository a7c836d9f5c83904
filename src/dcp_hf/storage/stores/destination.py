"""TRANSITIONAL"""

from dcp_hf.storage.locations import open_store as open_store
