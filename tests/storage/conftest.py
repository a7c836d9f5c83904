"""Fixtures that several of the storage tests share."""

import shutil

import huggingface_hub
import peft
import pytest

from tests.support.hub import COMMIT, hub_of, use_hub
from tests.support.saving import pretrained


@pytest.fixture(scope="module")
def llama(saved):
    return saved("llama", num_hidden_layers=1, shard_size="25KB")


@pytest.fixture(scope="module")
def source(saved):
    return saved("llama", num_hidden_layers=1, shard_size="25KB")


@pytest.fixture(scope="module")
def adapters(llama):
    def wrapped(alpha):
        options = {"target_modules": ["q_proj"], "init_lora_weights": False}
        model = peft.get_peft_model(
            pretrained(llama.path), peft.LoraConfig(r=2, lora_alpha=alpha, **options)
        )
        return model, {n: t for n, t in model.state_dict().items() if "lora_" in n}

    return [wrapped(alpha) for alpha in (4, 8)]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Puts a folder into an offline Hub cache, as blobs behind relative symlinks."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repo = tmp_path / "models--org--tiny"

    def add(folder, commit, ref):
        for part in ("blobs", "refs", f"snapshots/{commit}"):
            (repo / part).mkdir(parents=True, exist_ok=True)
        (repo / "refs" / ref).write_text(commit)
        for number, file in enumerate(folder.iterdir()):
            shutil.copy(file, repo / "blobs" / f"{commit}{number}")
            (repo / "snapshots" / commit / file.name).symlink_to(f"../../blobs/{commit}{number}")
        return repo / "snapshots" / commit

    return add


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the Hub, which serves its folder `repo`, beside an empty cache."""
    (tmp_path / "repo").mkdir()
    with hub_of(tmp_path / "repo") as hub:
        use_hub(monkeypatch, hub.url, tmp_path)
        hub.snapshot = tmp_path / "models--org--tiny" / "snapshots" / COMMIT
        yield hub
