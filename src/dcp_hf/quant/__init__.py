"""This package describes quantized weights, and decodes and encodes them a tile at a time.

It does no I/O and knows no model. A quantized weight is a matrix, or a stack of matrices, that is
stored as several tensors: the quantized data (`qdata`), the scales, and perhaps zero points and
more. Each of them is a grid over the weight, with one number for each block of elements.

Reading:

- `decoded.py` shows a checkpoint as if it were not quantized, so that no family or layout has to
  know about scales. An unquantized checkpoint goes no further than this and `schemes/__init__.py`.
- `schemes/` has one file for each format. It says which stored tensors make up a weight, and
  describes them as a `QuantizedWeight` (`weights.py`). To read a new format, add a file there.
- `decoding.py` computes the values of a box of a weight from the stored elements under it.

Writing:

- `formats.py` gives the stored tensors and the `quantization_config` of each format that is saved.
- `encoding.py` has `TileEncoder`, which does all quantizing: for loads, saves and weight sync.
- `rounding.py` has its inner loops, which round to FP4 or to integers and pack the results.

Both:

- `tiles.py` cuts a window onto a weight into tiles of bounded size.
- `tile_buffers.py` keeps the memory of a tile's temporaries for the next tile.
- `alignment.py` finds out whether a model's scale blocks line up with the checkpoint's, in which
  case FP8 data and scales are copied bit for bit.
- `value_checks.py` lets the checks of a device's values be read back together. Casts use it too.

The arithmetic is done in fp32 on the device of its inputs. The caller chooses the size of a tile,
and so bounds the memory: an element takes up to 14 bytes to decode, and up to 9 to encode, or
17 if it is compared with a source's scales.
"""
