"""Finds the tensors in a file that is not safetensors, by following its frame."""

from dcp_hf.catalog import TensorInfo
from dcp_hf.errors import Error
from dcp_hf.layouts.framework import Frame, Tensors
from dcp_hf.storage.files import StorePath
from dcp_hf.storage.header import Chunk


def read_framed(path: StorePath, frame: Frame, tensors: Tensors) -> dict[str, Chunk]:
    """Every byte between the tensors must be as the frame gives it."""
    infos = {name: TensorInfo(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    chunks, position, alike = {}, 0, True
    with path.open_ranges(1) as (read, file):
        for part in frame(infos):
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
