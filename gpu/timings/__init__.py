"""This package times one process's loads and saves, as medians after a first turn.

dcp-hf takes turns with its floor, in one process. Each other loader has processes of its own, since
they read their settings once, and some bind the process to a NUMA node. Every loader fills the same
preallocated tensors, and must give the values that safetensors wrote.
"""
