"""This module joins a tensor that `HuggingFaceStorageWriter` has spread over one file per rank."""

from dcp_hf.catalog import TensorInfo
from dcp_hf.errors import Error
from dcp_hf.pieces import View, contiguous_strides, covers_once
from dcp_hf.storage.files import StorePath
from dcp_hf.storage.header import Chunk


def assemble(folder: StorePath, name: str, chunks: list[Chunk]) -> tuple[TensorInfo, list[Chunk]]:
    """Returns the whole tensor's shape and dtype, and its distinct chunks, which must tile it.

    The files do not record the whole shape, so it is taken to be as far as the chunks reach.
    """
    boxes = {(chunk.start or (), chunk.shape): chunk for chunk in chunks if chunk.size}
    if not boxes:
        return TensorInfo(chunks[0].shape, chunks[0].dtype), []
    if len({(len(chunk.shape), chunk.dtype) for chunk in chunks}) == 1:
        ends = (map(sum, zip(*box, strict=True)) for box in boxes)
        shape = tuple(map(max, zip(*ends, strict=True)))
        strides = contiguous_strides(shape)
        views = (
            View.of(sizes, strides, sum(a * b for a, b in zip(start, strides, strict=True)))
            for start, sizes in boxes
        )
        if covers_once(views, View.of(shape, strides)):
            return TensorInfo(shape, chunks[0].dtype), list(boxes.values())
    raise Error(
        f"The per-rank files in {folder} do not add up to {name!r}: one rank's file is "
        "gone, or they are from different saves. Restore them all."
    )
