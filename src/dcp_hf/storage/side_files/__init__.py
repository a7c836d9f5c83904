"""This package finds a model's side files."""
