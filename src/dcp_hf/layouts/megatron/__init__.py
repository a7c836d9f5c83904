"""This package is the layout of megatron-core's `GPTModel`, and of the models built on it.

Megatron's objects are recognized by their attributes, so only `dcp_hf.megatron.config` imports
Megatron. Everything is written in a family's roles and settings, and nothing asks for a model type.

`modules/` has the one table of Megatron's modules, which `rules.py` looks up: each one's name, the
roles that it holds, and the dimension that tensor parallelism splits. A rule has no direction, so
it serves loads and saves. The keys of a `torch_dist` checkpoint and the shards that `dcp-hf plan`
simulates come from it too.

A load or a save goes through these steps:

1. `model.py` reads `MegatronSettings` from the live model. They hold what its state dict does not
   show, such as its head counts and whether its norms are zero-centered.
2. `hybrid.py` renames the tensors of a `HybridModel` to those of a `GPTModel`.
3. `agreement.py` refuses a model whose sizes contradict `config.json`, and has `settings/` compare
   everything else that affects the logits.
4. `layout.py` looks each name up in the table, and `arrangements.py` orders the rows of its roles.
   The result is an expression over stored tensors, from which the planner cuts each rank's shard.
   `experts.py` repeats the result for one of a layer's experts for the others, and `towers.py`
   names the tensors of towers that are transformers' own modules.

`torch_dist/` writes Megatron's own checkpoint format, and `options.py` has the parallel sizes of
`dcp-hf plan`. Nothing here reads or holds the data of a weight.
"""
