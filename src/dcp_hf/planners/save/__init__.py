"""This package plans a save."""
