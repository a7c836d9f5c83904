"""This package describes a rank's memory, whichever framework it belongs to.

Each value of a state dict becomes one or more `LocalTensor`s (`local.py`): a tensor, with the
windows of named whole tensors that it holds. A `Copy` (`copy.py`) ties a window of a stored tensor
to a local tensor by its number. Plans are lists of copies, and the engine sees no other kind of
tensor.

- `pytorch.py` serves plain tensors, DTensors and torch's `ShardedTensor`.
- `megatron/` serves megatron-core's `ShardedTensor` and its factories.
- `megatron_fsdp.py` serves Megatron-FSDP's uneven shards, for both of those.
- `fp8.py` serves FP8 weights with their scales, for `transformer_engine.py` and `fp8_pairs.py`.

An ordinary tensor is read and written in its own memory. A tensor whose values are not simply its
bytes is a `StagedTensor`, and goes through staging buffers of its own size. `LocalTensors` keeps
those of at most two tensors for reading, and of one for writing.
"""
