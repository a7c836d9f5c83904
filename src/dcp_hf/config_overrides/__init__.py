"""Applies the caller's `config=` argument to `config.json` and `generation_config.json`."""
