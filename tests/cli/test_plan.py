"""`dcp-hf plan`, against what real megatron-core and FSDP2 ranks then read and write."""

import fsspec
import pytest
import torch
import transformers

import dcp_hf
from dcp_hf.cli import main
from harness import worlds
from tests.support import fp8
from tests.support.commands import run
from tests.support.dtensors import shard_model
from tests.support.loading import load, rewrite
from tests.support.mtp import with_mtp
from tests.support.saving import files_of, save

EXPERTS = {"tp": 2, "dp": 2, "ep": 2, "etp": 2}


def flags(sizes):
    return [each for name, size in sizes.items() for each in (f"--{name}".replace("_", "-"), size)]


def both_ways(state, source, options):
    return [load(state, source, storage_options=options, share=share) for share in (False, True)]


def really(jobs):
    from harness import cpu_megatron

    results = []
    for path, source, options, sizes, out in jobs:
        sizes = dict(sizes)
        config = {"mtp_num_layers": sizes.pop("mtp_layers", None)}
        # With a cast, the reads are those of a GPU's parameters.
        wide = cpu_megatron.Parallel(**sizes, config=config | {"params_dtype": torch.float16})
        chunks = cpu_megatron.build(path, wide)
        loaded = both_ways(dcp_hf.megatron.state_dict(chunks), source, options)
        chunks = cpu_megatron.build(path, cpu_megatron.Parallel(**sizes, config=config))
        load(state := dcp_hf.megatron.state_dict(chunks), path)
        memory = sum(tensor.nbytes for tensor in cpu_megatron.weights(chunks).values())
        results.append((loaded, memory, save(state, out, source=path, max_shard_size="40KB")))
    return results


def really_with_fsdp(jobs):
    results = []
    for path, source, options, sizes, out in jobs:
        config = transformers.AutoConfig.from_pretrained(path)
        vars(config).pop("quantization_config", None)
        mesh = {"dp": sizes.get("dp", 4) // sizes["fsdp"], "fsdp": sizes["fsdp"]}
        wide, model = (
            shard_model(transformers.AutoModelForCausalLM.from_config(config).to(dtype), mesh)
            for dtype in (torch.float16, torch.float32)
        )
        loaded = both_ways(wide.state_dict(), source, options)
        load(state := model.state_dict(), path)
        memory = sum(parameter.to_local().nbytes for parameter in model.parameters())
        memory += sum(buffer.nbytes for name, buffer in model.named_buffers() if name in state)
        results.append((loaded, memory, save(state, out, source=path, max_shard_size="40KB")))
    return results


@pytest.mark.parametrize("place", ["moto"], indirect=True)
def test_it_tells_what_each_rank_then_does(saved, specimen, place, tmp_path, monkeypatch):
    quantized, _ = fp8.quantized_and_plain(
        saved("qwen3_moe").path, tmp_path, (8, 8), dtype="float32"
    )
    for name, content in files_of(quantized).items():
        place.put(name, content)
    monkeypatch.setitem(fsspec.config.conf, place.scheme, place.options)

    def predicting(family):
        return with_mtp(family, specimen(family), tmp_path / family)[0]

    cases = [
        (saved("qwen2", tie_word_embeddings=True).path, {"tp": 2, "pp": 2}),
        (saved("llama").path, {"tp": 4}),
        # The local layer spec would cut its down-projections under TP.
        (saved("deepseek_v3").path, {"pp": 2, "dp": 2, "ep": 2}),
        (specimen("qwen3_next").path, {"tp": 2, "dp": 2, "ep": 4, "etp": 1}),
        (specimen("gpt_oss").path, {"tp": 2, "pp": 2, "ep": 2, "etp": 1}),
        (quantized, EXPERTS),
        (saved("qwen2", tie_word_embeddings=True).path, {"tp": 2, "pp": 2, "vpp": 2}),
        (predicting("glm4_moe"), {"tp": 2, "pp": 2, "vpp": 2, "ep": 2, "mtp_layers": 1, "etp": 1}),
        (predicting("qwen3_next"), {"pp": 4, "mtp_layers": 1}),
    ]
    jobs = [(path, path, None, sizes, tmp_path / str(n)) for n, (path, sizes) in enumerate(cases)]
    jobs.append((quantized, place.url, place.options, EXPERTS, tmp_path / "last"))

    assert_planned(jobs, worlds.run(4, really, jobs))


@pytest.mark.parametrize("place", ["moto"], indirect=True)
def test_it_tells_what_each_rank_of_fsdp2_then_does(saved, place, tmp_path, monkeypatch):
    quantized, _ = fp8.quantized_and_plain(
        saved("qwen3_moe").path, tmp_path, (8, 8), dtype="float32"
    )
    for name, content in files_of(quantized).items():
        place.put(name, content)
    monkeypatch.setitem(fsspec.config.conf, place.scheme, place.options)
    cases = [
        (saved("qwen2", tie_word_embeddings=True).path, {"fsdp": 4}),
        # Its routers have buffers, and two of the ranks get no expert.
        (saved("deepseek_v3", n_routed_experts=2, n_group=1, topk_group=1).path, {"fsdp": 4}),
        (saved("qwen3_moe").path, {"fsdp": 2, "dp": 4}),
    ]
    jobs = [(path, path, None, sizes, tmp_path / str(n)) for n, (path, sizes) in enumerate(cases)]
    jobs.append((quantized, place.url, place.options, {"fsdp": 4}, tmp_path / "last"))

    assert_planned(jobs, worlds.run(4, really_with_fsdp, jobs))


def assert_planned(jobs, ranks):
    for (_, source, options, sizes, out), *results in zip(jobs, *ranks, strict=True):
        status, found, text = run(
            "plan", source, *flags(sizes), "--save", "--max-shard-size", "40KB"
        )
        assert status == 0 and "No tensor is missing or unused." in text
        assert found["store"] == ("s3" if options else "disk")
        for planned, ((loaded, shared), memory, _) in zip(found["ranks"], results, strict=True):
            assert planned["bytes_needed"] == loaded.bytes_needed, source
            assert planned["bytes_moved"] == loaded.bytes_moved, source
            assert planned["requests"] == loaded.requests, source
            assert planned["memory"] == memory, source
            for figure in ("bytes_moved", "bytes_received", "requests"):
                assert planned[f"shared_{figure}"] == getattr(shared, figure), (source, figure)
        assert "share=True" in text
        if not options:
            assert found["save"]["files"] == [
                f.stat().st_size for f in sorted(out.glob("*.safetensors"))
            ], sizes
            assert found["save"]["written"] == [saved.bytes_moved for *_, saved in results]


def test_rows_that_hosts_share_are_staged(saved):
    arguments = "plan", saved("llama").path, "--tp", 2, "--save"
    assert run(*arguments)[1]["save"]["staged"] == 0
    # Half of o_proj and of down_proj, in each of four layers.
    assert run(*arguments, "--ranks-per-host", 1)[1]["save"]["staged"] == 4 * 2 * 32 * (32 + 48)


def test_missing_and_unused_tensors_are_findings(saved, tmp_path):
    lost, extra = "model.layers.2.mlp.up_proj.weight", "value_head.\x1b[31mweight"

    def edit(tensors):
        tensors[extra] = tensors.pop(lost)
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(2)

    status, found, text = run(
        "plan", rewrite(saved("llama").path, tmp_path, edit), "--pp", 2, "--save"
    )
    assert (status, found["missing"], found["unused"]) == (1, [lost], [extra])
    assert len(found["optional"]) == 1 and found["save"] is None and lost in text


def test_it_names_the_weights_whose_fp8_blocks_are_cut(saved, tmp_path):
    quantized, _ = fp8.quantized_and_plain(
        saved("llama", num_hidden_layers=1).path, tmp_path, (16, 16)
    )
    assert run("plan", quantized)[1]["cut_blocks"] == []
    # Of 32 query rows each rank has 16; of 8 key rows, 4; and of the MLP's 48, 24.
    modules = ["mlp.down", "mlp.gate", "mlp.up", "self_attn.k", "self_attn.v"]
    cut = run("plan", quantized, "--tp", 2)[1]["cut_blocks"]
    assert cut == [f"model.layers.0.{each}_proj.weight" for each in modules]


def test_virtual_stages_go_round_the_ranks(saved):
    def memory(*arguments):
        ranks = run("plan", saved("llama").path, "--pp", 2, *arguments)[1]["ranks"]
        return [rank["memory"] for rank in ranks]

    assert memory("--vpp", 2, "--stage-layers", 1, 1, 2, 0) == memory("--stage-layers", 3, 1)


def test_mtp_layers_that_the_checkpoint_lacks_are_missing(specimen):
    status, found, _ = run("plan", specimen("glm4_moe").path, "--mtp-layers", 1)
    assert status == 1 and "model.layers.4.eh_proj.weight" in found["missing"]


def test_many_ranks_share_the_rows_of_the_chart(saved):
    _, found, text = run("plan", saved("qwen3_moe").path, "--pp", 3, "--ep", 4, "--dp", 64)
    assert found["stage_layers"] == [1, 2, 1] and len(found["ranks"]) == 192
    bars = {line.split()[0]: line.count("#") for line in text.splitlines() if line[:1].isdigit()}
    assert len(bars) == 32 and max(bars.values()) == 30 and bars["0-5"] == bars["186-191"]


@pytest.mark.parametrize(
    ("family", "settings", "arguments", "cause"),
    [
        ("llama", {}, "--tp 3", "8 attention heads"),
        ("llama", {}, "--ep 2", "no experts"),
        ("llama", {}, "--tp 0", "from 1 to"),
        ("llama", {}, "--pp 2 --stage-layers 1 1", "4 in all"),
        ("llama", {}, "--pp 60000 --dp 60000", "over the limit"),
        ("llama", {}, "--max-shard-size big", "must be a size"),
        ("llama", {"num_hidden_layers": 10**15}, "", "limit of 2,000"),
        ("llama", {"intermediate_size": 40}, "", "config.json"),
        ("llama", {"model_type": "unheard"}, "", "unheard"),
        ("qwen3_moe", {}, "--ep 4 --dp 2", "multiple of --etp * --ep"),
        ("llama", {"model_type": None}, "", "needs a whole model"),
        ("llama", {}, "--pp 100", "cannot fill 100 stages"),
        ("qwen3_moe", {}, "--ep 65536 --etp 65536", "choose another --ep"),
        ("llama", {}, "--vpp 2", "need a pipeline"),
        ("llama", {}, "--pp 2 --vpp 4", "cannot fill 8 stages"),
        ("llama", {}, "--pp 2 --vpp 2 --stage-layers 2 2", "each of 4 stages"),
        ("llama", {}, "--mtp-layers -1", "from 0 to 4"),
        ("llama", {}, "--fsdp 0", "from 1 to"),
        ("llama", {}, "--fsdp 2 --tp 2", "leave out --tp"),
        ("llama", {}, "--fsdp 2 --dp 3", "multiple of --fsdp"),
        ("llama", {"model_type": None}, "--fsdp 2", "needs a whole model"),
        ("llama", {"model_type": "unheard", "architectures": []}, "--fsdp 2", "needs transformers"),
        ("qwen3_moe", {}, "--etp 8", "choose another --etp"),
    ],
)
def test_a_job_that_cannot_be_is_misuse(
    saved, tmp_path, capsys, family, settings, arguments, cause
):
    path = rewrite(saved(family).path, tmp_path, **settings)
    assert main(["plan", str(path), *arguments.split()]) == 2
    assert cause in capsys.readouterr().err
