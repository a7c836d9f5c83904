"""This package has the built-in families.

Each file declares one, or a few that are closely related.

The registry imports every module here, and takes each `Family` that it has under a public name.
`dcp_hf.families` explains how to add one, and `llama.py` is the ancestor of all the others.
A declaration has only names, defaults and functions for shapes. It reads and holds no tensor.
"""
