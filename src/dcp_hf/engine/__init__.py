"""The engine runs plans."""
