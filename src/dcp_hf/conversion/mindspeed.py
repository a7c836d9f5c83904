"""Opens a checkpoint of MindSpeed's, whose names show how its model was built."""

from dcp_hf.catalog import Catalog
from dcp_hf.conversion.regathered import Patchwork
from dcp_hf.conversion.torch_dist import check_plain, latest_iteration
from dcp_hf.errors import Error, Problems
from dcp_hf.families import Architecture, registry
from dcp_hf.layouts.mindspeed.files import rank_files
from dcp_hf.layouts.mindspeed.options import MindSpeedOptions
from dcp_hf.layouts.mindspeed.tensors import MindSpeedRank
from dcp_hf.pieces import Window
from dcp_hf.storage import folder
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.distcp.archives import locate_models

_SIZES = "Give the sizes and options that it was saved with"
_UNKNOWN = f"The layout has no place for these tensors, which would be lost. {_SIZES}:"
_UNLIKE = f"These do not have the layout's shapes. {_SIZES}, and the model's own source:"


def read_mindspeed(files: Checkpoint, catalog: Catalog, options: MindSpeedOptions) -> Patchwork:
    check_plain(catalog)
    family = registry.family(catalog.config.get("model_type"))
    architecture, place = (
        Architecture(family, catalog.config, catalog),
        latest_iteration(files.folder),
    )
    patchwork, problems = Patchwork(), Problems()
    for file, position in rank_files(options):
        if not folder.listed(place / file):
            raise Error(f"{place} has no {file}. {_SIZES}.")
        held = {
            MindSpeedRank.chunk(options, (model,))[1] + name: found
            for (model, name), found in locate_models(place / file, MindSpeedRank.spelled).items()
        }
        shapes = {name: found.shape for name, found in held.items()}
        tensors = MindSpeedRank(architecture, options, position, shapes).tensors
        for name, (storage, shape, strides, offset) in held.items():
            if (expr := tensors.get(name)) is None:
                problems.add(_UNKNOWN, f"{name} in {file}")
            elif expr.shape != shape:
                problems.add(_UNLIKE, f"{name} is {shape} in {file}, not {expr.shape}")
            else:
                for window in Window.box([0] * len(shape), shape, strides, offset):
                    patchwork.add(storage, expr.pieces(window))
    problems.raise_any()
    return patchwork
