"""This package is shared by the tests, the demo and the benchmarks. None of it is installed."""
