"""Which files of a source come along with its weights."""

import json
import shutil
import tracemalloc
from contextlib import nullcontext

import pytest
import torch

import dcp_hf
from tests.support.folders import beside, put
from tests.support.hub import COMMIT
from tests.support.loading import assert_same, blanks, load
from tests.support.mounts import sequential_only
from tests.support.saving import assert_stores, files_of, refused, save

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.fixture
def source(llama, tmp_path):
    return shutil.copytree(llama.path, tmp_path / "in")


def furnish(source, llama):
    """Adds parts of the model and much else to a source. Returns the parts."""
    config, state = (source / "config.json").read_text(), llama.state
    wrapped = {f"module.{name}": tensor for name, tensor in state.items()}
    put(
        source,
        {
            ".git/config": "url",
            ".env": "token",
            "checkpoint-500/config.json": config,
            "checkpoint-500/model.safetensors": state,
            "favourite/config.json": config,
            "favourite/model.safetensors": state,
            "averaged/tokenizer_config.json": "{}",
            "averaged/all.safetensors": state,
            "my_lora/adapter_config.json": "{}",
            "original/params.json": "{}",
            "data/train.jsonl": "{}",
            "corpus/mail.txt": "private",
            "eval/run_config.json": "{}",
            "assets/dump.csv": "1",
            "codec/checkpoint-3/config.json": "{}",
            "codec/.secret": "1",
            "ema.pt": wrapped,
            "before_merge.safetensors": state,
            "moments.pth": {"state": {0: {"exp_avg_sq": torch.ones(2)}}},
            "pytorch_model.bin": "old",
            "model.safetensors.bak": "old",
            "tiny-q4.gguf": "GGUF",
            "rng_state_0.pth": "seed",
            "adapter_config.json": "{}",
            "SHA256SUMS": "sums",
        },
    )
    return put(
        source,
        {
            "README.md": "![loss](assets/loss.png)",
            "assets/loss.png": "plot",
            "train_config.json": '{"dataset": "data/train.jsonl"}',
            "train.py": 'open("corpus/mail.txt")',
            "modules.json": json.dumps([{"path": path} for path in ("", "1_Pooling", "2_Dense")]),
            "1_Pooling/config.json": "{}",
            "2_Dense/config.json": "{}",
            "2_Dense/model.safetensors": {"linear.weight": torch.randn(4, 32)},
            "codec/config.json": '{"model_type": "mimi"}',
            "codec/encoder/pytorch_model.bin": {"conv.weight": torch.randn(4)},
            "modeling_x.py": "from .layers.attention import Attention",
            "layers/attention.py": "class Attention: ...",
            "additional_chat_templates/tool.jinja": "tool",
            "voices.pt": {"anna": torch.randn(8)},
            "sparse_linear.safetensors": {"weight": torch.randn(1, 32)},
            "py.typed": "",
        },
    )


@pytest.mark.filterwarnings("ignore:These files")
@pytest.mark.parametrize("to", ["hf", "vllm"])
def test_parts_of_the_model_come_along_and_other_weights_never_do(llama, source, tmp_path, to):
    parts = furnish(source, llama)
    dcp_hf.convert(source, tmp_path / "out", to=to)
    dcp_hf.convert(tmp_path / "out", tmp_path / "back")
    assert beside(tmp_path / "out") == beside(tmp_path / "back") == parts
    assert not (tmp_path / "out" / "model.safetensors.bak").exists()


@pytest.mark.parametrize("place", ["moto", "gcs"], indirect=True)
def test_parts_pass_through_a_bucket_and_go_with_their_model(llama, source, place, tmp_path):
    parts, options = furnish(source, llama), {"storage_options": place.options}
    with pytest.warns(UserWarning, match="These files") as caught:
        save(llama.state, place.url, source=source, **options)
    said = " ".join(str(each.message) for each in caught)
    assert all(name in said for name in ("ema.pt", "before_merge.safetensors", "data"))
    save(llama.state, out := tmp_path / "out", source=dcp_hf.HFReader(place.url, **options))
    assert beside(out) == parts

    save(llama.state, out, source=llama.path, overwrite=True)
    assert_stores(out, llama.state)
    assert not beside(out) and not (out / "codec").exists()


@pytest.mark.parametrize("mount", [nullcontext, sequential_only])
def test_a_large_file_is_copied_without_being_held(llama, source, tmp_path, mount):
    with (source / "lexicon.dat").open("wb") as file:
        file.seek(80 << 20)
        file.write(b"end")
    tracemalloc.start()
    with mount():
        save(llama.state, tmp_path / "out", source=source)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 40 << 20
    assert (tmp_path / "out" / "lexicon.dat").read_bytes() == bytes(80 << 20) + b"end"


def test_links_that_leave_the_source_and_pointers_are_not_copied(llama, source, tmp_path):
    put(tmp_path, {"private/blobs/key": "secret", "private/config.json": "secret"})
    put(source, {".git/config": "secret", "LICENSE": "free", "logo.png": POINTER})
    put(source, {"codec/config.json": "{}"})
    links = {"NOTICE": "../private/blobs/key", "USE": ".git/config", "COPYING": "LICENSE"}
    for name, target in (links | {"codec/notes": "../NOTICE"}).items():
        (source / name).symlink_to(target)
    with pytest.warns(UserWarning, match="are not copied"):
        save(llama.state, tmp_path / "out", source=source)
    assert beside(tmp_path / "out").keys() == {"LICENSE", "COPYING", "codec/config.json"}

    # Without these the model would not be the same, so the save is refused.
    for name, target in {"tokenizer.json": "../private/blobs/key", "part": "../private"}.items():
        (source / name).symlink_to(target)
        assert f"{name} is a link" in refused(llama.state, tmp_path / "new", source=source)
        (source / name).unlink()
    put(source, {"tokenizer.json": POINTER})
    assert "git lfs pull" in refused(llama.state, tmp_path / "new", source=source)
    assert files_of(tmp_path / "new") == {}


def test_the_hub_caches_links_are_followed(llama, source, cache, tmp_path):
    put(source, {"tokenizer.json": "{}"})
    snapshot = cache(source, COMMIT, "main")
    # A blob may itself be a link, into a store that repositories share.
    blob = (snapshot / "tokenizer.json").resolve()
    blob.symlink_to(blob.rename(tmp_path / "shared"))
    (tmp_path / "alias").symlink_to(snapshot)
    # Links to all files but the config, which is there to be edited.
    put(links := tmp_path / "links", {"config.json": (source / "config.json").read_text()})
    for file in {*snapshot.iterdir()} - {snapshot / "config.json"}:
        (links / file.name).symlink_to(file)
    for number, path in enumerate(("org/tiny", snapshot, tmp_path / "alias", links)):
        save(llama.state, tmp_path / str(number), source=path)
        assert beside(tmp_path / str(number)) == {"tokenizer.json": b"{}"}


@pytest.mark.filterwarnings("ignore:These files")
def test_a_cached_model_gets_its_parts_from_the_hub(llama, cache, hub, tmp_path):
    snapshot = cache(llama.path, COMMIT, "main")
    parts = furnish(shutil.copytree(llama.path, hub.repo, dirs_exist_ok=True), llama)
    save(llama.state, tmp_path / "out", source="org/tiny")
    assert beside(tmp_path / "out") == parts
    assert not [*snapshot.glob("ema.pt"), *snapshot.glob("favourite/*.safetensors")]


def test_a_file_url_names_the_decoded_path(llama, tmp_path):
    out = tmp_path / "my runs #1 é 100%" / "a::b"
    save(llama.state, out.as_uri(), source=llama.path.as_uri())
    assert_stores(out, llama.state)
    load(state := blanks(llama.state), out.as_uri().replace("file://", "file://localhost"))
    assert_same(state, llama.state)
    dcp_hf.convert(out.as_uri(), (out.parent / "c d").as_uri(), to="vllm")
    assert {path.name for path in out.parent.iterdir()} == {"a::b", "c d"}
