"""A language model with towers beside it."""

from typing import Any

from dcp_hf.families.family import Family, Prefixes, Tower

# As transformers holds the parts in memory, with a head and without one.
NESTED = (Prefixes("model.language_model.", towers="model."), Prefixes("language_model."))
# The whole language model, head included, as one module.
SIDE_BY_SIDE = (Prefixes("language_model.model.", top="language_model."), *NESTED)


def towers(*modules: str) -> dict[str, Tower]:
    return {module: Tower(("{towers}" + module + ".",)) for module in modules}


def seeing(text: Family, name: str, stem: str, *modules: str, **changes: Any) -> Family:
    usual = {
        "generator": stem + "ForConditionalGeneration",
        "prefixes": NESTED,
        "towers": towers(*modules),
        "irregular": True,
    }
    return text.derive(name, stem, **usual | changes)
