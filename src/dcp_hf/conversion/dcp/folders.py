"""This module recognizes an ordinary DCP checkpoint, and finds the folder that holds its model."""

from dcp_hf.errors import Error, listing
from dcp_hf.layouts.megatron.torch_dist.files import BACKENDS
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.distcp import metadata
from dcp_hf.storage.files import StorePath
from dcp_hf.storage.folder import NoWeights

# accelerate, and so transformers' Trainer, saves each model in a subfolder with its number.
_FIRST_MODEL, _SECOND_MODEL = "pytorch_model_fsdp_0", "pytorch_model_fsdp_1"


def is_dcp(files: Checkpoint) -> bool:
    """Returns whether the files are a DCP checkpoint, or a run of them, with no safetensors."""
    try:
        _ = files.names
    except NoWeights:
        root = files.folder
        return _is_finished(root) or _is_unfinished(root) or bool(_inner_checkpoints(root))
    return False


def model_folder(root: StorePath) -> StorePath:
    """Returns the folder with the model's `.metadata`, which is `root` or accelerate's in it."""
    if _is_finished(root):
        if (root / BACKENDS).is_listed():
            raise Error(f'{root} has {BACKENDS}, as Megatron saves it: pass layout="megatron".')
        return root
    if (root / _SECOND_MODEL).is_dir():
        raise Error(
            f"{root} holds more than one model: give the folder of one, such as "
            f"{root / _FIRST_MODEL} or {root / _SECOND_MODEL}."
        )
    if (root / _FIRST_MODEL).is_dir():
        return model_folder(root / _FIRST_MODEL)
    if _is_unfinished(root):
        raise Error(
            f"{root} has DCP's .distcp files but no {metadata.NAME}, so its save did not finish, "
            "or the hidden file was not copied along. Copy it, or give an earlier checkpoint."
        )
    if inner := _inner_checkpoints(root):
        raise Error(listing(f"{root} is a folder of DCP checkpoints. Give one of them:", inner))
    raise Error(f"{root} has no {metadata.NAME}, so it is no DCP checkpoint: check the path.")


def _is_finished(place: StorePath) -> bool:
    return (place / metadata.NAME).is_listed()


def _is_unfinished(place: StorePath) -> bool:
    return any(child.suffix == ".distcp" for child in place.children())


def _inner_checkpoints(root: StorePath) -> list[str]:
    """Returns the names of the subfolders that are checkpoints, as a run's steps are."""
    folders = (child for child in root.children() if child.is_dir())
    return sorted(
        each.name
        for each in folders
        if each.name == _FIRST_MODEL or _is_finished(each) or _is_finished(each / _FIRST_MODEL)
    )
