"""transformers models load with no planner argument, as `from_pretrained` would load them."""

import logging
import random
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.checkpoint import DefaultLoadPlanner
from transformers import backbone_utils

from dcp_hf import HFLoadPlanner
from tests.support import models
from tests.support.loading import assert_same, blanks, load, refusal, rewrite, stored
from tests.support.transformers_models import save

pytestmark = pytest.mark.filterwarnings(
    "error:The checkpoint has tensors", "error:No transformers model"
)


def blanked(model):
    """The model's state dict, ties intact, with values that no checkpoint here holds."""
    state = model.state_dict()
    for tensor in state.values():
        tensor.fill_(113)
    return state


def pretrained(class_name, path):
    """A blanked state dict of the class, and the values that `from_pretrained` gives it."""
    model = getattr(transformers, class_name).from_pretrained(path)
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    return blanks(expected), expected


def renamed(rename):
    def edit(tensors):
        moved = {rename(name): tensors.pop(name) for name in list(tensors)}
        tensors.update(moved)

    return edit


def assert_loads_with_the_same_logits(checkpoint):
    model = models.blank(checkpoint.config)
    report = load(model.state_dict(), checkpoint.path)
    assert (report.missing, report.unused) == ([], [])
    with torch.no_grad():
        assert torch.equal(model(models.TOKENS).logits, checkpoint.logits)


@pytest.mark.parametrize("family", models.SETTINGS)
def test_each_family_gives_the_logits_it_was_saved_with(saved, family):
    assert_loads_with_the_same_logits(saved(family))


def test_a_tied_head_is_read_from_the_embedding(saved):
    checkpoint = saved("llama", tie_word_embeddings=True)
    assert "lm_head.weight" not in stored(checkpoint.path)
    assert_loads_with_the_same_logits(checkpoint)


@pytest.mark.parametrize("class_name", ["LlamaForCausalLM", "T5ForConditionalGeneration"])
def test_a_tied_file_fills_every_copy_in_an_untied_destination(tmp_path, class_name):
    expected = save(tmp_path, class_name, tie_word_embeddings=True).state_dict()
    assert len(stored(tmp_path)) < len(expected)
    state = blanks(expected)
    load(state, tmp_path)
    assert_same(state, expected)


def test_published_gpt2_loads_whole_although_it_lacks_the_prefix(published, recwarn):
    path = published("openai-community/gpt2")
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_pretrained(path))
    model.to_empty(device="cpu").tie_weights()
    state = blanked(model)
    report = load(state, path)

    file = load_file(f"{path}/model.safetensors")
    file["lm_head.weight"] = file["wte.weight"]
    assert all(torch.equal(t, file[name.removeprefix("transformer.")]) for name, t in state.items())
    assert report.missing == []
    assert not [each for each in recwarn if "dcp_hf" in each.filename]


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("width", [20, 32, 16], ids=["oblong", "square-down", "square-gate-up"])
def test_either_file_form_loads_into_fused_experts(saved, stacked, width):
    checkpoint = saved("qwen3_moe", stacked=stacked, moe_intermediate_size=width)
    assert ("model.layers.0.mlp.experts.gate_up_proj" in stored(checkpoint.path)) == stacked
    assert_loads_with_the_same_logits(checkpoint)


@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize("width", [20, 32, 16], ids=["oblong", "square-down", "square-gate-up"])
def test_experts_are_transposed_exactly_when_the_file_holds_them_so(tmp_path, width, transposed):
    text = {"moe_intermediate_size": width}
    model = save(tmp_path / "saved", "Qwen3VLMoeForConditionalGeneration", text_config=text)
    expected = model.state_dict()

    def orient(tensors):
        stacks = [name for name in tensors if ".mlp.experts." in name]
        assert len(stacks) == 4
        for name in stacks:
            tensors[name] = (expected[name].mT if transposed else expected[name]).contiguous()

    state = blanks(expected)
    load(state, rewrite(tmp_path / "saved", tmp_path / "oriented", orient))
    assert_same(state, expected)


ARCHITECTURES = {
    "fused-experts-renamed": ("MixtralForCausalLM", {}),
    "experts-under-one-name": ("GraniteMoeForCausalLM", {}),
    "infinity-in-config": (
        "NemotronHForCausalLM",
        {"mamba_num_heads": 8, "mamba_head_dim": 8, "moe_shared_expert_intermediate_size": 8}
        # Older releases would download the kernels as they build the model.
        | {"use_mamba_kernels": False},
    ),
    "renamed-head": ("GPTNeoXForCausalLM", {}),
    "many-ties": ("BartForConditionalGeneration", {}),
    "tied-bias": ("BertForMaskedLM", {}),
    "audio": ("WhisperForConditionalGeneration", {}),
    "weight-norm": ("Wav2Vec2ForCTC", {"conv_dim": [8] * 7}),
    "vision-renamed": ("ViTForImageClassification", {}),
    "composite": ("LlavaForConditionalGeneration", {}),
    "chunk": ("NomicBertModel", {}),
    "uneven-split": ("LaraMiniForCausalLM", {}),
    "concatenate": ("OlmoHybridForCausalLM", {}),
    "transpose": ("ErgoForCausalLM", {}),
    "rope-permutation-and-swapped-names": ("Kimi_K25ForConditionalGeneration", {}),
    "interleave-and-trim": ("Inkling2ForCausalLM", {}),
    "many-to-many": (
        "Ernie4_5_VLMoeForConditionalGeneration",
        {
            "text_config": {
                "moe_intermediate_size": [20, 12],
                "moe_num_experts": 6,
                "rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2]},
            }
        },
    ),
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_kind_of_conversion_matches_from_pretrained(tmp_path, kind):
    class_name, overrides = ARCHITECTURES[kind]
    model = save(tmp_path, class_name, **overrides)
    _, expected = pretrained(class_name, tmp_path)
    state = blanked(model)
    report = load(state, tmp_path)
    assert_same(state, expected)
    assert report.missing == []


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        ("MixtralForCausalLM", "MixtralModel"),
        ("BertForMaskedLM", "BertLMHeadModel"),
        ("CLIPModel", "CLIPTextModel"),
        ("CLIPModel", "CLIPVisionModel"),
    ],
)
def test_a_file_loads_into_a_class_other_than_its_own(tmp_path, saver, loader):
    save(tmp_path, saver)
    state, expected = pretrained(loader, tmp_path)
    with warnings.catch_warnings(action="ignore"):  # The other class's head or tower is unused.
        load(state, tmp_path)
    assert_same(state, expected)


def test_a_base_file_leaves_only_the_head_to_allow(tmp_path):
    base = save(tmp_path, "MixtralModel")
    state = blanked(transformers.MixtralForSequenceClassification(base.config))
    assert "score.weight" in refusal(state, tmp_path)

    report = load(state, tmp_path, DefaultLoadPlanner(allow_partial_load=True))
    assert report.missing == ["score.weight"]
    assert state.pop("score.weight").eq(113).all()
    assert_same(state, base.state_dict(prefix="model."))


def test_legacy_names_of_published_files_are_understood(tmp_path):
    expected = save(tmp_path / "saved", "BertForMaskedLM").state_dict()
    edit = renamed(
        lambda n: n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
    )
    state = blanks(expected)
    load(state, rewrite(tmp_path / "saved", tmp_path / "legacy", edit))
    assert_same(state, expected)


def test_a_model_type_of_its_own_loads_as_the_class_it_names(saved, tmp_path):
    checkpoint = saved("deepseek_v3")
    state = blanks(checkpoint.state)
    load(state, rewrite(checkpoint.path, tmp_path, model_type="a_fork_of_deepseek"))
    assert_same(state, checkpoint.state)


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "module.", "_orig_mod.module."])
def test_nesting_and_wrappers_are_not_part_of_a_name(saved, prefix):
    checkpoint = saved("qwen3_moe")
    state = blanks(checkpoint.state)
    load({"model": {prefix + name: tensor for name, tensor in state.items()}}, checkpoint.path)
    assert_same(state, checkpoint.state)


@pytest.mark.parametrize("class_name", ["MixtralForCausalLM", "ViTForImageClassification"])
def test_a_raw_dict_under_stored_names_loads_verbatim(tmp_path, class_name):
    model = save(tmp_path, class_name)
    expected = stored(tmp_path)
    assert expected.keys() != model.state_dict().keys()
    state = blanks(expected)
    load(state, tmp_path)
    assert_same(state, expected)


def test_a_part_that_either_tower_could_own_is_refused(tmp_path):
    save(tmp_path, "CLIPModel")
    message = refusal({"encoder.layers.0.mlp.fc1.bias": torch.zeros(48)}, tmp_path)
    assert "text_model.encoder" in message
    assert "vision_model.encoder" in message
    planner = HFLoadPlanner(rename="text_model.{}".format, allow_unused="*")
    load(state := {"encoder.layers.0.mlp.fc1.bias": torch.zeros(48)}, tmp_path, planner)
    assert torch.equal(
        *state.values(), stored(tmp_path)["text_model.encoder.layers.0.mlp.fc1.bias"]
    )


def test_a_conversion_that_computes_is_refused(tmp_path):
    model = save(tmp_path / "saved", "Inkling2LoopForCausalLM")

    def add_scales(tensors):
        for name in [name for name in tensors if name.endswith("experts.w13_weight")]:
            # Without a scale for each group this is no format of ours, and transformers divides.
            tensors[f"{name}_amax"] = torch.ones(len(tensors[name]))
            tensors[f"{name}_outer_scale_denominator"] = torch.tensor(2.0)

    state = blanked(model)
    message = refusal(state, rewrite(tmp_path / "saved", tmp_path / "scaled", add_scales))
    assert "computes new values" in message
    assert all(tensor.eq(113).all() for tensor in state.values())


@pytest.mark.parametrize("lost", ["0.", "1.", "3.", "2.up_proj", "3.gate_proj"])
@pytest.mark.parametrize("partial", [False, True])
def test_a_missing_expert_is_an_error(saved, tmp_path, lost, partial):
    def lose(tensors):
        for name in [name for name in tensors if f"layers.1.mlp.experts.{lost}" in name]:
            del tensors[name]

    checkpoint = saved("qwen3_moe")
    path = rewrite(checkpoint.path, tmp_path, lose)
    planner = DefaultLoadPlanner(allow_partial_load=partial)
    assert "layers.1.mlp.experts" in refusal(blanks(checkpoint.state), path, planner)


def test_experts_stored_in_both_forms_are_refused(saved, tmp_path):
    checkpoint = saved("qwen3_moe")
    name = "model.layers.0.mlp.experts.down_proj"
    stale = {name: torch.zeros_like(checkpoint.state[name])}
    path = rewrite(checkpoint.path, tmp_path, lambda tensors: tensors.update(stale))
    assert "stale" in refusal(blanks(checkpoint.state), path)


def test_a_load_leaves_no_trace_of_the_classes_it_tried(tmp_path):
    # BertLMHeadModel, tried on the way to the multiple-choice class, logs a complaint when built.
    base = save(tmp_path, "BertModel")
    state = transformers.BertForMultipleChoice(base.config).state_dict()
    logger, handler = logging.getLogger("transformers"), mock.Mock(level=0)

    def observe():
        return torch.get_rng_state().tolist(), random.getstate(), logger.level

    before = observe()
    with mock.patch.object(logger, "handlers", [handler]):
        load(state, tmp_path, HFLoadPlanner(allow_missing=["classifier.*"]))
    assert observe() == before
    handler.handle.assert_not_called()


@pytest.fixture
def fetches():
    """Stands in for every way in which building a model could fetch or run something."""
    fetch = mock.Mock(side_effect=OSError)
    asks_the_hub = "hf_api" if hasattr(backbone_utils, "hf_api") else "repo_exists"
    with (
        mock.patch.object(backbone_utils, asks_the_hub, fetch),
        mock.patch("transformers.integrations.hub_kernels.get_kernel", fetch),
        mock.patch(
            "transformers.utils.import_utils.is_flash_attn_kernel_fallback_available",
            fetch,
            create=True,  # Older releases lack it.
        ),
        mock.patch("transformers.models.auto.auto_factory.resolve_trust_remote_code", fetch),
    ):
        yield fetch


_CODE = {"AutoModel": "somebody/repo--code.Model"}


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "upernet", "backbone": "somebody/repo"},
        {"model_type": "llama", "attn_implementation": "somebody/kernel"},
        {"model_type": "llava", "text_config": {"model_type": "llama", "auto_map": _CODE}},
        {
            "model_type": "llava",
            "text_config": {"model_type": "llama", "attribute_map": {"x": "auto_map"}, "x": _CODE},
        },
    ],
    ids=["backbone", "kernel", "remote-code", "aliased-remote-code"],
)
def test_a_config_cannot_make_a_load_fetch_or_run_anything(saved, tmp_path, fetches, config):
    path = rewrite(saved("llama").path, tmp_path, **config)
    with warnings.catch_warnings(action="ignore"):
        assert "absent" in refusal({"absent": torch.zeros(1)}, path)
    fetches.assert_not_called()


@pytest.mark.parametrize("kind", ["gpt_neo", "rwkv"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_config_cannot_import_a_model_that_downloads_its_kernel(
    saved, tmp_path, monkeypatch, fetches, kind, nested
):
    module = f"transformers.models.{kind}.modeling_{kind}"
    monkeypatch.delitem(sys.modules, module, raising=False)
    if "kernel" not in Path(find_spec(module).origin).read_text():
        pytest.skip(f"{kind} has no kernel in transformers {transformers.__version__}")
    config = {"model_type": kind}
    config = {"model_type": "llava", "text_config": config} if nested else config
    with warnings.catch_warnings(action="ignore"):
        refusal({"absent": torch.zeros(1)}, rewrite(saved("llama").path, tmp_path, **config))
    assert module not in sys.modules


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        {"num_hidden_layers": 10**12},
        {"num_hidden_layers": 90_000},
        {"num_labels": 10**12},
        {"hidden_size": "wide"},
    ],
    ids=str,
)
def test_a_config_that_cannot_be_built_is_reported_and_does_not_hang(saved, tmp_path, config):
    checkpoint = saved("qwen3_moe")
    path = rewrite(checkpoint.path, tmp_path, **config)
    with pytest.warns(UserWarning, match="No transformers model can be built"):
        assert "gate_up_proj" in refusal(blanks(checkpoint.state), path)
