"""This package saves and resumes a training run: the weights, the optimizer and all other state.

A *step* is a Hugging Face folder with one subfolder for the rest. `docs/training.md` has the
format. The subfolder is written first, and the commit of the weights names it, so that one commit
covers both.

    checkpointer.py  `Checkpointer`: which step to load, and which steps a save may replace
    run_folder.py    the steps of a run, and their pruning
    step_folder.py   whether one step is complete, and how it is begun and removed
    step_io.py       `StepIO`: saves and loads a step at any path, which is all that a trainer
                     with its own names for checkpoints needs
    save.py          takes the snapshot, and then writes it with one `dcp.save` for each folder
    load.py          checks what can be restored, and then reads it with `dcp.load`
    manifest.py      the file that describes the subfolder

These turn the caller's objects into what is stored:

    model.py         the model's state dict and its parameters
    modules.py       the modules that a trainer holds: memory for meta ones, and the tensors beside
                     the model
    coordinates.py   where each element of a parameter lies in the Hugging Face tensors
    optimizers/      the state that torch's and Megatron's optimizers keep for each parameter
    values.py        `Stateful` objects and plain data, as JSON and tensors
    random_state.py  the random number generators

A moment has one element for each of its parameter's, so it takes the parameter's coordinates. The
ranks then hold windows of Hugging Face tensors, which the ordinary planners and engine move.

A save keeps one copy of this rank's state in host memory until the next. A load reads in place.
"""
