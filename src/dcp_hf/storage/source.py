"""TRANSITIONAL"""

from dcp_hf.storage.locations import takes_revision as takes_revision
