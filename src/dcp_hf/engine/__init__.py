"""The engine runs plans: it moves tensor data between files and a rank's memory.

A load calls `read.TensorReader.fill` with its copies. `extents.py` turns them into batches of file
ranges. Threads then read each batch (`scatter.py`), verify it (`checksums.py`), and cast it where
that is needed (`casts.py`). Bytes that need no cast go straight into a CPU tensor, and the others
pass through a scratch buffer, or through a pinned slot to a device (`staging.py`). Quantized
weights are read as they are stored, and `dequantize.py` decodes them on the tensor's device.
A cold file that no other rank of the host needs is read without the page cache (`direct_io.py`),
and the bulk of a large save is written so.
From a remote store, `requests.py` joins batches into requests, and `responses.py` serves them.
`ties.py` compares stored tensors that the model ties. `forecast.py` counts the reads for a dry run.

A save calls `write.TensorWriter.run` with its `WritePlan`. Threads cut the plan's chunks into tiles
(`tiles.py`), cast and checksum each tile, and write it in place. Where ranks cannot share a file,
`assembly.py` passes tiles to one writer through the store. A tile's values come from the model,
from `quantize.py`, or from the source checkpoint (`carried.py`). From a device they come through
`downloads.py`. Before that, `samples.py` shows that replicas are equal, and for an async save
`snapshots.py` copies the state dict into memory from `leases.py`.

`exchange.py` passes ranks the little that they need of each other's values: LoRA factors and amax.
Conversions and syncs use the same reader, cast and buffers. `derived.py` has the checkpoints that
are views of others.

A load's checksums are in `checksums.py`, which follows a partly read tensor with
`partial_blocks.py`, or with `crc.py` in a folder of version 1. A save's are in `terms.py`.

Tied weights are compared where their values are. A load compares the stored bytes (`ties.py`). A
save compares CRCs (`terms.py`), since the two may be on different ranks. A sync compares
`checksums.weighted_sum`, since its values need not come to the host.

`buffers.py` divides `memory_budget`, and `devices.py` makes every call to an accelerator. Memory
does not grow with the model's size:

- A load has a scratch buffer of at most 4 MiB for each thread, or 16 MiB from a remote store. They
  take at most half of the budget, and the rest is left for casts and for the store's client.
- Direct I/O adds 2 MiB for each thread, if that is at most an eighth of the budget.
- Quantized weights are read after the others, and so have the whole budget.
- A save has at most 4 threads, each of which may use 8 times a tile of at most 4 MiB.
- For a device, a ring of pinned slots takes the place of the scratch buffers. From a disk it has up
  to three quarters of the budget, in slots of at most 16 MiB. The device holds two slots' worth,
  and about one budget while it decodes. A save has two slots of a tile's size for each thread.
- Outside the budget are the staging buffers of one or two tensors, and an async save's snapshot.
"""
