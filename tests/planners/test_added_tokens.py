"""Rows beyond vocab_size: those of added tokens are kept, and padding is trimmed."""

import json
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

import dcp_hf
from dcp_hf import HFLoadPlanner, HFSavePlanner
from dcp_hf.engine.samples import summarize_rows
from dcp_hf.planners.save.vocabulary import rows_in_use
from harness import worlds
from tests.support.loading import load, stored
from tests.support.megatron_models import build
from tests.support.models import VOCAB, blank, randomize
from tests.support.saving import pretrained, read_json, refused, save
from tests.support.syncing import EMBEDDING, HEAD, TIED, TWO, error_of

OLD, ADDED = torch.tensor([[5, 6, 7, 8, 9]]), torch.tensor([[5, 101, 102, 103, 9]])


def with_tokenizer(folder, *added, **special):
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCAB)}, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, extra_special_tokens=special
    )
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained(folder)
    return folder


def rows_of(folder):
    rows = len(stored(folder)[EMBEDDING])
    assert read_json(folder / "config.json")["vocab_size"] == rows
    return rows


def trained_on(tokens, checkpoint, tp, vocab=128, *, scratch=False):
    from harness import cpu_megatron

    (model,) = cpu_megatron.build(checkpoint.config, cpu_megatron.Parallel(tp=tp), vocab=vocab)
    if scratch:
        randomize(model)
    else:
        load(dcp_hf.megatron.state_dict(model), checkpoint.path)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(2):
        logits = cpu_megatron_logits(model, tokens)
        torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:]).backward()
        for name, parameter in model.named_parameters():
            if "norm" in name:
                dist.all_reduce(parameter.grad)
        optimizer.step()
    return model


def cpu_megatron_logits(model, tokens):
    return model(tokens, torch.arange(tokens.shape[1])[None], None)


def train_and_save(checkpoint, folder):
    """At TP=2 with 256 rows, both ranks have padding."""
    logits = {}
    for name, tokens, vocab, scratch in (
        ("old", OLD, 256, False),
        ("scratch", OLD, 256, True),
        ("added", ADDED, 256, False),
        ("unpadded", ADDED, 104, False),
        ("one more", ADDED.clamp(max=VOCAB), 102, False),
    ):
        model = trained_on(tokens, checkpoint, 2, vocab, scratch=scratch)
        state, logits[name] = dcp_hf.megatron.state_dict(model), cpu_megatron_logits(model, tokens)
        save(state, folder / name, source=checkpoint.path)
        writer = dcp_hf.HFWriter(folder / f"{name}, async", source=checkpoint.path)
        dcp.async_save(state, storage_writer=writer).result()
        export = dcp_hf.export_weights(state, source=checkpoint.path)
        exported = {name: tensor for bucket in export for name, tensor in bucket}
        torch.testing.assert_close(exported, stored(folder / name), rtol=0, atol=0)
    save(state, folder / "stated", source=checkpoint.path, config={"vocab_size": VOCAB})
    tied = {"tie_word_embeddings": not checkpoint.config.tie_word_embeddings}
    assert "leave it out" in refused(state, folder / "tie", source=checkpoint.path, config=tied)
    return {name: each.detach() for name, each in logits.items()}


@pytest.mark.parametrize("settings", [TWO, TIED], ids=["untied", "tied"])
def test_trained_rows_are_saved_and_padding_is_not(settings, saved, tmp_path):
    logits = worlds.run(2, train_and_save, saved("llama", **settings), tmp_path)[0]
    for name, rows in {"old": VOCAB, "scratch": VOCAB, "added": 104, "unpadded": 104}.items():
        for folder in (tmp_path / name, tmp_path / f"{name}, async"):
            assert rows_of(folder) == rows, folder
            found = pretrained(folder)(OLD if rows == VOCAB else ADDED).logits
            torch.testing.assert_close(found, logits[name][..., :rows], atol=1e-4, rtol=0)
    assert rows_of(tmp_path / "stated") == VOCAB
    # A single row of a tied embedding moves whether or not it is padding.
    assert rows_of(tmp_path / "one more") == (VOCAB if settings is TIED else VOCAB + 1)


def save_beside_tokenizers(checkpoint, folder):
    (model,) = build(checkpoint)
    state = dcp_hf.megatron.state_dict(randomize(model))
    for source in ("added", "placeholder", "foreign"):
        save(state, folder / f"from {source}", source=folder / source)
    save(state, folder / "own", source=checkpoint.path)
    save(state, folder / "unchanged", source=folder / "added", config={"vocab_size": VOCAB})
    stated = {"source": folder / "added", "config": {"vocab_size": 102}}
    return refused(state, folder / "stated", **stated), model.output_layer.weight.detach()


def test_a_tokenizer_shows_added_tokens_whose_rows_do_not(saved, tmp_path):
    checkpoint = saved("llama", **TWO)
    added, placeholder, foreign = (
        shutil.copytree(checkpoint.path, tmp_path / name)
        for name in ("added", "placeholder", "foreign")
    )
    with_tokenizer(added, "<a>", "<b>", "<c>")
    with_tokenizer(placeholder, image_token="<image>")
    with_tokenizer(foreign, *(f"<{number}>" for number in range(99)))
    with_tokenizer(tmp_path / "own", "<a>")
    ((message, head),) = worlds.run(1, save_beside_tokenizers, checkpoint, tmp_path)

    assert len(transformers.AutoTokenizer.from_pretrained(placeholder)) == VOCAB + 1
    rows = {"from added": 104, "from placeholder": VOCAB, "from foreign": VOCAB, "own": 102}
    assert {name: rows_of(tmp_path / name) for name in rows} == rows
    assert rows_of(tmp_path / "unchanged") == VOCAB
    assert torch.equal(stored(tmp_path / "from added")[HEAD], head[:104])
    assert "vocab_size to 102, but the tokenizer has 104" in message


@pytest.mark.representative("untied-default", "tied-ours")
@pytest.mark.parametrize("planner", [None, HFSavePlanner()], ids=["default", "ours"])
@pytest.mark.parametrize("settings", [TWO, TIED], ids=["untied", "tied"])
def test_a_resized_transformers_model_is_saved_whole(planner, settings, saved, tmp_path):
    checkpoint = saved("llama", **settings)
    model = pretrained(checkpoint.path)
    model.resize_token_embeddings(104, mean_resizing=False)
    save(model.state_dict(), tmp_path, planner, source=checkpoint.path)
    assert torch.equal(pretrained(tmp_path)(ADDED).logits, model(ADDED).logits)


def sync_added_tokens(checkpoint):
    model = trained_on(ADDED, checkpoint, 2)
    send, found = dcp_hf.megatron.state_dict(model), {}
    for rows in (VOCAB, 104):
        config = type(checkpoint.config).from_dict(
            checkpoint.config.to_dict() | {"vocab_size": rows}
        )
        engine = blank(config)
        sides = {"send": send, "receive": engine.state_dict()}
        resharder = dcp_hf.Resharder(**sides, source=checkpoint.path, load_planner=HFLoadPlanner())
        if rows == VOCAB:
            found["refusal"] = error_of(resharder.sync, **sides)
            assert all(tensor.isnan().all() for tensor in sides["receive"].values())
        else:
            resharder.sync(**sides)
            found["engine"] = engine(ADDED).logits.detach()
    return found, cpu_megatron_logits(model, ADDED).detach()


def test_a_sync_sends_added_tokens_or_refuses_to_lose_them(saved):
    for found, logits in worlds.run(2, sync_added_tokens, saved("llama", **TWO)):
        assert 'config={"vocab_size": 104}' in found["refusal"]
        torch.testing.assert_close(found["engine"], logits[..., :104], atol=1e-4, rtol=0)


@pytest.mark.representative("untied-megatron", "untied-mindspeed")
@pytest.mark.parametrize("layout", ["megatron", "mindspeed"])
@pytest.mark.parametrize("settings", [TWO, TIED], ids=["untied", "tied"])
def test_a_conversion_keeps_added_tokens(layout, settings, saved, tmp_path):
    base, grown = saved("llama", **settings), saved("llama", **settings, vocab_size=104)
    options = {"tp": 2, "padded_vocab": 128} if layout == "mindspeed" else {}
    dcp_hf.convert(grown.path, tmp_path / "run", to=layout, **options)
    (tmp_path / "run" / "dcp_hf_layout.json").unlink()
    source = shutil.copytree(base.path, tmp_path / "base")
    # MindSpeed's files show it by the padding that follows, and Megatron's have none.
    if layout == "megatron":
        with_tokenizer(source, "<a>", "<b>", "<c>")
    dcp_hf.convert(tmp_path / "run", tmp_path / "out", layout=layout, source=source, **options)
    expected = pretrained(grown.path)(ADDED).logits
    assert torch.equal(pretrained(tmp_path / "out")(ADDED).logits, expected)


@pytest.mark.parametrize("text", ["{", "[]", json.dumps({"added_tokens": [3], "model": []})])
def test_a_damaged_tokenizer_counts_no_tokens(text):
    from dcp_hf.storage.side_files.tokenizer import tokenizer_size

    assert tokenizer_size(lambda name: text.encode()) == 0


@given(st.integers(0, 9), st.integers(2, 9), st.sets(st.integers(1, 17)), st.booleans())
def test_the_rows_in_use_do_not_depend_on_how_ranks_share_them(added, padding, cuts, moved):
    generator = torch.Generator().manual_seed(added)
    values = torch.randn(added + padding, 32, generator=generator)
    # Equal but for the last bit of bf16, or still zero.
    noise = 1 + 2**-9 * torch.randn(padding, 32, generator=generator).sign()
    values[added:] = values[-1] * noise * moved
    edges = [0, *sorted(cut for cut in cuts if cut < len(values)), len(values)]
    summaries = [
        summarize_rows(HEAD, range(VOCAB + start, VOCAB + stop), values[start:stop], VOCAB)
        for start, stop in zip(edges, edges[1:], strict=False)  # noqa: RUF007
    ]
    assert rows_in_use(summaries) == (VOCAB + added if added else 0)
