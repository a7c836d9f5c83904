"""The built-in families. Each file declares one family, or a few that are closely related.

The registry imports every module here, and takes each `Family` that it has under a public name.
`dcp_hf.families` explains how to add one, and `llama.py` is the ancestor of all the others.
"""
