"""This package declares the checkpoint from which TensorRT-LLM, up to 1.2, builds its engines.

`layout.py` declares a file for each rank, and puts the others together:

- `options.py` has the caller's choices, and `config.py` the model's part of `config.json`.
- `modules.py` lists TensorRT-LLM's linear modules in terms of a family's roles.
- `sharding.py` gives the box of each weight that a rank holds, padded as the kernels need.
- `algorithms.py` finds the quantization algorithm that can take a stored weight, and
  `quantization.py` chooses one for each module and states them in the config.
- `qdata.py` finds the stored data and scales under a box. From those, `floats.py` declares FP8 and
  NVFP4 modules, and `integers.py` INT4 and INT8 ones. `kv_cache.py` has the cache's scales.

Most tensors are plain copies. Fused scales and repacked integers are computed by small functions
that the conversion runs later. Those take quantized data in slices of about 4 million elements
(`sharding.BAND_ELEMENTS`), and scales for one matrix or one module at a time.
"""
