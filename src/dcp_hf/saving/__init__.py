"""This package runs a save: it joins the planners, the engine and the commit, and does the I/O.

It passes no messages itself. Its caller, which is `HFWriter` through DCP's collectives or `convert`
through its own, carries them between the four steps:

    each rank     RankSave(...)           plans locally and samples its values: `LocalPlanMessage`
    coordinator   Coordinator(...).begin  plans globally and creates the files: `WritePlanMessage`
    each rank     RankSave.write          has the engine run its `WritePlan`:   `WriteOutcome`
    coordinator   Coordinator.finish      combines the checksums and commits, or clears up

`rank.py` and `coordinator.py` hold those steps. `planning.py` has the planning that a sync and
`dcp-hf plan` share with them, and is where `lora/` takes over if the model has an adapter.
`folder_config.py` decides what becomes of a `config.json` that the destination already holds.
`unstacking.py` shows a source's experts one by one, for the schemes that store them so.

Errors in the plans are raised before anything is written. Checks of values, such as those of tied
weights, may fail later, but always before the commit. A failure in the write travels to the
coordinator as a result, so that it can remove what the save has written.

Local plans travel compressed and replicas' are equal, so the coordinator unpacks each distinct plan
once. A training loop makes a new writer for each save, so both sides cache their last few plans in
the process, keyed by all that went into them. With its local plan, a rank keeps its `WritePlan` and
the engine's batches. No cached plan holds a tensor. Tensor data passes only through the engine's
buffers, which `memory_budget` bounds.
"""
