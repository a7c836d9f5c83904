"""This module makes the `config.json` of a save describe the tensors that are saved.

`amend_config` sets what follows from the tensors: the dtype, the number of MTP layers and the kind
of head. `review_config` then reads the config and the tensors together, as a loader would.
"""

import re
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from dcp_hf import model_config
from dcp_hf.catalog import FLOATS, Catalog, Listed, TensorInfo, dtype_name
from dcp_hf.errors import Error, Problems, listing
from dcp_hf.families import Architecture, Place, architecture_of
from dcp_hf.layouts.megatron.rules import HEAD
from dcp_hf.layouts.transformers.classes import CandidateClasses
from dcp_hf.layouts.transformers.reference import ReferenceModel
from dcp_hf.planners.save.options import OutputMetadata, SaveOptions
from dcp_hf.planners.save.replicas import ReplicaMap

# This matches what stands before a layer's number, or else the name of a tensor's module.
_PARENT = re.compile(r"(.*?\.)[0-9]+\.|(.*\.)")
# A save works these fields out from the tensors, or they only record how the file was made.
DERIVED_FIELDS = {
    *("architectures", "dtype", "torch_dtype", "quantization_config", "compression_config"),
    *("transformers_version", "transformers_weights", "_name_or_path"),
}
_NO_MTP = (
    "The model's config has MTP layers, but no rank holds these tensors of them. Pass every rank's "
    "whole state dict, and for a raw dict HFSavePlanner(model=model):"
)
_MISSING = (
    "config.json describes tensors that would not be saved. Pass every rank's whole state dict, "
    "with all virtual-pipeline chunks, or give HFWriter(config=...) the model as it now is:"
)
_UNREAD = (
    "config.json does not describe these tensors, so loaders would pass over them. Give "
    "HFWriter(config=...) the model as it now is, name them in HFSavePlanner(drop=[...]), or "
    'save unchecked with layout="plain":'
)


def is_nested_config(key: str, value: object) -> bool:
    """Returns whether a field is the config of a part of the model, such as `text_config`."""
    return key.endswith("_config") and key not in DERIVED_FIELDS and isinstance(value, dict)


def shared_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields that all ranks must agree on. `save_pretrained` sets the others on one."""
    ignored = DERIVED_FIELDS - {"quantization_config", "compression_config"}
    return {
        key: shared_fields(value) if is_nested_config(key, value) else value
        for key, value in config.items()
        if key not in ignored
    }


def amend_config(
    output: OutputMetadata,
    replicas: ReplicaMap,
    tensors: Mapping[str, TensorInfo],
    dropped: Set[str],
    dtype: torch.dtype | None,
) -> dict[str, Any]:
    """Returns the config with the dtype, the MTP layers and the head of the saved `tensors`."""
    dtype = _stated_dtype(output.options) or dtype
    config = model_config.with_dtype(output.config, dtype) if dtype else dict(output.config)
    _check_mtp(output, tensors.keys() | dropped)
    had_mtp = not output.options.source or any(map(output.mtp.holds, dropped))
    if had_mtp and not any(map(output.mtp.holds, tensors)):
        config = model_config.with_mtp_layers(config, 0)
    elif had_mtp and (architecture := output.architecture) and architecture.mtp.trailing:
        places = filter(None, map(architecture.place_of, tensors))
        if layers := [place.layer or 0 for place in places if place.stack == "mtp"]:
            config = model_config.with_mtp_layers(config, max(layers) + 1)
    return config | _classifier_fields(output, replicas, tensors)


def _stated_dtype(options: SaveOptions) -> torch.dtype | None:
    """Returns the dtype that the caller wants loaders to use.

    A whole config does not count, because it only repeats the source's dtype.
    """
    names = [options.stated.get(key) for key in ("dtype", "torch_dtype")]
    stated = next((dtype for dtype in FLOATS if dtype_name(dtype) in names), None)
    if stated is None or "model_type" in options.stated:
        return None
    if options.dtype not in (None, stated):
        raise Error(f"config gives the dtype {stated}, but dtype={options.dtype}: leave one out.")
    return stated


def _check_mtp(output: OutputMetadata, saved_or_dropped: Set[str]) -> None:
    """Raises if the Megatron model has MTP layers that no rank holds."""
    if architecture := output.architecture:
        firsts = (layer * architecture.mtp_span for layer in range(output.summary.mtp_layers))
        layers = (Place(layer=first, stack="mtp") for first in firsts)
        needed = [architecture.name("mtp_projection", place) for place in layers]
        needed += output.new_mtp_duplicates
        if missing := [name for name in needed if name not in saved_or_dropped]:
            raise Error(listing(_NO_MTP, missing))


def _classifier_fields(
    output: OutputMetadata, replicas: ReplicaMap, tensors: Mapping[str, TensorInfo]
) -> dict[str, Any]:
    """Returns the fields that describe a Megatron model whose output layer is a classifier.

    A transformers model needs none, because its class says that it is one.
    """
    architecture = output.architecture
    if not architecture or (score := architecture.name("score")) not in replicas.live:
        return {}
    if not replicas.origin(score).endswith(HEAD):
        return {}
    fields: dict[str, Any] = {}
    if "Classification" not in str(output.config.get("architectures")):
        # Of transformers' two classifiers, only the one that labels each token has a bias.
        kind = "Token" if architecture.name("score", Place("bias")) in tensors else "Sequence"
        fields["architectures"] = [f"{architecture.family.stem}For{kind}Classification"]
    if (count := tensors[score].shape[0]) != architecture.sizes.labels:
        labels = {f"LABEL_{index}": index for index in range(count)}
        fields |= {"label2id": labels, "id2label": {str(i): name for name, i in labels.items()}}
        fields |= {"num_labels": count} if "num_labels" in output.config else {}
    return fields


class _Fit(NamedTuple):
    """A `_Fit` describes how one model class would load the saved tensors."""

    # The name of the class, or None for the one that the config already names.
    class_name: str | None
    missing: list[str]
    read: Set[str]


def review_config(output: OutputMetadata, saved: Catalog, dropped: Set[str]) -> dict[str, Any]:
    """Returns the config of `saved`, with another model class if its tensors call for one.

    It raises if the config cannot be made to agree with the tensors.
    """
    source, source_config = output.options.source, output.options.source_config
    _check_untied_t5(source_config, saved.config)
    # A config of another type, such as that of the source's text model, needs another class too.
    named = _class_names(saved)
    inherited = named and saved.config["architectures"] == source_config.get("architectures")
    if inherited and saved.config.get("model_type") != source_config.get("model_type"):
        unnamed = {key: value for key, value in saved.config.items() if key != "architectures"}
        if config := _with_fitting_class(output, saved, unnamed, dropped):
            return config
    old = source.names if source else {}
    new = [name for name in saved.names if name not in old]
    same_as_source = source and not (output.amended or new or dropped)
    if same_as_source or output.options.layout == "plain":
        return dict(saved.config)
    fits = [] if output.summary.follows_family else _class_fits(output, saved, new, bool(dropped))
    if not fits and (architecture := architecture_of(saved)):
        fits = [_family_fit(architecture, saved, dropped)]
    if not fits:
        return dict(saved.config)

    fit, problems = min(fits, key=lambda fit: (len(fit.missing), -len(fit.read))), Problems()
    # Without its towers, a multimodal model is its text model.
    text = saved.config.get("text_config")
    may_be_text = fit.missing and dropped and isinstance(text, dict) and "model_type" in text
    if may_be_text and (config := _with_fitting_class(output, saved, text or {}, dropped)):
        return config
    for name in fit.missing:
        problems.add(_MISSING, name)
    # A head of the caller's own may lie beside the model, but nothing may hide inside it.
    parents = set(map(_parent, fit.read))
    for name in new:
        if name not in fit.read and _parent(name) in parents:
            problems.add(_UNREAD, name)
    problems.raise_any()
    renamed = fit.class_name not in (None, *named)
    return {**saved.config, **({"architectures": [fit.class_name]} if renamed else {})}


def _with_fitting_class(
    output: OutputMetadata, saved: Catalog, config: Mapping[str, Any], dropped: Set[str]
) -> dict[str, Any] | None:
    """Returns `config` with the class that loads the saved tensors, or None if no class does."""
    tensors = Listed({name: saved.info(name) for name in saved.names}, config)
    with suppress(Error):
        if "architectures" in (reviewed := review_config(output, tensors, dropped)):
            return reviewed
    return None


def _check_untied_t5(source: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Refuses to untie T5's head silently, as that also stops it scaling the decoder's output."""
    tie, scale = "tie_word_embeddings", "scale_decoder_outputs"
    untied = saved.get(tie) is False and source and source.get(tie) is not False
    if untied and saved.get("model_type") == "t5" and scale not in saved:
        raise Error(
            f"For T5, {tie}=False also switches off {scale}, which the source has on. Say which "
            f'the model does: HFWriter(config={{"{tie}": False, "{scale}": model.config.{scale}}}).'
        )


def _class_fits(
    output: OutputMetadata, saved: Catalog, new: list[str], dropped: bool
) -> list[_Fit]:
    """Returns the fits of the class that the config names and of the model's own class.

    If tensors were dropped, every transformers class of the model type is a candidate.
    """
    classes, named, keys = CandidateClasses(saved), _class_names(saved), output.summary.keys
    first, source = next(classes.references(), None), output.options.source
    if first is None and classes.failure and source and CandidateClasses(source).likeliest:
        raise Error(
            f"transformers can build no model from the config as it would be saved "
            f"({classes.failure}): correct HFWriter(config=...)."
        )
    # A class that transformers lacks is the checkpoint's own, and what it reads cannot be told.
    if first is None or (named and first.label not in named):
        return []
    own = classes.closest(keys)
    candidates = [
        *([first] if named else ()),
        *filter(None, [own]),
        *(classes.references() if dropped else ()),
    ]
    # A head that only the model's own class reads must not pass for an extra of the named one.
    if own and all(map(own.has, keys)) and own.loaded.intersection(new) - first.loaded:
        candidates = [own]
    return [
        _Fit(reference.label, list(_missing_from(reference)), reference.loaded)
        for reference in filter(classes.is_whole, dict.fromkeys(candidates))
    ]


def _missing_from(reference: ReferenceModel) -> Iterator[str]:
    """Yields the tensors of a reference model that would be absent, or have another shape."""
    for name, tensor in reference.tensors.items():
        expr = reference.expr(name)
        if expr is None and not reference.rebuilds(name):
            yield name
        elif expr and expr.shape != tensor.shape:
            yield f"{name} of shape {tuple(tensor.shape)} (it is {expr.shape})"


def _family_fit(architecture: Architecture, saved: Catalog, dropped: Set[str]) -> _Fit:
    """Returns the fit that the family's declaration implies, which needs no transformers."""
    family, named, head = architecture.family, _class_names(saved), architecture.name("head")
    base, generator = f"{family.stem}Model", family.generator or f"{family.stem}ForCausalLM"
    headless = named == [base] or all("Classification" in name for name in named)
    class_name = None
    if head in dropped and not architecture.tied and (not named or generator in named):
        class_name = base
    elif not named or (head in saved.names and generator not in named and headless):
        class_name = generator
    config = {**saved.config, "architectures": [class_name] if class_name else named}
    described = Architecture(family, config, saved)
    implied = {stored.name: stored.shape for stored in described.expected_tensors()}
    missing = [
        name if name not in saved.names else f"{name} of shape {shape}"
        for name, shape in implied.items()
        if name not in saved.names or saved.info(name).shape != shape
    ]
    missing += described.missing_towers()
    return _Fit(class_name, missing, implied.keys() | filter(described.optional, saved.names))


def _class_names(saved: Catalog) -> list[str]:
    named = saved.config.get("architectures")
    return list(map(str, named)) if isinstance(named, list) else []


def _parent(name: str) -> str:
    match = _PARENT.match(name)
    return (match[1] or match[2]) if match else name
