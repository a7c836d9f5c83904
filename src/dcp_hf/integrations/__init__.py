"""This package has a module or a package for each trainer, whose hooks it ties to `training/`.

Importing a module imports its trainer, and nothing else in dcp-hf imports these modules.
`docs/trainers/` has a guide for each.
"""
