"""scripts/gpu runs as far as it can without a GPU, and never shows as passed what did not pass."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gpu import parts, suite, table
from gpu.checks import __main__ as checks
from gpu.checks.job import Job
from gpu.results import FAILED, NOT_RUN, PASSED, Result
from gpu.runner import Part, Runner
from gpu.timings import __main__ as timings
from gpu.timings import peers
from gpu.timings.model import Model
from harness import worlds

ROOT, CPU = Path(__file__).parent.parent, torch.device("cpu")


def test_the_script_times_saves_on_a_cpu_and_shows_the_rest_as_not_run(tmp_path):
    options = ["--device", "cpu", "--gigabytes", "0.002", "--no-install", "--only", "saves"]
    places = ["--folder", tmp_path, "--log", tmp_path / "log", "--minutes", "30"]
    environment = os.environ | {"PYTHON": sys.executable}

    run = subprocess.run(
        [ROOT / "scripts/gpu", *options, *places], capture_output=True, text=True, env=environment
    )

    assert run.returncode == 3, run.stdout + run.stderr + (tmp_path / "log").read_text()
    assert re.search(r"^save, .* <= 1.25 +\d+\.\d\d  not judged", run.stdout, re.M)
    assert re.search(r"^  kernel launch rate.* >= 90% +\d+%  not judged", run.stdout, re.M)
    assert re.search(r"^cold load, MoE.* <= 1.15 +not run", run.stdout, re.M)
    assert re.search(rf"^FSDP2, two ranks +{len(parts.FSDP2)} not run", run.stdout, re.M)
    assert [path.name for path in tmp_path.iterdir()] == ["log"]


def time_loads(folder):
    models = {kind: Model(kind, 0.002, folder, CPU) for kind in ("MoE", "FP8")}
    for model in models.values():
        model.write()
    cases = [("dcp-hf", "warm", "FP8"), ("dcp-hf", "cold", "MoE")]
    cases += [(peer, "warm", "MoE") for peer in ("runai-model-streamer", "safetensors", "torch")]
    found = [timings.run(who, cache, models[kind]) for who, cache, kind in cases]

    peers.LOADERS["idle"] = lambda *_: {"nothing": lambda: None}
    with pytest.raises(AssertionError, match="has wrong values"):
        timings.run("idle", "warm", models["MoE"])
    return found


def test_loads_are_timed_and_their_values_checked(tmp_path):
    (found,) = worlds.run(1, time_loads, tmp_path)
    assert [each.figures["seconds"] > 0 for each in found] == [True] * 5
    assert ["floor" in each.figures for each in found] == [True, True, False, False, False]


def run_checks(folder, cases):
    return {case: checks.run(case, Job(CPU, folder / f"{n}")) for n, case in enumerate(cases)}


def test_each_function_of_the_checks_passes_on_two_cpu_ranks(tmp_path):
    # Starting a process for an async save would take as long as all the others.
    usable = [case for case in (*parts.FSDP2, *parts.MEGATRON) if "PROCESS" not in case]
    cases = list({tuple(case.split()[:2]): case for case in usable}.values())
    for notes in worlds.run(2, run_checks, tmp_path, cases):
        assert "the weights moved" in notes["megatron train local dense"]


def test_every_file_with_a_gpu_test_is_found(request):
    plain, engine = ({Path(f).name for f in suite.files(each)} for each in (False, True))
    assert "test_quantized_load.py" in plain - engine
    assert "test_transformer_engine.py" in engine - plain
    marked = {item.path.name for item in request.session.items if item.get_closest_marker("gpu")}
    assert marked <= plain | engine, "such a file must import from tests.support.devices"


CASES = """
import os, sys, time
from gpu import results
def absent(): raise results.NotRun("absent")
rank = int(os.environ["RANK"])
for case in sys.argv[1:]:
    results.attempt(case, lambda: eval(case) and None)
"""


@pytest.mark.parametrize(
    ("cases", "ranks", "statuses"),
    [
        (("1", "1 / 0", "absent()", "2"), 1, [PASSED, FAILED, NOT_RUN, PASSED]),
        (("1", "os.kill(os.getpid(), 9)", "2"), 1, [PASSED, FAILED, NOT_RUN]),
        (("1", "os._exit(0)", "2"), 1, [PASSED, FAILED, NOT_RUN]),
        (("1 / (1 - rank)", "2"), 2, [FAILED, PASSED]),
        (("__import__('atexit').register(os._exit, 4)",), 1, [PASSED, FAILED]),
    ],
)
def test_a_case_passes_only_if_it_ends_well_on_every_rank(cases, ranks, statuses, tmp_path):
    runner = Runner(10, tmp_path / "log", tmp_path)
    runner.run(Part("part", ["-c", CASES, *cases], 60, cases, ranks))
    assert [each.status for each in runner.results["part"].values()] == statuses


def test_a_part_that_hangs_fails_and_stops_only_those_that_need_it(tmp_path):
    runner = Runner(10, tmp_path / "log", tmp_path)
    runner.run(Part("hangs", ["-c", "import time; time.sleep(600)"], 0.2))
    runner.run(Part("needs it", ["-c", ""], 60, after="hangs"))
    runner.run(Part("other", ["-c", ""], 60))
    assert [runner.results[n][n].status for n in runner.results] == [FAILED, NOT_RUN, PASSED]


@pytest.mark.parametrize(
    ("part", "case", "result", "status", "row"),
    [
        ("saves, dcp-hf", "save dense", {"seconds": 1.2}, 0, r"^save, .* 1.20  met"),
        ("saves, dcp-hf", "save dense", {"seconds": 1.3}, 1, r"^save, .* 1.30  MISSED"),
        ("saves, dcp-hf", "async dense", {"rate": 0.8}, 1, r"launch rate.* 80%  MISSED"),
        ("saves, dcp-hf", "async dense", Result(FAILED), 1, r"launch rate.* FAILED"),
        ("cold loads, torch", "cold MoE", {"seconds": 0.5}, 1, r"other loader.* 2.00  MISSED"),
        ("warm loads, torch", "warm MoE", Result(NOT_RUN), 3, r"other loader.* 0.50  not run"),
    ],
)
def test_the_table_judges_each_target(part, case, result, status, row, tmp_path, capsys):
    ours = {"seconds": 1.0, "first": 1.0, "floor": 1.0, "rate": 1.0}
    found = {
        each.name: dict.fromkeys(
            each.cases, Result(PASSED, "", ours if "dcp-hf" in each.name else {"seconds": 2.0})
        )
        for each in parts.timings("cuda", 7, tmp_path)[1]
    }
    found[part][case] = Result(PASSED, "", ours | result) if isinstance(result, dict) else result

    assert table.show(found, judged=True) == status
    assert re.search(row, capsys.readouterr().out, re.M)
