"""This package maps the state dict of a torchtitan model to a checkpoint's tensors.

- `rules.py` spells each of torchtitan's modules in the roles of `families/`.
- `layout.py` applies those rules to one checkpoint.
- `description.py` describes a torchtitan model as a `config.json`.
- `comparison.py` checks that a checkpoint's `config.json` says the same.

Nothing here imports torchtitan. The names are those of its release 0.4.
"""
