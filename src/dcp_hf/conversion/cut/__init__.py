"""This package cuts a model down to its first layers and its first experts, for debugging.

`config.py` makes the smaller model's config, and proves by the family's declaration that each layer
which is kept is of the same kind as before. `numbering.py` says which layers and experts are kept
under which numbers, in the names of tensors and in quantization settings. `checkpoint.py` presents
the result as a `Checkpoint`, whose tensors have the shapes that the family gives for that config.

Nothing is copied until a conversion reads that checkpoint. Only tables of experts' numbers are
computed, and they wait in a temporary file.
"""
