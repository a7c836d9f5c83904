"""This package plans the parts of a load or a save that deal with quantized tensors.

An unquantized model with an unquantized checkpoint never enters it. Decoding a quantized checkpoint
into floating-point tensors needs no planning of its own either: `Copy.decoding` marks the copies.

A model can hold a quantized weight in two ways:

- As the checkpoint's own stored tensors, in any format. These are copied like ordinary tensors.
  `as_stored.py` finds them.
- As an `FP8Tensor`: a Transformer Engine tensor, or FP8 data with its scales beside it. Its data
  and scales are copied bit for bit where its blocks line up with the checkpoint's. Elsewhere its
  values are dequantized and quantized again, and the report lists it as inexact.

`load.py` plans both for a load. A save is planned in terms of values, and is quantized last:

1. `local_save.py`: each rank offers a quantized weight's data and scales as well as its values.
2. `save_format.py`: the coordinator decides which weights are stored quantized and in what format,
   and writes the `quantization_config` that says so. `selection.py` picks the linear layers.
3. `global_save.py`: it replaces each such weight by its stored tensors. They are copied if the
   ranks or the source have them ready, and are otherwise encoded from the values.
4. `encode_plan.py`: it divides that encoding among the ranks, and plans the exchange of partial
   amax values for the blocks and tensor scales that span ranks. `engine/quantize.py` carries this
   out.

Like all planners, these touch no tensor data, so they need no memory beyond the plans.
"""
