"""This package puts loads and saves behind the interfaces of `torch.distributed.checkpoint`.

`reader.py` and `writer.py` are the storage classes, and `load_planner.py` and `save_planner.py` the
planners. They are thin: a load calls `planners/load/` and `engine/read.py`, and a save calls
`saving/`. DCP's own collectives carry what passes between ranks, except in a load with `share=`,
which `sharing/` runs.

Our planners are optional. `default_planner.py` shows how a load gets past DCP's default planner,
and `write_items.py` does so for a save. `other_planners.py` serves the read items of a caller's own
planner. `post_load.py` gives a transformers model what `from_pretrained` would set after a load.

Tensor data passes only through the engine, within `memory_budget`. Readers and writers keep no
tensor once a call has ended.
"""
