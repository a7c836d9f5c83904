"""Megatron's own `torch_dist` checkpoint: its options, its keys and its files."""
