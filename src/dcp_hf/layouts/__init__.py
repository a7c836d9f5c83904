"""A layout says how a framework names and arranges the tensors that a checkpoint stores.

`Layout.bind` (`layout.py`) turns the name of a model's whole tensor into an expression over stored
tensors. The same expression serves a load, a save and a sync. Layouts are written in the roles of
`families/`, so a new family needs no change here.

- `megatron/`, `transformers/` and `torchtitan/` are the layouts of live models, which `state_dict/`
  detects.
- `custom.py` runs the caller's own rules.
- `vllm/`, `mindspeed/`, `trtllm/`, `mindformers/` and `megatron/torch_dist/` describe the files of
  each rank of another framework, for `conversion/`. `framework.py`, `rank.py` and `options.py` hold
  what they share, and `registry.py` lists them.
- `live.py` applies one rank's description to a model in memory, for `dcp_hf.rank_layout`.

A layout reads no tensor data. Its memory grows with the number of names.
"""
