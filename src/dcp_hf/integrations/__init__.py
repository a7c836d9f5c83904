"""This package has a module or a package for each trainer, which calls `training/` from that trainer's hooks.

Importing a module imports its trainer, and nothing else in dcp-hf imports these modules.
`docs/trainers/` has a guide for each.
"""
