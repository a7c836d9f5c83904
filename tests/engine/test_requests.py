"""Requests that serve several batches: what they deliver, what they cost, and their dry run."""

import random
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

import dcp_hf
from dcp_hf.engine.forecast import forecast_reads
from dcp_hf.engine.read import TensorReader
from dcp_hf.engine.requests import Job, Range, plan_job
from dcp_hf.engine.responses import Responses
from dcp_hf.planners.load.local_plan import plan_load
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.state_dict.detect import Detector
from dcp_hf.storage import outages
from dcp_hf.storage.checkpoint import Checkpoint
from harness.proxy import proxied
from harness.simulated_device import SIMULATED, simulate
from tests.support import fp8, models
from tests.support.commands import as_json
from tests.support.loading import assert_same, stored
from tests.support.web import served

MIB = 1 << 20


@pytest.fixture(autouse=True)
def brief_waits(monkeypatch):
    monkeypatch.setattr(outages, "PAUSE_SECONDS", (0.01, 0.01))
    monkeypatch.setattr(outages, "_endpoints", {})


class Path:
    """This is a remote file that logs its requests, and lets only one be open at a time."""

    def __init__(self, content, log):
        self.content, self.log, self.is_open = content, log, False

    def fetch(self, start, end, sink):
        with self.open_response(start, end) as receive:
            receive(end, sink)

    @contextmanager
    def open_response(self, start, end):
        def receive(stop, sink):
            nonlocal start
            assert start < stop <= end
            sink(start, memoryview(self.content)[start:stop])
            start = stop

        assert not self.is_open
        self.log.append((id(self), start, end))
        self.is_open = True
        yield receive
        self.is_open = False
        assert start == end


@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(0, 20), st.sampled_from([3, 99, 100, 250]))),
    st.booleans(),
    st.sampled_from([0, 120, 5000]),
)
def test_any_reads_get_their_bytes_from_just_the_planned_requests(spans, in_order, held_bytes):
    log, content = [], random.Random(0).randbytes
    files = [SimpleNamespace(path=Path(content(2300), log)) for _ in range(2)]
    reads = [
        [SimpleNamespace(chunk=SimpleNamespace(file=files[n]), position=100 * at, span=size)]
        for n, at, size in (sorted(spans) if in_order else spans)
    ]
    job, responses, made = plan_job(reads, held_bytes), Responses(), []

    def work(batches):
        for file, start, end in map(Range.of, batches):
            got = {}
            sink = lambda at, piece, got=got: got.update(zip(count(at), piece))  # noqa: E731
            made.extend(responses.read(Range(file, start, end), sink))
            assert bytes(got[at] for at in range(start, end)) == file.path.content[start:end]

    responses.share_out([job], work, 1)

    assert log == [(id(file.path), start, end) for file, start, end in made]
    assert made == [*job.held, *job.streamed]
    assert sum(each.size for each in job.held) <= held_bytes
    assert sum(each.size for each in made) <= 1.03 * sum(size for _, _, size in spans)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """Writes 4 MiB of FP8 weights and 4 MiB of plain ones, and returns their values too."""
    tensors, values = {}, {}
    for number in range(8):
        qdata, scales = fp8.quantize(fp8.uneven(512, 1024, seed=number))
        tensors |= {f"e{number}.weight": qdata, f"e{number}.weight_scale_inv": scales}
        values[f"e{number}.weight"] = fp8.dequantize(qdata, scales).double()
    tensors["plain.weight"] = fp8.uneven(1024, 1024, seed=9)
    values["plain.weight"] = tensors["plain.weight"].double()
    return fp8.write(tmp_path_factory.mktemp("experts"), tensors, fp8.settings()), values


def planned(checkpoint, values, device):
    state = {name: torch.empty_like(value, device=device) for name, value in values.items()}
    catalog = DequantizedCatalog(checkpoint)
    groups = Detector(catalog).groups(((name,), tensor) for name, tensor in state.items())
    plan, tensors = plan_load(catalog, groups)
    return state, plan.copies, tensors


@pytest.mark.parametrize("place", ["moto"], indirect=True)
@pytest.mark.parametrize(("ranks", "requests"), [(1, 6), (1024, 3)])
def test_a_device_gets_many_batches_from_a_request_as_a_dry_run_says(
    experts, place, ranks, requests
):
    """The one thread has two jobs of each kind, or one in a large job, and 0.5 MiB at a time."""
    folder, values = experts
    with proxied(place.upload(folder)) as counted, simulate():
        checkpoint = Checkpoint(counted.url, None, counted.options)
        state, *plan = planned(checkpoint, values, SIMULATED)
        counted.reset()
        (reader := TensorReader(checkpoint, MIB, ranks)).fill(*plan)
        assert_same({name: tensor.cpu() for name, tensor in state.items()}, values)
        log = counted.log()

    _, *plan = planned(local := Checkpoint(folder), values, "meta")
    size = sum(tensor.nbytes for tensor in stored(folder).values())
    assert (len(log), sum(request.down for request in log)) == (requests, size)
    assert (reader.requests, reader.bytes_moved) == (requests, size)
    assert forecast_reads(local, *plan, MIB, ranks, remote=True) == (size, size, requests)


@pytest.mark.parametrize("place", ["moto"], indirect=True)
def test_the_commands_total_is_what_the_store_sees(saved, place, monkeypatch):
    checkpoint = saved("qwen3_moe")
    state = models.blank(checkpoint.config).half().state_dict()
    with proxied(place.upload(checkpoint.path)) as counted:
        reader = dcp_hf.HFReader(counted.url, storage_options=counted.options)
        dcp.load(state, storage_reader=reader, planner=dcp_hf.HFLoadPlanner())
        seen = len(counted.log())
    monkeypatch.setitem(fsspec.config.conf, place.scheme, place.options)
    assert as_json("plan", place.url, "--fsdp", 1)[1]["requests"] == seen


def test_a_long_response_that_breaks_off_is_resumed_where_it_broke(experts):
    folder, values = experts
    with served(folder) as web:
        state, *plan = planned(checkpoint := Checkpoint(web.url), values, "cpu")
        web.log.clear()
        # Each such response has only the first half of its range.
        faults = iter(["short", "short", None, None, "short"])
        web.fault = lambda _: next(faults, None)
        TensorReader(checkpoint, MIB, 1024).fill(*plan)
    assert_same(state, values)
    starts = [int(each.headers["Range"][6:].partition("-")[0]) for each in web.log]
    assert len(starts) == 6 and starts[0] < starts[1] < starts[2] and starts[4] < starts[5]


def test_a_file_that_is_replaced_while_a_response_is_broken_off_is_an_error(experts, tmp_path):
    tensors, values = stored(experts[0]), experts[1]
    with served(fp8.write(tmp_path, tensors, fp8.settings())) as web:
        _, *plan = planned(checkpoint := Checkpoint(web.url), values, "cpu")
        web.log.clear()

        def fault(_):
            if len(web.log) == 1:
                return "short"
            fp8.write(tmp_path, tensors | {"plain.weight": tensors["plain.weight"] + 1})
            return None

        web.fault = fault
        with pytest.raises(dcp_hf.Error, match="changed while it was being loaded"):
            TensorReader(checkpoint, MIB, 1024).fill(*plan)


def test_ctrl_c_stops_a_long_job_after_the_callers_thread_has_run_out_of_work(monkeypatch):
    begun, done = threading.Event(), []

    def work(batches):
        if threading.current_thread() is threading.main_thread():
            begun.wait(10)
        for batch in batches:
            begun.set()
            done.append(batch)
            time.sleep(0.01)

    def interrupted(future):
        raise KeyboardInterrupt

    monkeypatch.setattr(Future, "result", interrupted)
    with pytest.raises(KeyboardInterrupt):
        Responses().share_out([Job(range(500))], work, 2)
    assert 0 < len(done) < 500
