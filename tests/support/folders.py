"""Puts files and links into checkpoint folders, and lists the files beside the weights."""

import torch
from safetensors.torch import save_file

from tests.support.saving import files_of


def put(folder, files):
    """Writes texts, bytes and dicts of tensors. Returns the files' contents."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            (save_file if name.endswith(".safetensors") else torch.save)(content, path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return {name: (folder / name).read_bytes() for name in files}


def beside(folder):
    """Returns the files other than the weights, their records and the two configs."""
    ours = ("model.", "model-", "config.json", "generation_config.json", "dcp_hf_layout.json")
    return {n: c for n, c in files_of(folder).items() if c is not None and not n.startswith(ours)}


def point(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)
    return link
