"""This package times loads from MinIO and saves to it, direct and through a proxy with latency."""

import shutil
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from benchmarks.remote import cases, counts, models
from harness import stores, worlds
from harness.proxy import proxied

LATENCIES = {"direct": 0, "30 ms": 0.03}
run = partial(worlds.run, seconds=None)


def _beside(place):
    return replace(place, prefix="saved")


def _route(place, latency):
    return proxied(place, latency=latency) if latency else nullcontext(place)


def _show(ranks, size):
    results = ranks[0]
    for result in sorted(results.values(), key=lambda result: result.seconds):
        print(
            f"  {result.variant:<52}{1e3 * result.seconds:7.0f} ms"
            f"{size / 1e6 / result.seconds:6.0f} MB/s"
            f"{result.seconds / results['floor'].seconds:6.2f} x floor"
        )
    ours = results["dcp-hf"].seconds
    for name in sorted(results.keys() - {"floor", "dcp-hf"}):
        print(f"  dcp-hf takes {ours / results[name].seconds:.2f} x {name}")
    print(f"  local disk written: {sum(each['dcp-hf'].disk_bytes for each in ranks):,.0f} bytes")


def _load_time(ways, latency, prepared, rounds):
    folder, place = prepared(models.dense)
    with _route(place, latency) as route:
        # A turn takes a second or so, where one on a local disk takes a tenth.
        ((results, needed),) = run(1, cases.timed_load, folder, route, ways, -(-rounds // 4))
    print(f"  {needed / 1e6:,.0f} MB needed")
    _show([results], needed)


def _show_fetched(who, log, needed):
    fetched = sum(request.down for request in log)
    print(
        f"  {who}: {fetched / needed:.3f} x the {needed / 1e6:,.0f} MB needed, "
        f"in {len(log)} requests"
    )


def _fetched(kind, prepared, _rounds):
    folder, place = prepared(models.MODELS[kind].checkpoint)
    for rank, fetched in enumerate(run(2, cases.counted_load, kind, folder, place)):
        _show_fetched(f"rank {rank}", *fetched)


def _fetched_columns(prepared, _rounds):
    for ways in (2, 8):
        (fetched,) = run(1, cases.counted_columns, *prepared(models.dense), ways)
        _show_fetched(f"one rank of TP={ways}", *fetched)


def _save_time(latency, prepared, rounds):
    folder, place = prepared(models.experts)
    with _route(_beside(place), latency) as route:
        ranks = run(2, cases.timed_save, "EP=2", folder, route, -(-rounds // 5))
    print(f"  {models.size(folder) / 1e6:,.0f} MB")
    _show(ranks, models.size(folder))


def _uploaded(kind, prepared, _rounds):
    folder, place = prepared(models.MODELS[kind].checkpoint)
    with proxied(_beside(place)) as counted:
        written = sum(run(2, cases.counted_save, kind, folder, counted))
        log = counted.log()
    objects = counted.objects()
    cases.verify_saved(folder, counted)
    counted.clear()
    size, files = sum(objects.values()), sum(name.endswith(".safetensors") for name in objects)
    keys = {request.path.split("?")[0] for request in log if request.method in ("PUT", "POST")}
    staged = sum(key.endswith(".part") for key in keys)
    up, down = (sum(getattr(request, way) for request in log) / size for way in ("up", "down"))
    print(
        f"  uploaded {up:.3f} x and downloaded {down:.3f} x the {size / 1e6:,.0f} MB saved, "
        f"in {len(log)} requests\n"
        f"  staging objects: {staged}, or {staged / 2 / files:.2f} per rank and output file\n"
        f"  local disk written: {written:,} bytes"
    )


CASES = {
    **{
        f"remote, load time, {who}, {route}": partial(_load_time, ways, latency)
        for who, ways in {"TP=1": 1, "one rank of TP=2": 2}.items()
        for route, latency in LATENCIES.items()
    },
    "remote, bytes fetched, rows, FSDP2": partial(_fetched, "FSDP2"),
    "remote, bytes fetched, experts, Megatron EP=2": partial(_fetched, "EP=2"),
    "remote, bytes fetched, rows and columns, Megatron TP=2": partial(_fetched, "TP=2"),
    "remote, bytes fetched, columns only": _fetched_columns,
    **{
        f"remote, save time, Megatron EP=2, {route}": partial(_save_time, latency)
        for route, latency in LATENCIES.items()
    },
    "remote, bytes uploaded, Megatron EP=2": partial(_uploaded, "EP=2"),
    "remote, bytes uploaded, Megatron TP=2": partial(_uploaded, "TP=2"),
    "remote, bytes uploaded, FSDP2": partial(_uploaded, "FSDP2"),
}


def report(options, scratch):
    if options.only in counts.LABEL:
        counts.report(scratch)
    wanted = {label: case for label, case in CASES.items() if options.only in label}
    if not wanted:
        return
    if not shutil.which("minio"):
        print("\nremote: not measured, since minio is not on PATH; .ci/run installs it")
        return
    # MinIO bypasses the page cache, and behind a disk every contender would look alike.
    memory = Path("/dev/shm")
    roomy = memory.is_dir() and shutil.disk_usage(memory).free > 10e9
    with stores.minio(memory if roomy else scratch) as root:
        print(f"\nremote: MinIO on the same cores, its data {'in memory' if roomy else 'on disk'}")

        @cache
        def prepared(write):
            folder = write(scratch / f"remote {write.__name__}")
            return folder, (root / write.__name__).upload(folder)

        for label, case in wanted.items():
            print(f"\n{label}", flush=True)
            case(prepared, options.rounds)
