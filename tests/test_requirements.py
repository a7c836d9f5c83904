"""Packages that are too old, absent or broken."""

import importlib
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from packaging.requirements import Requirement

import dcp_hf
from dcp_hf import Error, HFLoadPlanner, HFSavePlanner, requirements
from dcp_hf.config_overrides.fields import overridden
from harness import worlds
from tests.support import models, zoo
from tests.support.loading import assert_same, blanks, load, refusal, rewrite, stored
from tests.support.saving import pretrained, read_json, refused, save
from tests.support.without_transformers import megatron_job

ROOT = Path(__file__).parent.parent


def error_of(call):
    with pytest.raises(Error) as caught:
        call()
    return str(caught.value)


def forget():
    requirements.too_old.cache_clear()
    requirements.unusable.cache_clear()


@pytest.fixture
def pretend(monkeypatch):
    """`pretend(module, version)` makes an installed package report another version."""

    def change(module, version):
        monkeypatch.setattr(importlib.import_module(module), "__version__", version)
        forget()

    yield change
    forget()


def test_the_floors_are_those_of_pyproject_toml():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for extra in project["optional-dependencies"].values() for each in extra]
    declared = map(Requirement, [*project["dependencies"], *extras])
    # Any release of these that a supported torch or Python can use would do.
    unchecked = {"numpy", "pyyaml", "tqdm", "zlib-ng"}
    assert {each.name: str(each.specifier) for each in declared if each.name not in unchecked} == {
        module.replace(".", "-"): f">={floor}" for module, floor in requirements.FLOORS.items()
    }


@pytest.mark.parametrize(
    ("version", "passes"),
    [
        *((v, True) for v in ("2.11", "2.11.0a0+git1234.nv26.02", "2.11.0.dev20260101+cu130")),
        *((v, True) for v in ("2.100.0", "3.0.0", "0+unknown")),
        *((v, False) for v in ("2.10.9+cpu", "2.9.1", "2.10.0a0+b558c98", "1.13.1")),
    ],
)
def test_a_build_counts_as_its_release(pretend, version, passes):
    pretend("torch", version)
    assert (requirements.too_old("torch") is None) == passes


def test_an_old_torch_is_named_before_anything_of_it_is_missed(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.4.1'")
    for code in ("from dcp_hf import HFReader", "import dcp_hf.megatron", "import dcp_hf.extend"):
        command = [sys.executable, "-c", code]
        said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
        assert "torch 2.4.1 is installed, but dcp-hf needs 2.11 or later. Run `pip" in said, said


@pytest.mark.parametrize(
    ("module", "version", "path"),
    [
        ("fsspec", "2025.3.0", "memory://model"),
        ("s3fs", "2026.1.0", "s3://bucket/model"),
        ("gcsfs", "2025.12.0", "gs://bucket/model"),
        ("adlfs", "2025.8.0", "az://container/model"),
        ("huggingface_hub", "0.36.2", "somebody/model"),
    ],
)
def test_an_old_client_is_refused_for_its_store_alone(
    saved, tmp_path, monkeypatch, pretend, module, version, path
):
    checkpoint = saved("llama")
    pretend(module, version)
    state = blanks(checkpoint.state)
    load(state, checkpoint.path)
    save(state, tmp_path, source=checkpoint.path)
    assert_same(stored(tmp_path), checkpoint.state)

    # Should the check be missing, no client may go looking for its server.
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("it connects"))
    monkeypatch.setattr(
        "dcp_hf.storage.stores.connection.url_to_fs", lambda *_, **__: pytest.fail("it opens")
    )
    with pytest.raises(Error, match=f"{module} {version} is installed.*pip install '{module}>="):
        dcp_hf.megatron.config(path)


@pytest.mark.parametrize("place", ["moto"], indirect=True)
def test_an_old_obstore_is_refused_for_a_load_from_s3(saved, place, pretend):
    state = saved("llama").state
    save(state, place.url, storage_options=place.options)
    pretend("obstore", "0.8.2")
    message = refusal(blanks(state), place.url, storage_options=place.options)
    assert "obstore 0.8.2 is installed, but dcp-hf needs 0.12" in message


def with_an_old_megatron(path, out):
    import megatron.core

    from harness import cpu_megatron

    (model,) = cpu_megatron.build(path, cpu_megatron.Parallel())
    megatron.core.__version__ = "0.15.3"
    forget()
    calls = [lambda: dcp_hf.megatron.config(path), lambda: dcp_hf.megatron.state_dict(model)]
    messages = list(map(error_of, calls))
    planner = HFLoadPlanner(model=model.config)
    dcp_hf.convert(path, out, to="megatron")
    return [*messages, refusal(model.sharded_state_dict(), path, planner)]


def test_an_old_megatron_is_refused_for_its_models_and_not_for_its_files(saved, tmp_path):
    (messages,) = worlds.run(1, with_an_old_megatron, saved("llama").path, tmp_path)
    for message in messages:
        assert "megatron-core 0.15.3 is installed" in message
        assert "pip install 'megatron-core>=0.16'" in message


class TestAnOldTransformers:
    OLD = "transformers 5.3.0 is installed, but dcp-hf needs 5.9 or later"

    def test_it_is_refused_where_it_has_to_be_followed(self, saved, tmp_path, pretend):
        dense, routed = saved("llama"), saved("qwen3_moe")
        model = models.blank(dense.config)
        pretend("transformers", "5.3.0")
        with pytest.raises(Error, match=self.OLD):
            HFLoadPlanner(model=model)
        assert self.OLD in refusal(blanks(routed.state), routed.path)
        assert self.OLD in refused(routed.state, tmp_path, source=routed.path)
        assert self.OLD in refused(routed.state, tmp_path, config=routed.config)
        assert not list(tmp_path.iterdir())

    def test_tensors_as_they_are_stored_do_not_need_it(self, saved, pretend):
        dense, routed = saved("llama"), saved("qwen3_moe")
        pretend("transformers", "5.3.0")
        load(state := blanks(dense.state), dense.path)
        assert_same(state, dense.state)

        # transformers might have changed a tensor of this type and kept its name.
        state = blanks(stored(routed.path))
        assert 'layout="plain"' in refusal(state, routed.path)
        load(state, routed.path, HFLoadPlanner(layout="plain"))
        assert_same(state, stored(routed.path))


def spoil_transformers(how):
    """Serves a rank, which has been forked with transformers imported."""
    forget()
    if how == "old":
        sys.modules["transformers"].__version__ = "4.57.6"
        return

    def find_spec(name, *_):
        if name == "transformers":
            raise {"absent": ModuleNotFoundError, "broken": RuntimeError}[how](f"it is {how}")

    for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
        del sys.modules[name]
    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))


def spoilt(how, function, *arguments):
    spoil_transformers(how)
    return function(*arguments)


@pytest.mark.parametrize("how", ["absent", "old", "broken"])
def test_megatron_needs_no_transformers(saved, tmp_path, how):
    source = saved("qwen3_moe")
    job = (megatron_job, source.path, tmp_path, models.TOKENS)
    ((results, exported),) = worlds.run(1, spoilt, how, *job)

    with torch.no_grad():
        copies = ("same", "fresh", "async", "converted")
        results += [pretrained(tmp_path / name)(models.TOKENS).logits for name in copies]
    for logits in results:
        assert (logits - source.logits).abs().max() < 1e-4
    assert_same(exported, stored(source.path))


def needs_that_remain(routed, shapes, out):
    state = {name: torch.empty(shape) for name, shape in shapes.items()}
    reader = partial(dcp_hf.HFReader, routed, config={"hiden_act": "gelu"})
    return refusal(state, routed), error_of(lambda: dcp_hf.convert(reader(), out))


def test_names_that_only_transformers_knows_are_refused_with_its_failure(saved, tmp_path):
    source = saved("qwen3_moe")
    shapes = {name: tensor.shape for name, tensor in source.state.items()}
    ((missing, typo),) = worlds.run(
        1, spoilt, "broken", needs_that_remain, source.path, shapes, tmp_path
    )
    assert "transformers cannot be imported (RuntimeError: it is broken). Run `pip" in missing
    assert "Write 'hidden_act'" in typo


def test_a_config_class_without_sub_configs_still_lets_a_typo_be_named(saved, monkeypatch):
    """Early releases of transformers 4 have such classes."""
    source = saved("llama").path
    monkeypatch.setattr("transformers.CONFIG_MAPPING", {"llama": object})
    with pytest.raises(Error, match="Write 'hidden_act'"):
        overridden(read_json(source / "config.json"), {"hiden_act": "gelu"})


def quantize(sources, out):
    results = {}
    for family, source in sources.items():
        try:
            dcp_hf.convert(source, out / family, quantize="fp8")
        except Error as error:
            results[family] = str(error)
        else:
            settings = read_json(out / family / "config.json")["quantization_config"]
            results[family] = sorted(stored(out / family)), set(settings["modules_to_not_convert"])
    return results


def test_the_same_weights_are_quantized_without_transformers(specimen, tmp_path):
    families = ("llama4_text", "gemma3", "qwen2_5_vl", "qwen3_omni_moe")
    sources = {family: specimen(family).path for family in families}
    aided = quantize(sources, tmp_path / "aided")
    (alone,) = worlds.run(1, spoilt, "absent", quantize, sources, tmp_path / "alone")

    assert "no place for these stacks" in alone.pop("llama4_text")
    for family, (tensors, left) in alone.items():
        assert tensors == aided[family][0]
        # This has the name in transformers' own model of each linear layer that is left.
        assert left >= aided[family][1]


def test_a_minimax_model_that_ignores_rotary_dim_is_told_from_its_checkpoint(specimen, tmp_path):
    """Its published config gives only `rotary_dim`, which transformers 5.9 does not read."""
    checkpoint = specimen("minimax_m2")
    source = rewrite(checkpoint.path, tmp_path / "in", rope_parameters={"rope_type": "default"})
    model = models.blank(transformers.AutoConfig.from_pretrained(source))
    planner, meant = (
        HFLoadPlanner(model=model),
        "partial_rotary_factor" in model.config.rope_parameters,
    )
    if meant:
        load(model.state_dict(), source, planner)
        assert (zoo.logits_of(model) - checkpoint.logits).abs().max() < 1e-5
    else:
        assert "'partial_rotary_factor': 0.5" in refusal(model.state_dict(), source, planner)
        config = transformers.AutoConfig.from_pretrained(source)
        config.rope_parameters["partial_rotary_factor"] = 0.5
        mended = models.blank(config)
        load(mended.state_dict(), source, HFLoadPlanner(model=mended))
        assert (zoo.logits_of(mended) - checkpoint.logits).abs().max() < 1e-5
    # A save says what the model computes, to any release that may read it.
    save(checkpoint.state, tmp_path / "out", HFSavePlanner(model=model), source=source)
    rope = read_json(tmp_path / "out" / "config.json")["rope_parameters"]
    assert rope.get("partial_rotary_factor", 0.5) == (0.5 if meant else 1.0)
