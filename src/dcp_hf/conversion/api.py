"""This module has `dcp_hf.convert`, which opens a checkpoint and writes it in another form."""

import os
import time
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch

from dcp_hf.conversion import ranks
from dcp_hf.conversion.checks import check_config
from dcp_hf.conversion.cut.checkpoint import CutCheckpoint
from dcp_hf.conversion.dcp.options import DcpOptions
from dcp_hf.conversion.export import Exporter
from dcp_hf.conversion.imported import ImportedCheckpoint
from dcp_hf.conversion.importing import open_as_hf
from dcp_hf.dcp.reader import HFReader, as_reader
from dcp_hf.engine.report import Report
from dcp_hf.errors import Error
from dcp_hf.layouts.framework import ConversionSource
from dcp_hf.layouts.registry import framework_named, options_of
from dcp_hf.planners.save.options import SaveOptions, parse_save_options
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.saving.coordinator import Coordinator, LocalPlanMessage, WriteOutcome, WritePlanMessage
from dcp_hf.saving.rank import RankSave
from dcp_hf.saving.unstacking import with_source
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.commit.transaction import defer_interrupt
from dcp_hf.storage.locations import open_store
from dcp_hf.storage.options import check_path, own_rank, world_size
from dcp_hf.storage.stores.store import Store
from dcp_hf.storage.versions import Version, check_same_version

_Path = str | os.PathLike[str]


def convert(
    src: _Path | HFReader,
    dst: _Path,
    *,
    to: str = "hf",
    layout: str | None = None,
    source: _Path | HFReader | None = None,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    layers: int | None = None,
    experts: int | None = None,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    memory_budget: int | str = "256MiB",
    progress: bool | None = None,
    **options: Any,
) -> Report:
    """Writes a checkpoint in another layout, dtype or quantization, with no model built.

        dcp_hf.convert("Qwen/Qwen3-30B-A3B", "out", to="vllm", tp=4)

    If a process group is up, all ranks must call it, and they share the work.

    Args:
        src: An `HFReader`, any path that one takes, or the folder of an earlier conversion.
        dst: A folder, or an fsspec URL, to which `storage_options` apply.
        to: The layout to write: "hf", "megatron", "vllm", "mindspeed", "trtllm" or "mindformers".
        layout: The layout of `src`, if another program wrote it. It then needs a `source`.
            An ordinary DCP checkpoint, which is "dcp", is recognized without it.
        source: The Hugging Face checkpoint that such files came from. It supplies the config, the
            side files, and the optional parts that the files lack.
        layers, experts: Cut a small model for debugging, from this many of the first layers and
            of each layer's first experts.
        options: The parallel sizes (`tp`, `pp`, `ep`, ...) and other options of `to`; or, when
            converting to "hf", of `layout`.

    The other arguments are as for `HFWriter`.
    """
    given, original = as_reader(src, "src"), None if source is None else as_reader(source)
    check_path("dst", dst, "a path or a URL")
    settings = parse_save_options(
        has_source=True,
        dtype=dtype,
        quantize=quantize,
        max_shard_size=max_shard_size,
        overwrite=overwrite,
        memory_budget=memory_budget,
        progress=progress,
    )
    budget = settings.memory_budget
    # Nothing is converted to DCP's format, so its options are always those of `src`.
    of_src = list(options) if to == "hf" else [field.name for field in fields(DcpOptions)]
    src_options = {name: options.pop(name) for name in of_src if name in options}

    def open_src() -> Checkpoint:
        """Opens `src` as a Hugging Face checkpoint, whatever its layout."""
        files = Checkpoint(
            given.path,
            given.revision,
            given.storage_options,
            overrides=given.overrides,
            verify=given.verify,
        )
        origin = original._open() if original else None
        opened = open_as_hf(files, layout, src_options, origin, budget)
        # A save would take a folder with only a config for a source, and find nothing to carry.
        _ = opened.names
        return opened

    checkpoint = ranks.locally(open_src)
    if world_size() > 1:
        versions = ranks.on_each(lambda: Version.sampled(checkpoint))
        check_same_version(versions[0], dict(enumerate(versions)))
    if isinstance(checkpoint, ImportedCheckpoint) and not quantize:
        settings = replace(settings, dtype=settings.dtype or checkpoint.dequantized)
    if isinstance(checkpoint, ImportedCheckpoint) and original and quantize == "source":
        settings = replace(settings, scheme_checkpoint=ranks.locally(original._open))
    left_out = checkpoint.left_out if isinstance(checkpoint, ImportedCheckpoint) else []
    if layers is not None or experts is not None:
        if settings.scheme_checkpoint:
            raise Error('quantize="source" is for the whole model: convert it, and cut the result.')
        checkpoint = ranks.locally(partial(CutCheckpoint, checkpoint, layers, experts, budget))
    if to == "hf":
        store = ranks.locally(lambda: open_store(dst, storage_options, budget))
        settings = ranks.locally(lambda: with_source(replace(settings, carry=("*",)), checkpoint))
        report = _carry_over(settings, store)
        return replace(report, unused=[*(report.unused or ()), *left_out])
    framework_class = framework_named(to)
    if quantize:
        raise Error(f"quantize is for Hugging Face's layout: quantize first, then convert to {to}.")

    def prepare() -> Exporter:
        catalog = DequantizedCatalog(checkpoint)
        catalog.check_decodable("Convert a checkpoint in another format.")
        checkpoint.prefetch_headers(checkpoint.names)
        parsed = options_of(framework_class, options)
        check_config(catalog)
        framework = framework_class(
            ConversionSource(catalog, settings.dtype, settings.max_shard_size), parsed
        )
        store = open_store(dst, storage_options, budget // 2)
        return Exporter(checkpoint, framework, store, budget)

    report = ranks.locally(prepare).run(overwrite=overwrite, progress=progress)
    return replace(report, unused=[*(report.unused or ()), *left_out])


def _carry_over(options: SaveOptions, store: Store) -> Report:
    """Runs a save that has no model, and carries every tensor over from its source."""
    started = time.perf_counter()
    save = ranks.locally(lambda: RankSave(options, [], store, own_rank()))
    coordinator: Coordinator | None = None

    def begin(messages: list[LocalPlanMessage]) -> list[WritePlanMessage]:
        nonlocal coordinator
        coordinator = Coordinator(options, messages, store)
        replies = coordinator.begin()
        defer_interrupt(_carry_over.__name__)
        return replies

    def finish(outcomes: list[WriteOutcome]) -> list[Report]:
        assert coordinator is not None
        return [coordinator.finish(outcomes, started)] * len(outcomes)

    outcome = save.write(ranks.through_first(save.message, begin))
    if coordinator:
        defer_interrupt(_carry_over.__name__)
    return ranks.through_first(outcome, finish)
