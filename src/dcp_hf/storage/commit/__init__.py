"""This package commits a save."""
