"""This package reads a caller's state dict: it finds the local tensors, and the layout of their
names.

`values.py` flattens the dict and resolves each value to its `LocalTensor`s. `detect.py` then sorts
those into one `Group` for each model, with the `Layout` that explains that model's names. The
planners start from the groups.

`megatron.py` makes the values of `dcp_hf.megatron.state_dict`, and `envelope.py` carries such
values through DCP's default save planner. `signature.py` shows whether a cached plan still fits a
later state dict. For `dcp-hf plan`, `simulated.py` makes up any Megatron rank's state dict, and
`simulated_fsdp.py` any FSDP2 rank's.

Nothing here reads or copies tensor data. Memory grows with the number of the rank's tensors.
"""
