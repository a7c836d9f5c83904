"""Opens another stack's files by running its declaration backwards."""

from collections.abc import Callable, Mapping
from typing import Any

from dcp_hf.catalog import Catalog, Listed
from dcp_hf.conversion import manifest
from dcp_hf.conversion.commit import WORKSPACE
from dcp_hf.conversion.framed import read_framed
from dcp_hf.conversion.manifest import Manifest
from dcp_hf.conversion.mindspeed import read_mindspeed
from dcp_hf.conversion.regathered import Patchwork, Regathered
from dcp_hf.conversion.torch_dist import read_torch_dist
from dcp_hf.errors import Error, Problems
from dcp_hf.layouts.stack import Entry, Source, Stack, entries_of
from dcp_hf.layouts.stacks import options_of, stack_named
from dcp_hf.pieces import Window, contiguous_strides
from dcp_hf.quant.decoded import Decoded
from dcp_hf.quant.schemes import unquantised, with_settings_of
from dcp_hf.storage import folder
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.files import read_bytes
from dcp_hf.storage.header import read_header

# For the stacks whose files are not safetensors, or do not follow from their options. Each gets
# the files, the Hugging Face checkpoint that they stand for, and the options.
_READERS: dict[str, Callable[[Checkpoint, Catalog, Any], Patchwork]] = {
    "megatron": read_torch_dist,
    "mindspeed": read_mindspeed,
}

_UNLIKE = (
    "The files do not have these tensors as the layout would. Give the sizes and options that they "
    "were written with:"
)
_UNREAD = "The files have tensors that the layout does not know, which would be lost:"
_COMPUTED = "The files do not keep these weights or scales as they were. Convert their source:"


def manifest_of(files: Checkpoint) -> Manifest | None:
    """A save in Hugging Face's layout may have replaced a conversion, and left its manifest."""
    path = files.folder / manifest.NAME
    if files.source.repo or not files.source.path.is_dir() or not folder.listed(path):
        return None
    if folder.listed(files.folder / folder.INDEX):
        return None
    return Manifest.decode(read_bytes(path, folder.MAX_INDEX_BYTES), str(path))


def regather(
    files: Checkpoint, layout: str | None, given: Mapping[str, Any], original: Checkpoint | None
) -> Checkpoint:
    """`files` itself if it is in Hugging Face's layout. A `layout` overrules its manifest."""
    record = None if layout else manifest_of(files)
    if record:
        layout, given = record.layout, record.options
        catalog: Catalog = Listed(record.tensors, record.config)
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
    kind = stack_named(layout)
    options = options_of(kind, given)
    if record and not folder.listed(files.folder / record.files[-1]):
        raise Error(
            f"{files.folder} lacks {record.files[-1]}: a conversion to it did not finish. Run that "
            f"again; it completes what it finds in a {WORKSPACE}* folder."
        )
    if reader := _READERS.get(kind.name):
        patchwork = reader(files, catalog, options)
    else:
        source = Source(Decoded(catalog), None, record.shard_size if record else 1 << 62)
        patchwork = _undo(kind(source, options), files)
    dtypes = {name: info.dtype for name, info in record.tensors.items()} if record else None
    config = catalog.config
    if original and unquantised(config) == config:
        # By which the parts that it supplies are decoded.
        config = with_settings_of(config, original.config)
    return Regathered(files, config, patchwork, original, dtypes)


def _undo(stack: Stack, files: Checkpoint) -> Patchwork:
    patchwork, problems = Patchwork(), Problems()
    declared, computed = {file.name: file for file in stack.files()}, set[str]()
    for file in declared.values():
        path, tensors = files.folder / file.name, file.tensors()
        header = read_framed(path, file.frame, tensors) if file.frame else read_header(path)
        sequel = stack.sequel(file.name)
        while sequel and sequel not in declared and folder.listed(files.folder / sequel):
            header, sequel = {**header, **read_header(files.folder / sequel)}, stack.sequel(sequel)
        for name in header.keys() - tensors.keys():
            problems.add(_UNREAD, f"{name} in {file.name}")
        for name, entry in tensors.items():
            if not isinstance(entry, Entry):
                computed.update(s.name for each in entries_of(entry) for s in each.expr.sources())
                continue
            if name not in header or header[name].shape != entry.shape:
                problems.add(_UNLIKE, f"{name} of shape {entry.shape} in {file.name}")
                continue
            for window in Window.box(
                [0] * len(entry.shape), entry.shape, contiguous_strides(entry.shape)
            ):
                patchwork.add(header[name], entry.expr.pieces(window), entry.shift, name)
    for name in sorted(computed - patchwork.shapes.keys()):
        problems.add(_COMPUTED, name)
    problems.raise_any()
    return patchwork
