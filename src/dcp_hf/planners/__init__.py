"""The planners work out which bytes go where, and make every check that metadata allows.

`load/` plans one rank's load. `save/` plans a save, on each rank and then on the coordinator.
`quantized/` adds to either when a checkpoint or a model is quantized.

A planner uses no process group, and reads no tensor data. It asks a `Catalog` for names, shapes and
the config, so one process can plan any rank of any job. A plan refers to tensors by number. Its
size grows with the number of shards, and not with their bytes.
"""
