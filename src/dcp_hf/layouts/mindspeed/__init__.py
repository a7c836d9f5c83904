"""MindSpeed: Megatron for Ascend, whose ranks hold plain tensors under names of their own."""
