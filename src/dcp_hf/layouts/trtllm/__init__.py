"""The checkpoint from which TensorRT-LLM, up to 1.2, builds its engines."""
