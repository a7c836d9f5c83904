"""This module reads the model's description from `run_config.yaml`.

Megatron-Bridge records a run in that file, and so does Megatron-LM from 0.21. It is parsed as
plain data: a `_target_`, which those programs would import and call, stays a string here.
"""

import re
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.layouts.megatron.torch_dist.files import RUN_CONFIG
from dcp_hf.storage.files import StorePath, refuse_lfs_pointer

# A file has some 40 kB, and 100 bytes more for each file of the run's data blend.
MAX_BYTES = 8_000_000
# This counts a model's values with YAML's aliases expanded. A real model has about 2,000.
MAX_VALUES = 100_000
# YAML's base-60 numbers take quadratic time to read.
_MAX_DIGITS = 100
# PyYAML takes 1e-5 for text, though JSON, OmegaConf and people write numbers so.
_EXPONENT = re.compile(r"[-+]?[0-9]+(?:\.[0-9]*)?[eE][-+]?[0-9]+$")
# Text in these fields, such as a quoted "false", would count as true or be ignored.
_NEVER_TEXT = (
    *("layernorm_zero_centered_gamma", "dsa_indexer_rope_interleaved", "moe_router_pre_softmax"),
    *("rope_scaling", "mtp_num_layers"),
)
_REMEDY = "Fetch it again, or move it away and give norms."


def recorded_model(iteration: StorePath) -> dict[str, Any]:
    """Returns the fields of the language model in an iteration's folder, as one flat mapping.

    The result is empty if there is no such file, or if it describes no model.
    """
    path = iteration / RUN_CONFIG
    if not path.is_listed():
        return {}
    content = path.read_all(MAX_BYTES)
    refuse_lfs_pointer(path, content)
    model = _model_section(content, path)
    if type(inner := model.get("transformer")) is dict:
        # A builder's config nests the TransformerConfig. The outer class decides what is built.
        model |= {name: value for name, value in inner.items() if name != "_target_"}
    if "num_layers" not in model:
        return {}
    for name in _NEVER_TEXT:
        if type(value := model.get(name)) is str:
            raise Error(f"{path} has the text {value[:40]!r} for {name}: write its plain value.")
    return {name: value for name, value in model.items() if type(name) is str}


def _model_section(content: bytes, path: StorePath) -> dict[Any, Any]:
    """Builds only the `model` section, so that tags in the run's other settings do not matter."""
    import yaml

    # A subclass, since resolvers are added to the class.
    loader: Any = type("Loader", (yaml.SafeLoader,), {})
    loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789"))
    try:
        # The C loader would crash the process on deep nesting.
        root = yaml.compose(content, loader)
        pairs = root.value if isinstance(root, yaml.MappingNode) else ()
        node = {key.value: value for key, value in pairs if key.id == "scalar"}.get("model")
        if not isinstance(node, yaml.MappingNode):
            raise ValueError("it has no model section")
        _check_size(node)
        return dict(yaml.SafeLoader("").construct_document(node))
    except yaml.MarkedYAMLError as error:
        line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = f"{error.problem}{line}"
    except RecursionError:
        cause = "it is nested too deeply"
    # PyYAML lets the last three through for a value that does not fit its explicit tag.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
    raise Error(f"{path} cannot be read as a run's settings: {cause[:200]}. {_REMEDY}")


def _check_size(node: Any) -> None:
    """Raises `ValueError` if aliases make the section too large, as a cycle among them does."""
    waiting, count = [node], 1
    while waiting:
        node = waiting.pop()
        if node.id == "scalar":
            if node.tag.endswith((":int", ":float")) and len(node.value) > _MAX_DIGITS:
                raise ValueError(f"a number has more than {_MAX_DIGITS} digits")
            continue
        children = node.value if node.id == "sequence" else [n for pair in node.value for n in pair]
        waiting += children
        if (count := count + len(children)) > MAX_VALUES:
            raise ValueError(f"its model section has more than {MAX_VALUES:,} values")
