"""This package plans a load."""
