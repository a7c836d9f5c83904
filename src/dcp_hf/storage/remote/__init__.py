"""Reads checkpoints from object stores, web servers and the Hub, by range."""
