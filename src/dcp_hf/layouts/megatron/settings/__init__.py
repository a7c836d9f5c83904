"""Translates between `config.json` and the settings of megatron-core."""
