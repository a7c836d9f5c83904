"""This package makes local tensors of a megatron-core model, without importing Megatron.

- `shards.py` turns `ShardedTensor`s and their factories into shards under global names.
- `owners.py` finds the parameter that a sharded state dict's tensor is a view of.
- `fsdp.py` cuts those shards to the elements that Megatron-FSDP or FSDP2 gives a rank.
- `loaded_rows.py` remembers which rows of a padded embedding came from a checkpoint.
- `masters.py` updates an optimizer's master weights after a load.
"""
