"""This package plans a save. It uses no process group, writes nothing and reads no tensor data.

So one process can plan any rank of any job, as `dcp-hf plan` does. A save has four stages:

    SaveOptions      options.py      The caller's arguments. `OutputMetadata` presents the
                                     checkpoint that they imply, for layout rules to bind to.
    LocalSavePlan    local_plan.py   `plan_local_save`, on each rank, lists the regions of stored
                     regions.py      tensors that the rank holds. Replicas' plans are equal.
    GlobalSavePlan   global_plan.py  `plan_global_save`, on the coordinator, proves that the regions
                     replicas.py     cover each tensor exactly once, picks the replica that writes
                     config.py       each, carries absent tensors and checks `config.json`.
    WritePlan        files.py        `plan_files` gives the tensors files and offsets, and
                     write_plan.py   `plan_writes` tells each rank what to write, stage or assemble.

The other files serve a feature, and run only if it is in use: `vocabulary.py` tells added tokens
from padding, `live_config.py` follows a transformers model's config, and `planners/quantized/`
quantizes. A save is planned in unquantized values, and quantization is applied to that plan last.

A plan holds no tensor and no function, so it can be pickled, compared and cached. A local plan
grows with the rank's shards. The coordinator's memory grows with the distinct shards of the model,
and not with the number of replicas. `saving/` runs these stages, and `engine/` runs a `WritePlan`.
"""
