"""This package maps the tensors of transformers models to the tensors in a checkpoint.

A model's tensors in memory often differ from those on disk: transformers renames them, ties them
and stacks experts while it loads. Those rules are not repeated here. transformers itself is asked,
through a *reference model*, which is the model's class built on the meta device.

- `layout.py` is the default layout of plain tensors and DTensors. If all names are stored names
  and transformers converts nothing, it needs no reference model.
- `classes.py` finds the class that has the state dict's names, and builds it safely.
- `reference.py` asks that model which stored tensors make up each of its own.
- `renaming.py` runs transformers' renaming rules on the stored names.
- `tracing.py` runs transformers' conversions on expressions in place of data. Layers that stack
  their experts alike share one trace.
- `experts.py` finds a single expert in a checkpoint that stores its experts stacked.
- `quantizers.py` asks which of that model's layers transformers can load quantized.
- `unused.py` finds the stored tensors that a whole model should have used, and has not.

Three more files serve a planner that is given `model=`. `live.py` finds the transformers models
inside wrappers and pipeline stages. `settings.py` compares their configs with `config.json`.
`initial.py` computes the tensors that no checkpoint holds, such as RoPE frequencies or a new head.

Reference models have no tensor memory. Only `initial.py` allocates any, which is one whole CPU
tensor for each tensor that it is asked for. Its caller copies those into the model.
"""
