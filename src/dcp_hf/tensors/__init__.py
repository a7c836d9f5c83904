"""A rank's local tensors, described as shards of named whole tensors."""
