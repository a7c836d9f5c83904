"""This package is the save pipeline."""
