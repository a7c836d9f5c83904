"""The error for a `model_type` without a family: what it names, and the lines that it shows."""

import ast
import json
import re

import pytest
import torch
import transformers

import dcp_hf
from dcp_hf import extend
from dcp_hf.catalog import Listed, TensorInfo
from dcp_hf.cli import main
from dcp_hf.families import registry, require_architecture
from harness import worlds
from tests.support import zoo
from tests.support.loading import load, rewrite, stored
from tests.support.models import TOKENS, VOCAB, randomize
from tests.support.saving import assert_stores, read_json, save
from tests.support.zoo.specimen import CLIP_TOWER, DENSE, seeing

NOVEL = {"model_type": "novel", "architectures": ["NovelForCausalLM"]}


def message_for(path, with_tensors=True, **changes):
    tensors = stored(path) if with_tensors else {}
    infos = {name: TensorInfo(tuple(each.shape), each.dtype) for name, each in tensors.items()}
    with pytest.raises(dcp_hf.Error) as caught:
        require_architecture(Listed(infos, read_json(path / "config.json") | changes))
    return str(caught.value)


def lines_of(message):
    return message.partition("\n\n")[2]


def built_by_transformers(folder, model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    model = randomize(zoo.model_class(config)._from_config(config))
    model.save_pretrained(folder)
    return folder, zoo.logits_of(model)


def paste_and_run(paths, folder):
    from harness import cpu_megatron

    results = []
    for path in paths:
        with pytest.raises(dcp_hf.Error) as caught:
            dcp_hf.megatron.config(path)
        exec(lines_of(str(caught.value)), {})
        chunks = cpu_megatron.build(path, cpu_megatron.Parallel(tp=2))
        load(dcp_hf.megatron.state_dict(chunks), path)
        save(dcp_hf.megatron.state_dict(chunks), folder / path.name, source=path)
        results.append((str(caught.value), cpu_megatron.logits(chunks, TOKENS)))
    return results


def test_the_lines_make_the_checkpoint_run_in_megatron(saved, specimen, tmp_path):
    moe, wrapped = saved("qwen3_moe"), specimen("internvl")
    text = read_json(wrapped.path / "config.json")["text_config"] | {"model_type": "inner"}
    llava = seeing(DENSE, CLIP_TOWER | {"model_type": "clip_vision_model"})
    cases = {
        "qwen3_moe,": (rewrite(moe.path, tmp_path / "a", **NOVEL), moe.logits),
        "qwen2,": (rewrite(wrapped.path, tmp_path / "b", text_config=text), wrapped.logits),
        "llama, with towers": built_by_transformers(tmp_path / "c", "llava", llava),
    }

    for results in worlds.run(2, paste_and_run, [p for p, _ in cases.values()], tmp_path / "out"):
        for (name, (path, expected)), (message, logits) in zip(cases.items(), results, strict=True):
            assert f"The nearest is {name}" in message
            assert "the same names and shapes" in message
            assert (logits[..., :VOCAB] - expected).abs().max() < 1e-4
            assert_stores(tmp_path / "out" / path.name, stored(path))


def nearest_in(message):
    return re.search(r"nearest is (\w+)", message)[1]


@pytest.mark.parametrize("with_tensors", [True, False])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "deepseek_v3"])
def test_a_renamed_type_is_traced_to_its_family(family, with_tensors, saved):
    message = message_for(saved(family).path, with_tensors, **NOVEL)
    assert ("config.json alone" in message) != with_tensors
    assert "does not read" not in message or family == "deepseek_v3"
    # Only the tensors tell some families apart.
    alike = ("qwen2", "qwen3") if family.startswith("qwen") and not with_tensors else ()
    assert nearest_in(message) in (family, *alike)


@pytest.mark.long
@pytest.mark.parametrize("family", zoo.ZOO)
def test_the_lines_describe_every_tensor_of_any_renamed_family(family, specimen, monkeypatch):
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    monkeypatch.setattr(registry, "REGISTRATIONS", registry.REGISTRATIONS.copy())
    path = specimen(family).path
    message = message_for(path, **NOVEL)
    assert "the same names and shapes" in message
    exec(lines_of(message), {})
    tensors = {name: TensorInfo(tuple(t.shape), t.dtype) for name, t in stored(path).items()}
    architecture = require_architecture(Listed(tensors, read_json(path / "config.json") | NOVEL))
    assert list(architecture.missing_names()) == []


def test_it_lists_the_settings_and_tensors_that_the_nearest_lacks(tmp_path, capsys):
    granite, _ = built_by_transformers(tmp_path / "granite", "granite", DENSE)
    message = message_for(granite)
    assert nearest_in(message) == "llama"
    assert re.findall(r"^  (\w+)$", message, re.M) == [
        *("attention_multiplier", "embedding_multiplier", "logits_scaling", "residual_multiplier")
    ]

    def edit(tensors):
        for name in [name for name in tensors if "o_proj" in name]:
            tensors[name.replace("o_proj", "wo")] = tensors.pop(name)
        tensors["model.norm.weight"] = torch.ones(5)

    assert main(["plan", str(rewrite(granite, tmp_path / "odd", edit)), "--tp", "2"]) != 0
    printed = "".join(capsys.readouterr())
    assert "model.layers.*.self_attn.o_proj.weight is missing" in printed
    assert "model.layers.*.self_attn.wo.weight has no role" in printed
    assert "model.norm.weight is (5,), and would be (32,)" in printed
    assert "\nextend.register_family(family)" in printed


ODD = ["a'); print('b", 'a"b', "a\n\nb = 1", "a\\", "{base}", "\x1b[2J", "é", "a" * 5000]


@pytest.mark.parametrize("odd", [*ODD, "", None, 7, ["llama"], {}], ids=lambda odd: ascii(odd)[:16])
def test_a_checkpoints_text_never_becomes_code(odd, saved):
    config = read_json(saved("llama").path / "config.json")
    names = ("llm.embed_tokens.weight", "llm.layers.0.input_layernorm.weight", "eye.weight")
    cases = [
        (config | {"model_type": odd}, ()),
        ({"model_type": "internvl", "text_config": config | {"model_type": odd}}, ()),
        (config | NOVEL | {"architectures": [f"{odd}ForCausalLM"], str(odd): 1}, ()),
        (NOVEL | {"text_config": config | {"model_type": odd}}, names),
        (NOVEL | {"text_config": config}, [name.replace("llm", str(odd)) for name in names]),
        (NOVEL | {"text_config": config}, [name.replace("eye", str(odd)) for name in names]),
        (config | NOVEL | {"num_hidden_layers": odd, "layer_types": odd}, names),
    ]
    for each, held in cases:
        with pytest.raises(dcp_hf.Error) as caught:
            require_architecture(Listed(dict.fromkeys(held, TensorInfo((1,), torch.float32)), each))
        assert str(caught.value).replace("\n", "").isprintable()
        nodes = list(ast.walk(ast.parse(lines_of(str(caught.value)))))
        variables = {node.id for node in nodes if isinstance(node, ast.Name)}
        assert variables <= {"extend", "family", "text", "prefixes"}
        for node in nodes:
            if isinstance(node, ast.Constant):
                assert re.fullmatch(r"[\w.-]{0,150}", node.value, re.A)


def test_a_misspelled_parent_gets_the_nearest_names():
    with pytest.raises(dcp_hf.Error, match="nearest names are qwen3_moe,"):
        extend.family("qwen3-moe")
