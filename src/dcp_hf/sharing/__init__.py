"""This package runs a load with `share=`: the ranks read each stored byte once, and pass it on.

Only stored bytes travel. Each rank casts and decodes for itself, as it does in any other load.

1. Before any collective, DCP's coordinator checks that the ranks can share (`terms.py`).
2. Each rank reduces its copies to `Needs`: boxes of *sources*, which are stored tensors or
   quantized weights (`needs.py`). The needs of replicas are equal, and are planned once.
3. The group's first rank cuts each source into *slabs* of whole rows (`slabs.py`). It gives each
   slab a round, and a reader among the ranks that need it (`global_plan.py`).
4. Each rank works out its messages (`rounds.py`). A reader sends each needed part of a slab to just
   one of the ranks that need that same part, and those ranks then all-gather what they have.
5. The rounds run (`load.py`). One thread reads slabs ahead (`reading.py`), while the caller's
   exchanges them and fills the tensors (`filling.py`, `decoding.py`). `ties.py` compares tied
   tensors on the way, and `checksums.py` completes the checksums at the end.

Steps 2 to 4 are pure, so `forecast.py` can count the reads and messages of any job for a dry run.

`needs.Limits` divides `memory_budget`. A rank has two buffers for its slabs, one for the parts that
it sends and one for those that it receives, of an eighth each. A quarter is for the engine's reads,
and a quarter for casts and decoding. Outside the budget are the staging buffers of those tensors
that draw on the same sources, which is usually one.
"""
