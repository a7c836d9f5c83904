"""Quantized weights: which stored tensors make up one, and the arithmetic. No I/O, and no model.

`Decoded` shows a checkpoint as if it were not quantized, so families and layouts know nothing of
codes and scales. A scheme, one to a format, describes each weight as a `Quantized`.
"""
