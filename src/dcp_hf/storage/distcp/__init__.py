"""Finds the tensors in DCP's own files, whose pickles are read as data and never run."""
