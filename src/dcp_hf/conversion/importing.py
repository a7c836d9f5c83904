"""This module opens another framework's files as the Hugging Face checkpoint that they hold."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from typing import Any

import torch

from dcp_hf.catalog import FLOATS, Catalog, Listed
from dcp_hf.conversion import manifest
from dcp_hf.conversion.checks import check_config
from dcp_hf.conversion.dcp.folders import is_dcp, model_folder
from dcp_hf.conversion.dcp.options import DCP, DcpOptions
from dcp_hf.conversion.dcp.reader import read_dcp
from dcp_hf.conversion.imported import ImportedCheckpoint
from dcp_hf.conversion.manifest import Manifest
from dcp_hf.conversion.megatron.mindspeed import read_mindspeed
from dcp_hf.conversion.megatron.torch_dist import latest_iteration, read_torch_dist
from dcp_hf.conversion.mindformers import SUFFIX, ckpt_in, map_ckpt
from dcp_hf.conversion.piece_map import PieceMap
from dcp_hf.errors import Error, Problems
from dcp_hf.families import require_architecture
from dcp_hf.layouts.framework import (
    ConversionSource,
    CopiedEntry,
    Framework,
    entries_of,
)
from dcp_hf.layouts.megatron.torch_dist.files import RELEASE, TRACKER
from dcp_hf.layouts.mindformers.layout import MindFormers
from dcp_hf.layouts.options import check_known
from dcp_hf.layouts.registry import framework_named, options_of
from dcp_hf.pieces import Window, contiguous_strides
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.schemes import unquantized, with_settings_of
from dcp_hf.quant.schemes.editing import Edit
from dcp_hf.storage import folder
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.header import read_header

# These layouts have readers of their own, since their files do not follow from their options. A
# reader gets the files, the Hugging Face checkpoint that they stand for, and the options.
_READERS: dict[str, Callable[[Checkpoint, Catalog, Any], PieceMap]] = {
    "megatron": read_torch_dist,
    "mindspeed": read_mindspeed,
}

# Each of these files shows that a folder without a manifest is in another framework's layout.
_TYPICAL_FILES = {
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


class _Recorded(Listed):
    """A `_Recorded` catalog is a conversion's source, as its manifest and side files give it."""

    def __init__(self, record: Manifest, files: Checkpoint) -> None:
        super().__init__(record.tensors, record.config)
        self._files = files

    def side_config(self, file: str) -> Mapping[str, Any]:
        return self._files.side_config(file)


def manifest_of(files: Checkpoint) -> Manifest | None:
    """Returns the manifest of the conversion that wrote the folder, if there is one.

    A manifest beside an index does not count, since a save has then replaced the conversion.
    """
    if not _first_present(files, [manifest.NAME]):
        return None
    path = files.folder / manifest.NAME
    return Manifest.decode(path.read_all(folder.MAX_INDEX_BYTES), str(path))


def _first_present(files: Checkpoint, names: Iterable[str]) -> str | None:
    """Returns the first of `names` that the folder has, unless it has Hugging Face's index."""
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
    """Returns `files` as a Hugging Face checkpoint, which is `files` itself if it is one.

    `layout` and `given` are the caller's layout and its options. A `layout` overrules the folder's
    manifest. `original` is the checkpoint that the files came from, if the caller names it.
    """
    record = None if layout else manifest_of(files)
    if record:
        layout, given = record.layout, _merged_options(record, given)
        catalog: Catalog = _Recorded(record, files)
    elif layout is None and (name := _first_present(files, _TYPICAL_FILES)):
        raise Error(
            f"{files.folder} has {name}, as in the {_TYPICAL_FILES[name]} layout, and no "
            f"{manifest.NAME}. Name its layout (--from), which may be hf, and for any other "
            "the Hugging Face checkpoint that it came from (--source)."
        )
    elif layout is None and (path := files.source.path).name.endswith(SUFFIX) and not path.is_dir():
        raise Error(
            f"{path} is not a safetensors file. If MindFormers wrote it, name that layout (--from "
            "mindformers), and the Hugging Face checkpoint that it came from (--source)."
        )
    elif layout == DCP or (layout is None and is_dcp(files)):
        return _open_dcp(files, given, original, budget)
    elif layout is None or layout == "hf":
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
    framework_class = framework_named(layout)
    options = options_of(framework_class, given)
    workspaces = f"{folder.CONVERSION_WORKSPACE}*"
    converted = record or (files.folder.local and any(files.folder.local.glob(workspaces)))
    marker = files.folder / framework_class.commit_marker
    # Where the marker is written in place, a kill can leave it empty.
    if converted and (not marker.is_listed() or (marker.exists() and not marker.size)):
        raise Error(
            f"{files.folder} lacks {framework_class.commit_marker}: a conversion to it did not "
            f"finish. Run that again; it completes what it finds in a {workspaces} folder."
        )
    check_config(DequantizedCatalog(catalog), tensors=record is not None)
    in_float: list[str] = []
    edit: Edit = dict
    if reader := _READERS.get(framework_class.name):
        piece_map = reader(files, catalog, options)
    else:
        source = ConversionSource(
            DequantizedCatalog(catalog), None, record.shard_size if record else 1 << 62
        )
        framework = framework_class(source, options)
        if isinstance(framework, MindFormers) and (
            ckpt := ckpt_in(files, stated=framework.options.ckpt)
        ):
            piece_map = map_ckpt(ckpt, framework.tensors(), verify=files._verify)
        else:
            piece_map = _map_declared_files(framework, files, record.tensors if record else ())
        in_float, edit = framework.dequantized(), framework.restated
    dtypes = None
    # A job may have saved its own iterations beside the conversion that it started from.
    if record and latest_iteration(files.folder) in (files.folder, files.folder / RELEASE):
        dtypes = {name: info.dtype for name, info in record.tensors.items() if info.dtype in FLOATS}
    config = files.overridden(piece_map.config or catalog.config)
    if original and unquantized(config) == config:
        # The parts that the original supplies are decoded by its quantization settings.
        config = with_settings_of(config, original.config)
    tables = dict.fromkeys(require_architecture(catalog).routing_tables(), torch.int64)
    imported = ImportedCheckpoint(files, config, piece_map, original, tables | (dtypes or {}))
    imported.restate_quantization(in_float, edit)
    if not record:
        imported.compare_heads(piece_map, budget)
    # Only a training job's replicas can have drifted apart.
    if reader and dtypes is None:
        imported.compare_replicas(piece_map, budget)
    imported.keep_added_tokens(piece_map, budget)
    return imported


def _open_dcp(
    files: Checkpoint, given: Mapping[str, Any], original: Checkpoint | None, budget: int
) -> Checkpoint:
    """Returns the model in an ordinary DCP checkpoint. Its own folder may serve as `original`."""
    check_known(DCP, given, [field.name for field in fields(DcpOptions)])
    place = model_folder(files.folder)
    if original is None and not files.stored_config:
        raise Error(
            f"{files.folder} is a DCP checkpoint, which does not say what model it holds: give as "
            "source the Hugging Face checkpoint that the run started from, or a folder with the "
            "model's config.json."
        )
    original = original or files
    piece_map = read_dcp(place, original, DcpOptions(**given))
    config = files.overridden(piece_map.config or {})
    if piece_map.carried:
        # The parts that the original supplies are decoded by its quantization settings.
        config = with_settings_of(config, original.config)
    imported = ImportedCheckpoint(files, config, piece_map, original)
    imported.compare_heads(piece_map, budget)
    return imported


def _merged_options(record: Manifest, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the manifest's options with those that the caller adds.

    A given option that differs from the recorded one was meant for another layout, and is refused.
    """
    framework_class = framework_named(record.layout)
    recorded, options = options_of(framework_class, record.options), {**record.options, **given}
    wanted = options_of(framework_class, options)
    for name in given:
        if (value := getattr(recorded, name)) not in (None, getattr(wanted, name)):
            raise Error(
                f"{manifest.NAME} records {name}={value!r}, not {given[name]!r}: leave it out. To "
                "make another split, name the layout to convert to."
            )
    return options


def _map_declared_files(
    framework: Framework, files: Checkpoint, recorded: Iterable[str]
) -> PieceMap:
    """Maps the pieces of a framework's declared files, once their headers are found to match.

    `recorded` has the tensors from which the manifest says that the files were made.
    """
    unread: list[str] = []
    piece_map, problems = PieceMap(), Problems()
    declared, computed = {file.name: file for file in framework.files()}, set[str]()
    for file in declared.values():
        path, tensors = files.folder / file.name, file.tensors()
        header = read_header(path)
        next_part = framework.next_part(file.name)
        while next_part and next_part not in declared and (files.folder / next_part).is_listed():
            header, next_part = (
                {**header, **read_header(files.folder / next_part)},
                framework.next_part(next_part),
            )
        unread += (f"{name} in {file.name}" for name in header.keys() - tensors.keys())
        for name, entry in tensors.items():
            if not isinstance(entry, CopiedEntry):
                computed.update(
                    s.name for copied in entries_of(entry) for s in copied.expr.sources()
                )
                continue
            if name not in header or header[name].shape != entry.shape:
                problems.add(_UNLIKE, f"{name} of shape {entry.shape} in {file.name}")
                continue
            for window in Window.box(
                [0] * len(entry.shape), entry.shape, contiguous_strides(entry.shape)
            ):
                piece_map.add(header[name], entry.expr.pieces(window), entry.shift, name)
    # Recorded tensors that no entry uses, such as KV cache scales, went into the undeclared ones.
    if unread and (unmapped := set(recorded) - piece_map.shapes.keys() - computed):
        computed, unread = computed | unmapped, []
    for where in unread:
        problems.add(_UNREAD, where)
    for name in sorted(computed - piece_map.shapes.keys()):
        problems.add(_COMPUTED, name)
    problems.raise_any()
    return piece_map
