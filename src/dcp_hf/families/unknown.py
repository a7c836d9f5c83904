"""This module refuses a `model_type` that has no family, and shows the lines that would add one."""

import re

from dcp_hf import model_config
from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error, listing
from dcp_hf.families import registry
from dcp_hf.families.architecture import Architecture, architecture_of
from dcp_hf.families.nearest import Fit, nearest
from dcp_hf.families.wrapper import Wrapper
from dcp_hf.model_config import Config

# The lines are meant to be run, so they quote a checkpoint's text only if it is such a name.
_PLAIN = re.compile(r"[A-Za-z0-9_.-]{0,100}")
_MOST_TOWERS = 8
_CLASS = re.compile(r"(\w+?)For(?:CausalLM|ConditionalGeneration)")
_DOCS = "docs/families.md, or help(dcp_hf.extend)"


def require_architecture(catalog: Catalog) -> Architecture:
    """Returns the checkpoint's architecture. Raises if no family is declared for its type."""
    if architecture := architecture_of(catalog):
        return architecture
    known = registry.find(catalog.config.get("model_type"))
    outer = known if isinstance(known, Wrapper) else None
    level = model_config.text_of(catalog.config) if outer else catalog.config
    model_type = level.get("model_type")
    heading = f"No family is declared for the model_type {model_type!r}"
    heading += f", which is the language model of {outer.name}." if outer else "."
    if not (model_type and _is_plain(model_type)) or registry.find(model_type):
        raise Error(f"{heading} That cannot name a new one: restore the model's own config.json.")
    fit = nearest(catalog, outer)
    raise Error(f"{heading} {_description(fit, catalog)}\n{_remedy(fit, level)}")


def _is_plain(text: object) -> bool:
    return isinstance(text, str) and bool(_PLAIN.fullmatch(text))


def _description(fit: Fit, catalog: Catalog) -> str:
    """Names the nearest family, and says how it differs from the checkpoint."""
    name = fit.family.name + (", with towers around it" if fit.towers else "")
    if fit.misfits:
        text = listing(f"The nearest is {name}, which differs in these:", fit.misfits)
    elif catalog.names:
        text = f"The nearest is {name}, whose tensors have the same names and shapes."
    else:
        text = f"By config.json alone, the nearest is {name}."
    if fit.unread:
        heading = "It does not read these settings, so a model that needs them would be wrong:"
        text += "\n" + listing(heading, fit.unread)
    return text


def _remedy(fit: Fit, config: Config) -> str:
    if (call := _declaration(fit, config)) is None:
        return f"To declare a family, see {_DOCS}."
    differing = " Give `roles=` or `sizes=` for what differs." if fit.misfits else ""
    return (
        f"These lines add the type as a model that computes like {fit.family.name}.{differing} "
        f"Names cannot show that it does, so compare its logits once. See {_DOCS}.\n\n"
        f"from dcp_hf import extend\n{call}\nextend.register_family(family)\n"
    )


def _declaration(fit: Fit, config: Config) -> str | None:
    """Returns the code that makes the family, or None if a name in it would not be plain."""
    name = config["model_type"]
    stem, generator = _class_names(config)
    parent, arguments = f"extend.family({fit.family.name!r})", [repr(name), repr(stem)]
    # A wrapper's own class generates, whatever its language model's is called.
    usual = stem + ("ForConditionalGeneration" if fit.towers else "ForCausalLM")
    generator = generator or (stem + "ForConditionalGeneration" if fit.family.towers else usual)
    named = [f"generator={generator!r}"] * (generator != usual)
    if not fit.towers:
        return f"family = {parent}.derive({', '.join([*arguments, *named])})"

    (base, top, towers, *_), modules = fit.towers
    nested = model_config.text_of(config).get("model_type", name)
    if not all(map(_is_plain, (base, top, towers, nested, *modules))) or modules[_MOST_TOWERS:]:
        return None
    if nested not in (name, fit.family.name):
        parent += f".derive({nested!r}, {fit.family.stem!r})"
    arguments += [*map(repr, modules), *named]
    return (
        f"text = {parent}\n"
        f"prefixes = (extend.Prefixes({base!r}, {top!r}, {towers!r}),)\n"
        f"family = extend.wrapper(text, {', '.join(arguments)}, prefixes=prefixes)"
    )


def _class_names(config: Config) -> tuple[str, str | None]:
    """Returns the start of the model's class names, and its class if that generates text."""
    listed = config.get("architectures")
    first = listed[0] if isinstance(listed, list) and listed else None
    if match := _CLASS.fullmatch(str(first)) if _is_plain(first) else None:
        return match[1], match[0]
    return re.sub("[_.-]", "", config["model_type"].title()), None
