"""vLLM's layout, against tensors that are cut here with torch. conformance/ has the real vLLM."""

import pickle
import re
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

import dcp_hf
from dcp_hf import HFLoadPlanner, HFSavePlanner, rank_layout
from tests.support import fp8
from tests.support.loading import assert_same, load, refusal, rewrite, stored
from tests.support.ranks import config_of, filled, save_together
from tests.support.saving import assert_stores, raw, refused, save

COLUMNS = "q_proj|k_proj|v_proj|gate_proj|up_proj|q_b_proj|kv_b_proj|mlp.0"
FUSED = {
    "q_proj": ("qkv_proj", "k_proj", "v_proj"),
    "gate_proj": ("gate_up_proj", "up_proj"),
    "q_a_proj": ("fused_qkv_a_proj", "kv_a_proj_with_mqa"),
}
ROUTED = "mlp.experts.routed_experts."


def cut(name, tensor, config, tp, rank):
    """A rank's part of a stored tensor, or of its scales."""
    if name.endswith("_scale"):
        return tensor.reshape(1).float()
    tensor = tensor.float() if name.endswith(("_scale_inv", "correction_bias")) else tensor
    if name.endswith(("embed_tokens.weight", "lm_head.weight")):
        padding = tensor.new_zeros(-len(tensor) % 64, tensor.shape[1])
        return torch.cat([tensor, padding]).chunk(tp)[rank]
    if re.search(r"\.[kv]_proj\.", name) and tp > (heads := config["num_key_value_heads"]):
        return tensor.chunk(heads)[rank // (tp // heads)]
    if ".attn.qkv." in name:
        return torch.cat([third.chunk(tp)[rank] for third in tensor.chunk(3)])
    if re.search(rf"\.({COLUMNS})\.", name):
        return tensor.chunk(tp)[rank]
    if re.search(r"\.(o_proj|down_proj|attn.proj|mlp.2)\.weight", name):
        return tensor.chunk(tp, 1)[rank]
    return tensor


def expected(folder, layers=None, *, tp=1, tp_rank=0, experts=None, first=True, last=True, **more):
    """The rank's parameters. `experts` are its whole ones; without, it has a part of each."""
    tensors, config, parts = stored(folder), config_of(folder), {}
    if config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    for name, tensor in tensors.items():
        layer, expert = (re.search(rf"{each}\.(\d+)\.", name) for each in ("layers", "experts"))
        if (
            (layer and int(layer[1]) not in (layers or range(config["num_hidden_layers"])))
            or (expert and experts and int(expert[1]) not in experts)
            or (name in ("lm_head.weight", "model.norm.weight") and not last)
            or (name.startswith("visual.") and not first)
            or ("embed_tokens" in name and not (first or (last and config["tie_word_embeddings"])))
        ):
            continue
        whole = (expert and experts) or any(word in name for word in more.get("whole", ()))
        share = more.get("expert_share", (tp, tp_rank)) if expert else (tp, tp_rank)
        parts[name] = cut(name, tensor, config, *((1, 0) if whole else share))
    for name, (lead, (fused, *others)) in product(list(parts), FUSED.items()):
        names = [name.replace(f".{lead}.", f".{each}.") for each in (lead, *others)]
        if f".{lead}." in name and names[1] in parts:
            parts[name.replace(lead, fused)] = torch.cat([parts.pop(each) for each in names])
    stacks = {}
    for name in list(parts):
        if found := re.fullmatch(r"(.*)mlp\.experts\.(\d+)\.(\w+)\.(\w+)", name):
            key = f"{found[1]}{ROUTED}{'w2' if found[3] == 'down_proj' else 'w13'}_{found[4]}"
            stacks.setdefault(key, {})[int(found[2])] = parts.pop(name)
    for name, each in stacks.items():
        parts[name] = torch.stack([each[number] for number in sorted(each)])
        if name.endswith(("input_scale", "w2_weight_scale")):
            parts[name] = parts[name][:, 0]
    top = "language_model." if "vision_config" in config else ""
    return {n if n.startswith("visual") else top + n: t.contiguous() for n, t in parts.items()}


def in_files(folder, stem):
    """A rank's weights, under the names of the parameters."""
    found = {}
    for file in folder.glob(f"{stem}-part-*.safetensors"):
        for name, tensor in load_file(file).items():
            name = name.replace("experts._shared_experts._layer", "shared_experts")
            name = name.replace("experts.gate.", "gate.").replace("mla_attn.", "")
            if not re.search(r"attn\._?(q|k|v|prob)_scale", name):
                found[name] = tensor
    return found


def assert_bits(found, wanted):
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert fp8.same_bits(found[name], tensor), name


def check_ranks(source, out, stages, tp, experts=None, **options):
    """Each rank's files and an in-place load, and then the way back."""
    sizes = {"tp": tp, "pp": len(stages), "ep": tp if experts else 1, **options}
    report = dcp_hf.convert(source, out, to="vllm", max_shard_size="30KB", **sizes)
    assert not report.inexact
    for (stage, layers), rank in product(enumerate(stages), range(tp)):
        ends = {"first": stage == 0, "last": stage == len(stages) - 1}
        whole = ["visual"] if options.get("whole_tower") else []
        own = experts and experts[rank]
        wanted = expected(source, layers, tp=tp, tp_rank=rank, experts=own, whole=whole, **ends)
        layout = rank_layout("vllm", tp_rank=rank, pp_rank=stage, **sizes)
        state, report = filled(wanted, source, pickle.loads(pickle.dumps(layout)))
        assert_bits(state, wanted)
        assert not report.inexact
        if config_of(source)["tie_word_embeddings"] and ends["last"]:
            wanted = {name: each for name, each in wanted.items() if "embed_tokens" not in name}
        stem = f"model-pp-{stage}-tp-{rank}" if stages[1:] else f"model-rank-{rank}"
        assert_bits(in_files(out, stem), wanted)
    dcp_hf.convert(out, out.with_name("back"))
    assert_stores(out.with_name("back"), stored(source))


HALVES = [range(2), range(2, 4)]


@pytest.mark.parametrize(
    ("family", "settings", "stages", "tp", "experts"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, [range(4)], 4, None),
        ("qwen2", {"tie_word_embeddings": True}, [[0], [1, 2], [3]], 2, None),
        ("qwen3", {}, [range(4)], 1, None),
        ("qwen3_moe", {}, HALVES, 2, None),
        ("qwen3_moe", {"num_experts": 6}, [range(4)], 4, [[0, 1], [2, 3], [4], [5]]),
        ("deepseek_v3", {}, HALVES, 2, [range(4), range(4, 8)]),
        ("deepseek_v3", {"q_lora_rank": None}, [range(4)], 2, None),
    ],
)
def test_each_rank_gets_its_fused_tensors(saved, tmp_path, family, settings, stages, tp, experts):
    check_ranks(saved(family, **settings).path, tmp_path / "out", stages, tp, experts)


@pytest.mark.parametrize(
    ("family", "options"),
    [("deepseek_v2", {}), ("qwen2_5_vl", {}), ("qwen2_5_vl", {"whole_tower": True})],
)
def test_stages_can_be_given_their_layers(specimen, tmp_path, family, options):
    source = specimen(family).path
    layers = config_of(source)["num_hidden_layers"]
    stages = [range(1), range(1, layers)]
    check_ranks(source, tmp_path / "out", stages, 2, stage_layers=[1, layers - 1], **options)


def test_data_parallel_ranks_share_the_experts(saved):
    source = saved("deepseek_v3").path
    place = {"tp": 2, "tp_rank": 0, "dp": 2, "dp_rank": 1}
    for ep, own in (
        (1, {"expert_share": (4, 2)}),
        (4, {"experts": [4, 5], "whole": ["shared_experts"]}),
    ):
        wanted = expected(source, tp=2, **own)
        assert_bits(filled(wanted, source, rank_layout("vllm", ep=ep, **place))[0], wanted)


def test_aliases_older_names_and_buffers_are_understood(saved, tmp_path):
    source = saved("deepseek_v3").path
    wanted = expected(source)
    state = {n.replace("routed_experts.", ""): torch.zeros_like(t) for n, t in wanted.items()}
    own, block, down = list(state.values()), "model.layers.1.", "down_proj.weight"
    for alias, name in {
        "self_attn.mla_attn.mla_attn.kv_b_proj.weight": "self_attn.kv_b_proj.weight",
        "mlp.experts.gate.weight": "mlp.gate.weight",
        "mlp.experts.router.e_score_correction_bias": "mlp.gate.e_score_correction_bias",
        "mlp.experts._shared_experts._layer." + down: "mlp.shared_experts." + down,
    }.items():
        state[block + alias] = state[block + name]
    buffer = state[block + "self_attn.mla_attn.mla_attn._k_scale"] = torch.tensor(0.5)
    load({"model": state}, source, HFLoadPlanner(layout=rank_layout("vllm")))
    assert_same(zip(wanted, own, strict=True), wanted)
    assert buffer == 0.5
    save(state, tmp_path / "out", HFSavePlanner(layout=rank_layout("vllm")), source=source)
    assert_stores(tmp_path / "out", stored(source))


def test_a_tied_model_refuses_a_checkpoint_whose_head_differs(saved, tmp_path):
    source = rewrite(saved("llama").path, tmp_path / "tied", tie_word_embeddings=True)
    state = {name: each for name, each in expected(source).items() if name != "lm_head.weight"}
    assert "ties weights that differ" in refusal(
        state, source, HFLoadPlanner(layout=rank_layout("vllm"))
    )


def per_tensor(source, folder):
    generator = torch.Generator().manual_seed(0)

    def encode(tensors):
        for name in [name for name in tensors if name.endswith(fp8.LINEAR)]:
            tensors[name], scale = fp8.quantize(tensors[name], tensors[name].shape)
            tensors[name + "_scale"] = scale.reshape(())
            tensors[name.removesuffix("weight") + "input_scale"] = torch.rand(
                (), generator=generator
            )

    scheme = {"quant_method": "fp8", "activation_scheme": "static"}
    return rewrite(source, folder, encode, quantization_config=scheme)


@pytest.fixture(scope="module")
def blocked(saved, tmp_path_factory):
    """kv_a_proj_with_mqa has 18 rows, and so ends in part of a block."""
    sizes = {"moe_intermediate_size": 16, "qk_rope_head_dim": 2, "num_hidden_layers": 2}
    return fp8.quantized_and_plain(
        saved("deepseek_v3", **sizes).path, tmp_path_factory.mktemp("fp8"), (4, 4)
    )


def test_fp8_blocks_are_kept_bit_for_bit(blocked, tmp_path):
    check_ranks(blocked[0], tmp_path / "out", [[0], [1]], 2)


def test_fp8_with_a_scale_for_each_tensor_is_kept_bit_for_bit(saved, tmp_path):
    source = per_tensor(saved("qwen3_moe", num_hidden_layers=1).path, tmp_path / "fp8")
    check_ranks(source, tmp_path / "out", [[0]], 4)


def test_the_kv_caches_scales_are_kept(saved, tmp_path):
    plain, name = saved("qwen3_moe", num_hidden_layers=1).path, "model.layers.0.self_attn."
    source = per_tensor(plain, tmp_path / "fp8")
    extra = {name + "k_proj.k_scale": torch.tensor(0.3)}
    source = rewrite(source, tmp_path / "kv", lambda tensors: tensors.update(extra))
    dcp_hf.convert(source, tmp_path / "out", to="vllm")
    written = load_file(tmp_path / "out" / "model-rank-0-part-0.safetensors")
    state = {key: torch.full_like(each.float(), -1).to(each.dtype) for key, each in written.items()}
    load(state, source, HFLoadPlanner(layout=rank_layout("vllm")))
    for tensors in (written, state):
        assert (tensors[name + "attn.k_scale"], tensors[name + "attn.v_scale"]) == (0.3, -1)
    extra = {name + "kv_scale": torch.tensor(0.3)}
    source = rewrite(source, tmp_path / "odd", lambda tensors: tensors.update(extra))
    with pytest.raises(dcp_hf.Error, match=r"(?s)no place.*kv_scale"):
        dcp_hf.convert(source, tmp_path / "lost", to="vllm")


def test_a_split_that_cuts_a_block_needs_a_dtype(saved, tmp_path):
    quantized, plain = fp8.quantized_and_plain(
        saved("qwen3_moe", num_hidden_layers=1).path, tmp_path, (4, 4)
    )
    with pytest.raises(dcp_hf.Error, match=r"experts\.0\.gate_proj.* cut its FP8 blocks"):
        dcp_hf.convert(quantized, tmp_path / "out", to="vllm", tp=2)
    assert not (tmp_path / "out").exists()
    dcp_hf.convert(quantized, tmp_path / "out", to="vllm", tp=2, dtype="float32")
    assert_bits(in_files(tmp_path / "out", "model-rank-1"), expected(plain, tp=2, tp_rank=1))
    assert "quantization_config" not in config_of(tmp_path / "out")


def test_ranks_quantize_a_shared_matrix_with_one_scale(saved, tmp_path):
    plain = saved("qwen3_moe", num_hidden_layers=1).path
    wanted = expected(per_tensor(plain, tmp_path / "fp8"), tp=2, tp_rank=1)
    wanted = {name: each for name, each in wanted.items() if "input_scale" not in name}
    state, report = filled(wanted, plain, rank_layout("vllm", tp=2, tp_rank=1))
    assert_bits(state, wanted)
    assert "model.layers.0.self_attn.k_proj.weight" in report.inexact


def test_fp8_that_vllm_has_transposed_is_refused(saved, tmp_path):
    source = per_tensor(saved("llama", num_hidden_layers=1).path, tmp_path / "fp8")
    state, square = expected(source), "model.layers.0.self_attn.o_proj.weight"
    state[square] = state[square].t()
    message = refusal(state, source, HFLoadPlanner(layout=rank_layout("vllm")))
    assert "process_weights_after_loading" in message


def test_ranks_save_the_checkpoint_that_they_were_cut_from(saved, specimen, blocked, tmp_path):
    tied, seeing = saved("qwen2", tie_word_embeddings=True).path, specimen("qwen2_5_vl").path
    moe, cases = saved("deepseek_v3").path, []
    scaled = per_tensor(saved("qwen3_moe", num_hidden_layers=1).path, tmp_path / "fp8")
    sources = [(moe, 2, 2), (tied, 2, 1), (seeing, 2, 1), (blocked[0], 2, 1), (scaled, 1, 1)]
    for at, (source, pp, ep) in enumerate(sources):
        tp, shares = 4 // pp, []
        layers = torch.arange(config_of(source)["num_hidden_layers"]).chunk(pp)
        for stage, rank in product(range(pp), range(tp)):
            own = {"experts": range(4 * rank, 4 * rank + 4) if ep > 1 else None}
            own |= {"first": stage == 0, "last": stage == pp - 1}
            state = expected(source, layers[stage].tolist(), tp=tp, tp_rank=rank, **own)
            sizes = {"tp": tp, "pp": pp, "ep": ep, "stage_layers": list(map(len, layers))}
            shares.append((state, rank_layout("vllm", tp_rank=rank, pp_rank=stage, **sizes)))
        cases.append((tmp_path / str(at), {"source": source}, shares))
    cases.append((tmp_path / "sourceless", {"config": config_of(moe)}, cases[0][2]))
    save_together(cases)
    for (folder, _, _), (source, _, _) in zip(cases, [*sources, sources[0]], strict=True):
        assert_stores(folder, stored(source))


def test_files_that_vllm_split_are_converted_back(saved, tmp_path):
    source = saved("llama").path
    (tmp_path / "theirs").mkdir()
    for rank in range(2):
        tensors = list(expected(source, tp=2, tp_rank=rank).items())
        for part in range(3):
            file = tmp_path / "theirs" / f"model-rank-{rank}-part-{part}.safetensors"
            save_file(dict(tensors[part::3]), file)
    dcp_hf.convert(tmp_path / "theirs", tmp_path / "back", layout="vllm", source=source, tp=2)
    assert_stores(tmp_path / "back", stored(source))


@pytest.mark.parametrize(
    ("family", "settings", "options", "message"),
    [
        ("mistral", {}, {}, "is for llama, "),
        ("llama", {}, {"tp": 3}, "8 attention heads"),
        ("llama", {"num_attention_heads": 8, "intermediate_size": 50}, {"tp": 4}, "gate_proj"),
        ("llama", {}, {"pp": 5}, "cannot fill 5 stages"),
        ("llama", {}, {"pp": 2, "stage_layers": [1, 2]}, "4 in all"),
        ("llama", {}, {"tp": 2, "ep": 2}, "no experts"),
        ("qwen3_moe", {}, {"tp": 4, "ep": 2}, "must be 4 or 1"),
        ("qwen3_moe", {}, {"dp": 2}, "has no dp"),
        ("qwen3", {"attention_bias": True}, {}, "gives o a bias"),
        ("deepseek_v3", {"rope_interleave": False}, {}, "rope_interleave"),
    ],
)
def test_what_vllm_cannot_hold_is_refused(saved, tmp_path, family, settings, options, message):
    with pytest.raises(dcp_hf.Error, match=message):
        dcp_hf.convert(saved(family, **settings).path, tmp_path / "out", to="vllm", **options)
    assert not (tmp_path / "out").exists()


def test_a_model_unlike_its_layout_is_refused_untouched(saved, tmp_path):
    source, layout = saved("llama").path, rank_layout("vllm")
    halves = {name: torch.zeros_like(each) for name, each in expected(source, tp=2).items()}
    assert "Give the sizes" in refusal(halves, source, HFLoadPlanner(layout=layout))
    state = {name: torch.zeros_like(each) for name, each in expected(source).items()}
    fewer = {name: each for name, each in state.items() if "layers.2.mlp.down" not in name}
    for no_dist in (False, True):
        planner = HFLoadPlanner(layout=layout)
        assert "layers.2.mlp.down_proj" in refusal(fewer, source, planner, no_dist=no_dist)
    more = state | {"score.weight": torch.zeros(2, 32)}
    assert "score.weight" in refusal(more, source, HFLoadPlanner(layout=layout))
    assert "score.weight" in refused(more, tmp_path, HFSavePlanner(layout=layout), source=source)
    assert not any(any(raw(each)) for each in (*halves.values(), *state.values()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tp": 2, "tp_rank": 2}, "from 0 to 1"),
        ({"dp": 2}, "dp_rank must be"),
        ({"ep_rank": 0}, "has no ep_rank"),
        ({"tp": 0}, "from 1 to 65,536"),
    ],
)
def test_a_rank_that_cannot_be_is_refused(arguments, message):
    with pytest.raises(dcp_hf.Error, match=message):
        rank_layout("vllm", **arguments)


def test_the_name_alone_needs_a_vllm_worker():
    with pytest.raises(dcp_hf.Error, match="rank_layout"):
        HFLoadPlanner(layout="vllm")
