"""This module maps the pieces of a `.ckpt` file of MindFormers, whichever program wrote it."""

import math
from collections.abc import Mapping

from dcp_hf.conversion.piece_map import PieceMap
from dcp_hf.errors import Error, Problems, listing
from dcp_hf.layouts.framework import CopiedEntry
from dcp_hf.layouts.mindformers.options import CKPT
from dcp_hf.pieces import Window
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.files import StorePath
from dcp_hf.storage.mindspore import read_ckpt

SUFFIX = ".ckpt"

_UNLIKE = (
    "The file does not have these tensors in floating point, and in the shapes that config.json "
    "implies. Give the variant that it was written in, and merge a distributed run's ranks first:"
)
_UNREAD = (
    "The file has tensors that the layout does not know, which would be lost. Give the variant "
    "that it was written in, or have MindSpore save it without them:"
)


def ckpt_in(files: Checkpoint, *, stated: bool) -> StorePath | None:
    """Returns the `.ckpt` file that the caller means, or None if the files are safetensors.

    `stated` says that the caller or the manifest has set the option `ckpt`.
    """
    if not (path := files.source.path).is_dir():
        return path if path.name.endswith(SUFFIX) else None
    if stated and (path / CKPT).is_listed():
        return path / CKPT
    children = path.children()
    if not stated and any(child.name.endswith(".safetensors") for child in children):
        return None
    found = [child for child in children if child.name.endswith(SUFFIX)]
    if len(found) > 1:
        heading = f"{path} has several {SUFFIX} files. Give the one to convert:"
        raise Error(listing(heading, [file.name for file in found]))
    return next(iter(found), path / CKPT if stated else None)


def map_ckpt(path: StorePath, entries: Mapping[str, CopiedEntry], *, verify: bool) -> PieceMap:
    """Maps the pieces of `entries`, which the file may have in any order and split in any way."""
    tensors, piece_map, problems = read_ckpt(path, verify=verify), PieceMap(), Problems()
    for name, entry in entries.items():
        tensor, first = tensors.get(name), 0
        if tensor is None or tensor.shape != entry.shape or not tensor.chunks:
            found = f"is {tensor.shape}" if tensor else "is missing"
            problems.add(_UNLIKE, f"{name} of shape {entry.shape} {found}")
            continue
        for chunk in tensor.chunks:
            for run in Window.box([first], chunk.shape, [1]):
                for window in run.shaped(entry.shape):
                    piece_map.add(chunk, entry.expr.pieces(window), entry.shift, name)
            first += chunk.shape[0]
    for name in sorted(tensors.keys() - entries.keys()):
        # An optimizer puts a word before a weight's name, as in "adam_m.lm_head.weight".
        is_counter = "." not in name and math.prod(tensors[name].shape) <= 1
        if is_counter or name.partition(".")[2] in entries:
            piece_map.left_out.append(name)
        else:
            problems.add(_UNREAD, name)
    problems.raise_any()
    return piece_map
