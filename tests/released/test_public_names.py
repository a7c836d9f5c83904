"""Every name, argument, default and flag that a manual has shown still exists.

Add to these lists when the manual shows something new. Never take an entry out.
"""

import importlib
import inspect
import json
import pkgutil
import re
import tomllib
from functools import reduce
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import AsyncStager

import dcp_hf
from dcp_hf import extend
from tests.released import names
from tests.released.cases import INPUTS, RELEASES, assert_same, stored

# The arguments of each callable. `...` stands for a default that is not part of the promise.
SIGNATURES = {
    "HFReader": """path, *, source=None, config=None, verify=True, storage_options=None,
        revision=None, memory_budget="256MiB", progress=None""",
    "HFWriter": """path, *, source=None, config=None, max_shard_size="5GB", dtype=None,
        quantize=None, overwrite=False, storage_options=None, memory_budget="256MiB",
        progress=None""",
    "HFWriter.close": "self",
    "HFLoadPlanner": """*, model=None, allow_missing=(), allow_unused=(), rename=None, layout=None,
        adapter=None""",
    "HFSavePlanner": """*, model=None, carry=(), drop=(), rename=None, layout=None, adapter=None,
        merge_adapter=False""",
    "convert": """src, dst, *, to="hf", layout=None, source=None, dtype=None, quantize=None,
        max_shard_size="5GB", overwrite=False, storage_options=None, memory_budget="256MiB",
        progress=None, **options""",
    "rank_layout": "name, *, tp=1, tp_rank=0, pp=1, pp_rank=0, ep=1, ep_rank=None, **options",
    "export_weights": """state, *, source=None, config=None, planner=None, dtype=None,
        quantize=None, rank=None, bucket_size="256MiB", group=None""",
    "Resharder": """*, send=None, receive=None, source=None, config=None, save_planner=None,
        load_planner=None, group=None, memory_budget='256MiB'""",
    "Resharder.sync": "self, *, send=None, receive=None",
    "megatron.state_dict": "model",
    "megatron.config": "path, *, strict=True, **options",
    "extend.family": "model_type",
    "extend.register_family": "family",
    "extend.register_layout": "name, layout",
    "extend.concat": "parts, dim",
    "extend.stack": "parts, dim",
    "extend.setting": "*keys, default=None, least=1, within=None",
    "extend.fused": "name, roles, widths, *, groups=..., columns=..., **options",
    "extend.Weight": """name, shape, take=None, stacked=False, transposed=False, either=False,
        otherwise=None""",
    "extend.Family": """name, stem, generator=None, sizes=..., roles=..., defaults=...,
        constants=..., prefixes=..., towers=..., tied_by_text=False, irregular=False,
        mtp_block="{base}layers.{beyond}.", norms=("attention_norm", "mlp_norm"), attention=...,
        beside_experts=..., routed=..., windowed=..., rotated=..., biased=..., centred=...,
        optional=(), fp32=()""",
    "extend.Family.derive": "self, name, stem, **changes",
    "extend.Checkpoint.tensor": "self, role, layer=None, expert=None, *, bias=False",
    "extend.Checkpoint.stored": "self, name",
    "extend.Expr.narrow": "self, dim, start, length",
    "extend.Expr.select": "self, dim, index",
    "extend.Expr.unflatten": "self, dim, sizes",
    "extend.Expr.flatten": "self, first, last",
    "extend.Expr.reshape": "self, shape",
    "extend.Expr.permute": "self, order",
    "extend.Expr.transpose": "self, first, second",
    "extend.Expr.unsqueeze": "self, dim",
    "extend.Expr.padded": "self, rows",
}
REPORT = "bytes_needed bytes_moved bytes_staged requests seconds missing unused inexact carried"
# Each layout's options with their defaults, and an input that the layout takes.
LAYOUTS = {
    "megatron": (
        "llama",
        {"transformer_impl": "transformer_engine", "non_homogeneous_layers": False}
        | {"norms": None, "indexer_rope": None},
    ),
    "vllm": ("llama", {"tp": 1, "pp": 1, "ep": 1, "stage_layers": [], "whole_tower": False}),
    "mindspeed": (
        "llama",
        dict.fromkeys(["tp", "pp", "vpp", "ep"], 1)
        | {"stage_layers": [], "tower_layers": [], "noop_layers": []}
        | dict.fromkeys(["dualpipe", "moe_grouped_gemm", "mla_mm_split", "mtp"], False)
        | {"moe_tp_extend_ep": None, "padded_vocab": None},
    ),
    "trtllm": (
        "llama",
        {"tp": 1, "pp": 1, "cp": 1, "share_embedding": False, "exclude": []}
        | dict.fromkeys(["ep", "etp", "split_embedding", "weight_only", "kv_cache"]),
    ),
    "mindformers": ("deepseek_v3", {"variant": "grouped", "ckpt": False}),
}
# The values of the options that take one of a few.
CHOICES = {
    "megatron": {
        "transformer_impl": ["transformer_engine", "local"],
        "norms": ["plain", "zero-centred"],
        "indexer_rope": ["last", "first", "first-interleaved"],
    },
    "trtllm": {
        "split_embedding": ["vocab", "hidden"],
        "weight_only": ["int8", "int4"],
        "kv_cache": ["fp8", "float"],
    },
    "mindformers": {"variant": ["grouped", "ungrouped", "inference"]},
}
# The flags of each command, and the choices of those that have any. convert also has the layouts'.
FLAGS = {
    "inspect": "--revision --json",
    "plan": """--tp --pp --ep --etp --dp --stage-layers --save --store disk s3 --ranks-per-host
        --max-shard-size --memory-budget --revision --json""",
    "convert": """--to hf megatron vllm mindspeed trtllm mindformers --from --source --dtype bf16
        fp16 fp32 --quantize fp8 fp8-channel mxfp4 --max-shard-size --memory-budget --overwrite
        --no-verify --revision --json""",
    "verify": "--revision --json",
    "diff": "--revision --json",
}


def test_there_is_a_release_to_compare_with():
    assert RELEASES


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_callable_takes_its_arguments_in_their_places_and_with_their_defaults(name):
    promised = inspect.signature(eval(f"(lambda {SIGNATURES[name]}: None)")).parameters
    found = inspect.signature(reduce(getattr, name.split("."), dcp_hf)).parameters
    for position, each in enumerate(promised.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            assert each.kind in [other.kind for other in found.values()], each
            continue
        assert found[each.name].kind in (each.kind, each.POSITIONAL_OR_KEYWORD), each
        if each.kind == each.POSITIONAL_OR_KEYWORD:
            assert list(found).index(each.name) == position, each
        if each.default is ...:
            assert found[each.name].default is not each.empty, each
        elif each.default is not each.empty:
            assert found[each.name].default == each.default, each
    added = [each for each in found.values() if each.name not in promised]
    optional = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    assert [
        each for each in added if each.default is each.empty and each.kind not in optional
    ] == []


def test_the_public_modules_import_and_export_their_names():
    for name in [*SIGNATURES, "Error", "Report"]:
        module, _, rest = name.partition(".")
        assert module in dcp_hf.__all__
        if module in ("extend", "megatron"):
            assert rest.partition(".")[0] in importlib.import_module(f"dcp_hf.{module}").__all__
    assert issubclass(dcp_hf.Error, Exception)
    assert isinstance(dcp_hf.HFWriter("out"), AsyncStager)


def test_the_distribution_has_its_version_command_and_extras():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = {"azure", "gcs", "hub", "megatron", "s3", "transformers"}
    assert project["optional-dependencies"].keys() >= extras
    assert callable(pkgutil.resolve_name(project["scripts"]["dcp-hf"]))
    assert names.command("--version") == (0, f"{dcp_hf.__version__}\n")


def test_a_load_a_save_and_a_sync_each_give_a_report(tmp_path):
    source = INPUTS / "llama"
    state, reader = stored(source), dcp_hf.HFReader(source)
    writer = dcp_hf.HFWriter(tmp_path, source=source)
    dcp.load(state, storage_reader=reader)
    saved = dcp.save(state, storage_writer=writer)
    sides = {"send": state, "receive": stored(INPUTS / "tuned_llama")}
    synced = dcp_hf.Resharder(**sides, source=source).sync(**sides)
    for report in (reader.report, writer.report, saved.storage_data, synced):
        assert isinstance(report, dcp_hf.Report)
        assert [name for name in REPORT.split() if not hasattr(report, name)] == []
        assert report.bytes_needed == sum(tensor.nbytes for tensor in state.values())


def test_exported_weights_come_in_buckets_and_with_their_config():
    state = stored(INPUTS / "llama")
    exported = dcp_hf.export_weights(state, source=INPUTS / "llama")
    assert_same({name: tensor for bucket in exported for name, tensor in bucket}, state)
    assert exported.config["model_type"] == "llama"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_takes_its_options_and_keeps_their_defaults(layout, tmp_path):
    source, options = LAYOUTS[layout]
    for folder, given in (("defaults", {}), ("given", options)):
        dcp_hf.convert(INPUTS / source, tmp_path / folder, to=layout, **given)
        record = json.loads((tmp_path / folder / "dcp_hf_layout.json").read_text())
        assert record["options"].items() >= options.items()


@pytest.mark.parametrize("layout", CHOICES)
def test_an_option_offers_each_of_its_values(layout, tmp_path):
    for option, values in CHOICES[layout].items():
        with pytest.raises(dcp_hf.Error, match="no_such_value") as refusal:
            dcp_hf.convert(
                INPUTS / LAYOUTS[layout][0], tmp_path, to=layout, **{option: "no_such_value"}
            )
        assert set(values) <= set(re.findall(r"[\w-]+", str(refusal.value)))


@pytest.mark.parametrize(
    ("layout", "position"),
    [
        ("vllm", {"tp_rank": 0, "pp_rank": 0, "dp": 2, "dp_rank": 1}),
        ("mindspeed", {"tp_rank": 0, "pp_rank": 0, "ep_rank": 0}),
    ],
)
def test_rank_layout_takes_a_layouts_options_and_a_position(layout, position):
    dcp_hf.rank_layout(layout, **LAYOUTS[layout][1], **position)
    with pytest.raises(dcp_hf.Error, match="no_such_option"):
        dcp_hf.rank_layout(layout, no_such_option=1)


@pytest.mark.parametrize("name", FLAGS)
def test_a_command_has_its_flags(name):
    flags = set(FLAGS[name].split())
    if name == "convert":
        flags |= {"--" + key.replace("_", "-") for _, each in LAYOUTS.values() for key in each}
    status, output = names.command(name, "--help")
    assert status == 0
    assert flags - set(re.findall(r"[\w-]+", output)) == set()


def test_the_commands_json_has_the_keys_that_it_had(release, tmp_path):
    found = names.json_keys(release, tmp_path)
    for name, keys in json.loads((release / "names.json").read_text())["json"].items():
        assert set(keys) - set(found[name]) == set(), name


def test_the_families_have_the_roles_and_sizes_that_they_had(release):
    for model_type, kinds in json.loads((release / "names.json").read_text())["families"].items():
        found = names.family_names(model_type)
        for kind, listed in kinds.items():
            assert set(listed.split()) - set(found[kind].split()) == set(), (model_type, kind)


FAMILY = extend.family("llama").derive("pinned_family", "Pinned")


def layout(name, checkpoint):
    assert isinstance(checkpoint, extend.Checkpoint)
    assert checkpoint.config["hidden_size"] == checkpoint.sizes.hidden == 16
    assert "model.norm.weight" in checkpoint.names
    return extend.concat([checkpoint.tensor("up", 1), checkpoint.stored("lm_head.weight")], 0)


def test_a_package_offers_a_family_and_a_layout_by_entry_points(tmp_path, monkeypatch):
    (info := tmp_path / "pinned-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: pinned\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        f"[dcp_hf.families]\npinned_family = {__name__}:FAMILY\n"
        f"[dcp_hf.layouts]\npinned_layout = {__name__}:layout\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert extend.family("pinned_family") is FAMILY

    weights = stored(INPUTS / "llama")
    expected = torch.cat([weights["model.layers.1.mlp.up_proj.weight"], weights["lm_head.weight"]])
    state = {"joined": torch.zeros_like(expected)}
    planner = dcp_hf.HFLoadPlanner(layout="pinned_layout", allow_unused=["*"])
    dcp.load(state, storage_reader=dcp_hf.HFReader(INPUTS / "llama"), planner=planner)
    assert_same(state["joined"], expected)
