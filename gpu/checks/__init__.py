"""This package checks what a job does on GPUs, against transformers and safetensors.

Every rank runs the same cases, which `gpu/parts.py` lists. The ranks use NCCL if each has a GPU.
Otherwise they share one, which NCCL refuses, and use gloo. These cases are not in `tests/`, because
the suite's ranks are forked from a process that has patched torch to run megatron-core on CPUs.
"""
