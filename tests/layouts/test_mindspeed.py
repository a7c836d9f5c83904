"""MindSpeed's layout. MindSpeed itself needs an NPU, and is not run.

Where its names are those of megatron-core's local spec, real models are the reference. For the
rest, tensors are cut here with torch.
"""

import argparse
import re
import zipfile
from itertools import product

import pytest
import torch
import torch.distributed as dist

import dcp_hf
from dcp_hf import HFLoadPlanner, HFSavePlanner, Resharder, rank_layout
from dcp_hf.catalog import TensorInfo
from dcp_hf.cli import main
from dcp_hf.storage.distcp.archives import locate_models
from dcp_hf.storage.distcp.skeleton import TensorPlaceholder, frame_of
from dcp_hf.storage.files import LocalPath
from harness import worlds
from tests.support import mindformers
from tests.support.loading import assert_same, load, refusal, stored
from tests.support.megatron_models import build
from tests.support.models import TOKENS, VOCAB, has_grouped
from tests.support.ranks import config_of, filled, save_together
from tests.support.saving import assert_stores, refused, save
from tests.support.syncing import nans, vllm_tensors

GROUPED = {"config": {"moe_grouped_gemm": True, "moe_use_legacy_grouped_gemm": True}}
SPLIT, EXTENDED = {"moe_tp_extend_ep": False}, {"moe_tp_extend_ep": True}
GEMM = {"moe_grouped_gemm": True}
# The family and its settings, megatron-core's sizes, and MindSpeed's for the same ranks.
REAL = [
    ("qwen2", {}, {"tp": 2, "pp": 2, "vpp": 2}, {"tp": 2, "pp": 2, "vpp": 2}),
    ("qwen3", {"tie_word_embeddings": True}, {"tp": 2, "pp": 2}, {"tp": 2, "pp": 2}),
    ("llama", {"tie_word_embeddings": True}, {"tp": 2, "dp": 2}, {"tp": 2}),
    ("qwen3_moe", {}, {"tp": 2, "dp": 2, "ep": 2}, {"tp": 2, "ep": 2} | SPLIT),
    ("qwen3_moe", {}, {"tp": 2, "dp": 2, "ep": 2} | GROUPED, {"tp": 2, "ep": 2} | SPLIT | GEMM),
    (
        "qwen3_moe",
        {},
        {"tp": 2, "dp": 2, "ep": 4, "etp": 1} | GROUPED,
        {"tp": 2, "ep": 2} | EXTENDED | GEMM,
    ),
]
REAL = [case for case in REAL if has_grouped() or "config" not in case[2]]


def file_of(sizes, tp_rank=0, pp_rank=0, ep_rank=0):
    others = [f"{n:03}" for n, axis in ((pp_rank, "pp"), (ep_rank, "ep")) if sizes.get(axis, 1) > 1]
    return "_".join(["mp_rank", f"{tp_rank:02}", *others]) + "/model_optim_rng.pt"


def in_megatron(jobs):
    from harness import cpu_megatron

    own, results = dist.get_rank(), []
    for checkpoint, parallel, sizes, root in jobs:
        axis = "pp_rank" if "pp" in sizes else "ep_rank"
        position = {"tp_rank": own % 2, axis: own // 2 * (axis[:2] in sizes)}
        layout, file = rank_layout("mindspeed", **sizes, **position), file_of(sizes, **position)
        for from_files in (True, False):
            chunks = build(checkpoint, parallel)
            keys = ["model0", "model1"] if chunks[1:] else ["model"]
            state = {key: chunk.state_dict() for key, chunk in zip(keys, chunks, strict=True)}
            if from_files:
                theirs = torch.load(root / "ours" / "release" / file, weights_only=True)
                assert theirs["checkpoint_version"] >= 2, "or linear_qkv would be reordered"
                for key, chunk in zip(keys, chunks, strict=True):
                    assert not chunk.load_state_dict(theirs[key], strict=False).unexpected_keys
            else:
                load(state, checkpoint.path, HFLoadPlanner(layout=layout))
            results.append((checkpoint.logits, cpu_megatron.logits(chunks, TOKENS)))
        save(state, root / "saved", HFSavePlanner(layout=layout), source=checkpoint.path)

        engine = vllm_tensors(stored(checkpoint.path), checkpoint.config, 4, own)
        sides = {"send": state, "receive": nans(engine)}
        Resharder(
            **sides,
            source=checkpoint.path,
            save_planner=HFSavePlanner(layout=layout),
            load_planner=HFLoadPlanner(layout=rank_layout("vllm", tp=4, tp_rank=own)),
        ).sync(**sides)
        assert_same(sides["receive"], engine)

        if own < 2 or len(sizes) > 1:
            path = root / "theirs" / "iter_0000007" / file
            path.parent.mkdir(parents=True)
            rest = {"args": argparse.Namespace(save=root), "rng_state": [torch.get_rng_state()]}
            torch.save(state | rest, path)
            (root / "theirs" / "latest_checkpointed_iteration.txt").write_text("7\r\n")
    return results


def test_megatron_cores_models_load_save_and_sync_as_mindspeeds(saved, tmp_path):
    jobs = [
        (saved(family, **settings), parallel, sizes, tmp_path / str(number))
        for number, (family, settings, parallel, sizes) in enumerate(REAL)
    ]
    for checkpoint, _, sizes, root in jobs:
        dcp_hf.convert(checkpoint.path, root / "ours", to="mindspeed", padded_vocab=128, **sizes)

    *_, last = worlds.run(4, in_megatron, jobs)

    for expected, logits in last:
        assert (logits[..., :VOCAB] - expected).abs().max() < 1e-4
    for checkpoint, _, sizes, root in jobs:
        source = checkpoint.path
        dcp_hf.convert(root / "theirs", root / "back", layout="mindspeed", source=source, **sizes)
        assert_stores(root / "back", stored(source))
        assert_stores(root / "saved", stored(source))


def cutter(hf, tp, rank):
    def cut(name, dim=0):
        return hf[name].chunk(tp, dim)[rank]

    def mlp(theirs, ours, param="weight"):
        first = torch.cat([cut(f"{theirs}.{each}_proj.{param}") for each in ("gate", "up")])
        down = f"{theirs}.down_proj.{param}"
        second = cut(down, 1) if param == "weight" else hf[down]
        return {f"{ours}.linear_fc1.{param}": first, f"{ours}.linear_fc2.{param}": second}

    def vocabulary(name):
        padding = hf[name].new_zeros(-len(hf[name]) % tp, hf[name].shape[1])
        return torch.cat([hf[name], padding]).chunk(tp)[rank]

    return cut, mlp, vocabulary


def deepseek_layer(hf, layer, tp, rank, experts, split):
    """`experts` are the rank's whole ones, grouped."""
    hf = {n.partition(f"layers.{layer}.")[2]: t for n, t in hf.items() if f"layers.{layer}." in n}
    (cut, mlp, _), attention = cutter(hf, tp, rank), "self_attn.{}.weight".format
    query = attention("q_a_proj" if attention("q_a_proj") in hf else "q_proj")
    own = {
        "linear_qkv": torch.cat([hf[query], hf[attention("kv_a_proj_with_mqa")]]),
        "linear_proj": cut(attention("o_proj"), 1),
        "kv_layernorm": hf[attention("kv_a_layernorm")],
    }
    for kind, first, rest in (("q", "qk_nope", "qk_rope"), ("kv", "kv_nope", "v")):
        if attention(f"{kind}_b_proj") not in hf:
            continue
        own[f"{kind}_layernorm"] = hf[attention(f"{kind}_a_layernorm")]
        rows = cut(attention(f"{kind}_b_proj"))
        heads = rows.view(mindformers.HEADS // tp, -1, rows.shape[1])
        own |= (
            {f"linear_{kind}_up_proj": rows}
            if not split
            else {
                f"linear_{first}": heads[:, : mindformers.NOPE].flatten(0, 1),
                f"linear_{rest}": heads[:, mindformers.NOPE :].flatten(0, 1),
            }
        )
    found = {f"self_attention.{name}.weight": each for name, each in own.items()}
    found["input_layernorm.weight"] = hf["input_layernorm.weight"]
    found["pre_mlp_layernorm.weight"] = hf["post_attention_layernorm.weight"]
    if "mlp.gate.weight" not in hf:
        return found | mlp("mlp", "mlp")
    gates, ups, downs = (
        torch.stack([hf[f"mlp.experts.{each}.{part}_proj.weight"].T for each in experts])
        for part in ("gate", "up", "down")
    )
    return found | {
        **mlp("mlp.shared_experts", "mlp.shared_experts"),
        "mlp.router.weight": hf["mlp.gate.weight"],
        "mlp.router.expert_bias": hf["mlp.gate.e_score_correction_bias"],
        "mlp.experts.weight1": torch.cat([gates, ups], 2).reshape(mindformers.HIDDEN, -1),
        "mlp.experts.weight2": downs.flatten(0, 1),
    }


def deepseek_chunk(hf, layers, *, first, last, mtp, tp=1, rank=0, experts=range(4), split=False):
    """`layers` are by local number."""
    (cut, _, vocabulary), found = cutter(hf, tp, rank), {}
    blocks = {f"decoder.layers.{local}.": layer for local, layer in layers.items()}
    if first or (last and mtp):
        found["embedding.word_embeddings.weight"] = vocabulary("model.embed_tokens.weight")
    if last:
        found["output_layer.weight"] = vocabulary("lm_head.weight")
        found[("" if mtp else "decoder.") + "final_layernorm.weight"] = hf["model.norm.weight"]
    for index, layer in enumerate((3, 4) if last and mtp else ()):
        theirs, ours = f"model.layers.{layer}.", f"mtp.layers.{index}."
        blocks[ours + "transformer_layer."] = layer
        found |= {ours + name: hf[theirs + name] for name in ("enorm.weight", "hnorm.weight")}
        found[ours + "eh_proj.weight"] = cut(theirs + "eh_proj.weight")
        found[f"mtp.final_layernorms.{index}.weight"] = hf[theirs + "shared_head.norm.weight"]
    for prefix, layer in blocks.items():
        own = deepseek_layer(hf, layer, tp, rank, experts, split)
        found |= {prefix + name: each for name, each in own.items()}
    return {name: each.contiguous() for name, each in found.items()}


@pytest.fixture
def deepseek(tmp_path, monkeypatch):
    monkeypatch.setattr(mindformers, "HEADS", 4)

    def write(layers=5, q_rank=mindformers.Q_RANK):
        hf = mindformers.weights(layers=layers, q_rank=q_rank)
        settings = {"num_attention_heads": 4, "q_lora_rank": q_rank}
        settings["num_nextn_predict_layers"] = layers - 3
        return hf, mindformers.write(tmp_path / "in", hf, **settings)

    return write


def check_ranks(source, out, sizes, expected):
    """`expected(**position)` is a rank's state. Its file, a load, a save and the way back."""
    dcp_hf.convert(source, out / "files", to="mindspeed", **sizes)
    shares, axes = [], [axis for axis in ("tp", "pp", "ep") if axis in sizes]
    # A live model's names show these.
    told = {k: v for k, v in sizes.items() if k not in ("mtp", "mla_mm_split", "moe_grouped_gemm")}
    for indices in product(*(range(sizes[axis]) for axis in axes)):
        position = {f"{axis}_rank": index for axis, index in zip(axes, indices, strict=True)}
        state, layout = expected(**position), rank_layout("mindspeed", **told, **position)
        file = torch.load(out / "files" / "release" / file_of(sizes, **position), weights_only=True)
        assert_same({key: each for key, each in file.items() if "model" in key}, state)
        blank = {key: nans(each) for key, each in state.items()}
        load(blank, source, HFLoadPlanner(layout=layout))
        assert_same(blank, state)
        shares.append((state, layout))
    save_together([(out / "saved", {"source": source}, shares)])
    dcp_hf.convert(out / "files", out / "back")
    assert_stores(out / "saved", stored(source))
    assert_stores(out / "back", stored(source))


def test_deepseek_with_split_mla_grouped_experts_mtp_and_a_noop_layer(deepseek, tmp_path):
    hf, source = deepseek()

    def expected(tp_rank, pp_rank):
        layers, ends = [{0: 0, 1: 1}, {1: 2}][pp_rank], {"first": not pp_rank, "last": pp_rank}
        share = {"tp": 2, "rank": tp_rank, "experts": [2 * tp_rank, 2 * tp_rank + 1]}
        return {"model": deepseek_chunk(hf, layers, **ends, **share, mtp=True, split=True)}

    sizes = {"tp": 2, "pp": 2, "noop_layers": [2], "mtp": True, "mla_mm_split": True}
    check_ranks(source, tmp_path, sizes | EXTENDED | GEMM, expected)


@pytest.mark.parametrize(
    ("dualpipe", "layers", "last"),
    [
        (False, [[{1: 0}, {0: 1}], [{}, {1: 2}]], (1, 1)),
        (True, [[{1: 0}, {1: 2}], [{}, {0: 1}]], (0, 1)),
    ],
)
def test_slots_are_dealt_to_virtual_stages(deepseek, tmp_path, dualpipe, layers, last):
    hf, source = deepseek(layers=3, q_rank=None)

    def expected(pp_rank):
        return {
            f"model{chunk}": deepseek_chunk(
                hf, own, first=(pp_rank, chunk) == (0, 0), last=(pp_rank, chunk) == last, mtp=False
            )
            for chunk, own in enumerate(layers[pp_rank])
        }

    sizes = {"pp": 2, "vpp": 2, "noop_layers": [0, 2, 3, 5, 6], "dualpipe": dualpipe}
    check_ranks(source, tmp_path, sizes | GEMM, expected)


def test_vision_and_text_have_stages_of_their_own(specimen, tmp_path):
    source = specimen("qwen2_5_vl").path
    hf, config = stored(source), config_of(source)

    def by_group(parts, groups, rank):
        fused = torch.cat([each.unflatten(0, (groups, -1)) for each in parts], 1)
        return fused.flatten(0, 1).chunk(2)[rank]

    def expected(tp_rank, pp_rank):
        (cut, mlp, vocabulary), found = cutter(hf, 2, tp_rank), {}
        for local, layer in enumerate([[], [0], [1, 2, 3]][pp_rank]):
            theirs, ours = f"model.layers.{layer}.", f"text_decoder.decoder.layers.{local}."
            for param in ("weight", "bias"):
                parts = [hf[f"{theirs}self_attn.{each}_proj.{param}"] for each in "qkv"]
                found[f"{ours}self_attention.linear_qkv.{param}"] = by_group(parts, 2, tp_rank)
            found |= mlp(theirs + "mlp", ours + "mlp") | {
                ours + "self_attention.linear_proj.weight": cut(
                    theirs + "self_attn.o_proj.weight", 1
                ),
                ours + "input_layernorm.weight": hf[theirs + "input_layernorm.weight"],
                ours + "pre_mlp_layernorm.weight": hf[theirs + "post_attention_layernorm.weight"],
            }
        if pp_rank < 2:
            theirs, ours = f"visual.blocks.{pp_rank}.", "image_encoder.encoder.blocks.layers.0."
            for param in ("weight", "bias"):
                parts, heads = hf[f"{theirs}attn.qkv.{param}"].chunk(3), config["vision_config"]
                fused = by_group(parts, heads["num_heads"], tp_rank)
                found[f"{ours}self_attention.linear_qkv.{param}"] = fused
                found |= mlp(theirs + "mlp", ours + "mlp", param)
            found |= {
                ours + "self_attention.linear_proj.weight": cut(theirs + "attn.proj.weight", 1),
                ours + "self_attention.linear_proj.bias": hf[theirs + "attn.proj.bias"],
                ours + "input_layernorm.weight": hf[theirs + "norm1.weight"],
                ours + "pre_mlp_layernorm.weight": hf[theirs + "norm2.weight"],
            }
        merger, projector = "visual.merger.", "image_encoder.projector."
        found |= [
            {"image_encoder.encoder.patch_embed.proj.weight": hf["visual.patch_embed.proj.weight"]},
            {
                projector + "layernorm.weight": hf[merger + "ln_q.weight"],
                projector + "encoder.linear_fc1.weight": cut(merger + "mlp.0.weight"),
                projector + "encoder.linear_fc1.bias": cut(merger + "mlp.0.bias"),
                projector + "encoder.linear_fc2.weight": cut(merger + "mlp.2.weight", 1),
                projector + "encoder.linear_fc2.bias": hf[merger + "mlp.2.bias"],
                "text_decoder.embedding.word_embeddings.weight": vocabulary(
                    "model.embed_tokens.weight"
                ),
            },
            {
                "text_decoder.decoder.final_layernorm.weight": hf["model.norm.weight"],
                "text_decoder.output_layer.weight": vocabulary("lm_head.weight"),
            },
        ][pp_rank]
        return {"model": {name: each.contiguous() for name, each in found.items()}}

    sizes = {"tp": 2, "pp": 3, "stage_layers": [0, 1, 3], "tower_layers": [1, 1, 0]}
    check_ranks(source, tmp_path, sizes, expected)


def test_older_names_and_loras_wrappers_are_understood(deepseek, tmp_path):
    (hf, source), layout = deepseek(layers=3), rank_layout("mindspeed")
    state = deepseek_chunk(hf, {0: 0, 1: 1, 2: 2}, first=True, last=True, mtp=False)
    for old, new in {
        r"linear_(q|kv)_up_proj": r"linear_\1b",
        "kv_layernorm": "k_layernorm",
        r"(linear_qkv|linear_fc1)\.": r"\1.base_layer.",
        "^": "module.module.base_model.model.",
    }.items():
        state = {re.sub(old, new, name): each for name, each in state.items()}
    assert_same(filled(state, source, layout)[0], state)
    save(state, tmp_path / "out", HFSavePlanner(layout=layout), source=source)
    assert_stores(tmp_path / "out", hf)

    # A load leaves the factors alone. A save would lose them.
    wrapped = next(name for name in state if "linear_qkv" in name)
    factor = wrapped.replace("base_layer", "lora_A.default")
    state[factor] = torch.ones(2, mindformers.HIDDEN)
    assert (filled(state, source, layout)[0][factor] == 96).all()
    assert factor in refused(state, tmp_path / "lost", HFSavePlanner(layout=layout), source=source)
    with pytest.raises(dcp_hf.Error, match="leave merge_adapter out"):
        HFSavePlanner(layout=layout, merge_adapter=True)


def test_a_model_unlike_its_options_is_refused(deepseek, tmp_path):
    hf, source = deepseek(layers=3)
    state = deepseek_chunk(hf, {0: 0, 1: 1}, first=True, last=False, mtp=False)

    def error(**options):
        layout = rank_layout("mindspeed", pp=2, pp_rank=0, **options)
        return refusal(nans(state), source, HFLoadPlanner(layout=layout))

    assert "decoder.layers.0.input_layernorm" in error(noop_layers=[0])
    assert "model.layers.2." in error(stage_layers=[3, 0])
    assert "linear_proj.weight is (40, 32), not (40, 16)" in error(
        noop_layers=[3], tp=2, tp_rank=0, **SPLIT
    )
    assert "each chunk its own dict" in error(noop_layers=[3], vpp=2)

    flags = ["--to", "mindspeed", "--tp", "2", "--no-moe-tp-extend-ep"]
    assert main(["convert", str(source), str(tmp_path / "two"), *flags]) == 0
    for sizes, cause in (({}, "check tp"), ({"tp": 4} | SPLIT, "has no mp_rank_02")):
        with pytest.raises(dcp_hf.Error, match=cause):
            dcp_hf.convert(
                tmp_path / "two", tmp_path / "out", layout="mindspeed", source=source, **sizes
            )


@pytest.mark.parametrize(
    "recorded",
    [
        {"moe_tp_extend_ep": True},
        {"num_attention_heads": 4},
        {"untie_embeddings_and_output_weights": True},
    ],
)
def test_arguments_that_shapes_do_not_show_are_checked(saved, tmp_path, recorded):
    source, sizes = saved("qwen3_moe", tie_word_embeddings=True).path, {"tp": 2} | SPLIT | GEMM
    dcp_hf.convert(source, tmp_path / "run", to="mindspeed", **sizes)
    file = tmp_path / "run" / "release" / file_of(sizes, 1)
    torch.save(torch.load(file) | {"args": argparse.Namespace(**recorded)}, file)
    with pytest.raises(dcp_hf.Error, match=f"was saved with {next(iter(recorded))}"):
        dcp_hf.convert(
            tmp_path / "run", tmp_path / "out", layout="mindspeed", source=source, **sizes
        )


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("qwen3_moe", {"tp": 2}, "Say whether the model is built with moe_tp_extend_ep"),
        ("qwen3_moe", {"tp": 2, "ep": 4} | EXTENDED, "4 experts cannot be spread over 8"),
        ("llama", {"tp": 4}, "2 KV heads"),
        ("llama", {"ep": 2}, "has no experts"),
        ("llama", {"pp": 3}, "give noop_layers or stage_layers"),
        ("llama", {"noop_layers": [5]}, "distinct slots from 0 to 4"),
        ("llama", {"noop_layers": [1, 1]}, "distinct slots"),
        ("llama", {"noop_layers": "1,2"}, "must be of the type"),
        ("llama", {"vpp": 2}, "needs a pp over 1"),
        ("llama", {"pp": 2, "dualpipe": True}, "give vpp=2"),
        ("llama", {"padded_vocab": 100}, "the vocabulary has 101"),
        ("llama", {"mtp": True}, "no MTP layers"),
        ("llama", {"tower_layers": [1]}, "no vision tower"),
    ],
)
def test_an_impossible_split_is_refused(saved, tmp_path, family, options, cause):
    with pytest.raises(dcp_hf.Error, match=cause):
        dcp_hf.convert(saved(family).path, tmp_path / "out", to="mindspeed", **options)
    assert not (tmp_path / "out").exists()


def test_a_rank_file_may_be_over_4_gib(tmp_path):
    """The large tensor is a hole in a sparse file."""
    large, after = TensorInfo((5, 1 << 28), torch.float32), torch.arange(6.0)
    model = {
        "large": TensorPlaceholder("large", large),
        "after": TensorPlaceholder("after", TensorInfo((6,), after.dtype)),
    }
    with (tmp_path / "rank.pt").open("wb") as file:
        for part in frame_of({"model": model}):
            if part == "large":
                file.seek(5 << 30, 1)
            else:
                file.write(after.numpy().tobytes() if part == "after" else part)

    loaded = torch.load(tmp_path / "rank.pt", mmap=True, weights_only=True)["model"]
    assert loaded["large"].shape == large.shape and torch.equal(loaded["after"], after)
    assert zipfile.ZipFile(tmp_path / "rank.pt").getinfo("archive/data/0").file_size == 5 << 30
    located, _ = locate_models(LocalPath(tmp_path, "rank.pt"), str)
    assert located["model", "after"].storage.position > 5 << 30
