"""This package keeps `config.json` and a Megatron model's settings in agreement.

Many settings, such as RoPE's base or a norm's epsilon, change a model's logits without changing any
weight's shape. With a wrong one the weights would load, and the model would silently be wrong.

There is one translation from `config.json` to megatron-core's settings, in `translation.py`. It
works from the family's roles and settings, never from a model type, and it has four uses:

- `build.py` turns it into the `TransformerConfig` and `GPTModel` arguments of `megatron.config`.
  That is the only path that imports Megatron.
- Before a load, `comparison.py` compares it with the settings that `live.py` reads from the model,
  and refuses a model that differs.
- Before a save, `comparison.py` searches for the fields that make the config describe the model.
  It translates each candidate again, so a save never writes a config that a load would refuse.
- For a model that was trained from scratch, `new_config.py` searches for the family too.

Settings are compared by component: RoPE, norms, the MLP, the router and so on. `components.py`
gives each a canonical form, with the help of `rope.py` and `activations.py`. A component for which
the caller has supplied a module is not compared. The only tensor that is read is RoPE's small table
of frequencies.
"""
