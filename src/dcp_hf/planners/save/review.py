"""Checks that the `config.json` of a save describes its tensors, as a loader would read the two."""

import re
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from typing import Any, NamedTuple

from dcp_hf.catalog import Catalog, Listed
from dcp_hf.errors import Error, Problems
from dcp_hf.families import Architecture, architecture_of
from dcp_hf.layouts.transformers.classes import Classes
from dcp_hf.layouts.transformers.reference import ReferenceModel
from dcp_hf.planners.save.output import OutputMetadata

# What stands before a layer's number, or else a tensor's module.
_PLACE = re.compile(r"(.*?\.)[0-9]+\.|(.*\.)")
_LACKING = (
    "config.json describes tensors that would not be saved. Pass every rank's whole state dict, "
    "with all virtual-pipeline chunks, or give HFWriter(config=...) the model as it now is:"
)
_UNREAD = (
    "config.json does not describe these tensors, so loaders would pass over them. Give "
    "HFWriter(config=...) the model as it now is, name them in HFSavePlanner(drop=[...]), or "
    'save unchecked with layout="plain":'
)


class _Fit(NamedTuple):
    """How one model class would load the tensors."""

    label: str | None
    lacking: list[str]
    read: Set[str]


def review(output: OutputMetadata, saved: Catalog, dropped: Set[str]) -> dict[str, Any]:
    """The config, naming another class if need be. Raises if it cannot be made to agree."""
    source, stated = output.recipe.source, output.recipe.source_config
    _check_untied(stated, saved.config)
    # The source's class is not that of a config of another type, such as its text model's.
    inherited = _named(saved) and saved.config["architectures"] == stated.get("architectures")
    if inherited and saved.config.get("model_type") != stated.get("model_type"):
        unnamed = {key: value for key, value in saved.config.items() if key != "architectures"}
        with suppress(Error):
            tensors = Listed({name: saved.info(name) for name in saved.names}, unnamed)
            if "architectures" in (config := review(output, tensors, dropped)):
                return config
    new = [name for name in saved.names if not source or name not in source.names]
    vouched = source and not (output.amended or new or dropped)
    if vouched or output.recipe.layout == "plain":
        return dict(saved.config)
    fits = [] if output.summary.megatron else _twin_fits(output, saved, new, bool(dropped))
    if not fits and (architecture := architecture_of(saved)):
        fits = [_family_fit(architecture, saved, dropped)]
    if not fits:
        return dict(saved.config)

    fit, problems = min(fits, key=lambda fit: (len(fit.lacking), -len(fit.read))), Problems()
    text = saved.config.get("text_config")
    if fit.lacking and dropped and isinstance(text, dict) and "model_type" in text:
        # Without its towers, a multimodal model is its text model.
        shed = Listed({name: saved.info(name) for name in saved.names}, text)
        with suppress(Error):
            if "architectures" in (config := review(output, shed, dropped)):
                return config
    for name in fit.lacking:
        problems.add(_LACKING, name)
    # A head of the caller's own may lie beside the model, but nothing may hide inside it.
    places = set(map(_place, fit.read))
    for name in new:
        if name not in fit.read and _place(name) in places:
            problems.add(_UNREAD, name)
    problems.raise_any()
    renamed = fit.label not in (None, *_named(saved))
    return {**saved.config, **({"architectures": [fit.label]} if renamed else {})}


def _check_untied(source: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """T5 also stops scaling the decoder's output if its head is untied, unless told otherwise."""
    tie, scale = "tie_word_embeddings", "scale_decoder_outputs"
    untied = saved.get(tie) is False and source and source.get(tie) is not False
    if untied and saved.get("model_type") == "t5" and scale not in saved:
        raise Error(
            f"For T5, {tie}=False also switches off {scale}, which the source has on. Say which "
            f'the model does: HFWriter(config={{"{tie}": False, "{scale}": model.config.{scale}}}).'
        )


def _twin_fits(output: OutputMetadata, saved: Catalog, new: list[str], dropped: bool) -> list[_Fit]:
    """Of the class that the config names and the model's own; after a drop, of any class."""
    classes, named, keys = Classes(saved), _named(saved), output.summary.keys
    first, source = next(classes.twins(), None), output.recipe.source
    if first is None and classes.failure and source and Classes(source).likeliest:
        raise Error(
            f"transformers can build no model from the config as it would be saved "
            f"({classes.failure}): correct HFWriter(config=...)."
        )
    # A class that transformers lacks is the checkpoint's own, and what it reads cannot be told.
    if first is None or (named and first.label not in named):
        return []
    own = classes.closest(keys)
    twins = [
        *([first] if named else ()),
        *filter(None, [own]),
        *(classes.twins() if dropped else ()),
    ]
    # A head that only the model's own class reads must not pass for an extra of the named one.
    if own and all(map(own.has, keys)) and own.loaded.intersection(new) - first.loaded:
        twins = [own]
    whole = filter(classes.is_whole, dict.fromkeys(twins))
    return [
        _Fit(reference.label, list(_lacking(reference)), reference.loaded) for reference in whole
    ]


def _lacking(reference: ReferenceModel) -> Iterator[str]:
    for name, tensor in reference.tensors.items():
        expr = reference.expr(name)
        if expr is None and not reference.rebuilds(name):
            yield name
        elif expr and expr.shape != tensor.shape:
            yield f"{name} of shape {tuple(tensor.shape)} (it is {expr.shape})"


def _family_fit(architecture: Architecture, saved: Catalog, dropped: Set[str]) -> _Fit:
    family, named, head = architecture.family, _named(saved), architecture.name("head")
    base, generator = f"{family.stem}Model", family.generator or f"{family.stem}ForCausalLM"
    label = None
    if head in dropped and not architecture.tied and (not named or generator in named):
        label = base
    elif not named or (head in saved.names and generator not in named and _headless(named, base)):
        label = generator
    config = {**saved.config, "architectures": [label] if label else named}
    described = Architecture(family, config, saved)
    implied = {stored.name: stored.shape for stored in described.expected_tensors()}
    lacking = [
        name if name not in saved.names else f"{name} of shape {shape}"
        for name, shape in implied.items()
        if name not in saved.names or saved.info(name).shape != shape
    ]
    lacking += described.missing_towers()
    return _Fit(label, lacking, implied.keys() | filter(described.optional, saved.names))


def _headless(named: list[str], base: str) -> bool:
    return named == [base] or all("Classification" in name for name in named)


def _named(saved: Catalog) -> list[str]:
    named = saved.config.get("architectures")
    return list(map(str, named)) if isinstance(named, list) else []


def _place(name: str) -> str:
    match = _PLACE.match(name)
    return (match[1] or match[2]) if match else name
