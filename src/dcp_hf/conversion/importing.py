"""Opens another stack's files by running its declaration backwards.

Finds the tensors in a file that is not safetensors, by following its frame.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from dcp_hf.catalog import FLOATS, Catalog, Listed, TensorInfo
from dcp_hf.conversion import manifest
from dcp_hf.conversion.checks import check_config
from dcp_hf.conversion.imported import ImportedCheckpoint
from dcp_hf.conversion.manifest import Manifest
from dcp_hf.conversion.megatron.mindspeed import read_mindspeed
from dcp_hf.conversion.megatron.torch_dist import latest_iteration, read_torch_dist
from dcp_hf.conversion.piece_map import PieceMap
from dcp_hf.errors import Error, Problems
from dcp_hf.layouts.framework import (
    ConversionSource,
    CopiedEntry,
    FileEntries,
    FileFormat,
    Framework,
    entries_of,
)
from dcp_hf.layouts.megatron.torch_dist.files import RELEASE, TRACKER
from dcp_hf.layouts.registry import framework_named, options_of
from dcp_hf.pieces import Window, contiguous_strides
from dcp_hf.quant.decoded import Decoded
from dcp_hf.quant.schemes import unquantized, with_settings_of
from dcp_hf.storage import folder
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.files import StorePath
from dcp_hf.storage.header import Chunk, read_header

# For the stacks whose files are not safetensors, or do not follow from their options. Each gets
# the files, the Hugging Face checkpoint that they stand for, and the options.
_READERS: dict[str, Callable[[Checkpoint, Catalog, Any], PieceMap]] = {
    "megatron": read_torch_dist,
    "mindspeed": read_mindspeed,
}

# Files by which a folder without a manifest shows that it is another stack's.
_LANDMARKS = {
    "model-rank-0-part-0.safetensors": "vllm",
    "model-pp-0-tp-0-part-0.safetensors": "vllm",
    "rank0.safetensors": "trtllm",
    "param_name_map.json": "mindformers",
    TRACKER: "megatron or mindspeed",
    "common.pt": "megatron",
}

_UNLIKE = (
    "The files do not have these tensors as the layout would. Give the sizes and options that they "
    "were written with:"
)
_UNREAD = "The files have tensors that the layout does not know, which would be lost:"
_COMPUTED = "The files do not keep these weights or scales as they were. Convert their source:"


def manifest_of(files: Checkpoint) -> Manifest | None:
    """A save in Hugging Face's layout may have replaced a conversion, and left its manifest."""
    if not _shown(files, [manifest.NAME]):
        return None
    path = files.folder / manifest.NAME
    return Manifest.decode(path.read_all(folder.MAX_INDEX_BYTES), str(path))


def _shown(files: Checkpoint, names: Iterable[str]) -> str | None:
    """The first that the folder has, unless an index says that it is in Hugging Face's layout."""
    if not files.source.path.is_dir():
        return None
    if (files.folder / folder.INDEX).is_listed():
        return None
    return next((name for name in names if (files.folder / name).is_listed()), None)


def open_as_hf(
    files: Checkpoint,
    layout: str | None,
    given: Mapping[str, Any],
    original: Checkpoint | None,
    budget: int,
) -> Checkpoint:
    """`files` itself if it is in Hugging Face's layout. A `layout` overrules its manifest."""
    record = None if layout else manifest_of(files)
    if record:
        layout, given = record.layout, _options(record, given)
        catalog: Catalog = Listed(record.tensors, record.config)
    elif layout is None or layout == "hf":
        if layout is None and (name := _shown(files, _LANDMARKS)):
            raise Error(
                f"{files.folder} has {name}, as in the {_LANDMARKS[name]} layout, and no "
                f"{manifest.NAME}. Name its layout (--from), which may be hf, and for any other "
                "the Hugging Face checkpoint that it came from (--source)."
            )
        if original or given:
            named = " and ".join(given) or "source"
            raise Error(f"{named} is for other layouts, but {files.folder} is in Hugging Face's.")
        return files
    elif original is None:
        raise Error(
            f"Files in the {layout} layout do not say what model they hold: give as source the "
            "Hugging Face checkpoint that they came from."
        )
    else:
        catalog = original
    kind = framework_named(layout)
    options = options_of(kind, given)
    workspaces = f"{folder.CONVERSION_WORKSPACE}*"
    begun = record or (files.folder.local and any(files.folder.local.glob(workspaces)))
    if begun and not (files.folder / kind.commit_marker).is_listed():
        raise Error(
            f"{files.folder} lacks {kind.commit_marker}: a conversion to it did not finish. Run "
            f"that again; it completes what it finds in a {workspaces} folder."
        )
    check_config(Decoded(catalog), tensors=record is not None)
    if reader := _READERS.get(kind.name):
        piece_map = reader(files, catalog, options)
    else:
        source = ConversionSource(Decoded(catalog), None, record.shard_size if record else 1 << 62)
        piece_map = _undo(kind(source, options), files)
    dtypes = None
    # A job may have saved its own iterations beside the conversion that it started from.
    if record and latest_iteration(files.folder) in (files.folder, files.folder / RELEASE):
        dtypes = {name: info.dtype for name, info in record.tensors.items() if info.dtype in FLOATS}
    config = files.overridden(piece_map.config or catalog.config)
    if original and unquantized(config) == config:
        # By which the parts that it supplies are decoded.
        config = with_settings_of(config, original.config)
    regathered = ImportedCheckpoint(files, config, piece_map, original, dtypes)
    if not record:
        regathered.compare_heads(piece_map, budget)
    # Only a training job's replicas can have drifted apart.
    if reader and dtypes is None:
        regathered.compare_replicas(piece_map, budget)
    regathered.keep_added_tokens(piece_map, budget)
    return regathered


def _options(record: Manifest, given: Mapping[str, Any]) -> dict[str, Any]:
    """The caller may add to the recorded ones. One that differs was meant for something else."""
    kind = framework_named(record.layout)
    recorded, options = options_of(kind, record.options), {**record.options, **given}
    wanted = options_of(kind, options)
    for name in given:
        if (own := getattr(recorded, name)) not in (None, getattr(wanted, name)):
            raise Error(
                f"{manifest.NAME} records {name}={own!r}, not {given[name]!r}: leave it out. To "
                "make another split, name the layout to convert to."
            )
    return options


def _undo(stack: Framework, files: Checkpoint) -> PieceMap:
    piece_map, problems = PieceMap(), Problems()
    declared, computed = {file.name: file for file in stack.files()}, set[str]()
    for file in declared.values():
        path, tensors = files.folder / file.name, file.tensors()
        header = (
            _locate_tensors(path, file.file_format, tensors)
            if file.file_format
            else read_header(path)
        )
        next_part = stack.next_part(file.name)
        while next_part and next_part not in declared and (files.folder / next_part).is_listed():
            header, next_part = (
                {**header, **read_header(files.folder / next_part)},
                stack.next_part(next_part),
            )
        for name in header.keys() - tensors.keys():
            problems.add(_UNREAD, f"{name} in {file.name}")
        for name, entry in tensors.items():
            if not isinstance(entry, CopiedEntry):
                computed.update(s.name for each in entries_of(entry) for s in each.expr.sources())
                continue
            if name not in header or header[name].shape != entry.shape:
                problems.add(_UNLIKE, f"{name} of shape {entry.shape} in {file.name}")
                continue
            for window in Window.box(
                [0] * len(entry.shape), entry.shape, contiguous_strides(entry.shape)
            ):
                piece_map.add(header[name], entry.expr.pieces(window), entry.shift, name)
    for name in sorted(computed - piece_map.shapes.keys()):
        problems.add(_COMPUTED, name)
    problems.raise_any()
    return piece_map


def _locate_tensors(
    path: StorePath, file_format: FileFormat, tensors: FileEntries
) -> dict[str, Chunk]:
    """Every byte between the tensors must be as the frame gives it."""
    infos = {name: TensorInfo(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    chunks, position, alike = {}, 0, True
    with path.open_ranges(1) as (read, file):
        for part in file_format(infos):
            if isinstance(part, str):
                chunks[part] = Chunk(file, position, *infos[part])
                position += chunks[part].size
                continue
            start, position = position, position + len(part)
            alike = alike and position <= file.size and read(start, position) == part
    if not alike or position != file.size:
        raise Error(
            f"{path} is damaged, or was not written by dcp-hf with these options: fetch it again, "
            "or have its program save it as safetensors."
        )
    return chunks
