"""transformers models, whose tensors in memory often differ from those on disk."""
