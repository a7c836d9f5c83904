"""This package converts checkpoints to and from other frameworks' layouts, with no model built.

`api.convert` first opens its source as a Hugging Face checkpoint, and then writes that out.

*Reading.* `importing.py` recognizes the layout, by the `manifest.py` file of an earlier conversion
or by the caller's word. A framework declares its tensors as expressions over Hugging Face's
(`layouts/framework.py`), and their pieces have no direction. So `piece_map.py` can record which
part of which file holds each part of each Hugging Face tensor. `imported.py` presents that map as
an ordinary `Checkpoint`. `megatron/` makes the map for the checkpoints that Megatron's trainers
save, `mindformers.py` for MindSpore's `.ckpt` files, and `dcp/` for ordinary DCP checkpoints.

*Writing.* To Hugging Face's layout, a conversion is a save that has no model and carries every
tensor over from its source. To any other, `checks.py` compares the declared files with the source,
`export.py` deals them out to the ranks, `streaming.py` produces each file's bytes from start to
end, and `transaction.py` commits them.

`cut/` makes a view of a checkpoint with fewer layers and experts. `converter.py` shows a checkpoint
as a caller's function of names and tensors leaves it, and `converted_save.py` saves through such a
function. They hold whole tensors, one at a time.

Under a process group the ranks share the work, and `ranks.py` keeps them in step. They send each
other only plans and results.

Tensor data passes through buffers that `memory_budget` bounds. Outside the budget are the inputs
and the result of one compute step for each thread, and the vocabulary's padding rows of one tensor
while they are examined for added tokens.
"""
