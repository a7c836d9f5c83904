"""This package plans one rank's load, which needs nothing from the other ranks.

`local_plan.plan_load` is the entry. For each local tensor, it takes these steps:

1. `binder.py` asks the layout for each shard's `Binding`: an expression over stored tensors.
2. The shard's windows are pushed through that expression, and come out as `Copy`s.
3. The copies are proved to cover the tensor exactly once, and are checked against the headers.

Layers and experts that are alike share their windows (`pieces/template.py`), and equal windows
share one proof. Every stored tensor is still checked against its own header.

The result is a `LocalLoadPlan` (`plan.py`). All problems are raised together, before a byte is
read. `usage.py` then joins the ranks' bitmaps of the tensors that they use, to find those that none
uses.

A plan has a few copies for each shard, whatever its size. A rank sends one bit for each stored
tensor.
"""
