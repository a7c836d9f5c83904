"""This package applies a caller's `config=` so that transformers really reads the new values.

Updating a dict is not enough, because transformers silently ignores much of what a config can hold.
A field may belong one level down, go by another name, be hidden by a newer spelling, or sit beside
a list that was derived from its old value. A model saved that way would silently be wrong.

- `overrides.py` parses the argument, which is either some fields or a whole config.
- `fields.py` sends each field to the right level of the config, sets its aliases, and updates or
  removes what was derived from it.
- `rope.py` sets RoPE's settings, which transformers 4 and 5 spell differently.
- `typos.py` refuses a field that is one typo away from a real one.
- `generation.py` repeats changes such as a new end token in `generation_config.json`.

The model's family supplies the defaults and the known fields. Where that is not enough,
`class_fields.py` asks transformers' config class, which is the only time that transformers is
imported. All of this works on small JSON objects and does no I/O, and none of it runs unless a
field changes.
"""
