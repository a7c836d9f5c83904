"""Decides which tensors a save quantises and how, and makes `config.json` say the same."""

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dcp_hf.catalog import FLOATS, Listed, TensorInfo
from dcp_hf.errors import Error, listing
from dcp_hf.planners.blueprint import Blueprint
from dcp_hf.quant import formats
from dcp_hf.quant.decoded import Decoded
from dcp_hf.quant.encoding import Form
from dcp_hf.quant.schemes import KEY, with_settings_of
from dcp_hf.quant.weights import TENSOR, Quantised, clamped

_PACKED = (
    "The state dict holds these weights as the source's codes, which can be saved only as they "
    "are, along with all the source's other quantised weights. Leave out dtype and quantize, and "
    "change the result with `dcp-hf convert`:"
)
_UNWRITABLE = (
    'quantize="source" reproduces FP8 by block or by channel, and MXFP4, but the source has these '
    'weights in another form or shape. Choose "fp8", "fp8-channel" or "mxfp4", or leave it out:'
)
_MIXED = (
    "No one quantization_config describes these FP8 weights together with the others. Pass "
    'quantize="fp8" to quantise them all alike, or a dtype to dequantise them:'
)
_OPAQUE = (
    "config.json describes a format that is saved only as it is stored, and these tensors would "
    'have another dtype. For an unquantised model, pass HFWriter(config={"quantization_config": '
    "None}):"
)

# For each weight that the model holds quantised, the form in which its codes would be saved. None
# for one that it holds as the source's own tensors.
Held = Mapping[str, Form | None]


class Output(NamedTuple):
    weights: dict[str, Quantised]
    config: dict[str, Any]
    # Whether the scheme is the source's, so that its activation scales and side files go along.
    follows: bool = False


def plan_output(
    blueprint: Blueprint,
    tensors: Mapping[str, TensorInfo],
    config: Mapping[str, Any],
    held: Held,
    carried: Set[str],
) -> Output:
    """`tensors` and `config` are those of the checkpoint as it would be without quantisation."""
    recipe = blueprint.recipe
    source, quantize = recipe.source, recipe.quantize
    if source and quantize not in (None, "source"):
        source.check_decodable("Leave out quantize.")
    if source and source.refusal:
        return _opaque(blueprint, source, tensors, config)
    if source and (
        quantize == "source" or _keeps_source(blueprint, source, tensors, held, carried)
    ):
        return _following(blueprint, source, tensors, config, held, carried)
    if packed := [name for name, form in held.items() if form is None]:
        raise Error(listing(_PACKED, packed))

    if quantize and quantize != "source":
        form = formats.form_for(quantize, tensors)
        chosen = [
            name for name in tensors if name in held or _suits(blueprint, name, tensors, form)
        ]
        chosen = [name for name in chosen if formats.can_hold(name, tensors[name].shape, form)]
        if not chosen:
            raise Error(
                f"quantize={quantize!r} finds no weight of a linear layer that its format can hold "
                "(MXFP4 needs inputs in multiples of 32): leave it out."
            )
    elif held:
        form = _common_form(tensors, held)
        quantised = source and source.encoded
        chosen = [*held] + [
            name
            for name in sorted(carried)
            if (name in quantised if quantised else _suits(blueprint, name, tensors, form))
            and formats.can_hold(name, tensors[name].shape, form)
        ]
    else:
        return _unquantised(blueprint, tensors, config)
    return _own(tensors, config, chosen, form)


def _keeps_source(
    blueprint: Blueprint,
    source: Decoded,
    tensors: Mapping[str, TensorInfo],
    held: Held,
    carried: Set[str],
) -> bool:
    """Unasked: if the model is quantised just as the source is, or if there is no model."""
    if blueprint.recipe.quantize or blueprint.recipe.dtype:
        return False
    live = tensors.keys() - carried
    if not held:
        return not live
    for name, form in held.items():
        weight = source.quantised(name)
        theirs = weight and Form.of(weight)
        if form and not (theirs and theirs._replace(scale=form.scale) == form):
            return False
    return live & source.encoded.keys() == held.keys()


def _following(
    blueprint: Blueprint,
    source: Decoded,
    tensors: Mapping[str, TensorInfo],
    config: Mapping[str, Any],
    held: Held,
    carried: Set[str],
) -> Output:
    source.expect(tensors)
    weights, unwritable = {}, []
    for name, (shape, _) in tensors.items():
        if (weight := source.quantised(name)) is None:
            continue
        form = Form.of(weight)
        # A scale for a whole tensor would have a rank hold all of it in fp32.
        writable = form and form.cell != TENSOR
        if weight.shape != shape or not (writable or name in held or name in carried):
            unwritable.append(name)
        if kept := held.get(name):
            scale = replace(weight.scale, info=weight.scale.info._replace(dtype=kept.scale))
            weight = replace(weight, operands={"codes": weight.codes, "scale": scale})
        weights[name] = weight
    if unwritable:
        raise Error(listing(_UNWRITABLE, unwritable))
    config = with_settings_of(config, blueprint.recipe.source_config)
    added = formats.modules_of(each for each in tensors.items() if each[0] not in source.names)
    if added and isinstance(settings := config.get(KEY), dict):
        keys = source.scheme.exclusions
        key = next((key for key in keys if isinstance(settings.get(key), list)), keys[0])
        config[KEY] = settings | {key: [*(settings.get(key) or ["lm_head"]), *added]}
    return Output(weights, config, follows=True)


def _own(
    tensors: Mapping[str, TensorInfo], config: Mapping[str, Any], chosen: list[str], form: Form
) -> Output:
    """The weights are described by reading the config that is written, so the two must agree."""
    stored = {
        n: info
        for name in chosen
        for n, info in formats.stored_as(name, tensors[name].shape, form).items()
    }
    if taken := sorted(stored.keys() & tensors.keys() - set(chosen)):
        heading = "The format needs these names for its scales. Rename or drop the tensors:"
        raise Error(listing(heading, taken))
    left = tensors.keys() - set(chosen)
    excluded = {*formats.modules_of((name, tensors[name]) for name in left)}
    # A tied head is not stored, and is a linear layer all the same.
    excluded |= set() if "lm_head.weight" in chosen else {"lm_head"}
    settings = {KEY: formats.settings_for(form, sorted(excluded))}
    written = Decoded(Listed(stored, settings))
    weights = {name: weight for name in chosen if (weight := written.quantised(name))}
    assert len(weights) == len(chosen)
    return Output(weights, {**config, **settings})


def _suits(blueprint: Blueprint, name: str, tensors: Mapping[str, TensorInfo], form: Form) -> bool:
    """Where transformers knows the model, it has the last word on what is a linear layer."""
    if not formats.suits(name, tensors[name], form):
        return False
    twin = None if blueprint.architecture else blueprint.twin
    return not twin or name not in twin.loaded or name in twin.multiplied


def _common_form(tensors: Mapping[str, TensorInfo], held: Held) -> Form:
    forms = {name: form for name, form in held.items() if form}
    distinct = list(dict.fromkeys(forms.values()))
    odd: list[str] = []
    for form in distinct:
        odd = [
            name
            for name, other in forms.items()
            if other.codes != form.codes
            or clamped(other.cell, shape := tensors[name].shape) != clamped(form.cell, shape)
            or not formats.can_hold(name, shape, form)
        ]
        if not odd:
            alike = all(other[2:] == form[2:] for other in distinct)
            return form if alike else form._replace(scale=torch.float32, exponents=False)
    raise Error(listing(_MIXED, odd))


def _opaque(
    blueprint: Blueprint,
    source: Decoded,
    tensors: Mapping[str, TensorInfo],
    config: Mapping[str, Any],
) -> Output:
    """Nothing tells this format's scales from weights, so none of its tensors may be cast."""
    kept = with_settings_of(config, blueprint.recipe.config)
    cast = [n for n, i in tensors.items() if n in source.names and source.info(n).dtype != i.dtype]
    if cast and kept != config:
        raise Error(listing(_OPAQUE, cast))
    return Output({}, kept, follows=kept != config)


def _unquantised(
    blueprint: Blueprint, tensors: Mapping[str, TensorInfo], config: Mapping[str, Any]
) -> Output:
    """Unless codes are saved under their own names, with the caller's settings to describe them."""
    given = Decoded(Listed(tensors, blueprint.recipe.config))
    coded = given.refusal and any(dtype not in FLOATS for _, dtype in tensors.values())
    if blueprint.recipe.source or not (coded or given.encoded):
        return Output({}, dict(config))
    return Output({}, with_settings_of(config, blueprint.recipe.config))
