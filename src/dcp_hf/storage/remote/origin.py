"""TRANSITIONAL"""

from dcp_hf.storage.stores.store import REQUESTS as REQUESTS
