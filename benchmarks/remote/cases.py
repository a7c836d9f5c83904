"""This module has the remote loads and saves that are measured, each in a world of its own."""

import sys
import tempfile
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import dcp_hf
from benchmarks import cases, checkpoints, saves
from benchmarks.race import counter, race
from benchmarks.remote import floors, models
from harness.proxy import proxied


def _load(state, place, **options):
    reader = dcp_hf.HFReader(place.url, storage_options=place.options, progress=False)
    dcp.load(state, storage_reader=reader, **options)


def _save(state, source, place):
    writer = dcp_hf.HFWriter(
        place.url, source=source, storage_options=place.options, progress=False
    )
    dcp.save(state(), storage_writer=writer)


def _from_disk(kind, folder):
    state, tensors = models.MODELS[kind].build(folder)
    dcp.load(state(), storage_reader=dcp_hf.HFReader(folder, progress=False))
    return state, tensors


def _watch_disk(folder):
    """Writes to a tmpfs are not counted, so temporary files are sent to the measured disk."""
    tempfile.tempdir = str(folder.parent)


def verify_saved(source, place):
    assert place.unfinished() == []
    assert not [name for name in place.objects() if name.endswith(".part")]
    with tempfile.TemporaryDirectory(dir=source.parent) as copy:
        saves._verify(source, place.download(copy))


def timed_load(folder, place, ways, rounds):
    """Times one rank's load, with the machine shared only with the server."""
    _watch_disk(folder)
    state, shards = cases._play_rank(models.LAYERS, ways)
    shapes = {name: shape for name, (shape, _) in checkpoints.tensors(models.LAYERS).items()}
    reads = floors.rows_of(place, checkpoints.extents(folder), shapes, shards)
    contenders = floors.runai(place, shards, reads) | floors.gets(place, reads)
    contenders["dcp-hf"] = partial(_load, state, place, no_dist=True)
    for contender in contenders.values():
        for local, _, _ in shards.values():
            local.fill_(torch.nan)
        contender()
        cases._verify(folder, shards)
    results = race(contenders, rounds, traffic="write_bytes")
    return results, sum(local.nbytes for local, _, _ in shards.values())


def counted_load(kind, folder, place):
    """Returns the requests of this rank, which has a proxy to itself, and the bytes that
    it needs.
    """
    state, tensors = _from_disk(kind, folder)
    expected = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.fill_(torch.nan)
    with proxied(place) as counted:
        _load(state(), counted)
        assert all(map(torch.equal, tensors, expected))
        return counted.log(), sum(tensor.nbytes for tensor in tensors)


def counted_columns(folder, place, ways):
    """Works like `counted_load`, for only the tensors that tensor parallelism cuts by columns."""
    state, shards = cases._play_rank(models.LAYERS, ways)
    names = [name for name, (_, dim) in checkpoints.tensors(models.LAYERS).items() if dim == 1]
    planner = partial(dcp_hf.HFLoadPlanner, allow_unused=["*"])
    with proxied(place) as counted:
        _load({name: state[name] for name in names}, counted, planner=planner(), no_dist=True)
        log = counted.log()
    rest = {name: tensor for name, tensor in state.items() if name not in names}
    reader = dcp_hf.HFReader(folder, progress=False)
    dcp.load(rest, storage_reader=reader, planner=planner(), no_dist=True)
    cases._verify(folder, shards)
    return log, sum(shards[name][0].nbytes for name in names)


def _own_half(folder):
    halves = []
    for file in sorted(folder.glob("*.safetensors")):
        with file.open("rb") as handle:
            half = file.stat().st_size // 2
            handle.seek(dist.get_rank() * half)
            halves.append(handle.read(half))
    return b"".join(halves)


def timed_save(kind, folder, place, rounds):
    """Times a save until both ranks are done. In the floor, each uploads half of the
    files' bytes.
    """
    _watch_disk(folder)
    state, _ = _from_disk(kind, folder)

    def clear():
        dist.barrier()
        if dist.get_rank() == 0:
            place.clear()
        dist.barrier()

    contenders = floors.puts(place, str(dist.get_rank()), _own_half(folder))
    contenders["dcp-hf"] = partial(_save, state, folder, place)
    results = race(contenders, rounds, clear, dist.barrier, "write_bytes")
    clear()
    contenders["dcp-hf"]()
    if dist.get_rank() == 0:
        verify_saved(folder, place)
    clear()
    return results


def counted_save(kind, folder, place):
    """Returns the bytes that this rank writes to local disks while it saves."""
    _watch_disk(folder)
    state, _ = _from_disk(kind, folder)
    sys.dont_write_bytecode = True  # Clients are imported during the first save.
    before = counter("io", "write_bytes")
    _save(state, folder, place)
    return counter("io", "write_bytes") - before
