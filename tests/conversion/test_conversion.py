"""These tests cover what all conversions share: streaming, ranks, URLs and the commit."""

import itertools
import json
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import dcp_hf
from dcp_hf.layouts import registry
from dcp_hf.pieces import Stored, Window, contiguous_strides, intersect
from dcp_hf.storage.stores.posix import PosixStore
from harness import worlds
from tests.support import fp8, mindformers, toy_framework
from tests.support.folders import put
from tests.support.loading import assert_same, refusal, rewrite, stored
from tests.support.mounts import before_each_change, sequential_only
from tests.support.saving import assert_stores, files_of, read_json


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setitem(registry.FRAMEWORKS, "toy", toy_framework.Toy)


def expected_of(weights, tp, rank):
    def cut(tensor, dim):
        return tensor.chunk(tp, dim)[rank]

    embedding = torch.nn.functional.pad(weights["model.embed_tokens.weight"], (0, 0, 0, 27))
    tensors = {
        "version": torch.tensor(3, dtype=torch.int8),
        "embedding": cut(embedding, 0),
        "head": cut(weights["lm_head.weight"], 1),
        "norm": weights["model.norm.weight"].float(),
    }
    for layer in range(4):
        own = {n.split(".")[-2]: t for n, t in weights.items() if f"layers.{layer}." in n}
        alternating = torch.stack([own["gate_proj"], own["up_proj"]], 1).flatten(0, 1)
        tensors |= {
            f"{layer}.qkv": torch.cat([cut(own["q_proj"], 0), own["k_proj"], own["v_proj"]]),
            f"{layer}.o": cut(own["o_proj"], 1).T,
            f"{layer}.gate_up": cut(alternating, 0),
            f"{layer}.down": cut(own["down_proj"], 1),
            f"{layer}.norms": torch.cat([own["input_layernorm"], own["post_attention_layernorm"]]),
        }
    return tensors


def assert_holds(folder, weights, tp):
    assert len(list(folder.glob("ranks/*"))) == read_json(folder / "toy.json")["tp"] == tp
    for rank in range(tp):
        assert_same(load_file(folder / f"ranks/{rank}.safetensors"), expected_of(weights, tp, rank))


def in_bf16(tensors):
    tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items()})


@pytest.mark.parametrize("budget", ["1KiB", "256MiB"])
def test_there_and_back_with_side_files_and_the_first_dtypes(saved, tmp_path, budget):
    source = rewrite(saved("llama").path, tmp_path / "in [1]", in_bf16, dtype="bfloat16")
    (source / "tokenizer.json").write_text("{}")
    report = dcp_hf.convert(source, tmp_path / "toy", to="toy", tp=2, memory_budget=budget)
    assert_holds(tmp_path / "toy", stored(source), 2)
    assert (report.unused, report.inexact) == ([], [])

    dcp_hf.convert(tmp_path / "toy", tmp_path / "back", memory_budget="16KiB")
    assert_stores(tmp_path / "back", stored(source))
    assert read_json(tmp_path / "back" / "config.json") == read_json(source / "config.json")
    assert (tmp_path / "back" / "tokenizer.json").exists()
    assert not (tmp_path / "back" / "dcp_hf_layout.json").exists()


def test_one_layout_becomes_another_split_with_no_step_between(saved, tmp_path):
    source = saved("llama").path
    dcp_hf.convert(source, tmp_path / "4", to="toy", tp=4)
    dcp_hf.convert(tmp_path / "4", tmp_path / "2", to="toy", tp=2)
    assert_holds(tmp_path / "2", stored(source), 2)


def test_a_quantized_source_is_decoded_and_the_way_back_can_quantize(saved, tmp_path):
    quantized, plain = fp8.quantized_and_plain(saved("llama").path, tmp_path, (8, 8))
    report = dcp_hf.convert(quantized, tmp_path / "toy", to="toy", tp=2, dtype="float32")
    assert_holds(tmp_path / "toy", stored(plain), 2)
    assert "model.layers.0.mlp.up_proj.weight" in report.inexact
    for origin, name in ((tmp_path / "toy", "back"), (plain, "direct")):
        dcp_hf.convert(origin, tmp_path / name, quantize="fp8")
    assert_stores(tmp_path / "back", stored(tmp_path / "direct"))


def test_another_programs_files_need_their_layout_and_a_source(saved, tmp_path):
    mtp = {"model.layers.4.eh_proj.weight": torch.randn(32, 64)}
    source = rewrite(
        saved("llama").path, tmp_path / "in", lambda t: t.update(mtp), num_mtp_layers=1
    )
    trained = {name: 2 * tensor for name, tensor in stored(saved("llama").path).items()}
    (tmp_path / "toy" / "ranks").mkdir(parents=True)
    for rank in range(2):
        tensors = {n: t.contiguous() for n, t in expected_of(trained, 2, rank).items()}
        save_file(tensors, tmp_path / "toy" / "ranks" / f"{rank}.safetensors")

    with pytest.raises(dcp_hf.Error, match="give as source"):
        dcp_hf.convert(tmp_path / "toy", tmp_path / "out", layout="toy", tp=2)
    with pytest.raises(dcp_hf.Error, match="sizes and options"):
        dcp_hf.convert(tmp_path / "toy", tmp_path / "out", layout="toy", source=source)
    dcp_hf.convert(tmp_path / "toy", tmp_path / "out", layout="toy", source=source, tp=2)
    assert_stores(tmp_path / "out", trained | mtp)

    assert dcp_hf.convert(source, tmp_path / "ours", to="toy").unused == list(mtp)
    dcp_hf.convert(tmp_path / "ours", tmp_path / "bare")
    assert read_json(tmp_path / "bare" / "config.json")["num_mtp_layers"] == 0


def test_trained_files_of_a_quantized_source_give_a_plain_checkpoint(saved, tmp_path):
    mtp = {"model.layers.4.mlp.up_proj.weight": torch.randn(48, 32)}
    source = rewrite(
        saved("llama").path, tmp_path / "in", lambda t: t.update(mtp), num_mtp_layers=1
    )
    quantized, plain = fp8.quantized_and_plain(source, tmp_path, (8, 8))
    dcp_hf.convert(source, tmp_path / "toy", to="toy", tp=2)

    dcp_hf.convert(tmp_path / "toy", tmp_path / "out", source=quantized)

    carried = {name: stored(plain)[name] for name in mtp}
    assert_stores(tmp_path / "out", stored(source) | carried)
    assert "quantization_config" not in read_json(tmp_path / "out" / "config.json")


def test_what_cannot_be_right_is_refused_before_anything_is_written(saved, tmp_path):
    llama, out = saved("llama").path, tmp_path / "out"
    lacking = rewrite(llama, tmp_path / "lacking", lambda t: t.pop("model.norm.weight"))
    wider = rewrite(llama, tmp_path / "wider", intermediate_size=64)
    dcp_hf.convert(llama, tmp_path / "computed", to="toy", doubled=True)
    for named, source, options in (
        ("choose another tp", llama, {"tp": 3}),
        ("from 1 to 65,536", llama, {"tp": 0}),
        ("has no pp", llama, {"pp": 2}),
        ("quantize first", llama, {"quantize": "fp8"}),
        ("q_norm.weight", saved("qwen3").path, {}),
        ("model.norm.weight", lacking, {}),
        ("config.json implies", wider, {}),
        ("must be one of", llama, {"to": "other"}),
        ("tp is for other layouts", llama, {"to": "hf", "tp": 2}),
        ("do not keep these weights", tmp_path / "computed", {"to": "hf"}),
    ):
        with pytest.raises(dcp_hf.Error, match=named):
            dcp_hf.convert(source, out, **{"to": "toy"} | options)
        assert not out.exists()


def test_only_an_earlier_conversion_is_replaced_and_only_when_asked(saved, tmp_path):
    source = rewrite(saved("llama").path, tmp_path / "in")
    dcp_hf.convert(source, tmp_path / "toy", to="toy", tp=4)
    before = files_of(tmp_path)
    with pytest.raises(dcp_hf.Error, match="overwrite=True"):
        dcp_hf.convert(source, tmp_path / "toy", to="toy")
    with pytest.raises(dcp_hf.Error, match="no conversion wrote"):
        dcp_hf.convert(source, source, to="toy", overwrite=True)
    assert files_of(tmp_path) == before

    dcp_hf.convert(tmp_path / "toy", tmp_path / "toy", to="toy", tp=2, overwrite=True)
    assert_holds(tmp_path / "toy", stored(source), 2)


@pytest.mark.parametrize("layout", ["megatron", "vllm", "mindspeed"])
def test_a_tied_head_is_left_out_only_if_it_equals_the_embedding(saved, tmp_path, layout):
    def tie(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    llama, out = saved("llama").path, tmp_path / "out"
    with pytest.raises(dcp_hf.Error, match="the head would be lost"):
        dcp_hf.convert(rewrite(llama, tmp_path / "a", tie_word_embeddings=True), out, to=layout)
    assert not out.exists()
    equal = rewrite(llama, tmp_path / "b", tie, tie_word_embeddings=True)
    assert dcp_hf.convert(equal, out, to=layout).unused == ["lm_head.weight"]


@pytest.mark.parametrize("layout", ["mindspeed", "trtllm"])
def test_a_head_in_the_files_is_not_taken_for_the_embedding(saved, tmp_path, layout):
    llama, back, options = saved("llama").path, tmp_path / "back", {"tp": 2, "pp": 2}
    tied = saved("llama", tie_word_embeddings=True).path
    for name, source in {"untied": llama, "tied": tied}.items():
        dcp_hf.convert(source, tmp_path / name, to=layout, **options)
    with pytest.raises(dcp_hf.Error, match="one of their own"):
        dcp_hf.convert(tmp_path / "untied", back, layout=layout, source=tied, **options)
    dcp_hf.convert(tmp_path / "tied", back, layout=layout, source=tied, **options)
    assert_same(stored(back), stored(tied))

    edited, back = rewrite(tied, tmp_path / "edited", tie_word_embeddings=False), tmp_path / "own"
    dcp_hf.convert(tmp_path / "untied", back, layout=layout, source=edited, **options)
    assert_same(stored(back), stored(llama))


def test_a_manifest_tells_how_grouped_experts_were_spread(saved, tmp_path):
    source, run = saved("qwen3_moe").path, tmp_path / "run"
    dcp_hf.convert(source, run, to="mindspeed", tp=2, moe_tp_extend_ep=True, moe_grouped_gemm=True)
    with pytest.raises(dcp_hf.Error, match="moe_tp_extend_ep=True"):
        dcp_hf.convert(
            run, tmp_path / "back", layout="mindspeed", source=source, tp=2, moe_tp_extend_ep=False
        )


def test_an_mtp_embedding_of_its_own_is_not_left_out_in_silence(tmp_path):
    weights = mindformers.weights()
    weights["model.layers.4.embed_tokens.weight"] *= 2
    source = mindformers.write(tmp_path / "in", weights)
    with pytest.warns(UserWarning, match=r"layers\.4\.embed_tokens") as caught:
        dcp_hf.convert(source, tmp_path / "out", to="mindspeed", mtp=True)
    assert "layers.3" not in str(caught[0].message)


@pytest.mark.parametrize("layout", ["vllm", "mindspeed"])
def test_fused_parts_of_several_dtypes_are_not_rounded_to_the_first(saved, tmp_path, layout):
    def narrow(tensors):
        tensors.update({n: t.bfloat16() for n, t in tensors.items() if "q_proj" in n})

    source = rewrite(saved("llama").path, tmp_path / "in", narrow)
    assert dcp_hf.convert(source, tmp_path / "out", to=layout).inexact == []
    dcp_hf.convert(tmp_path / "out", tmp_path / "back")
    assert_same(stored(tmp_path / "back"), stored(source))


def test_absurd_sizes_are_refused_without_counting_through_them(saved, tmp_path):
    v3, out = saved("deepseek_v3").path, tmp_path / "out"
    for key in ("num_hidden_layers", "n_routed_experts", "vocab_size", "num_nextn_predict_layers"):
        source = rewrite(v3, tmp_path / key, **{key: 10**12})
        for layout in ("megatron", "vllm", "mindspeed", "mindformers"):
            with pytest.raises(dcp_hf.Error, match=r"config\.json"):
                dcp_hf.convert(source, out, to=layout)
    many = rewrite(v3, tmp_path / "many", num_hidden_layers=2000, n_routed_experts=10**5)
    with pytest.raises(dcp_hf.Error, match="500,000 experts in all"):
        dcp_hf.convert(many, out, to="vllm")
    for options in (dict.fromkeys(("tp", "pp", "ep"), 65536), {"padded_vocab": 10**19}):
        with pytest.raises(dcp_hf.Error, match="must be"):
            dcp_hf.convert(v3, out, to="mindspeed", **options)


def test_a_folder_is_not_taken_for_what_it_is_not(saved, tmp_path):
    source, ranks, out = saved("llama").path, tmp_path / "ranks", tmp_path / "out"
    dcp_hf.convert(source, ranks, to="vllm")

    def refused(named, src=ranks, dst=out, **options):
        before = files_of(tmp_path)
        with pytest.raises(dcp_hf.Error, match=named):
            dcp_hf.convert(src, dst, **options)
        assert files_of(tmp_path) == before

    refused("records tp=1", tp=2)
    refused("has no dtyp", dtyp="float16")
    refused("name a new folder", source, ranks, overwrite=True)
    record = read_json(path := ranks / "dcp_hf_layout.json")
    path.write_text(json.dumps(record | {"files": []}))
    refused("is damaged")
    path.write_text(json.dumps(record | {"config": record["config"] | {"vocab_size": 100}}))
    refused("config.json implies")
    path.unlink()
    refused("as in the vllm layout")
    # As a conversion leaves it that dies among its renames.
    (ranks / "config.json").unlink()
    (ranks / ".converting-0").mkdir()
    refused("did not finish", layout="vllm", source=source)


def test_what_a_job_saved_beside_its_start_keeps_its_own_dtype(saved, tmp_path):
    trained, run = saved("llama").path, tmp_path / "run"
    dcp_hf.convert(trained, run, to="mindspeed", dtype="float16")
    dcp_hf.convert(trained, tmp_path / "later", to="mindspeed")
    (tmp_path / "later" / "release").rename(run / "iter_0000007")
    (run / "latest_checkpointed_iteration.txt").write_text("7")
    dcp_hf.convert(run, tmp_path / "back")
    assert_same(stored(tmp_path / "back"), stored(trained))


def test_added_tokens_come_back_with_a_source_whose_config_counts_them(saved, tmp_path):
    llama = saved("llama").path

    def grow(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = torch.cat([tensors[name], torch.ones(9, 32)])

    grown = rewrite(llama, tmp_path / "grown", grow, vocab_size=110)
    source = rewrite(llama, tmp_path / "source", vocab_size=110)
    dcp_hf.convert(grown, tmp_path / "run", to="megatron")
    dcp_hf.convert(tmp_path / "run", tmp_path / "back", layout="megatron", source=source)
    assert_same(stored(tmp_path / "back"), stored(grown))


def test_a_classification_head_is_not_passed_over(saved, tmp_path):
    def classify(tensors):
        tensors["score.weight"] = tensors.pop("lm_head.weight")[:2].clone()

    llama, classes = saved("llama").path, {"architectures": ["LlamaForSequenceClassification"]}
    untied = rewrite(llama, tmp_path / "untied", classify, **classes)
    with pytest.raises(dcp_hf.Error, match="a classifier"):
        dcp_hf.convert(untied, tmp_path / "out", to="vllm")
    dcp_hf.convert(llama, tmp_path / "out", to="vllm")
    tied = rewrite(llama, tmp_path / "tied", classify, tie_word_embeddings=True, **classes)
    planner = dcp_hf.HFLoadPlanner(layout=dcp_hf.rank_layout("vllm"))
    assert "score.weight" in refusal(stored(tmp_path / "out"), tied, planner)


def dies_at(step, source, folder, renames):
    """Whether a conversion in a child process ended there, as by a kill."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] != 0
    steps = itertools.count()
    for name in ("stream", "rename", "remove", "remove_folder"):

        def mortal(*arguments, real=getattr(PosixStore, name)):  # noqa: B008
            return os._exit(1) if next(steps) == step else real(*arguments)

        setattr(PosixStore, name, mortal)
    if not renames:
        PosixStore.probe = lambda *_, **__: dcp_hf.storage.stores.store.Abilities()
    dcp_hf.convert(source, folder, to="toy", tp=2, overwrite=True)
    return os._exit(0)


def die_everywhere(old, new, root, renames):
    toy_framework.register()
    seen = set()
    for step in itertools.count():
        folder = root / str(step)
        if old:
            shutil.copytree(root / "old", folder)
        died = dies_at(step, new, folder, renames)
        if committed := (folder / "toy.json").exists():
            tp = read_json(folder / "toy.json")["tp"]
            assert_holds(folder, stored(new if tp == 2 else old), tp)
        seen.add(committed and tp)
        if old or committed:
            # The next conversion finishes the last if need be, and so finds a whole checkpoint.
            with pytest.raises(dcp_hf.Error, match="holds a checkpoint"):
                dcp_hf.convert(new, folder, to="toy")
            tp = read_json(folder / "toy.json")["tp"]
            assert_holds(folder, stored(new if tp == 2 else old), tp)
        else:
            dcp_hf.convert(new, folder, to="toy", overwrite=True)
            assert_holds(folder, stored(new), 1)
        assert not list(folder.glob(".*"))
        if not died:
            break
    return seen


@pytest.mark.parametrize(("replaces", "renames"), [(True, True), (False, True), (False, False)])
def test_killed_at_any_step_it_leaves_old_new_or_no_commit_marker(
    saved, tmp_path, replaces, renames
):
    old = saved("llama").path
    new = rewrite(old, tmp_path / "new", in_bf16)
    dcp_hf.convert(old, tmp_path / "old", to="toy", tp=4)
    (seen,) = worlds.run(1, die_everywhere, replaces and old, new, tmp_path, renames)
    assert seen == {False, 2} | ({4} if replaces else set())


def test_on_a_mount_without_renames_an_unfinished_conversion_never_blocks_the_next(saved, tmp_path):
    source, live, states = saved("llama").path, tmp_path / "live", {}
    live.mkdir()

    def note():
        files = {name: content for name, content in files_of(live).items() if content is not None}
        states[frozenset((name, bool(content)) for name, content in files.items())] = files

    with sequential_only(), before_each_change(note):
        dcp_hf.convert(source, live, to="toy", tp=2)
    dcp_hf.convert(source, tmp_path / "expected", to="toy")

    unfinished = [files for files in states.values() if not files.get("toy.json")]
    assert any("toy.json" in files for files in unfinished), "no state has an empty commit marker"
    for number, files in enumerate(unfinished):
        put(folder := tmp_path / str(number), files)
        with sequential_only():
            dcp_hf.convert(source, folder, to="toy")
        assert files_of(folder) == files_of(tmp_path / "expected"), sorted(files)


def test_a_commit_marker_in_a_subfolder_is_durable_when_the_conversion_returns(saved, tmp_path):
    marker, synced, fsync = tmp_path / "release" / "metadata.json", set(), os.fsync

    def noting(descriptor):
        if marker.exists():
            synced.add(Path(f"/proc/self/fd/{descriptor}").resolve())
        fsync(descriptor)

    with mock.patch("os.fsync", noting):
        dcp_hf.convert(saved("llama").path, tmp_path, to="megatron")
    assert marker.parent in synced


def spread(source, url, options, back):
    toy_framework.register()
    report = dcp_hf.convert(source, url, to="toy", tp=4, storage_options=options)
    messages = []
    for tp in (3, 4):
        with pytest.raises(dcp_hf.Error) as refused:
            dcp_hf.convert(source, url, to="toy", tp=tp, storage_options=options, overwrite=True)
        messages.append(str(refused.value))
    dcp_hf.convert(dcp_hf.HFReader(url, storage_options=options), back)
    return report, messages


@pytest.mark.parametrize("place", ["minio", "gcs"], indirect=True)
def test_ranks_share_a_conversion_to_a_bucket_and_back(saved, tmp_path, place):
    source = saved("llama").path
    for report, (split, replaced) in worlds.run(
        3, spread, source, place.url, place.options, tmp_path
    ):
        assert report.carried == sorted(stored(source))
        assert "choose another tp" in split
        assert "cannot be replaced safely" in replaced
    assert_stores(tmp_path, stored(source))


def random_share(rng, whole):
    """A buffer of some of a tensor's elements, and the windows that say which."""
    expr, values = Stored("t", tuple(whole.shape)), whole
    for _ in range(rng.randrange(4)):
        dim, choice = rng.randrange(values.ndim), rng.random()
        size = values.shape[dim]
        if choice < 0.4:
            start = rng.randrange(size)
            length = rng.randint(1, size - start)
            expr, values = expr.narrow(dim, start, length), values.narrow(dim, start, length)
        elif choice < 0.8:
            sizes = (rng.choice([n for n in (1, 2, 3, 4) if size % n == 0]), -1)
            expr, values = expr.unflatten(dim, sizes), values.unflatten(dim, sizes)
        else:
            expr, values = expr.transpose(0, dim), values.transpose(0, dim)
    (window,) = Window.box([0] * values.ndim, values.shape, contiguous_strides(values.shape))
    return values.contiguous().view(-1), [piece.window for piece in expr.pieces(window)]


def test_windows_meet_in_just_the_elements_that_both_have():
    rng, whole, met = random.Random(0), torch.arange(12 * 8).view(12, 8), 0
    for _ in range(1500):
        (held, firsts), (wanted, seconds) = random_share(rng, whole), random_share(rng, whole)
        filled = torch.zeros_like(wanted)
        for first, second in itertools.product(firsts, seconds):
            for (start,), axes, offset in intersect(first, second):
                sizes, steps, strides = ([axis[at] for axis in axes] for at in (0, 2, 3))
                filled.as_strided(sizes, strides, offset).add_(
                    1 + held.as_strided(sizes, steps, held.storage_offset() + start)
                )
        assert torch.equal(filled, (1 + wanted) * torch.isin(wanted, held))
        met += bool(filled.any())
    assert met > 1000
