"""This package declares each vLLM rank's fused tensors, as `load_weights` leaves them.

`tensors.py` declares a rank's parameters in terms of a family's roles, given `options.py`. Two
users share that declaration:

- `files.py` arranges the tensors in the files of vLLM's `sharded_state` load format. `scales.py`
  adds the scales of weights that stay in FP8.
- `live.py` matches the tensors with a model in a running worker, for a load, a save or a sync.

Both use `matrices.py` to find the stored matrices inside a fused FP8 weight, each of which has its
own scales. Nothing here imports vLLM, reads a file or copies tensor data.
"""
