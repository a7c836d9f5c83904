"""This package checks and times dcp-hf on a GPU. `scripts/gpu` runs it.

A run is a list of parts, each in processes of its own and with a time limit, so that a crash, a
hang or a missing package costs only that part:

1. `packages.py` installs what the environment lacks into `.gpu/`.
2. Side by side: `transformer_engine.py` builds that library if it was packed, the suite's tests
   marked `gpu` and the jobs of `checks/` run, and the checkpoints to be timed are written.
3. One at a time: the `timings/` of dcp-hf beside their floors, and those of each other loader.

`parts.py` lists the parts, `runner.py` runs them, and `table.py` prints what they recorded through
`results.py`. Those four import only the standard library.
"""
