"""`scripts/bench` runs this package. Every figure is a ratio between contenders that took turns."""
