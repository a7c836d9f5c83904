"""This module is `dcp-hf plan`, which shows a dry run's result with a bar for each rank."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import fields
from statistics import fmean

from dcp_hf.cli.dry_run import DryRun, Plan, Rank, Save
from dcp_hf.cli.findings import labeled_lines, section
from dcp_hf.dcp.reader import HFReader
from dcp_hf.errors import Error, human_size, printable
from dcp_hf.layouts.megatron.options import ParallelSizes
from dcp_hf.storage.options import parse_size

_WIDTH, _ROWS = 30, 32
# S3 serves this many reads and writes a second under one prefix, until it has split that prefix.
_READS, _WRITES = 5500, 3500


def plan(options: argparse.Namespace) -> Plan:
    """Returns the dry run of a load, and of a save too if that is asked for and the load works."""
    sizes = ParallelSizes(
        **{f.name: getattr(options, f.name) for f in fields(ParallelSizes) if f.name in options}
    )
    if not (limit := parse_size(options.max_shard_size)) or options.ranks_per_host < 1:
        raise Error("--max-shard-size must be a size, such as 5GB, and --ranks-per-host over 0.")
    reader = HFReader(
        options.path, revision=options.revision, memory_budget=options.memory_budget, verify=False
    )
    # A dry run has no later save for which to keep the source's side files.
    reader._history = None
    run = DryRun(reader, sizes, options.store)
    result = run.load()
    if options.save and not (result.missing or result.unused):
        result.save = run.save(limit, options.ranks_per_host)
    return result


def render(result: Plan) -> str:
    """Returns the result as text."""
    ranks, remote = result.ranks, result.store != "disk"
    sizes = ", ".join(f"{name.upper()}={size}" for name, size in result.sizes.items())
    needed, moved = (
        sum(getattr(r, name) for r in ranks) for name in ("bytes_needed", "bytes_moved")
    )
    requests = result.requests
    lines = labeled_lines(
        [
            ("Path", result.path),
            ("Model", _model(result)),
            ("Ranks", f"{len(ranks):,}: {sizes}"),
            (
                "Load",
                f"{human_size(needed)} needed, {human_size(moved)} fetched from {result.store}",
            ),
            ("Requests", _rate(requests, _READS) if remote else f"{requests:,}"),
            ("Imbalance", _imbalance([rank.bytes_moved for rank in ranks], "fetches")),
            ("Memory", f"the parameters below, and {human_size(result.memory_budget)} for buffers"),
        ]
    )

    def figures(at: int) -> list[str]:
        rank: Rank = ranks[at]
        return [
            *map(human_size, (rank.bytes_needed, rank.bytes_moved, rank.memory)),
            f"{rank.requests:,}",
        ]

    pairs = [(rank.bytes_needed, rank.bytes_moved) for rank in ranks]
    lines += _bars(pairs, ["Needed #", "Fetched +", "Memory", "Requests"], figures)
    lines += _shared_lines(ranks, remote=remote) if len(ranks) > 1 else []
    lines += _save_lines(result.save) if result.save else []
    if left := len(result.optional):
        lines += ["", f"Not loaded, as MTP layers and towers need not be: {left:,} tensors."]
    for heading, names in (
        ("FP8 blocks are cut, so FP8 parameters would be quantized anew", result.cut_blocks),
        ("Missing", result.missing),
        ("Unused", result.unused),
    ):
        lines += section(heading, list(map(printable, names)))
    if result.missing or result.unused:
        return "\n".join([*lines, "", "The load would fail, and so no save is planned."])
    return "\n".join([*lines, "", "No tensor is missing or unused."])


def _model(result: Plan) -> str:
    if not result.stage_layers:
        return f"{result.family}, as transformers builds it"
    mtp = f", and {result.mtp_layers} for MTP on the last" if result.mtp_layers else ""
    return f"{result.family}, with {result.stage_layers} layers on its stages{mtp}"


def _shared_lines(ranks: list[Rank], *, remote: bool) -> list[str]:
    """Returns the lines that describe the same load with `share=True`."""
    moved = [rank.shared_bytes_moved for rank in ranks]
    received = [rank.shared_bytes_received for rank in ranks]
    # Each rank still fetches the headers of its own tensors.
    requests = sum(rank.shared_requests + rank.metadata_requests * remote for rank in ranks)
    sizes = f"{human_size(sum(moved))} fetched, {human_size(sum(received))} sent between ranks"
    busiest = f"{_imbalance(moved, 'fetches')}, and one receives {human_size(max(received))}"
    rows = [
        ("share=True", sizes),
        ("Requests", _rate(requests, _READS) if remote else f"{requests:,}"),
        ("Imbalance", busiest),
    ]
    return ["", *labeled_lines(rows)]


def _save_lines(save: Save) -> list[str]:
    """Returns the lines that describe the save."""
    total, largest = sum(save.files), human_size(max(save.files))
    rows = [
        ("Save", f"{human_size(total)}; tensors carried from the source: {len(save.carried):,}"),
        ("Files", f"{len(save.files):,}, of up to {largest}"),
        ("Staged", f"{human_size(save.staged)}, {save.staged / total:.1%} of that"),
        ("Imbalance", _imbalance(save.written, "writes")),
    ]
    if save.uploads is not None:
        rows.append(
            ("Requests", f"{_rate(save.uploads, _WRITES)}; {save.downloads:,} for staged bytes")
        )
    if save.marks:
        polling = f"up to {save.polls_per_second:,} more a second while ranks wait"
        rows.append(("Waiting", f"{save.marks:,} marks, {save.listings:,} listings, and {polling}"))
    pairs = [(written, written) for written in save.written]
    bars = _bars(
        pairs,
        ["Written #", "Its own"],
        lambda at: [human_size(save.written[at]), human_size(save.supplied[at])],
    )
    return ["", *labeled_lines(rows), *bars]


def _bars(
    pairs: Sequence[tuple[int, int]], headings: list[str], figures: Callable[[int], list[str]]
) -> list[str]:
    """Returns a table with a bar for each rank, whose pair of sizes is a part and the whole.

    If there are many ranks, each row shows the busiest of several consecutive ones.
    """
    step, most = -(-len(pairs) // _ROWS), max(whole for _, whole in pairs) or 1
    rows = [("Rank" if step == 1 else "Busiest of", "", headings)]
    for first in range(0, len(pairs), step):
        run = range(first, min(len(pairs), first + step))
        busiest = max(run, key=lambda at: pairs[at][1])
        part, whole = (round(_WIDTH * value / most) for value in pairs[busiest])
        label = f"{first}-{run[-1]}" if len(run) > 1 else str(first)
        rows.append((label, ("#" * part).ljust(whole, "+"), figures(busiest)))
    cells = ((label, bar, "".join(f"{value:>11}" for value in row)) for label, bar, row in rows)
    return ["", *(f"{label:<12}{bar:<{_WIDTH}}{rest}" for label, bar, rest in cells)]


def _imbalance(sizes: list[int], verb: str) -> str:
    return f"the busiest rank {verb} {max(sizes) / (fmean(sizes) or 1):.2f} times the mean"


def _rate(requests: int, limit: int) -> str:
    return f"{requests:,}, which take {requests / limit:,.1f} s at {limit:,} a second"
