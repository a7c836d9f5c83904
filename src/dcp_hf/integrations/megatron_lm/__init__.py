"""This package runs an unmodified Megatron-LM script on Hugging Face checkpoints.

torchrun ... -m dcp_hf.integrations.megatron_lm pretrain_gpt.py --load MODEL --save RUN ...

__main__.py     runs the script
hooks.py        replaces Megatron's functions that parse the flags, load and save
run_flags.py    reads the flags about checkpoints, and refuses those that have no equivalent
model_flags.py  sets the model's flags from config.json
"""
