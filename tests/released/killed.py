"""Records and reads the states in which a killed save or conversion leaves its folder.

A killed process leaves whatever the folder held at that moment. So a call is run once, and the
folder is copied before each change to it. A state maps each path to its bytes, or to None for a
folder. States share most of their files, and git keeps no empty folder, so on disk a state is a
JSON object that points into `killed/files`.
"""

import errno
import hashlib
import json
import os
import shutil
import sys
import threading
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple
from unittest import mock

import dcp_hf
from tests.released.cases import INPUTS, save, save_adapted

WORKSPACES = (".dcp-hf-", ".converting-")
LONGER = {"max_position_embeddings": 64}
# The functions of `os` and of file objects that can change what a folder holds.
_CHANGES = {"open", "write", "pwrite", "pwritev", "flush", "ftruncate", "close", "__exit__"}
_CHANGES |= {"mkdir", "rmdir", "unlink", "remove", "rename", "replace", "link", "fsync"}


class Scenario(NamedTuple):
    # Each is called with the folder. `prepare` is None if the folder starts empty.
    prepare: object
    run: object
    renames: bool = True


def _save(source, folder, **options):
    save(source, folder, max_shard_size="8KB", overwrite=True, **options)


def _save_adapter(adapter, folder):
    save_adapted(adapter, folder, {"adapter": "default"}, overwrite=True)


def _convert(source, folder, **options):
    dcp_hf.convert(INPUTS / source, folder, overwrite=True, **options)


_old, _new = partial(_save, "llama"), partial(_save, "tuned_llama")
SAVES = {
    "save-fresh": Scenario(None, _new),
    "save-same-config": Scenario(_old, _new),
    "save-other-config": Scenario(_old, partial(_new, config=LONGER)),
    "save-over-single-file": Scenario(
        partial(shutil.copytree, INPUTS / "llama", dirs_exist_ok=True), _new
    ),
    "save-fresh-no-rename": Scenario(None, _new, renames=False),
    "save-other-config-no-rename": Scenario(_old, partial(_new, config=LONGER), renames=False),
}
_old, _new = partial(_save_adapter, "lora"), partial(_save_adapter, "tuned_lora")
ADAPTERS = {
    "adapter-fresh": Scenario(None, _new),
    "adapter-same-config": Scenario(_old, _new),
    "adapter-other-config": Scenario(_old, partial(_save_adapter, "rescaled_lora")),
    "adapter-same-config-no-rename": Scenario(_old, _new, renames=False),
}
_old, _new = partial(_convert, "llama"), partial(_convert, "tuned_llama")
CONVERSIONS = {
    "convert-fresh": Scenario(None, partial(_new, to="vllm", tp=2)),
    "convert-other-split": Scenario(partial(_old, to="trtllm", tp=2), partial(_new, to="trtllm")),
    "convert-megatron": Scenario(partial(_old, to="megatron"), partial(_new, to="megatron")),
    "convert-fresh-no-rename": Scenario(None, partial(_new, to="vllm", tp=2), renames=False),
}


def record(scenario, folder):
    """Returns a state of each kind that the folder passes through, from its first to its last."""
    folder.mkdir()
    refusing = mock.Mock(side_effect=OSError(errno.ENOSYS, "This mount cannot rename"))
    mount = mock.patch.multiple(os, rename=refusing, replace=refusing)
    states, lock = {}, threading.RLock()

    def look():
        paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*"))}
        state = {
            name: path.read_bytes() if path.is_file() else None for name, path in paths.items()
        }
        # Of each kind the latest is kept, which has the most to clear away.
        states[_kind(state)] = state

    def profile(frame, event, function):
        if event.startswith("c_") and function.__name__ in _CHANGES:
            home = function.__module__ or type(function.__self__).__module__
            # The lock is held until the call ends, so that no other thread copies half a change.
            if home in ("posix", "io", "_io") and event == "c_call":
                lock.acquire()
                look()
            elif home in ("posix", "io", "_io"):
                lock.release()

    with nullcontext() if scenario.renames else mount:
        if scenario.prepare:
            scenario.prepare(folder)
        look()
        threading.setprofile(profile)
        sys.setprofile(profile)
        try:
            scenario.run(folder)
        finally:
            sys.setprofile(None)
            threading.setprofile(None)
    look()
    return list(states.values())


def _kind(state):
    """Returns what loaders and recovery go by: the files in place, and the workspace's records."""
    kind = set()
    for name, content in state.items():
        if not name.startswith(WORKSPACES):
            # A file that is filled in place passes through many contents.
            growing = name.startswith("model-") or name.endswith(".part")
            growing &= not name.endswith(".json")
            kind.add((name, bool(content) if growing else content))
        elif name.count("/") == 0 or (name.count("/") == 1 and name.endswith(".json")):
            kind.add((name, content))
    return frozenset(kind)


def write_states(release, name, states):
    def pointer(content):
        digest = hashlib.sha256(content).hexdigest()[:10]
        (release / "killed" / "files" / digest).write_bytes(content)
        return digest

    (release / "killed" / "files").mkdir(parents=True, exist_ok=True)
    lines = [
        json.dumps({path: None if data is None else pointer(data) for path, data in state.items()})
        for state in states
    ]
    (release / "killed" / f"{name}.jsonl").write_text("".join(f"{line}\n" for line in lines))


def read_states(release, name):
    files = release / "killed" / "files"
    return [
        {
            path: digest and (files / digest).read_bytes()
            for path, digest in json.loads(line).items()
        }
        for line in (release / "killed" / f"{name}.jsonl").read_text().splitlines()
    ]
