"""Multi-token prediction layers, against transformers' own MTP module."""

import re
from typing import NamedTuple

import pytest
import torch
from transformers import modeling_layers

import dcp_hf
from dcp_hf import HFLoadPlanner, HFSavePlanner
from harness import worlds
from tests import zoo
from tests.loading import load, refusal, rewrite, stored
from tests.models import TOKENS, VOCAB, randomize
from tests.saving import assert_stores, read_json, refused, save


class Naming(NamedTuple):
    block: str
    # From transformers' module to the disk.
    own: dict
    copies: dict
    count: dict


def trailing(base):
    block = base + "layers.4."
    own = {name: block + name for name in ("enorm", "hnorm", "eh_proj")}
    copies = {
        block + "embed_tokens.weight": base + "embed_tokens.weight",
        block + "shared_head.head.weight": "lm_head.weight",
    }
    count = {"num_nextn_predict_layers": 1}
    return Naming(block, own | {"post_norm": block + "shared_head.norm"}, copies, count)


APART = Naming(
    "mtp.layers.0.",
    {
        "enorm": "mtp.pre_fc_norm_embedding",
        "hnorm": "mtp.pre_fc_norm_hidden",
        "eh_proj": "mtp.fc",
        "post_norm": "mtp.norm",
    },
    {},
    {},
)
NAMINGS = {
    "glm4_moe": trailing("model."),
    "deepseek_v32": trailing("model."),
    "glm4v_moe": trailing("model.language_model."),
    "qwen3_next": APART,
    "qwen3_5_moe": APART,
}


def with_mtp(family, checkpoint, folder):
    """A copy with an MTP layer, and that layer's logits for all but the last token."""
    if (kind := getattr(modeling_layers, "MtpLayer", None)) is None:
        pytest.skip("this transformers has no MtpLayer")
    naming, model = NAMINGS[family], pretrained_as(checkpoint, checkpoint.path)
    body = model.get_decoder()
    last = body.layers[-1]
    layer = randomize(kind(body.config, type(last), type(body.norm), len(body.layers) - 1), 7)
    seen = {}
    last.register_forward_pre_hook(lambda _, __, options: seen.update(options), with_kwargs=True)
    with torch.no_grad():
        hidden = body(TOKENS, use_cache=False).last_hidden_state
        options = {
            key: seen.get(key) for key in ("position_embeddings", "attention_mask", "position_ids")
        }
        output = layer(body.embed_tokens(TOKENS.roll(-1, 1)), hidden, cache=None, **options)
        logits = model.lm_head(output)[:, :-1]

    tensors = {}
    for name, tensor in layer.state_dict().items():
        module, _, rest = name.partition(".")
        if rest.endswith("gate_up_proj"):
            for index, (gate, up) in enumerate(expert.chunk(2) for expert in tensor):
                tensors[f"{naming.block}mlp.experts.{index}.gate_proj.weight"] = gate.clone()
                tensors[f"{naming.block}mlp.experts.{index}.up_proj.weight"] = up.clone()
        elif rest.endswith("experts.down_proj"):
            for index, down in enumerate(tensor):
                tensors[f"{naming.block}mlp.experts.{index}.down_proj.weight"] = down.clone()
        else:
            tensors[(naming.own[module] + "." if module in naming.own else naming.block) + rest] = (
                tensor
            )

    def add(held):
        held.update(tensors, **{name: held[first].clone() for name, first in naming.copies.items()})

    config = read_json(checkpoint.path / "config.json")
    nested = (
        {"text_config": config["text_config"] | naming.count} if "text_config" in config else {}
    )
    return rewrite(checkpoint.path, folder, add, **nested or naming.count), logits


def pretrained_as(checkpoint, path):
    kind = zoo.model_class(checkpoint.config)
    return kind.from_pretrained(path, attn_implementation="eager").eval()


def build(path, **parallel):
    from harness import cpu_megatron

    settings = {"mtp_num_layers": 1, "layernorm_zero_centered_gamma": False}
    return cpu_megatron.build(path, cpu_megatron.Parallel(**parallel, config=settings), vocab=128)


def predict_and_save(path, folder):
    from harness import cpu_megatron

    (model,) = chunks = build(path, tp=2, pp=2, ep=2, etp=1)
    load(dcp_hf.megatron.state_dict(model), path)
    outputs = []
    if model.post_process:
        model.mtp.register_forward_hook(lambda _, __, hidden: outputs.append(hidden.chunk(2)[1]))
    cpu_megatron.logits(chunks, TOKENS, labels=TOKENS)
    logits = model.output_layer(outputs[0])[0].detach().transpose(0, 1) if outputs else None
    # As training would, so that copies taken from the source would show.
    for name, tensor in model.named_parameters():
        tensor.data *= 2 if name.startswith(("embedding", "output_layer")) else 1
    return logits, save(dcp_hf.megatron.state_dict(model), folder, source=path).carried


@pytest.mark.parametrize("family", NAMINGS)
def test_the_layer_predicts_as_transformers_does_and_its_copies_are_live(
    family, specimen, tmp_path
):
    path, expected = with_mtp(family, specimen(family), tmp_path / "in")
    results = worlds.run(4, predict_and_save, path, tmp_path / "out")

    for logits, carried in results[2:]:
        assert (logits[:, :-1, :VOCAB] - expected).abs().max() < 1e-4
        assert all("visual" in name for name in carried)
    saved = stored(path)
    for name, tensor in saved.items():
        if name.endswith(("embed_tokens.weight", "head.weight")):
            saved[name] = 2 * tensor
        # Qwen's norms are zero-centred on disk, and this model's are not.
        elif (
            NAMINGS[family] is APART
            and "norm" in name
            and not re.search("linear_attn|visual", name)
        ):
            saved[name] = tensor + 1 - 1
    assert_stores(tmp_path / "out", saved)


def add_mtp(path, folder, glob):
    (model,) = build(path, pp=2)
    state = dcp_hf.megatron.state_dict(model)
    message = refusal(state, path, HFLoadPlanner())
    for tensor in model.mtp.state_dict().values() if model.post_process else ():
        tensor is None or tensor.fill_(0.5)
    report = load(state, path, HFLoadPlanner(allow_missing=[glob]))
    save(state, folder, source=path)
    return message, report.missing


@pytest.mark.parametrize(
    ("family", "glob", "count"),
    [
        ("glm4_moe", "model.layers.4.*", "num_nextn_predict_layers"),
        ("qwen3_next", "mtp.*", "mtp_num_hidden_layers"),
    ],
)
def test_a_layer_that_the_checkpoint_lacks_is_refused_or_keeps_its_values(
    family, glob, count, specimen, tmp_path
):
    checkpoint, naming = specimen(family), NAMINGS[family]
    whole = stored(with_mtp(family, checkpoint, tmp_path / "reference")[0])
    new = whole.keys() - stored(checkpoint.path).keys()

    (message, _), (_, missing) = worlds.run(2, add_mtp, checkpoint.path, tmp_path / "out", glob)

    assert "allow_missing" in message
    assert naming.block in message
    assert set(missing) == new - naming.copies.keys()
    found = stored(tmp_path / "out")
    assert found.keys() == whole.keys()
    assert torch.equal(found[naming.own["eh_proj"] + ".weight"], torch.full((32, 64), 0.5))
    for name, original in naming.copies.items():
        assert torch.equal(found[name], whole[original])
    assert read_json(tmp_path / "out" / "config.json")[count] == 1


def leave_out_parts(path, folder):
    (model,) = build(path)
    state = dcp_hf.megatron.state_dict(model)
    load(state, path)
    partial = {name: value for name, value in state.items() if "hnorm" not in name}
    bare = {name: value for name, value in state.items() if not name.startswith("mtp.")}
    load(bare, path)
    config = read_json(path / "config.json")
    return (
        refusal(partial, path),
        refused(partial, folder, source=path),
        refused(bare, folder, config=config),
        save(state, folder, HFSavePlanner(drop="model.layers.4.*"), source=path),
    )


def test_mtp_is_loaded_and_saved_whole_or_not_at_all(specimen, tmp_path):
    checkpoint = specimen("glm4_moe")
    path, _ = with_mtp("glm4_moe", checkpoint, tmp_path / "in")
    ((loading, saving, bare, _),) = worlds.run(1, leave_out_parts, path, tmp_path / "out")
    assert "model.layers.4.hnorm.weight" in loading
    assert "model.layers.4.hnorm.weight" in saving
    assert "model.layers.4.eh_proj.weight" in bare
    assert_stores(tmp_path / "out", stored(checkpoint.path))
    assert read_json(tmp_path / "out" / "config.json")["num_nextn_predict_layers"] == 0


def test_the_count_follows_a_drop_and_what_transformers_ignores_is_carried(specimen, tmp_path):
    checkpoint = specimen("glm4_moe")
    extra = {f"model.layers.{n}.eh_proj.weight": torch.randn(32, 64) for n in (4, 5, 46)}
    path = rewrite(
        checkpoint.path,
        tmp_path / "in",
        lambda t: t.update(extra),
        num_mtp_layers=2,
        num_nextn_predict_layers=2,
    )
    planner = HFSavePlanner(drop="model.layers.5.*")
    report = save(checkpoint.state, tmp_path / "out", planner, source=path)
    assert report.carried == ["model.layers.4.eh_proj.weight", "model.layers.46.eh_proj.weight"]
    assert read_json(tmp_path / "out" / "config.json")["num_nextn_predict_layers"] == 1
