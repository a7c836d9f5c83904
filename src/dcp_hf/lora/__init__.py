"""This package holds all support for LoRA adapters."""
