"""This package takes a state dict apart into local tensors, and finds its layout."""
