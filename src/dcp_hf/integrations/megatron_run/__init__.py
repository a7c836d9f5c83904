"""This package has what Megatron-LM and Megatron-Bridge share: their settings mean the same.

start.py  what `load`, `pretrained_checkpoint` and `save` hold, and which one a job starts from
run.py    loads that start, and saves the trainer's state as `Checkpointer` steps
"""
