"""This module lets a text model's class load the language model of a multimodal checkpoint.

transformers has renamings for that only for a few classes. For the others, such as
`Gemma3ForCausalLM`, the checkpoint's family says where the language model is stored.
"""

import re
from collections.abc import Mapping
from itertools import chain
from typing import Any

from dcp_hf import model_config
from dcp_hf.catalog import Catalog
from dcp_hf.families import architecture_of
from dcp_hf.layouts.transformers.renaming import Group


def text_model_renamings(catalog: Catalog, model: Any, groups: Mapping[str, Group]) -> list[Any]:
    """Returns the renamings that `model` needs before its own, if it is the nested text model.

    `groups` has the stored tensors that it loads without them.
    """
    text = model_config.text_of(catalog.config)
    if text is catalog.config or text.get("model_type") != model.config.model_type:
        return []
    architecture = architecture_of(catalog)
    if not (architecture and architecture.family.towers):
        return []
    base, top, _, layers, *_ = architecture.prefixes
    loaded = chain.from_iterable(names for group in groups.values() for names in group.values())
    if any(name.startswith(base) for name in loaded):
        return []

    from transformers.core_model_loading import WeightRenaming

    prefix = model.base_model_prefix + "."
    renamed = {f"{base}{layers}.": prefix + "layers.", base: prefix, top + "lm_head.": "lm_head."}
    return [WeightRenaming("^" + re.escape(old), new) for old, new in renamed.items() if old != new]
