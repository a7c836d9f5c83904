"""This package implements DCP's interfaces."""
