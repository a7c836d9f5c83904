"""This module maps the model in an ordinary DCP checkpoint onto Hugging Face's tensors."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from dcp_hf.catalog import FLOATS, Listed, TensorInfo, dtype_name
from dcp_hf.config_overrides.overrides import Overrides
from dcp_hf.conversion.dcp.keys import model_keys
from dcp_hf.conversion.dcp.options import DcpOptions
from dcp_hf.conversion.piece_map import PieceMap
from dcp_hf.errors import Error, Problems, listing
from dcp_hf.families import architecture_of
from dcp_hf.layouts.layout import Binding, Layout
from dcp_hf.layouts.torchtitan import rules as torchtitan
from dcp_hf.layouts.torchtitan.layout import TOWER
from dcp_hf.layouts.transformers.classes import CandidateClasses
from dcp_hf.layouts.transformers.layout import STALE_BUFFERS, VOCABULARY
from dcp_hf.pieces import Stored, Window
from dcp_hf.planners.save.global_plan import GlobalSavePlan
from dcp_hf.planners.save.local_plan import summarize
from dcp_hf.planners.save.options import OutputMetadata, SaveOptions
from dcp_hf.quant.schemes import unquantized
from dcp_hf.requirements import unusable
from dcp_hf.saving.planning import plan_global, plan_local, settle_regions
from dcp_hf.state_dict.signature import Items
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.distcp.archives import locate
from dcp_hf.storage.distcp.metadata import MetadataFile
from dcp_hf.storage.files import StorePath

_OWN_SOURCE = (
    "Give as source the checkpoint that the run started from, or if the model was changed, a "
    "folder with its own config.json"
)
_UNKNOWN = (
    f"The source's model has no place for these tensors, which would be lost. {_OWN_SOURCE}. To "
    "leave them out, name them in skip_keys:"
)
_UNLIKE = f"These do not have the shapes that the source gives them. {_OWN_SOURCE}:"
_INCOMPLETE = f"The checkpoint and the source's model differ in these tensors. {_OWN_SOURCE}:"
_QUANTIZED = (
    "These weights are saved quantized. Load the checkpoint into its model with dcp.load, and save "
    "that with HFWriter:"
)


def read_dcp(place: StorePath, source: Checkpoint, options: DcpOptions) -> PieceMap:
    """Returns where the checkpoint in `place` holds each tensor of a model like `source`'s."""
    save, saved = SaveOptions(checkpoint=source), MetadataFile(place)
    tensors = saved.tensors()
    keys, left_out = model_keys(tensors, _known_names(save), options)
    infos = {name: tensors[key] for name, key in keys.items()}
    output, layout = _layout_of(save, infos)
    if rows := _grown_vocabulary(layout, infos):
        save = replace(save, overrides=Overrides.of({"vocab_size": rows}))
        output, layout = _layout_of(save, infos)
    bindings = _bindings(output, layout, infos, keys)
    plan = _plan_save(save, {name: infos[name] for name in bindings})

    piece_map, names = PieceMap(), {keys[name]: name for name in bindings}
    piece_map.config, piece_map.carried = plan.config, plan.carried
    piece_map.left_out = sorted([*left_out, *(key for key in keys.values() if key not in names)])
    # Of the keys that stand for one stored tensor, as tied ones do, the first supplies it.
    suppliers: dict[str, str] = {}
    chunks, _ = saved.read(names.__contains__, lambda _: False)
    for chunk, where in zip(chunks, locate(chunks, integers=True), strict=True):
        expr, shift, _ = bindings[names[chunk.key]]
        for window in Window.box(chunk.start, chunk.shape, where.strides, where.offset):
            pieces = list(expr.pieces(window))
            whole = len(pieces) == 1 and (stored := pieces[0][0]) and stored.shape == chunk.whole
            if whole and stored and suppliers.setdefault(stored.name, chunk.key) != chunk.key:
                piece_map.add_tied(where.storage, pieces, shift, chunk.key)
            else:
                piece_map.add(where.storage, pieces, shift, chunk.key)
    for original, duplicates in output.duplicates.items():
        for name, must_equal in duplicates:
            if name in plan.tensors and name not in plan.carried:
                piece_map.duplicate(original, name, must_equal=must_equal)
    if lacking := sorted(plan.tensors.keys() - piece_map.pieces.keys() - set(plan.carried)):
        raise Error(listing(f"The files in {place} do not add up to these tensors:", lacking))
    return piece_map


def _known_names(save: SaveOptions) -> Callable[[str], bool]:
    """Returns a test for the names that a state dict of the source's model may have."""
    if not isinstance(save.config.get("model_type"), str):
        raise Error(f"The source has no config.json with a model_type. {_OWN_SOURCE}.")
    catalog = save.source or Listed({}, unquantized(save.config))
    names, classes = set(catalog.names), CandidateClasses(catalog)
    # The config need not name the class that was trained, or any class.
    if references := list(filter(classes.is_whole, classes.references())):
        names.update(name for reference in references for name in reference.tensors)
    elif architecture := architecture_of(catalog):
        names.update(stored.name for stored in architecture.expected_tensors())
    elif problem := unusable("transformers"):
        raise Error(f"Only transformers can explain the names of this model's tensors. {problem}")
    # The base model's names lack the first part.
    names.update([name.partition(".")[2] for name in names if name.count(".") > 1])
    if save.config["model_type"] not in torchtitan.ADJACENT_PAIRS:
        return names.__contains__
    return lambda name: name in names or _is_torchtitans(name)


def _is_torchtitans(name: str) -> bool:
    # The tower has no rules. An optimizer's keys start with a weight's name, and then go on.
    in_tower = name.startswith(TOWER) and name.endswith((".weight", ".bias"))
    return in_tower or torchtitan.rule_for(name) is not None


def _state_dict(infos: Mapping[str, TensorInfo]) -> Items:
    """Returns the flattened state dict of these tensors, on the meta device."""
    return [
        ((name,), torch.empty(shape, dtype=dtype, device="meta"))
        for name, (shape, dtype) in infos.items()
    ]


def _layout_of(save: SaveOptions, infos: Mapping[str, TensorInfo]) -> tuple[OutputMetadata, Layout]:
    """Returns the checkpoint that a save of these tensors would make, and their layout."""
    items = _state_dict(infos)
    output = save.output(summarize(save, items))
    (group,) = output.detector.groups(items)
    return output, group.layout


def _grown_vocabulary(layout: Layout, infos: Mapping[str, TensorInfo]) -> int | None:
    """Returns the rows of the embedding and head, if they are more than the source has."""
    for name, (shape, _) in infos.items():
        binding = layout.bind(name)
        if binding and (binding.padded or VOCABULARY.search(name)):
            before = binding.expr.shape
            if before[1:] == shape[1:] and before[:1] < shape[:1]:
                return shape[0]
    return None


def _bindings(
    output: OutputMetadata, layout: Layout, infos: Mapping[str, TensorInfo], keys: Mapping[str, str]
) -> dict[str, Binding]:
    """Returns the binding of each tensor that is to be converted, or raises with every offender."""
    bindings, problems = {}, Problems()
    for name, (shape, dtype) in infos.items():
        binding, reference = layout.bind(name), output.reference
        # The model's class may have a head that the source lacks.
        if binding is None and reference and reference.has(name):
            binding = Binding(Stored(name, tuple(reference.tensors[name].shape)))
        if binding is None:
            if not name.endswith(STALE_BUFFERS):
                problems.add(_UNKNOWN, keys[name])
            continue
        expr = binding.expr
        # Without a family, only the model shows what shape a new vocab_size implies.
        if output.amended and isinstance(expr, Stored) and not output.architecture:
            expr = Stored(expr.name, shape)
        first = next(expr.sources()).name
        if dtype not in FLOATS and (
            first not in output.names or output.info(first).dtype in FLOATS
        ):
            problems.add(_QUANTIZED, f"{keys[name]} is {dtype_name(dtype)}")
        elif expr.shape != shape:
            problems.add(_UNLIKE, f"{keys[name]} is {shape}, not {expr.shape}")
        bindings[name] = binding._replace(expr=expr)
    problems.raise_any()
    return bindings


def _plan_save(save: SaveOptions, infos: Mapping[str, TensorInfo]) -> GlobalSavePlan:
    """Plans a save of the tensors, which proves that they are the whole model."""
    try:
        local_plans = [(plan_local(save, _state_dict(infos)).plan, [0])]
        return plan_global(save, settle_regions(save, local_plans, 0, []), [""])
    except Error as error:
        # A save's remedies are about ranks and planners, which a conversion does not have.
        if offenders := [line[2:] for line in str(error).split("\n") if line.startswith("  ")]:
            raise Error("\n  ".join([_INCOMPLETE, *offenders])) from None
        raise
