"""This module reads MindSpeed's checkpoints, whose names show how the model was built."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from dcp_hf.catalog import Catalog
from dcp_hf.conversion import manifest
from dcp_hf.conversion.megatron.arguments import fields_of, scalar_fields
from dcp_hf.conversion.megatron.recorded_settings import mindspeed_settings, recorded_config
from dcp_hf.conversion.megatron.torch_dist import check_unquantized, latest_iteration
from dcp_hf.conversion.piece_map import PieceMap
from dcp_hf.errors import Error, Problems
from dcp_hf.families import Architecture, require_architecture
from dcp_hf.layouts.megatron.torch_dist.files import RELEASE
from dcp_hf.layouts.mindspeed.files import rank_files
from dcp_hf.layouts.mindspeed.options import MindSpeedOptions
from dcp_hf.layouts.mindspeed.tensors import MindSpeedRank
from dcp_hf.pieces import Window
from dcp_hf.storage import folder
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.distcp.archives import locate_models
from dcp_hf.storage.files import StorePath

_UNTIE = "untie_embeddings_and_output_weights"
_SIZES = "Give the sizes and options that it was saved with"
_UNKNOWN = f"The layout has no place for these tensors, which would be lost. {_SIZES}:"
_UNLIKE = f"These do not have the layout's shapes. {_SIZES}, and the model's own source:"


def read_mindspeed(files: Checkpoint, catalog: Catalog, options: MindSpeedOptions) -> PieceMap:
    """Returns where the latest iteration holds each tensor of the Hugging Face `catalog`."""
    check_unquantized(catalog)
    architecture, iteration = require_architecture(catalog), latest_iteration(files.folder)
    piece_map, problems = PieceMap(), Problems()
    converted = _converted_with(files.folder) if iteration == files.folder / RELEASE else {}
    settings = None
    for file, coordinates in rank_files(options):
        if not (iteration / file).is_listed():
            raise Error(f"{iteration} has no {file}. {_SIZES}.")
        located, arguments = locate_models(iteration / file, MindSpeedRank.tensor_name)
        settings = settings or mindspeed_settings(fields_of(arguments))
        stated = scalar_fields(arguments) or converted
        _check_arguments(stated, architecture, options, iteration / file)
        chunk = partial(MindSpeedRank.chunk, options)
        saved = {chunk((model,))[1] + name: tensor for (model, name), tensor in located.items()}
        shapes = {name: tensor.shape for name, tensor in saved.items()}
        tensors = MindSpeedRank(architecture, options, coordinates, shapes).tensors
        for name, (storage, shape, strides, offset) in saved.items():
            if (expr := tensors.get(name)) is None:
                problems.add(_UNKNOWN, f"{name} in {file}")
            elif expr.shape != shape:
                problems.add(_UNLIKE, f"{name} is {shape} in {file}, not {expr.shape}")
            else:
                for window in Window.box([0] * len(shape), shape, strides, offset):
                    # A head that is known to be tied is a replica like any other.
                    framework_name = "" if _UNTIE in stated else name
                    piece_map.add(
                        storage, expr.pieces(window), framework_name=framework_name, expr=expr
                    )
    problems.raise_any()
    if settings:
        piece_map.config = recorded_config(catalog.config, settings, iteration)
    return piece_map


def _converted_with(root: StorePath) -> dict[str, object]:
    """Returns the options in a conversion's manifest, since its files record no arguments.

    The result is empty if the manifest is absent or damaged.
    """
    if (path := root / manifest.NAME).is_listed():
        with suppress(Error):
            record = manifest.Manifest.decode(path.read_all(folder.MAX_INDEX_BYTES), str(path))
            return scalar_fields(record.options)
    return {}


def _check_arguments(
    stated: Mapping[str, object],
    architecture: Architecture,
    options: MindSpeedOptions,
    where: object,
) -> None:
    """Raises if a recorded argument differs that changes a tensor's content but not its shape."""
    expected: dict[str, object] = {"num_attention_heads": architecture.sizes.heads}
    if architecture.tied:
        expected[_UNTIE] = False
    if options.tp > 1 and options.moe_tp_extend_ep is not None:
        expected["moe_tp_extend_ep"] = options.moe_tp_extend_ep
    for name, value in expected.items():
        if stated.get(name, value) != value:
            raise Error(
                f"{where} was saved with {name}={stated[name]!r}, but the options and the "
                f"source's config.json mean {value!r}. {_SIZES}, and the model's own source."
            )
