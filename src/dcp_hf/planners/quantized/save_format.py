"""This module decides which weights a save stores quantized, and makes `config.json` agree."""

import warnings
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dcp_hf import model_config
from dcp_hf.catalog import FLOATS, Listed, TensorInfo
from dcp_hf.errors import Error, Problems, listing
from dcp_hf.planners.quantized.selection import QuantizationSelector, is_never_scaled, modules_of
from dcp_hf.planners.save.options import OutputMetadata
from dcp_hf.quant import formats
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.encoding import QuantFormat, obstacle_to_encoding
from dcp_hf.quant.schemes import (
    CONFIG_KEY,
    EXPERT_DTYPE,
    settings_in,
    unquantized,
    with_settings_of,
)
from dcp_hf.quant.schemes.editing import config_edited
from dcp_hf.quant.weights import BLOCK, QuantizedWeight, clamp_block_shape

_ONLY_AS_STORED = (
    "The state dict holds these weights as the source's quantized tensors, which can be saved only "
    "as they are, along with all the source's other quantized weights. Leave out dtype and "
    "quantize, and change the result with `dcp-hf convert`:"
)
_UNWRITABLE = (
    'quantize="source" cannot reproduce these weights, since the source has each with {}. Name a '
    'scheme, such as "int4" or "fp8", or leave quantize out:'
)
_UNGROUPED = (
    'quantize="{}" needs inputs in multiples of {}, and these weights have others. Choose {}:'
)
_BLOCKS = (BLOCK, (64, 64), (32, 32), (16, 16))
_PARTIAL = (
    'quantize="fp8" needs widths in multiples of {}, since transformers misreads partial blocks. '
    'This model and its experts have {}. Choose quantize="fp8-channel".'
)
_STACKING = (
    "Where it stacks a layer's experts, transformers 5.27 {}. compressed-tensors and HFReader read "
    'these weights. For transformers, choose quantize="int4":'
)
_MISREAD_EXPERTS = {
    "nvfp4": _STACKING.format("ignores their NVFP4 tensor scales, and loads a wrong model"),
    "mxfp8": _STACKING.format("fails to load them in MXFP8"),
}
_MIXED = (
    "No one quantization_config describes these FP8 weights together with the others. Pass "
    'quantize="fp8" to quantize them all alike, or a dtype to dequantize them:'
)
_UNDECODABLE = (
    "config.json describes a format that is saved only as it is stored, and these tensors would "
    'have another dtype. For an unquantized model, pass HFWriter(config={"quantization_config": '
    "None}):"
)

# For each weight that the model holds quantized, the format in which its data would be saved. It is
# None for a weight that the model holds as the source's own tensors.
HeldFormats = Mapping[str, QuantFormat | None]


class SaveFormat(NamedTuple):
    """A `SaveFormat` has the weights that a save stores quantized, and the config that says so."""

    weights: dict[str, QuantizedWeight]
    config: dict[str, Any]
    # Whether the checkpoint is quantized as the source is, so that the source's scales of
    # activations and its side files about quantization still apply.
    like_source: bool = False


def choose_format(
    output: OutputMetadata,
    tensors: Mapping[str, TensorInfo],
    config: Mapping[str, Any],
    held: HeldFormats,
    carried: Set[str],
) -> SaveFormat:
    """Chooses from `quantize=`, from the source's format, and from what the model holds quantized.

    `tensors` and `config` are those of the checkpoint as it would be without quantization.
    """
    source, quantize = output.options.source, output.options.quantize
    if output.options.scheme_checkpoint and (original := output.options.scheme_source) and source:
        original.check_decodable("Leave out quantize.")
        ready = source.quantized_weights.keys()
        return _source_format(original, original.config, tensors, config, {}, ready)
    if source and quantize not in (None, "source"):
        source.check_decodable("Leave out quantize.")
    if source and source.unsupported_reason:
        return _undecodable_format(output, source, tensors, config)
    # Transformer Engine keeps every linear layer in FP8, also those that no loader would scale.
    held = {
        name: format
        for name, format in held.items()
        if not (format and is_never_scaled(name, output.architecture))
        or (source and name in source.quantized_weights)
    }
    if source and (quantize == "source" or _keeps_source(output, source, tensors, held, carried)):
        return _source_format(source, output.options.source_config, tensors, config, held, carried)
    if as_stored := [name for name, format in held.items() if format is None]:
        raise Error(listing(_ONLY_AS_STORED, as_stored))

    if quantize and quantize != "source":
        format = _fitted(formats.format_for(quantize, tensors), output, tensors, held)
        selector = QuantizationSelector(output, tensors, format)
        # MXFP4 is used for some layers only, and leaves those that it cannot hold.
        if quantize != "mxfp4":
            _check_inputs(quantize, selector, tensors)
        chosen = selector.choose(held.keys())
        experts = [name for name in chosen if ".experts." in name]
        if quantize in _MISREAD_EXPERTS and experts and output.options.writes_config:
            warnings.warn(listing(_MISREAD_EXPERTS[quantize], experts), stacklevel=1)
    elif held:
        format, in_source = _common_format(tensors, held), source and source.quantized_weights
        selector = QuantizationSelector(output, tensors, format)
        # Carried weights are quantized like the model's, so that one config describes both.
        quantizable = (
            name
            for name in sorted(carried)
            if (name in in_source if in_source else selector.is_quantizable(name))
        )
        chosen = [*held, *selector.storable(quantizable)]
    else:
        return _unquantized_format(output, tensors, config)
    scheme = formats.settings_for(format, selector.excluded_modules(set(chosen)))
    settings: dict[str, Any] = {CONFIG_KEY: scheme}
    if EXPERT_DTYPE in {*config, *output.options.source_config} and scheme["quant_method"] == "fp8":
        settings[EXPERT_DTYPE] = "fp8"
    config = selector.with_loader_settings(config)
    return SaveFormat(_describe_weights(tensors, chosen, format, settings), {**config, **settings})


def with_current_settings(
    present: Mapping[str, Any], settings: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
) -> Mapping[str, Any]:
    """Returns a folder's `present` config, for a save whose own config has only `settings`.

    If there are none, the folder's quantization settings stay as long as they fit the new tensors.
    """
    if settings or not _has_qdata(tensors, present):
        return {**unquantized(present), **settings}
    return present


def _fitted(
    format: QuantFormat,
    output: OutputMetadata,
    tensors: Mapping[str, TensorInfo],
    held: HeldFormats,
) -> QuantFormat:
    """Shrinks FP8's blocks until neither the model's width nor an expert ends in a partial one.

    transformers misreads partial blocks where it dequantizes, and these weights are too many to
    leave. Data that is already in blocks of the usual size keeps those, unless it is the model's
    own and has experts with partial blocks, which transformers loads nowhere. A sync's receiver has
    no new config to read, so it gets the source's blocks.
    """
    source, width = output.options.source, model_config.text_of(output.config).get("hidden_size")
    in_source = source.scheme.block_shapes if source and source.quantized_weights else []
    if format.block_shape != BLOCK or BLOCK in in_source or not isinstance(width, int):
        return format
    in_model = BLOCK in {each.block_shape for each in held.values() if each}
    if not output.options.writes_config:
        smaller = (block for block in _BLOCKS if block in in_source and not in_model)
        return format._replace(block_shape=next(smaller, BLOCK))
    experts = {shape for name, (shape, _) in tensors.items() if formats.is_expert(name, shape)}
    if in_model and not any(formats.has_partial_block(shape, BLOCK) for shape in experts):
        return format
    sizes = sorted({width}.union(*experts))
    for block in _BLOCKS:
        if not any(formats.has_partial_block((size, size), block) for size in sizes):
            return format._replace(block_shape=block)
    if output.config.get("model_type"):
        raise Error(_PARTIAL.format(_BLOCKS[-1][0], ", ".join(map(str, sizes))))
    return format


def _check_inputs(
    quantize: str, selector: QuantizationSelector, tensors: Mapping[str, TensorInfo]
) -> None:
    """Raises for linear layers whose inputs do not make up whole groups of the scheme."""
    multiples = {name: formats.input_multiple(each) for name, each in formats.FORMATS.items()}
    inputs = {
        name: shape[1]
        for name, (shape, _) in tensors.items()
        if len(shape) == 2 and shape[1] % multiples[quantize] and name.endswith(".weight")
        if selector.is_quantizable(name)
    }
    if inputs:
        fitting = [n for n, size in multiples.items() if not any(i % size for i in inputs.values())]
        heading = _UNGROUPED.format(quantize, multiples[quantize], " or ".join(map(repr, fitting)))
        raise Error(listing(heading, [f"{name} has {size}" for name, size in inputs.items()]))


def _keeps_source(
    output: OutputMetadata,
    source: DequantizedCatalog,
    tensors: Mapping[str, TensorInfo],
    held: HeldFormats,
    carried: Set[str],
) -> bool:
    """Returns whether a save keeps the source's format although it was not asked to.

    It does if the model is quantized exactly as the source is, or if all tensors are carried.
    """
    if output.options.quantize or output.options.dtype:
        return False
    in_model = tensors.keys() - carried
    if not held:
        return not in_model
    for name, format in held.items():
        weight = source.quantized(name)
        stored = weight and QuantFormat.of(weight)
        if format and not (stored and stored._replace(scale_dtype=format.scale_dtype) == format):
            return False
    return in_model & source.quantized_weights.keys() == held.keys()


def _source_format(
    source: DequantizedCatalog,
    source_config: Mapping[str, Any],
    tensors: Mapping[str, TensorInfo],
    config: Mapping[str, Any],
    held: HeldFormats,
    carried: Set[str],
) -> SaveFormat:
    """Quantizes each weight as the source does, and lists new modules as not quantized."""
    source.prefetch_headers(tensors)
    weights, problems = {}, Problems()
    for name, (shape, _) in tensors.items():
        if (weight := source.quantized(name)) is None:
            continue
        obstacle = None if name in held or name in carried else obstacle_to_encoding(weight)
        if obstacle := "another shape" if weight.shape != shape else obstacle:
            problems.add(_UNWRITABLE.format(obstacle), name)
        if kept := held.get(name):
            scale = replace(weight.scale, info=weight.scale.info._replace(dtype=kept.scale_dtype))
            weight = replace(weight, operands={"qdata": weight.qdata, "scale": scale})
        weights[name] = weight
    problems.raise_any()
    config = with_settings_of(config, source_config)
    added = modules_of(tensors, tensors.keys() - source.names.keys())

    def with_added(settings: Mapping[str, Any]) -> dict[str, Any]:
        keys = source.scheme.exclusions
        key = next((key for key in keys if isinstance(settings.get(key), list)), keys[0])
        return {**settings, key: [*(settings.get(key) or ["lm_head"]), *added]}

    config = config_edited(config, with_added) if added else config
    return SaveFormat(weights, dict(config), like_source=True)


def _describe_weights(
    tensors: Mapping[str, TensorInfo],
    chosen: list[str],
    format: QuantFormat,
    config: Mapping[str, Any],
) -> dict[str, QuantizedWeight]:
    """Describes the chosen weights as a reader of `config` would, so that the two cannot differ."""
    others = {name: tensors[name] for name in tensors.keys() - set(chosen)}
    stored: dict[str, TensorInfo] = {}
    for name in chosen:
        stored |= formats.stored_as(name, tensors[name].shape, format)
    written = DequantizedCatalog(Listed(others | stored, config))
    if clashing := sorted(
        n for n in others if n in stored or (n not in written.names and n not in written.extras)
    ):
        heading = "The format needs these names for its scales. Rename or drop the tensors:"
        raise Error(listing(heading, clashing))
    weights = {name: weight for name in chosen if (weight := written.quantized(name))}
    assert len(weights) == len(chosen)
    return weights


def _common_format(tensors: Mapping[str, TensorInfo], held: HeldFormats) -> QuantFormat:
    """Returns one format that stores the data of all held weights unchanged, or raises."""
    by_name = {name: format for name, format in held.items() if format}
    distinct = list(dict.fromkeys(by_name.values()))
    misfits: list[str] = []
    for format in distinct:
        misfits = [
            name
            for name, other in by_name.items()
            if other.qdata_dtype != format.qdata_dtype
            or clamp_block_shape(other.block_shape, shape := tensors[name].shape)
            != clamp_block_shape(format.block_shape, shape)
            or not formats.can_hold(name, shape, format)
        ]
        if not misfits:
            same_scales = len({(other.scale_dtype, other.power_of_two) for other in distinct}) == 1
            return (
                format
                if same_scales
                else format._replace(scale_dtype=torch.float32, power_of_two=False)
            )
    raise Error(listing(_MIXED, misfits))


def _undecodable_format(
    output: OutputMetadata,
    source: DequantizedCatalog,
    tensors: Mapping[str, TensorInfo],
    config: Mapping[str, Any],
) -> SaveFormat:
    """Keeps the settings of a format that cannot be decoded.

    Nothing tells such a format's scales from its weights, so none of its tensors may be cast.
    """
    kept = with_settings_of(config, output.options.config)
    cast = [n for n, i in tensors.items() if n in source.names and source.info(n).dtype != i.dtype]
    if cast and kept != config:
        raise Error(listing(_UNDECODABLE, cast))
    return SaveFormat({}, kept, like_source=kept != config)


def _unquantized_format(
    output: OutputMetadata, tensors: Mapping[str, TensorInfo], config: Mapping[str, Any]
) -> SaveFormat:
    """Quantizes nothing.

    A save without a source may hold quantized data as ordinary tensors, and then keeps the caller's
    settings that describe them.
    """
    options = output.options
    if source := options.source:
        return SaveFormat(
            {}, dict(config), like_source=not (source.quantized_weights or source.extras)
        )
    kept = options.config if _has_qdata(tensors, options.config) else {}
    like_source = not settings_in(options.source_config)
    return SaveFormat({}, with_settings_of(config, kept), like_source)


def _has_qdata(tensors: Mapping[str, TensorInfo], config: Mapping[str, Any]) -> bool:
    """Returns whether a reader of `config` would take any of these tensors for quantized data."""
    catalog = DequantizedCatalog(Listed(tensors, config))
    undecodable = catalog.unsupported_reason and any(
        dtype not in FLOATS for _, dtype in tensors.values()
    )
    return bool(undecodable or catalog.quantized_weights)
