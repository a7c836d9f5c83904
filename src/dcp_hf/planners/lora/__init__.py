"""Loads and saves of a LoRA adapter by itself, and saves that merge one."""
