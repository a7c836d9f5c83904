"""A torchtitan state dict is loaded and saved under its own names, with no adapter."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from dcp_hf import HFLoadPlanner, HFReader, HFSavePlanner, HFWriter
from harness import worlds
from tests.support import zoo
from tests.support.loading import stored
from tests.support.models import TOKENS
from tests.support.torchtitan import state_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

CASES = [
    ("llama", {}),
    ("qwen3", {"tie_word_embeddings": True}),
    ("qwen3_moe", {}),
    ("qwen3_moe", {"stacked": True}),
    ("deepseek_v3", {}),
    ("deepseek_v3", {"q_lora_rank": None}),
    ("gpt_oss", {}),
]


@pytest.fixture(params=CASES, ids=str)
def source(request, saved, tmp_path):
    family, settings = request.param
    return zoo.save(tmp_path / "zoo", family) if family == "gpt_oss" else saved(family, **settings)


def blank(state):
    return {name: torch.full_like(tensor, torch.nan) for name, tensor in state.items()}


def load(state, path, **options):
    dcp.load(state, storage_reader=HFReader(path), planner=HFLoadPlanner(**options))


@pytest.mark.parametrize("planner", [lambda: None, lambda: HFLoadPlanner(layout="torchtitan")])
def test_a_load_gives_torchtitans_arrangement(source, planner):
    expected = state_of(source)
    state = blank(expected)

    dcp.load({"model": state}, storage_reader=HFReader(source.path), planner=planner())

    torch.testing.assert_close(state, expected, rtol=0, atol=0)


@pytest.mark.parametrize("basis", ["source", "config"])
def test_a_save_gives_transformers_its_logits(source, tmp_path, basis):
    given = {"source": source.path} if basis == "source" else {"config": source.config}

    dcp.save(
        state_of(source),
        storage_writer=HFWriter(tmp_path / "out", **given),
        planner=HFSavePlanner(),
    )

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(model(TOKENS).logits, source.logits)


def _load_and_save_shards(path, expected, out):
    mesh = init_device_mesh("cpu", (3,))
    state = {
        name: distribute_tensor(tensor, mesh, [Shard(max(0, tensor.dim() - 2))])
        for name, tensor in blank(expected).items()
    }
    load(state, path)
    whole = {name: tensor.full_tensor() for name, tensor in state.items()}
    torch.testing.assert_close(whole, expected, rtol=0, atol=0)
    dcp.save(state, storage_writer=HFWriter(out, source=path), planner=HFSavePlanner())


def test_shards_may_cut_through_heads(saved, tmp_path):
    source = saved("llama")

    worlds.run(3, _load_and_save_shards, source.path, state_of(source), tmp_path)

    torch.testing.assert_close(stored(tmp_path), stored(source.path), rtol=0, atol=0)


def test_a_router_bias_that_the_family_lacks_starts_at_zero_and_is_not_dropped(saved, tmp_path):
    source, name = saved("qwen3_moe"), "layers.1.feed_forward.expert_bias_E"
    state = blank(state_of(source) | {name: torch.ones(4)})

    load(state, source.path)

    assert state[name].tolist() == [0] * 4
    with pytest.raises(CheckpointException, match="expert_bias_E"):
        writer = HFWriter(tmp_path, source=source.path)
        dcp.save(state, storage_writer=writer, planner=HFSavePlanner())


def test_a_model_with_fewer_layers_is_refused(saved):
    source = saved("llama")
    state = {name: t for name, t in state_of(source).items() if not name.startswith("layers.3.")}

    with pytest.raises(CheckpointException, match=r"(?s)no rank uses.*model\.layers\.3\."):
        load(state, source.path)


def test_a_family_whose_row_order_is_unknown_is_refused(saved):
    with pytest.raises(CheckpointException, match="no model for the model_type 'mistral'"):
        load(state_of(saved("llama")), saved("mistral").path, layout="torchtitan")


def test_a_folder_under_torchtitans_own_names_loads_as_it_is(saved, tmp_path):
    source = saved("llama")
    expected = state_of(source)
    writer = HFWriter(tmp_path, config=source.config)
    dcp.save(expected, storage_writer=writer, planner=HFSavePlanner(layout="plain"))

    load(state := blank(expected), tmp_path)

    torch.testing.assert_close(state, expected, rtol=0, atol=0)
