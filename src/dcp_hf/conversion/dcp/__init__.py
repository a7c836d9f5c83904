"""This package reads a model from an ordinary checkpoint of `torch.distributed.checkpoint`.

torchtitan, accelerate, Lightning and plain `dcp.save` loops all write that format. They differ in
where the folder is, and in what they put before the model's names and beside them.

- `folders.py` recognizes such a checkpoint, also inside the folder that a trainer names.
- `keys.py` finds the model's keys among those of the optimizer and other training state.
- `reader.py` plans a save of those tensors as if they were in memory. The save's layout, config and
  checks therefore apply. It then maps each stored chunk through that layout into a `PieceMap`.
- `options.py` has the options by which a caller settles what the keys leave open.

Only metadata is read here, and pickles are parsed as plain data.
"""
