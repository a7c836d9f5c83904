"""This package has the rows of the table of Megatron's modules, in one file for each mechanism.

`rules.py` imports every file here, and takes the tuples of `Rule` that have these names:

    MODEL         modules outside the layers, by their whole names
    LAYER         modules of a decoder layer, by their names within it
    STOCK_LAYER   those of LAYER that megatron-core's own layer specs build
    BESIDE_LAYER  a layer's indexer that Megatron-Bridge keeps apart, in `lightning_indexers`
    MTP_LAYER     modules that an MTP layer has around its decoder layer
    TOWER         modules of a vision tower that is built from Megatron's layers, and
    TOWER_LAYER   of its layers

Several rows may have the same name, since models reuse names such as `linear_qkv` for other
contents. Of those whose roles the family has, the row with the most roles applies.

A file may also have `SETTINGS`, a tuple of `Setting`, for the fields that a bridge adds to its
model's config. They are compared with `config.json` as megatron-core's own settings are. And it
may have `EXTENDING`, the bridges' classes that only add to megatron-core's code, so that all of its
settings still apply to them. Each is named after its top-level package, as in "megatron.MyRouter".
"""
