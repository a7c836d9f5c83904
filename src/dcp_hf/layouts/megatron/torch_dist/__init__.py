"""This package writes Megatron's own `torch_dist` checkpoint format from a Hugging Face checkpoint.

Such a checkpoint does not depend on the parallel sizes, but its keys depend on the layer spec that
will load it. `options.py` has the choices that the caller makes about that.

`keys.py` lists the keys of a stock `GPTModel`'s sharded state dict. It takes the roles of each
layer from the family, and finds their modules in the table in `../rules.py`. `files.py` maps each
key to stored tensors with `MegatronLayout`, cuts them into chunks of rows, packs the chunks into
`.distcp` files, and writes the metadata that the trainers expect beside them.

Nothing here imports Megatron or holds tensor data. `conversion/` streams the bytes within the
memory budget, and `conversion/megatron/torch_dist.py` reads the format.
"""
