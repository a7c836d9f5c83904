"""The local tensors of a megatron-core model."""
