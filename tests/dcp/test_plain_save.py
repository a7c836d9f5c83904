"""Saves from one process: names, dtypes, files, the config, and what is carried or dropped."""

import pickle
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors import safe_open

import dcp_hf
from dcp_hf import HFSavePlanner
from tests.support.loading import assert_same, blanks, load, rewrite, stored
from tests.support.models import SETTINGS, TOKENS, VOCAB, blank, randomize
from tests.support.saving import (
    INDEX,
    assert_stores,
    awkward_tensors,
    files_of,
    pretrained,
    read_json,
    refused,
    save,
)
from tests.support.transformers_models import save as save_class

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
planners = pytest.mark.parametrize("planner", [lambda: None, HFSavePlanner], ids=["none", "ours"])


@planners
@pytest.mark.parametrize("budget", [1024, "1MiB"])
def test_with_no_source_any_tensor_is_stored_exactly_under_its_own_name(tmp_path, planner, budget):
    state = awkward_tensors()
    save({"model": state}, tmp_path / "a [b] c", planner(), memory_budget=budget)

    assert_stores(tmp_path / "a [b] c", {n: t.resolve_conj() for n, t in state.items()})
    assert sorted(files_of(tmp_path / "a [b] c")) == [
        "model-00001-of-00001.safetensors",
        "model.checksums.json",
        INDEX,
    ]


@planners
@pytest.mark.parametrize("family", SETTINGS)
def test_load_then_save_gives_the_source_back(saved, tmp_path, family, planner):
    source = saved(family)
    model = blank(source.config)
    load(model.state_dict(), source.path)
    report = save(model.state_dict(), tmp_path, planner(), source=source.path)

    assert_stores(tmp_path, stored(source.path))
    for name in ("config.json", "generation_config.json"):
        assert read_json(tmp_path / name) == read_json(source.path / name)
    assert torch.equal(pretrained(tmp_path)(TOKENS).logits, source.logits)
    size = sum(tensor.nbytes for tensor in stored(source.path).values())
    assert (report.bytes_needed, report.bytes_moved, report.bytes_staged) == (size, size, 0)
    assert report.inexact == report.carried == report.unused == []


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3"])
def test_with_only_a_config_the_names_are_those_of_save_pretrained(saved, tmp_path, family, tied):
    source = saved(family, tie_word_embeddings=tied)
    config = transformers.AutoConfig.for_model(
        family, **SETTINGS[family] | {"tie_word_embeddings": tied}
    )
    save(source.state, tmp_path, config=config)

    assert_stores(tmp_path, stored(source.path))
    assert read_json(tmp_path / "config.json")["architectures"] == source.config.architectures
    assert torch.equal(pretrained(tmp_path)(TOKENS).logits, source.logits)


@pytest.mark.representative("MixtralForCausalLM")
@pytest.mark.parametrize(
    "kind",
    [
        "BertForTokenClassification",
        "BartForCausalLM",
        "T5ForConditionalGeneration",
        "MixtralForCausalLM",
        "Gemma3ForConditionalGeneration",
        "Qwen3VLMoeForConditionalGeneration",
    ],
)
def test_other_architectures_are_stored_as_save_pretrained_stores_them(tmp_path, kind):
    model = save_class(tmp_path / "theirs", kind)
    model.config.architectures = None
    for way, options in {
        "a": {"source": tmp_path / "theirs"},
        "b": {"config": model.config},
    }.items():
        save(model.state_dict(), tmp_path / way, **options)
        assert_stores(tmp_path / way, stored(tmp_path / "theirs"))
        assert read_json(tmp_path / way / "config.json")["architectures"] == [kind]


def test_stacked_experts_are_stored_as_the_source_stacks_them(saved, tmp_path):
    source = saved("qwen3_moe", stacked=True)
    save(source.state, tmp_path, source=source.path, memory_budget=1024)
    assert "model.layers.0.mlp.experts.gate_up_proj" in stored(tmp_path)
    assert_stores(tmp_path, stored(source.path))


def test_wrappers_and_outer_keys_are_not_part_of_a_name(saved, tmp_path):
    source = saved("qwen3_moe")

    class Holder:
        def state_dict(self):
            return {f"module._orig_mod.{name}": tensor for name, tensor in source.state.items()}

        def load_state_dict(self, state):
            raise AssertionError

    save({"app": Holder()}, tmp_path, source=dcp_hf.HFReader(source.path))
    assert_stores(tmp_path, stored(source.path))


def test_rename_is_the_function_that_loads(saved, tmp_path):
    source = saved("llama")
    state = {f"policy.{name}": tensor for name, tensor in source.state.items()}
    planner = HFSavePlanner(rename=lambda name: name.removeprefix("policy."))
    save(state, tmp_path, planner, source=source.path)
    assert_stores(tmp_path, stored(source.path))


@pytest.mark.parametrize("limit", [1, 9_000, "30KB", "0.1MB"])
def test_no_file_exceeds_max_shard_size_unless_one_tensor_does(saved, tmp_path, limit):
    source = saved("qwen3_moe")
    save(source.state, tmp_path, source=source.path, max_shard_size=limit)

    files = sorted(tmp_path.glob("*.safetensors"))
    most = {"30KB": 30_000, "0.1MB": 100_000}.get(limit, limit)
    assert files[-1].name == f"model-{len(files):05}-of-{len(files):05}.safetensors"
    assert len(files) <= 2 * sum(file.stat().st_size for file in files) / most + 1
    for file in files:
        with safe_open(file, "pt") as opened:
            assert file.stat().st_size <= most or len(opened.keys()) == 1
            assert opened.metadata() == {"format": "pt"}
    assert_stores(tmp_path, stored(source.path))


def routes_in_fp32(name):
    """Whether transformers keeps this tensor of DeepSeek-V3 in fp32, which varies by release."""
    kept = transformers.DeepseekV3ForCausalLM._keep_in_fp32_modules_strict
    return any(name.endswith(f".{each}") for each in kept)


class TestTies:
    def test_a_tie_is_stored_once(self, saved, tmp_path):
        source = saved("llama", tie_word_embeddings=True)
        copies = {name: tensor.clone() for name, tensor in source.state.items()}
        save(copies, tmp_path, source=source.path)
        assert HEAD in copies and HEAD not in stored(tmp_path)
        assert_stores(tmp_path, stored(source.path))

    @pytest.mark.parametrize("names", [[EMBEDDING, HEAD], [EMBEDDING]])
    def test_a_head_that_the_source_repeats_comes_from_the_live_model(self, saved, tmp_path, names):
        tied = saved("llama", tie_word_embeddings=True)
        both = rewrite(tied.path, tmp_path / "in", lambda t: t.update({HEAD: t[EMBEDDING].clone()}))
        trained = tied.state[EMBEDDING] + 1
        report = save(
            stored(tied.path) | dict.fromkeys(names, trained), tmp_path / "out", source=both
        )

        assert_stores(tmp_path / "out", stored(tied.path) | {EMBEDDING: trained, HEAD: trained})
        assert report.carried == []

    def test_a_head_that_has_come_untied_is_not_lost(self, saved, tmp_path):
        source = saved("llama", tie_word_embeddings=True)
        state = source.state | {HEAD: source.state[HEAD].clone()}
        state[HEAD][57, 3] += 1e-3

        assert "tie_word_embeddings" in refused(state, tmp_path, source=source.path)
        assert files_of(tmp_path) == {}
        save(state, tmp_path, source=source.path, config={"tie_word_embeddings": False})
        assert_same(pretrained(tmp_path).state_dict(), state)

    @pytest.mark.filterwarnings("ignore:.*config.json is kept")
    @pytest.mark.parametrize("change", ["words swapped", "changes that cancel"])
    @pytest.mark.parametrize("tied_by", ["source", "folder"])
    def test_a_head_with_the_embedding_s_block_sums_is_not_lost(
        self, saved, tmp_path, tied_by, change
    ):
        source = saved("llama", tie_word_embeddings=True)
        state = source.state | {HEAD: source.state[EMBEDDING].clone()}
        options = {"source": source.path} if tied_by == "source" else {"overwrite": True}
        if tied_by == "folder":
            (tmp_path / "config.json").write_bytes((source.path / "config.json").read_bytes())
        before, words = files_of(tmp_path), state[HEAD].view(torch.int64)[57]
        words[:2] = (
            words[[1, 0]] if change == "words swapped" else words[:2] + torch.tensor([1, -1])
        )

        assert "tie_word_embeddings" in refused(state, tmp_path, **options)
        assert files_of(tmp_path) == before
        save(state | {HEAD: state[EMBEDDING].clone()}, tmp_path, **options)

    def test_two_models_in_one_dict_are_refused(self, saved, tmp_path):
        state = saved("llama").state
        other = {name: tensor + 1 for name, tensor in state.items()}
        assert "one model at a time" in refused({"policy": state, "reference": other}, tmp_path)


class TestDtype:
    def test_weights_are_rounded_as_torch_rounds_and_the_config_follows(self, saved, tmp_path):
        source = saved("deepseek_v3")
        report = save(source.state, tmp_path, source=source.path, dtype="bfloat16")

        before = stored(source.path)
        kept = set(filter(routes_in_fp32, before))
        assert kept
        assert_stores(tmp_path, {n: t if n in kept else t.bfloat16() for n, t in before.items()})
        assert report.inexact == sorted(before.keys() - kept)
        assert pretrained(tmp_path).model.norm.weight.dtype == torch.bfloat16

    def test_what_a_narrow_source_holds_in_fp32_stays_so(self, saved, tmp_path):
        def narrow(tensors):
            tensors.update({n: t.half() for n, t in tensors.items() if "norm" not in n})

        source = rewrite(saved("llama").path, tmp_path / "in", narrow, torch_dtype="float16")
        wide = {name: tensor.float() for name, tensor in stored(source).items()}
        save(wide, tmp_path / "out", source=source, dtype=torch.float16)
        assert_stores(tmp_path / "out", stored(source))

        save(wide, tmp_path / "wide", source=source)
        assert_stores(tmp_path / "wide", wide)
        config = read_json(tmp_path / "wide" / "config.json")
        assert config["dtype"] == config["torch_dtype"] == "float32"

    def test_transformers_says_what_else_stays_in_fp32(self, tmp_path):
        settings = SETTINGS["deepseek_v3"] | {"head_dim": 8, "pad_token_id": 0}
        model = randomize(transformers.Glm4MoeForCausalLM(transformers.Glm4MoeConfig(**settings)))
        save(model.state_dict(), tmp_path, config=model.config, dtype=torch.bfloat16)

        theirs = pretrained(tmp_path).state_dict()
        name = "model.layers.1.mlp.gate.e_score_correction_bias"
        assert_same(theirs, {n: t.to(theirs[n].dtype) for n, t in model.state_dict().items()})
        assert (theirs[name].dtype, theirs[HEAD].dtype) == (torch.float32, torch.bfloat16)

    def test_integers_are_left_alone_and_an_overflow_is_refused(self, tmp_path):
        state = {"counts": torch.tensor([70_001]), "weight": torch.tensor([1.0, 1e5])}
        message = refused(state, tmp_path, dtype=torch.float16)
        assert "weight holds 100000.0" in message and files_of(tmp_path) == {}
        save(state, tmp_path, dtype=torch.bfloat16)
        assert_stores(tmp_path, state | {"weight": state["weight"].bfloat16()})

    def test_a_source_of_an_unknown_quantized_format_is_saved_only_as_it_is(self, saved, tmp_path):
        name = "model.layers.0.mlp.up_proj.weight"

        def quantize(tensors):
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            tensors[name + "_scale_inv"] = torch.tensor([[0.37]])

        scheme = {"quant_method": "new"}
        source = rewrite(saved("llama").path, tmp_path / "in", quantize, quantization_config=scheme)
        state = stored(source)
        assert name in refused(state | {name: state[name].float()}, tmp_path / "out", source=source)
        assert "scale_inv" in refused(state, tmp_path / "out", source=source, dtype="bfloat16")
        save(state, tmp_path / "out", source=source)
        assert_stores(tmp_path / "out", state)


class TestConfigAgrees:
    def grown(self, state, rows=27):
        extra = torch.randn(rows, 32, generator=torch.Generator().manual_seed(1))
        return state | {name: torch.cat([state[name], extra]) for name in (EMBEDDING, HEAD)}

    def test_extra_vocabulary_rows_are_new_tokens_unless_the_caller_trims_them(
        self, saved, tmp_path
    ):
        source = saved("llama")
        state = self.grown(source.state)
        save(state, tmp_path / "a", source=source.path)
        assert_same(pretrained(tmp_path / "a").state_dict(), state)

        stated = {"source": source.path, "config": {"vocab_size": VOCAB}}
        assert "planner=HFSavePlanner()" in refused(state, tmp_path / "b", **stated)
        save(state, tmp_path / "b", HFSavePlanner(), **stated)
        assert_stores(tmp_path / "b", stored(source.path))

        save(state, tmp_path / "c", source=source.path, config={"vocab_size": VOCAB + 27})
        assert_same(pretrained(tmp_path / "c").state_dict(), state)

    def test_a_model_of_no_declared_family_can_grow_its_vocabulary(self, tmp_path):
        config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2)
        model = randomize(transformers.GPT2LMHeadModel(config))
        model.transformer.save_pretrained(tmp_path / "in")
        model.resize_token_embeddings(53, mean_resizing=False)
        state = model.state_dict()

        wrong = refused(state, tmp_path / "out", source=tmp_path / "in", config={"vocab_size": 60})
        assert "of shape (60, 16)" in wrong
        save(state, tmp_path / "out", source=tmp_path / "in", config=model.config)
        assert stored(tmp_path / "out").keys() == stored(tmp_path / "in").keys()
        assert_same(pretrained(tmp_path / "out").state_dict(), state)

    @pytest.mark.parametrize(
        ("settings", "named"),
        [
            ({"num_hidden_layers": 5}, "model.layers.4."),
            ({"num_hidden_layers": 3}, "model.layers.3."),
            ({"attention_bias": True}, "q_proj.bias"),
            ({"intermediate_size": 40}, "gate_proj.weight"),
        ],
    )
    def test_another_model_than_the_configs_is_refused(self, saved, tmp_path, settings, named):
        source, model = saved("llama"), saved("llama", **settings)
        assert named in refused(model.state, tmp_path, source=source.path)
        assert named in refused(model.state, tmp_path, config=source.config)

        planner = HFSavePlanner(drop="model.layers.3.*" if named == "model.layers.3." else ())
        save(model.state, tmp_path, planner, source=source.path, config=settings)
        assert torch.equal(pretrained(tmp_path)(TOKENS).logits, model.logits)

    def test_a_needed_tensor_cannot_be_dropped_behind_the_configs_back(self, saved, tmp_path):
        source, planner = saved("llama"), HFSavePlanner(drop=["model.layers.3.*"])
        assert "config.json describes" in refused(
            source.state, tmp_path, planner, source=source.path
        )

    def test_another_head_changes_the_architecture(self, saved, tmp_path):
        source = saved("llama")
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            source.path, num_labels=3
        )
        state, config = randomize(model).state_dict(), {"num_labels": 3}
        assert HEAD in refused(state, tmp_path, source=source.path, config=config)

        save(state, tmp_path, HFSavePlanner(drop=[HEAD]), source=source.path, config=config)
        named = read_json(tmp_path / "config.json")["architectures"]
        assert named == ["LlamaForSequenceClassification"]
        assert_same(pretrained(tmp_path, type(model)).state_dict(), state)

    def test_a_reward_head_over_a_tied_source_is_not_taken_for_an_extra(self, saved, tmp_path):
        source, kind = (
            saved("llama", tie_word_embeddings=True),
            transformers.LlamaForSequenceClassification,
        )
        model = randomize(kind.from_pretrained(source.path, num_labels=1))
        assert "score.weight" in refused(model.state_dict(), tmp_path, source=source.path)
        save(model.state_dict(), tmp_path, source=source.path, config=model.config)
        assert_same(pretrained(tmp_path, kind).state_dict(), model.state_dict())

    def test_a_config_that_transformers_rejects_is_not_saved(self, saved, tmp_path):
        source, planner = saved("qwen3"), HFSavePlanner(drop="model.layers.3.*")
        fields = {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 4}
        options = {"source": source.path, "config": fields}
        assert re.search("layer.types", refused(source.state, tmp_path, planner, **options))

    def test_a_head_of_the_callers_own_is_stored_beside_the_model(self, saved, tmp_path):
        source, extra = saved("llama"), {"value_head.weight": torch.randn(1, 32)}
        save(source.state | extra, tmp_path, source=source.path)
        assert_stores(tmp_path, stored(source.path) | extra)
        assert read_json(tmp_path / "config.json") == read_json(source.path / "config.json")


class TestCarrying:
    @pytest.fixture
    def with_mtp(self, saved, tmp_path):
        """The checkpoint, its model's state, and its MTP layer's tensors of its own."""
        base, generator = saved("deepseek_v3"), torch.Generator().manual_seed(2)
        own = {
            name.replace(".3.", ".4.", 1): torch.randn(tensor.shape, generator=generator)
            for name, tensor in stored(base.path).items()
            if name.startswith("model.layers.3.")
        }

        def add(tensors):
            tensors.update(own)
            tensors["model.layers.4.embed_tokens.weight"] = tensors[EMBEDDING].clone()
            tensors["model.layers.4.shared_head.head.weight"] = tensors[HEAD].clone()

        return rewrite(base.path, tmp_path / "in", add, num_nextn_predict_layers=1), base.state, own

    def test_mtp_is_carried_and_its_duplicates_are_live(self, with_mtp, tmp_path):
        source, state, own = with_mtp
        trained = {EMBEDDING: state[EMBEDDING] + 1, HEAD: state[HEAD] + 2}
        report = save(state | trained, tmp_path / "out", source=source, memory_budget=2048)

        duplicates = {
            "model.layers.4.embed_tokens.weight": trained[EMBEDDING],
            "model.layers.4.shared_head.head.weight": trained[HEAD],
        }
        assert_stores(tmp_path / "out", stored(source) | trained | duplicates)
        assert report.carried == sorted(own)
        assert read_json(tmp_path / "out" / "config.json")["num_nextn_predict_layers"] == 1

    def test_carried_tensors_take_the_models_dtype(self, with_mtp, tmp_path):
        source, state, _ = with_mtp

        def narrowed(tensors):
            return {n: t if routes_in_fp32(n) else t.bfloat16() for n, t in tensors.items()}

        save(narrowed(state), tmp_path / "out", source=source)
        assert_stores(tmp_path / "out", narrowed(stored(source)))

    def test_dropping_mtp_takes_it_out_of_the_config(self, saved, with_mtp, tmp_path):
        source, state, own = with_mtp
        planner = HFSavePlanner(drop=["model.layers.4.*"])
        report = save(state, tmp_path / "out", planner, source=source)

        assert_stores(tmp_path / "out", stored(saved("deepseek_v3").path))
        assert read_json(tmp_path / "out" / "config.json")["num_nextn_predict_layers"] == 0
        assert report.carried == [] and set(own) < set(report.unused)

    def test_half_an_optional_part_is_not_filled_up(self, with_mtp, tmp_path):
        source, state, own = with_mtp
        begun = dict([own.popitem()])
        assert "model.layers.4." in refused(state | begun, tmp_path / "out", source=source)

    def test_other_absent_tensors_are_carried_only_by_name(self, saved, tmp_path):
        source = saved("qwen3_moe")
        trained = {n: t + 1 for n, t in source.state.items() if ".layers.0." not in n}
        message = refused(trained, tmp_path, source=source.path)
        assert "model.layers.0." in message and "carry=" in message

        report = save(trained, tmp_path, HFSavePlanner(carry="*.layers.0.*"), source=source.path)
        before = stored(source.path)
        assert_stores(tmp_path, {n: t if ".layers.0." in n else t + 1 for n, t in before.items()})
        assert report.carried == sorted(name for name in before if ".layers.0." in name)

    def test_a_text_model_keeps_or_sheds_its_sources_vision_tower(self, tmp_path):
        text = SETTINGS["qwen3"] | {"layer_types": ["full_attention"] * 4}
        text["rope_parameters"] = {"rope_theta": 1e4, "mrope_section": [1, 0, 0]}
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        config = transformers.Qwen3_5Config(
            text_config=text, vision_config=vision | {"out_hidden_size": 32}
        )
        randomize(transformers.Qwen3_5ForConditionalGeneration(config)).save_pretrained(
            tmp_path / "in"
        )
        model, source = (
            transformers.Qwen3_5ForCausalLM.from_pretrained(tmp_path / "in"),
            tmp_path / "in",
        )

        report = save(model.state_dict(), tmp_path / "kept", source=source)
        assert_stores(tmp_path / "kept", stored(source))
        assert report.carried == sorted(name for name in stored(source) if ".visual." in name) != []

        planner = HFSavePlanner(drop=["*.visual.*"])
        save(model.state_dict(), tmp_path / "shed", planner, source=source)
        assert not any(".visual." in name for name in stored(tmp_path / "shed"))
        assert "vision_config" not in read_json(tmp_path / "shed" / "config.json")
        assert_same(pretrained(tmp_path / "shed").state_dict(), model.state_dict())


class TestSideFiles:
    def test_they_are_copied_but_never_weights_or_what_describes_them(self, saved, tmp_path):
        source = shutil.copytree(saved("llama").path, tmp_path / "in [1]")
        (source / "additional_chat_templates").mkdir()
        (source / "original").mkdir()
        wanted = [
            "tokenizer.model",
            "LICENSE",
            "modeling_x.py",
            "additional_chat_templates/a.jinja",
        ]
        unwanted = ["consolidated.safetensors", "pytorch_model.bin", "pytorch_model.bin.index.json"]
        unwanted += ["optimizer.pt", "adapter_config.json", "original/params.json", "SHA256SUMS"]
        for name in [*wanted, *unwanted]:
            (source / name).write_bytes(name.encode() + b"\r\n\xff")
        (source / "original" / "blob").write_text("{}")
        (source / "tokenizer.json").symlink_to(source / "original" / "blob")
        config = (source / "config.json").read_text()
        (source / "config.json").write_text(config, encoding="utf-8-sig", newline="\r\n")
        save(saved("llama").state, tmp_path / "out", source=source)

        found = files_of(tmp_path / "out")
        assert all(found[name] == (source / name).read_bytes() for name in wanted)
        assert found.keys().isdisjoint(unwanted)
        assert not (tmp_path / "out" / "tokenizer.json").is_symlink()
        assert found["tokenizer.json"] == b"{}"
        assert found["config.json"].decode() == config

    def test_a_tokenizer_that_the_caller_put_in_the_folder_is_kept(self, saved, tmp_path):
        source = shutil.copytree(saved("llama").path, tmp_path / "in")
        (source / "tokenizer.json").write_text("the source's")
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "tokenizer.json").write_text("with added tokens")
        for _ in range(2):
            save(saved("llama").state, tmp_path / "out", source=source, overwrite=True)
            assert (tmp_path / "out" / "tokenizer.json").read_text() == "with added tokens"

    def test_those_of_a_replaced_model_go_with_it(self, saved, tmp_path):
        model, out = saved("llama"), tmp_path / "out"
        old, new = (shutil.copytree(model.path, tmp_path / name) for name in ("old", "new"))
        for name in ("tokenizer.json", "special_tokens_map.json", "README.md"):
            (old / name).write_text("old")
        for name in ("tokenizer.json", "README.md"):
            (new / name).write_text("new")
        save(model.state, out, source=old)
        (out / "README.md").write_text("edited")
        save(model.state, out, source=new, overwrite=True)

        assert (out / "tokenizer.json").read_text() == "new"
        assert not (out / "special_tokens_map.json").exists()
        assert (out / "README.md").read_text() == "edited"

    def test_a_source_may_be_a_config_and_a_tokenizer_alone(self, saved, tmp_path):
        model = saved("qwen3_moe")
        model.config.save_pretrained(tmp_path / "in")
        (tmp_path / "in" / "tokenizer.json").write_text("{}")
        save(model.state, tmp_path / "out", source=tmp_path / "in")
        assert_stores(tmp_path / "out", stored(model.path))
        assert (tmp_path / "out" / "tokenizer.json").exists()

    def test_a_broken_link_is_named(self, saved, tmp_path):
        source = shutil.copytree(saved("llama").path, tmp_path / "in")
        (source / "tokenizer.json").symlink_to(tmp_path / "gone")
        assert "tokenizer.json" in refused(saved("llama").state, tmp_path / "out", source=source)
        assert files_of(tmp_path / "out") == {}


class TestMisuse:
    @planners
    def test_optimizer_state_and_counters_are_told_where_they_belong(self, tmp_path, planner):
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        state = optimizer.state_dict()
        for extra in ({"optimizer": state}, {"moments": state["state"]}, {"step": 7}):
            message = refused({"model": model.state_dict(), **extra}, tmp_path, planner())
            assert "dcp_hf.Checkpointer" in message and next(iter(extra)) in message
        assert files_of(tmp_path) == {}

    @planners
    @pytest.mark.parametrize(
        ("state", "named"),
        [
            ({}, "no tensor"),
            ({"a": torch.empty(2, device="meta")}, "no memory"),
            ({"a": torch.zeros(2, dtype=torch.complex128)}, "complex128"),
            ({"a": torch.zeros([1] * 9)}, "dimensions"),
            ({"__metadata__": torch.zeros(1)}, "__metadata__"),
        ],
    )
    def test_what_cannot_be_stored_is_named(self, tmp_path, planner, state, named):
        assert named in refused(state, tmp_path, planner())
        assert files_of(tmp_path) == {}

    @pytest.mark.parametrize(
        "options",
        [
            {"dtype": torch.int8},
            {"dtype": "bf17"},
            {"max_shard_size": "big"},
            {"config": "x.json"},
            {"config": {"a": object()}},
        ],
    )
    def test_a_bad_argument_is_refused_at_once(self, options):
        with pytest.raises(dcp_hf.Error, match=next(iter(options))):
            dcp_hf.HFWriter("out", **options)

    def test_a_bad_destination_is_named(self, tmp_path):
        state = {"a": torch.zeros(1)}
        (tmp_path / "file").touch()
        assert str(tmp_path / "file") in refused(state, tmp_path / "file")
        assert "saves a folder" in refused(state, tmp_path / "model.safetensors")
        assert "nosuch://" in refused(state, "nosuch://key:secret@bucket/x")
        assert "storage_options" in refused(state, tmp_path, storage_options={"anon": True})
        assert "does not exist" in refused(state, tmp_path, source=tmp_path / "gone")

    def test_the_planner_refuses_another_writer(self, tmp_path):
        with pytest.raises(dcp.CheckpointException, match="works only with"):
            dcp.save({"a": torch.zeros(1)}, checkpoint_id=tmp_path, planner=HFSavePlanner())


def test_somebody_elses_planner_supplies_the_values(tmp_path):
    class Doubling(dcp.DefaultSavePlanner):
        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            renamed = {name.upper(): tensor for name, tensor in state_dict.items()}
            super().set_up_planner(renamed, storage_meta, is_coordinator)

        def transform_object(self, write_item, value):
            return 2 * value

    save({"a": torch.arange(4.0)}, tmp_path, Doubling())
    assert_stores(tmp_path, {"A": torch.arange(0.0, 8, 2)})


def test_a_writer_can_be_pickled_and_used_again_for_another_folder(saved, tmp_path, capsys):
    source = saved("llama")
    writer = dcp_hf.HFWriter(tmp_path / "1", source=source.path, progress=True)
    result = dcp.save(source.state, storage_writer=writer)
    again = pickle.loads(pickle.dumps(writer))
    dcp.save(source.state, storage_writer=again, checkpoint_id=f"file://{tmp_path}/2")

    assert files_of(tmp_path / "1") == files_of(tmp_path / "2")
    assert result.storage_data.bytes_moved == writer.report.bytes_moved > 0
    assert "Saving: 100%" in capsys.readouterr().err
    state = blanks(source.state)
    load(state, tmp_path / "2")
    assert_same(state, source.state)
