"""Support that the tests, the demo and the benchmarks share. None of it is installed."""
