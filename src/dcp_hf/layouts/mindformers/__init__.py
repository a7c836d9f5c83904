"""This package declares MindFormers' DeepSeek-V3 checkpoints, for training and for inference.

`options.py` names the three variants. `rules.py` declares each variant's tensors in terms of a
family's roles, and `layout.py` assigns them to files. Those are safetensors files, or one of
MindSpore's `.ckpt` files, whose format `ckpt.py` has. The tensors are whole, not sharded by rank.

Nothing here imports MindSpore, reads a file or holds tensor data.
"""
