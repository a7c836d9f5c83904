"""How families are declared and found, and what a save learns from their roles."""

import importlib
import re
import sys
import textwrap

import pytest
import torch
import transformers

import dcp_hf
from dcp_hf import extend, families
from dcp_hf.catalog import Listed
from dcp_hf.families import builtin, registry
from tests.support.loading import rewrite, stored
from tests.support.saving import read_json, save

(EXAMPLE,) = re.findall(r'\n( +"""Seed-OSS.*?\n +\)\n)', families.__doc__, re.S)


@pytest.fixture
def with_file(tmp_path, monkeypatch):
    """Returns a function that gives the built-in families as they are with one more file."""

    def discover(code):
        (tmp_path / "added.py").write_text(textwrap.dedent(code))
        monkeypatch.setattr(builtin, "__path__", [*builtin.__path__, str(tmp_path)])
        importlib.invalidate_caches()
        return registry._built_in_families()

    yield discover
    sys.modules.pop(f"{builtin.__name__}.added", None)
    vars(builtin).pop("added", None)


def test_the_documented_file_is_found_and_describes_transformers_model(with_file):
    family = with_file(EXAMPLE)["seed_oss"]
    config = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 16}
    with torch.device("meta"):
        model = transformers.SeedOssForCausalLM(transformers.SeedOssConfig(**config))

    config["architectures"] = ["SeedOssForCausalLM"]
    expected = families.Architecture(family, config, Listed({}, config)).expected_tensors()

    assert {each.name: each.shape for each in expected} == {
        name: tuple(tensor.shape) for name, tensor in model.state_dict().items()
    }


def test_a_file_cannot_hide_another_built_in_family(with_file):
    code = 'from dcp_hf.families.builtin.llama import LLAMA\nCOPY = LLAMA.derive("qwen3", "Qwen3")'
    with pytest.raises(dcp_hf.Error, match="Two built-in families are named 'qwen3'"):
        with_file(code)


def test_every_built_in_role_has_a_kind():
    roles = {(f.name, role) for f in registry.FAMILIES.values() for role in f.roles}
    assert len(roles) > 500
    assert {(name, role) for name, role in roles if role not in extend.family(name).kinds} == set()


def test_quantize_follows_the_roles_of_a_family_and_not_its_names(saved, tmp_path, monkeypatch):
    def square(name):
        return extend.Weight("{block}" + name + ".{param}", lambda s: (s.hidden, s.hidden))

    # By their names alone, the first would be left like a router, and the others quantized.
    roles = {
        "gate": extend.Weight("{block}mlp.gate.{param}", lambda s: (s.ffn, s.hidden)),
        "mixer": square("mixer"),
        "unlisted": square("unlisted"),
    }
    family = extend.family("llama").derive("acme", "Acme", roles=roles, kinds={"mixer": "unscaled"})
    monkeypatch.setitem(registry.FAMILIES, "acme", family)
    layer = "model.layers.0."

    def edit(tensors):
        for name in [name for name in tensors if "gate_proj" in name]:
            tensors[name.replace("gate_proj", "gate")] = tensors.pop(name)
        tensors |= {f"{layer}{name}.weight": torch.ones(32, 32) for name in ("mixer", "unlisted")}

    source = rewrite(saved("llama").path, tmp_path / "in", edit, model_type="acme")
    save(stored(source), tmp_path / "out", source=source, quantize="fp8")

    tensors = stored(tmp_path / "out")
    names = ("mlp.gate", "mixer", "unlisted")
    dtypes = [tensors[f"{layer}{name}.weight"].dtype for name in names]
    assert dtypes == [torch.float8_e4m3fn, torch.float32, torch.float8_e4m3fn]
    settings = read_json(tmp_path / "out" / "config.json")["quantization_config"]
    left = {name for name in settings["modules_to_not_convert"] if name.startswith(layer)}
    assert left == {layer + "mixer"}
