"""Prepares a folder for a save that is interrupted, and tells what each loader then finds in it."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors import SafetensorError

import dcp_hf
from tests.support.loading import blanks, load, rewrite
from tests.support.mounts import as_vllm_would_read
from tests.support.saving import files_of, read_json, save

OTHER_CONFIG = {"rms_norm_eps": 1e-3}


def newer(state):
    return {name: tensor + 1 for name, tensor in state.items()}


def prepare(folder, start, source):
    """Fills a folder with what it holds before the save."""
    if start == "fresh":
        folder.mkdir()
    elif start == "ours":
        save(source.state, folder, source=source.path, max_shard_size="25KB")
    elif start == "sharded":
        shutil.copytree(source.path, folder)
    else:
        rewrite(source.path, folder)
        if start == "consolidated":
            shutil.copy(folder / "model.safetensors", folder / "consolidated.safetensors")
    (folder / "notes.txt").write_text("the caller's own")
    return folder


def views(folder, source, config):
    """Returns what dcp-hf, transformers and vLLM each find. Fails if one of them mixes old and new
    tensors, or has the wrong config for them.
    """

    def ours():
        state = blanks(source.state)
        load(state, folder)
        return state, dcp_hf.HFReader(folder).read_metadata().storage_data.config

    def pretrained():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        return model.state_dict(), model.config.to_dict()

    def vllm():
        return as_vllm_would_read(folder), read_json(folder / "config.json")

    def view(loader, errors):
        try:
            state, settings = loader()
        except errors as error:
            failures = getattr(error, "failures", {}).values()
            assert all(isinstance(failure, dcp_hf.Error) for failure, _ in failures), error
            return "error"
        for label, expected, eps in (
            ("old", source.state, source.config.rms_norm_eps),
            ("new", newer(source.state), config.get("rms_norm_eps", source.config.rms_norm_eps)),
        ):
            if state.keys() == expected.keys() and all(
                torch.equal(state[n], expected[n]) for n in state
            ):
                assert settings["rms_norm_eps"] == eps
                return label
        raise AssertionError(f"{loader.__name__} finds a mix in {sorted(files_of(folder))}")

    theirs = (OSError, ValueError, SafetensorError)
    return view(ours, dcp.CheckpointException), view(pretrained, theirs), view(vllm, theirs)


def died_at(name, folder, source, **options):
    """Returns a copy of the folder as it is just before a save publishes `name`."""
    replace, copy = os.replace, folder.with_name("dead")

    def stop(old, new):
        if Path(new) == folder / name and b"provisional" not in Path(old).read_bytes():
            shutil.copytree(folder, copy)
        replace(old, new)

    with mock.patch("os.replace", stop):
        save(newer(source.state), folder, source=source.path, **options)
    return copy


def succeeds(call):
    with suppress(dcp.CheckpointException, dcp_hf.Error):
        call()
        return True
    return False


def save_adapter(adapter, out, **options):
    planner = dcp_hf.HFSavePlanner(model=adapter[0], adapter="default")
    save(adapter[0].state_dict(), out, planner, overwrite=True, **options)


def which_adapter(adapters, folder):
    """Returns the number of the adapter that `HFReader` finds with its own config, or None."""
    for number, (model, factors) in enumerate(adapters):
        blank = {name: torch.zeros_like(tensor) for name, tensor in factors.items()}
        planner = dcp_hf.HFLoadPlanner(model=model, adapter="default")
        if succeeds(lambda: load(blank, folder, planner)):  # noqa: B023
            assert all(torch.equal(blank[name], factors[name]) for name in factors)
            return number
    return None
