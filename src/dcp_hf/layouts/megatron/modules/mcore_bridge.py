"""This module names the classes that mcore-bridge puts into all of its models."""

# Its router differs from megatron-core's only in recording choices, and in a bias for images.
EXTENDING = ("mcore_bridge.TopKRouter",)
