"""`dcp_hf.convert`."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_saver import save

from dcp_hf.conversion import ranks
from dcp_hf.conversion.export import Exporter
from dcp_hf.conversion.imported import ImportedCheckpoint
from dcp_hf.conversion.importing import regather
from dcp_hf.conversion.survey import check_config
from dcp_hf.dcp.reader import HFReader, as_reader
from dcp_hf.dcp.save_planner import HFSavePlanner
from dcp_hf.dcp.writer import HFWriter
from dcp_hf.errors import Error
from dcp_hf.layouts.framework import Source
from dcp_hf.layouts.frameworks import framework_named, options_of
from dcp_hf.quant.decoded import Decoded
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.locations import open_store
from dcp_hf.storage.options import world_size
from dcp_hf.storage.report import Report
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
        src: As for `HFReader`, or an `HFReader`; or the folder of an earlier conversion.
        dst: A folder, or an fsspec URL, to which `storage_options` apply.
        to: "hf", "megatron", "vllm", "mindspeed", "trtllm" or "mindformers".
        layout: That of `src`, if another program wrote it. It then needs a `source`.
        source: The Hugging Face checkpoint that such files came from. It supplies the config, the
            side files, and the optional parts that the files lack.
        options: The parallel sizes (`tp`, `pp`, `ep`, ...) and other options of `to`; or, when
            converting to "hf", of `layout`.

    The other arguments are as for `HFWriter`.
    """
    reader = _Regathering(src, layout, options if to == "hf" else {}, source, memory_budget)
    settings = HFWriter(
        dst,
        source=reader,
        dtype=dtype,
        quantize=quantize,
        max_shard_size=max_shard_size,
        overwrite=overwrite,
        storage_options=storage_options,
        memory_budget=memory_budget,
        progress=progress,
    )
    # A save would take a folder with only a config for a source, and find nothing to carry.
    ranks.on_each(lambda: len(reader._open().names))
    opened = reader._open()
    if world_size() > 1:
        versions = ranks.on_each(lambda: Version.sampled(opened))
        check_same_version(versions[0], dict(enumerate(versions)))
    if isinstance(opened, ImportedCheckpoint) and not quantize:
        settings.dtype = settings.dtype or opened.dequantized
    if to == "hf":
        return _save(settings)
    kind = framework_named(to)
    if quantize:
        raise Error(f"quantize is for Hugging Face's layout: quantize first, then convert to {to}.")
    made: list[Exporter] = []

    def prepare() -> None:
        catalog = Decoded(checkpoint := reader._open())
        catalog.check_decodable("Convert a checkpoint in another format.")
        checkpoint.expect(checkpoint.names)
        chosen = options_of(kind, options)
        check_config(catalog)
        stack = kind(Source(catalog, settings.dtype, settings.max_shard_size), chosen)
        store = open_store(dst, storage_options, settings.memory_budget // 2)
        made.append(Exporter(checkpoint, stack, store, settings.memory_budget))

    ranks.on_each(prepare)
    return made[0].run(overwrite=overwrite, progress=progress)


class _Regathering(HFReader):
    """Opens a checkpoint in any layout, once."""

    def __init__(
        self,
        src: _Path | HFReader,
        layout: str | None,
        options: Mapping[str, Any],
        original: _Path | HFReader | None,
        budget: int | str,
    ) -> None:
        given = as_reader(src, "src")
        super().__init__(
            given.path,
            verify=given.verify,
            revision=given.revision,
            storage_options=given.storage_options,
            memory_budget=budget,
        )
        self.overrides, self._history = given.overrides, None
        self._layout, self._options = layout, options
        self._original = None if original is None else as_reader(original)
        self._opened: Checkpoint | None = None

    def _open(self) -> Checkpoint:
        if self._opened is None:
            original = self._original._open() if self._original else None
            self._opened = regather(
                super()._open(), self._layout, self._options, original, self.memory_budget
            )
        return self._opened


def _save(writer: HFWriter) -> Report:
    """A save that has no model, and carries every tensor over from its source."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            saved = save({}, storage_writer=writer, planner=HFSavePlanner(carry=["*"]))
        except CheckpointException as failure:
            error, _ = next(iter(failure.failures.values()))
            if not isinstance(error, Error | KeyboardInterrupt):
                raise
            raise error from None
    report: Report = ranks.on_first(lambda: saved.storage_data)
    return report
