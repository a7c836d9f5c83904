"""This module reads Megatron's `torch_dist` checkpoints, of any parallel sizes and layer spec."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from dcp_hf.catalog import Catalog
from dcp_hf.conversion.megatron.arguments import saved_model_settings
from dcp_hf.conversion.megatron.recorded_settings import recorded_config
from dcp_hf.conversion.piece_map import PieceMap
from dcp_hf.errors import Error, Problems
from dcp_hf.families import Architecture, require_architecture
from dcp_hf.families.layer_settings import SLIDING, section
from dcp_hf.layouts.layout import Binding
from dcp_hf.layouts.megatron.hybrid import HYBRID_FINAL_NORM
from dcp_hf.layouts.megatron.layout import MegatronLayout
from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.layouts.megatron.rules import HEAD, within_model
from dcp_hf.layouts.megatron.torch_dist.files import BACKENDS, COMMON, RELEASE, SWIFT, TRACKER
from dcp_hf.layouts.megatron.torch_dist.options import DistOptions
from dcp_hf.pieces import Shape
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.storage import folder
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.distcp import metadata
from dcp_hf.storage.distcp.archives import ArchivedTensor, locate
from dcp_hf.storage.distcp.metadata import ByteRange, DcpChunk
from dcp_hf.storage.files import StorePath, read_json
from dcp_hf.storage.header import check_count
from dcp_hf.tensors.local import Shard
from dcp_hf.tensors.megatron.shards import stored_shards

_NOT_WEIGHTS = re.compile(
    r"(?:chained_[0-9]+\.)*(?:optimizer|opt_param_scheduler|rng_state|rerun_state_machine)\b"
    r"|.*_extra_state$"
)
_WRAPPERS = re.compile(r"(?:(?:model[0-9]*|module)\.)*")
# Newer releases keep under this key what older ones have in common.pt.
_COMMON_STATE = "common_state/shard_0_1"

_UNKNOWN = "No rule places these tensors, which would be lost:"
_ABSENT = "The source has no place for these tensors. Give the checkpoint that the model follows:"
_UNLIKE = "These do not have the shapes that config.json implies. Give the model's own source:"
_TIED = "config.json ties the head to the embedding. Give a source that does not, for:"
_TWICE = "Several of the checkpoint's tensors stand for each of these. Save one model, once:"


def read_torch_dist(files: Checkpoint, catalog: Catalog, options: DistOptions) -> PieceMap:
    """Returns where the latest iteration holds each tensor of the Hugging Face `catalog`."""
    iteration = _finished_iteration(files.folder)
    check_unquantized(catalog)
    architecture = require_architecture(catalog)
    family = architecture.family
    chunks, objects = metadata.MetadataFile(iteration).read(
        lambda key: not _NOT_WEIGHTS.match(key), _COMMON_STATE.__eq__
    )
    if not chunks:
        raise Error(f"{iteration} holds no weights of a model: check the path.")
    # Only megatron-core's own Gated DeltaNet splits its projection, and so tells whose layers ran.
    if "q_gate" in family.roles and not any(
        ".in_proj.weight.query" in chunk.key for chunk in chunks
    ):
        raise Error(
            f"{iteration} is not from megatron-core's own attention layers, and does not show how "
            "they order their rows. Load it into its model, and save that with HFWriter."
        )
    # The bridges give fields such as `window_size` meanings of their own for these layers.
    if family.layer_sizes and SLIDING in section(architecture.sizes.config, "rope_parameters"):
        raise Error(
            f"{iteration} does not show the window and the RoPE of each of a {family.name} model's "
            "layers. Load it into its model, and save that with HFWriter."
        )
    common = _common_file(iteration) or objects.get(_COMMON_STATE)
    paired = "mamba_x" not in family.roles and any(HYBRID_FINAL_NORM in c.key for c in chunks)
    model_settings = saved_model_settings(common, family, options, iteration, hybrid=paired)
    model_settings = replace(model_settings, mtp_span=architecture.mtp_span)

    places = locate(chunks, integers=bool(architecture.routing_tables()))
    located = list(zip(chunks, places, strict=True))
    shapes: dict[str, Shape] = {}
    for count, shard in enumerate(
        shard for pair in located for shard in _shards(*pair, model_settings)
    ):
        check_count(count, iteration)
        if shapes.setdefault(str(shard.name), shard.shape) != shard.shape:
            raise Error(f"{iteration} gives {shard.name} two shapes: save one model, once.")
    try:
        layout = MegatronLayout(catalog, replace(model_settings, compute=None), shapes)
    except Error as error:
        raise Error(f"The arguments in {iteration} do not fit the source. {error}") from None
    bindings = _bindings(layout, architecture, shapes)

    piece_map, filled, problems = PieceMap(), Counter[str](), Problems()
    for chunk, where in located:
        for shard in _shards(chunk, where, model_settings):
            expr, shift, padded = bindings[str(shard.name)]
            pieces = [piece for window in shard.windows for piece in expr.pieces(window)]
            piece_map.add(where.storage, pieces, shift, expr=expr if padded else None)
            for source, window in pieces:
                filled[source.name if source else ""] += window.numel
    # The map would take a second tensor with the same elements for a replica.
    for name, shape in piece_map.shapes.items():
        if filled[name] > math.prod(shape):
            problems.add(_TWICE, name)
    problems.raise_any()
    if model_settings.compute:
        piece_map.config = recorded_config(catalog.config, model_settings.compute, iteration)
    return piece_map


def check_unquantized(catalog: Catalog) -> None:
    """Raises if the source is quantized, since its tensors then are not the checkpoint's."""
    if DequantizedCatalog(catalog).quantized_weights:
        raise Error(
            "The source is quantized, and a Megatron checkpoint is not. Give as source the result "
            "of converting it with a dtype."
        )


def latest_iteration(root: StorePath) -> StorePath:
    """Returns the iteration's folder that the tracker file names, or else `root` itself."""
    if (root / metadata.NAME).is_listed() or not (root / TRACKER).is_listed():
        return root
    latest = (root / TRACKER).read_all(100).decode("utf-8-sig", errors="replace").strip()
    if not re.fullmatch(f"{RELEASE}|[0-9]+", latest):
        raise Error(f"{root / TRACKER} names no iteration: give the iteration's own folder.")
    return root / (RELEASE if latest == RELEASE else f"iter_{int(latest):07}")


def _finished_iteration(root: StorePath) -> StorePath:
    """Returns the latest iteration's folder, and raises unless it is a finished `torch_dist`."""
    iteration = latest_iteration(root)
    if not (iteration / BACKENDS).is_listed():
        raise Error(
            f"{iteration} has no {BACKENDS}, so it is no finished torch_dist checkpoint. Give an "
            f"iter_* folder, or the one with {TRACKER}. Of checkpoints with mp_rank_*, only "
            "MindSpeed's are read."
        )
    if iteration.parent.name == SWIFT and not any(
        f.name.endswith(".distcp") for f in iteration.children()
    ):
        raise Error(
            f"{iteration.parent} holds no tensors of its own: give the folder that contains it."
        )
    backends = read_json(iteration / BACKENDS, folder.MAX_CONFIG_BYTES)
    kind, version = backends.get("sharded_backend"), backends.get("sharded_backend_version", 1)
    if (kind, version) != ("torch_dist", 1):
        raise Error(
            f"{iteration} is in the format {kind!r}, version {version!r}: save it as torch_dist."
        )
    return iteration


def _common_file(iteration: StorePath) -> ByteRange | None:
    """Returns the bytes of `common.pt`, if the checkpoint has that file."""
    if not (iteration / COMMON).is_listed():
        return None
    with (iteration / COMMON).open_ranges() as (_, file):
        return ByteRange(file, 0, file.size)


def _shards(
    chunk: DcpChunk, where: ArchivedTensor, model_settings: MegatronSettings
) -> Iterator[Shard]:
    """Returns the shards of the model's tensors that one stored chunk holds."""
    key = model_settings.gpt_name(_WRAPPERS.sub("", chunk.key, count=1))
    return stored_shards(key, chunk.whole, chunk.start, chunk.shape, where.strides, where.offset)


def _bindings(
    layout: MegatronLayout, architecture: Architecture, shapes: Mapping[str, Shape]
) -> dict[str, Binding]:
    """Returns the binding of each saved tensor, padded to exactly that tensor's shape."""
    bindings, problems = {}, Problems()
    for name, shape in shapes.items():
        if (binding := layout.bind(name)) is None:
            problems.add(_UNKNOWN, name)
            continue
        expr = binding.expr
        if binding.padded and shape[:1] > expr.shape[:1]:
            expr = expr.padded(shape[0])
        if absent := [
            source.name for source in expr.sources() if source.name not in layout.catalog.names
        ]:
            problems.add(_ABSENT, f"{name} ({absent[0]})")
        elif expr.shape != shape:
            problems.add(_UNLIKE, f"{name} is {shape}, not {expr.shape}")
        elif architecture.tied and binding.padded and within_model(name) == HEAD:
            problems.add(_TIED, name)
        bindings[name] = binding._replace(expr=expr)
    problems.raise_any()
    return bindings
