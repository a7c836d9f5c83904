"""megatron-core's `GPTModel`. Its objects are known by their attributes, with no import."""
