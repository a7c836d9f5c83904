"""This package declares the tensors of MindSpeed, which is Megatron for Ascend devices.

Its ranks hold plain tensors, under names of their own. `options.py` has the sizes and flags that a
model was built with, and assigns the layers to its stages. `tensors.py` declares a rank's
parameters in terms of a family's roles, for both a live model and its files. `files.py` declares
the checkpoint, which has one `torch.save` file for each rank.

`conversion/megatron/mindspeed.py` reads such a checkpoint. Nothing here imports MindSpeed, reads a
file or holds tensor data.
"""
