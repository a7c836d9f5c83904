"""This module plays another framework's ranks, each with plain tensors that a test cut for it."""

import io
import json

import torch
import torch.distributed as dist

import dcp_hf
from harness import worlds
from tests.support.loading import load
from tests.support.saving import save


def config_of(folder):
    """Returns the folder's config, with the language model's settings at the top level."""
    config = json.loads((folder / "config.json").read_text())
    return config | config.get("text_config", {})


def filled(like, path, layout, **options):
    """Loads into new tensors like these, and returns them with the report."""
    state = {name: torch.full_like(each.float(), 96).to(each.dtype) for name, each in like.items()}
    return state, load(state, path, dcp_hf.HFLoadPlanner(layout=layout, **options))


def save_together(cases):
    """Saves each case, which is a folder, `HFWriter`'s options, and each rank's state and
    layout.
    """
    packed = io.BytesIO()
    torch.save(cases, packed)
    worlds.run(len(cases[0][2]), _save_each, packed.getvalue())


def _save_each(packed):
    for folder, options, shares in torch.load(io.BytesIO(packed), weights_only=False):
        state, layout = shares[dist.get_rank()]
        save(state, folder, dcp_hf.HFSavePlanner(layout=layout), **options)
