"""Megatron's own checkpoints, against megatron-core's `dist_checkpointing` on gloo ranks."""

import argparse
import os
import pickle
import shutil
import sys
import zipfile
from dataclasses import dataclass, field, replace

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_hf
from dcp_hf.cli import main
from dcp_hf.storage.distcp import pickles
from harness import proxy, worlds
from tests.support import fp8, zoo
from tests.support.loading import load, rewrite, stored
from tests.support.models import SETTINGS, TOKENS, VOCAB, has_grouped, pinned_megatron
from tests.support.mtp import with_mtp
from tests.support.saving import assert_stores, files_of, read_json

REFUSED = {family: each.refused for family, each in zoo.ZOO.items() if each.refused}
# The families whose `GPTModel` every supported release of megatron-core builds.
GPT = [f for f, each in zoo.ZOO.items() if each.builder == "cpu_megatron" and not each.newer]
LOCAL = {"transformer_impl": "local"}
EXPERTS = {"ep": 2, "etp": 1}
LAST_NORM = "decoder.final_layernorm._extra_state"
INDEXER = {"indexer_rope": "last" if pinned_megatron() else "first"}
TRACKER = "latest_checkpointed_iteration.txt"


@dataclass
class Case:
    family: str
    parallel: dict = field(default_factory=lambda: {"tp": 2})
    options: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    metadata: dict = field(default_factory=dict)
    mtp: bool = False


@pytest.fixture(scope="module")
def made(saved, specimen, tmp_path_factory):
    def checkpoint(case):
        maker = saved if case.family in SETTINGS else specimen
        plain = maker(case.family, **case.settings)
        if not case.mtp:
            return plain
        folder = tmp_path_factory.mktemp("mtp")
        return replace(plain, path=with_mtp(case.family, plain, folder)[0])

    return checkpoint


def engine_keys(layer):
    """Gives a local layer the keys that it has in megatron-core's specs for Transformer Engine."""
    from harness.layers import ModuleSpec, parts_of

    attention = layer.self_attention.module.__name__
    layer.sharded_state_dict_keys_map = keys = {}
    if attention == "MLASelfAttention":
        indexed = isinstance(layer.self_attention.submodules.core_attention, ModuleSpec)
        for low in ("q", "kv") if pinned_megatron() or not indexed else ():
            up = f"self_attention.linear_{low}_up_proj.layer_norm_"
            keys[f"self_attention.{low}_layernorm."] = up
    else:
        first = "in_proj" if attention == "GatedDeltaNet" else "linear_qkv"
        keys["input_layernorm."] = f"self_attention.{first}.layer_norm_"
    if hasattr(parts_of(layer.mlp), "linear_fc1"):
        keys["pre_mlp_layernorm."] = "mlp.linear_fc1.layer_norm_"


def build(case, path):
    from harness import cpu_megatron

    config = case.parallel.get("config", {}) | ({"mtp_num_layers": 1} if case.mtp else {})
    if norms := case.options.get("norms"):
        config["layernorm_zero_centered_gamma"] = norms == "zero-centred"
    parallel = cpu_megatron.Parallel(**case.parallel | {"config": config})
    edit = None if "transformer_impl" in case.options else engine_keys
    return cpu_megatron.build(path, parallel, vocab=128, edit=edit)


def sharded(chunks, metadata):
    from megatron.core import parallel_state

    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return {
        f"model{index}": chunk.sharded_state_dict(metadata=metadata | {"dp_cp_group": group})
        for index, chunk in enumerate(chunks)
    }


def megatron_loads(jobs):
    """As Megatron-LM does: by the tracker, and with the checkpoint's own content metadata."""
    from harness import cpu_megatron

    # isort: split
    from megatron.core import dist_checkpointing

    results = []
    for case, path, folder in jobs:
        chunks = build(case, path)
        place = str(folder / (folder / TRACKER).read_text())
        told = case.options.get("non_homogeneous_layers") or case.metadata
        state = sharded(chunks, dist_checkpointing.load_content_metadata(place) if told else {})
        state, unread, absent = dist_checkpointing.load(state, place, strict="return_all")
        for index, chunk in enumerate(chunks):
            chunk.load_state_dict(state[f"model{index}"])
        assert state["checkpoint_version"] >= 2, "or Megatron-LM would reorder linear_qkv"
        # The logits do not depend on MTP.
        if case.mtp:
            expected = build(case, path)
            load(dcp_hf.megatron.state_dict(expected), path)
            torch.testing.assert_close(*map(cpu_megatron.weights, (chunks, expected)))
        results.append((unread, absent, None if case.mtp else cpu_megatron.logits(chunks, TOKENS)))
    return results


def of_family(family):
    options = INDEXER if family in ("deepseek_v32", "glm_moe_dsa") else {}
    return Case(family, {"tp": 2, **(EXPERTS if family == "gpt_oss" else {})}, options)


ALL_ROUTED = {"first_k_dense_replace": 0}
TWO_RANKS = {
    **{family: of_family(family) for family in (*SETTINGS, *GPT) if family not in REFUSED},
    "local, dense": Case("qwen3", options=LOCAL),
    "local, biases": Case("gpt_oss", {"tp": 2, **EXPERTS}, LOCAL),
    "local, latent": Case("deepseek_v3", {"dp": 2, "ep": 2}, LOCAL),
    "tied across stages": Case("llama", {"pp": 2}, LOCAL, {"tie_word_embeddings": True}),
    "layer in the key": Case("qwen3_moe", {"pp": 2}, {"non_homogeneous_layers": True}),
    "no dense layer, listed": Case(
        "deepseek_v3", {"config": {"moe_layer_freq": [1] * 4}}, settings=ALL_ROUTED
    ),
    "no dense layer, told": Case(
        "deepseek_v3", settings=ALL_ROUTED, metadata={"non_homogeneous_layers": True}
    ),
    "centred here only": Case("llama", options={"norms": "zero-centred"}),
    "centred there only": Case("qwen3_next", options={"norms": "plain"}),
    "trailing MTP": Case("glm4_moe", {"tp": 2, **EXPERTS}, LOCAL, mtp=True),
    "MTP apart": Case("qwen3_next", mtp=True),
}
if not pinned_megatron():
    TWO_RANKS["interleaved indexer"] = Case(
        "glm_moe_dsa",
        {"tp": 2, "config": {"dsa_indexer_rope_interleaved": True}},
        {"indexer_rope": "first-interleaved"},
    )
FOUR_RANKS = {
    "TP above the KV heads": Case("qwen2", {"tp": 4}, LOCAL),
    "TP, VPP and EP": Case("qwen3_moe", {"tp": 2, "pp": 2, "vpp": 2, **EXPERTS}, LOCAL),
    "EP and ETP": Case("deepseek_v3", {"tp": 2, "dp": 2, "ep": 2, "etp": 2}),
}


@pytest.mark.parametrize(("world", "cases"), [(2, TWO_RANKS), (4, FOUR_RANKS)], ids=["2", "4"])
def test_megatron_loads_ours_and_gives_transformers_logits(world, cases, made, tmp_path):
    checkpoints = [made(case) for case in cases.values()]
    jobs = [
        (case, checkpoint.path, tmp_path / str(number))
        for number, (case, checkpoint) in enumerate(zip(cases.values(), checkpoints, strict=True))
    ]
    for case, path, folder in jobs:
        # Small files, with several chunks to a matrix.
        size = {"max_shard_size": "5KB"} if world == 4 else {}
        report = dcp_hf.convert(path, folder, to="megatron", **case.options, **size)
        towers = zoo.ZOO[case.family].towers if case.family in zoo.ZOO else ()
        assert all(any(tower in name for name in report.unused) for tower in towers)

    ranks = worlds.run(world, megatron_loads, jobs, seconds=400)

    for (name, case), checkpoint, *results in zip(cases.items(), checkpoints, *ranks, strict=True):
        for unread, absent, logits in results:
            assert not absent, name
            if "transformer_impl" in case.options:
                assert unread == {LAST_NORM}, name
            assert all(key.endswith("._extra_state") for key in unread), name
            if logits is not None:
                assert (logits[..., :VOCAB] - checkpoint.logits).abs().max() < 1e-4, name
                assert not logits[..., VOCAB:].any(), name
        assert case.mtp or results[-1][-1] is not None


def megatron_saves(jobs):
    from harness import cpu_training  # noqa: F401

    # isort: split
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.utils import add_prefix_for_sharding
    from megatron.core.transformer.enums import AttnBackend

    for case, path, folder in jobs:
        chunks, metadata = build(case, path), dict(case.metadata)
        load(dcp_hf.megatron.state_dict(chunks), path)
        prefix, config = metadata.pop("prefix", ""), chunks[0].config
        state = sharded(chunks, metadata)
        add_prefix_for_sharding(state, prefix)
        moments = {k: v for k, v in sharded(chunks, metadata)["model0"].items() if "proj.w" in k}
        add_prefix_for_sharding(moments, "chained_0.optimizer.state.exp_avg.")
        if len(chunks) == 1:
            state["optimizer"] = moments
        rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()
        state["rng_state"] = dist_checkpointing.mapping.ShardedObject(
            "rng_state", torch.get_rng_state(), (world,), (rank,)
        )
        state["args"] = argparse.Namespace(
            apply_layernorm_1p=config.layernorm_zero_centered_gamma,
            num_attention_heads=config.num_attention_heads,
            multi_latent_attention=config.multi_latent_attention,
            rotary_interleaved=config.rotary_interleaved,
            attention_backend=AttnBackend.auto,
            params_dtype=config.params_dtype,
            save=folder,
        )
        (folder / "iter_0000012").mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save(state, str(folder / "iter_0000012"))
        (folder / TRACKER).write_text("12\n")


LEGACY = {"moe_grouped_gemm": True, "moe_use_legacy_grouped_gemm": True}
GROUPED = {"config": LEGACY} if has_grouped() else {}
THEIRS = {
    "dense": Case("llama", {"tp": 4}, LOCAL),
    "tied": Case("qwen3", {"tp": 2, "pp": 2, "vpp": 2}, {}, {"tie_word_embeddings": True}),
    "experts": Case("qwen3_moe", {"tp": 2, "dp": 2, "ep": 2, "etp": 2} | GROUPED),
    "singletons": Case(
        "qwen3_moe",
        {"tp": 2, "pp": 2, **EXPERTS},
        metadata={"singleton_local_shards": True, "prefix": "model."},
    ),
    "latent": Case("deepseek_v3", {"pp": 2, "dp": 2, "ep": 2}, LOCAL, {"rope_interleave": False}),
    "indexer": Case("deepseek_v32", {"tp": 2, "pp": 2}, INDEXER, mtp=True),
    "hybrid": Case("qwen3_next", {"tp": 2, "pp": 2}, {"norms": "plain"}),
    "centred": Case("gemma3", {"tp": 2, "pp": 2}, LOCAL, metadata={"prefix": "language_model."}),
    "transposed": Case("gpt_oss", {"tp": 2, "pp": 2, **EXPERTS}),
}


@pytest.fixture(scope="module")
def theirs(made, tmp_path_factory):
    """By name, the source and the training checkpoint that megatron-core saved on four ranks."""
    root = tmp_path_factory.mktemp("theirs")
    jobs, reasons = {}, {}
    for name, case in THEIRS.items():
        try:
            jobs[name] = (case, made(case).path, root / name)
        # An older transformers lacks some of the models, and only their tests are to skip.
        except pytest.skip.Exception as skipped:
            reasons[name] = skipped.msg
    worlds.run(4, megatron_saves, list(jobs.values()), seconds=400)

    class Checkpoints(dict):
        def __missing__(self, name):
            pytest.skip(reasons[name])

    return Checkpoints({name: job[1:] for name, job in jobs.items()})


def blanked(source, folder):
    """A source that can supply towers, and no other weight."""

    def edit(tensors):
        for name, tensor in tensors.items():
            tensor.fill_(torch.nan) if "vision" not in name and "projector" not in name else None

    return rewrite(source, folder, edit)


@pytest.mark.parametrize("name", THEIRS)
def test_what_megatron_saves_is_the_original_bit_for_bit(name, theirs, tmp_path):
    source, folder = theirs[name]
    options = INDEXER if name == "indexer" else {}
    original, expected = blanked(source, tmp_path / "blank"), stored(source)
    dcp_hf.convert(folder, tmp_path / "hf", layout="megatron", source=original, **options)
    if name == "hybrid":
        centred = [key for key in expected if "norm" in key and "linear_attn" not in key]
        expected |= {key: expected[key] + 1 - 1 for key in centred}
    assert_stores(tmp_path / "hf", expected)


@pytest.fixture
def run(theirs, tmp_path):
    """A copy of one checkpoint, to damage."""
    return shutil.copytree(theirs["dense"][1] / "iter_0000012", tmp_path / "iter")


@pytest.fixture
def refusal(theirs, run, tmp_path):
    def message(source=theirs["dense"][0], folder=run, **options):
        with pytest.raises(dcp_hf.Error) as caught:
            dcp_hf.convert(folder, tmp_path / "out", layout="megatron", source=source, **options)
        assert not (tmp_path / "out").exists()
        return str(caught.value)

    return message


def edit_metadata(folder, edit):
    metadata = dcp.FileSystemReader(folder).read_metadata()
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def place_of(folder, key):
    places = dcp.FileSystemReader(folder).read_metadata().storage_data
    return [place for index, place in places.items() if index.fqn == key][-1]


def test_whether_norms_are_centred_is_recorded_or_given_and_never_guessed(
    theirs, run, refusal, tmp_path
):
    source = theirs["dense"][0]
    assert "records 'plain'" in refusal(norms="zero-centred")
    torch.save({}, run / "common.pt")
    assert "does not record whether its norms are zero-centred" in refusal()

    padded = argparse.Namespace(tensor_model_parallel_size=4, gtp_weight_remat_size=2)
    torch.save({"args": padded}, run / "common.pt")
    assert "may pad each slice" in refusal(norms="plain")

    torch.save({}, run / "common.pt")
    flags = ["--from", "megatron", "--source", str(source), "--norms", "zero-centred"]
    assert main(["convert", str(run), str(tmp_path / "given"), *flags]) == 0
    expected = {k: v + 1 if "norm" in k else v for k, v in stored(source).items()}
    assert_stores(tmp_path / "given", expected)

    # Newer releases have no common.pt, and another name for the argument.
    (run / "common.pt").unlink()
    common = [{"args": argparse.Namespace(layernorm_zero_centered_gamma=True)}]
    torch.save(common, run / "common.distcp")

    def add(metadata):
        key, size = "common_state/shard_0_1", (run / "common.distcp").stat().st_size
        metadata.state_dict_metadata[key] = dcp.BytesStorageMetadata()
        place = dcp.filesystem._StorageInfo("common.distcp", 0, size)
        metadata.storage_data[dcp.metadata.MetadataIndex(key)] = place

    edit_metadata(run, add)
    dcp_hf.convert(run, tmp_path / "recorded", layout="megatron", source=source)
    assert_stores(tmp_path / "recorded", expected)


def test_a_source_that_is_not_the_models_is_refused(theirs, saved, refusal, tmp_path):
    source = theirs["dense"][0]
    # Every tensor has the same shape in this one.
    heads = rewrite(
        source, tmp_path / "a", num_attention_heads=4, num_key_value_heads=1, head_dim=8
    )
    assert "num_attention_heads is 8, but config.json gives 4" in refusal(heads)
    assert "ties the head" in refusal(saved("llama", tie_word_embeddings=True).path)
    assert "not (80, 32)" in refusal(rewrite(source, tmp_path / "b", intermediate_size=40))
    assert "has a layer 3" in refusal(rewrite(source, tmp_path / "c", num_hidden_layers=3))
    assert "q_proj.bias" in refusal(saved("qwen2").path)
    assert "indexer_rope" in refusal(*theirs["indexer"])


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("decoder.extra.weight", "No rule places these tensors"),
        ("decoder.final_layernorm.bias", "The source has no place"),
        ("model.decoder.final_layernorm.weight", "Several of the checkpoint's tensors"),
    ],
)
def test_no_tensor_of_the_model_is_dropped(key, cause, run, refusal):
    def add(metadata):
        norm = "decoder.final_layernorm.weight"
        metadata.state_dict_metadata[key] = metadata.state_dict_metadata[norm]
        metadata.storage_data[dcp.metadata.MetadataIndex(key, [0])] = place_of(run, norm)

    edit_metadata(run, add)
    assert cause in refusal()


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("where", [".metadata", "common.pt", "chunk"])
def test_a_pickle_that_would_run_something_is_refused(where, run, refusal, tmp_path):
    trap = Touch(tmp_path / "ran")
    if where == ".metadata":
        edit_metadata(run, lambda metadata: setattr(metadata, "planner_data", trap))
    elif where == "common.pt":
        torch.save({"args": trap}, run / where)
    else:
        torch.save(trap, run / "trap.distcp")
        place = dcp.filesystem._StorageInfo("trap.distcp", 0, (run / "trap.distcp").stat().st_size)
        index = dcp.metadata.MetadataIndex("embedding.word_embeddings.weight", [0, 0])
        edit_metadata(run, lambda metadata: metadata.storage_data.update({index: place}))

    assert "names posix.mkdir" in refusal()
    assert not trap.path.exists()
    pickle.loads(pickle.dumps(trap))
    assert trap.path.exists(), "the trap itself works"


def test_a_pickle_cannot_exhaust_the_reader(monkeypatch):
    def read(content):
        return pickles.unpickled(b"\x80\4" + content + b".", lambda name: False, "file")

    # A memo's index, a length, and a key that would take 2**200 steps to hash.
    assert read(b"Nr\xff\xff\xff\xff") is None
    with pytest.raises(dcp_hf.Error, match="damaged"):
        read(b"\x8e" + (1 << 60).to_bytes(8, "little"))
    assert len(read(b"})" + b"q\0h\0\x86" * 200 + b"Ns")) == 1
    monkeypatch.setattr(pickles, "MAX_OBJECTS", 100)
    with pytest.raises(dcp_hf.Error, match="limit of 100 objects"):
        read(b"]" * 101)


@pytest.mark.parametrize("relative", [True, False])
def test_files_outside_the_folder_are_refused(relative, run, refusal):
    name = place_of(run, "output_layer.weight").relative_path
    shutil.copy(run / name, run.parent)

    def move(metadata):
        for place in metadata.storage_data.values():
            if place.relative_path == name:
                place.relative_path = f"../{name}" if relative else str(run.parent / name)

    edit_metadata(run, move)
    assert "not inside its folder" in refusal()


def test_damage_is_named(run, refusal):
    torch.save({"args": argparse.Namespace(apply_layernorm_1p=False)}, run / "common.pt")
    place = place_of(run, "decoder.layers.mlp.linear_fc2.weight")
    data, start = place.relative_path, place.offset
    for name, change, cause in [
        (data, lambda old: old[:-1], "cut short"),
        (data, lambda old: old + b"\0", "different saves"),
        (data, lambda old: old[:start] + bytes(99) + old[start + 99 :], "do not hold"),
        (data, None, "not there"),
        (".metadata", lambda old: old[: len(old) // 2], "cut short or malformed"),
        (".metadata", lambda old: pickle.dumps({"a": 1}), "does not describe a checkpoint"),
        (".metadata", None, "cannot be read"),
        ("common.pt", lambda old: old[:-40], "damaged"),
        ("metadata.json", lambda old: old.replace(b"torch_dist", b"zarr"), "'zarr'"),
        ("metadata.json", None, "no finished torch_dist checkpoint"),
    ]:
        old = (run / name).read_bytes()
        (run / name).write_bytes(change(old)) if change else (run / name).unlink()
        assert cause in refusal(), name
        (run / name).write_bytes(old)

    edit_metadata(run, lambda m: m.state_dict_metadata["output_layer.weight"].chunks.pop(0))
    assert "do not add up" in refusal()


def test_a_chunk_that_is_a_strided_view_is_read_as_one(theirs, run, tmp_path):
    source = theirs["dense"][0]
    rows = stored(source)["lm_head.weight"][:32]
    view = torch.cat([rows.T * 0, rows.T])[32:].T
    torch.save(view, run / "view.distcp")
    place = dcp.filesystem._StorageInfo("view.distcp", 0, (run / "view.distcp").stat().st_size)

    def redirect(metadata):
        index = dcp.metadata.MetadataIndex("output_layer.weight", [0, 0])
        metadata.storage_data[dcp.metadata.MetadataIndex("unused")] = metadata.storage_data[index]
        metadata.storage_data[index] = place

    edit_metadata(run, redirect)
    dcp_hf.convert(run, tmp_path / "hf", layout="megatron", source=source)
    assert_stores(tmp_path / "hf", stored(source))


@pytest.mark.parametrize("place", ["moto"], indirect=True)
def test_a_bucket_is_not_asked_about_each_chunk(theirs, place, tmp_path):
    source, folder = theirs["singletons"]
    for name, content in files_of(folder).items():
        if content is not None:
            place.put(name, content)
    chunks = len(dcp.FileSystemReader(folder / "iter_0000012").read_metadata().storage_data)
    with proxy.proxied(place) as through:
        reader = dcp_hf.HFReader(through.url, storage_options=through.options)
        dcp_hf.convert(reader, tmp_path / "hf", layout="megatron", source=source)
        log = through.log()
    assert_stores(tmp_path / "hf", stored(source))
    assert 0 < sum(request.down == 2048 for request in log) < chunks / 4


def in_bf16(tensors):
    tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items()})


@pytest.mark.representative("qwen3_next")
@pytest.mark.parametrize("family", ["deepseek_v32", "qwen3_next"])
def test_ours_comes_back_with_no_arguments(family, made, tmp_path):
    case = replace(of_family(family), mtp=True)
    source = rewrite(made(case).path, tmp_path / "in", in_bf16)
    (source / "tokenizer.json").write_text("{}")
    dcp_hf.convert(source, tmp_path / "megatron", to="megatron", **case.options)
    dcp_hf.convert(tmp_path / "megatron", tmp_path / "back")
    assert_stores(tmp_path / "back", stored(source))
    assert read_json(tmp_path / "back" / "config.json") == read_json(source / "config.json")
    assert not (tmp_path / "back" / TRACKER).exists()
    assert (tmp_path / "back" / "tokenizer.json").exists()

    # The iteration's folder alone still says how its norms and indexer are held.
    release = tmp_path / "megatron" / "release"
    dcp_hf.convert(release, tmp_path / "again", layout="megatron", source=source)
    again = stored(tmp_path / "again")
    torch.testing.assert_close(again, stored(source), rtol=0, atol=0, check_dtype=False)


def test_fp8_is_dequantized_into_small_chunks_that_torch_reads(saved, refusal, tmp_path):
    coded, plain = fp8.quantized_and_plain(saved("llama").path, tmp_path / "twins", (16, 16))
    dcp_hf.convert(coded, tmp_path / "m", to="megatron", dtype="float32", max_shard_size="4KB")
    key, release = "decoder.layers.mlp.linear_fc2.weight", tmp_path / "m" / "release"
    state = {key: torch.empty(4, 32, 48)}
    dcp.load(state, checkpoint_id=release)
    downs = [stored(plain)[f"model.layers.{n}.mlp.down_proj.weight"] for n in range(4)]
    assert torch.equal(state[key], torch.stack(downs).float())
    chunks = dcp.FileSystemReader(release).read_metadata().state_dict_metadata[key].chunks
    assert max(chunk.sizes.numel() * 4 for chunk in chunks) <= 4000
    assert zipfile.ZipFile(release / "common.pt").testzip() is None
    assert "The source is quantized" in refusal(coded, release)


@pytest.mark.parametrize(
    ("family", "settings", "options", "cause"),
    [
        *((family, {}, {}, cause) for family, cause in REFUSED.items()),
        ("llama", {"attention_bias": True}, {}, "biases on these layers alone"),
        ("llama", {}, {"tp": 2}, "has no tp"),
        ("llama", {}, {"norms": "centered"}, "must be 'plain' or 'zero-centred'"),
        ("llama", {}, {"indexer_rope": "last"}, "has no indexer"),
        ("deepseek_v32", {}, {}, "Give indexer_rope"),
        ("qwen3_next", {}, LOCAL, "only with Transformer Engine"),
    ],
)
def test_what_stock_megatron_does_not_determine_is_refused(
    family, settings, options, cause, made, tmp_path
):
    source = made(Case(family, settings=settings)).path
    with pytest.raises(dcp_hf.Error, match=cause):
        dcp_hf.convert(source, tmp_path / "out", to="megatron", **options)
    assert not (tmp_path / "out").exists()


def test_a_release_that_megatron_saved_is_never_replaced(saved, run, tmp_path):
    (tmp_path / "out").mkdir()
    run.rename(tmp_path / "out" / "release")
    with pytest.raises(dcp_hf.Error, match="no conversion wrote"):
        dcp_hf.convert(saved("llama").path, tmp_path / "out", to="megatron", overwrite=True)


def without_megatron(source, folder):
    for name in [name for name in sys.modules if name.partition(".")[0] == "megatron"]:
        sys.modules[name] = None
    dcp_hf.convert(source, folder / "megatron", to="megatron")
    dcp_hf.convert(folder / "megatron", folder / "hf")


def test_ranks_share_both_directions_without_megatron_core(saved, tmp_path):
    source = saved("deepseek_v3").path
    worlds.run(2, without_megatron, source, tmp_path)
    assert_stores(tmp_path / "hf", stored(source))
