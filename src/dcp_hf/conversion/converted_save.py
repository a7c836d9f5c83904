"""This module saves a model or an adapter as a caller's `converter(name, tensor)` leaves it.

The ranks first save as usual, into a hidden folder of the destination. The converter then gets each
of those tensors whole, and its results are copied into the destination, which keeps its old
contents until then.
"""

import copy
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch.distributed.checkpoint.state_dict_saver import save as dcp_save

from dcp_hf.conversion.converter import ConvertedReader, Converter, waiting_ranks
from dcp_hf.dcp.reader import HFReader
from dcp_hf.dcp.save_planner import HFSavePlanner
from dcp_hf.dcp.writer import HFWriter
from dcp_hf.engine.derived import bytes_of, read_whole
from dcp_hf.errors import Error
from dcp_hf.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from dcp_hf.storage import folder
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.header import encode_header
from dcp_hf.storage.locations import open_store
from dcp_hf.storage.stores.store import Store

_SCRATCH = ".unconverted"


def save_converted(
    state: dict[str, Any], writer: HFWriter, planner: HFSavePlanner, converter: Converter
) -> None:
    """Saves as `dcp.save` would, but with the converter applied. All ranks must call this."""
    ranks, budget = waiting_ranks(), writer.options.memory_budget
    store = ranks.run_step(lambda: open_store(writer.path, writer.storage_options, budget))
    first, second = copy.copy(writer), copy.copy(writer)
    first.path = f"{os.fspath(writer.path).rstrip('/')}/{_SCRATCH}"
    ranks.run_step(lambda: None if ranks.own else _remove_scratch(store))
    try:
        dcp_save(state, storage_writer=first, planner=planner)
        saved = HFReader(first.path, storage_options=writer.storage_options)
        second.source = reader = ConvertedReader(saved, converter, lazy=False)
        if planner.adapter:
            ranks.run_step(
                lambda: None if ranks.own else _publish(reader.checkpoint, store, budget)
            )
        else:
            dcp_save({}, storage_writer=second, planner=HFSavePlanner(carry="*", layout="plain"))
    finally:
        if ranks.own == 0:
            _remove_scratch(store)


def _remove_scratch(store: Store) -> None:
    with suppress(OSError):
        store.remove_folder(_SCRATCH)


def _publish(adapter: Checkpoint, store: Store, budget: int) -> None:
    """Writes an adapter's two files, so that new weights never lie beside an old config."""
    names = sorted(adapter.names, key=lambda name: -adapter.info(name).dtype.itemsize)
    tensors = {name: adapter.info(name) for name in names}
    header = encode_header(tensors)
    size = len(header) + sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors.values())

    def blocks() -> Iterator[bytes | memoryview]:
        yield header
        yield from (bytes_of(read_whole(adapter, name, budget)).numpy().data for name in names)

    with store.translating_errors():
        if store.entry(folder.CONFIG):
            raise Error(f"{store.label} holds a model: give the adapter a folder of its own.")
        config = store.read(f"{_SCRATCH}/{ADAPTER_CONFIG}")
        store.stream(staged := f"{_SCRATCH}/converted", size, blocks)
        if store.entry(ADAPTER_CONFIG):
            store.remove(ADAPTER_CONFIG)
        store.move(staged, ADAPTER_WEIGHTS, size)
        store.sync()
        store.put(ADAPTER_CONFIG, config)
        store.sync()
