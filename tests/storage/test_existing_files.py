"""What the caller has put in a folder is kept, and never ends up beside weights it is wrong for."""

import json
import os
import shutil
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import dcp_hf
from harness import worlds
from tests.support.commits import OTHER_CONFIG, died_at, newer
from tests.support.folders import beside, put
from tests.support.loading import assert_same, blanks, load
from tests.support.models import TOKENS, VOCAB
from tests.support.mounts import sequential_only
from tests.support.saving import INDEX, files_of, pretrained, read_json, refused, save


def tokenizer(letter="w", size=VOCAB - 3):
    words = WordLevel({f"{letter}{n}": n for n in range(size)}, f"{letter}0")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))


def extended(count=3):
    own = tokenizer()
    own.add_tokens([f"<{n}>" for n in range(count)])
    return own


@pytest.fixture
def source(llama, tmp_path):
    folder = shutil.copytree(llama.path, tmp_path / "in")
    tokenizer().save_pretrained(folder)
    put(folder, {"special_tokens_map.json": "{}", "chat_template.jinja": "base", "LICENSE": "a"})
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


class Meanwhile(dcp.DefaultSavePlanner):
    """Calls `action` once the save has begun, as a training loop does during an async save."""

    def __init__(self, action):
        super().__init__()
        self._action = action

    def finish_plan(self, plan):
        self._action()
        return super().finish_plan(plan)


class TestTokenizer:
    @pytest.mark.filterwarnings("ignore:.*differ from the source's")
    @pytest.mark.parametrize("start", ["empty", "foreign", "converted"])
    def test_the_callers_is_kept_whole(self, llama, source, out, start):
        if start == "foreign":
            shutil.copytree(llama.path, out)
        extended().save_pretrained(out)
        own = beside(out)
        for _ in range(2):
            dcp_hf.convert(source, out, to="vllm" if start == "converted" else "hf", overwrite=True)
            assert beside(out) == own | {"LICENSE": b"a"}
        assert len(transformers.AutoTokenizer.from_pretrained(out)) == VOCAB

    def test_saving_a_folder_onto_itself_does_not_make_it_a_copy(self, llama, source, out):
        extended().save_pretrained(shutil.copytree(llama.path, out))
        for path in (out, source):
            save(llama.state, out, source=path, overwrite=True)
        assert len(transformers.AutoTokenizer.from_pretrained(out)) == VOCAB

    @pytest.mark.parametrize("mount", [nullcontext, sequential_only])
    def test_one_that_is_written_during_the_save_is_kept(self, llama, source, out, mount):
        planner = Meanwhile(lambda: extended().save_pretrained(out))
        with mount():
            save(llama.state, out, planner, source=source)
        assert len(transformers.AutoTokenizer.from_pretrained(out)) == VOCAB
        assert not (out / "special_tokens_map.json").exists()

    def test_one_that_is_saved_afterwards_keeps_its_end_token(self, llama, source, out):
        """The source's is laid out as transformers 4 wrote it."""
        settings = read_json(source / "tokenizer_config.json")
        settings |= {"eos_token": "w2", "added_tokens_decoder": {}}
        put(source, {"special_tokens_map.json": '{"eos_token": "w2"}'})
        put(source, {"tokenizer_config.json": json.dumps(settings)})
        save(llama.state, out, source=source)
        own = transformers.AutoTokenizer.from_pretrained(out)
        assert own.eos_token == "w2"
        own.eos_token = "w7"
        own.save_pretrained(out)
        assert transformers.AutoTokenizer.from_pretrained(out).eos_token == "w7"

        # The file is copied where loaders read it, and by any conversion.
        dcp_hf.convert(source, out / "converted")
        assert beside(out / "converted") == beside(source)
        tokenizer().save_pretrained(source)
        save(llama.state, out / "more", source=source)
        assert transformers.AutoTokenizer.from_pretrained(out / "more").eos_token == "w2"

    @pytest.mark.parametrize("with_config", [False, True])
    def test_a_new_models_is_not_mixed_with_old_copies(
        self, llama, saved, source, out, with_config
    ):
        save(llama.state, out, source=source)
        other = saved("qwen3")
        tokenizer("x").save_pretrained(second := shutil.copytree(other.path, out.parent / "second"))
        (own := tokenizer("x")).pad_token = "x1"
        own.save_pretrained(out)
        if with_config:
            other.config.save_pretrained(out)
        save(other.state, out, source=second, overwrite=True)
        assert beside(out).keys() == {"tokenizer.json", "tokenizer_config.json"}
        assert transformers.AutoTokenizer.from_pretrained(out).pad_token == "x1"

    def test_a_chat_template_alone_is_for_the_sources(self, llama, source, out):
        put(out, {"chat_template.jinja": "own"})
        save(llama.state, out, source=source)
        assert beside(out) == beside(source) | {"chat_template.jinja": b"own"}

    def test_an_unrelated_one_stays_in_ones_own_folder(self, llama, source, out):
        save(llama.state, out, source=source)
        tokenizer("x").save_pretrained(out)
        own = beside(out)
        for _ in range(2):
            save(llama.state, out, source=source, overwrite=True)
            assert beside(out) == own

    def test_that_of_another_model_is_neither_served_nor_lost(self, llama, source, out):
        tokenizer("x").save_pretrained(shutil.copytree(llama.path, out))
        before = files_of(out)
        assert "tokenizer.json" in refused(llama.state, out, source=source, overwrite=True)
        assert files_of(out) == before
        for name in ("tokenizer.json", "tokenizer_config.json"):
            (out / name).unlink()
        save(llama.state, out, source=source, overwrite=True)
        assert beside(out) == beside(source)

    def test_one_with_more_tokens_than_the_model_is_refused(self, llama, source, out):
        extended(5).save_pretrained(out)
        assert f'"vocab_size": {VOCAB + 2}' in refused(llama.state, out, source=source)

    @pytest.mark.parametrize("to", ["hf", "vllm"])
    def test_copies_go_with_their_model_and_edits_stay(self, llama, source, out, to):
        dcp_hf.convert(source, out, to=to)
        put(out, {"LICENSE": "edited"})
        tokenizer("x").save_pretrained(source)
        (source / "special_tokens_map.json").unlink()
        dcp_hf.convert(source, out, to=to, overwrite=True)
        assert beside(out) == beside(source) | {"LICENSE": b"edited"}


def test_a_part_that_the_caller_has_trained_is_not_mixed_with_the_sources(llama, source, out):
    put(source, {"2_Dense/config.json": "{}", "2_Dense/model.safetensors": {"w": torch.ones(1)}})
    own = put(out, {"2_Dense/config.json": "{}", "2_Dense/pytorch_model.bin": "trained"})
    save(llama.state, out, source=source)
    assert {name: c for name, c in beside(out).items() if "/" in name} == own


class TestConfig:
    def edit(self, out, **fields):
        (out / "config.json").write_text(json.dumps(read_json(out / "config.json") | fields))

    def test_one_that_disagrees_is_refused_until_it_is_passed(self, llama, out):
        config = transformers.AutoConfig.from_pretrained(llama.path, rms_norm_eps=0.5)
        config.save_pretrained(out)
        before = files_of(out)
        for overwrite in (False, True):
            message = refused(llama.state, out, source=llama.path, overwrite=overwrite)
            assert "rms_norm_eps is 0.5" in message and files_of(out) == before
        save(llama.state, out, source=llama.path, config={"rms_norm_eps": 0.5})
        assert pretrained(out).config.rms_norm_eps == 0.5

    def test_another_spelling_is_no_disagreement(self, llama, source, out):
        stated = read_json(source / "config.json")
        stated["rope_theta"] = stated.pop("rope_parameters")["rope_theta"]
        del stated["mlp_bias"]
        (source / "config.json").write_text(json.dumps(stated))
        config = transformers.AutoConfig.from_pretrained(source, use_cache=False)
        config.run_name = "tuned"
        config.save_pretrained(out)
        for _ in range(2):
            save(llama.state, out, source=source, overwrite=True)
            assert read_json(out / "config.json") == stated | {
                "use_cache": False,
                "run_name": "tuned",
            }

    def test_an_edit_outlasts_later_saves_if_it_fits(self, llama, out):
        options = {"source": llama.path, "overwrite": True}
        save(llama.state, out, **options)
        self.edit(out, max_position_embeddings=4096)
        for dtype in ("float32", "bfloat16"):
            with pytest.warns(UserWarning, match="max_position_embeddings is 4096"):
                save(llama.state, out, dtype=dtype, **options)
            config = read_json(out / "config.json")
            assert (config["max_position_embeddings"], config["dtype"]) == (4096, dtype)
        self.edit(out, num_hidden_layers=2)
        assert "does not fit" in refused(llama.state, out, **options)

    def test_an_edit_outlasts_a_save_over_the_source_that_was_loaded(self, llama, source):
        dcp.load(blanks(llama.state), storage_reader=(reader := dcp_hf.HFReader(source)))
        self.edit(source, rms_norm_eps=0.5)
        with pytest.warns(UserWarning, match="rms_norm_eps is 0.5"):
            save(llama.state, source, source=reader, overwrite=True)
        assert pretrained(source).config.rms_norm_eps == 0.5

    def test_a_source_whose_config_is_already_resized_can_be_saved_over(self, llama, source):
        model = pretrained(source)
        model.resize_token_embeddings(VOCAB + 1, mean_resizing=False)
        model.config.save_pretrained(source)
        options = {"source": source, "overwrite": True}
        assert "vocab_size" in refused(model.state_dict(), source, **options)
        save(model.state_dict(), source, config={"vocab_size": VOCAB + 1}, **options)
        torch.testing.assert_close(pretrained(source)(TOKENS).logits, model(TOKENS).logits)

    @pytest.mark.filterwarnings("error:.*differ from the source's")
    def test_a_save_over_the_source_amends_its_generation_config_quietly(self, llama, source):
        put(source, {"generation_config.json": '{"eos_token_id": 2, "top_k": 3}'})
        save(llama.state, source, source=source, config={"eos_token_id": 7}, overwrite=True)
        assert read_json(source / "generation_config.json") == {"eos_token_id": 7, "top_k": 3}

    def test_a_mistyped_edit_is_not_lost(self, llama, out):
        save(llama.state, out, source=llama.path)
        put(out, {"config.json": '{"rms_norm_eps": 0.5,}'})
        before = files_of(out)
        assert "not valid JSON" in refused(llama.state, out, source=llama.path, overwrite=True)
        assert files_of(out) == before

    def test_an_edit_that_a_megatron_model_contradicts_is_refused(self, llama, out):
        save(llama.state, out, source=llama.path)
        self.edit(out, rms_norm_eps=0.5)
        (message,) = worlds.run(1, refused_for_megatron, llama, out)
        assert "rms_norm_eps is 0.5" in message

    @pytest.mark.parametrize(
        ("fields", "named"),
        [
            ({"num_hidden_layers": 1}, "model.layers.1"),
            ({"intermediate_size": 8}, "up_proj"),
            ({"tie_word_embeddings": True}, "tie_word_embeddings"),
        ],
    )
    @pytest.mark.filterwarnings("ignore:.*is kept")
    def test_one_that_is_kept_must_fit_the_weights(self, saved, out, fields, named):
        model = saved("llama", num_hidden_layers=2)
        model.config.save_pretrained(out)
        self.edit(out, **fields)
        before = files_of(out)
        assert named in refused(model.state, out) and files_of(out) == before
        save(model.state, out, config=model.config, overwrite=True)
        torch.testing.assert_close(pretrained(out)(TOKENS).logits, model.logits)

    def test_the_callers_generation_config_gets_only_what_the_save_changes(self, llama, out):
        put(out, {"generation_config.json": '{"eos_token_id": 2, "top_k": 3}'})
        save(llama.state, out, source=llama.path, config={"eos_token_id": 7})
        assert read_json(out / "generation_config.json") == {"eos_token_id": 7, "top_k": 3}

    def test_an_edit_to_that_of_a_conversion_is_not_lost(self, llama, out):
        dcp_hf.convert(llama.path, out, to="vllm")
        self.edit(out, max_position_embeddings=4096)
        with pytest.raises(dcp_hf.Error, match="has been edited"):
            dcp_hf.convert(llama.path, out, to="vllm", overwrite=True)
        (out / "config.json").unlink()
        dcp_hf.convert(llama.path, out, to="vllm", overwrite=True)

    def test_save_pretrained_on_one_rank_does_not_part_the_ranks(self, llama, out):
        worlds.run(2, save_after_rank_0, llama, out)
        torch.testing.assert_close(pretrained(out)(TOKENS).logits, llama.logits)


def refused_for_megatron(llama, out):
    from harness import cpu_megatron

    state = dcp_hf.megatron.state_dict(cpu_megatron.build(llama.config, cpu_megatron.Parallel()))
    load(state, llama.path)
    return refused(state, out, source=llama.path, overwrite=True)


def save_after_rank_0(llama, out):
    if dist.get_rank():
        llama.config.architectures = llama.config.dtype = None
    save(llama.state, out, config=llama.config)


@pytest.mark.parametrize(
    "name", ["adapter_config.json", "model-rank-0-part-0.safetensors", "rank0.safetensors"]
)
def test_what_would_be_served_instead_is_refused(llama, out, name):
    options = {"source": llama.path, "overwrite": True}
    assert name in refused(llama.state, out, Meanwhile(lambda: put(out, {name: "{}"})), **options)
    assert name in refused(llama.state, out, **options)
    assert files_of(out) == {name: b"{}"}


def test_any_name_that_is_copied_is_recovered_with_its_weights(llama, source, out, tmp_path):
    names = ["9.41\u202fAM.png", "a\nb", "C:x", "a\\..\\b", os.fsdecode(b"\xff"), "é" * 127]
    save(llama.state, out, source=source)
    put(source, dict.fromkeys(names, "x"))
    tokenizer("x").save_pretrained(source)
    model = replace(llama, path=source)
    dead = died_at(INDEX, out, model, config=OTHER_CONFIG, overwrite=True)

    load(state := blanks(llama.state), dead)
    assert_same(state, newer(llama.state))
    dcp_hf.convert(dead, tmp_path / "copy")
    save(llama.state, dead, source=dead, overwrite=True)
    assert beside(dead) == beside(tmp_path / "copy") == beside(source)
    for _ in range(2):
        dcp_hf.convert(source, tmp_path / "ranks", to="vllm", overwrite=True)
    assert beside(tmp_path / "ranks") == beside(source)
