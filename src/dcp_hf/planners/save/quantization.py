"""Decides which tensors a save quantizes and how, and makes `config.json` say the same."""

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dcp_hf.catalog import FLOATS, Listed, TensorInfo
from dcp_hf.errors import Error, listing
from dcp_hf.planners.save.options import OutputMetadata
from dcp_hf.planners.save.selection import QuantizationSelector, is_never_scaled, modules_of
from dcp_hf.quant import formats
from dcp_hf.quant.decoded import Decoded
from dcp_hf.quant.encoding import Form
from dcp_hf.quant.schemes import KEY, settings_in, unquantized, with_settings_of
from dcp_hf.quant.weights import TENSOR, Quantized, clamped

_PACKED = (
    "The state dict holds these weights as the source's codes, which can be saved only as they "
    "are, along with all the source's other quantized weights. Leave out dtype and quantize, and "
    "change the result with `dcp-hf convert`:"
)
_UNWRITABLE = (
    'quantize="source" reproduces FP8 by block or by channel, and MXFP4, but the source has these '
    'weights in another form or shape. Choose "fp8", "fp8-channel" or "mxfp4", or leave it out:'
)
_MIXED = (
    "No one quantization_config describes these FP8 weights together with the others. Pass "
    'quantize="fp8" to quantize them all alike, or a dtype to dequantize them:'
)
_OPAQUE = (
    "config.json describes a format that is saved only as it is stored, and these tensors would "
    'have another dtype. For an unquantized model, pass HFWriter(config={"quantization_config": '
    "None}):"
)

# For each weight that the model holds quantized, the form in which its codes would be saved. None
# for one that it holds as the source's own tensors.
Held = Mapping[str, Form | None]


class QuantizationPlan(NamedTuple):
    weights: dict[str, Quantized]
    config: dict[str, Any]
    # Whether it is quantized as the source is, so that activation scales and side files go along.
    follows: bool = False


def plan_quantization(
    output: OutputMetadata,
    tensors: Mapping[str, TensorInfo],
    config: Mapping[str, Any],
    held: Held,
    carried: Set[str],
) -> QuantizationPlan:
    """`tensors` and `config` are those of the checkpoint as it would be without quantization."""
    options = output.options
    source, quantize = options.source, options.quantize
    if source and quantize not in (None, "source"):
        source.check_decodable("Leave out quantize.")
    if source and source.refusal:
        return _opaque(output, source, tensors, config)
    # Transformer Engine keeps every linear layer in FP8, also those that no loader would scale.
    held = {
        name: form
        for name, form in held.items()
        if not (form and is_never_scaled(name, output.architecture))
        or (source and name in source.encoded)
    }
    if source and (quantize == "source" or _keeps_source(output, source, tensors, held, carried)):
        return _following(output, source, tensors, config, held, carried)
    if packed := [name for name, form in held.items() if form is None]:
        raise Error(listing(_PACKED, packed))

    if quantize and quantize != "source":
        form = formats.form_for(quantize, tensors)
        selection = QuantizationSelector(output, tensors, form)
        chosen = selection.choose(held.keys())
    elif held:
        form, theirs = _common_form(tensors, held), source and source.encoded
        selection = QuantizationSelector(output, tensors, form)
        like = (
            n for n in sorted(carried) if (n in theirs if theirs else selection.is_quantizable(n))
        )
        chosen = [*held, *selection.storable(like)]
    else:
        return _unquantized(output, tensors, config)
    settings = {KEY: formats.settings_for(form, selection.excluded_modules(set(chosen)))}
    return QuantizationPlan(_described(tensors, chosen, form, settings), {**config, **settings})


def beside(
    old: Mapping[str, Any], new: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
) -> Mapping[str, Any]:
    """A folder's own config, for a save that has at most its `quantization_config` to give."""
    if new or not _has_codes(tensors, old):
        return {**unquantized(old), **new}
    return old


def _keeps_source(
    output: OutputMetadata,
    source: Decoded,
    tensors: Mapping[str, TensorInfo],
    held: Held,
    carried: Set[str],
) -> bool:
    """Unasked: if the model is quantized just as the source is, or if there is no model."""
    if output.options.quantize or output.options.dtype:
        return False
    live = tensors.keys() - carried
    if not held:
        return not live
    for name, form in held.items():
        weight = source.quantized(name)
        theirs = weight and Form.of(weight)
        if form and not (theirs and theirs._replace(scale=form.scale) == form):
            return False
    return live & source.encoded.keys() == held.keys()


def _following(
    output: OutputMetadata,
    source: Decoded,
    tensors: Mapping[str, TensorInfo],
    config: Mapping[str, Any],
    held: Held,
    carried: Set[str],
) -> QuantizationPlan:
    source.expect(tensors)
    weights, unwritable = {}, []
    for name, (shape, _) in tensors.items():
        if (weight := source.quantized(name)) is None:
            continue
        form = Form.of(weight)
        # A scale for a whole tensor would have a rank hold all of it in fp32.
        writable = form and form.block_shape != TENSOR
        if weight.shape != shape or not (writable or name in held or name in carried):
            unwritable.append(name)
        if kept := held.get(name):
            scale = replace(weight.scale, info=weight.scale.info._replace(dtype=kept.scale))
            weight = replace(weight, operands={"qdata": weight.qdata, "scale": scale})
        weights[name] = weight
    if unwritable:
        raise Error(listing(_UNWRITABLE, unwritable))
    config = with_settings_of(config, output.options.source_config)
    text = config.get("text_config")
    holder = config if KEY in config or not isinstance(text, dict) else text
    added = modules_of(tensors, tensors.keys() - source.names.keys())
    if added and isinstance(settings := holder.get(KEY), dict):
        keys = source.scheme.exclusions
        key = next((key for key in keys if isinstance(settings.get(key), list)), keys[0])
        holder[KEY] = settings | {key: [*(settings.get(key) or ["lm_head"]), *added]}
    return QuantizationPlan(weights, config, follows=True)


def _described(
    tensors: Mapping[str, TensorInfo], chosen: list[str], form: Form, config: Mapping[str, Any]
) -> dict[str, Quantized]:
    """By reading the config that is to be written, so that the two cannot disagree."""
    left = {name: tensors[name] for name in tensors.keys() - set(chosen)}
    stored: dict[str, TensorInfo] = {}
    for name in chosen:
        stored |= formats.stored_as(name, tensors[name].shape, form)
    written = Decoded(Listed(left | stored, config))
    if taken := sorted(
        n for n in left if n in stored or (n not in written.names and n not in written.extras)
    ):
        heading = "The format needs these names for its scales. Rename or drop the tensors:"
        raise Error(listing(heading, taken))
    weights = {name: weight for name in chosen if (weight := written.quantized(name))}
    assert len(weights) == len(chosen)
    return weights


def _common_form(tensors: Mapping[str, TensorInfo], held: Held) -> Form:
    forms = {name: form for name, form in held.items() if form}
    distinct = list(dict.fromkeys(forms.values()))
    odd: list[str] = []
    for form in distinct:
        odd = [
            name
            for name, other in forms.items()
            if other.qdata != form.qdata
            or clamped(other.block_shape, shape := tensors[name].shape)
            != clamped(form.block_shape, shape)
            or not formats.can_hold(name, shape, form)
        ]
        if not odd:
            alike = all(other[2:] == form[2:] for other in distinct)
            return form if alike else form._replace(scale=torch.float32, exponents=False)
    raise Error(listing(_MIXED, odd))


def _opaque(
    output: OutputMetadata,
    source: Decoded,
    tensors: Mapping[str, TensorInfo],
    config: Mapping[str, Any],
) -> QuantizationPlan:
    """Nothing tells this format's scales from weights, so none of its tensors may be cast."""
    kept = with_settings_of(config, output.options.config)
    cast = [n for n, i in tensors.items() if n in source.names and source.info(n).dtype != i.dtype]
    if cast and kept != config:
        raise Error(listing(_OPAQUE, cast))
    return QuantizationPlan({}, kept, follows=kept != config)


def _unquantized(
    output: OutputMetadata, tensors: Mapping[str, TensorInfo], config: Mapping[str, Any]
) -> QuantizationPlan:
    """Unless codes are saved under their own names, with the caller's settings to describe them."""
    options = output.options
    if options.source:
        return QuantizationPlan(
            {}, dict(config), follows=not (options.source.encoded or options.source.extras)
        )
    kept = options.config if _has_codes(tensors, options.config) else {}
    return QuantizationPlan(
        {}, with_settings_of(config, kept), follows=not settings_in(options.source_config)
    )


def _has_codes(tensors: Mapping[str, TensorInfo], config: Mapping[str, Any]) -> bool:
    given = Decoded(Listed(tensors, config))
    unknown = given.refusal and any(dtype not in FLOATS for _, dtype in tensors.values())
    return bool(unknown or given.encoded)
