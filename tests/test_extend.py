"""A family and a layout from a user's own code: those of docs/families.md."""

import json
import pickle
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import dcp_hf
from dcp_hf import HFLoadPlanner, HFSavePlanner, extend
from harness import worlds
from tests.support.loading import load, refusal, rewrite, stored
from tests.support.models import TOKENS, VOCAB
from tests.support.saving import assert_stores, message_of, save

PAGE = (Path(__file__).parent.parent / "docs" / "families.md").read_text()
CODE, ENTRY_POINTS = re.findall(r"```(?:python|toml)\n(.*?)```", PAGE, re.S)


@pytest.fixture
def acme(saved, tmp_path):
    def edit(tensors):
        for block in (f"model.layers.{layer}." for layer in range(4)):
            *parts, out = (tensors.pop(f"{block}self_attn.{each}_proj.weight") for each in "qkvo")
            tensors |= {block + "attn.wqkv.weight": torch.cat(parts), block + "attn.wo.weight": out}

    return rewrite(saved("qwen3").path, tmp_path / "acme", edit, model_type="acme")


def into_megatron(path, original, folder):
    from harness import cpu_megatron

    message = refusal(
        dcp_hf.megatron.state_dict(cpu_megatron.build(original, cpu_megatron.Parallel())), path
    )
    exec(CODE, {})
    chunks = cpu_megatron.build(path, cpu_megatron.Parallel(tp=2))
    load(dcp_hf.megatron.state_dict(chunks), path)
    save(dcp_hf.megatron.state_dict(chunks), folder, source=path)
    return message, cpu_megatron.logits(chunks, TOKENS)


def test_the_pages_family_runs_in_megatron(saved, acme, tmp_path):
    assert len(CODE.splitlines()) < 30
    checkpoint = saved("qwen3")
    for message, logits in worlds.run(2, into_megatron, acme, checkpoint.path, tmp_path / "out"):
        assert "'acme'" in message
        assert "docs/families.md" in message
        assert (logits[..., :VOCAB] - checkpoint.logits).abs().max() < 1e-4
    assert_stores(tmp_path / "out", stored(acme))


def into_own_layout(path, folder):
    exec(CODE, scope := {})
    mesh = init_device_mesh("cpu", (3,))
    joined = distribute_tensor(torch.zeros(96, 32), mesh, [Shard(0)])
    state = {"blocks.2.up_and_gate": joined, "model.norm.weight": torch.zeros(32)}
    load(state, path, HFLoadPlanner(layout="joined_mlp", allow_unused="*"))
    loaded = joined.full_tensor()
    joined *= 2
    save(state, folder, HFSavePlanner(layout=scope["joined_mlp"], carry="*"), source=path)
    return loaded


def test_the_pages_layout_loads_and_saves_shards(acme, tmp_path):
    original = stored(acme)
    names = [f"model.layers.2.mlp.{part}_proj.weight" for part in ("up", "gate")]
    for loaded in worlds.run(3, into_own_layout, acme, tmp_path / "out"):
        assert torch.equal(loaded, torch.cat([original[name] for name in names]))
    assert_stores(tmp_path / "out", original | {name: 2 * original[name] for name in names})


def test_an_installed_package_offers_both_by_entry_points(acme, tmp_path):
    (tmp_path / "acme_models").mkdir()
    unregistered = CODE.replace("extend.register_", "# ").replace("planner = ", "# ")
    (tmp_path / "acme_models" / "checkpoints.py").write_text(unregistered)
    (info := tmp_path / "acme_models-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme-models\nVersion: 1\n")
    groups = tomllib.loads(ENTRY_POINTS)["project"]["entry-points"]
    lines = [f"[{g}]\n{name} = {value}\n" for g in groups for name, value in groups[g].items()]
    (info / "entry_points.txt").write_text("".join(lines))
    program = (
        "import sys, dcp_hf, dcp_hf.cli; dcp_hf.HFLoadPlanner(layout='joined_mlp'); "
        "dcp_hf.cli.main(['inspect', '--json', sys.argv[1]])"
    )
    shown = subprocess.check_output([sys.executable, "-c", program, acme], cwd=tmp_path)
    assert (json.loads(shown)["family"], json.loads(shown)["problems"]) == ("acme", [])


@pytest.mark.parametrize(
    ("layout", "named"),
    [
        (lambda name, checkpoint: checkpoint.stored("absent"), "asks for absent"),
        (lambda name, checkpoint: checkpoint.tensor("query", 0), "There are: embedding"),
        (lambda name, checkpoint: checkpoint.tensor("q"), "without its layer"),
        (
            lambda name, checkpoint: checkpoint.tensor("q", 0).narrow(0, 0, 99),
            "rule for w does not fit",
        ),
        (lambda name, checkpoint: checkpoint.tensor("q", 0), "is (3,) in the model"),
        (lambda name, checkpoint: "model.norm.weight", "gave a str"),
    ],
)
def test_a_mistake_in_a_layout_is_named(saved, layout, named):
    assert named in refusal(
        {"w": torch.zeros(3)}, saved("qwen3").path, HFLoadPlanner(layout=layout)
    )


def pickled_writer(path, folder):
    extend.register_family(extend.family("qwen3").derive("qwen3", "Qwen3"))
    return pickle.dumps(dcp_hf.HFWriter(folder, source=path))


def test_another_process_never_saves_with_the_family_that_was_replaced(saved, tmp_path):
    checkpoint = saved("qwen3")
    (writer,) = worlds.run(1, pickled_writer, checkpoint.path, tmp_path)
    with pytest.raises(dcp.CheckpointException) as caught:
        dcp.save(checkpoint.state, storage_writer=pickle.loads(writer))
    assert "'qwen3' is not registered" in message_of(caught.value)


def test_a_mistake_in_registering_is_named():
    with pytest.raises(dcp_hf.Error, match="other than megatron"):
        extend.register_layout("plain", print)
    with pytest.raises(dcp_hf.Error, match="derive"):
        extend.register_family("llama")
    with pytest.raises(dcp_hf.Error, match=r"docs/families\.md"):
        HFLoadPlanner(layout="unheard of")
