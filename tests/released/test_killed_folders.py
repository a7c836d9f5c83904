"""Today's code reads, finishes or clears what a release's killed saves and conversions left.

Each test goes through every recorded state of one call. What a state must give is worked out from
its files, by the rules in the manual.
"""

import json
import uuid

import fsspec
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import dcp_hf
from tests.released import cases, killed
from tests.released.cases import INPUTS, assert_same, load, stored

INDEX = "model.safetensors.index.json"
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
# A file that the user has put in the folder, which nothing may touch.
NOTES = {"notes.txt": b"Mine.\n"}


class Folder:
    """A copy of a state, on disk or, for a store that cannot rename, in fsspec's memory."""

    def __init__(self, state, tmp_path, *, renames):
        name = uuid.uuid4().hex
        self.path = str(tmp_path / name) if renames else f"memory://{tmp_path.name}/{name}"
        self._filesystem, self._root = fsspec.url_to_fs(self.path)
        for path, content in (state | NOTES).items():
            if renames:
                parent = path if content is None else path.rpartition("/")[0]
                self._filesystem.makedirs(f"{self._root}/{parent}", exist_ok=True)
            if content is not None:
                self._filesystem.pipe_file(f"{self._root}/{path}", content)

    def cleared(self):
        """Returns its files, having checked that the user's is intact and no workspace is left."""
        names = [path.rpartition("/")[2] for path in self._filesystem.ls(self._root, detail=False)]
        assert [name for name in names if name.startswith(killed.WORKSPACES)] == []
        files = {
            path.removeprefix(f"{self._root}/"): self._filesystem.cat_file(path)
            for path in self._filesystem.find(self._root)
        }
        assert {name: files.pop(name, None) for name in NOTES} == NOTES
        return files


def parsed(content):
    """Returns None for a file that is absent or was cut short."""
    try:
        return json.loads(content or b"")
    except ValueError:
        return None


def in_place(state):
    """Returns the files outside the workspace."""
    files = {path: content for path, content in state.items() if content is not None}
    return {path: data for path, data in files.items() if not path.startswith(killed.WORKSPACES)}


def has_record(state):
    return any(path.endswith("record.json") and parsed(data) for path, data in state.items())


def published(files):
    """Returns the config and weights that transformers would take, or None if it would fail."""
    config, index = parsed(files.get("config.json")), parsed(files.get(INDEX))
    shards = {"model.safetensors"}
    if index and "model.safetensors" not in files:
        shards = set(index["weight_map"].values())
    if not config or not shards <= files.keys():
        return None
    tensors = [safetensors.torch.load(files[shard]) for shard in shards]
    return config, {name: tensor for each in tensors for name, tensor in each.items()}


def checkpoint_files(files):
    """Returns the names of the files that belong to the checkpoint in a folder."""
    names = {"config.json", "generation_config.json", "tokenizer_config.json"}
    if "model.safetensors" in files:
        return names | {"model.safetensors"}
    index = json.loads(files[INDEX])
    return names | {INDEX, index["metadata"]["dcp_hf_checksums"], *index["weight_map"].values()}


def save(state, folder, **options):
    writer = dcp_hf.HFWriter(folder.path, source=INPUTS / "llama", overwrite=True, **options)
    dcp.save(state, storage_writer=writer, planner=dcp_hf.HFSavePlanner(layout="plain"))


def refused(match=None):
    """Expects a load or a save to fail with dcp-hf's own error."""

    def check(failure):
        error, _ = failure.failures[0]
        return isinstance(error, dcp_hf.Error) and (match or "") in str(error)

    return pytest.raises(dcp.CheckpointException, check=check)


@pytest.mark.parametrize("name", killed.SAVES)
def test_a_killed_save_loads_whole_and_the_next_save_finishes_or_removes_it(
    release, name, tmp_path
):
    scenario, states = killed.SAVES[name], killed.read_states(release, name)
    old, new = stored(INPUTS / "llama"), stored(INPUTS / "tuned_llama")
    assert_same(published(states[-1])[1], new)
    third = {key: -tensor for key, tensor in old.items()}
    overflowing = third | {"model.norm.weight": 1e6 + old["model.norm.weight"]}

    for number, state in enumerate(states):
        print("State", number, sorted(state))
        expected = published(state)
        if has_record(state) and not parsed(state.get("config.json")):
            expected = published(states[-1])
        folder = Folder(state, tmp_path, renames=scenario.renames)
        if expected:
            assert_same(load(folder.path, old), expected[1])
        else:
            assert not scenario.prepare
            with refused():
                load(folder.path, old)

        # A save that fails while it writes has recovered the folder, and has added nothing.
        with refused("model.norm.weight"):
            save(overflowing, folder, dtype=torch.float16)
        files = folder.cleared()
        if expected:
            config, weights = published(files)
            assert config == expected[0]
            assert_same(weights, expected[1])
        else:
            assert files == {}

        folder = Folder(state, tmp_path, renames=scenario.renames)
        save(third, folder)
        files = folder.cleared()
        assert_same(published(files)[1], third)
        assert files.keys() == checkpoint_files(files)


@pytest.mark.parametrize("name", killed.ADAPTERS)
def test_a_killed_adapter_save_loads_whole_or_not_at_all_and_the_next_save_replaces_it(
    release, name, tmp_path
):
    scenario, states = killed.ADAPTERS[name], killed.read_states(release, name)
    like, model = stored(INPUTS / "lora"), cases.adapted("lora")
    loaded = {alpha: cases.adapted(each) for alpha, each in ((6, "lora"), (12, "rescaled_lora"))}

    def load_adapter(folder, config):
        target = loaded[config["lora_alpha"]]
        state = {key: value.fill_(torch.nan) for key, value in target.state_dict().items()}
        planner = dcp_hf.HFLoadPlanner(model=target, adapter="default")
        dcp.load(state, storage_reader=dcp_hf.HFReader(folder.path), planner=planner)
        return {key.replace(".default", ""): state[key] for key in state if ".lora_" in key}

    for number, state in enumerate(states):
        print("State", number, sorted(state))
        folder = Folder(state, tmp_path, renames=scenario.renames)
        whole = state if parsed(state.get(ADAPTER_CONFIG)) else has_record(state) and states[-1]
        if whole:
            found = load_adapter(folder, json.loads(whole[ADAPTER_CONFIG]))
            assert_same(found, safetensors.torch.load(whole[ADAPTER]))
        else:
            with refused():
                load_adapter(folder, json.loads(states[-1][ADAPTER_CONFIG]))

        writer = dcp_hf.HFWriter(folder.path, overwrite=True)
        planner = dcp_hf.HFSavePlanner(model=model, adapter="default")
        dcp.save(model.state_dict(), storage_writer=writer, planner=planner)
        files = folder.cleared()
        assert files.keys() == {ADAPTER, ADAPTER_CONFIG}
        assert_same(safetensors.torch.load(files[ADAPTER]), like)
        assert json.loads(files[ADAPTER_CONFIG])["lora_alpha"] == 6


def converted_back(folder, out):
    """Returns the name of the input that a conversion converts back to."""
    try:
        dcp_hf.convert(folder.path, out)
    except (dcp_hf.Error, dcp.CheckpointException):
        return "an error"
    found = safetensors.torch.save(stored(out))
    for name in ("llama", "tuned_llama"):
        if found == safetensors.torch.save(stored(INPUTS / name)):
            return name
    return "a mix"


@pytest.mark.parametrize("name", killed.CONVERSIONS)
def test_the_next_conversion_finishes_or_removes_a_killed_one(release, name, tmp_path):
    scenario, states = killed.CONVERSIONS[name], killed.read_states(release, name)
    old, new = in_place(states[0]), in_place(states[-1])
    dcp_hf.convert(INPUTS / "qwen3", tmp_path / "fresh", to="mindspeed")
    fresh = cases.files_in(tmp_path / "fresh")

    for number, state in enumerate(states):
        print("State", number, sorted(state))
        folder = Folder(state, tmp_path, renames=scenario.renames)
        found = converted_back(folder, tmp_path / f"back-{number}")
        if old and in_place(state) == old:
            assert found == "llama"
        elif in_place(state) == new:
            assert found == "tuned_llama"
        else:
            assert found in ("llama", "tuned_llama", "an error")

        # Without overwrite, it is refused if the folder holds a checkpoint once it is recovered.
        if expected := new if has_record(state) or in_place(state) == new else old:
            with pytest.raises(dcp_hf.Error, match="overwrite"):
                dcp_hf.convert(INPUTS / "qwen3", folder.path, to="mindspeed")
        else:
            dcp_hf.convert(INPUTS / "qwen3", folder.path, to="mindspeed")
        assert folder.cleared() == (expected or fresh)
