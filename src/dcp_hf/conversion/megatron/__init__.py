"""This package reads the checkpoints that Megatron's trainers and MindSpeed save.

The files of these formats do not follow from a layout's options, so each has a reader that looks
at what was saved, and returns a `PieceMap`:

- `torch_dist.py` reads megatron-core's distributed checkpoint, with any parallel sizes.
- `mindspeed.py` reads MindSpeed's `torch.save` file of each rank.

Tensors alone do not say what a model computes, so the readers also use what the run recorded.
`arguments.py` takes from it the settings that change the meaning of stored values, such as
zero-centered norms. `run_config.py` reads `run_config.yaml`, where newer trainers record them.
`recorded_settings.py` brings the source's `config.json` into line with the run's RoPE, activation
and routing.

Only metadata is read here. Pickles and YAML are parsed as plain data within size limits, and
nothing that they name is imported or called.
"""
