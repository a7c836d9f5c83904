"""This module finds the checkpoint that an adapter was trained on.

A load into a Megatron model needs that checkpoint's config, which says how layers are fused.
"""

from collections.abc import Callable

from dcp_hf.catalog import Catalog, Listed
from dcp_hf.errors import Error
from dcp_hf.names import ADAPTER_CONFIG
from dcp_hf.storage.folder import NoWeights
from dcp_hf.storage.locations import is_url

_REMEDY = "Name its checkpoint, as in HFReader(adapter_folder, source=base)."


def base_of(adapter: Catalog, given: Catalog | None, open_: Callable[[str], Catalog]) -> Catalog:
    """Returns the base checkpoint: the given one, or else the one that the adapter's config names.

    A URL in the config is never followed, since it would be sent the caller's credentials.
    """
    if given:
        return _weights_optional(given)
    named = adapter.side_config(ADAPTER_CONFIG).get("base_model_name_or_path")
    if not isinstance(named, str) or not named or is_url(named):
        raise Error(
            f"A Megatron model needs the config of the adapter's base model, and {ADAPTER_CONFIG} "
            f"names no folder or Hub id for it. {_REMEDY}"
        )
    try:
        return _weights_optional(open_(named))
    except Error as cause:
        raise Error(
            f"A Megatron model needs the config of the adapter's base model, and the one that "
            f"{ADAPTER_CONFIG} names cannot be opened ({cause}) {_REMEDY}"
        ) from None


def _weights_optional(base: Catalog) -> Catalog:
    """Returns the checkpoint, or only its config if it has no weights."""
    try:
        _ = base.names
    except NoWeights:
        return Listed({}, base.config)
    return base
